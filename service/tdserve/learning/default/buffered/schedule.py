"""When each reward is solved for: after each half as many rows again, and soon after its TD errors shift.

This is decided at ticks, whose places depend only on the count of transitions. A solve takes effect at the next tick.
"""

import numpy as np

from tdserve.learning.default.buffered.buffer import ERROR_SUMS, Counts
from tdserve.learning.model.arrays import ArraySpec, State

# Of a reward's "marks". The first six are rows of the buffer.
FIRST = 0  # that it learns from
SOLVED = 1  # the end of those that it was last fitted to
SINCE = 2  # the first of those that was recent
RISING = 3  # where suspicion began
ONSET = 4  # the same once that has raised the alarm; otherwise 0
DUE = 5
QUEUED = 6  # whether the solve in progress is for it
BEHIND = 7  # how many rows its base is worth
FALSE_ALARMS = 8
LANE_FEATURES = 9  # how many of "lanes" are in use

# Of its "watch", for each sum over a tick: the usual mean and deviation, and how far later ones were above and below.
MEAN, DEVIATION, ABOVE, BELOW = range(4)
SHORTEST_TICK, LONGEST_TICK = 8, 256
GROWTH = 0.5  # the weights served are then at most a fifth worse than fresh ones, for three times the cost of one solve
RECENT_SHARE = 0.25
FEWEST_DROPPED = 512  # rows from before a change; fewer are soon outweighed
USUAL_TICKS = 16
WATCH_FROM = 3072  # transitions; until then solves are frequent, and ticks differ in length
ALLOWANCE, LARGEST_SHIFT, ALARM = 1.0, 4.0, 5.0  # in mean deviations. No one tick raises the alarm
ALARM_TICKS = 24  # an alarm that is not borne out by then was false, and the next must be twice as loud


def arrays(rewards: int) -> dict[str, ArraySpec]:
    return {
        "marks": ArraySpec((rewards, LANE_FEATURES + 1), np.int64, reward_axis=0),
        "watch": ArraySpec((BELOW + 1, ERROR_SUMS - 1, rewards), reward_axis=2),
    }


def tick_length(transitions: int) -> int:
    """From a sixteenth to an eighth of those so far."""
    return min(LONGEST_TICK, max(SHORTEST_TICK, 1 << max(transitions.bit_length() - 4, 0)))


def watch(state: State, rows: int, transitions: int) -> None:
    """Take in the last tick's TD errors, by cumulative sums (Page 1954), and queue the rewards that are due.

    It watches their mean, their mean size, and how they vary with the values.
    """
    marks, watched = state["marks"].T, state["watch"]
    sums = state["error_sums"] / tick_length(transitions - 1)
    state["error_sums"][:] = 0
    sums[2] -= sums[0] * sums[3]
    shifts, suspicion = sums[:3] - watched[MEAN], watched[ABOVE:]
    if transitions > WATCH_FROM:
        sizes = LARGEST_SHIFT * shifts / np.maximum(abs(shifts), LARGEST_SHIFT * watched[DEVIATION] + 1e-300)
        suspicion[0] += sizes
        suspicion[1, ::2] -= sizes[::2]  # smaller errors are no cause for alarm
        np.maximum(suspicion - ALLOWANCE, 0, out=suspicion)
    ticks = USUAL_TICKS if transitions > WATCH_FROM else USUAL_TICKS / 4  # the first errors are soon out of date
    watched[MEAN] += shifts / ticks
    watched[DEVIATION] += (abs(shifts) - watched[DEVIATION]) / ticks
    loudest = suspicion.max(axis=(0, 1))
    alarmed = (loudest > ALARM * 2.0 ** marks[FALSE_ALARMS]) & (marks[ONSET] == 0)
    if alarmed.any():
        marks[ONSET, alarmed], marks[DUE, alarmed] = np.maximum(marks[RISING, alarmed], 1), rows
        watched[MEAN, :, alarmed], suspicion[..., alarmed] = sums[:3, alarmed].T, 0
    marks[RISING, loudest < ALLOWANCE] = rows
    marks[QUEUED] = marks[DUE] <= rows


def recent_rows(marks: Counts, rows: int) -> int:
    """The first of them."""
    return int(max(marks[ONSET] or rows - RECENT_SHARE * (rows - marks[FIRST]), marks[FIRST]))


def plan_next(marks: Counts, rows: int, longest_wait: int) -> None:
    """After a reward's solve."""
    if marks[ONSET] and rows - marks[ONSET] > ALARM_TICKS * LONGEST_TICK:
        marks[ONSET], marks[FALSE_ALARMS] = 0, min(marks[FALSE_ALARMS] + 1, 20)
    wait = rows - marks[ONSET] if marks[ONSET] else GROWTH * (rows - marks[FIRST] + marks[BEHIND])
    marks[SOLVED], marks[DUE], marks[QUEUED] = rows, rows + min(wait, longest_wait), 0


def start_again(marks: Counts, rows: int) -> None:
    """For all rewards, as the buffer gives up these rows."""
    marks[:, DUE] = np.maximum(marks[:, DUE] - rows, 0)
    marks[:, [FIRST, SOLVED, SINCE, RISING, ONSET]] = 0
    marks[:, FALSE_ALARMS] = np.maximum(marks[:, FALSE_ALARMS] - 1, 0)
