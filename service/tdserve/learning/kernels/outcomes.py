"""How kernels read a batch, and the check of its numbers."""

from typing import NoReturn

import numpy as np

from tdserve.learning.kernels.jit import INT, STRIDED_MATRIX, Floats, Ints, inlined, kernel
from tdserve.learning.kernels.rows import ROWS
from tdserve_client.batch import (
    GAMMA,
    LARGEST,
    OUTCOME_FIELDS,
    REWARD,
    RHO,
    TERMINATED,
    TRUNCATED,
    Batch,
    InputSpec,
    Rows,
)
from tdserve_client.errors import InvalidInput

BATCH = (*ROWS, *ROWS, STRIDED_MATRIX)  # the kernel types of `*batch.arrays()`


def check(batch: Batch, layout: InputSpec) -> None:
    """Refuse the first number that is out of range, by field and position."""
    row = _first_unsound(*batch.arrays(), layout.width)
    if row < 0:
        return
    for field, value in zip(OUTCOME_FIELDS, batch.outcomes[row].tolist(), strict=True):
        name = batch.naming.format(row=row, field=field)
        if not abs(value) <= LARGEST:
            _refuse_number(value, name)
        if field == "rho" and value < 0:
            raise InvalidInput("out_of_range", f"rho is {value:g}; it must be at least 0", name)
        if field == "gamma" and not 0 <= value <= 1:
            raise InvalidInput("out_of_range", f"gamma is {value:g}; it must be from 0 to 1", name)
        if field in ("terminated", "truncated") and value not in (0, 1):
            raise InvalidInput("out_of_range", f"{field} is {value:g}; it must be true, false, 1 or 0", name)
    for field, rows in ((layout.row_field, batch.phi), (f"{layout.row_field}_next", batch.phi_next)):
        check_rows(rows.part(row, row + 1, layout.width), layout, batch.naming.format(row=row, field=field))
    raise AssertionError("the kernel and its explanation disagree")


def check_rows(rows: Rows, layout: InputSpec, name: str) -> None:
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
        raise InvalidInput("bad_index", detail, f"{name.format(row=row)}.indices[{position}]")


def _locate(rows: Rows, entry: int, width: int) -> tuple[int, int]:
    if not rows.is_sparse:
        return divmod(entry, width)
    row = int(np.searchsorted(rows.indptr, entry, side="right")) - 1
    return row, entry - rows.indptr[row]


def _refuse_number(value: float, name: str) -> NoReturn:
    if np.isfinite(value):
        raise InvalidInput("out_of_range", f"{value:g} is too large; a number's size is at most 1e50", name)
    raise InvalidInput("not_finite", f"numbers must be finite, and this one is {value}", name)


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
