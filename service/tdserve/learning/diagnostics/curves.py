"""The learning curve: at most POINTS evenly spaced points, of which pairs merge whenever it is full."""

import math

from tdserve.learning.diagnostics.places import (
    BREAK_SHARE,
    EPISODES,
    ERROR_SQUARE,
    OFF_POLICY,
    PROJECTED_ERROR,
    RETURN_VARIANCE,
    SCORED,
    START_VALUE,
    TD_SQUARE,
    TD_SUM,
)
from tdserve.learning.kernels.jit import INT, OUT_VECTOR, VECTOR, Floats, inlined, kernel

POINTS, FIRST_STRIDE = 128, 16  # the history's length, and the transitions to a point until it is full
FIRST_PROJECTED = 512  # steps: by then, the first weights that were remembered have met 256 new rows
COMMON_BREAKS = 0.1  # past this share of recent transitions, too little of each return is seen to score it


@inlined
def stride_at(steps: int) -> int:
    """Transitions to a point of the history, which always has fewer than POINTS whole ones."""
    stride = FIRST_STRIDE
    while steps >= POINTS * stride:
        stride *= 2
    return stride


@inlined
def _write(stats: Floats, steps: int, curves: Floats) -> None:
    scored = stats[SCORED] > 0 and not stats[OFF_POLICY] and stats[BREAK_SHARE] < COMMON_BREAKS
    curves[0] = math.sqrt(stats[TD_SQUARE]) if steps else math.nan
    curves[1] = math.sqrt(max(stats[ERROR_SQUARE], 0.0)) if scored else math.nan
    curves[2] = math.sqrt(max(stats[RETURN_VARIANCE], 0.0)) if scored else math.nan
    curves[3] = stats[START_VALUE] if stats[EPISODES] else math.nan
    curves[4] = stats[PROJECTED_ERROR] if stats[OFF_POLICY] and steps >= FIRST_PROJECTED else math.nan


@kernel(VECTOR, INT, OUT_VECTOR)
def latest(stats: Floats, steps: int, curves: Floats) -> int:
    """Write the curves as they stand, and return the stride."""
    _write(stats, steps, curves)
    return stride_at(steps)


@inlined
def add_point(stats: Floats, history: Floats, reward: int, steps: int, stride: int) -> None:
    """A point's td_rmse covers all its transitions."""
    point = history[steps // stride - 1, reward]
    _write(stats, steps, point)
    point[0] = math.sqrt(stats[TD_SUM] / stride)
    stats[TD_SUM] = 0.0
    if steps == POINTS * stride:
        for n in range(POINTS // 2):
            first, second, merged = history[2 * n, reward], history[2 * n + 1, reward], history[n, reward]
            merged[0] = math.sqrt((first[0] ** 2 + second[0] ** 2) / 2)
            for curve in range(1, len(merged)):
                merged[curve] = second[curve]
