"""Taking in each learned transition.

A prediction is *impossible* if it is over 10 times what the rewards so far and theta0 could add up to. It has
*settled* when, over the last block of 256 transitions, none was impossible and its values differed by under 5% from
those of the weights of about half its life ago.
"""

import math

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.algorithms.base import TD_ERROR, VALUE, Algorithm, Task
from tdserve.learning.diagnostics import breaks, curves, returns
from tdserve.learning.diagnostics import places as at
from tdserve.learning.kernels.jit import (
    INT,
    MATRIX,
    OUT_MATRICES,
    OUT_MATRIX,
    SINGLE_MATRIX,
    STRIDED_MATRIX,
    VECTOR,
    Floats,
    Ints,
    inlined,
    kernel,
)
from tdserve.learning.kernels.outcomes import BATCH, discount, ends_episode
from tdserve.learning.kernels.rows import row_dot
from tdserve.learning.model.arrays import ArraySpec, State
from tdserve_client.batch import RHO, TRUNCATED, Batch, Rows

BLOCK = 256  # transitions between judgements of convergence
YOUNG = 4 * BLOCK  # before which nothing has settled
SAMPLE_EVERY = 13  # of the later rows, one in so many is looked at closely
RECENT_STARTS, RECENT_STEPS = 32, 128  # the spans of the moving averages
SINGLE_LARGEST = float(np.finfo(np.float32).max)


def arrays(features: int, rewards: int, with_spreads: bool) -> dict[str, ArraySpec]:
    weights = ArraySpec((features, rewards), np.float32, grows=True, reward_axis=1, append_only=True)
    return {
        "stats": ArraySpec((rewards, at.STATS), reward_axis=0),
        "history": ArraySpec((curves.POINTS, rewards, len(at.CURVES)), grows=True, reward_axis=1, has_gaps=True),
        "earlier": weights,  # at the power of two before last
        "recent": weights,  # and at the last one
        "moments": ArraySpec((features if with_spreads else 0, 2)),  # each feature's sum and sum of squares
    }


def stream_array(rewards: int) -> ArraySpec:
    return ArraySpec((rewards, at.STREAM_SCALARS))


def start(state: State) -> None:
    _extend_history(state, 0)


def track(state: State, batch: Batch, predictions: Floats, steps: int, stream: Floats, task: Task) -> None:
    """Take in a learned batch that crosses no pause, with each row's values and TD errors."""
    _track(
        *batch.phi, *batch.phi_next, batch.outcomes, batch.tables["reward"] if batch.tables else batch.outcomes,
        predictions, steps, task.features, stream, state["stats"], state["history"], state["earlier"], state["moments"],
        task.theta0,
    )  # fmt: skip


def next_pause(steps: int) -> int:
    """The next step count at which `pause` is due."""
    return max(2 * curves.FIRST_STRIDE, 1 << steps.bit_length())


def pause(state: State, steps: int, algorithm: Algorithm, learned: State) -> None:
    _extend_history(state, steps)
    if steps >= BLOCK:
        state["earlier"], state["recent"] = state["recent"], remembered(algorithm.weights(learned))


def remembered(theta: Floats) -> NDArray[np.float32]:
    """Weights in half the space, and with a feature's side by side."""
    kept = np.empty(theta.shape[::-1], np.float32)
    np.clip(theta.T, -SINGLE_LARGEST, SINGLE_LARGEST, out=kept)
    return kept


def count_clipped(state: State, observations: int) -> None:
    state["stats"][:, at.CLIPPED] += observations


def is_in_episode(stream: Floats) -> bool:
    return bool(stream.item(at.IN_EPISODE))


def check(state: State, steps: int) -> None:
    """Of an imported state."""
    if len(state["history"]) < _history_length(steps):
        raise ValueError("the history is too short")


def _history_length(steps: int) -> int:
    return min(next_pause(steps) // curves.FIRST_STRIDE, curves.POINTS)


def _extend_history(state: State, steps: int) -> None:
    history = state["history"]
    if (missing := _history_length(steps) - len(history)) > 0:
        state["history"] = np.concatenate([history, np.zeros((missing, *history.shape[1:]))])


@inlined
def _bounded(x: float, bound: float) -> float:
    return x if abs(x) <= bound else math.copysign(bound, x)


@inlined
def _add_moments(moments: Floats, phi: Rows, row: int) -> None:
    if len(phi.indptr):
        for entry in range(phi.indptr[row], phi.indptr[row + 1]):
            moments[phi.indices[entry], 0] += phi.values[entry]
            moments[phi.indices[entry], 1] += phi.values[entry] ** 2
    else:
        values = phi.values[row * len(moments) :]
        for j in range(len(moments)):
            moments[j, 0] += values[j]
            moments[j, 1] += values[j] ** 2


@inlined
def _earlier_value(phi: Rows, row: int, width: int, earlier: Floats, reward: int) -> float:
    total = 0.0
    if len(earlier) == width:
        total = row_dot(phi, row, earlier[:, reward])
    return total


@inlined
def _take_in(
    stats: Floats, stream: Floats, steps: int, reward: float, gamma: float, value: float, error: float
) -> None:
    """One prediction's share of a transition. `steps` counts it."""
    stats[at.MAX_REWARD] = max(stats[at.MAX_REWARD], abs(reward))
    stats[at.MAX_DISCOUNT] = max(stats[at.MAX_DISCOUNT], gamma)
    possible = 10 * (stats[at.MAX_REWARD] * min(steps, 1 / (1 - stats[at.MAX_DISCOUNT])) + stats[at.MAX_INITIAL])
    alarm = 8.0 if abs(value) > 1000 * possible and steps > YOUNG else 1.0 if abs(value) > possible else 0.0
    stats[at.IMPOSSIBLE] += (alarm - stats[at.IMPOSSIBLE]) * (1 / RECENT_STEPS) + 1e-30  # never a slow denormal
    bound = possible if stats[at.IMPOSSIBLE] <= 0.5 else 1e120  # one wild prediction must not swamp the averages
    value, ahead, square = _bounded(value, bound), _bounded(error - reward + value, bound), _bounded(error, bound) ** 2
    stats[at.TD_SUM] += square
    stats[at.TD_SQUARE] += (square - stats[at.TD_SQUARE]) * (1 / min(steps, RECENT_STEPS))
    if not stream[at.IN_EPISODE]:
        stats[at.STARTS] = min(stats[at.STARTS] + 1, RECENT_STARTS)
        stats[at.START_VALUE] += (value - stats[at.START_VALUE]) / stats[at.STARTS]
    if not stats[at.OFF_POLICY]:
        returns.follow(stats, stream, value, reward, gamma, ahead)


@inlined
def _judge(stats: Floats, steps: int) -> None:
    steady = stats[at.CHANGE] < 0.05**2 * max(stats[at.SIZE], stats[at.INITIAL_SIZE])
    stats[at.SETTLED] = steps >= YOUNG and steady and stats[at.IMPOSSIBLE] < 1e-3
    stats[at.CHANGE] = stats[at.SIZE] = stats[at.INITIAL_SIZE] = 0.0


@kernel(
    *BATCH, STRIDED_MATRIX, MATRIX, INT, INT, OUT_MATRIX, OUT_MATRIX, OUT_MATRICES, SINGLE_MATRIX, OUT_MATRIX, VECTOR
)
def _track(
    values: Floats, indptr: Ints, indices: Ints, next_values: Floats, next_indptr: Ints, next_indices: Ints,
    outcomes: Floats, rewards: Floats, predictions: Floats, steps: int, width: int, streams: Floats, table: Floats,
    history: Floats, earlier: Floats, moments: Floats, theta0: Floats,
) -> None:  # fmt: skip
    phi, phi_next = Rows(values, indptr, indices), Rows(next_values, next_indptr, next_indices)
    stride, count = curves.stride_at(steps), len(outcomes)
    for row in range(count):
        rho, gamma, ends = outcomes[row, RHO], discount(outcomes, row), ends_episode(outcomes, row)
        broken = streams[0, at.HAS_NEXT] != 0 and breaks.is_break(phi, phi_next, row, width, streams[0, at.NEXT_PRINT])
        next_print = breaks.fingerprint(phi_next, row, width)[0] if row == count - 1 and not ends else 0.0
        sampled = steps % SAMPLE_EVERY == 0
        looked_at, initial = sampled or steps < YOUNG, 0.0
        if looked_at and len(theta0):
            initial = row_dot(phi, row, theta0)
        if looked_at and len(moments):
            _add_moments(moments, phi, row)
        steps += 1
        for j in range(len(table)):
            stats, stream = table[j], streams[j]
            value, error = _bounded(predictions[row, 2 * j + VALUE], 1e120), predictions[row, 2 * j + TD_ERROR]
            stats[at.SAMPLED] += looked_at
            stats[at.MAX_INITIAL] = max(stats[at.MAX_INITIAL], abs(initial))
            if sampled:
                stats[at.CHANGE] += _bounded(value - _earlier_value(phi, row, width, earlier, j), 1e120) ** 2
                stats[at.SIZE] += value * value
                stats[at.INITIAL_SIZE] += initial * initial
            if broken:
                stats[at.BREAKS] += 1
                returns.cut(stats, stream)
            spoils = 1.0 if broken and stream[at.LAST_GAMMA] > 0 else 0.0
            stats[at.BREAK_SHARE] += (spoils - stats[at.BREAK_SHARE]) * (1 / min(steps, RECENT_STEPS)) + 1e-30
            stats[at.RHO_SUM] += rho
            stats[at.RHO_MAX] = max(stats[at.RHO_MAX], rho)
            if abs(rho - 1) > 1e-6:
                stats[at.OFF_POLICY] = 1
            _take_in(stats, stream, steps, rewards[row, j], gamma, value, error)
            stream[at.IN_EPISODE] = stream[at.HAS_NEXT] = not ends
            stream[at.NEXT_PRINT], stream[at.LAST_GAMMA] = next_print, gamma
            if ends:
                stats[at.EPISODES] += 1
                stats[at.TRUNCATIONS] += outcomes[row, TRUNCATED]
                returns.cut(stats, stream)
            if steps % BLOCK == 0:
                _judge(stats, steps)
            if steps & (stride - 1) == 0:
                curves.add_point(stats, history, j, steps, stride)
        if steps == curves.POINTS * stride:
            stride *= 2
