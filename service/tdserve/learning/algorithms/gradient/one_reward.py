"""The loop that calls a rule: for each transition its TD error, trace and step sizes, then the rule itself."""

import math

from tdserve.learning.algorithms.base import TD_ERROR, VALUE
from tdserve.learning.algorithms.gradient import automatic, guard, rules, traces, working_set
from tdserve.learning.algorithms.gradient.working_set import (
    ANNEAL,
    DUAL,
    NEXT,
    PENALTY,
    PHI,
    RATE,
    SHRINK,
    THETA,
    THRESHOLD,
    TUNINGS,
    UNIT,
    Memory,
    Tuning,
    W,
)
from tdserve.learning.algorithms.stepping import LAST_DISCOUNT, LAST_VALUE, soft_threshold, step_size
from tdserve.learning.kernels.jit import (
    INDICES,
    INT,
    MATRIX,
    OUT_INDICES,
    OUT_MATRIX,
    OUT_VECTOR,
    VECTOR,
    Floats,
    Ints,
    as_tuple,
    inlined,
    kernel,
)
from tdserve.learning.kernels.outcomes import BATCH, discount
from tdserve.learning.kernels.rows import all_finite
from tdserve_client.batch import REWARD, RHO, Rows

GTD_AVERAGING = 0.01  # gtd's automatic beta
FAILED = -1
# After the batch: steps, tuning, began, table, totals, the carry's three parts, work, features and predictions.
KERNEL_TYPES = (
    *BATCH, INT, VECTOR, MATRIX, OUT_MATRIX, OUT_VECTOR, OUT_VECTOR, INDICES, VECTOR, OUT_MATRIX, OUT_INDICES,
    OUT_MATRIX,
)  # fmt: skip


@kernel(*KERNEL_TYPES)
def learn(
    values: Floats, indptr: Ints, indices: Ints, next_values: Floats, next_indptr: Ints, next_indices: Ints,
    outcomes: Floats, steps: int, tuning: Floats, began: Floats, table: Floats, totals: Floats, carry: Floats,
    trace_indices: Ints, trace_values: Floats, work: Floats, features: Ints, predictions: Floats,
) -> int:  # fmt: skip
    """Apply a batch. Return the size of the working set, which still holds the trace, or FAILED."""
    memory = Memory(Tuning(*as_tuple(tuning, TUNINGS)), table, totals, work, features)
    phi, phi_next = Rows(values, indptr, indices), Rows(next_values, next_indptr, next_indices)
    sparse, sound, penalty = len(indptr) > 0, True, totals[PENALTY]
    size = working_set.begin(memory, sparse, trace_indices, trace_values)
    for row in range(len(outcomes)):
        if sparse:
            size = working_set.take_sparse(memory, size, phi, phi_next, outcomes, row)
        else:
            sound = working_set.take_dense(memory, phi, phi_next, outcomes, row)
        reward, rho, g = outcomes[row, REWARD], outcomes[row, RHO], discount(outcomes, row)
        value, delta = _step(memory, size, reward, rho, g, steps + row, carry, began)
        predictions[row, VALUE], predictions[row, TD_ERROR] = value, delta
        if not sparse:
            working_set.expect_dense(phi, row + 2, len(table))
        size, finite = working_set.finish_row(memory, size, sparse, outcomes, row, carry)
        if not (sound and finite and math.isfinite(delta)):
            return FAILED
    if not sparse:
        size, totals[PENALTY] = len(table), penalty  # without the padding, and with nothing more owed
    return size if working_set.store(memory, 0, size) and all_finite(totals) and all_finite(carry) else FAILED


@inlined
def _step(
    memory: Memory, size: int, reward: float, rho: float, g: float, steps: int, carry: Floats, began: Floats
) -> tuple[float, float]:
    """Learn from the transition in the working set. Return its value and TD error, before any clipping."""
    tuning, _, totals, work, _ = memory
    value, next_value, phi_w = _products(work, size)
    prediction = value, reward + g * next_value - value
    norm = reach = 0.0
    if not tuning.alpha:
        if automatic.rescale(work, size):
            _shrink(memory, size, began)
            value, next_value, phi_w = _products(work, size)
        norm, reach = automatic.set_rates(work, size)
    delta, drift = reward + g * next_value - value, value - carry[LAST_VALUE]

    rule, w_decay = int(tuning.rule), tuning.w_decay
    if tuning.fallback != rule and guard.is_alarmed(totals, reward, rho, value, g * next_value):
        rule, w_decay = int(tuning.fallback), 0.0
    alpha = step_size(tuning.alpha, tuning.alpha_offset, tuning.alpha_power, steps)
    beta = step_size(tuning.beta, tuning.beta_offset, tuning.beta_power, steps)
    z_w, z_norm = rho * phi_w, rho * rho * norm
    if rule in rules.WITH_TRACE:
        z_w, z_norm = traces.advance(memory, size, rho, alpha, carry)
    carry[LAST_DISCOUNT], carry[LAST_VALUE] = g, next_value

    w_keep, w_rate = 1 - beta * w_decay, RATE
    if not tuning.alpha:
        if reach == 0.0:
            return prediction
        # In gtd2 theta and w circle each other, and noise widens the circle by rho squared.
        noise = max(1.0, rho) if rule in rules.GTD2_FORMS else 1.0
        alpha = beta = automatic.step_size(totals, rho, reach, z_norm, noise)
        w_keep = 1 - w_decay * alpha / math.sqrt(1 + steps / ANNEAL)
        if rule == rules.GTD_IST:
            beta, w_keep, w_rate = GTD_AVERAGING, 1 - GTD_AVERAGING, UNIT
    if tuning.tau:
        error = phi_w if rule == rules.GTD_IST else delta  # gtd's steps are far shorter than TD's, as is their noise
        automatic.set_eta(work, size, alpha, tuning.tau * rho * error, working_set.is_dual(memory))
    if w_keep != 1.0:
        working_set.decay_w(totals, w_keep)
    totals[PENALTY] += alpha * tuning.eta

    step = rules.Step(alpha, beta, w_keep, rho, g, tuning.trace_decay, delta, phi_w, z_w, drift)
    rules.apply(rule, working_set.vectors(work, size, w_rate), step)
    return prediction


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
def _shrink(memory: Memory, size: int, began: Floats) -> None:
    """An estimated threshold grew as 1 / m, like the steps; a given one as 1 / m**2, like the rates."""
    work = memory.work
    for s in range(size):
        factor = work[SHRINK, s]
        if factor != 1.0:
            start = began[0, memory.features[s]] if len(began) else 0.0
            work[THETA, s] = start + factor * (work[THETA, s] - start)
            work[W, s] *= factor
            work[THRESHOLD, s] *= factor if memory.tuning.tau else factor * factor
            if working_set.is_dual(memory):
                work[DUAL, s] = start + factor * (work[DUAL, s] - start)
                work[THETA, s] = soft_threshold(work[DUAL, s], work[THRESHOLD, s])


@kernel(VECTOR, OUT_MATRIX, OUT_VECTOR, OUT_MATRIX, OUT_INDICES, INDICES, INT, OUT_MATRIX)
def read(
    tuning: Floats, table: Floats, totals: Floats, work: Floats, features: Ints, indices: Ints, field: int, out: Floats
) -> None:
    """One field of the features in `indices`, or of all if it is empty, as they would be after catching up."""
    memory = Memory(Tuning(*as_tuple(tuning, TUNINGS)), table, totals, work, features)
    for first in range(0, out.shape[1], 256):  # so many at a time stay in the cache
        size = min(256, out.shape[1] - first)
        for s in range(size):
            features[s] = indices[first + s] if len(indices) else first + s
        working_set.load(memory, 0, size)
        for s in range(size):
            out[0, first + s] = work[field, s]
