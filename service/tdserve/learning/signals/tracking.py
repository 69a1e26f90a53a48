"""What a session shows of its learning: counts, each prediction's curve of errors, and its last readings."""

import math
from typing import Any

import numpy as np

from tdserve.learning.kernels.jit import Floats, inlined
from tdserve.learning.signals.blend import SCORED, SHOWN_FINAL, SHOWN_PERSISTENCE, SHOWN_TD
from tdserve.learning.signals.records import Record, record

POINTS, FIRST_STRIDE = 128, 16  # the curve's length, and the steps to a point until every other one is dropped
CURVES = {"td_rmse": SHOWN_TD, "return_rmse": SHOWN_FINAL, "baseline_rmse": SHOWN_PERSISTENCE}
RECENT = 200  # readings of one stream
READING, LEVEL, CUT, PREDICTED = range(4)  # what is kept of each: CUT marks a jump or hole; then one for each horizon
UNSEEN = 0.1  # what came is shown once no more than this share of it is still to come
SETTLED_STEPS, SETTLED_HORIZONS, PROGRESS = 1024, 40, 0.9

COUNTS = (
    "steps",
    "rows",  # readings of all streams
    "waiting",  # rows not yet in the sums
    "next_solve",  # at so many rows
    "next_part",  # of the round of solves
    "episodes",
    "truncated",
    "set_aside",
    "jumps",
    "holes",
    "shown",  # the serial of the stream whose last readings are kept
    "shown_rows",  # how many it has added
    "shown_at",  # the row at which it last did
)
STEPS = COUNTS.index("steps")
TALLY = record(
    *COUNTS,
    "covered",  # the most seconds that a stream has
    "zone",  # seconds added to each time for the calendar
)


def stride_at(steps: int) -> int:
    """Steps to a point of the curve, which always has fewer than POINTS."""
    stride = FIRST_STRIDE
    while steps >= POINTS * stride:
        stride *= 2
    return stride


_stride_at = inlined(stride_at)


@inlined
def add_point(curves: Floats, losses: Floats, steps: int) -> None:
    """Call after each step. Curves are by point, target and horizon."""
    stride = _stride_at(steps - 1)
    if steps % stride:
        return
    for target in range(losses.shape[0]):
        for horizon in range(losses.shape[1]):
            point, own = curves[steps // stride - 1, target, horizon], losses[target, horizon]
            for at, place in enumerate((SHOWN_TD, SHOWN_FINAL, SHOWN_PERSISTENCE)):
                point[at] = math.sqrt(own[place]) if own[SCORED] else math.nan
            for kept in range(POINTS // 2 if steps == POINTS * stride else 0):
                for at in range(len(point)):
                    curves[kept, target, horizon, at] = curves[2 * kept + 1, target, horizon, at]


@inlined
def recent_place(tally: Record, serial: float) -> int:
    """Where to keep this reading, or -1. One stream is followed until it has long been silent."""
    if serial != tally.shown:
        if tally.shown and tally.rows - tally.shown_at < RECENT:
            return -1
        tally.shown, tally.shown_rows = serial, 0.0
    tally.shown_rows, tally.shown_at = tally.shown_rows + 1, tally.rows
    return int(tally.shown_rows - 1) % RECENT


def errors(losses: Floats) -> dict[str, float | None]:
    return {name: math.sqrt(max(losses[at], 0.0)) if losses[SCORED] else None for name, at in CURVES.items()}


def points(curve: Floats, losses: Floats, steps: int) -> list[dict[str, Any]]:
    stride = stride_at(steps)
    whole = [
        {"steps": (at + 1) * stride, **dict(zip(CURVES, _listed(point), strict=True))}
        for at, point in enumerate(curve[: steps // stride])
    ]
    return [*whole, {"steps": steps, **errors(losses)}] if steps % stride else whole


def have_settled(curves: Floats, losses: Floats, horizons: Floats, steps: int) -> Any:
    """Whether each prediction's error, as a share of persistence's, is no longer below that of half its life ago."""
    _, error, baseline = np.moveaxis(curves[max(steps // stride_at(steps) // 2 - 1, 0)], -1, 0)
    falling = losses[..., SHOWN_FINAL] * baseline**2 < (PROGRESS * error) ** 2 * losses[..., SHOWN_PERSISTENCE]
    return (losses[..., SCORED] >= np.maximum(SETTLED_HORIZONS * horizons, SETTLED_STEPS)) & ~falling


def recent(kept: Floats, added: int, horizon: int, gamma: float) -> dict[str, list[float | None]]:
    """A target's last readings, oldest first. What came is completed with the last prediction, and ends at a cut."""
    rows = np.roll(kept, -(added % RECENT), axis=0)[max(RECENT - added, 0) :]
    levels, predicted, came = rows[:, LEVEL], rows[:, PREDICTED + horizon], np.empty(len(rows))
    future, unseen = math.nan, 1.0
    for row in reversed(range(len(rows))):
        if row + 1 == len(rows) or rows[row + 1, CUT]:
            future, unseen = predicted[row], 1.0
        else:
            future, unseen = (1 - gamma) * levels[row + 1] + gamma * future, gamma * unseen
        came[row] = future if unseen <= UNSEEN and math.isfinite(levels[row]) else math.nan
    return {"reading": _listed(rows[:, READING]), "prediction": _listed(predicted), "came": _listed(came)}


def _listed(values: Floats) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values.tolist()]
