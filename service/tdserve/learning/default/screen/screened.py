"""An algorithm behind the screen. Its opening transitions are judged again in hindsight, as nothing came before them."""

from typing import Any

import numpy as np

from tdserve.learning.algorithms.base import Algorithm, Carry, Solution
from tdserve.learning.default.screen import gate
from tdserve.learning.default.screen.bounds import HIGHEST, LOWEST, TD_COUNT, TD_SQUARE
from tdserve.learning.default.screen.gate import GIVEN, REVIEWED, TAKEN, WILD_STATES, Gate
from tdserve.learning.default.screen.log import Log, as_sparse, ends
from tdserve.learning.default.screen.ranges import HIGH, LOW, SEEN, SLOTS, USUAL, FeatureRanges
from tdserve.learning.default.screen.scan import ENDS_SEEN
from tdserve.learning.kernels.jit import Floats, Ints
from tdserve.learning.model.arrays import ArraySpec, State, for_rewards, zeros
from tdserve_client.batch import LARGEST, NO_INDICES, NO_VALUES, Batch, Rows

REVIEWS = (16, 32, 64, 128)  # after so many transitions. Until the first, all are believed
IS_OVER, RESTARTS = range(2)  # of "screen_opening"


class Screened(Algorithm):
    def __init__(self, inner: Algorithm) -> None:
        super().__init__(inner.task)
        self.inner = inner
        self.carry_scalars = inner.carry_scalars + 3
        self._restarts_seen = self.carry_scalars - 1  # the gate has the other two
        bounded = self.task.unit_scale() if self.task.unit_scale else np.zeros(0, bool)
        self._bounded = np.zeros(min(self.features, SLOTS), bool)
        for start in range(0, len(bounded), SLOTS):
            self._bounded[: len(bounded) - start] |= bounded[start : start + SLOTS]
        self._checks_features = not (len(bounded) and bounded.all())
        self._gate = Gate(inner, self.carry_scalars, checks_features=self._checks_features)
        self._opening = Log("opening", REVIEWS[-1], self.features, self.task.rewards, ("stream",), ())
        self._own = {"screen_opening": ArraySpec((2,)), **self._gate.arrays, **self._opening.arrays}
        self.arrays = {**inner.arrays, **self._own}
        # A review works on several copies of the opening's entries.
        self.workspace_bytes = inner.workspace_bytes + 6 * sum(spec.nbytes for spec in self._opening.arrays.values())

    def start(self, state: State) -> None:
        self.inner.start(state)
        for name in ("screen_features", "screen_rewards"):
            state[name][LOW], state[name][HIGH] = -LARGEST, LARGEST

    def update(self, state: State, batch: Batch, steps: int, carry: Carry, predictions: Floats) -> Carry:
        is_over, restarts = state["screen_opening"].tolist()
        scalars = carry.scalars
        if scalars.item(self._restarts_seen) != restarts:
            carry = self._without_trace(carry, restarts)
        if not scalars.item(self._gate.stream):
            scalars[self._gate.stream] = state["screen_counts"][TAKEN] + 1
        if is_over:
            return self._gate.take(state, batch, carry, predictions)
        done = 0
        while done < len(batch) and not state["screen_opening"][IS_OVER]:
            logged = self._opening.count(state)
            review = next(count for count in REVIEWS if count > logged)
            rows = as_sparse(batch.part(done, min(len(batch), done + review - logged), self.features), self.features)
            fitting = self._opening.room(state, rows)
            if fitting:
                self._opening.append(state, rows.part(0, fitting, self.features), stream=scalars[self._gate.stream])
                piece = batch.part(done, done + fitting, self.features)
                carry = self._gate.take(state, piece, carry, predictions[done : done + fitting])
                done += fitting
            if fitting < len(rows) or logged + fitting == review:
                carry = self._review(state, carry, is_last=fitting < len(rows) or review == REVIEWS[-1])
        return self._gate.take(state, batch.part(done, len(batch), self.features), carry, predictions[done:])

    def _review(self, state: State, carry: Carry, *, is_last: bool) -> Carry:
        """Set the ranges from all the transitions so far. If any is or was wild, learn them all again."""
        rows = self._opening.batch(state)
        was_wild = self._gate.held.count(state) > 0
        is_wild = self._checks_features and gate.feature_ranges(state).start_from(rows, self._bounded)
        is_wild |= bool(gate.reward_ranges(state).start_from(rows.rewards, ends(rows.outcomes)).any())
        state["screen_counts"][REVIEWED] = len(rows)
        if is_wild or was_wild:
            carry = self._restart(state, rows, carry)
        if is_last:
            state["screen_opening"][IS_OVER] = 1
            state.update(zeros(self._opening.arrays))
        return carry

    def _restart(self, state: State, rows: Batch, carry: Carry) -> Carry:
        kept = ("screen_features", "screen_rewards", "screen_pooled")
        state.update(zeros({name: spec for name, spec in self._gate.arrays.items() if name not in kept}))
        state.update(zeros(self.inner.arrays))
        self.inner.start(state)
        state["screen_counts"][REVIEWED] = len(rows)
        state["screen_pooled"][ENDS_SEEN] = 0
        state["screen_opening"][RESTARTS] += 1
        streams, carries = self._opening.get(state, "stream"), dict[float, Carry]()
        edges = [0, *(np.flatnonzero(np.diff(streams)) + 1).tolist(), len(rows)]
        for start, stop in zip(edges, edges[1:], strict=False):
            replayed = carries.get(streams[start]) or self._gate.new_carry()
            replayed.scalars[self._gate.stream] = streams[start]
            predictions = np.empty((stop - start, 2 * self.task.rewards))
            carries[streams[start]] = self._gate.take(state, rows.part(start, stop, 0), replayed, predictions)
        carry = self._without_trace(carry, state["screen_opening"][RESTARTS])
        if own := carries.get(carry.scalars[self._gate.stream]):
            own.scalars[self._restarts_seen] = carry.scalars[self._restarts_seen]
            carry.scalars[:] = own.scalars
            return own._replace(scalars=carry.scalars)
        return carry

    def _without_trace(self, carry: Carry, restarts: float) -> Carry:
        """A trace from before a restart may hold the glitch."""
        carry.scalars[: self.inner.carry_scalars] = 0
        carry.scalars[self._restarts_seen] = restarts
        return Carry(carry.scalars, NO_INDICES, NO_VALUES)

    def weights(self, state: State, indices: Ints | None = None) -> Floats:
        return self.inner.weights(state, indices)

    def solve(self, state: State, steps: int) -> Solution | None:
        solution = self.inner.solve(state, int(state["screen_counts"][GIVEN]))
        if solution is None or solution.stderr is None or not self._checks_features:
            return solution
        ranges, stderr = FeatureRanges(*(array.copy() for array in gate.feature_ranges(state))), solution.stderr

        def screened_stderr(rows: Rows) -> Floats:
            return np.where(ranges.wild_rows(rows, self.features)[:, None], np.inf, stderr(rows))

        return solution._replace(stderr=screened_stderr)

    def lag(self, steps: int) -> int:
        """No solution may outlive a review, which may take a glitch out of it."""
        return min([self.inner.lag(steps), *(review - steps - 1 for review in REVIEWS if review > steps)])

    def bounds(self, state: State) -> tuple[Floats, Floats] | None:
        table = state["screen_bounds"]
        return (table[LOWEST].copy(), table[HIGHEST].copy()) if state["screen_counts"][TAKEN] else None

    def expose(self, state: State, steps: int, reward: int) -> dict[str, Floats]:
        return self.inner.expose(state, int(state["screen_counts"][GIVEN]), reward)

    def report(self, state: State, reward: int) -> dict[str, Any]:
        report = dict(self.inner.report(state, reward))
        report["set_aside"] = int(state["screen_counts"][WILD_STATES] + state["screen_wild_rewards"][reward])
        if report.get("changes"):
            given, taken = np.c_[state["screen_insertions"], state["screen_counts"][[GIVEN, TAKEN]]]
            following = np.searchsorted(given, report["changes"]).clip(1, len(given) - 1)
            steps = np.minimum(report["changes"] - (given - taken)[following - 1], taken[following])
            report["changes"] = [max(int(step), 0) for step in steps]
        return report

    def check(self, state: State, carries: list[Carry]) -> None:
        self._opening.check(state)
        self._gate.held.check(state)
        counts, features = state["screen_counts"], self._gate.held.get(state, "feature")
        whole = counts[[TAKEN, GIVEN, gate.LOOK_AT]]
        lowest, highest = state["screen_bounds"][[LOWEST, HIGHEST]]
        errors = state["screen_bounds"][[TD_SQUARE, TD_COUNT]]
        sound = (
            (counts >= 0).all() and (whole % 1 == 0).all() and (whole < 2**53).all(),
            ((features >= gate.NO_FEATURE) & (features < self.features)).all(),
            (lowest <= 0).all() and (highest >= 0).all() and np.isfinite(errors).all() and (errors >= 0).all(),
            state["screen_opening"][IS_OVER] or self._opening.count(state) < REVIEWS[-1],
            state["screen_pooled"][USUAL] >= 0,
            *(
                (t[LOW] <= t[HIGH]).all() and (t[SEEN] >= 0).all()
                for t in (state["screen_features"], state["screen_rewards"])
            ),
        )
        if not all(sound):
            raise ValueError("the screen's counts or ranges are malformed")
        self.inner.check(state, carries)

    def adopt(self, earlier: Algorithm, state: State, rewards: list[int]) -> State:
        assert isinstance(earlier, Screened)
        inner = self.inner.adopt(earlier.inner, {name: state[name] for name in earlier.inner.arrays}, rewards)
        return {**inner, **for_rewards(state, self._own, rewards)}
