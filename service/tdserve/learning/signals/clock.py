"""Follows a stream's times: which readings come after a hole, and how much time the stream has covered."""

import math

from tdserve.learning.kernels.jit import inlined
from tdserve.learning.signals.records import Record, flushed, record

DAY = 86_400.0
# A step is a hole if it is over HOLE_STEPS usual steps, which a weekend in daily readings is not, plus HOLE_DEVIATIONS
# of their mean deviation, which one random arrival in 20,000 is.
HOLE_STEPS, HOLE_DEVIATIONS = 3.5, 9.0
STEP_MEMORY, FEWEST_STEPS = 50, 2
UNSET = 1000  # first steps so many times the next were a clock being set, or a hole
LONGEST_STEP = 35 * DAY  # counts towards the time covered: monthly readings do in full, and one wrong date hardly

CLOCK = record(
    "serial",  # tells the stream from the session's others; 0 before its first reading
    "ended",  # whether the last reading ended an episode
    "timed",  # whether any reading had a time
    "time",  # the last one
    "rows",  # since that time was first given
    "step",  # the usual seconds from row to row
    "deviation",  # of steps from that
    "steps",  # how many are known, up to STEP_MEMORY
    "covered",  # seconds
)


@inlined
def _rows_lost(clock: Record, seconds: float) -> float:
    step, lost = seconds / clock.rows, 0.0
    if clock.steps <= FEWEST_STEPS and UNSET * step < clock.step:
        clock.steps = clock.deviation = 0.0
    longest = HOLE_STEPS * clock.step + HOLE_DEVIATIONS * clock.deviation
    if clock.steps >= FEWEST_STEPS and step > longest:
        step, lost = longest, seconds / clock.step - clock.rows
    if clock.steps:
        clock.deviation = flushed(clock.deviation + (abs(step - clock.step) - clock.deviation) / clock.steps)
    clock.steps = min(clock.steps + 1, STEP_MEMORY)
    clock.step += (step - clock.step) / clock.steps
    clock.covered += min(seconds, max(step, DAY) if lost else math.inf, LONGEST_STEP)
    return lost


@inlined
def tick(clock: Record, time: float) -> float:
    """Take in a reading's time, or NaN. Gives the rows lost in a hole before it, which are all after an episode."""
    lost = math.inf if clock.ended else 0.0
    clock.rows += 1
    if not math.isnan(time) and not (clock.timed and time == clock.time):
        if clock.timed and time > clock.time and not clock.ended:
            lost = _rows_lost(clock, time - clock.time)
        clock.timed, clock.time, clock.rows = 1.0, time, 0.0
    return lost
