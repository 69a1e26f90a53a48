"""The diagnostics as users see them."""

import math
from typing import Any

import numpy as np

from tdserve.learning.diagnostics import curves, foresight
from tdserve.learning.diagnostics import places as at
from tdserve.learning.kernels.jit import Floats
from tdserve.learning.model.arrays import State

_COUNTS = {"episodes": at.EPISODES, "truncated": at.TRUNCATIONS, "clipped": at.CLIPPED, "breaks": at.BREAKS}


def statuses(state: State, steps: int) -> list[str]:
    """`diverged` while most recent predictions are impossible, or one in 16 is a thousand times larger still."""
    stats = state["stats"]
    if steps == 0:
        return ["new"] * len(stats)
    settled = stats[:, at.SETTLED] != 0
    if settled.any():
        settled &= ~foresight.are_foretold(stats, state["tests"], state["slopes"], state["sketch"])
    return [
        "diverged" if impossible > 0.5 else "converged" if is_settled else "learning"
        for impossible, is_settled in zip(stats[:, at.IMPOSSIBLE].tolist(), settled.tolist(), strict=True)
    ]


def counts(state: State) -> dict[str, int]:
    """A snapshot may hold any finite number in their places."""
    stats = state["stats"]
    return {name: int(min(max(stats.item(place), 0), 2**53)) for name, place in _COUNTS.items()}


def diagnostics(state: State, reward: int, steps: int) -> dict[str, Any]:
    stats = state["stats"][reward]
    return {
        **_latest(stats, steps)[0],
        "rho_mean": stats.item(at.RHO_SUM) / steps if steps else None,
        "rho_max": stats.item(at.RHO_MAX) if steps else None,
    }


def history(state: State, reward: int, steps: int) -> list[dict[str, Any]]:
    last, stride = _latest(state["stats"][reward], steps)
    points = [{"steps": (n + 1) * stride, **_named(state["history"][n, reward])} for n in range(steps // stride)]
    return [*points, {"steps": steps, **last}] if steps % stride else points


def spreads(state: State) -> Floats:
    """Each feature's standard deviation, over a sample of the rows."""
    mean, square = state["moments"].T / max(state["stats"].item(at.SAMPLED), 1)
    variance = square - mean**2
    deviations: Floats = np.sqrt(np.where(variance > 1e-12 * np.abs(square), variance, 0.0))  # the rest is rounding
    return deviations


def _latest(stats: Floats, steps: int) -> tuple[dict[str, float | None], int]:
    values = np.empty(len(at.CURVES))
    stride = curves.latest(stats, steps, values)
    return _named(values), stride


def _named(values: Floats) -> dict[str, float | None]:
    return {name: x if math.isfinite(x) else None for name, x in zip(at.CURVES, values.tolist(), strict=True)}
