"""Rows of the buffer as a float32 matrix X, one chain after another, and its products with the lanes.

The common columns are a dense block, whose means are kept apart in float64. The rare ones are CSR.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from tdserve.learning.default.buffered import buffer, passes
from tdserve.learning.default.buffered.columns import Columns
from tdserve.learning.default.buffered.passes import Singles
from tdserve.learning.default.buffered.work import Work, parts
from tdserve.learning.kernels.jit import LANES, Floats, Ints
from tdserve.learning.model.arrays import State

SLICE_ENTRIES = 2**19  # about a millisecond of building; a product's slice has four times as many
LARGEST_RATIO = 1e9  # keeps products of ratios within float32


class Values(NamedTuple):
    """Each lane's value of each row: `level` if the row is not empty, plus its entry in `rest`."""

    level: Floats
    rest: Singles


class Matrix:
    order: NDArray[np.intp]  # each row's place in the buffer, counting from `first`
    following: NDArray[np.intp]  # that of the next, with which its step is stored
    steps: Singles  # from each row to the next: rho, g, and how far a value that all rows share falls
    has_step: NDArray[np.bool_]  # not at a chain's end, nor in an empty row
    present: Singles  # 0 for an empty row, and otherwise 1
    columns: Columns
    block: Singles
    rare: tuple[Ints, Ints, Singles]

    def __init__(self, state: State, first: int, stop: int) -> None:
        """Take these rows of the buffer. Nothing else is ready until `build` is done."""
        self.first, self.count = first, stop - first
        self._stored = state["entries"], state["entries"].view(np.float32)
        self._most_features = int(state["counts"][buffer.FEATURES])
        self._rows, self._outcomes, self._rewards = (state[name][first:stop] for name in buffer.BY_ROW)
        self._slice_rows = slice_rows(self._rows)

    def build(self, k: int, unit_scale: NDArray[np.bool_] | None) -> Work[None]:
        self.order = np.argsort(self._rows[:, buffer.CHAIN], kind="stable")
        yield
        yield from self._read_steps()
        yield from self._find_columns(k, unit_scale)
        yield from self._fill()

    def parts(self, longer: int = 1) -> list[slice]:
        return list(parts(self.count, longer * self._slice_rows))

    def rewards(self, reward: int) -> Floats:
        rewards: Floats = self._rewards[:, reward][self.following] * (self.steps[:, passes.RATIO] > 0)
        return rewards

    def times(self, head: Floats, x: Singles) -> Work[Values]:
        """X x, where `head` stands in for the block's part of x."""
        rest, single_head = np.empty((self.count, LANES), np.float32), head.astype(np.float32)
        indptr, indices, values = self.rare
        for part in self.parts(4):
            np.dot(self.block[part], single_head, out=rest[part])
            passes.gather(indptr[part.start :], indices, values, x, rest[part])
            yield
        return Values(self.columns.means @ head, rest)

    def values(self, x: Floats) -> Work[Values]:
        return (yield from self.times(x[: self.columns.common], x.astype(np.float32)))

    def transposed_times(self, u: Singles) -> Work[tuple[Floats, Singles]]:
        """X^T u: the block's part, and the rest below zeros in its place."""
        columns = self.columns
        head, x = np.zeros((columns.common, LANES)), np.zeros((len(columns.factors), LANES), np.float32)
        indptr, indices, values = self.rare
        for part in self.parts(4):
            head += (u[part].T @ self.block[part]).T + np.outer(columns.means, self.present[part] @ u[part])
            passes.scatter(indptr[part.start :], indices, values, u[part], x)
            yield
        return head, x

    def centred_products(self, u: Singles, *, squared: bool = False) -> Work[Floats]:
        """The columns less their means, or the squares of those, times u."""
        columns = self.columns
        head, x = np.zeros((columns.common, LANES)), np.zeros((2, len(columns.factors), LANES), np.float32)
        (indptr, indices, values), total = self.rare, np.zeros(LANES)
        for part in self.parts():
            head += (u[part].T @ (np.square(self.block[part]) if squared else self.block[part])).T
            total += self.present[part] @ u[part]
            passes.scatter(indptr[part.start :], indices, values, u[part], x[0])
            if squared:
                rows = self.rare_rows(part)
                passes.scatter(rows.indptr, rows.indices, np.square(rows.data), u[part], x[1])
            yield
        means = columns.all_means[:, None]
        products: Floats = x[1] - 2 * means * x[0] + means**2 * total if squared else x[0] - means * total
        products[: columns.common] = head
        return products

    def rare_rows(self, part: slice) -> sparse.csr_array:
        indptr, indices, values = self.rare
        starts = indptr[part.start : part.stop + 1]
        entries = slice(starts[0], starts[-1])
        shape = (len(starts) - 1, len(self.columns.factors))
        return sparse.csr_array((values[entries], indices[entries], starts - starts[0]), shape)

    def _read_steps(self) -> Work[None]:
        self.following = np.roll(self.order, -1)
        self.present = (self._rows[:, buffer.SIZE] > 0)[self.order].astype(np.float32)
        self.steps, self.has_step = np.empty((self.count, 3), np.float32), np.empty(self.count, bool)
        present_next, chains = np.roll(self.present, -1), self._rows[:, buffer.CHAIN]
        for part in self.parts():
            here, following = self.order[part], self.following[part]
            goes_on = (chains[here] == chains[following]) & (here < following)
            rho, g = self._outcomes.take(following, axis=0).T * goes_on
            fall = self.present[part] - g * present_next[part]
            self.steps[part] = np.column_stack([np.minimum(rho, LARGEST_RATIO), g, fall])
            self.has_step[part] = goes_on & (self.present[part] > 0)
            yield

    def _find_columns(self, k: int, unit_scale: NDArray[np.bool_] | None) -> Work[None]:
        if (self._rows[:, buffer.SIZE] == k).any():
            features, slots, count = np.arange(k, dtype=np.int32), np.arange(1, k + 1, dtype=np.int32), k
        else:
            features, slots, count = np.empty(self._most_features, np.int32), np.zeros(k, np.int32), 0
        moments, kinds = np.zeros((2, 3, len(features))), self.has_step.view(np.uint8)
        for part in self.parts():
            rows = self._rows.take(self.order[part], axis=0)
            count = passes.add_moments(*self._stored, rows, kinds[part], slots, features, count, moments)
            yield
        with_step = np.count_nonzero(self.has_step)
        counts = np.array([np.count_nonzero(self.present) - with_step, with_step], float)
        self.columns = Columns(features[:count], slots, moments[..., :count], counts, unit_scale)
        yield

    def _fill(self) -> Work[None]:
        columns = self.columns
        self.block, totals = np.empty((self.count, columns.common), np.float32), np.empty(self.count)
        indptr = np.zeros(self.count + 1, np.int32)
        indices, values = np.empty(columns.rare_values, np.int32), np.empty(columns.rare_values, np.float32)
        for part in self.parts():
            passes.fill_matrix(
                *self._stored, self._rows.take(self.order[part], axis=0), columns.of_feature, columns.factors,
                columns.means, columns.shares, self.block[part], indptr[part.start :], indices, values, totals[part],
            )  # fmt: skip
            yield
        self.rare = indptr, indices, values
        factor = columns.scale_shared(totals[self.has_step])
        self.block[:, 0] = factor * totals - columns.means[0] * self.present
        yield


def slice_rows(rows: Ints) -> int:
    """How many of these rows make a slice of work. A row costs as much as 16 of its entries."""
    entries = int(rows[-1, buffer.START]) - int(rows[0, buffer.START]) + int(rows[-1, buffer.SIZE])
    return 1 + SLICE_ENTRIES * len(rows) // (entries + 16 * len(rows))
