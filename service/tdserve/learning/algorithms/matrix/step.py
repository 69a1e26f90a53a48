"""The parts of a step that the matrix methods share. theta and b have a row for each reward."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.types import Tuple, UniTuple

from tdserve.learning.algorithms.base import TD_ERROR, VALUE
from tdserve.learning.algorithms.scales import TINY, size
from tdserve.learning.algorithms.stepping import LAST_DISCOUNT
from tdserve.learning.kernels.jit import (
    FLOAT,
    INT,
    OUT_INDICES,
    OUT_MATRIX,
    OUT_VECTOR,
    STRIDED_MATRIX,
    Floats,
    Ints,
    inlined,
)
from tdserve.learning.kernels.outcomes import BATCH, discount, ends_episode, outcome_is_sound
from tdserve.learning.kernels.rows import add_scaled, all_finite, fill, unpack_row
from tdserve_client.batch import LARGEST, RHO, TERMINATED, Rows

# The first argument of every rule's kernel: the batch, rewards, predictions, steps, carry, scratch, deltas and places.
CALL = Tuple((*BATCH, STRIDED_MATRIX, OUT_MATRIX, INT, OUT_VECTOR, OUT_MATRIX, OUT_VECTOR, OUT_INDICES))
Call = tuple[Any, ...]
SCHEDULE = UniTuple(FLOAT, 3)
TRACE, SCRATCH_ROWS = 0, 6
NO_MATRIX = np.zeros((0, 0))  # for an array that a method does not keep


class Transitions(NamedTuple):
    phi: Rows
    phi_next: Rows
    outcomes: Floats
    rewards: Floats
    predictions: Floats
    steps: int  # before the first
    carry: Floats


class Vectors(NamedTuple):
    """The transition in hand, and room for a rule's work."""

    z: Floats  # the trace
    phi: Floats
    phi_next: Floats
    d: Floats  # phi - g phi_next
    u: Floats
    spare: Floats
    delta: Floats  # r - theta.d, for each reward
    places: Ints


@inlined
def unpack(call: Call) -> tuple[Transitions, Vectors]:
    scratch, delta, places = call[11:]
    batch = Transitions(Rows(*call[:3]), Rows(*call[3:6]), *call[6:11])
    return batch, Vectors(scratch[TRACE], scratch[1], scratch[2], scratch[3], scratch[4], scratch[5], delta, places)


@inlined
def begin(batch: Transitions, row: int, theta: Floats, v: Vectors) -> bool:
    """Take a transition in hand and write its predictions. Say whether its numbers are allowed, and those finite."""
    g, k, sound = discount(batch.outcomes, row), len(v.phi), outcome_is_sound(batch.outcomes, row)
    is_last = batch.outcomes[row, TERMINATED] != 0.0
    if len(batch.phi.indptr):
        unpack_row(batch.phi, row, v.phi)
        if is_last:
            fill(v.phi_next, 0.0)
        else:
            unpack_row(batch.phi_next, row, v.phi_next)
        set_difference(v, g)
    else:
        phi, phi_next = batch.phi.values[row * k :], batch.phi_next.values[row * k :]
        for j in range(k):
            x, x_next = phi[j], 0.0 if is_last else phi_next[j]
            v.phi[j], v.phi_next[j], v.d[j] = x, x_next, x - g * x_next
            sound &= (abs(x) <= LARGEST) & (abs(x_next) <= LARGEST)
    for r in range(len(theta)):
        value = change = 0.0
        for j in range(k):
            value += theta[r, j] * v.phi[j]
            change += theta[r, j] * v.d[j]
        v.delta[r] = batch.rewards[row, r] - change
        batch.predictions[row, 2 * r + VALUE], batch.predictions[row, 2 * r + TD_ERROR] = value, v.delta[r]
        sound &= math.isfinite(value + v.delta[r])
    return sound


@inlined
def set_difference(v: Vectors, g: float) -> None:
    for j in range(len(v.d)):
        v.d[j] = v.phi[j] - g * v.phi_next[j]


@inlined
def advance_trace(batch: Transitions, row: int, trace_decay: float, v: Vectors) -> bool:
    """z = rho (g_prev lambda z + phi). Say whether |z|**2, which bounds every sum, is finite."""
    rho, keep, norm = batch.outcomes[row, RHO], batch.carry[LAST_DISCOUNT] * trace_decay, 0.0
    for j in range(len(v.z)):
        z = rho * ((keep * v.z[j] if abs(v.z[j]) > TINY else 0.0) + v.phi[j])
        v.z[j] = z
        norm += z * z
    batch.carry[LAST_DISCOUNT] = 0.0 if ends_episode(batch.outcomes, row) else discount(batch.outcomes, row)
    return math.isfinite(norm)


@inlined
def add_rows(target: Floats, factor: float, each: Floats, x: Floats) -> None:
    """target += factor each x^T."""
    for r in range(len(target)):
        add_scaled(target[r], factor * each[r], x)


@inlined
def count_columns(phi: Floats, squares: Floats, seen: Floats) -> None:
    for j in range(len(phi)):
        x = size(phi[j])
        squares[j] += x * x
        seen[j] += 1.0 if x > 0.0 else 0.0


@inlined
def is_finite(matrix: Floats) -> bool:
    finite = True
    for r in range(len(matrix)):
        finite &= all_finite(matrix[r])
    return finite
