"""Where the O(k) methods keep their numbers, and how a sparse row costs only its non-zeros.

The state is a *table* with a row for each feature, so that one feature is one or two cache lines. An update runs on
the *working set*: the features of the transition and of the trace, copied side by side into the rows of `work`, where
loops vectorise. For dense rows that is every feature, copied once for the whole batch.

Two things happen to every feature at every step: the l1 threshold and the decay of w. Outside the working set they are
only totalled. A feature catches up when it comes in.
"""

import math
from typing import NamedTuple

import numpy as np

from tdserve.learning.algorithms.gradient.rules import Vectors
from tdserve.learning.algorithms.scales import reciprocal
from tdserve.learning.algorithms.stepping import soft_threshold
from tdserve.learning.kernels.jit import Floats, Ints, inlined, prefetch
from tdserve.learning.kernels.outcomes import ends_episode, outcome_is_sound
from tdserve.learning.kernels.rows import all_finite, fill
from tdserve_client.batch import LARGEST, TERMINATED, Rows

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
RATE, ETA = 14, 15  # the feature's own factor on the step size, and its own penalty
SHRINK = 16  # the factor on what it has learned, after its scale grew
WORK_ROWS = 17

# Places in `totals`.
PENALTY = 0  # the sum of step size times eta, over sparse rows: with dense ones every feature pays at once
W_SCALE, W_ERA = 1, 2  # the product of w's decays is W_SCALE * ERA_SCALE**W_ERA
MEAN_LOAD, LOADS = 3, 4  # of the automatic step
TOTALS = 5

ERA_SCALE = 1e-50
ANNEAL = 300  # a feature's automatic step falls as 1 / sqrt(1 + SEEN / ANNEAL)
LANES = 8  # dense rows are padded with zeros to whole vectors of this many numbers
LOOK_AHEAD = 2  # rows between asking for a sparse row's features and using them


class Tuning(NamedTuple):
    """A method's settings as numbers."""

    rule: float
    fallback: float  # the rule while the guard is alarmed; the same where there is no guard
    alpha: float  # 0 for automatic steps
    alpha_offset: float
    alpha_power: float
    beta: float
    beta_offset: float
    beta_power: float
    trace_decay: float
    emphatic: float
    w_decay: float
    eta: float
    tau: float  # with an automatic eta, how many standard deviations of noise the threshold spans; otherwise 0


TUNINGS = len(Tuning._fields)


class Memory(NamedTuple):
    tuning: Tuning
    table: Floats
    totals: Floats
    work: Floats
    features: Ints  # the feature in each slot of the working set


@inlined
def is_dual(memory: Memory) -> bool:
    return bool(memory.table.shape[1] > DUAL)


@inlined
def vectors(work: Floats, size: int, w_rate: int) -> Vectors:
    return Vectors(
        work[THETA, :size], work[W], work[PHI], work[NEXT], work[TRACE], work[RATE], work[w_rate], work[ETA],
        work[DUAL], work[THRESHOLD],
    )  # fmt: skip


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
def _slots(start: int, stop: int) -> range:
    """Unsigned, since numba vectorises no loop whose index may be negative."""
    return range(np.uint64(start), np.uint64(stop))


@inlined
def load(memory: Memory, start: int, stop: int) -> None:
    """Bring the features of these slots up to date in the working set. The table's numbers stay as they are."""
    tuning, table, totals, work, features = memory
    width, slots = table.shape[1], _slots(start, stop)
    for s in slots:
        work[W, s], work[UNIT, s], work[RATE, s], work[ETA, s] = 0.0, 1.0, 1.0, tuning.eta
    penalty, w_scale, era = totals[PENALTY], totals[W_SCALE], totals[W_ERA]
    for field in range(THETA, width):
        if field != PAID or penalty != 0.0:
            for s in slots:
                work[field, s] = table[np.uint32(features[s]), field]
    if not tuning.alpha:
        for s in slots:
            work[UNIT, s] = reciprocal(work[SCALE, s]) ** 2
    if width > PAID and penalty != 0.0:
        for s in slots:
            work[PAID, s] = penalty - work[PAID, s]  # what it owes
        if not tuning.alpha:
            for s in slots:
                work[PAID, s] *= rate(work[UNIT, s], work[SEEN, s])
        if is_dual(memory):
            for s in slots:
                work[THRESHOLD, s] += work[PAID, s]
                work[THETA, s] = soft_threshold(work[DUAL, s], work[THRESHOLD, s])
        else:
            for s in slots:
                work[THETA, s] = soft_threshold(work[THETA, s], work[PAID, s])
    if tuning.w_decay:
        for s in slots:
            eras = era - work[ERA, s]
            work[W, s] *= w_scale * (1.0 if eras == 0.0 else ERA_SCALE**eras if eras < 7 else 0.0)


@inlined
def store(memory: Memory, start: int, stop: int) -> bool:
    """Write slots back to the table, and say whether all their numbers are finite."""
    _, table, totals, work, features = memory
    slots = _slots(start, stop)
    penalty, era, unscale = totals[PENALTY], totals[W_ERA], 1.0 / totals[W_SCALE]
    check = 0.0  # any other field that overflows reaches THETA, W or THRESHOLD
    for s in slots:
        work[PAID, s], work[ERA, s] = penalty, era
        work[W, s] *= unscale
        check += 0.0 * (work[THETA, s] + work[W, s])
    for field in range(THETA, table.shape[1]):
        if field != PAID or penalty != 0.0:
            for s in slots:
                table[np.uint32(features[s]), field] = work[field, s]
    return check == 0.0 and (table.shape[1] <= THRESHOLD or all_finite(work[THRESHOLD, start:stop]))


@inlined
def _admit(memory: Memory, values: Floats, indices: Ints, target: int, size: int) -> int:
    """Add sparse entries to row `target` of a working set of this size. Return its size; new slots await `load`."""
    table, work, features = memory.table, memory.work, memory.features
    for entry in range(len(indices)):
        feature = indices[entry]
        place = table[feature, SLOT]
        slot = int(place) if 0.0 <= place < size else size
        if slot == size or features[slot] != feature:
            slot = size
            size += 1
            table[feature, SLOT], features[slot] = slot, feature
            work[PHI, slot] = work[NEXT, slot] = work[TRACE, slot] = 0.0
        work[target, slot] += values[entry]
    return size


@inlined
def begin(memory: Memory, sparse: bool, trace_indices: Ints, trace_values: Floats) -> int:
    """Fill the working set for a batch, and return its size, with any padding."""
    work, k = memory.work, len(memory.table)
    if sparse:
        size = loaded = _admit(memory, trace_values, trace_indices, TRACE, 0)
    else:
        size, loaded = (k + LANES - 1) // LANES * LANES, k
        for field in range(WORK_ROWS):
            fill(work[field, size - LANES :][:LANES], 0.0)
        for feature in range(k):
            memory.features[feature], work[TRACE, feature] = feature, 0.0
        for entry in range(len(trace_indices)):
            work[TRACE, trace_indices[entry]] += trace_values[entry]
    load(memory, 0, loaded)
    return size


@inlined
def take_sparse(memory: Memory, size: int, phi: Rows, phi_next: Rows, outcomes: Floats, row: int) -> int:
    """Put a transition in the working set, and return its new size."""
    if row + LOOK_AHEAD < len(outcomes):
        _expect_features(memory.table, phi, row + LOOK_AHEAD)
        _expect_features(memory.table, phi_next, row + LOOK_AHEAD)
    for s in range(size):
        memory.work[PHI, s] = memory.work[NEXT, s] = 0.0
    first, last = phi.indptr[row], phi.indptr[row + 1]
    grown = _admit(memory, phi.values[first:last], phi.indices[first:last], PHI, size)
    if not outcomes[row, TERMINATED]:
        first, last = phi_next.indptr[row], phi_next.indptr[row + 1]
        grown = _admit(memory, phi_next.values[first:last], phi_next.indices[first:last], NEXT, grown)
    load(memory, size, grown)
    return grown


@inlined
def take_dense(memory: Memory, phi: Rows, phi_next: Rows, outcomes: Floats, row: int) -> bool:
    """Put a transition in the working set. Say whether its numbers are allowed, which saves reading the batch twice."""
    work, k = memory.work, len(memory.table)
    sound = outcome_is_sound(outcomes, row) & _copy_checked(phi.values[row * k : row * k + k], work[PHI])
    if outcomes[row, TERMINATED]:
        fill(work[NEXT, :k], 0.0)
    else:
        sound &= _copy_checked(phi_next.values[row * k : row * k + k], work[NEXT])
    expect_dense(phi_next, row + 1, k)
    return sound


@inlined
def finish_row(memory: Memory, size: int, sparse: bool, outcomes: Floats, row: int, carry: Floats) -> tuple[int, bool]:
    """Store the features that are no longer needed. Return the new size, and whether what was stored is finite."""
    work, features = memory.work, memory.features
    if ends_episode(outcomes, row):
        fill(work[TRACE, :size], 0.0)
        fill(carry, 0.0)
    if not sparse:
        return size, True
    kept = size if memory.tuning.trace_decay else 0
    for slot in range(kept - 1, -1, -1):
        if work[TRACE, slot] == 0.0:
            kept -= 1
            for field in range(THETA, SHRINK):
                work[field, slot], work[field, kept] = work[field, kept], work[field, slot]
            features[slot], features[kept] = features[kept], features[slot]
            memory.table[features[slot], SLOT] = slot
    return kept, store(memory, kept, size)


@inlined
def _copy_checked(source: Floats, target: Floats) -> bool:
    sound = True
    for j in range(len(source)):
        target[j] = source[j]
        sound &= abs(source[j]) <= LARGEST
    return sound


@inlined
def expect_dense(rows: Rows, row: int, k: int) -> None:
    """Start fetching a coming row while this one is worked on."""
    for line in range(row * k, min(row * k + min(k, 1024), len(rows.values)), LANES):
        prefetch(rows.values, line)


@inlined
def _expect_features(table: Floats, rows: Rows, row: int) -> None:
    """Start fetching a coming row's features, so that a table larger than the cache costs little more."""
    width = table.shape[1]
    for entry in range(rows.indptr[row], rows.indptr[row + 1]):
        prefetch(table, rows.indices[entry] * width)
        prefetch(table, rows.indices[entry] * width + width - 1)
