"""How well a session is learning, at a bounded cost for each transition.

Status. A prediction is *impossible* if it is over 10 times what the rewards so far and theta0 could add up to. A
session is `diverged` while most recent predictions are, or, past the first 1,024, while one in 16 is a thousand times
larger still. It is `converged` when, over the last block of 256 transitions, none was impossible and predictions
differed by under 5% from those of the weights of about half its life ago.

Returns. A stream's predictions are gathered in cohorts, of which only sums are kept. When a cohort's episode ends, or
the discount since its last member is negligible, its errors join averages over roughly the last 1,000 predictions.
What a truncation cuts off is filled in with the prediction for the next state.
"""

import math
from typing import Any

import numpy as np

from tdserve.learning.kernels.jit import INT, MATRIX, OUT_MATRIX, OUT_VECTOR, VECTOR, Floats, Ints, inlined, kernel
from tdserve.learning.kernels.outcomes import BATCH, discount, ends_episode
from tdserve.learning.kernels.rows import fill, row_dot
from tdserve.learning.model.streams import RETURNS
from tdserve_client.batch import REWARD, RHO, TRUNCATED, Batch, Rows

BLOCK = 256  # transitions between judgements of convergence
SAMPLE_EVERY = 13  # after the first blocks, one row in so many is also valued by earlier weights
NEGLIGIBLE = 1e-3  # the discount at which a return counts as complete
RECENT_RETURNS, RECENT_STARTS, RECENT_STEPS = 1000, 32, 128  # the spans of the moving averages
POINTS, FIRST_STRIDE = 128, 16  # the history's length, and the transitions to a point until it is full

# Places in state["stats"].
EPISODES, TRUNCATIONS, CLIPPED, RHO_SUM, RHO_MAX, OFF_POLICY, STARTS, START_VALUE = range(8)
MAX_REWARD, MAX_DISCOUNT, MAX_INITIAL, IMPOSSIBLE, TD_SQUARE, TD_SUM = range(8, 14)
CHANGE, SIZE, INITIAL_SIZE, SETTLED = range(14, 18)
SCORED, ERROR_SQUARE, RETURN_MEAN, RETURN_VARIANCE = range(18, 22)
STATS = 22

# A cohort's sums, over its members' partial returns G, errors e = G - v, and discounts c on what is still to come.
COUNT, C, CC, G, GC, GG, EC, EE = range(8)
# Places in a stream's scalars: the cohort that is filling, and the one that waits, with the return since it closed.
FILLING, WAITING = RETURNS, RETURNS + 8
WAITED_RETURN, WAITED_DISCOUNT, IN_EPISODE = range(RETURNS + 16, RETURNS + 19)

CURVES = ("td_rmse", "return_rmse", "baseline_rmse", "start_value")
State = dict[str, Floats]


def shapes(features: int) -> dict[str, tuple[int, ...]]:
    """`earlier` is theta at the power of two before last, and `recent` at the last one."""
    return {"stats": (STATS,), "history": (POINTS, len(CURVES)), "earlier": (features,), "recent": (features,)}


def observe(state: State, batch: Batch, predictions: Floats, steps: int, scalars: Floats, theta0: Floats) -> None:
    """Take in a learned batch, with each row's value and TD error. `scalars` are the stream's."""
    _observe(*batch.arrays(), predictions, steps, scalars, state["stats"], state["history"], state["earlier"], theta0)


def next_remembered(steps: int) -> int:
    """The next step count at which `remember` is due."""
    return max(BLOCK, 1 << steps.bit_length())


def remember(state: State, theta: Floats) -> None:
    state["earlier"], state["recent"] = state["recent"], theta
    freeze(state)


def freeze(state: State) -> None:
    """The remembered weights are replaced and never changed. Marked so, a copy of the state can share them."""
    state["earlier"].flags.writeable = state["recent"].flags.writeable = False


def status(stats: Floats, steps: int) -> str:
    if steps == 0:
        return "new"
    return "diverged" if stats[IMPOSSIBLE] > 0.5 else "converged" if stats[SETTLED] else "learning"


def progress(stats: Floats, steps: int, nonzero: int) -> dict[str, Any]:
    """All of a session's description but its name and settings."""
    diagnostics = {
        **_latest(stats, steps),
        "rho_mean": float(stats[RHO_SUM]) / steps if steps else None,
        "rho_max": float(stats[RHO_MAX]) if steps else None,
        "truncated": _count(stats[TRUNCATIONS]),
        "clipped": _count(stats[CLIPPED]),
    }
    counts = {"steps": steps, "episodes": _count(stats[EPISODES]), "nonzero": nonzero}
    return {**counts, "status": status(stats, steps), "diagnostics": diagnostics}


def history(state: State, steps: int) -> list[dict[str, Any]]:
    stride = _stride.py_func(steps)  # type: ignore[attr-defined]
    points = [{"steps": (n + 1) * stride, **_named(state["history"][n])} for n in range(steps // stride)]
    if steps % stride:
        points.append({"steps": steps, **_latest(state["stats"], steps)})
    return points


def _count(number: float) -> int:
    """A snapshot may hold any finite number in its place."""
    return int(min(max(number, 0), 2**53))


def _latest(stats: Floats, steps: int) -> dict[str, float | None]:
    curves = np.empty(len(CURVES))
    _current_curves(stats, steps, curves)
    return _named(curves)


def _named(curves: Floats) -> dict[str, float | None]:
    return {name: x if math.isfinite(x) else None for name, x in zip(CURVES, curves.tolist(), strict=True)}


@inlined
def _stride(steps: int) -> int:
    """Transitions to a point of the history, which always has fewer than POINTS whole ones."""
    stride = FIRST_STRIDE
    while steps >= POINTS * stride:
        stride *= 2
    return stride


@inlined
def _write_curves(stats: Floats, steps: int, curves: Floats) -> None:
    scored = stats[SCORED] > 0 and not stats[OFF_POLICY]
    curves[0] = math.sqrt(stats[TD_SQUARE]) if steps else math.nan
    curves[1] = math.sqrt(max(stats[ERROR_SQUARE], 0.0)) if scored else math.nan
    curves[2] = math.sqrt(max(stats[RETURN_VARIANCE], 0.0)) if scored else math.nan
    curves[3] = stats[START_VALUE] if stats[STARTS] else math.nan


@kernel(VECTOR, INT, OUT_VECTOR)
def _current_curves(stats: Floats, steps: int, curves: Floats) -> None:
    _write_curves(stats, steps, curves)


@inlined
def _add_point(stats: Floats, history: Floats, steps: int, stride: int) -> None:
    """A point's td_rmse covers all its transitions. When the history is full, pairs of points merge."""
    point = history[steps // stride - 1]
    _write_curves(stats, steps, point)
    point[0] = math.sqrt(stats[TD_SUM] / stride)
    stats[TD_SUM] = 0.0
    if steps == POINTS * stride:
        for n in range(POINTS // 2):
            history[n, 0] = math.sqrt((history[2 * n, 0] ** 2 + history[2 * n + 1, 0] ** 2) / 2)
            for curve in range(1, history.shape[1]):
                history[n, curve] = history[2 * n + 1, curve]


@inlined
def _advance(cohort: Floats, reward: float, gamma: float) -> None:
    """Add a reward to each member's return, and discount what follows."""
    weighted = reward * cohort[CC]
    cohort[EE] += reward * (2 * cohort[EC] + weighted)
    cohort[GG] += reward * (2 * cohort[GC] + weighted)
    cohort[G] += reward * cohort[C]
    cohort[EC] = gamma * (cohort[EC] + weighted)
    cohort[GC] = gamma * (cohort[GC] + weighted)
    cohort[C] *= gamma
    cohort[CC] *= gamma * gamma


@inlined
def _score(stats: Floats, cohort: Floats, rest: float) -> None:
    """Complete a cohort's returns with the rest of them, and move it into the averages."""
    count = cohort[COUNT]
    if count > 0:
        _advance(cohort, rest, 0.0)
        stats[SCORED] = min(stats[SCORED], RECENT_RETURNS) + count
        share, mean = count / stats[SCORED], cohort[G] / count
        shift = mean - stats[RETURN_MEAN]
        variance = cohort[GG] / count - mean * mean
        stats[ERROR_SQUARE] += share * (cohort[EE] / count - stats[ERROR_SQUARE])
        stats[RETURN_VARIANCE] += share * (variance + (1 - share) * shift * shift - stats[RETURN_VARIANCE])
        stats[RETURN_MEAN] += share * shift
        fill(cohort, 0.0)


@inlined
def _follow_returns(
    stats: Floats, scalars: Floats, value: float, reward: float, gamma: float, ahead: float, ends: bool
) -> None:
    """`ahead` is the discounted prediction for the next state."""
    filling, waiting = scalars[FILLING : FILLING + 8], scalars[WAITING : WAITING + 8]
    filling[COUNT] += 1
    filling[C] += 1
    filling[CC] += 1
    filling[EC] -= value
    filling[EE] += value * value
    _advance(filling, reward, gamma)
    so_far = scalars[WAITED_RETURN] + scalars[WAITED_DISCOUNT] * reward
    if not (ends or scalars[WAITED_DISCOUNT] * gamma < NEGLIGIBLE):
        scalars[WAITED_RETURN] = so_far
        scalars[WAITED_DISCOUNT] *= gamma
        return
    _score(stats, waiting, so_far + scalars[WAITED_DISCOUNT] * ahead)
    if ends:
        _score(stats, filling, ahead / gamma if gamma > 1e-50 else 0.0)
    for n in range(8):
        waiting[n], filling[n] = filling[n], 0.0
    scalars[WAITED_RETURN], scalars[WAITED_DISCOUNT] = 0.0, 0.0 if ends else 1.0


@inlined
def _compare_with_earlier(stats: Floats, phi: Rows, row: int, value: float, earlier: Floats, theta0: Floats) -> None:
    initial = row_dot(phi, row, theta0) if len(theta0) else 0.0
    stats[MAX_INITIAL] = max(stats[MAX_INITIAL], abs(initial))
    stats[CHANGE] += _bounded(value - row_dot(phi, row, earlier), 1e120) ** 2
    stats[SIZE] += value * value
    stats[INITIAL_SIZE] += initial * initial


@inlined
def _bounded(x: float, bound: float) -> float:
    return x if abs(x) <= bound else math.copysign(bound, x)


@kernel(*BATCH, MATRIX, INT, OUT_VECTOR, OUT_VECTOR, OUT_MATRIX, VECTOR, VECTOR)
def _observe(
    values: Floats, indptr: Ints, indices: Ints, _next_values: Floats, _next_indptr: Ints, _next_indices: Ints,
    outcomes: Floats, predictions: Floats, steps: int, scalars: Floats, stats: Floats, history: Floats,
    earlier: Floats, theta0: Floats,
) -> None:  # fmt: skip
    phi = Rows(values, indptr, indices)
    stride = _stride(steps)
    for row in range(len(outcomes)):
        reward, rho, gamma = outcomes[row, REWARD], outcomes[row, RHO], discount(outcomes, row)
        value, ends = _bounded(predictions[row, 0], 1e120), ends_episode(outcomes, row)
        if steps < 4 * BLOCK or steps % SAMPLE_EVERY == 0:
            _compare_with_earlier(stats, phi, row, value, earlier, theta0)
        steps += 1

        stats[MAX_REWARD] = max(stats[MAX_REWARD], abs(reward))
        stats[MAX_DISCOUNT] = max(stats[MAX_DISCOUNT], gamma)
        possible = 10 * (stats[MAX_REWARD] * min(steps, 1 / (1 - stats[MAX_DISCOUNT])) + stats[MAX_INITIAL])
        alarm = 8.0 if abs(value) > 1000 * possible and steps > 4 * BLOCK else 1.0 if abs(value) > possible else 0.0
        stats[IMPOSSIBLE] += (alarm - stats[IMPOSSIBLE]) * (1 / RECENT_STEPS) + 1e-30  # never a slow denormal
        bound = possible if stats[IMPOSSIBLE] <= 0.5 else 1e120  # one wild prediction must not swamp the averages
        value, ahead = _bounded(value, bound), _bounded(predictions[row, 1] - reward + predictions[row, 0], bound)

        td_square = _bounded(predictions[row, 1], bound) ** 2
        stats[TD_SUM] += td_square
        stats[TD_SQUARE] += (td_square - stats[TD_SQUARE]) * (1 / min(steps, RECENT_STEPS))
        stats[RHO_SUM] += rho
        stats[RHO_MAX] = max(stats[RHO_MAX], rho)
        if abs(rho - 1) > 1e-6:
            stats[OFF_POLICY] = 1
        if not scalars[IN_EPISODE]:
            stats[STARTS] = min(stats[STARTS] + 1, RECENT_STARTS)
            stats[START_VALUE] += (value - stats[START_VALUE]) / stats[STARTS]
        scalars[IN_EPISODE] = not ends
        if ends:
            stats[EPISODES] += 1
            stats[TRUNCATIONS] += outcomes[row, TRUNCATED]
        if not stats[OFF_POLICY]:
            _follow_returns(stats, scalars, value, reward, gamma, ahead, ends)

        if steps % BLOCK == 0:
            steady = stats[CHANGE] < 0.05**2 * max(stats[SIZE], stats[INITIAL_SIZE])
            stats[SETTLED] = steps >= 4 * BLOCK and steady and stats[IMPOSSIBLE] < 1e-3
            stats[CHANGE] = stats[SIZE] = stats[INITIAL_SIZE] = 0.0
        if steps & (stride - 1) == 0:
            _add_point(stats, history, steps, stride)
            stride = _stride(steps)
