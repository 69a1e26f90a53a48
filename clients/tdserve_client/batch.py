"""The one form that input takes once it is converted, in the client, in the server and in-process."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int32]

LARGEST = 1e50  # the largest size of a number in a message: products of three, and sums of those, stay finite
OUTCOME_FIELDS = ("reward", "rho", "gamma", "terminated", "truncated")
REWARD, RHO, GAMMA, TERMINATED, TRUNCATED = range(5)
NO_INDICES: Ints = np.zeros(0, np.int32)
NO_VALUES: Floats = np.zeros(0)


@dataclass(frozen=True)
class InputSpec:
    """What a session expects of its input."""

    width: int  # values in a row: features, raw inputs where there is an encoder, or signals
    gamma: float | tuple[float, ...]  # of a transition that gives none; one for each prediction, if theirs differ
    index_base: int = 0
    row_field: str = "phi"  # "obs" where there is an encoder
    longer_rows: bool = False  # whether values past `width` are allowed, and ignored
    names: tuple[str, ...] | None = None  # of a row's values
    predictions: int | None = None  # how many the session lists; None where its one value is no list
    signals: bool = False  # whether rows are readings, in which NaN is a missing value
    prediction_names: tuple[str, ...] | None = None

    @property
    def has_encoder(self) -> bool:
        return self.row_field == "obs" and not self.signals

    @property
    def takes_sparse(self) -> bool:
        return self.row_field == "phi" and not self.signals

    @cached_property
    def next_field(self) -> str:
        return f"{self.row_field}_next"

    @cached_property
    def positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.names or ())}

    @cached_property
    def gammas(self) -> Floats:
        """`gamma` as a table of one row."""
        return np.array(self.gamma, np.float64).reshape(1, -1)

    @cached_property
    def pack_row(self) -> Callable[..., bytes]:
        return struct.Struct(f"{self.width}d").pack


class Rows(NamedTuple):
    """Dense rows lie one after another in `values`, and `indptr` is empty. Sparse rows are CSR.

    Sparse indices count from 0, come in any order and may repeat; repeats add up.
    """

    values: Floats
    indptr: Ints = NO_INDICES
    indices: Ints = NO_INDICES

    @property
    def is_sparse(self) -> bool:
        return len(self.indptr) > 0

    def length(self, width: int) -> int:
        return len(self.indptr) - 1 if len(self.indptr) else len(self.values) // width

    def part(self, start: int, stop: int, width: int) -> "Rows":
        """Some of the rows, as a view where they are dense."""
        if not self.is_sparse:
            return Rows(self.values[start * width : stop * width])
        first, last = self.indptr[start], self.indptr[stop]
        return Rows(self.values[first:last], self.indptr[start : stop + 1] - first, self.indices[first:last])

    def copy(self) -> "Rows":
        if not self.is_sparse:
            return Rows(self.values.copy())
        return Rows(self.values.copy(), self.indptr.copy(), self.indices.copy())

    def as_sparse(self, width: int) -> "Rows":
        if self.is_sparse:
            return self
        matrix = self.values.reshape(-1, width)
        rows, columns = np.nonzero(matrix)
        indptr = np.searchsorted(rows, np.arange(len(matrix) + 1))
        return Rows(matrix[rows, columns], indptr.astype(np.int32), columns.astype(np.int32))


NO_ROWS = Rows(NO_VALUES)


class Batch(Struct, gc=False):
    """Transitions or observations, as columns. The shapes are right by construction.

    Of transitions, both sets of rows are dense or both are sparse, and a terminated one's `phi_next` is never read.

    Of observations, `phi` holds the rows and `phi_next` is NO_ROWS. Each outcome is that of the step to its row, with
    NaN for a reward left out. Only the stream knows which rows begin an episode and so have their outcome ignored.
    """

    phi: Rows
    phi_next: Rows
    outcomes: Floats  # a row for each transition or observation, a column for each of OUTCOME_FIELDS
    naming: str = "{field}"  # how the sender would name a field of a row
    borrowed: bool = False  # whether the rows may change after learning
    # Any of "reward", "rho" and "gamma" that differs between predictions, with a column for each of them, and a row for
    # each transition or one for all. It stands in for its column of `outcomes`, which then holds any sound number.
    tables: dict[str, Floats] | None = None
    observed: bool = False  # whether these are observations
    blank: NDArray[np.bool_] | None = None  # marks terminated observations that came without a row, and have zeros
    times: Floats | None = None  # of readings, in Unix seconds; NaN where one has none

    def __len__(self) -> int:
        return len(self.outcomes)

    @property
    def rewards(self) -> Floats:
        """A row for each transition, and a column for each reward that it has."""
        return self.tables["reward"] if self.tables and "reward" in self.tables else self.outcomes[:, : REWARD + 1]

    @property
    def nbytes(self) -> int:
        phi = self.phi
        size = (12 if len(phi.indptr) else 8) * (len(phi.values) + len(self.phi_next.values)) + self.outcomes.nbytes
        return size + sum(table.nbytes for table in self.tables.values()) if self.tables else size

    @property
    def entries(self) -> int:
        return len(self.phi.values) + len(self.phi_next.values)

    def arrays(self) -> tuple[Floats, Ints, Ints, Floats, Ints, Ints, Floats]:
        return (*self.phi, *self.phi_next, self.outcomes)

    def episode_starts(self, continuing: bool) -> tuple[NDArray[np.bool_], bool]:
        """Which observations begin an episode, and whether one is still open after them, if one was before."""
        starts = np.zeros(len(self) + 1, bool)
        starts[0] = not continuing
        for row in np.flatnonzero(self.outcomes[:, TERMINATED:].any(axis=1)).tolist():
            starts[row + 1] = not starts[row] or (self.blank is not None and self.blank[row])
        return starts[:-1], not starts[-1]

    def part(self, start: int, stop: int, width: int) -> "Batch":
        if stop - start == len(self.outcomes):
            return self
        rows = slice(start, stop)
        return replace(
            self,
            phi=self.phi.part(start, stop, width),
            phi_next=self.phi_next.part(start, stop, width),
            outcomes=self.outcomes[rows],
            tables=self.tables and {name: t if len(t) == 1 else t[rows] for name, t in self.tables.items()},
            blank=None if self.blank is None else self.blank[rows],
            times=None if self.times is None else self.times[rows],
        )

    def owned(self) -> "Batch":
        """The same batch in arrays that no one else can change."""
        if not self.borrowed:
            return self
        return replace(
            self,
            phi=self.phi.copy(),
            phi_next=self.phi_next.copy(),
            borrowed=False,
            tables=self.tables and {name: table.copy() for name, table in self.tables.items()},
            times=None if self.times is None else self.times.copy(),
        )
