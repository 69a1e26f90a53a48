"""Screening transitions as they come: pass on the tame, hold the wild, and learn those once they are borne out."""

import numpy as np

from tdserve.learning.algorithms.base import TD_ERROR, VALUE, Algorithm, Carry
from tdserve.learning.default.screen import bounds, evidence, ranges
from tdserve.learning.default.screen.held_rewards import HeldRewards
from tdserve.learning.default.screen.held_rows import HeldRows
from tdserve.learning.default.screen.log import EMPTY_ROW, as_sparse, ends
from tdserve.learning.default.screen.ranges import ENDS_SEEN, HIGH, LOW, Entries, feature_ranges, reward_ranges
from tdserve.learning.default.screen.runs import Clock
from tdserve.learning.default.screen.scan import first_suspect
from tdserve.learning.kernels.jit import Floats
from tdserve.learning.model.arrays import ArraySpec, State
from tdserve_client.batch import GAMMA, NO_INDICES, NO_VALUES, REWARD, RHO, TERMINATED, TRUNCATED, Batch, Rows

SECOND_LOOK = 4  # transitions after a wild one, by when a real spike's tail has widened the range towards it
INSERTIONS = 16  # how many are remembered, to turn the learner's counts of transitions into the session's

# Of "screen_counts": transitions taken, given to the learner and judged in hindsight; when to look again at those held.
TAKEN, GIVEN, REVIEWED, LOOK_AT = range(4)


class Gate:
    def __init__(self, inner: Algorithm, carry_scalars: int, *, checks_features: bool) -> None:
        task = inner.task
        self.inner, self._width, self._carry_scalars = inner, task.features, carry_scalars
        # Two scalars follow the learner's in a carry: a number for the stream, and whether its last phi_next was wild.
        self.stream, self._came_wild = inner.carry_scalars, inner.carry_scalars + 1
        self._checked_width = task.features if checks_features else 0
        self._largest_weight = float(np.abs(task.theta0).max(initial=0))
        self.rows, self.rewards = HeldRows(task.features, task.rewards), HeldRewards(task.features, task.rewards)
        self.arrays = {
            "screen_counts": ArraySpec((LOOK_AT + 1,)),
            "screen_insertions": ArraySpec((2, INSERTIONS)),  # GIVEN and TAKEN after each
            "screen_bounds": bounds.array(task.rewards),
            **self.rows.arrays,
            **self.rewards.arrays,
        }

    def new_carry(self) -> Carry:
        return Carry(np.zeros(self._carry_scalars), NO_INDICES, NO_VALUES)

    def take(self, state: State, batch: Batch, carry: Carry, predictions: Floats) -> Carry:
        counts, rewards, done, count = state["screen_counts"], batch.rewards, 0, len(predictions)
        while done < count:
            taken, look_at = counts.item(TAKEN), counts.item(LOOK_AT)
            stop = min(count, done + int(look_at - taken)) if look_at > taken else count
            suspect = first_suspect(
                *batch.arrays(), rewards, done, stop, self._checked_width,
                state["screen_features"], state["screen_rewards"], state["screen_pooled"],
            )  # fmt: skip
            if suspect > done:
                carry = self._learn(state, batch.part(done, suspect, self._width), carry, predictions[done:suspect])
                counts[TAKEN] = taken + suspect - done
                carry.scalars[self._came_wild] = 0
            if suspect < stop:
                stop = suspect + 1
                row = as_sparse(batch.part(suspect, stop, self._width), self._width)
                carry = self._take_suspect(state, row, carry, predictions[suspect])
            elif taken + stop - done == look_at:
                self._release(state)
            done = stop
        return carry

    def has_passed_rows_on(self, state: State) -> bool:
        """Whether the learner got every transition's rows as they came, and no others."""
        counts = state["screen_counts"]
        return bool(counts[GIVEN] == counts[TAKEN] and not state["screen_wild_states"][0])

    def session_steps(self, state: State, steps: list[int]) -> list[int]:
        """Counts of the learner's transitions, less those that were inserted before."""
        given, taken = np.c_[state["screen_insertions"], state["screen_counts"][[GIVEN, TAKEN]]]
        following = np.searchsorted(given, steps).clip(1, INSERTIONS)
        return [int(step) for step in (steps - (given - taken)[following - 1]).clip(0, taken[following])]

    def _give(self, state: State, batch: Batch, carry: Carry, predictions: Floats) -> Carry:
        counts = state["screen_counts"]
        given = counts.item(GIVEN)
        counts[GIVEN] = given + len(predictions)
        return self.inner.update(state, batch, int(given), carry, predictions)

    def _learn(self, state: State, batch: Batch, carry: Carry, predictions: Floats) -> Carry:
        carry = self._give(state, batch, carry, predictions)
        prior = bounds.prior_reach(batch.phi, self._width, self._largest_weight) if self._largest_weight else NO_VALUES
        bounds.clip_and_extend(batch.outcomes, batch.rewards, prior, state["screen_bounds"], predictions)
        return carry

    def _take_suspect(self, state: State, row: Batch, carry: Carry, predictions: Floats) -> Carry:
        """Its TD error is that of clipped values, and of the reward clipped to its range."""
        counts, features = state["screen_counts"], feature_ranges(state)
        clock = Clock(counts[TAKEN], counts[REVIEWED])
        here, there = features.entries(row) if self._checked_width else (ranges.NO_ENTRIES, ranges.NO_ENTRIES)
        wild_here, wild_there = here.where(features.are_wild(here)), there.where(features.are_wild(there))
        discount = row.outcomes[0, GAMMA] * (1 - row.outcomes[0, TERMINATED])
        values = np.array([self.inner.weights(state, side.indices) @ side.values for side in (row.phi, row.phi_next)])
        value, next_value = values.clip(*bounds.limits(state["screen_bounds"]))
        expected, goes_wild = values[0] - discount * values[1], len(wild_there.values) > 0
        if len(wild_here.values) or goes_wild:
            visit = None if goes_wild else self._visit(state, row, wild_here, row.rewards[0] - expected)
            states = goes_wild + (len(wild_here.values) > 0 and not carry.scalars[self._came_wild])
            wild = wild_here if len(wild_here.values) else wild_there
            self.rows.hold(state, row, wild, visit, clock, carry.scalars[self.stream], states)
            gap = _batch(EMPTY_ROW, EMPTY_ROW, row.outcomes, np.zeros(row.rewards.shape))
            gap.outcomes[0, RHO] = 0
            carry = self._give(state, gap, carry, _scratch(gap))
        else:
            features.believe(Entries.join(here, there))
            features.tally(here)
            paid = _batch(row.phi, row.phi_next, row.outcomes, self.rewards.screen(state, row, carry, expected, clock))
            state["screen_pooled"][ENDS_SEEN] += ends(row.outcomes)[0]
            carry = self._learn(state, paid, carry, _scratch(paid))
        carry.scalars[self._came_wild] = goes_wild and not row.outcomes[0, TRUNCATED]
        counts[TAKEN], counts[LOOK_AT] = clock.now + 1, clock.now + 1 + SECOND_LOOK
        self._release(state)
        reward = row.rewards[0].clip(state["screen_rewards"][LOW], state["screen_rewards"][HIGH])
        predictions[VALUE::2], predictions[TD_ERROR::2] = value, reward + discount * next_value - value
        return carry

    def _visit(self, state: State, row: Batch, wild: Entries, error: Floats) -> evidence.Visit:
        weights, noise = self.inner.weights(state, wild.indices), bounds.usual_error(state["screen_bounds"])
        has_wild_reward = bool(reward_ranges(state).are_wild(row.rewards, ends(row.outcomes)).any())
        return evidence.visit(feature_ranges(state), wild, weights, error, noise, has_wild_reward)

    def _release(self, state: State) -> None:
        """Learn whatever is held and has become tame."""
        counts, insertions = state["screen_counts"], state["screen_insertions"]
        given = counts[GIVEN]
        if rows := self.rows.release(state):
            reward_ranges(state).believe(rows.rewards, np.ones(rows.rewards.shape, bool))
            self._learn(state, rows, self.new_carry(), _scratch(rows))
        if due := self.rewards.release(state):
            self._pay(state, *due)
        if counts[GIVEN] > given:
            insertions[:] = np.c_[insertions[:, 1:], counts[[GIVEN, TAKEN]]]

    def _pay(self, state: State, rows: Batch, amounts: Floats) -> None:
        """A step from a state to itself, undiscounted, adds its reward to b and nothing to A."""
        for i in range(len(rows)):
            row = rows.part(i, i + 1, self._width)
            late, trace = _batch(row.phi, row.phi, row.outcomes, amounts[i : i + 1]), row.phi_next
            late.outcomes[0, [GAMMA, TRUNCATED]] = 1
            self._give(state, late, Carry(self.new_carry().scalars, trace.indices, trace.values), _scratch(late))
        believed = rows.rewards * (amounts != 0)
        bounds.clip_and_extend(rows.outcomes, believed, NO_VALUES, state["screen_bounds"], np.empty((0, 0)))


def _batch(phi: Rows, phi_next: Rows, outcomes: Floats, rewards: Floats) -> Batch:
    outcomes = outcomes.copy()
    outcomes[:, REWARD] = rewards[:, 0]
    return Batch(phi, phi_next, outcomes, tables={"reward": rewards})


def _scratch(batch: Batch) -> Floats:
    """Room for predictions that no one reads."""
    return np.empty((len(batch), 2 * batch.rewards.shape[1]))
