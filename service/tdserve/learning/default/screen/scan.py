"""The pass that every transition takes: is it tame? If so, the ranges widen to hold it."""

from tdserve.learning.default.screen.ranges import (
    ENDS_SEEN,
    HIGH,
    LOW,
    NEVER_ZERO,
    SEEN,
    SLOTS,
    USUAL,
    YOUNG,
    feature_limits,
    reward_limits,
)
from tdserve.learning.kernels.jit import INT, OUT_MATRIX, OUT_VECTOR, STRIDED_MATRIX, Floats, Ints, inlined, kernel
from tdserve.learning.kernels.outcomes import BATCH, discount, ends_episode
from tdserve_client.batch import TERMINATED, Rows

INSIDE, OUTSIDE, SUSPECT = range(3)  # a row within the ranges; one beyond them; one that this pass cannot clear


@inlined
def _values(rows: Rows, row: int, width: int) -> tuple[Floats, Ints]:
    if len(rows.indptr):
        start, stop = rows.indptr[row], rows.indptr[row + 1]
        return rows.values[start:stop], rows.indices[start:stop]
    return rows.values[row * width : (row + 1) * width], rows.indices[:0]


@inlined
def _place(rows: Rows, row: int, width: int, table: Floats, pooled: Floats) -> int:
    values, indices = _values(rows, row, width)
    low, high = table[LOW], table[HIGH]
    outside = 0
    if len(rows.indptr):
        present = 0
        for entry in range(len(values)):
            slot = indices[entry] & (SLOTS - 1)
            outside += (values[entry] < low[slot]) | (values[entry] > high[slot])
            present += (low[slot] > 0) | (high[slot] < 0)
        if present < pooled[NEVER_ZERO]:
            return SUSPECT
    else:
        for start in range(0, width, SLOTS):
            part = values[start : start + SLOTS]
            for j in range(len(part)):
                outside += (part[j] < low[j]) | (part[j] > high[j])
    if not outside:
        return INSIDE
    for entry in range(len(values)):
        slot, value = (indices[entry] if len(indices) else entry) & (SLOTS - 1), values[entry]
        if not low[slot] <= value <= high[slot]:
            least, most = feature_limits(low[slot], high[slot], table[SEEN, slot], pooled[USUAL])
            if not least <= value <= most:
                return SUSPECT
    return OUTSIDE


@inlined
def _widen(rows: Rows, row: int, width: int, table: Floats, pooled: Floats) -> None:
    values, indices = _values(rows, row, width)
    for entry in range(len(values)):
        slot, value = (indices[entry] if len(indices) else entry) & (SLOTS - 1), values[entry]
        low, high = table[LOW, slot], table[HIGH, slot]
        table[LOW, slot], table[HIGH, slot] = min(low, value), max(high, value)
        if low > 0 >= value or high < 0 <= value:
            pooled[NEVER_ZERO] -= 1
        elif low <= 0 <= high and not low <= value <= high and table[SEEN, slot] < YOUNG:
            pooled[USUAL] = max(pooled[USUAL], abs(value))


@inlined
def _count(rows: Rows, row: int, width: int, seen: Floats) -> None:
    values, indices = _values(rows, row, width)
    if len(rows.indptr):
        for entry in range(len(values)):
            seen[indices[entry] & (SLOTS - 1)] += values[entry] != 0
    else:
        for start in range(0, width, SLOTS):
            part = values[start : start + SLOTS]
            for j in range(len(part)):
                seen[j] += 1.0 if part[j] != 0 else 0.0


@kernel(*BATCH, STRIDED_MATRIX, INT, INT, INT, OUT_MATRIX, OUT_MATRIX, OUT_VECTOR)
def first_suspect(
    values: Floats, indptr: Ints, indices: Ints, next_values: Floats, next_indptr: Ints, next_indices: Ints,
    outcomes: Floats, rewards: Floats, start: int, stop: int, width: int, features: Floats, paid: Floats,
    pooled: Floats,
) -> int:  # fmt: skip
    """Believe the transitions from `start` up to the one returned. With a width of 0, only rewards are looked at."""
    phi, phi_next = Rows(values, indptr, indices), Rows(next_values, next_indptr, next_indices)
    for row in range(start, stop):
        ends = ends_episode(outcomes, row) or discount(outcomes, row) == 0
        for j in range(rewards.shape[1]):
            if not paid[LOW, j] <= rewards[row, j] <= paid[HIGH, j]:
                least, most = reward_limits(paid[LOW, j], paid[HIGH, j], paid[SEEN, j], ends, pooled[ENDS_SEEN])
                if not least <= rewards[row, j] <= most:
                    return row
        if width:
            states, worst = 1 if outcomes[row, TERMINATED] else 2, INSIDE
            for which in range(states):
                worst = max(worst, _place(phi_next if which else phi, row, width, features, pooled))
            if worst == SUSPECT:
                return row
            for which in range(states if worst == OUTSIDE else 0):
                _widen(phi_next if which else phi, row, width, features, pooled)
            _count(phi, row, width, features[SEEN])
        for j in range(rewards.shape[1]):
            paid[LOW, j], paid[HIGH, j] = min(paid[LOW, j], rewards[row, j]), max(paid[HIGH, j], rewards[row, j])
            paid[SEEN, j] += rewards[row, j] != 0
        pooled[ENDS_SEEN] += ends
    return stop
