"""The one form that transitions take once they are read, and the check of its numbers."""

from dataclasses import dataclass
from typing import NoReturn

import numpy as np
from msgspec import Struct

from tdserve.learning.jit import INT, STRIDED_MATRIX, Floats, Ints, inlined, kernel
from tdserve.learning.rows import ROWS, Rows
from tdserve_client.errors import TdserveError

LARGEST = 1e50  # the largest size of a number in a message: products of three, and sums of those, stay finite

OUTCOME_FIELDS = ("reward", "rho", "gamma", "terminated", "truncated")
REWARD, RHO, GAMMA, TERMINATED, TRUNCATED = range(5)
BATCH = (*ROWS, *ROWS, STRIDED_MATRIX)  # the kernel types of `*batch.arrays()`


@dataclass(frozen=True, slots=True)
class Layout:
    """What a session expects of a transition."""

    width: int  # values in a row: features, or raw inputs where there is an encoder
    gamma: float
    index_base: int = 0
    row_field: str = "phi"  # "obs" where there is an encoder
    longer_rows: bool = False  # whether values past `width` are allowed, and ignored


class Batch(Struct, gc=False):
    """Transitions as columns. Both sets of rows are dense, or both are sparse.

    The shapes are right by construction. `check` vouches for the numbers. A terminated row's `phi_next` is never read.
    """

    phi: Rows
    phi_next: Rows
    outcomes: Floats  # a row for each transition, a column for each of OUTCOME_FIELDS
    naming: str = "{field}"  # how the sender would name a field of a row
    borrowed: bool = False  # whether the arrays may change after learning

    def __len__(self) -> int:
        return len(self.outcomes)

    @property
    def nbytes(self) -> int:
        phi = self.phi
        return (12 if len(phi.indptr) else 8) * (len(phi.values) + len(self.phi_next.values)) + self.outcomes.nbytes

    @property
    def entries(self) -> int:
        return len(self.phi.values) + len(self.phi_next.values)

    def arrays(self) -> tuple[Floats, Ints, Ints, Floats, Ints, Ints, Floats]:
        return (*self.phi, *self.phi_next, self.outcomes)

    def part(self, start: int, stop: int, width: int) -> "Batch":
        if stop - start == len(self.outcomes):
            return self
        return Batch(
            self.phi.part(start, stop, width), self.phi_next.part(start, stop, width), self.outcomes[start:stop]
        )

    def owned(self) -> "Batch":
        """The same transitions in arrays that no one else can change."""
        if not self.borrowed:
            return self
        phi, phi_next = (Rows(r.values.copy(), r.indptr.copy(), r.indices.copy()) for r in (self.phi, self.phi_next))
        return Batch(phi, phi_next, self.outcomes)

    def check(self, layout: Layout) -> None:
        """Refuse the first number that is out of range, by field and position."""
        row = _first_unsound(*self.arrays(), layout.width)
        if row < 0:
            return
        for field, value in zip(OUTCOME_FIELDS, self.outcomes[row].tolist(), strict=True):
            name = self.naming.format(row=row, field=field)
            if not abs(value) <= LARGEST:
                _refuse_number(value, name)
            if field == "rho" and value < 0:
                raise TdserveError(422, "out_of_range", f"rho is {value:g}; it must be at least 0", name)
            if field == "gamma" and not 0 <= value <= 1:
                raise TdserveError(422, "out_of_range", f"gamma is {value:g}; it must be from 0 to 1", name)
            if field in ("terminated", "truncated") and value not in (0, 1):
                raise TdserveError(422, "out_of_range", f"{field} is {value:g}; it must be true, false, 1 or 0", name)
        for field, rows in ((layout.row_field, self.phi), (f"{layout.row_field}_next", self.phi_next)):
            check_rows(rows.part(row, row + 1, layout.width), layout, self.naming.format(row=row, field=field))
        raise AssertionError("the kernel and its explanation disagree")


def check_rows(rows: Rows, layout: Layout, name: str) -> None:
    """Refuse a value or an index that is out of range. `name` may hold "{row}"."""
    for entry in (~(np.abs(rows.values) <= LARGEST)).nonzero()[0][:1].tolist():
        row, position = _locate(rows, entry, layout.width)
        part = ".values" if rows.is_sparse else ""
        _refuse_number(rows.values[entry], f"{name.format(row=row)}{part}[{position}]")
    for entry in (rows.indices.view(np.uint32) >= layout.width).nonzero()[0][:1].tolist():  # negative ones too
        row, position = _locate(rows, entry, layout.width)
        base = layout.index_base
        index = int(rows.indices[entry]) + base
        detail = f"index {index} is outside {base} to {layout.width - 1 + base}"
        if index == (0 if base else layout.width):
            detail += f"; if your indices count from {1 - base}, create the session with index_base {1 - base}"
        raise TdserveError(422, "bad_index", detail, f"{name.format(row=row)}.indices[{position}]")


def _locate(rows: Rows, entry: int, width: int) -> tuple[int, int]:
    if not rows.is_sparse:
        return divmod(entry, width)
    row = int(np.searchsorted(rows.indptr, entry, side="right")) - 1
    return row, entry - rows.indptr[row]


def _refuse_number(value: float, name: str) -> NoReturn:
    if np.isfinite(value):
        raise TdserveError(422, "out_of_range", f"{value:g} is too large; a number's size is at most 1e50", name)
    raise TdserveError(422, "not_finite", f"numbers must be finite, and this one is {value}", name)


@inlined
def outcome_is_sound(outcomes: Floats, row: int) -> bool:
    terminated, truncated = outcomes[row, TERMINATED], outcomes[row, TRUNCATED]
    return bool(
        abs(outcomes[row, REWARD]) <= LARGEST
        and 0.0 <= outcomes[row, RHO] <= LARGEST
        and 0.0 <= outcomes[row, GAMMA] <= 1.0
        and (terminated == 0.0 or terminated == 1.0)
        and (truncated == 0.0 or truncated == 1.0)
    )


@inlined
def discount(outcomes: Floats, row: int) -> float:
    return 0.0 if outcomes[row, TERMINATED] else float(outcomes[row, GAMMA])


@inlined
def ends_episode(outcomes: Floats, row: int) -> bool:
    return bool(outcomes[row, TERMINATED] + outcomes[row, TRUNCATED])


@inlined
def _row_is_sound(rows: Rows, row: int, width: int) -> bool:
    sound = True
    if len(rows.indptr):
        values = rows.values[rows.indptr[row] : rows.indptr[row + 1]]
        indices = rows.indices[rows.indptr[row] : rows.indptr[row + 1]]
        for entry in range(len(indices)):
            sound &= (indices[entry] >= 0) & (indices[entry] < width)
    else:
        values = rows.values[row * width : (row + 1) * width]
    for entry in range(len(values)):
        sound &= abs(values[entry]) <= LARGEST
    return sound


@kernel(*BATCH, INT)
def _first_unsound(
    values: Floats, indptr: Ints, indices: Ints, next_values: Floats, next_indptr: Ints, next_indices: Ints,
    outcomes: Floats, width: int,
) -> int:  # fmt: skip
    phi, phi_next = Rows(values, indptr, indices), Rows(next_values, next_indptr, next_indices)
    for row in range(len(outcomes)):
        if not (outcome_is_sound(outcomes, row) and _row_is_sound(phi, row, width)):
            return row
        if not (outcomes[row, TERMINATED] or _row_is_sound(phi_next, row, width)):
            return row
    return -1
