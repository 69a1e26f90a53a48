"""Scoring predictions against the discounted returns that then come.

A stream's predictions are gathered in cohorts, of which only sums are kept. When a cohort's episode ends, or the
discount since its last member is negligible, its errors join averages over roughly the last 1,000 predictions.
What a truncation or a break cuts off is filled in with the prediction for the next state.
"""

from tdserve.learning.diagnostics.places import (
    AHEAD,
    ERROR_SQUARE,
    FILLING,
    LAST_GAMMA,
    RETURN_MEAN,
    RETURN_VARIANCE,
    SCORED,
    WAITED_DISCOUNT,
    WAITED_RETURN,
    WAITING,
)
from tdserve.learning.kernels.jit import Floats, inlined
from tdserve.learning.kernels.rows import fill

NEGLIGIBLE = 1e-3  # the discount at which a return counts as complete
RECENT_RETURNS = 1000

# A cohort's sums, over its members' partial returns G, errors e = G - v, and discounts c on what is still to come.
COUNT, C, CC, G, GC, GG, EC, EE = range(8)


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
def follow(stats: Floats, stream: Floats, value: float, reward: float, gamma: float, ahead: float) -> None:
    """Take in a transition. `ahead` is the discounted prediction for the next state."""
    filling, waiting = stream[FILLING : FILLING + 8], stream[WAITING : WAITING + 8]
    filling[COUNT] += 1
    filling[C] += 1
    filling[CC] += 1
    filling[EC] -= value
    filling[EE] += value * value
    _advance(filling, reward, gamma)
    stream[AHEAD], stream[LAST_GAMMA] = ahead, gamma
    stream[WAITED_RETURN] += stream[WAITED_DISCOUNT] * reward
    stream[WAITED_DISCOUNT] *= gamma
    if stream[WAITED_DISCOUNT] < NEGLIGIBLE:
        _score_waiting(stats, stream)
        for n in range(8):
            waiting[n], filling[n] = filling[n], 0.0
        stream[WAITED_DISCOUNT] = 1.0


@inlined
def cut(stats: Floats, stream: Floats) -> None:
    """Score every prediction that still waits: its episode is over."""
    _score_waiting(stats, stream)
    _score(stats, stream[FILLING : FILLING + 8], _next_value(stream))


@inlined
def _next_value(stream: Floats) -> float:
    return float(stream[AHEAD] / stream[LAST_GAMMA]) if stream[LAST_GAMMA] > 1e-50 else 0.0


@inlined
def _score_waiting(stats: Floats, stream: Floats) -> None:
    _score(stats, stream[WAITING : WAITING + 8], stream[WAITED_RETURN] + stream[WAITED_DISCOUNT] * _next_value(stream))
    stream[WAITED_RETURN] = stream[WAITED_DISCOUNT] = 0.0
