"""How kernels read a batch, and the check of its numbers."""

from tdserve.learning.kernels.jit import INT, STRIDED_MATRIX, Floats, Ints, inlined, kernel
from tdserve.learning.kernels.rows import ROWS
from tdserve_client.batch import (
    GAMMA,
    LARGEST,
    REWARD,
    RHO,
    TERMINATED,
    TRUNCATED,
    Batch,
    Rows,
)

BATCH = (*ROWS, *ROWS, STRIDED_MATRIX)  # the kernel types of `*batch.arrays()`


def is_sound(batch: Batch, width: int) -> bool:
    """Whether every number and index of the rows and outcomes is in range. An ignored observation's may not be."""
    return _first_unsound(*batch.phi, *(batch.phi if batch.observed else batch.phi_next), batch.outcomes, width) < 0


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
