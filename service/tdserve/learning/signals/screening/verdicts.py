"""What becomes of a reading.

One far from the last is doubted, and those after it decide. If they are back at the old level, it was a glitch. If they
stay at the new one, it was a jump, which is followed but not learned. If they keep moving on that scale, it was a real
burst. Jumps and spikes that become the signal's habit are real too.
"""

import math

from tdserve.learning.kernels.jit import inlined
from tdserve.learning.signals.records import Record
from tdserve.learning.signals.screening import habits
from tdserve.learning.signals.screening.codes import OVERLOAD, is_code
from tdserve.learning.signals.screening.habits import MEMORY, NEAR, OUTAGE
from tdserve.learning.signals.screening.records import (
    AFTER_GLITCH,
    CODE,
    DOUBTED,
    JUMP,
    LONGEST_OPENING,
    MISSING,
    OPEN,
    USED,
)

MOST_DOUBTED = 2  # glitches come two in a row by chance, but hardly three
LONGEST_FAULT = 8  # readings of a meter that runs backwards; after so many, it is no meter
GUESSED = 3  # overdue rows; if a gap goes on, the guesses are never put right, and only a meter's are good
ECHO = 8  # most rows from a spike's end until a burst that it caused has proved real
HABITUAL_JUMPS = 6  # three trips there and back
LIVELY_STAY = 5  # changes at the new level; one trip with so many is no glitch, and makes a habit
HABITUAL_SPIKES = 0.05  # the share of readings from which spikes to one side are real; 3% hardly reach it by chance
# Until YOUNG readings, a jump of up to FOUND_WIDTHS / readings times the range is only the range being found.
YOUNG, FOUND_WIDTHS = 50, 150
LONGEST_CYCLE = 200  # usual changes; a meter that falls back by more has been reset, however often that happens
LONGEST_BRIDGE = 20  # rows of a hole that the averages are moved across: the fast ones forget, the slow ones do not
STILL = 2  # repeats that make a reading a level of its own, and no glitch
# A signal that sticks so many ranges out is sending a code: if it is lively, if it has also never been negative, and if
# it often stands still.
CODE_WIDTHS, NEGATIVE_CODE_WIDTHS, STILL_CODE_WIDTHS = 200, 10, 2000

REAL, PROVED_REAL, GLITCH, NEW_LEVEL, UNSURE = range(5)  # verdicts


@inlined
def _undoes_jump(signal: Record, x: float) -> bool:
    return bool(abs(x - signal.level + signal.jump) < NEAR * abs(signal.jump))


@inlined
def _is_reset(signal: Record, x: float) -> bool:
    return habits.is_meter(signal) and (x - signal.level) ** 2 > LONGEST_CYCLE**2 * signal.square


@inlined
def _is_usual_jump(signal: Record, x: float) -> bool:
    size = abs(x - signal.level)
    young = signal.readings < YOUNG and size * signal.readings < FOUND_WIDTHS * (signal.high - signal.low)
    return (young or (signal.jumps >= HABITUAL_JUMPS and NEAR * size <= signal.size)) and not _is_reset(signal, x)


@inlined
def _is_garbled_meter(signal: Record, x: float) -> bool:
    forwards = signal.risen - signal.fallen
    first, second, third = signal.earlier_excess, signal.excess - signal.earlier_excess, x - signal.suspect
    runs_back = min(first * forwards, second * forwards, third * forwards) < 0
    return bool(runs_back and habits.is_meter(signal) and signal.doubts < LONGEST_FAULT)


@inlined
def _verdict(signal: Record, x: float) -> int:
    limit, from_level = habits.limit(signal, x), abs(x - signal.level)
    if signal.doubts:
        near, from_suspect = min(limit, NEAR * abs(signal.excess)), abs(x - signal.suspect)
        if from_level <= near:
            return GLITCH
        if from_suspect > near:
            many = signal.doubts >= MOST_DOUBTED and not _is_garbled_meter(signal, x)
            return PROVED_REAL if many or min(from_level, from_suspect) <= limit else UNSURE
    elif from_level <= limit:
        return REAL
    elif not _undoes_jump(signal, x):
        return UNSURE
    return PROVED_REAL if _is_usual_jump(signal, x) else NEW_LEVEL


@inlined
def _note_glitch(signal: Record) -> None:
    signal.glitches += signal.doubts
    signal.plausible_glitches += habits.is_plausible(signal, signal.suspect)
    signal.glitch = signal.excess if abs(signal.excess) > abs(signal.earlier_excess) else signal.earlier_excess
    signal.since_glitch = 0.0
    side = math.copysign(1.0, signal.excess)
    signal.spikes += side / MEMORY
    if signal.spikes * side > HABITUAL_SPIKES:
        signal.largest = max(signal.largest, abs(signal.excess))
        habits.widen(signal, signal.suspect)


@inlined
def vouch(signal: Record) -> None:
    """Another signal has burst. If this one's only glitch came just before, it was the cause, and its like are real."""
    if 0 < signal.glitches <= MOST_DOUBTED and signal.since_glitch <= ECHO:
        signal.largest, signal.glitches = max(signal.largest, abs(signal.glitch)), 0.0
        habits.widen(signal, signal.level + signal.glitch)


@inlined
def _admit_doubted(signal: Record, x: float, step: Record) -> None:
    is_wild = signal.readings >= YOUNG and abs(signal.excess) > signal.high - signal.low
    step.burst = signal.doubts >= MOST_DOUBTED and is_wild
    if signal.doubts:
        habits.widen(signal, signal.suspect)
    if signal.gap == signal.doubts + 1:  # none is missing among them, so the averages can be made exact
        step.excess, step.earlier_excess = signal.excess, signal.earlier_excess
        signal.gap = 1.0


@inlined
def _leave_out(signal: Record, jump: float, step: Record) -> None:
    """Keep a jump out of the averages, unless the signal should come back from it by real moves."""
    if signal.opening < OPEN or abs(signal.offset) < NEAR * abs(jump):
        signal.origin, signal.offset, step.forgets = signal.level, 0.0, 1.0
    signal.offset += jump
    if habits.is_meter(signal) or abs(signal.offset) < NEAR * abs(jump):
        signal.offset = 0.0
    step.jump = jump


@inlined
def _jump(signal: Record, x: float, step: Record) -> None:
    jump, undoes, meter = x - signal.level - step.drift, _undoes_jump(signal, x), habits.is_meter(signal)
    was_stuck = undoes and not signal.stay and signal.moving > 0.5
    if NEAR * abs(jump) > signal.size:  # a habit of smaller ones says nothing for it
        signal.jumps = 0.0
    if was_stuck:  # so what it did meanwhile is known, as after missing readings
        step.surprise, step.span = jump + signal.jump, signal.away
    signal.worth = 0.0 if was_stuck or meter else habits.worth_of_past(signal)
    if was_stuck and signal.last:
        signal.jumps -= 1  # it was sending a code of its own; at 0 it may have been switched off
    elif (meter or (undoes and signal.stay >= LIVELY_STAY)) and not _is_reset(signal, x):
        signal.jumps += HABITUAL_JUMPS  # a counter that starts again each day, or a real trip
    elif jump * signal.jump <= 0:  # jumps that all go one way are recalibrations
        signal.jumps += 1
    signal.size, signal.jump, signal.stay, signal.away = abs(jump), 0.0 if undoes else jump, 0.0, 0.0
    _leave_out(signal, jump, step)
    habits.move_range(signal, x)


@inlined
def _is_own_code(signal: Record, x: float) -> bool:
    if x and x == signal.code and not habits.is_plausible(signal, x):
        return bool(abs(x - signal.level) > habits.limit(signal, x))
    if not (signal.doubts and x == signal.suspect and signal.readings >= YOUNG):
        return False
    if x == 0:  # anything may be switched off, but a busy meter that was reset would count on
        return signal.moving > 0.5 and _is_reset(signal, x)
    widths = STILL_CODE_WIDTHS if signal.moving <= 0.5 else NEGATIVE_CODE_WIDTHS if x < 0 <= signal.low else CODE_WIDTHS
    return bool(abs(x - signal.level) > widths * (signal.high - signal.low) > 0)


@inlined
def _judge(signal: Record, x: float, step: Record) -> int:
    verdict = _verdict(signal, x)
    if verdict == UNSURE:
        return DOUBTED
    if verdict == NEW_LEVEL:
        _jump(signal, x, step)
        return JUMP
    if verdict == GLITCH:
        _note_glitch(signal)
    elif verdict == PROVED_REAL:
        _admit_doubted(signal, x, step)
    habits.accept(signal, x, step)
    return AFTER_GLITCH if verdict == GLITCH else USED


@inlined
def _open(signal: Record, x: float, step: Record) -> None:
    """Any first change may be a glitch, so the smallest of a few sets the scale, and none is learned."""
    change = x - signal.level if signal.readings else 0.0
    signal.low = signal.high = x
    if change:
        _leave_out(signal, change, step)
        signal.square = min(signal.square, change**2) if signal.changes else change**2
        # Wait and see if it leaves a level that has held, or if the opening would end on what may be a glitch.
        outsize = change**2 > habits.USUAL_CHANGES**2 * signal.square and OPEN - 1 <= signal.changes < LONGEST_OPENING
        signal.opening += signal.still < STILL and not outsize
        signal.changes, signal.still, signal.still_before = signal.changes + 1, 0.0, signal.still
        signal.largest = max(signal.largest, abs(change))
    elif signal.readings:
        signal.still += 1
    if signal.opening >= OPEN:
        step.oldest = 0.0
    elif min(signal.still, signal.still_before) >= STILL:  # a step from one level to another, as a switch makes
        habits.widen(signal, signal.origin)
        signal.opening, signal.offset, step.restores = OPEN, 0.0, 1.0
    if signal.opening >= OPEN:
        signal.changes = min(signal.changes, OPEN) if habits.has_one_size(signal) else 1.0
        signal.largest = max(math.sqrt(signal.square), signal.high - signal.low)


@inlined
def _cross_hole(signal: Record, x: float, step: Record) -> None:
    if signal.low <= x <= signal.high and not habits.is_meter(signal):
        step.drift, step.surprise, signal.pace = 0.0, x - signal.level, 0.0
        step.span, step.lost, signal.trial = signal.gap + signal.lost, signal.lost, habits.TRIAL
    else:
        step.oldest = math.inf if habits.is_meter(signal) else min(habits.worth_of_past(signal), LONGEST_BRIDGE)
        habits.move_range(signal, x)


@inlined
def _is_likely_real(signal: Record, x: float) -> bool:
    """Whether to predict from a doubted reading meanwhile."""
    if signal.plausible_glitches > signal.jumps or habits.is_meter(signal):
        return False
    has_jumped_so = signal.jumps >= 2 and abs(x - signal.level) <= 2 * signal.size
    return bool(habits.is_plausible(signal, x) or (has_jumped_so and signal.glitches <= signal.jumps))


@inlined
def _take(signal: Record, x: float, step: Record) -> int:
    if not abs(x) < OVERLOAD:
        return MISSING
    if is_code(signal, x) or _is_own_code(signal, x):
        signal.code = x
        return CODE
    if signal.opening < OPEN:
        _open(signal, x, step)
        return USED
    if signal.lost:
        signal.glitches += signal.doubts  # nothing can bear them out now
        _cross_hole(signal, x, step)
        return AFTER_GLITCH if signal.doubts else USED
    return _judge(signal, x, step)


@inlined
def screen(signal: Record, x: float, lost: float, step: Record) -> None:
    """Fill in the step to a reading, which came after a hole of `lost` rows."""
    step.drift, step.reward, step.span = habits.drift(signal), math.nan, 1.0
    step.overdue = step.surprise = step.lost = step.excess = step.earlier_excess = 0.0
    step.jump = step.restores = step.forgets = step.stale = step.burst = 0.0
    step.oldest, step.guessable = math.inf, math.inf if habits.is_meter(signal) else GUESSED
    signal.gap += 1
    signal.away += 1
    signal.since_glitch += 1
    signal.lost = min(signal.lost + lost, LONGEST_BRIDGE)
    step.status = status = _take(signal, x, step)
    if MISSING <= status <= DOUBTED:
        signal.level += step.drift
        signal.pace = step.drift
        if signal.opening >= OPEN and not signal.lost:
            step.reward, step.overdue = step.drift, signal.gap + 1 - OUTAGE * signal.usual_gap
    else:
        habits.settle(signal, x)
    step.level, step.width = signal.level if signal.readings else math.nan, signal.high - signal.low
    if status == DOUBTED:
        step.stale = signal.doubts
        signal.doubts, signal.suspect = signal.doubts + 1, x
        signal.excess, signal.earlier_excess = x - signal.level, signal.excess
        if _is_likely_real(signal, x):
            step.level = x
