"""A block bound to the positions it reads: its feature count, its feature names and its share of a row.

Making a part only counts. Its arrays are built on first use, once the counts have passed every limit.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from tdserve.learning.encoders import blocks, kernels
from tdserve.learning.kernels.jit import Floats, Ints
from tdserve_client.errors import InvalidInput

MAX_FEATURES = 2**24
MAX_GRID_INPUTS = 64
WIDTH_PER_SPACING = 0.7

B = TypeVar("B", bound=blocks.BaseBlock)
Bounded = TypeVar("Bounded", bound=blocks.BoundedBlock)


class Output(NamedTuple):
    """Rows being written. `values` start as ones, and only sparse parts write `indices`."""

    values: Floats
    indices: Ints
    clipped: Ints


class Part(Generic[B]):
    sparse = False

    def __init__(self, block: B, positions: Sequence[int], index_base: int) -> None:
        self.block = block
        self.positions = positions
        self.index_base = index_base

    @property
    def grid(self) -> list[int] | None:
        """The cells along each input (or one count for all), if the features form a grid."""
        return None

    @property
    def features(self) -> int:
        """How many features it has. Past the limit, any number that is past it too."""
        grid = self.grid or [1]
        repeats = min(len(self.positions), MAX_GRID_INPUTS) if len(grid) == 1 else 1
        cells = 1
        for count in grid * repeats:
            cells = min(cells * count, MAX_FEATURES + 1)
        return cells

    @cached_property
    def active(self) -> int:
        """How many values it writes in a row."""
        return self.features

    def name(self, index: int) -> str:
        raise NotImplementedError

    def check(self, obs: Floats, name: str) -> None:
        """Refuse observations that it cannot encode."""

    def write(self, obs: Floats, out: Output, column: int, first: int) -> None:
        """Fill each row from `column` on. `first` is the index of its first feature."""

    def label(self, axis: int) -> str:
        return f"obs[{self.positions[axis] + self.index_base}]"

    def _each(self, values: Any, dtype: Any) -> Any:
        return np.full(len(self.positions), values, dtype)

    @cached_property
    def _positions(self) -> Ints:
        return np.array(self.positions, np.int32)

    @cached_property
    def _counts(self) -> Ints:
        counts: Ints = self._each(self.grid, np.int32)
        return counts

    def _cell(self, index: int) -> list[int]:
        """The coordinates of a cell of the grid."""
        coordinates = []
        for count in reversed(self._counts.tolist()):
            index, coordinate = divmod(index, count)
            coordinates.append(coordinate)
        return coordinates[::-1]

    def _describe(self, texts: Sequence[object], joint: str) -> str:
        return ", ".join(f"{self.label(axis)}{joint}{text}" for axis, text in enumerate(texts))


class Bias(Part[blocks.BiasBlock]):
    def name(self, index: int) -> str:
        return "bias"


class Raw(Part[blocks.RawBlock]):
    @property
    def features(self) -> int:
        return len(self.positions)

    def name(self, index: int) -> str:
        return self.label(index)

    def write(self, obs: Floats, out: Output, column: int, first: int) -> None:
        chosen = obs if self.block.inputs is None else obs.take(self._positions, axis=1)
        out.values[:, column : column + len(self.positions)] = chosen


class OneHot(Part[blocks.OneHotBlock]):
    sparse = True

    @property
    def grid(self) -> list[int]:
        return self.block.size

    @cached_property
    def active(self) -> int:
        return 1

    def name(self, index: int) -> str:
        return self._describe([value + self.index_base for value in self._cell(index)], "=")

    def check(self, obs: Floats, name: str) -> None:
        row, axis = kernels.first_outside_table(obs, self._positions, self._counts, self.index_base)
        if row >= 0:
            value, last = obs[row, self.positions[axis]], self._counts[axis] - 1 + self.index_base
            detail = (
                f"{self.label(axis)} is {value:.15g}; one_hot takes a whole number from {self.index_base} to {last}"
            )
            raise InvalidInput("out_of_range", detail, field=name.format(row=row))

    def write(self, obs: Floats, out: Output, column: int, first: int) -> None:
        kernels.one_hot(obs, self._positions, self._counts, self.index_base, out.indices, column, first)


class BoundedPart(Part[Bounded]):
    @cached_property
    def _bounds(self) -> tuple[Floats, Floats]:
        return self._each(self.block.low, np.float64), self._each(self.block.high, np.float64)

    def _to_unit(self, obs: Floats, out: Output) -> Floats:
        unit = np.empty((len(obs), len(self.positions)))
        kernels.scale_to_unit(obs, self._positions, *self._bounds, unit, out.clipped)
        return unit

    def _from_unit(self, axis: int, share: float) -> str:
        """A place along an input, to a ten-thousandth of its range."""
        low, high = (float(bound[axis]) for bound in self._bounds)
        value = low + min(max(share, 0), 1) * (high - low)
        return f"{round(value, 4 - math.ceil(math.log10(high - low))) + 0.0:.15g}"


class Tiles(BoundedPart[blocks.TilesBlock]):
    sparse = True

    @property
    def grid(self) -> list[int]:
        return self.block.tiles

    @property
    def features(self) -> int:
        return self.block.tilings * super().features

    @cached_property
    def active(self) -> int:
        return self.block.tilings

    def name(self, index: int) -> str:
        tilings = self.block.tilings
        tiling, cell = divmod(index, self.features // tilings)
        spans = []
        for axis, tile in enumerate(self._cell(cell)):
            last = int(self._counts[axis]) - 1
            start = tile - (2 * axis + 1) * tiling % tilings / tilings
            edges = (start / last, (start + 1) / last) if last else (0, 1)
            spans.append(" to ".join(self._from_unit(axis, edge) for edge in edges))
        return f"tiling {tiling + self.index_base}: {self._describe(spans, ' ')}"

    def write(self, obs: Floats, out: Output, column: int, first: int) -> None:
        kernels.tiles(self._to_unit(obs, out), self._counts, self.block.tilings, out.indices, column, first)


class Fourier(BoundedPart[blocks.FourierBlock]):
    @property
    def grid(self) -> list[int]:
        return [self.block.order + 1]

    def name(self, index: int) -> str:
        return f"cosine: {self._describe(self._cell(index), ' x')}"

    def write(self, obs: Floats, out: Output, column: int, first: int) -> None:
        kernels.fourier(self._to_unit(obs, out), self._counts, out.values, column)


class GridBumps(BoundedPart[blocks.RbfBlock]):
    @property
    def grid(self) -> Any:
        return self.block.centers

    @cached_property
    def _widths(self) -> Floats:
        widths: Floats = self._each(self.block.width or _default_width(self._counts), np.float64)
        return widths

    def name(self, index: int) -> str:
        steps = zip(self._cell(index), self._counts.tolist(), strict=True)
        shares = [step / (count - 1) if count > 1 else 0.5 for step, count in steps]
        return f"rbf: {self._describe([self._from_unit(*place) for place in enumerate(shares)], ' near ')}"

    def write(self, obs: Floats, out: Output, column: int, first: int) -> None:
        kernels.grid_bumps(self._to_unit(obs, out), self._counts, self._widths, out.values, column)


class PointBumps(BoundedPart[blocks.RbfBlock]):
    @property
    def features(self) -> int:
        return len(self.block.centers)

    @cached_property
    def _centers_and_widths(self) -> tuple[Floats, Floats]:
        low, high = self._bounds
        with np.errstate(over="ignore"):  # a center that is infinitely far gives a bump of 0
            centers = (np.array(self.block.centers, np.float64) - low) / (high - low)
        as_if_on_grid = _default_width(self.features ** (1 / len(self.positions)))
        return centers, self._each(self.block.width or as_if_on_grid, np.float64)

    def name(self, index: int) -> str:
        point: Any = self.block.centers[index]
        return f"rbf: {self._describe([f'{value:g}' for value in point], ' near ')}"

    def write(self, obs: Floats, out: Output, column: int, first: int) -> None:
        kernels.bumps(self._to_unit(obs, out), *self._centers_and_widths, out.values, column)


def _default_width(centers_per_input: Any) -> Any:
    return WIDTH_PER_SPACING / np.maximum(centers_per_input - 1, 1)


_PARTS: dict[str, type[Part[Any]]] = {"bias": Bias, "raw": Raw, "one_hot": OneHot, "tiles": Tiles, "fourier": Fourier}


def bind(block: blocks.BaseBlock, inputs: int, index_base: int) -> Part[Any]:
    """The part for a block, in observations of `inputs` values."""
    positions = range(inputs) if block.inputs is None else [position - index_base for position in block.inputs]
    if isinstance(block, blocks.RbfBlock):
        return (GridBumps if block.on_grid else PointBumps)(block, positions, index_base)
    return _PARTS[block.type](block, positions, index_base)
