"""A signal's habits: how real readings shape them, and how far they let a reading move unquestioned."""

import math

from tdserve.learning.kernels.jit import inlined
from tdserve.learning.signals.records import TINY, Record, flushed
from tdserve.learning.signals.screening.records import OPEN

MEMORY, GAP_MEMORY = 500, 20  # readings
# A change is doubted beyond both this many usual changes, and this many times the largest so far.
USUAL_CHANGES, LARGEST_CHANGES = 8.0, 2.0
# Normal noise hardly reaches 5 usual changes; a signal that has may beat its record by more.
SPIKY, SPIKY_CHANGES = 5.0, 3.0
FEW_CHANGES = 12  # with this many known, the usual change may still be twice what it seems
ALIKE = 1.01  # changes are all of one size if the largest's square is within this of their mean square
RESTING_SHARE, RESTING_WIDTHS = 0.35, 3.0  # a signal often at its floor, like rain, may beat its record this far
ONE_WAY = 0.9  # the share of travel in one direction that makes a signal a meter
OUTAGE = 1.5  # times the usual rows from reading to reading; a reading after a longer gap is overdue
# From white noise's, to one at which a dead meter's level still comes to rest.
LEAST_MOMENTUM, MOST_MOMENTUM = -0.5, 0.999
TRIAL = 10  # readings after a hole; a signal that leaves its range so soon was shifted meanwhile
NEAR = 1 / 3  # of a move; what ends this close to its start has undone it


@inlined
def is_meter(signal: Record) -> bool:
    one_way = max(signal.risen, signal.fallen) > ONE_WAY * (signal.risen + signal.fallen)
    return bool(one_way and signal.changes >= FEW_CHANGES)


@inlined
def has_one_size(signal: Record) -> bool:
    """Of change, as a switch or a coarse sensor has."""
    return bool(signal.largest**2 < ALIKE * signal.square)


@inlined
def is_plausible(signal: Record, x: float) -> bool:
    margin = (signal.high - signal.low) / 2
    return bool(signal.low - margin <= x <= signal.high + margin)


@inlined
def drift(signal: Record) -> float:
    """The next change, by regression on the last."""
    momentum = signal.rate_product / signal.rate_square if signal.rate_square else 0.0
    return flushed(signal.pace * min(max(momentum, LEAST_MOMENTUM), MOST_MOMENTUM))


@inlined
def limit(signal: Record, x: float) -> float:
    """The largest change to x that needs no second look."""
    width, unsure = signal.high - signal.low, FEW_CHANGES / max(signal.changes, 1.0)
    if signal.changes >= OPEN and has_one_size(signal):
        unsure = 0.0
    usual = math.sqrt(signal.square)
    records = SPIKY_CHANGES if signal.largest > SPIKY * usual else LARGEST_CHANGES
    largest = max(USUAL_CHANGES * usual * (1 + unsure), records * signal.largest)
    if signal.changes >= MEMORY / 2 and records == LARGEST_CHANGES and not is_plausible(signal, x):
        largest = max(SPIKY * usual, signal.largest)  # a well-known, tame signal does not leap from its range
    if signal.resting > RESTING_SHARE and x > signal.level:
        largest = max(largest, RESTING_WIDTHS * width * (1 + 3 * unsure * (2 + unsure)))
    return float(min(largest * max(signal.gap / signal.usual_gap, 1.0), largest + width))


@inlined
def widen(signal: Record, x: float) -> None:
    signal.low, signal.high = min(signal.low, x), max(signal.high, x)


@inlined
def move_range(signal: Record, x: float) -> None:
    signal.low += x - signal.level
    signal.high += x - signal.level


@inlined
def worth_of_past(signal: Record) -> float:
    """The rows that a mean is worth once it has been carried across a jump, which leaves it wrong by a usual change."""
    rows_alike = (signal.high - signal.low) ** 2 / max(18 * signal.square, TINY)  # for a range of 6 deviations
    return float(min(rows_alike, MEMORY) ** 2 / 2)


@inlined
def accept(signal: Record, x: float, step: Record) -> None:
    """Take the change to x as real."""
    step.reward, step.overdue = x - signal.level, signal.gap - OUTAGE * signal.usual_gap
    step.surprise, step.span = x - signal.level - step.drift, signal.gap
    if abs(x - signal.origin) < NEAR * abs(signal.offset):  # it came back by real moves, so it left by them too
        step.restores, signal.offset, signal.jump = 1.0, 0.0, 0.0
    if signal.trial:
        signal.trial -= 1
        if not signal.low <= x <= signal.high:
            step.oldest, signal.trial = TRIAL - signal.trial, 0.0
    widen(signal, x)

    change, share = x - signal.last, 1 / max(signal.readings - OPEN, 1.0)
    rate = change / signal.gap
    signal.rate_square = flushed(signal.rate_square + share * (rate**2 - signal.rate_square))
    signal.rate_product = flushed(signal.rate_product + share * (rate * signal.rate - signal.rate_product))
    signal.pace = signal.rate = rate
    signal.moving = flushed(signal.moving + share * ((change != 0) - signal.moving))
    signal.resting = flushed(signal.resting + share * ((x == signal.low) - signal.resting))
    signal.spikes = flushed(signal.spikes * (1 - 1 / MEMORY))
    if change and step.overdue <= 0:
        signal.changes = min(signal.changes + 1, MEMORY)
        signal.square += (change**2 - signal.square) / signal.changes
        signal.largest = max(signal.largest, abs(change))
        signal.risen += max(change, 0.0)
        signal.fallen += max(-change, 0.0)
        signal.stay += 1
        if signal.worth:
            step.oldest, signal.worth = signal.worth, 0.0


@inlined
def settle(signal: Record, x: float) -> None:
    """Make x the level, whatever became of the change to it."""
    if signal.readings:
        gap = min(signal.gap, 3 * signal.usual_gap)  # one outage must not make outages usual
        signal.usual_gap += (gap - signal.usual_gap) / min(signal.readings, GAP_MEMORY)
    else:
        signal.usual_gap = 1.0
    signal.readings = min(signal.readings + 1, MEMORY)
    signal.level = signal.last = x
    signal.gap = signal.lost = signal.doubts = signal.excess = signal.earlier_excess = 0.0
