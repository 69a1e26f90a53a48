"""`buffered-lstd` as an algorithm: rows go into the buffer, and a solve is spread over the rows between two ticks."""

import weakref
from typing import Any, NamedTuple

import numpy as np

from tdserve.learning.algorithms.base import Algorithm, Carry, Solution, Task, linear_values
from tdserve.learning.default.buffered import blending, lanes, memory, schedule, selection
from tdserve.learning.default.buffered.buffer import OPEN_FROM, ROWS, TRANSITIONS, Buffer, Counts
from tdserve.learning.default.buffered.operators import slice_rows
from tdserve.learning.default.buffered.refit import Refit
from tdserve.learning.default.buffered.schedule import BEHIND, DUE, FIRST, LANE_FEATURES, QUEUED, SINCE, SOLVED
from tdserve.learning.default.buffered.work import Job
from tdserve.learning.kernels.jit import Floats, Ints
from tdserve.learning.model.arrays import ArraySpec, State
from tdserve_client.batch import Batch, Rows
from tdserve_client.errors import InvalidInput

BUFFER_MIB = 128.0
NEARLY_FULL = 15 / 16  # the rest is for the rows that arrive during the last solve
SOLVE_SLICES, PART_SLICES = 400, 12  # a solve has at most about so many, and so many more for each part of its rows
LAG, LONGEST_LAG = 20, 4096  # `predict` may leave out the last twentieth of the transitions, up to so many
# Of "pending": the rows that the solve in progress reads, or 0; the transitions before it began; whether it gives the
# rows up; and how many there were when that was last done.
PENDING_ROWS, BEGUN, CLOSING, LAST_FULL = range(4)


class _Progress(NamedTuple):
    """A solve depends only on the state, so how far it has come is not state. Without this it starts again."""

    owner: "weakref.ref[Counts]"  # the "pending" of its state; it goes when that does
    begun: int
    job: Job[State]
    slices_a_row: float


class BufferedLstd(Algorithm):
    carry_scalars = 1

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        eta = task.settings.eta
        if eta not in (None, 0, "auto"):
            detail = 'buffered-lstd takes eta "auto" or 0; for a penalty of your own, name tdc-rda or tdc-ist'
            raise InvalidInput("bad_setting", detail, "eta")
        self._fit = selection.fit if eta == "auto" else blending.fit
        self._buffer = Buffer(task.settings.buffer_mib or BUFFER_MIB, task.features, task.rewards)
        most = self._buffer.most
        self.arrays = {
            **self._buffer.arrays,
            **memory.arrays(task.features, most.features, task.rewards),
            **schedule.arrays(task.rewards),
            "pending": ArraySpec((LAST_FULL + 1,), np.int64),
        }
        held = min(task.features, most.features)
        self.workspace_bytes = (
            6 * most.entries  # the matrix
            + 240 * most.rows  # its steps, and the lanes' values
            + lanes.workspace_bytes(held)
            + task.rewards * (16 * task.features + 140 * held + 8 * most.rows)  # the arrays that replace the state's
            + 4 * task.features  # each one's column
        )
        self._progress: dict[int, _Progress] = {}  # by the id of each one's owner

    def start(self, state: State) -> None:
        if len(self.task.theta0):
            state["theta"][:] = self.task.theta0
        state["expected"][:, lanes.PLAIN] = 1

    def update(self, state: State, batch: Batch, steps: int, carry: Carry, predictions: Floats) -> Carry:
        done, count = 0, len(batch.outcomes)
        while done < count:
            transitions = state["counts"].item(TRANSITIONS)
            length = schedule.tick_length(transitions)
            tick = done + length - transitions % length
            stop = min(count, tick)
            reached = self._buffer.append(state, batch, done, stop, carry, predictions)
            if reached < stop:
                self._make_room(state)
            elif reached == tick:
                self._tick(state)
            elif state["pending"].item(PENDING_ROWS):
                _, begun, job, pace = self._in_progress(state)
                job.advance_to(int(pace * (transitions + reached - done - begun)))
            done = reached
        return carry

    def weights(self, state: State, indices: Ints | None = None) -> Floats:
        theta: Floats = state["theta"]
        return theta.copy() if indices is None else theta.take(indices, axis=1)

    def values(self, state: State, rows: Rows) -> Floats:
        return linear_values(rows, state["theta"].take(rows.indices, axis=1) if len(rows.indptr) else state["theta"])

    def solve(self, state: State, steps: int) -> Solution:
        rows, transitions = state["counts"][[ROWS, TRANSITIONS]].tolist()
        if not rows:
            return Solution(state["theta"])
        refit = Refit(self.task, state, rows, transitions, self._buffer.most.features, closing=False, for_read=True)
        return Solution(Job(refit.run(self._fit, [True] * self.task.rewards, rows)).finish()["theta"])

    def lag(self, steps: int) -> int:
        return min(max(steps // LAG, min(steps // 4, 64)), LONGEST_LAG)

    def report(self, state: State, reward: int) -> dict[str, Any]:
        return {"changes": [at for at in state["changes"][reward].tolist() if at]}

    def check(self, state: State, carries: list[Carry]) -> None:
        self._buffer.check(state, carries)
        memory.check(state, self.features)
        marks, pending, rows = state["marks"], state["pending"], state["counts"][ROWS]
        furthest = max(marks[:, :DUE].max(), pending[PENDING_ROWS])
        if min(marks.min(), pending.min()) < 0 or furthest > rows or marks.max() > 2**52 or pending.max() > 2**52:
            raise ValueError("the solves' counts are out of range")

    def adopt(self, earlier: Algorithm, state: State, rewards: list[int]) -> State:
        """The two ways to fit read "lanes" differently, and selection cannot build on a base that it did not make."""
        state = super().adopt(earlier, state, rewards)
        if (earlier.task.settings.eta == "auto") != (self._fit is selection.fit):
            marks = state["marks"]
            marks[:, [SOLVED, SINCE]] = marks[:, [FIRST]]
            marks[:, [DUE, LANE_FEATURES]] = state["elsewhere"][:] = state["evidence"][:] = 0
            marks[:, BEHIND] *= self._fit is blending.fit
        return state

    def _tick(self, state: State) -> None:
        self._finish(state)
        counts = state["counts"]
        schedule.watch(state, counts.item(ROWS), counts.item(TRANSITIONS))
        closing = self._buffer.fullness(state) >= NEARLY_FULL
        if closing or state["marks"][:, QUEUED].any():
            self._begin(state, closing=closing)

    def _make_room(self, state: State) -> None:
        if not state["counts"][ROWS]:
            detail = "a transition has more non-zero features than the buffer holds; use a larger buffer_mib"
            raise InvalidInput("too_large", detail, "buffer_mib")
        was_closing = state["pending"][CLOSING]
        self._finish(state)
        if not was_closing:
            self._begin(state, closing=True)
            self._finish(state)

    def _begin(self, state: State, *, closing: bool) -> None:
        counts = state["counts"]
        self._progress.pop(id(state["pending"]), None)
        state["pending"][: CLOSING + 1] = counts[ROWS], counts[TRANSITIONS], closing
        if closing:
            counts[OPEN_FROM], state["marks"][:, QUEUED] = counts[ROWS], 1

    def _in_progress(self, state: State) -> _Progress:
        pending = state["pending"]
        key, known = id(pending), self._progress
        if key not in known or known[key].begun != pending.item(BEGUN):
            rows, begun, closing, last_full = pending.tolist()
            queued, most = state["marks"][:, QUEUED].tolist(), self._buffer.most.features
            refit = Refit(self.task, state, rows, begun, most, closing=bool(closing), for_read=False)
            # Every buffer is solved for half way too, so that there are lanes to judge at its end.
            job = Job(refit.run(self._fit, queued, longest_wait=(rows if closing else last_full or 2**52) // 2))
            slices = sum(queued) * (SOLVE_SLICES + PART_SLICES * rows / slice_rows(state["rows"][:rows]))
            owner = weakref.ref(pending, lambda _: known.pop(key, None))
            known[key] = _Progress(owner, begun, job, slices / schedule.tick_length(begun))
        return known[key]

    def _finish(self, state: State) -> None:
        """Let the solve in progress take effect, if there is one."""
        pending = state["pending"]
        if not pending.item(PENDING_ROWS):
            return
        job = self._in_progress(state).job
        del self._progress[id(pending)]
        state.update(job.finish())
        if pending[CLOSING]:
            self._buffer.drop(state, pending.item(PENDING_ROWS))
            pending[LAST_FULL] = pending[PENDING_ROWS]
        pending[: CLOSING + 1] = 0
