"""Dense transitions that come one call at a time, in-process.

Each is learned at once. But the diagnostics and the record for rollback, which cost several times a small update, are
done for a *run* of them together. Nothing else may use the model until `settle` has ended the run.
"""

import struct
from contextlib import suppress
from time import perf_counter
from typing import Any

import numpy as np
from msgspec.structs import replace

from tdserve.learning.algorithms.base import TD_ERROR, VALUE, Carry, NotFiniteError
from tdserve.learning.kernels.jit import Floats
from tdserve.learning.kernels.outcomes import is_sound
from tdserve.learning.model.model import AnyModel
from tdserve.learning.values import observations
from tdserve.learning.values.lone_steps import LoneSteps
from tdserve.learning.values.model import ValueModel
from tdserve_client.batch import OUTCOME_FIELDS, Batch, Rows
from tdserve_client.results import Reply

LONGEST_RUN, RUN_ENTRIES = 256, 2**15  # in rows, and in their values: a run stays in the cache
LEAST_RUN = 4  # with fewer rows to a run, the update is most of the cost anyway
_OUTCOME = struct.Struct(f"{len(OUTCOME_FIELDS)}d")


class SingleSteps:
    _carry: Carry

    def __init__(self, model: AnyModel) -> None:
        assert isinstance(model, ValueModel)
        k = model.settings.features
        rows = min(LONGEST_RUN, RUN_ENTRIES // k)
        self._model, self._width = model, k
        self._run = Batch(Rows(np.empty(rows * k)), Rows(np.empty(rows * k)), np.empty((rows, len(OUTCOME_FIELDS))))
        self._outcomes, self._predictions = self._run.outcomes.data, np.empty((rows, 2))
        self._slots: list[tuple[Batch, memoryview, memoryview, Floats, memoryview]] = []  # views of each row, made once
        self._count = self._room = 0  # rows in the run, and how many it may have
        self._stream: str | None = None

    @staticmethod
    def suits(model: AnyModel) -> bool:
        return LoneSteps.suits(model) and model.settings.features * LEAST_RUN <= RUN_ENTRIES

    def learn(
        self, stream: str, phi: Any, phi_next: Any, reward: float, rho: float, gamma: Any, terminated: float,
        truncated: float,
    ) -> Reply | None:  # fmt: skip
        """None, with nothing changed, unless the rows are float64 of the right length and all is sound."""
        if self._count == self._room or stream != self._stream:
            self._begin(stream)
        row, steps = self._count, self._steps + self._count
        if row == len(self._slots):
            one = self._run.part(row, row + 1, self._width)
            predictions = self._predictions[row : row + 1]
            self._slots.append((one, one.phi.values.data, one.phi_next.values.data, predictions, predictions[0].data))
        batch, own_phi, own_phi_next, predictions, predicted = self._slots[row]
        try:
            own_phi[:], own_phi_next[:] = phi, phi_next
        except ValueError:
            return None
        _OUTCOME.pack_into(self._outcomes, row * _OUTCOME.size, reward, rho, gamma, terminated, truncated)
        if not (self._algorithm.checks_dense_input or is_sound(batch, self._width)):
            return None
        try:
            self._carry = self._algorithm.update(self._state, batch, steps, self._carry, predictions)
            self._count = row + 1
        except BaseException as failure:
            self._start_over()
            if isinstance(failure, NotFiniteError):
                return None
            raise
        return Reply(1, steps + 1, predicted[VALUE], predicted[TD_ERROR])

    def settle(self) -> None:
        if self._count:
            model, stream, count = self._model, self._stream_state, self._count
            run = self._finished()
            try:
                observations.forget(stream)
                model.score(self._group, run, stream, self._carry, self._predictions[:count])
                model.advance(count)
                model.finish(run, str(self._stream), stream, perf_counter() - self._started)
                self._count = 0
            except BaseException:
                self._start_over()
                raise
        self._room = 0

    def _finished(self) -> Batch:
        """Only a batch's rows may be borrowed."""
        run = self._run.part(0, self._count, self._width)
        return replace(run, outcomes=run.outcomes.copy(), borrowed=True)

    def _begin(self, name: str) -> None:
        self.settle()
        model, self._stream, self._started = self._model, name, perf_counter()
        self._stream_state, (self._group,) = model.stream_state(name), model.settings.groups
        self._mark, self._steps = model.begin(self._stream_state), model.steps
        self._algorithm, self._state = self._group.algorithm, model.states[self._group.learner]
        self._carry = self._group.carry_of(self._stream_state)
        self._room = min(len(self._predictions), model.until_pause)

    def _start_over(self) -> None:
        """Go back to before the run, and learn its finished rows as any batch is."""
        model, run = self._model, self._finished()
        model.roll_back(self._mark)
        while model.steps < self._steps + len(run):
            with suppress(KeyboardInterrupt):  # they have been answered
                model.learn(run, str(self._stream))
        self._count = self._room = 0
