"""When each reward is solved for: after each half as many rows again, and soon after its TD errors jump.

This is decided at ticks, whose places depend only on the count of transitions. A solve takes effect at the next tick.
"""

import numpy as np

from tdserve.learning.model.arrays import ArraySpec, State

# Of a reward's "marks". The first six are rows of the buffer.
FIRST = 0  # that it learns from
SOLVED = 1  # the end of those that its lanes were fitted to
SINCE = 2  # the first of those that was recent
RISING = 3  # where TD errors began to be above the usual
ONSET = 4  # the same once that has raised the alarm; otherwise 0
DUE = 5
QUEUED = 6  # whether the solve in progress is for it
BEHIND = 7  # how many rows its base is worth
FALSE_ALARMS = 8
LANE_FEATURES = 9  # how many of "lanes" are in use
USUAL, SUSPICION = range(2)  # of its "watch": the mean squared TD error, and how far later ones have been above it
SHORTEST_TICK, LONGEST_TICK = 8, 256
GROWTH = 0.5  # the weights served are then at most a fifth worse than fresh ones, for three times the cost of one solve
RECENT_SHARE = 0.25
USUAL_TICKS = 16
# In logarithms, a tick's errors count by how far they pass 1.35 times the usual. No one tick raises the alarm.
ALLOWANCE, LARGEST_JUMP, ALARM = 0.3, 1.5, 2.0
ALARM_TICKS = 32  # an alarm that is not borne out by then was false, and the next must be twice as loud


def arrays(rewards: int) -> dict[str, ArraySpec]:
    return {
        "marks": ArraySpec((rewards, LANE_FEATURES + 1), np.int64, reward_axis=0),
        "watch": ArraySpec((rewards, SUSPICION + 1), reward_axis=0),
    }


def tick_length(transitions: int) -> int:
    """About an eighth of those so far."""
    return min(LONGEST_TICK, max(SHORTEST_TICK, 1 << max(transitions.bit_length() - 4, 0)))


def watch(state: State, rows: int, transitions: int) -> None:
    """Take in the last tick's TD errors, by a cumulative sum (Page 1954), and queue the rewards that are due."""
    marks, (usual, suspicion) = state["marks"].T, state["watch"].T
    errors = state["squared_errors"] / tick_length(transitions - 1)
    state["squared_errors"][:] = 0
    jump = np.log(errors + 1e-300) - np.log(usual + 1e-300)
    suspicion[:] = np.maximum(suspicion + np.minimum(jump, LARGEST_JUMP) - ALLOWANCE, 0)
    usual += (errors - usual) / USUAL_TICKS
    if transitions <= USUAL_TICKS * LONGEST_TICK // 2:  # solves are frequent yet
        suspicion[:] = 0
    alarmed = (suspicion > ALARM * 2.0 ** marks[FALSE_ALARMS]) & (marks[ONSET] == 0)
    if alarmed.any():
        marks[ONSET, alarmed], marks[DUE, alarmed] = np.maximum(marks[RISING, alarmed], 1), rows
        usual[alarmed], suspicion[alarmed] = errors[alarmed], 0
    marks[RISING, suspicion == 0] = rows
    marks[QUEUED] = marks[DUE] <= rows


def recent_rows(marks: np.ndarray, rows: int) -> int:
    """The first of them."""
    return int(max(marks[ONSET] or rows - RECENT_SHARE * (rows - marks[FIRST]), marks[FIRST]))


def plan_next(marks: np.ndarray, rows: int, longest_wait: int) -> None:
    """After a solve."""
    if marks[ONSET] and rows - marks[ONSET] > ALARM_TICKS * LONGEST_TICK:
        marks[ONSET], marks[FALSE_ALARMS] = 0, min(marks[FALSE_ALARMS] + 1, 20)
    wait = min(GROWTH * (rows - marks[FIRST] + marks[BEHIND]), longest_wait)
    marks[SOLVED], marks[DUE], marks[QUEUED] = rows, rows + (rows - marks[ONSET] if marks[ONSET] else wait), 0
