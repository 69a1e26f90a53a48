"""A reading's features: each signal's distance from its moving averages, a bias, and with a time the calendar.

Distances are built from changes, so they ignore a signal's offset and are exactly 0 while it is constant.
"""

import math

import numpy as np

from tdserve.learning.kernels.jit import Floats, inlined
from tdserve.learning.signals.clock import DAY
from tdserve.learning.signals.records import Record, Records, flushed

DECAYS = np.array([0.5, 0.8, 0.95, 0.99, 0.9998])
AVERAGES = len(DECAYS)
# A stream keeps a row for each signal: the distances, what jumps would have added to them, and the averages' age.
LEFT_OUT, AGE, KEPT = AVERAGES, 2 * AVERAGES, 2 * AVERAGES + 1

WEEK, YEAR = 7 * DAY, 365.2425 * DAY
HARMONICS, DAY_SLOTS, WEEK_SLOTS = 4, 48, 168
WAVES = 2 * HARMONICS
# After the bias come these groups: a name, the period and the number of features.
CALENDAR = (
    ("day wave", DAY, WAVES),
    ("year wave", YEAR, WAVES),
    ("day slot", DAY, DAY_SLOTS),
    ("week slot", WEEK, WEEK_SLOTS),
)
CALENDAR_WIDTH = sum(count for _, _, count in CALENDAR)


def width(signals: int, timed: bool) -> int:
    return signals * AVERAGES + 1 + timed * CALENDAR_WIDTH


def names(signals: list[str]) -> list[str]:
    distances = [f"{signal} - average({decay:g})" for signal in signals for decay in DECAYS]
    return [*distances, "bias", *(f"{name} {at}" for name, _, count in CALENDAR for at in range(count))]


@inlined
def _move_averages(kept: Floats, step: Record) -> None:
    kept[AGE] = min(kept[AGE], step.oldest) + 1
    oldest = 1 - 1 / max(kept[AGE], 1.0)  # a young average is the plain mean
    for at in range(AVERAGES):
        decay, expected = min(DECAYS[at], oldest), kept[at] + step.drift
        distance = decay * (expected + step.surprise)
        if step.span > 1:  # as if the surprise had come evenly over those rows
            share = decay * (1 - decay**step.span) / (step.span * (1 - decay))
            distance = decay ** (1 + step.lost) * expected + share * step.surprise
        distance -= (1 - decay) * decay * (step.excess + decay * step.earlier_excess)
        left_out = decay * (step.jump if step.forgets else kept[LEFT_OUT + at] + step.jump)
        kept[at] = flushed(distance + step.restores * left_out)
        kept[LEFT_OUT + at] = 0.0 if step.restores else flushed(left_out)


@inlined
def _waves(time: float, period: float, out: Floats) -> None:
    angle = time % period * (2 * math.pi / period)
    first_sine, first_cosine = sine, cosine = math.sin(angle), math.cos(angle)
    for at in range(HARMONICS):
        out[2 * at], out[2 * at + 1] = sine, cosine
        sine, cosine = sine * first_cosine + cosine * first_sine, cosine * first_cosine - sine * first_sine


@inlined
def _slots(time: float, period: float, out: Floats) -> None:
    """A time is shared between the two slots on either side of it."""
    position = time % period / (period / len(out))
    slot = int(position)
    out[slot % len(out)], out[(slot + 1) % len(out)] = 1 - (position - slot), position - slot


@inlined
def fill_row(averages: Floats, steps: Records, time: float, phi: Floats) -> None:
    """Move each signal's averages on by its step. Without a time, the calendar's features are 0."""
    for signal in range(len(steps)):
        if not math.isnan(steps[signal].level):
            _move_averages(averages[signal], steps[signal])
        for at in range(AVERAGES):
            phi[signal * AVERAGES + at] = averages[signal, at]
    bias = len(steps) * AVERAGES
    phi[bias] = 1.0
    calendar = phi[bias + 1 :]
    for at in range(len(calendar)):
        calendar[at] = 0.0
    if len(calendar) and math.isfinite(time):
        _waves(time, DAY, calendar[:WAVES])
        _waves(time, YEAR, calendar[WAVES : 2 * WAVES])
        _slots(time, DAY, calendar[2 * WAVES : 2 * WAVES + DAY_SLOTS])
        _slots(time, WEEK, calendar[2 * WAVES + DAY_SLOTS :])
