"""Automatic step sizes and penalties. m is each column's scale."""

import math

from tdserve.learning.algorithms import scales
from tdserve.learning.algorithms.gradient.working_set import (
    ETA,
    LOADS,
    MEAN_LOAD,
    NEXT,
    PHI,
    RATE,
    SCALE,
    SEEN,
    SHRINK,
    THETA,
    THRESHOLD,
    TOP,
    UNIT,
    rate,
)
from tdserve.learning.kernels.jit import Floats, inlined

KEPT_NOISE = 0.3  # the share of a step that counts as noise once RDA keeps the weight, which then shrinks far less


@inlined
def rescale(work: Floats, size: int) -> bool:
    """Where the rows call for it, clip them, let the scales grow and set SHRINK. Say whether they did."""
    if not scales.is_unusual(work[PHI, :size], work[NEXT], work[SCALE], work[TOP]):
        return False
    for s in range(size):
        work[SHRINK, s] = scales.take_in(work[PHI], work[NEXT], work[SCALE], work[TOP], s)
        work[UNIT, s] = scales.reciprocal(work[SCALE, s]) ** 2
    return True


@inlined
def set_rates(work: Floats, size: int) -> tuple[float, float]:
    """Count the row's features and set their rates. Return |phi / m|**2, and the larger of it and |phi_next / m|**2."""
    norm = next_norm = 0.0
    for s in range(size):
        scales.raise_top(work[PHI], work[TOP], s)
        work[SEEN, s] += 1.0 if work[PHI, s] != 0.0 else 0.0
    for s in range(size):
        work[RATE, s] = rate(work[UNIT, s], work[SEEN, s])
        norm += work[PHI, s] * work[UNIT, s] * work[PHI, s]
        next_norm += work[NEXT, s] * work[UNIT, s] * work[NEXT, s]
    return norm, max(norm, next_norm)


@inlined
def step_size(totals: Floats, rho: float, reach: float, z_norm: float, noise: float) -> float:
    """Half the reciprocal of the usual load times `noise`, and never so long that this transition overshoots."""
    load = max(max(1.0, rho) * reach, math.sqrt(z_norm * reach))
    totals[LOADS] = min(totals[LOADS] + 1, 1000)
    mean = totals[MEAN_LOAD] if totals[LOADS] > 1 else load
    totals[MEAN_LOAD] = mean + (min(noise * load, 10 * mean) - mean) / totals[LOADS]
    return float(1 / max(2 * totals[MEAN_LOAD], load))


@inlined
def set_eta(work: Floats, size: int, alpha: float, noise: float, dual: bool) -> None:
    """Set each penalty so that the thresholds add up to the root of the summed squares of `noise` alpha phi."""
    for s in range(size):
        step, before = alpha * work[RATE, s], work[THRESHOLD, s]
        share = KEPT_NOISE if dual and work[THETA, s] != 0.0 else 1.0
        total = math.sqrt(before**2 + (share * step * noise * work[PHI, s]) ** 2)
        work[ETA, s] = (total - before) / step if step > 0.0 else 0.0
        work[THRESHOLD, s] = before if dual else total  # dual averaging sums them itself
