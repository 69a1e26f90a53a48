"""Blends a prediction's forecasts by how well each has done lately. Each is an offset from the target's level.

A forecast's true error is the discounted sum of the TD errors after it. The discounted sum of those before it has the
same mean square, and is known now.
"""

import math

from tdserve.learning.kernels.jit import Floats, Ints, inlined
from tdserve.learning.signals.features import AVERAGES, WAVES
from tdserve.learning.signals.records import Record, flushed
from tdserve.learning.signals.solves import SHARED_FITS, SMALL_FITS

# The forecasts: no change, a return to the slowest average, then the fits. After them, what is made of them.
PERSISTENCE, MEAN, SMALL = range(3)
SHARED = SMALL + SMALL_FITS
MIXED = SHARED + SHARED_FITS
FINAL = MIXED + 1
FORECASTS = FINAL + 1
# A prediction's mean squared errors: each forecast's, then these, and the number of steps that they rest on.
LATEST_MIXED, LATEST_PERSISTENCE, SHOWN_FINAL, SHOWN_PERSISTENCE, SHOWN_TD, SCORED, LOSSES = range(MIXED, MIXED + 7)
OFFSET, ERROR = range(2)  # what a stream keeps of each forecast

RECORD, LATEST = 20, 5  # the memories of the losses, in horizons
YOUNG_RECORD = 3  # a record spans at most this part of the past, as the first errors dwarf the later ones
# After so many horizons, and so many more of up to SHORTEST_HORIZON, half of persistence's loss may still be luck.
HEAD_START, SHORT_HEAD_START = 3, 7
BRIDGED = 0.5  # horizons; over a longer gap in the readings, when a change came matters too much to guess
SHORTEST_HORIZON = 10  # rows; a shorter one counts as this
SHOWN = 1000  # the least memory of the errors that users see, in rows
# A record is slow to show that a pattern has stopped, so the blend gives way to persistence once its latest squared
# error is this many times as large.
ALARM = 1.4


@inlined
def find_slots(phi: Floats, signals: int, slots: Ints) -> int:
    """List the few slots of the calendar that are not 0, and give where the slots start."""
    first, found = min(signals * AVERAGES + 1 + 2 * WAVES, len(phi)), 0
    for at in range(first, len(phi)):
        if phi[at] and found < len(slots):
            slots[found] = at
            found += 1
    for at in range(found, len(slots)):
        slots[at] = -1
    return first


@inlined
def small_forecasts(phi: Floats, signal: int, chosen: Ints, weights: Floats, offsets: Floats) -> None:
    fast = own = sparse = 0.0
    for at in range(len(chosen)):
        if chosen[at] < 0:
            break
        value = phi[chosen[at]]
        fast, own, sparse = fast + weights[0, at] * value, own + weights[1, at] * value, sparse + weights[2, at] * value
    offsets[PERSISTENCE], offsets[MEAN] = 0.0, -phi[(signal + 1) * AVERAGES - 1]
    offsets[SMALL], offsets[SMALL + 1], offsets[SMALL + 2] = fast, own, sparse


@inlined
def shared_forecasts(phi: Floats, first_slot: int, slots: Ints, weights: Floats, offsets: Floats) -> None:
    for fit in range(len(weights)):
        theta, total = weights[fit], 0.0
        for at in range(first_slot):
            total += theta[at] * phi[at]
        for at in slots:
            total += theta[at] * phi[at] if at >= 0 else 0.0
        offsets[SHARED + fit] = total


@inlined
def _follow(kept: Floats, forecast: int, offset: float, reward: float, gamma: float) -> float:
    """Take in a forecast's next offset, and give its TD error. A step that is unknown went as it was forecast."""
    td_error = 0.0 if math.isnan(reward) else reward + gamma * offset - kept[OFFSET, forecast]
    kept[OFFSET, forecast], kept[ERROR, forecast] = offset, flushed(gamma * kept[ERROR, forecast] + td_error)
    return td_error


@inlined
def _average(losses: Floats, at: int, error: float, share: float) -> None:
    losses[at] = flushed(losses[at] + share * (error * error - losses[at]))


def share_left(loss: float, tolerated: float) -> float:
    """How sharply weight follows loss: 10% more squared error than is tolerated halves it."""
    if loss <= tolerated:
        return 1.0
    fourth = ((tolerated / loss) ** 2) ** 2
    return fourth * fourth


def trusted_loss(losses: Floats, horizon: float) -> float:
    """Persistence's loss, less its head start."""
    rows = HEAD_START * horizon + SHORT_HEAD_START * min(horizon, SHORTEST_HORIZON)
    return float(losses[PERSISTENCE] / (1 + (rows / max(losses[SCORED], 1.0)) ** 3))


_share_left, _trusted_loss = inlined(share_left), inlined(trusted_loss)


@inlined
def blend(offsets: Floats, step: Record, gamma: float, horizon: float, kept: Floats, losses: Floats) -> float:
    """Leaves the final offset in `kept`, and gives its TD error, or NaN if the step is unknown."""
    reward = step.reward if step.overdue <= min(BRIDGED * horizon, step.guessable) else math.nan
    known, rows = not math.isnan(reward), max(horizon, SHORTEST_HORIZON)
    losses[SCORED] += known
    early = 1 / max(losses[SCORED], 1.0)
    record, latest = known * min(max(1 / (RECORD * rows), YOUNG_RECORD * early), 1.0), known / (LATEST * rows)
    shown = known * max(1 / max(RECORD * rows, SHOWN), early)

    best = math.inf
    for forecast in range(len(offsets)):
        _follow(kept, forecast, min(max(offsets[forecast], -step.width), step.width), reward, gamma)
        _average(losses, forecast, kept[ERROR, forecast], record)
        best = min(best, losses[forecast])
    trusted = _trusted_loss(losses, horizon)
    best = min(best, trusted)
    total = mixed = 0.0
    for forecast in range(len(offsets)):
        share = _share_left(trusted if forecast == PERSISTENCE else losses[forecast], best)
        total, mixed = total + share, mixed + share * kept[OFFSET, forecast]
    mixed /= total

    _follow(kept, MIXED, mixed, reward, gamma)
    _average(losses, LATEST_MIXED, kept[ERROR, MIXED], latest)
    _average(losses, LATEST_PERSISTENCE, kept[ERROR, PERSISTENCE], latest)
    caution = _share_left(losses[LATEST_MIXED], ALARM * losses[LATEST_PERSISTENCE])
    td_error = _follow(kept, FINAL, caution * mixed, reward, gamma)
    _average(losses, SHOWN_FINAL, kept[ERROR, FINAL], shown)
    _average(losses, SHOWN_PERSISTENCE, kept[ERROR, PERSISTENCE], shown)
    _average(losses, SHOWN_TD, td_error, shown)
    return td_error if known else math.nan


def shares(losses: Floats, forecasts: int, horizon: float) -> list[float]:
    """Each forecast's part in the final offset."""
    own = [trusted_loss(losses, horizon), *losses[PERSISTENCE + 1 : forecasts].tolist()]
    weights = [share_left(loss, min(own)) for loss in own]
    caution = share_left(losses[LATEST_MIXED], ALARM * losses[LATEST_PERSISTENCE])
    return [caution * weight / sum(weights) for weight in weights]
