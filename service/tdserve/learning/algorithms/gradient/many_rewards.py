"""TD(lambda) for several rewards at once. They differ only in delta, so the trace and the steps are worked out once.

The rule is applied to a delta of 1 and weights of 0, which gives the *direction* of the step. The weights are a matrix
with a row for each feature, and a step adds direction delta^T to it. Several steps are added together, so that the
rows of a long trace are passed over once for all of them. Until then, each value counts those steps by itself.
"""

from typing import NamedTuple

from tdserve.learning.algorithms.base import TD_ERROR, VALUE
from tdserve.learning.algorithms.gradient import automatic, rules, traces, working_set
from tdserve.learning.algorithms.gradient.one_reward import FAILED, KERNEL_TYPES
from tdserve.learning.algorithms.gradient.working_set import NEXT, PHI, RATE, SHRINK, THETA, TUNINGS, Memory, Tuning
from tdserve.learning.algorithms.stepping import LAST_DISCOUNT, step_size
from tdserve.learning.kernels.jit import (
    INDICES,
    MATRIX,
    OUT_INDICES,
    OUT_MATRIX,
    OUT_VECTOR,
    STRIDED_MATRIX,
    VECTOR,
    Floats,
    Ints,
    as_tuple,
    inlined,
    kernel,
    prefetch,
)
from tdserve.learning.kernels.outcomes import discount
from tdserve.learning.kernels.rows import PENDING, add_eight, add_scaled, all_finite, fill
from tdserve_client.batch import RHO, Rows

STEPS, FEATURES = range(2)  # places in `counts`
SLOTS_IN_CACHE = 128  # phi and phi_next have most features in common, whose weights are so fetched only once
LONGEST_STEP = 1e290  # no number of shorter ones that a session can take adds up to infinity


class Weights(NamedTuple):
    """They are theta + directions deltas."""

    theta: Floats  # features x rewards, and perhaps some spare columns of zeros
    directions: Floats  # features x a multiple of PENDING, with zeros for the steps still to come
    deltas: Floats  # a row for each of those steps, as wide as theta
    moved: Ints  # begins with the features whose directions are not all zero
    counts: Ints  # of the pending steps, and of those features


@kernel(*KERNEL_TYPES, STRIDED_MATRIX, OUT_MATRIX, OUT_MATRIX, OUT_MATRIX, OUT_INDICES, OUT_INDICES, OUT_MATRIX)
def learn(
    values: Floats, indptr: Ints, indices: Ints, next_values: Floats, next_indptr: Ints, next_indices: Ints,
    outcomes: Floats, steps: int, settings: Floats, began: Floats, table: Floats, totals: Floats, carry: Floats,
    trace_indices: Ints, trace_values: Floats, work: Floats, features: Ints, predictions: Floats, rewards: Floats,
    theta: Floats, directions: Floats, deltas: Floats, moved: Ints, counts: Ints, scratch: Floats,
) -> int:  # fmt: skip
    """As `one_reward.learn`. `scratch` has a row of values and one of TD errors, each followed by its `along`."""
    tuning = Tuning(*as_tuple(settings, TUNINGS))
    memory, weights = Memory(tuning, table, totals, work, features), Weights(theta, directions, deltas, moved, counts)
    phi, phi_next = Rows(values, indptr, indices), Rows(next_values, next_indptr, next_indices)
    sparse, sound = len(indptr) > 0, True
    value, delta = scratch[0, : rewards.shape[1]], scratch[1, : rewards.shape[1]]
    size = min(working_set.begin(memory, sparse, trace_indices, trace_values), len(table))
    for row in range(len(outcomes)):
        if sparse:
            size = working_set.take_sparse(memory, size, phi, phi_next, outcomes, row)
        else:
            sound = working_set.take_dense(memory, phi, phi_next, outcomes, row)
        rho, g = outcomes[row, RHO], discount(outcomes, row)
        _td_errors(weights, memory, size, rewards[row], g, scratch)
        for r in range(len(delta)):
            predictions[row, 2 * r + VALUE], predictions[row, 2 * r + TD_ERROR] = value[r], delta[r]
        sound &= all_finite(delta)

        alpha, reach = step_size(tuning.alpha, tuning.alpha_offset, tuning.alpha_power, steps + row), 0.0
        if not tuning.alpha:
            if automatic.rescale(work, size):
                _shrink(weights, memory, size, began, len(delta))
                _td_errors(weights, memory, size, rewards[row], g, scratch)
            reach = automatic.set_rates(work, size)[1]
        z_norm = traces.advance(memory, size, rho, alpha, carry)[1]
        carry[LAST_DISCOUNT] = g
        if reach > 0.0:
            alpha = automatic.step_size(totals, rho, reach, z_norm, 1.0)
        unit_step = rules.Step(alpha, 0.0, 1.0, rho, g, tuning.trace_decay, 1.0, 0.0, 0.0, 0.0)
        rules.td(working_set.vectors(work, size, RATE), unit_step)
        sound &= _add_step(weights, features, work[THETA, :size], delta)
        fill(work[THETA, :size], 0.0)

        size, finite = working_set.finish_row(memory, size, sparse, outcomes, row, carry)
        if not (sound and finite):
            return FAILED
    return size if working_set.store(memory, 0, size) and all_finite(totals) and all_finite(carry) else FAILED


@kernel(VECTOR, INDICES, INDICES, MATRIX, MATRIX, MATRIX, OUT_VECTOR, OUT_MATRIX)
def predict(
    values: Floats, indptr: Ints, indices: Ints, theta: Floats, directions: Floats, deltas: Floats, along: Floats,
    out: Floats,
) -> None:  # fmt: skip
    """The values of sparse rows."""
    for row in range(len(out)):
        first, last = indptr[row], indptr[row + 1]
        fill(out[row], 0.0)
        fill(along, 0.0)
        _add_rows(theta, directions, indices[first:last], values[first:last], out[row], along)
        _add_steps(out[row], along, deltas)


@inlined
def _td_errors(weights: Weights, memory: Memory, size: int, rewards: Floats, g: float, scratch: Floats) -> None:
    count = weights.theta.shape[1]
    for side in range(2):
        fill(scratch[side], 0.0)
    for first in range(0, size, SLOTS_IN_CACHE):
        last = min(first + SLOTS_IN_CACHE, size)
        for side, field in enumerate((PHI, NEXT)):
            x, out, along = memory.work[field, first:last], scratch[side, :count], scratch[side, count:]
            _add_rows(weights.theta, weights.directions, memory.features[first:last], x, out, along)
    for side in range(2):
        _add_steps(scratch[side, :count], scratch[side, count:], weights.deltas)
    for r in range(len(rewards)):
        scratch[1, r] = rewards[r] + g * scratch[1, r] - scratch[0, r]


@inlined
def _add_rows(theta: Floats, directions: Floats, features: Ints, x: Floats, out: Floats, along: Floats) -> None:
    """For the row that has x at these features, add x theta to `out` and x directions to `along`."""
    a = b = c = found = 0  # the last three non-zeros: four rows at a time keep the memory busy
    for d in range(len(x)):
        if x[d] != 0.0:
            for first in range(0, len(along), PENDING):
                _add_scaled_eight(along[first:], x[d], directions[features[d], first:])
            found += 1
            if found % 4 == 0:
                p, q, r, s = theta[features[a]], theta[features[b]], theta[features[c]], theta[features[d]]
                xp, xq, xr, xs = x[a], x[b], x[c], x[d]
                for j in range(len(out)):
                    out[j] += xp * p[j] + xq * q[j] + xr * r[j] + xs * s[j]
            a, b, c = d, a, b
    for n in range(found % 4):
        add_scaled(out, x[(a, b, c)[n]], theta[features[(a, b, c)[n]]])


@inlined
def _add_scaled_eight(target: Floats, factor: float, x: Floats) -> None:
    for j in range(PENDING):  # a constant, which leaves no loop
        target[j] += factor * x[j]


@inlined
def _add_steps(target: Floats, factors: Floats, deltas: Floats) -> None:
    for first in range(0, len(deltas), PENDING):
        add_eight(target, factors[first:], deltas[first:])


@inlined
def _add_step(weights: Weights, features: Ints, direction: Floats, delta: Floats) -> bool:
    """Say whether the weights stay finite."""
    counts, length, error = weights.counts, 0.0, 0.0
    for s in range(len(direction)):
        if direction[s] != 0.0:
            earlier, last = weights.directions[features[s]], counts[STEPS] - 1
            while last >= 0 and earlier[last] == 0.0:
                last -= 1
            if last < 0:
                weights.moved[counts[FEATURES]] = features[s]
                counts[FEATURES] += 1
            earlier[counts[STEPS]] = direction[s]
            length += abs(direction[s])
    for r in range(len(delta)):
        weights.deltas[counts[STEPS], r] = delta[r]
        error += abs(delta[r])
    counts[STEPS] += 1
    if counts[STEPS] == len(weights.deltas):
        _add_pending(weights)
    return length * error < LONGEST_STEP


@inlined
def _add_pending(weights: Weights) -> None:
    moved, width = weights.moved[: weights.counts[FEATURES]], weights.theta.shape[1]
    for n, feature in enumerate(moved):
        for line in range(0, width if n + 1 < len(moved) else 0, working_set.LANES):
            prefetch(weights.theta, moved[n + 1] * width + line)
        _add_steps(weights.theta[feature], weights.directions[feature], weights.deltas)
        fill(weights.directions[feature], 0.0)
    weights.counts[STEPS] = weights.counts[FEATURES] = 0


@inlined
def _shrink(weights: Weights, memory: Memory, size: int, began: Floats, rewards: int) -> None:
    for s in range(size):
        factor, feature = memory.work[SHRINK, s], memory.features[s]
        if factor != 1.0:
            _add_pending(weights)
            for r in range(rewards):
                start = began[r, feature] if len(began) else 0.0
                weights.theta[feature, r] = start + factor * (weights.theta[feature, r] - start)
