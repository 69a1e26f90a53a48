"""Scoring predictions against the discounted returns that then come.

A stream's predictions are gathered in cohorts, of which only sums are kept. When a cohort's episode ends, or the
discount since its last member is negligible, its errors join averages over roughly the last 1,000 predictions.
What a truncation or a break cuts off is filled in with the prediction for the next state.
"""

from typing import NamedTuple

from tdserve.learning.diagnostics import places as at
from tdserve.learning.kernels.jit import Floats, as_tuple, inlined

NEGLIGIBLE = 1e-3  # the discount at which a return counts as complete
RECENT_RETURNS = 1000


class Cohort(NamedTuple):
    """Sums over its members' partial returns g, errors e = g - v, and discounts c on what is still to come."""

    size: float
    c: float
    cc: float
    g: float
    gc: float
    gg: float
    ec: float
    ee: float


SUMS = len(Cohort._fields)
EMPTY = Cohort(*[0.0] * SUMS)


class Open(NamedTuple):
    """What each transition changes. A kernel keeps it in registers, and the stream keeps it between messages."""

    filling: Cohort
    waited_return: float  # since the waiting cohort closed
    waited_discount: float
    ahead: float  # the last transition's discounted prediction for its next state
    gamma: float  # and its discount


@inlined
def load(stream: Floats) -> Open:
    filling = Cohort(*as_tuple(stream[at.FILLING :], SUMS))
    return Open(filling, stream[at.WAITED_RETURN], stream[at.WAITED_DISCOUNT], stream[at.AHEAD], stream[at.LAST_GAMMA])


@inlined
def store(stream: Floats, now: Open) -> None:
    _put(stream, at.FILLING, now.filling)
    stream[at.WAITED_RETURN], stream[at.WAITED_DISCOUNT] = now.waited_return, now.waited_discount
    stream[at.AHEAD] = now.ahead


@inlined
def follow(now: Open, value: float, reward: float, gamma: float, ahead: float) -> Open:
    """Take in a transition and its prediction."""
    size, c, cc, g, gc, gg, ec, ee = now.filling
    filling = _advanced(Cohort(size + 1, c + 1, cc + 1, g, gc, gg, ec - value, ee + value * value), reward, gamma)
    return Open(filling, now.waited_return + now.waited_discount * reward, now.waited_discount * gamma, ahead, gamma)


@inlined
def close(stats: Floats, stream: Floats, now: Open, is_cut: bool) -> Open:
    """Score the waiting cohort. The filling one takes its place, or, if its episode `is_cut`, is scored too."""
    rest = now.ahead / now.gamma if now.gamma > 1e-50 else 0.0
    waiting = Cohort(*as_tuple(stream[at.WAITING :], SUMS))
    _score(stats, _advanced(waiting, now.waited_return + now.waited_discount * rest, 0.0))
    if is_cut:
        _score(stats, _advanced(now.filling, rest, 0.0))
    _put(stream, at.WAITING, EMPTY if is_cut else now.filling)
    return Open(EMPTY, 0.0, 0.0 if is_cut else 1.0, now.ahead, now.gamma)


@inlined
def _advanced(cohort: Cohort, reward: float, gamma: float) -> Cohort:
    """Add a reward to each member's return, and discount what follows."""
    size, c, cc, g, gc, gg, ec, ee = cohort
    weighted = reward * cc
    return Cohort(
        size, gamma * c, gamma * gamma * cc, g + reward * c, gamma * (gc + weighted), gg + reward * (2 * gc + weighted),
        gamma * (ec + weighted), ee + reward * (2 * ec + weighted),
    )  # fmt: skip


@inlined
def _score(stats: Floats, cohort: Cohort) -> None:
    """Move a cohort whose returns are complete into the averages."""
    if cohort.size > 0:
        stats[at.SCORED] = min(stats[at.SCORED], RECENT_RETURNS) + cohort.size
        share, mean = cohort.size / stats[at.SCORED], cohort.g / cohort.size
        shift, variance = mean - stats[at.RETURN_MEAN], cohort.gg / cohort.size - mean * mean
        stats[at.ERROR_SQUARE] += share * (cohort.ee / cohort.size - stats[at.ERROR_SQUARE])
        stats[at.RETURN_VARIANCE] += share * (variance + (1 - share) * shift * shift - stats[at.RETURN_VARIANCE])
        stats[at.RETURN_MEAN] += share * shift


@inlined
def _put(stream: Floats, place: int, cohort: Cohort) -> None:
    for n in range(SUMS):
        stream[place + n] = cohort[n]
