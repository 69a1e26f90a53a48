"""An algorithm behind the screen. Its opening transitions, which nothing came before, are judged in hindsight."""

from itertools import pairwise
from typing import Any

import numpy as np

from tdserve.learning.algorithms.base import Algorithm, Carry, Solution
from tdserve.learning.default.screen import bounds, ranges
from tdserve.learning.default.screen.gate import GIVEN, REVIEWED, TAKEN, Gate
from tdserve.learning.default.screen.log import Log, as_sparse, ends
from tdserve.learning.default.screen.ranges import ENDS_SEEN, FeatureRanges, feature_ranges, reward_ranges
from tdserve.learning.kernels.jit import Floats, Ints
from tdserve.learning.model.arrays import ArraySpec, State, for_rewards, zeros
from tdserve_client.batch import NO_INDICES, NO_VALUES, Batch, Rows

REVIEWS = (16, 32, 64, 128)  # after so many transitions. Until the first, all are believed
IS_OVER, RESTARTS = range(2)  # of "screen_opening". A restart counts if it leaves the streams' carries out of date
REVIEW_COPIES = 8  # a review's working space, as a multiple of the transitions that it looks at


class Screened(Algorithm):
    def __init__(self, inner: Algorithm) -> None:
        super().__init__(inner.task)
        task, self.inner = inner.task, inner
        self.carry_scalars = inner.carry_scalars + 3
        self._restarts_seen = self.carry_scalars - 1  # the gate has the other two
        bounded = task.unit_scale() if task.unit_scale else np.zeros(1, bool)
        self._bounded, self._checks_features = ranges.slots_of(bounded), not bounded.all()
        self._gate = Gate(inner, self.carry_scalars, checks_features=self._checks_features)
        self._opening = Log("opening", REVIEWS[-1], task.features, task.rewards, ("stream",))
        self._own = {
            "screen_opening": ArraySpec((2,)),
            **self._opening.arrays,
            **ranges.arrays(task.features, task.rewards),
            **self._gate.arrays,
        }
        self.arrays = {**inner.arrays, **self._own}
        held_bytes = sum(spec.nbytes for spec in self._gate.rows.arrays.values())
        self.workspace_bytes = max(inner.workspace_bytes + 2 * held_bytes, REVIEW_COPIES * held_bytes)

    def start(self, state: State) -> None:
        self.inner.start(state)
        ranges.start(state)

    def update(self, state: State, batch: Batch, steps: int, carry: Carry, predictions: Floats) -> Carry:
        is_over, restarts = state["screen_opening"].tolist()
        scalars, stream = carry.scalars, self._gate.stream
        if scalars.item(self._restarts_seen) != restarts:
            carry = self._without_trace(carry, restarts)
        if not scalars.item(stream):
            scalars[stream] = state["screen_counts"][TAKEN] + 1
        if is_over:
            return self._gate.take(state, batch, carry, predictions)
        done = 0
        while done < len(batch) and not state["screen_opening"][IS_OVER]:
            logged = self._opening.count(state)
            review = next(count for count in REVIEWS if count > logged)
            rows = as_sparse(batch.part(done, min(len(batch), done + review - logged), self.features), self.features)
            fitting = self._opening.room(state, rows)
            self._opening.append(state, rows.part(0, fitting, self.features), stream=scalars[stream])
            piece = batch.part(done, done + fitting, self.features)
            carry = self._gate.take(state, piece, carry, predictions[done : done + fitting])
            done += fitting
            if fitting < len(rows) or logged + fitting == review:
                carry = self._review(state, carry, is_last=fitting < len(rows) or review == REVIEWS[-1])
        return self._gate.take(state, batch.part(done, len(batch), self.features), carry, predictions[done:])

    def _review(self, state: State, carry: Carry, *, is_last: bool) -> Carry:
        """Set the ranges from all the transitions so far. If any is or was wild, learn them all again."""
        rows = self._opening.batch(state)
        was_wild = state["screen_wild_states"].any() or state["screen_wild_rewards"].any()
        has_wild_features = self._checks_features and feature_ranges(state).start_from(rows, self._bounded)
        has_wild_rewards = reward_ranges(state).start_from(rows.rewards, ends(rows.outcomes))
        state["screen_counts"][REVIEWED] = len(rows)
        if was_wild or has_wild_features or has_wild_rewards:
            carry = self._restart(state, rows, carry)
        if is_last:
            state["screen_opening"][IS_OVER] = 1
            state.update(zeros(self._opening.arrays))
        return carry

    def _restart(self, state: State, rows: Batch, carry: Carry) -> Carry:
        had_same_rows = self._gate.has_passed_rows_on(state) and not state["screen_opening"][RESTARTS]
        state.update(zeros({**self.inner.arrays, **self._gate.arrays}))
        self.inner.start(state)
        state["screen_counts"][REVIEWED] = len(rows)
        ends_seen = state["screen_pooled"][ENDS_SEEN]
        streams, carries = self._opening.get(state, "stream"), dict[float, Carry]()
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(streams)) + 1).tolist(), len(rows)]):
            replayed = carries.get(streams[start]) or self._gate.new_carry()
            replayed.scalars[self._gate.stream] = streams[start]
            piece, predictions = rows.part(start, stop, self.features), np.empty((stop - start, 2 * self.task.rewards))
            carries[streams[start]] = self._gate.take(state, piece, replayed, predictions)
        state["screen_pooled"][ENDS_SEEN] = ends_seen
        if had_same_rows and self._gate.has_passed_rows_on(state):  # only rewards differ, and no carry holds those
            return carry
        state["screen_opening"][RESTARTS] += 1
        if own := carries.get(carry.scalars[self._gate.stream]):
            carry.scalars[:] = own.scalars
            carry.scalars[self._restarts_seen] = state["screen_opening"][RESTARTS]
            return own._replace(scalars=carry.scalars)
        return self._without_trace(carry, state["screen_opening"][RESTARTS])

    def _without_trace(self, carry: Carry, restarts: float) -> Carry:
        """A trace from before a restart may hold the glitch."""
        carry.scalars[: self.inner.carry_scalars] = 0
        carry.scalars[self._restarts_seen] = restarts
        return Carry(carry.scalars, NO_INDICES, NO_VALUES)

    def weights(self, state: State, indices: Ints | None = None) -> Floats:
        return self.inner.weights(state, indices)

    def values(self, state: State, rows: Rows) -> Floats:
        return self.inner.values(state, rows)

    def solve(self, state: State, steps: int) -> Solution | None:
        solution = self.inner.solve(state, int(state["screen_counts"][GIVEN]))
        if solution is None or solution.stderr is None or not self._checks_features:
            return solution
        believed, stderr = FeatureRanges(*(array.copy() for array in feature_ranges(state))), solution.stderr

        def screened_stderr(rows: Rows) -> Floats:
            return np.where(believed.wild_rows(rows, self.features)[:, None], np.inf, stderr(rows))

        return solution._replace(stderr=screened_stderr)

    def lag(self, steps: int) -> int:
        """No solution may outlive a review, which may take a glitch out of it."""
        lag = self.inner.lag(steps)
        return lag if steps >= REVIEWS[-1] else min(lag, next(count for count in REVIEWS if count > steps) - steps - 1)

    def bounds(self, state: State) -> tuple[Floats, Floats] | None:
        return bounds.limits(state["screen_bounds"]) if state["screen_counts"].item(TAKEN) else None

    def expose(self, state: State, steps: int, reward: int) -> dict[str, Floats]:
        return self.inner.expose(state, int(state["screen_counts"][GIVEN]), reward)

    def report(self, state: State, reward: int) -> dict[str, Any]:
        report = dict(self.inner.report(state, reward))
        report["set_aside"] = int(state["screen_wild_states"][0] + state["screen_wild_rewards"][reward])
        if report.get("changes"):
            report["changes"] = self._gate.session_steps(state, report["changes"])
        return report

    def check(self, state: State, carries: list[Carry]) -> None:
        self._opening.check(state)
        self._gate.rows.check(state)
        self._gate.rewards.log.check(state)
        ranges.check(state)
        bounds.check(state["screen_bounds"])
        counts = np.r_[state["screen_counts"], state["screen_wild_states"], state["screen_wild_rewards"]]
        is_overdue = self._opening.count(state) >= REVIEWS[-1]
        if is_overdue or not ((counts >= 0) & (counts < 2**53) & (counts % 1 == 0)).all():
            raise ValueError("the screen's counts are malformed")
        self.inner.check(state, carries)

    def adopt(self, earlier: Algorithm, state: State, rewards: list[int]) -> State:
        assert isinstance(earlier, Screened)
        inner = self.inner.adopt(earlier.inner, {name: state[name] for name in earlier.inner.arrays}, rewards)
        return {**inner, **for_rewards(state, self._own, rewards)}
