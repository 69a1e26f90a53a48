"""Wild rewards. The learner gets the reward that it expected, and is owed the rest until another like it comes."""

import numpy as np

from tdserve.learning.algorithms.base import Carry
from tdserve.learning.default.screen.evidence import are_alike
from tdserve.learning.default.screen.log import Log, ends
from tdserve.learning.default.screen.ranges import HIGH, LOW, Marks, reward_ranges
from tdserve.learning.default.screen.runs import LASTING, RUN_FIELDS, START, STRIKES, Clock, strike
from tdserve.learning.kernels.jit import Floats
from tdserve.learning.model.arrays import ArraySpec, State
from tdserve.learning.signals.screening.codes import CODES, PRECISION
from tdserve_client.batch import GAMMA, TERMINATED, Batch, Rows

APART = 48  # transitions: wild rewards that are closer may be one burst
HELD = 128  # transitions with a reward owed
ERROR_CODES = CODES[np.abs(CODES) >= 999]  # the smaller ones, such as -200, are likelier to be penalties
OCCASIONS = 12  # stretches of APART transitions. A code in so many is taken for a penalty of states that never repeat


class HeldRewards:
    def __init__(self, width: int, rewards: int) -> None:
        self._width = width
        # In place of phi_next it keeps the trace that led up to the transition, along which the reward is owed.
        self.log = Log("owed", HELD, width, rewards, ("step",), tables=("amounts",))
        self.arrays = {
            "screen_wild_rewards": ArraySpec((rewards,), reward_axis=0),
            "screen_last_wild_rewards": ArraySpec((rewards,), reward_axis=0),
            "screen_reward_runs": ArraySpec((RUN_FIELDS, rewards), reward_axis=1),
            **self.log.arrays,
        }

    def screen(self, state: State, row: Batch, carry: Carry, expected: Floats, clock: Clock) -> Floats:
        """The rewards with which to learn this transition for now: one row of them."""
        ranges, rewards, runs = reward_ranges(state), row.rewards, state["screen_reward_runs"]
        wild = ranges.are_wild(rewards, ends(row.outcomes))
        struck = runs[:, wild[0]]
        strike(struck, clock.now)
        runs[:, wild[0]] = struck
        apart, last = clock.patience(APART, clock.now), state["screen_last_wild_rewards"]
        is_stuck = (rewards == last) & (runs[STRIKES] > max(apart / 2, 2))  # a repeated number must last
        np.copyto(last, rewards[0], where=wild[0])

        earlier, is_old = self.log.get(state, "rewards"), self.log.get(state, "step") <= clock.now - apart
        alike = are_alike(ranges.excess(earlier), ranges.excess(rewards)) & (self.log.get(state, "amounts") != 0)
        alike &= is_old[:, None] & wild & ~is_stuck
        for reward in np.flatnonzero(alike.any(0)):
            others, witnesses = earlier[:, reward], alike[:, reward]
            if _are_codes(rewards[0, reward]):
                witnesses &= others == rewards[0, reward]
                witnesses &= self._is_meant(state, row, witnesses)
            else:
                witnesses &= ~_are_codes(others)
        believed = wild & (alike.any(0) | (runs[STRIKES] >= clock.patience(LASTING, runs[START])))
        runs[STRIKES, believed[0]] = 0
        wild &= ~believed
        ranges.believe(np.vstack([earlier, rewards]), np.vstack([alike, ~wild]))

        paid = np.where(wild, expected.clip(ranges.table[LOW], ranges.table[HIGH]), rewards)
        if wild.any():
            trace = Rows(carry.trace_values, np.array([0, len(carry.trace_values)], np.int32), carry.trace_indices)
            outcomes = row.outcomes.copy()
            outcomes[:, GAMMA], outcomes[:, TERMINATED] = outcomes[:, GAMMA] * (1 - outcomes[:, TERMINATED]), 0
            self.log.push(
                state, Batch(row.phi, trace, outcomes, tables=row.tables), step=clock.now, amounts=rewards - paid
            )
            state["screen_wild_rewards"] += wild[0]
        return paid

    def release(self, state: State) -> tuple[Batch, Floats] | None:
        """The transitions whose rewards have become tame, with traces for phi_next, and the amounts to pay."""
        ranges, owed, rewards = reward_ranges(state), self.log.get(state, "amounts"), self.log.get(state, "rewards")
        if not len(owed):
            return None
        due = np.zeros(owed.shape, bool)
        while (tame := (owed != 0) & ~due & ~ranges.are_wild(rewards, np.zeros(len(owed), bool))).any():
            ranges.believe(rewards, tame)
            due |= tame
        if not due.any():
            return None
        paying, left = np.count_nonzero(due, axis=1) > 0, owed * ~due
        rows = self.log.batch(state, paying)
        state["screen_wild_rewards"] -= due.sum(0)
        self.log.set(state, "amounts", left)
        self.log.keep(state, np.count_nonzero(left, axis=1) > 0)
        return rows, (owed * due)[paying]

    def _is_meant(self, state: State, row: Batch, same: Marks) -> bool:
        """Whether a reward that looks like an error code is real, given the held transitions with the same one.

        A fault strikes anywhere. A penalty keeps to the end of an episode or to one state, or else keeps coming.
        """
        if not same.any():
            return False
        earlier = self.log.batch(state, same)
        if ends(row.outcomes)[0] and ends(earlier.outcomes).all():
            return True
        if all(_are_equal(row.phi, earlier.phi.part(i, i + 1, self._width)) for i in range(len(earlier))):
            return True
        return len(np.unique(self.log.get(state, "step")[same] // APART)) + 1 >= OCCASIONS


def _are_codes(rewards: Floats) -> Marks:
    return np.asarray((np.abs(np.divide.outer(rewards, ERROR_CODES) - 1) <= PRECISION).any(-1))


def _are_equal(row: Rows, other: Rows) -> bool:
    return sorted(zip(row.indices, row.values, strict=True)) == sorted(zip(other.indices, other.values, strict=True))
