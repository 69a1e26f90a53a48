"""The way of a reading: clock, screening, features, forecasts and blend, in one kernel."""

import math

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.algorithms.base import TD_ERROR, VALUE
from tdserve.learning.kernels.jit import INDICES, INT, MATRIX, STRIDED_MATRIX, VECTOR, Floats, Ints, inlined, kernel
from tdserve.learning.signals import blend, clock, features, sums, tracking
from tdserve.learning.signals.records import Record, Records, array_of
from tdserve.learning.signals.screening.records import CODE, DOUBTED, JUMP, MISSING, OPEN, SIGNAL, STEP
from tdserve.learning.signals.screening.verdicts import screen, vouch
from tdserve_client.batch import LARGEST, TERMINATED, TRUNCATED

Codes = NDArray[np.int8]
BEGINS, FOLLOWS, AFTER_HOLE = range(3)  # how a reading stands to the one before
DONE, DUE, NEEDS_CALENDAR = range(3)  # why `advance` stopped


@kernel(VECTOR, STRIDED_MATRIX)
def is_sound(readings: Floats, outcomes: Floats) -> bool:
    sound = True
    for reading in readings:
        sound &= not abs(reading) > LARGEST
    for row in range(len(outcomes)):
        for flag in (outcomes[row, TERMINATED], outcomes[row, TRUNCATED]):
            sound &= flag == 0 or flag == 1
    return sound


@inlined
def _screen_row(tally: Record, signals: Records, reading: Floats, lost: float, steps: Records, statuses: Codes) -> bool:
    """Gives whether the row is fit to learn from."""
    stale = opened = burst = False
    for at in range(len(signals)):
        signal, step = signals[at], steps[at]
        tally.set_aside -= signal.glitches + signal.doubts
        screen(signal, reading[at], lost, step)
        tally.set_aside += signal.glitches + signal.doubts + (step.status == CODE)
        tally.jumps += step.status == JUMP
        statuses[at] = step.status
        stale |= step.stale > 0
        opened |= signal.opening >= OPEN
        burst |= step.burst > 0
    for at in range(len(signals) if burst else 0):
        vouch(signals[at])
    return opened and not stale


@inlined
def _keep_recent(kept: Floats, reading: float, signal: Record, step: Record, lost: float, predictions: Floats) -> None:
    kept[tracking.READING] = math.nan if MISSING <= step.status <= DOUBTED else reading
    kept[tracking.LEVEL] = signal.level if signal.readings else math.nan
    kept[tracking.CUT] = lost > 0 or step.status == JUMP
    for horizon in range(len(predictions)):
        kept[tracking.PREDICTED + horizon] = predictions[horizon, VALUE]


def _floats(*axes: int) -> list[object]:
    return [array_of(np.float64, count) for count in axes]


@kernel(
    *(array_of(tracking.TALLY, 1), *_floats(3), array_of(np.int32, 3), *_floats(4, 4, 2, 3, 3, 3, 4, 3)),
    *(array_of(clock.CLOCK, 1), array_of(SIGNAL, 1), *_floats(2, 4, 2)),
    *(INDICES, VECTOR, VECTOR, array_of(STEP, 1), *_floats(1), array_of(np.int32, 1)),
    *(MATRIX, VECTOR, STRIDED_MATRIX, *_floats(4), array_of(np.int8, 2), array_of(np.int32, 1), INT),
)
def advance(
    tallies: Records, losses: Floats, chosen: Ints, small_weights: Floats, shared_weights: Floats, rows: Floats,
    traces: Floats, offsets: Floats, td_errors: Floats, curves: Floats, recent: Floats,
    clocks: Records, signals: Records, averages: Floats, forecasts: Floats, trace: Floats,
    targets: Ints, gammas: Floats, horizons: Floats, steps: Records, candidates: Floats, slots: Ints,
    readings: Floats, times: Floats, outcomes: Floats, out: Floats, statuses: Codes, links: Ints, row: int,
) -> tuple[int, int]:  # fmt: skip
    """Take readings from `row` on, until the waiting rows are due or a time needs the calendar. Says where and why.

    The arguments are the session's, the stream's, the layout's, scratch, the readings', and what each reading gives.
    `out` has a row for each reading, or one that the last is left in. `times` may be empty.
    """
    tally, own_clock = tallies[0], clocks[0]
    has_calendar = rows.shape[1] > len(signals) * features.AVERAGES + 1
    while row < len(readings):
        time = times[row] if len(times) else math.nan
        if not (has_calendar or math.isnan(time)):
            return row, NEEDS_CALENDAR
        begins = own_clock.ended or not own_clock.serial
        tally.rows += 1
        own_clock.serial = own_clock.serial or tally.rows
        lost = clock.tick(own_clock, time)
        own_clock.ended = outcomes[row, TERMINATED] or outcomes[row, TRUNCATED]
        links[row] = BEGINS if begins else AFTER_HOLE if lost else FOLLOWS
        tally.holes += links[row] == AFTER_HOLE
        tally.episodes += own_clock.ended
        tally.truncated += outcomes[row, TRUNCATED]
        tally.covered = max(tally.covered, own_clock.covered)

        fit = _screen_row(tally, signals, readings[row], lost, steps, statuses[row])
        waiting = int(tally.waiting)
        phi = rows[waiting]
        features.fill_row(averages, steps, own_clock.time + tally.zone if own_clock.timed else math.nan, phi)
        first_slot, place = blend.find_slots(phi, len(signals), slots), tracking.recent_place(tally, own_clock.serial)
        for target in range(len(targets)):
            signal = targets[target]
            step, given = steps[signal], out[min(row, len(out) - 1), target]
            for horizon in range(len(gammas)):
                kept, own_losses = forecasts[target, horizon], losses[target, horizon]
                blend.small_forecasts(phi, signal, chosen[target, horizon], small_weights[target, horizon], candidates)
                blend.shared_forecasts(phi, first_slot, slots, shared_weights[target, horizon], candidates)
                td_error = blend.blend(candidates, step, gammas[horizon], horizons[horizon], kept, own_losses)
                offsets[waiting, horizon, target] = kept[blend.OFFSET, blend.FINAL]
                td_errors[waiting, horizon, target] = 0.0 if math.isnan(td_error) else td_error
                given[horizon, VALUE] = step.level + kept[blend.OFFSET, blend.FINAL]
                given[horizon, TD_ERROR] = td_error
            if place >= 0:
                _keep_recent(recent[place, target], readings[row, signal], signals[signal], step, lost, given)

        for at in range(0 if fit else len(phi)):
            phi[at] = 0.0
        sums.follow_traces(trace, gammas, phi, not begins, traces[waiting])
        tally.waiting += 1
        if not begins:
            tally.steps += 1
            tracking.add_point(curves, losses, int(tally.steps))
        row += 1
        if tally.waiting == len(rows) or tally.rows >= tally.next_solve:
            return row, DUE
    return row, DONE
