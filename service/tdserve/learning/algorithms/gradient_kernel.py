"""The one kernel of the O(k) methods: trace, step size, rule and shrinkage, on the working set."""

import math
from typing import NamedTuple

from numba.np.unsafe.ndarray import to_fixed_tuple

from tdserve.learning.algorithms import gradient_rules as rules
from tdserve.learning.algorithms import guard, scales, working_set
from tdserve.learning.algorithms.base import TD_ERROR, VALUE
from tdserve.learning.algorithms.stepping import LAST_DISCOUNT, LAST_VALUE, TRACE_NORM, soft_threshold, step_size
from tdserve.learning.algorithms.working_set import (
    ANNEAL,
    DUAL,
    LOADS,
    MEAN_LOAD,
    NEXT,
    PENALTY,
    PHI,
    RATE,
    SCALE,
    SEEN,
    THETA,
    THRESHOLD,
    TOP,
    TRACE,
    UNIT,
    Memory,
    W,
)  # fmt: skip
from tdserve.learning.kernels.jit import (
    INDICES,
    INT,
    OUT_INDICES,
    OUT_MATRIX,
    OUT_VECTOR,
    VECTOR,
    Floats,
    Ints,
    inlined,
    kernel,
    prefetch,
)
from tdserve.learning.kernels.outcomes import BATCH, discount, ends_episode, outcome_is_sound
from tdserve.learning.kernels.rows import all_finite, dot, fill
from tdserve_client.batch import LARGEST, REWARD, RHO, TERMINATED, Rows

LANES = 8  # dense rows are padded with zeros to whole vectors of this many numbers
LOOK_AHEAD = 2  # rows between asking for a sparse row's features and using them
BELOW_ROUNDING = 1e-17  # a trace entry this much smaller than the whole trace is dropped
GTD_AVERAGING = 0.01  # gtd's automatic beta
KEPT_NOISE = 0.3  # the share of a step that counts as noise once RDA keeps the weight, which then shrinks far less
FAILED = -1


class Tuning(NamedTuple):
    """A method's settings as numbers. An `alpha` of 0 means automatic steps."""

    rule: float
    alpha: float
    alpha_offset: float
    alpha_power: float
    beta: float
    beta_offset: float
    beta_power: float
    decay: float
    w_decay: float
    guarded: float  # whether w_decay is "auto"
    eta: float
    tau: float  # with an automatic eta, how many standard deviations of noise the threshold spans; otherwise 0
    dual: float


TUNINGS = len(Tuning._fields)


@inlined
def _copy_checked(source: Floats, target: Floats) -> bool:
    sound = True
    for j in range(len(source)):
        target[j] = source[j]
        sound &= abs(source[j]) <= LARGEST
    return sound


@inlined
def _expect_dense(values: Floats, row: int, k: int) -> None:
    """Start fetching a coming row while this one is worked on. Asking past the end is harmless."""
    for line in range(row * k, row * k + min(k, 1024), LANES):
        prefetch(values, line)


@inlined
def _products(work: Floats, size: int) -> tuple[float, float, float]:
    """theta.phi, theta.phi_next and w.phi."""
    value = next_value = phi_w = 0.0
    for s in range(size):
        value += work[THETA, s] * work[PHI, s]
        next_value += work[THETA, s] * work[NEXT, s]
        phi_w += work[W, s] * work[PHI, s]
    return value, next_value, phi_w


@inlined
def _rescale(memory: Memory, size: int, theta0: Floats, estimate: bool) -> None:
    """An estimated threshold grew as 1 / m, like the steps; a given one as 1 / m**2, like the rates."""
    work = memory.work
    for s in range(size):
        before = work[SCALE, s]
        factor = scales.take_in(work[PHI], work[NEXT], work[SCALE], work[TOP], s)
        if work[SCALE, s] != before:
            start = theta0[memory.features[s]] if len(theta0) else 0.0
            work[UNIT, s] = scales.reciprocal(work[SCALE, s]) ** 2
            work[THETA, s] = start + factor * (work[THETA, s] - start)
            work[W, s] *= factor
            work[THRESHOLD, s] *= factor if estimate else factor * factor
            if memory.dual:
                work[DUAL, s] = start + factor * (work[DUAL, s] - start)
                work[THETA, s] = soft_threshold(work[DUAL, s], work[THRESHOLD, s])


@inlined
def _set_rates(work: Floats, size: int) -> tuple[float, float]:
    """Count the row's features and set their rates. Return |phi / m|**2 and |phi_next / m|**2."""
    norm = next_norm = 0.0
    for s in range(size):
        scales.raise_top(work[PHI], work[TOP], s)
        work[SEEN, s] += 1.0 if work[PHI, s] != 0.0 else 0.0
    for s in range(size):
        work[RATE, s] = working_set.rate(work[UNIT, s], work[SEEN, s])
        norm += work[PHI, s] * work[UNIT, s] * work[PHI, s]
        next_norm += work[NEXT, s] * work[UNIT, s] * work[NEXT, s]
    return norm, next_norm


@inlined
def _automatic_step(totals: Floats, load: float, noise: float) -> float:
    """Half the reciprocal of the usual load, times `noise`, and never so long that this transition overshoots."""
    totals[LOADS] = min(totals[LOADS] + 1, 1000)
    mean = totals[MEAN_LOAD] if totals[LOADS] > 1 else load
    totals[MEAN_LOAD] = mean + (min(noise * load, 10 * mean) - mean) / totals[LOADS]
    return float(1 / max(2 * totals[MEAN_LOAD], load))


@inlined
def _update_trace(work: Floats, size: int, keep: float, add: float, last_norm: float) -> tuple[float, float]:
    """z = keep * z + add * phi. Return z.w and |z / m|**2."""
    floor = BELOW_ROUNDING**2 * last_norm
    z_w = norm = 0.0
    for s in range(size):
        old = work[TRACE, s]
        z = (0.0 if old * work[UNIT, s] * old <= floor else keep * old) + add * work[PHI, s]
        work[TRACE, s] = z
        z_w += z * work[W, s]
        norm += z * work[UNIT, s] * z
    return z_w, norm


@inlined
def _update_weights(
    work: Floats, size: int, move: rules.Move, w_keep: float, w_rate: int, shrink: float, estimate: bool, dual: bool,
    bare: bool,
) -> None:  # fmt: skip
    """Take the step, then shrink. The flags are constants at each call, which leaves a plain loop.

    `bare` says that there is no trace and that every rate is 1, so that neither needs reading.
    IST: theta = S(theta + step, v). RDA: y += step; theta = S(y, the sum of all v).
    v is the step size times eta; with `estimate`, the growth of tau times the root of the summed squared TD steps.
    """
    for s in range(size):
        z, phi = 0.0 if bare else work[TRACE, s], work[PHI, s]
        rate, rate_of_w = (1.0, 1.0) if bare else (work[RATE, s], work[w_rate, s])
        step = rate * (move.z * z + move.phi * phi + move.phi_next * work[NEXT, s])
        work[W, s] = w_keep * work[W, s] + rate_of_w * (move.w_z * z + move.w_phi * phi)
        amount = rate * shrink
        if estimate:
            amount *= KEPT_NOISE if dual and work[THETA, s] != 0.0 else 1.0
            total = math.sqrt(work[THRESHOLD, s] ** 2 + (amount * phi) ** 2)
            amount = total - work[THRESHOLD, s]
            work[THRESHOLD, s] = total
        elif dual:
            work[THRESHOLD, s] += amount
        if dual:
            work[DUAL, s] += step
            work[THETA, s] = soft_threshold(work[DUAL, s], work[THRESHOLD, s])
        else:
            work[THETA, s] = soft_threshold(work[THETA, s] + step, amount)


@inlined
def _step(
    memory: Memory, size: int, tuning: Tuning, reward: float, rho: float, g: float, steps: int, carry: Floats,
    theta0: Floats,
) -> tuple[float, float]:  # fmt: skip
    """Learn from the transition in the working set. Return its value and TD error, before any clipping."""
    work, totals, rule = memory.work, memory.totals, int(tuning.rule)
    value, next_value, phi_w = _products(work, size)
    prediction = value, reward + g * next_value - value
    norm = next_norm = 0.0
    if memory.automatic:
        if scales.is_unusual(work[PHI, :size], work[NEXT], work[SCALE], work[TOP]):
            _rescale(memory, size, theta0, tuning.tau > 0)
            value, next_value, phi_w = _products(work, size)
        norm, next_norm = _set_rates(work, size)
    delta = reward + g * next_value - value
    alpha = step_size(tuning.alpha, tuning.alpha_offset, tuning.alpha_power, steps)
    beta = step_size(tuning.beta, tuning.beta_offset, tuning.beta_power, steps)
    w_decay = tuning.w_decay
    if tuning.guarded and guard.is_alarmed(totals, reward, rho, value, g * next_value):
        rule, w_decay = rules.GTD2, 0.0

    traced = tuning.decay > 0
    phi_z = dot(work[PHI, :size], work[TRACE]) if rule == rules.TRUE_ONLINE else 0.0
    keep, add = rules.trace_weights(rule, rho, tuning.decay, alpha, phi_z, carry)
    z_w, z_norm = add * phi_w, add * add * norm
    if traced:
        z_w, z_norm = _update_trace(work, size, keep, add, carry[TRACE_NORM])
        carry[TRACE_NORM] = z_norm
    move = rules.move(rule, rules.Seen(rho, g, tuning.decay, value, delta, phi_w, z_w), alpha, carry)
    carry[LAST_DISCOUNT], carry[LAST_VALUE] = g, next_value

    w_keep, w_rate = 1 - beta * w_decay, RATE
    if memory.automatic:
        reach = max(norm, next_norm)
        if reach == 0.0:
            return prediction
        load = max(max(1.0, rho) * reach, math.sqrt(z_norm * reach))
        # In gtd2 theta and w circle each other, and noise widens the circle by rho squared.
        alpha = beta = _automatic_step(totals, load, max(1.0, rho) if rule == rules.GTD2 else 1.0)
        w_keep = 1 - w_decay * alpha / math.sqrt(1 + steps / ANNEAL)
        if rule == rules.GTD:
            beta, w_keep, w_rate = GTD_AVERAGING, 1 - GTD_AVERAGING, UNIT
    if w_keep != 1.0:
        working_set.decay_w(totals, w_keep)
    totals[PENALTY] += alpha * tuning.eta

    along = 0.0 if traced else add  # without a trace z is add * phi, and the TRACE row stays zero
    move = rules.Move(
        alpha * move.z, alpha * (move.phi + along * move.z), alpha * move.phi_next,
        beta * move.w_z, beta * (move.w_phi + along * move.w_z),
    )  # fmt: skip
    error = phi_w if rule == rules.GTD else delta  # gtd's steps are far shorter than TD's, and so is their noise
    shrink = alpha * (tuning.tau * rho * error if tuning.tau else tuning.eta)
    if tuning.tau and memory.dual:
        _update_weights(work, size, move, w_keep, w_rate, shrink, True, True, False)
    elif tuning.tau:
        _update_weights(work, size, move, w_keep, w_rate, shrink, True, False, False)
    elif memory.dual:
        _update_weights(work, size, move, w_keep, w_rate, shrink, False, True, False)
    elif traced or memory.automatic:
        _update_weights(work, size, move, w_keep, w_rate, shrink, False, False, False)
    else:
        _update_weights(work, size, move, w_keep, w_rate, shrink, False, False, True)
    return prediction


@kernel(
    *BATCH, INT, VECTOR, VECTOR, OUT_MATRIX, OUT_VECTOR, OUT_VECTOR, INDICES, VECTOR, OUT_MATRIX, OUT_INDICES,
    OUT_MATRIX,
)  # fmt: skip
def learn(
    values: Floats, indptr: Ints, indices: Ints, next_values: Floats, next_indptr: Ints, next_indices: Ints,
    outcomes: Floats, steps: int, settings: Floats, theta0: Floats, table: Floats, totals: Floats, carry: Floats,
    trace_indices: Ints, trace_values: Floats, work: Floats, features: Ints, predictions: Floats,
) -> int:  # fmt: skip
    """Apply a batch. Return the size of the working set, which still holds the trace, or FAILED.

    Dense numbers are checked as they are copied in, which saves reading the batch twice.
    """
    tuning = Tuning(*to_fixed_tuple(settings, TUNINGS))
    memory = Memory(table, totals, work, features, tuning.alpha == 0.0, tuning.dual != 0.0)
    phi, phi_next = Rows(values, indptr, indices), Rows(next_values, next_indptr, next_indices)
    sparse, k, count = len(indptr) > 0, len(table), len(outcomes)
    size = span = 0
    if sparse:
        size = working_set.admit(memory, trace_values, trace_indices, 0, len(trace_indices), TRACE, 0)
    else:
        size, span = k, (k + LANES - 1) // LANES * LANES
        for feature in range(k):
            working_set.load(memory, feature, feature)
        for field in range(len(work)):
            fill(work[field, k:span], 0.0)
        for entry in range(len(trace_indices)):
            work[TRACE, trace_indices[entry]] += trace_values[entry]

    sound = True
    for row in range(count):
        terminated = outcomes[row, TERMINATED] != 0.0
        if sparse:
            if row + LOOK_AHEAD < count:
                working_set.expect(memory, phi, row + LOOK_AHEAD)
                working_set.expect(memory, phi_next, row + LOOK_AHEAD)
            for s in range(size):
                work[PHI, s] = work[NEXT, s] = 0.0
            size = working_set.admit(memory, values, indices, indptr[row], indptr[row + 1], PHI, size)
            if not terminated:
                first, last = next_indptr[row], next_indptr[row + 1]
                size = working_set.admit(memory, next_values, next_indices, first, last, NEXT, size)
            span = size
        else:
            sound &= outcome_is_sound(outcomes, row) & _copy_checked(values[row * k : row * k + k], work[PHI])
            if terminated:
                fill(work[NEXT, :k], 0.0)
            else:
                sound &= _copy_checked(next_values[row * k : row * k + k], work[NEXT])
            _expect_dense(next_values, row + 1, k)

        reward, rho, g = outcomes[row, REWARD], outcomes[row, RHO], discount(outcomes, row)
        value, delta = _step(memory, span, tuning, reward, rho, g, steps + row, carry, theta0)
        predictions[row, VALUE], predictions[row, TD_ERROR] = value, delta
        if not sparse:
            _expect_dense(values, row + 2, k)
        if not (sound and math.isfinite(delta)):
            return FAILED

        if ends_episode(outcomes, row):
            fill(work[TRACE, :size], 0.0)
            fill(carry[:4], 0.0)
        if sparse and tuning.decay > 0:
            size, sound = working_set.release_untraced(memory, size)
        elif sparse:
            size, sound = 0, working_set.store(memory, 0, size)

    sound &= working_set.store(memory, 0, size)
    return size if sound and all_finite(totals) and all_finite(carry[:4]) else FAILED


@kernel(VECTOR, OUT_MATRIX, OUT_VECTOR, INDICES, INT, OUT_MATRIX, OUT_INDICES, OUT_VECTOR)
def read(
    settings: Floats,
    table: Floats,
    totals: Floats,
    indices: Ints,
    field: int,
    work: Floats,
    features: Ints,
    out: Floats,
) -> None:
    """One field of the features in `indices`, or of all if it is empty, as they would be after catching up."""
    tuning = Tuning(*to_fixed_tuple(settings, TUNINGS))
    memory = Memory(table, totals, work, features, tuning.alpha == 0.0, tuning.dual != 0.0)
    for n in range(len(out)):
        working_set.load(memory, indices[n] if len(indices) else n, 0)
        out[n] = work[field, 0]
