"""Where the O(k) methods keep their numbers, and how a sparse row costs only its non-zeros.

The state is a *table* with a row for each feature, so that one feature is one or two cache lines. An update runs on
the *working set*: the features of the transition and of the trace, copied side by side into the rows of `work`, where
loops vectorise. For dense rows that is every feature, copied once for the whole batch.

Two things happen to every feature at every step: the l1 threshold and the decay of w. Outside the working set they are
only totalled. A feature catches up when it comes in.
"""

import math
from typing import NamedTuple

from tdserve.learning.algorithms.scales import reciprocal
from tdserve.learning.algorithms.stepping import soft_threshold
from tdserve.learning.kernels.jit import Floats, Ints, inlined, prefetch
from tdserve_client.batch import Rows

# The table's columns, which are also the first rows of `work`. A method's table ends at the last one it needs.
SLOT = 0  # where the feature is in the working set, if `features[slot]` agrees
THETA, W = 1, 2
PAID = 3  # the total PENALTY when the feature last caught up
ERA = 4  # the W_ERA then; in the table, w is divided by the W_SCALE of that time
SCALE, TOP, SEEN = 5, 6, 7  # the column's scale, its largest size, and how often it was non-zero
THRESHOLD = 8  # the sum of all thresholds so far
DUAL = 9  # RDA's y, the sum of the steps
# The other rows of `work`.
PHI, NEXT, TRACE = 10, 11, 12
UNIT = 13  # 1 / scale**2; 1 with given steps
RATE = 14  # the feature's own factor on the step size; 1 with given steps
WORK_ROWS = 15

# Places in `totals`.
PENALTY = 0  # the sum of step size times eta
W_SCALE, W_ERA = 1, 2  # the product of w's decays is W_SCALE * ERA_SCALE**W_ERA
MEAN_LOAD, LOADS = 3, 4  # of the automatic step
TOTALS = 5

ERA_SCALE = 1e-50
ANNEAL = 300  # a feature's automatic step falls as 1 / sqrt(1 + SEEN / ANNEAL)


class Memory(NamedTuple):
    table: Floats
    totals: Floats
    work: Floats
    features: Ints  # the feature in each slot of the working set
    automatic: bool  # whether steps are
    dual: bool  # whether the method is RDA


@inlined
def rate(unit: float, seen: float) -> float:
    return unit / math.sqrt(1.0 + seen * (1 / ANNEAL))


@inlined
def decay_w(totals: Floats, factor: float) -> None:
    scale = totals[W_SCALE] * factor
    if scale == 0.0:
        scale, totals[W_ERA] = 1.0, totals[W_ERA] + 8  # enough eras to make any w zero
    while abs(scale) < ERA_SCALE:
        scale, totals[W_ERA] = scale / ERA_SCALE, totals[W_ERA] + 1
    totals[W_SCALE] = scale


@inlined
def load(memory: Memory, feature: int, slot: int) -> None:
    """Bring a feature up to date in a slot of the working set. The table's numbers stay as they are."""
    table, totals, work = memory.table, memory.totals, memory.work
    width = table.shape[1]
    memory.features[slot] = feature
    work[W, slot] = work[PHI, slot] = work[NEXT, slot] = work[TRACE, slot] = 0.0
    for field in range(THETA, width):
        work[field, slot] = table[feature, field]
    work[UNIT, slot] = reciprocal(table[feature, SCALE]) ** 2 if memory.automatic else 1.0
    work[RATE, slot] = 1.0
    if width > PAID and totals[PENALTY] != 0.0:
        owed = totals[PENALTY] - table[feature, PAID]
        if memory.automatic:
            owed *= rate(work[UNIT, slot], table[feature, SEEN])
        if memory.dual:
            work[THRESHOLD, slot] += owed
            work[THETA, slot] = soft_threshold(table[feature, DUAL], work[THRESHOLD, slot])
        else:
            work[THETA, slot] = soft_threshold(table[feature, THETA], owed)
    if width > ERA:
        eras = totals[W_ERA] - table[feature, ERA]
        work[W, slot] *= totals[W_SCALE] * (1.0 if eras == 0.0 else ERA_SCALE**eras if eras < 7 else 0.0)


@inlined
def store(memory: Memory, start: int, stop: int) -> bool:
    """Write slots back to the table, and say whether all their numbers are finite."""
    table, totals, work = memory.table, memory.totals, memory.work
    penalty, era, unscale = totals[PENALTY], totals[W_ERA], 1.0 / totals[W_SCALE]
    check = 0.0
    for slot in range(start, stop):
        feature = memory.features[slot]
        work[PAID, slot], work[ERA, slot] = penalty, era
        work[W, slot] *= unscale
        check += 0.0 * (work[THETA, slot] + work[W, slot])  # any other field that overflows reaches these or THRESHOLD
        if table.shape[1] > THRESHOLD:
            check += 0.0 * work[THRESHOLD, slot]
        for field in range(THETA, table.shape[1]):
            table[feature, field] = work[field, slot]
    return check == 0.0


@inlined
def admit(memory: Memory, values: Floats, indices: Ints, start: int, stop: int, target: int, size: int) -> int:
    """Add sparse entries to row `target` of a working set of this size, and return its new size."""
    for entry in range(start, stop):
        feature = indices[entry]
        place = memory.table[feature, SLOT]
        slot = int(place) if 0.0 <= place < size else size
        if slot == size or memory.features[slot] != feature:
            slot = size
            size += 1
            memory.table[feature, SLOT] = slot
            load(memory, feature, slot)
        memory.work[target, slot] += values[entry]
    return size


@inlined
def release_untraced(memory: Memory, size: int) -> tuple[int, bool]:
    """Store the features that are not in the trace. Return the new size, and whether what was stored is finite."""
    work, finite = memory.work, True
    for slot in range(size - 1, -1, -1):
        if work[TRACE, slot] == 0.0:
            finite &= store(memory, slot, slot + 1)
            size -= 1
            for field in range(THETA, WORK_ROWS):
                work[field, slot] = work[field, size]
            memory.features[slot] = memory.features[size]
            memory.table[memory.features[slot], SLOT] = slot
    return size, finite


@inlined
def expect(memory: Memory, rows: Rows, row: int) -> None:
    """Start fetching a coming row's features, so that a table larger than the cache costs little more."""
    width = memory.table.shape[1]
    for entry in range(rows.indptr[row], rows.indptr[row + 1]):
        prefetch(memory.table, rows.indices[entry] * width)
        prefetch(memory.table, rows.indices[entry] * width + width - 1)
