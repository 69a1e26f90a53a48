"""Transitions with a wild feature, held until it is borne out: by the rewards, by coming again or by lasting."""

import numpy as np

from tdserve.learning.default.screen import evidence
from tdserve.learning.default.screen.log import Log
from tdserve.learning.default.screen.ranges import SEEN, SLOTS, Entries, Marks, feature_ranges
from tdserve.learning.default.screen.runs import LASTING, RUN_FIELDS, START, STRIKES, Clock, strike
from tdserve.learning.model.arrays import ArraySpec, State
from tdserve_client.batch import TRUNCATED, Batch

# Of each held transition: when and in which stream it came; its wildest feature and that one's value; for how many wild
# states it counts; and whether it leaves a wild state for a tame one.
NOTES = ("step", "stream", "feature", "value", "states", "leaves")


class HeldRows:
    def __init__(self, width: int, rewards: int) -> None:
        self._width = width
        self.log = Log("rows", LASTING, width, rewards, NOTES, tables=("surprise",))
        self.arrays = {"screen_wild_states": ArraySpec((1,)), "screen_run": ArraySpec((RUN_FIELDS,)), **self.log.arrays}

    def hold(
        self, state: State, row: Batch, wild: Entries, visit: evidence.Visit | None, clock: Clock,
        stream: float, states: int,
    ) -> None:  # fmt: skip
        """`wild` are phi's wild values, or phi_next's if it has none. There is a `visit` if only phi has any."""
        ranges, run = feature_ranges(state), state["screen_run"]
        wildest = ranges.wildest(wild)
        if visit and self._is_borne_out(state, wildest, visit):
            ranges.believe(wild)
        self.log.push(
            state, row, step=clock.now, stream=stream, feature=wildest.indices, value=wildest.values, states=states,
            leaves=visit is not None, surprise=visit.surprise if visit else 0,
        )  # fmt: skip
        state["screen_wild_states"] += states
        strike(run, clock.now)
        if run[STRIKES] >= clock.patience(LASTING, run[START]):
            self._believe_run(state, row)
            run[STRIKES] = 0

    def release(self, state: State) -> Batch | None:
        """Let go of the transitions that have become tame, as episodes of their own."""
        tame = self._believe_tame(state)
        if not tame.any():
            return None
        rows = self.log.batch(state, tame)
        steps, streams, states = (self.log.get(state, note)[tame] for note in ("step", "stream", "states"))
        rows.outcomes[np.r_[(np.diff(steps) != 1) | (np.diff(streams) != 0), True], TRUNCATED] = 1
        state["screen_wild_states"] -= states.sum()
        state["screen_run"][STRIKES] = max(state["screen_run"][STRIKES] - len(rows), 0)
        self.log.keep(state, ~tame)
        for i in range(len(rows)):
            feature_ranges(state).tally(Entries.of(rows.phi.part(i, i + 1, self._width)))
        return rows

    def check(self, state: State) -> None:
        self.log.check(state)
        features = self.log.get(state, "feature")
        if not ((features >= 0) & (features < self._width)).all():
            raise ValueError("a held transition names no feature")

    def _is_borne_out(self, state: State, wildest: Entries, visit: evidence.Visit) -> bool:
        ranges, earlier = feature_ranges(state), self._wildest(state)
        alike = (earlier.indices == wildest.indices) & (self.log.get(state, "leaves") > 0)
        alike &= evidence.are_alike(ranges.distances(earlier), ranges.distances(wildest))
        surprises = np.vstack([self.log.get(state, "surprise")[alike], visit.surprise])
        return evidence.is_borne_out(visit, surprises, ranges.table[SEEN, wildest.indices[0] % SLOTS])

    def _believe_run(self, state: State, last: Batch) -> None:
        """Wild values have lasted. Believe what is typical of them, and all of them if that leaves most wild."""
        ranges, in_run = feature_ranges(state), self.log.get(state, "step") >= state["screen_run"][START]
        run = self.log.batch(state, in_run)
        ranges.believe_core(run)
        if 2 * np.count_nonzero(self._believe_tame(state)[in_run]) <= len(run):
            for row in (last, *(run.part(i, i + 1, self._width) for i in range(len(run)))):  # the last may not have fit
                ranges.believe(Entries.join(*ranges.entries(row)))

    def _believe_tame(self, state: State) -> Marks:
        """Mark the held transitions that are tame by now. Each widens the ranges, which may tame others."""
        ranges, wildest = feature_ranges(state), self._wildest(state)
        tame = np.zeros(len(wildest.values), bool)
        while len(hopeful := np.flatnonzero(~tame & ~ranges.are_wild(wildest))):
            rows = self.log.batch(state)
            for i in hopeful.tolist():
                entries = Entries.join(*ranges.entries(rows.part(i, i + 1, self._width)))
                wild = entries.where(ranges.are_wild(entries))
                if len(wild.values):
                    (wildest.indices[i],), (wildest.values[i],) = ranges.wildest(wild)
                else:
                    ranges.believe(entries)
                    tame[i] = True
            self.log.set(state, "feature", wildest.indices.astype(np.float64))
            self.log.set(state, "value", wildest.values.copy())
        return tame

    def _wildest(self, state: State) -> Entries:
        return Entries(self.log.get(state, "feature").astype(np.int32), self.log.get(state, "value").copy())
