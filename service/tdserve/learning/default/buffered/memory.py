"""What a reward keeps from one solve to the next, as arrays of the state and as a copy that a solve works on."""

from dataclasses import dataclass

import numpy as np

from tdserve.learning.default.buffered import judge
from tdserve.learning.default.buffered.buffer import Counts
from tdserve.learning.default.buffered.schedule import BEHIND, FALSE_ALARMS, FIRST, LANE_FEATURES, ONSET
from tdserve.learning.default.buffered.work import Work
from tdserve.learning.kernels.jit import LANES, Floats, Ints
from tdserve.learning.model.arrays import ArraySpec, State

KEPT_CHANGES = 16
SMALL = ("marks", "elsewhere", "evidence", "expected", "changes")  # the arrays with a row for each reward, but theta


def arrays(features: int, most_features: int, rewards: int) -> dict[str, ArraySpec]:
    """A solve replaces the large ones, and never writes to them."""
    held = min(features, most_features)
    return {
        "theta": ArraySpec((rewards, features), reward_axis=0, append_only=True),
        "base": ArraySpec((features, rewards), grows=True, reward_axis=1, append_only=True),  # empty for theta0
        "lanes": ArraySpec((held, rewards, LANES), grows=True, reward_axis=1, append_only=True),
        "lane_features": ArraySpec((held, rewards), np.int32, grows=True, reward_axis=1, append_only=True),
        "elsewhere": ArraySpec((rewards, LANES), reward_axis=0),
        "evidence": ArraySpec((rewards, *judge.SHAPE), reward_axis=0),
        "expected": ArraySpec((rewards, LANES), reward_axis=0),
        "changes": ArraySpec((rewards, KEPT_CHANGES), np.int64, reward_axis=0),
    }


@dataclass
class Memory:
    """The small arrays are changed in place, and the others replaced."""

    reward: int
    base: Floats  # theta0 until rows are given up, and then the weights that they taught
    features: Ints  # of `lanes`
    lanes: Floats  # each one's weights, less the base; or, when selecting, what is known of each feature
    marks: Counts
    elsewhere: Floats  # the lanes' weights of any other feature
    evidence: Floats  # the judge's
    expected: Floats  # the blend to take without evidence
    changes: Counts  # the transitions before each of the last, after zeros

    def follow_change(self, first: int, transitions: int) -> None:
        """Learn only from the buffer's row `first` on."""
        self.marks[[FIRST, BEHIND, FALSE_ALARMS]] = first, 0, 0
        self.marks[ONSET] *= self.marks[ONSET] > first  # an alarm about later rows stands
        if self.changes[-1] != transitions:
            self.changes[:] = *self.changes[1:], transitions

    def forget_lanes(self) -> None:
        self.features, self.lanes = self.features[:0], self.lanes[:0]
        self.elsewhere[:] = self.evidence[:] = 0


def read(state: State, start: Floats) -> tuple[State, list[Memory]]:
    """Copies of the small arrays, and each reward's memory, which writes to those. `start` is theta0."""
    small = {name: state[name].copy() for name in SMALL}
    return small, [
        Memory(
            reward,
            state["base"][:, reward] if len(state["base"]) else start,
            state["lane_features"][:held, reward],
            state["lanes"][:held, reward],
            *(small[name][reward] for name in SMALL),
        )
        for reward, held in enumerate(small["marks"][:, LANE_FEATURES].tolist())
    ]


def lane_arrays(memories: list[Memory]) -> Work[State]:
    shape = (max(len(memory.features) for memory in memories), len(memories))
    features, lanes = np.zeros(shape, np.int32), np.zeros((*shape, LANES))
    for memory in memories:
        held = memory.marks[LANE_FEATURES] = len(memory.features)
        features[:held, memory.reward], lanes[:held, memory.reward] = memory.features, memory.lanes
        yield
    return {"lane_features": features, "lanes": lanes}


def check(state: State, features: int) -> None:
    held, lane_features = state["marks"][:, LANE_FEATURES], state["lane_features"]
    if held.max() > min(len(state["lanes"]), len(lane_features)) or (lane_features.view(np.uint32) >= features).any():
        raise ValueError("the lanes' features are out of range")
    if len(state["base"]) not in (0, features):
        raise ValueError("the base has the wrong length")
    if (state["expected"] < 0).any() or (abs(state["expected"].sum(axis=1) - 1) > 1e-6).any():
        raise ValueError("the expected blend does not add up to 1")
