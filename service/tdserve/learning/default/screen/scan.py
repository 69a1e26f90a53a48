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
def _slot(indices: Ints, entry: int) -> int:
    return int(indices[entry] if len(indices) else entry) & (SLOTS - 1)


@inlined
def _tally_if_inside(here: Floats, there: Floats, table: Floats) -> bool:
    """The usual case for dense rows, in one vectorised loop."""
    low, high, seen = table[LOW], table[HIGH], table[SEEN]
    is_outside = False
    for j in range(len(here)):
        is_outside |= (min(here[j], there[j]) < low[j]) | (max(here[j], there[j]) > high[j])
        seen[j] += 1.0 if here[j] != 0 else 0.0
    for j in range(len(here) * is_outside):
        seen[j] -= 1.0 if here[j] != 0 else 0.0
    return not is_outside


@inlined
def _place(values: Floats, indices: Ints, table: Floats, pooled: Floats) -> int:
    place, present = INSIDE, 0
    for entry in range(len(values)):
        slot, value = _slot(indices, entry), values[entry]
        low, high = table[LOW, slot], table[HIGH, slot]
        present += (low > 0) | (high < 0)
        if not low <= value <= high:
            least, most = feature_limits(low, high, table[SEEN, slot], pooled[USUAL])
            if not least <= value <= most:
                return SUSPECT
            place = OUTSIDE
    return SUSPECT if present < pooled[NEVER_ZERO] else place  # a sparse row may leave out a wild 0


@inlined
def _widen(values: Floats, indices: Ints, table: Floats, pooled: Floats) -> None:
    for entry in range(len(values)):
        slot, value = _slot(indices, entry), values[entry]
        low, high = table[LOW, slot], table[HIGH, slot]
        if not low <= value <= high:
            table[LOW, slot], table[HIGH, slot] = min(low, value), max(high, value)
            if low > 0 >= value or high < 0 <= value:
                pooled[NEVER_ZERO] -= 1
            elif low <= 0 <= high and table[SEEN, slot] < YOUNG:
                pooled[USUAL] = max(pooled[USUAL], abs(value))


@inlined
def _believe_if_tame(phi: Rows, following: Rows, row: int, width: int, table: Floats, pooled: Floats) -> bool:
    worst = INSIDE
    for rows in (phi, following):
        values, indices = _values(rows, row, width)
        worst = max(worst, _place(values, indices, table, pooled))
    if worst == SUSPECT:
        return False
    if worst == OUTSIDE:
        for rows in (phi, following):
            values, indices = _values(rows, row, width)
            _widen(values, indices, table, pooled)
    values, indices = _values(phi, row, width)
    for entry in range(len(values)):
        table[SEEN, _slot(indices, entry)] += values[entry] != 0
    return True


@kernel(*BATCH, STRIDED_MATRIX, INT, INT, INT, OUT_MATRIX, OUT_MATRIX, OUT_VECTOR)
def first_suspect(
    values: Floats, indptr: Ints, indices: Ints, next_values: Floats, next_indptr: Ints, next_indices: Ints,
    outcomes: Floats, rewards: Floats, start: int, stop: int, width: int, features: Floats, paid: Floats,
    pooled: Floats,
) -> int:  # fmt: skip
    """Believe the transitions from `start` up to the one returned. With a width of 0, only rewards are looked at."""
    phi, phi_next = Rows(values, indptr, indices), Rows(next_values, next_indptr, next_indices)
    is_plain = not len(indptr) and width <= SLOTS
    for row in range(start, stop):
        ends = ends_episode(outcomes, row) or discount(outcomes, row) == 0
        for j in range(rewards.shape[1]):
            if not paid[LOW, j] <= rewards[row, j] <= paid[HIGH, j]:
                least, most = reward_limits(paid[LOW, j], paid[HIGH, j], paid[SEEN, j], ends, pooled[ENDS_SEEN])
                if not least <= rewards[row, j] <= most:
                    return row
        following = phi if outcomes[row, TERMINATED] else phi_next
        first, last = row * width, (row + 1) * width
        is_usual = is_plain and _tally_if_inside(values[first:last], following.values[first:last], features)
        if width and not (is_usual or _believe_if_tame(phi, following, row, width, features, pooled)):
            return row
        for j in range(rewards.shape[1]):
            paid[LOW, j], paid[HIGH, j] = min(paid[LOW, j], rewards[row, j]), max(paid[HIGH, j], rewards[row, j])
            paid[SEEN, j] += rewards[row, j] != 0
        pooled[ENDS_SEEN] += ends
    return stop
