"""Whether the rewards bear out a wild value.

The step out of a wild state tells. After a glitch its TD error is what some ordinary value of the feature would give.
After a real event it is not, unless the event does not matter.
"""

import math
from typing import NamedTuple

import numpy as np

from tdserve.learning.default.screen.ranges import SETTLED, Entries, FeatureRanges, Marks
from tdserve.learning.kernels.jit import Floats

ALIKE = 10.0  # two wild values are of a kind if they lie on one side of the range, within this factor
SURPRISE, HINT = 3.5, 2.0  # standard deviations that luck seldom reaches, and that do where little is at stake
EXPLAINED = 0.1  # the share of a surprise that may be left once the weights take the wild value as read
LUCK = 10.0  # over a weight's standard error times its feature's width of 8 deviations. At 16, glitches got in
STUBBORN = 4  # visits after which rewards prevail over the weights: fewer may be glitches that the reward shares
HABIT = 5  # visits after which wild values are believed if the feature shows no other use
PROVEN = 4096  # values after which a feature that shows no use is taken to have none


class Visit(NamedTuple):
    """What the step out of a wild state shows."""

    surprise: Floats  # for each reward: the TD error that no believed value could explain, in standard deviations
    is_foretold: bool  # whether the weights foretold a great surprise from the wild values
    harm: float  # how far fitting the wild values would move ordinary states' values, in the same units
    has_wild_reward: bool


def are_alike(excesses: Floats, excess: Floats) -> Marks:
    size, other = np.abs(excesses), np.abs(excess)
    return np.asarray((np.sign(excesses) == np.sign(excess)) & (size <= ALIKE * other) & (other <= ALIKE * size))


def visit(
    ranges: FeatureRanges, wild: Entries, weights: Floats, error: Floats, noise: Floats, has_wild_reward: bool
) -> Visit:
    """`weights` are those of the wild features. `error` is the step's TD error, and `noise` a usual one's size."""
    distances, widths = ranges.distances(wild), ranges.widths(wild)
    if_glitch = error + weights @ distances
    unexplained = np.maximum(np.abs(if_glitch) - np.abs(weights) @ widths / 2, 0)
    most = _bar(SURPRISE, len(noise)) + 0.5  # or one large reward would speak for many visits
    surprise = np.sign(if_glitch) * np.minimum(unexplained / noise, most)
    fits = np.abs(error) <= EXPLAINED * np.abs(if_glitch)
    leverage = np.where(widths > 0, widths, np.abs(wild.values - distances))  # a constant's weight moves every value
    harm = (np.abs(error) / noise)[~fits].max(initial=0) * (leverage / np.abs(distances)).max()
    harm = harm if np.isfinite(noise).all() else math.inf
    return Visit(surprise, bool((fits & (np.abs(surprise) == most)).any()), harm, has_wild_reward)


def is_borne_out(last: Visit, surprises: Floats, seen: float) -> bool:
    """`surprises` are those of every visit of its kind, the last too. The feature has had `seen` other values."""
    visits, rewards = surprises.shape
    total = np.abs(surprises.sum(0)).max()
    score, bar = total / math.sqrt(visits), _bar(SURPRISE, rewards)
    if last.harm <= 1 and (last.is_foretold or (score > bar and visits > last.has_wild_reward)):
        return True
    is_idle = seen == 0 or (seen >= SETTLED and last.harm <= LUCK / math.sqrt(seen))  # its weight may be mere luck
    if is_idle and visits > 1 and score > _bar(HINT, rewards):
        return True
    if is_idle and visits >= HABIT and not 0 < seen < PROVEN:
        return True
    return bool(visits >= STUBBORN and total > 0.75 * bar * visits)


def _bar(deviations: float, rewards: int) -> float:
    """Among more rewards, luck reaches further."""
    return math.sqrt(deviations**2 + 2 * math.log(rewards))
