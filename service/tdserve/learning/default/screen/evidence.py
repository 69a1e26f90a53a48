"""What bears out a wild value: the rewards that follow it, or its coming again."""

import math
from typing import NamedTuple

import numpy as np

from tdserve.learning.default.screen.ranges import HIGH, LOW, SLOTS, Entries, FeatureRanges, Marks
from tdserve.learning.kernels.jit import Floats

ALIKE = 10.0  # two wild values are of a kind if they lie on one side of the range, within this factor
SURPRISE = 3.5  # standard deviations that luck seldom reaches
EXPLAINED = 0.1  # the share of a surprise that may be left once the weights take the wild value as read
STUBBORN = 4  # visits after which rewards prevail over the weights: fewer may be glitches that the reward shares
OUTNUMBER = 5  # a feature's wild values are its real ones once they are this many times as common as its others


class Visit(NamedTuple):
    """What the step out of a wild state shows."""

    surprise: Floats  # for each reward: the TD error that no believed value could explain, in standard deviations
    explained: bool  # whether the weights foretold that from the wild values
    harmless: bool  # whether to fit the wild values would leave the ordinary states' values much as they are


def are_alike(excesses: Floats, excess: Floats | float) -> Marks:
    size, other = np.abs(excesses), np.abs(excess)
    return np.asarray((np.sign(excesses) == np.sign(excess)) & (size <= ALIKE * other) & (other <= ALIKE * size))


def distances(ranges: FeatureRanges, entries: Entries) -> tuple[Floats, Floats]:
    """How far each value lies from the middle of its range, and the range's width."""
    low, high = ranges.table[LOW, entries.indices % SLOTS], ranges.table[HIGH, entries.indices % SLOTS]
    return entries.values - (low + high) / 2, high - low


def visit(ranges: FeatureRanges, wild: Entries, weights: Floats, as_read: Floats, noise: Floats) -> Visit:
    """`weights` are those of the wild features. `as_read` is the step's TD error, and `noise` a usual one's size."""
    distance, width = distances(ranges, wild)
    if_glitch = as_read + weights @ distance
    unexplained = np.maximum(np.abs(if_glitch) - np.abs(weights) @ width / 2, 0)
    most = _bar(len(noise)) + 0.5  # or one large reward would speak for many visits
    surprise = np.sign(if_glitch) * np.minimum(unexplained / noise, most)
    fits = np.abs(as_read) <= EXPLAINED * np.abs(if_glitch)
    harmless = fits | (np.abs(as_read) * (width / np.abs(distance)).max() <= noise)
    return Visit(surprise, bool((fits & (np.abs(surprise) == most)).any()), bool(harmless.all()))


def is_borne_out(last: Visit, surprises: Floats, reward_is_wild: bool, seen: float) -> bool:
    """`surprises` are those of every visit of its kind, the last too. The feature has had `seen` other values."""
    visits, total, bar = len(surprises), np.abs(surprises.sum(0)).max(), _bar(surprises.shape[1])
    if last.harmless and (last.explained or (total > bar * math.sqrt(visits) and visits > reward_is_wild)):
        return True
    return bool((visits >= STUBBORN and total > 0.75 * bar * visits) or visits >= OUTNUMBER * (1 + seen))


def _bar(rewards: int) -> float:
    """Among more rewards, luck reaches further."""
    return math.sqrt(SURPRISE**2 + 2 * math.log(rewards))
