"""Screening transitions as they come: pass the tame, hold the wild, and learn those once they are borne out."""

import numpy as np

from tdserve.learning.algorithms.base import TD_ERROR, VALUE, Algorithm, Carry
from tdserve.learning.default.screen import evidence
from tdserve.learning.default.screen.bounds import (
    HIGHEST,
    LOWEST,
    NO_PREDICTIONS,
    NO_PRIOR,
    TD_SQUARE,
    clip_and_extend,
    prior_reach,
)
from tdserve.learning.default.screen.log import Log, as_sparse, ends
from tdserve.learning.default.screen.ranges import HIGH, LOW, SEEN, SLOTS, Entries, FeatureRanges, Marks, RewardRanges
from tdserve.learning.default.screen.scan import ENDS_SEEN, first_suspect
from tdserve.learning.kernels.jit import Floats
from tdserve.learning.model.arrays import ArraySpec, State
from tdserve_client.batch import GAMMA, NO_INDICES, NO_VALUES, REWARD, RHO, TERMINATED, TRUNCATED, Batch, Rows

LASTING = 320  # so many wild transitions close together are a change and no burst. As many are held
LASTING_REWARD = 48  # a wild reward is believed when one like it comes this many transitions later, or more
LASTING_SHARE = 1 / 3  # of the transitions before them, if that is fewer: a young session cannot wait so long
LEAK = 0.1  # each tame transition makes up for this much of a wild one, so anything commoner adds up
SECOND_LOOK = 4  # transitions after a wild one, by when a real spike's tail has widened the range towards it
INSERTIONS = 16  # how many are remembered, to turn the learner's counts of transitions into the session's

# "screen_counts": transitions taken, given to the learner and judged in hindsight; when the held are next looked at;
# and the wild ones that are close together: their number less the leak, the first and the last.
TAKEN, GIVEN, REVIEWED, LOOK_AT, STRIKES, FIRST_STRIKE, LAST_STRIKE, WILD_STATES = range(8)
NO_FEATURE = -1  # the "feature" of a transition of which only rewards are held
EMPTY_ROW = Rows(NO_VALUES, np.zeros(2, np.int32), NO_INDICES)


def feature_ranges(state: State) -> FeatureRanges:
    return FeatureRanges(state["screen_features"], state["screen_pooled"])


def reward_ranges(state: State) -> RewardRanges:
    return RewardRanges(state["screen_rewards"], state["screen_pooled"][ENDS_SEEN])


class Gate:
    def __init__(self, inner: Algorithm, carry_scalars: int, *, checks_features: bool) -> None:
        task = inner.task
        self.inner, self._width, self._carry_scalars = inner, task.features, carry_scalars
        # Two scalars follow the learner's in a carry: a number for the stream, and whether its last phi_next was wild.
        self.stream, self._came_wild = inner.carry_scalars, inner.carry_scalars + 1
        self._checked_width = task.features if checks_features else 0
        self._largest_weight = float(np.abs(task.theta0).max(initial=0))
        # Of each held transition: when and in which stream it came; its wildest feature and that one's value; how many
        # wild states it counts for; whether it left a wild state, with what surprise; the rewards not yet paid.
        notes = ("step", "stream", "feature", "value", "states", "leaves")
        self.held = Log("held", LASTING, task.features, task.rewards, notes, ("surprise", "owed"))
        self.arrays = {
            "screen_counts": ArraySpec((WILD_STATES + 1,)),
            "screen_features": ArraySpec((SEEN + 1, min(task.features, SLOTS))),
            "screen_pooled": ArraySpec((ENDS_SEEN + 1,)),
            "screen_rewards": ArraySpec((SEEN + 1, task.rewards), reward_axis=1),
            "screen_wild_rewards": ArraySpec((task.rewards,), reward_axis=0),
            "screen_bounds": ArraySpec((4, task.rewards), reward_axis=1, has_gaps=True),
            "screen_insertions": ArraySpec((2, INSERTIONS)),  # the learner's count after each, and the session's
            **self.held.arrays,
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
                tame = batch.part(done, suspect, self._width)
                carry = self._learn(state, tame, carry, predictions[done:suspect])
                counts[TAKEN] = taken + suspect - done
                carry.scalars[self._came_wild] = 0
            if suspect < stop:
                stop = suspect + 1
                row = as_sparse(batch.part(suspect, stop, self._width), self._width)
                carry = self._take_suspect(state, row, carry, predictions[suspect:stop])
            if look_at > taken and counts[TAKEN] == counts[LOOK_AT]:
                self._release(state)
            done = stop
        return carry

    def _give(self, state: State, batch: Batch, carry: Carry, predictions: Floats) -> Carry:
        counts = state["screen_counts"]
        given = counts.item(GIVEN)
        counts[GIVEN] = given + len(predictions)
        return self.inner.update(state, batch, int(given), carry, predictions)

    def _learn(self, state: State, batch: Batch, carry: Carry, predictions: Floats) -> Carry:
        carry = self._give(state, batch, carry, predictions)
        prior = prior_reach(batch.phi, self._width, self._largest_weight) if self._largest_weight else NO_PRIOR
        clip_and_extend(batch.outcomes, batch.rewards, prior, state["screen_bounds"], predictions)
        return carry

    def _take_suspect(self, state: State, row: Batch, carry: Carry, predictions: Floats) -> Carry:
        """A reply's TD error is that of clipped values, and of the reward clipped to its range."""
        counts, features, bounds = state["screen_counts"], feature_ranges(state), state["screen_bounds"]
        here, there = self._entries(state, row)
        wild_here, wild_there = here.where(features.are_wild(here)), there.where(features.are_wild(there))
        discount = row.outcomes[0, GAMMA] * (1 - row.outcomes[0, TERMINATED])
        values = np.array([self.inner.weights(state, side.indices) @ side.values for side in (row.phi, row.phi_next)])
        value, next_value = values.clip(bounds[LOWEST], bounds[HIGHEST])
        if len(wild_here.values) or len(wild_there.values):
            error = row.rewards[0] + discount * values[1] - values[0]
            carry = self._hold_row(state, row, carry, wild_here, wild_there, error)
        else:
            features.believe(here)
            features.believe(there)
            features.count(here)
            carry = self._hold_rewards(state, row, carry, values[0] - discount * values[1])
        counts[TAKEN] += 1
        counts[LOOK_AT] = counts[TAKEN] + SECOND_LOOK
        if counts[STRIKES] >= _lasting(counts, LASTING, counts[FIRST_STRIKE]):
            self._believe_run(state, here, there)
        self._release(state)
        reward = row.rewards[0].clip(state["screen_rewards"][LOW], state["screen_rewards"][HIGH])
        predictions[0, VALUE::2], predictions[0, TD_ERROR::2] = value, reward + discount * next_value - value
        return carry

    def _entries(self, state: State, row: Batch) -> tuple[Entries, Entries]:
        features, nothing = feature_ranges(state), Entries(NO_INDICES, NO_VALUES)
        if not self._checked_width:
            return nothing, nothing
        return features.entries(row.phi), nothing if row.outcomes[0, TERMINATED] else features.entries(row.phi_next)

    def _hold_row(self, state: State, row: Batch, carry: Carry, here: Entries, there: Entries, error: Floats) -> Carry:
        """Hold a transition with these wild values, and believe them if this visit and those before bear them out."""
        counts, features, held, step = (
            state["screen_counts"],
            feature_ranges(state),
            self.held,
            state["screen_counts"][TAKEN],
        )
        wildest = _wildest(features, here if len(here.values) else there)
        leaves, surprise = len(there.values) == 0, np.zeros(len(error))
        if leaves:
            noise = np.sqrt(state["screen_bounds"][TD_SQUARE]) if step else np.full(len(error), np.inf)
            visit = evidence.visit(features, here, self.inner.weights(state, here.indices), error, noise + 1e-100)
            surprise = visit.surprise
            earlier = Entries(wildest.indices.repeat(held.count(state)), held.get(state, "value"))
            alike = (held.get(state, "feature") == wildest.indices[0]) & (held.get(state, "leaves") > 0)
            alike &= evidence.are_alike(*(evidence.distances(features, each)[0] for each in (earlier, wildest)))
            surprises = np.vstack([held.get(state, "surprise")[alike], surprise])
            reward_is_wild = bool(reward_ranges(state).are_wild(row.rewards, ends(row.outcomes)).any())
            if evidence.is_borne_out(
                visit, surprises, reward_is_wild, features.table[SEEN, wildest.indices[0] % SLOTS]
            ):
                features.believe(here)
        states = (len(here.values) > 0 and not carry.scalars[self._came_wild]) + (not leaves)
        held.push(
            state, row, step=step, stream=carry.scalars[self.stream], feature=wildest.indices, value=wildest.values,
            states=states, leaves=leaves, surprise=surprise,
        )  # fmt: skip
        counts[WILD_STATES] += states
        strikes = max(counts[STRIKES] - LEAK * (step - counts[LAST_STRIKE] - 1), 0) if counts[STRIKES] else 0
        counts[FIRST_STRIKE] = counts[FIRST_STRIKE] if strikes else step
        counts[STRIKES], counts[LAST_STRIKE] = strikes + 1, step
        carry.scalars[self._came_wild] = not leaves and not row.outcomes[0, TRUNCATED]
        outcomes = row.outcomes.copy()
        outcomes[0, RHO] = 0
        gap = _batch(EMPTY_ROW, EMPTY_ROW, outcomes, np.zeros(row.rewards.shape))
        return self._give(state, gap, carry, np.empty((1, 2 * len(error))))

    def _hold_rewards(self, state: State, row: Batch, carry: Carry, expected: Floats) -> Carry:
        """Learn a transition with the `expected` reward for any wild one that has not come before, and owe the rest."""
        counts, ranges, held, rewards = state["screen_counts"], reward_ranges(state), self.held, row.rewards
        wild = ranges.are_wild(rewards, ends(row.outcomes))
        is_old = held.get(state, "step") <= counts[TAKEN] - _lasting(counts, LASTING_REWARD, counts[TAKEN])
        earlier = held.get(state, "rewards")
        alike = evidence.are_alike(ranges.excess(earlier), ranges.excess(rewards)) & (held.get(state, "owed") != 0)
        alike &= is_old[:, None] & wild
        wild &= ~alike.any(0)
        ranges.believe(np.vstack([earlier, rewards]), np.vstack([alike, ~wild]))
        state["screen_pooled"][ENDS_SEEN] += ends(row.outcomes)[0]
        paid = np.where(wild, expected.clip(ranges.table[LOW], ranges.table[HIGH]), rewards)
        if wild.any():
            held.push(state, row, step=counts[TAKEN], feature=NO_FEATURE, owed=rewards - paid)
            state["screen_wild_rewards"] += wild[0]
        carry.scalars[self._came_wild] = 0
        learned = _batch(row.phi, row.phi_next, row.outcomes, paid)
        return self._learn(state, learned, carry, np.empty((1, 2 * len(expected))))

    def _believe_run(self, state: State, *last: Entries) -> None:
        """Wild values have lasted. Believe what is typical of them, and all of them if that leaves most wild."""
        counts, features, held = state["screen_counts"], feature_ranges(state), self.held

        def in_run() -> Marks:
            return np.asarray((held.get(state, "feature") >= 0) & (held.get(state, "step") >= counts[FIRST_STRIKE]))

        count = np.count_nonzero(in_run())
        features.believe_core(held.batch(state, in_run()))
        self._release(state)
        if 2 * np.count_nonzero(in_run()) >= count:
            run = held.batch(state, in_run())
            others = (entries for i in range(len(run)) for entries in self._entries(state, run.part(i, i + 1, 0)))
            for entries in (*last, *others):
                features.believe(entries)
        counts[STRIKES] = 0

    def _release(self, state: State) -> None:
        """Learn whatever is held and has become tame."""
        held, ranges = self.held, reward_ranges(state)
        tame = self._tame_rows(state)
        if tame.any():
            rows, steps, streams = (
                held.batch(state, tame),
                held.get(state, "step")[tame],
                held.get(state, "stream")[tame],
            )
            rows.outcomes[np.r_[(np.diff(steps) != 1) | (np.diff(streams) != 0), True], TRUNCATED] = 1
            ranges.believe(rows.rewards, np.ones(rows.rewards.shape, bool))
            self._learn(state, rows, self.new_carry(), np.empty((len(rows), 2 * rows.rewards.shape[1])))
            state["screen_counts"][WILD_STATES] -= held.get(state, "states")[tame].sum()
            state["screen_counts"][STRIKES] = max(state["screen_counts"][STRIKES] - len(rows), 0)
        owed, rewards = held.get(state, "owed"), held.get(state, "rewards")
        due = owed != 0
        if due.any():
            due &= ~ranges.are_wild(rewards, np.zeros(len(owed), bool))
        if due.any():
            ranges.believe(rewards, due)
            self._pay(state, held.batch(state, due.any(1)), (owed * due)[due.any(1)])
            held.set(state, "owed", owed * ~due)
        if tame.any() or due.any():
            held.keep(state, np.where(held.get(state, "feature") >= 0, ~tame, held.get(state, "owed").any(1)))
            insertions = state["screen_insertions"]
            insertions[:] = np.c_[insertions[:, 1:], state["screen_counts"][[GIVEN, TAKEN]]]

    def _tame_rows(self, state: State) -> Marks:
        """Believe the held transitions that are tame by now. Each widens the ranges, which may tame others."""
        held, features = self.held, feature_ranges(state)
        wildest = Entries(held.get(state, "feature").astype(np.int32), held.get(state, "value").copy())
        tame, waiting = np.zeros(held.count(state), bool), wildest.indices >= 0
        while len(
            hopeful := np.flatnonzero(waiting & ~features.are_wild(Entries(wildest.indices.clip(0), wildest.values)))
        ):
            rows = held.batch(state)
            for i in hopeful.tolist():
                here, there = self._entries(state, rows.part(i, i + 1, 0))
                both = Entries(
                    np.concatenate([here.indices, there.indices]), np.concatenate([here.values, there.values])
                )
                wild = features.are_wild(both)
                if wild.any():
                    (wildest.indices[i],), (wildest.values[i],) = _wildest(features, both.where(wild))
                else:
                    features.believe(both)
                    features.count(here)
                    tame[i], waiting[i] = True, False
            held.set(state, "feature", wildest.indices.astype(np.float64))
            held.set(state, "value", wildest.values.copy())
        return tame

    def _pay(self, state: State, rows: Batch, amounts: Floats) -> None:
        """A step from a state to itself, undiscounted, adds its reward to b and nothing to A."""
        outcomes = rows.outcomes.copy()
        outcomes[:, [GAMMA, TERMINATED, TRUNCATED]] = 1, 0, 1
        late = _batch(rows.phi, rows.phi, outcomes, amounts)
        self._give(state, late, self.new_carry(), np.empty((len(late), 2 * amounts.shape[1])))
        clip_and_extend(rows.outcomes, rows.rewards * (amounts != 0), NO_PRIOR, state["screen_bounds"], NO_PREDICTIONS)
        state["screen_wild_rewards"] -= np.count_nonzero(amounts, 0)


def _batch(phi: Rows, phi_next: Rows, outcomes: Floats, rewards: Floats) -> Batch:
    outcomes = outcomes.copy()
    outcomes[:, REWARD] = rewards[:, 0]
    return Batch(phi, phi_next, outcomes, tables={"reward": rewards})


def _lasting(counts: Floats, most: int, before: float) -> float:
    return float(min(most, max(LASTING_SHARE * max(before, counts[REVIEWED]), 1)))


def _wildest(features: FeatureRanges, wild: Entries) -> Entries:
    distance, _ = evidence.distances(features, wild)
    least, most = features.limits(wild.indices % SLOTS)
    worst = np.lexsort((wild.indices, np.abs(distance) / (most - least)))[-1:]
    return Entries(wild.indices[worst], wild.values[worst])
