"""A step whose sender waits for the reply. What the reply does not need is left until it has been sent."""

from collections.abc import Sequence
from time import perf_counter

import numpy as np

from tdserve.learning.algorithms.base import TD_ERROR, VALUE, NotFiniteError
from tdserve.learning.kernels.outcomes import is_sound
from tdserve.learning.model.model import AnyModel
from tdserve.learning.values import observations
from tdserve.learning.values.model import ValueModel
from tdserve_client.batch import TERMINATED, TRUNCATED, Batch
from tdserve_client.results import Reply


class LoneSteps:
    """Nothing else may use the model between a `learn` that gives a reply and `settle`."""

    def __init__(self, model: AnyModel) -> None:
        assert isinstance(model, ValueModel)
        self._model, (self._group,) = model, model.settings.groups
        self._predictions = np.empty((1, 2))

    @staticmethod
    def suits(model: AnyModel) -> bool:
        return isinstance(model, ValueModel) and not (model.settings.encoder or model.settings.predictions)

    def learn(self, batch: Batch, name: str) -> Reply | None:
        """None, with nothing changed, unless it is one sound step that `settle` cannot fail on."""
        model, group, predictions = self._model, self._group, self._predictions
        algorithm = group.algorithm
        if len(batch.outcomes) != 1 or model.until_pause == 1:
            return None
        stream, step = model.stream_state(name), batch
        if batch.observed:
            if batch.blank is not None or not observations.has_row(stream):
                return None
            rows = observations.pair_up(observations.last_row(stream), batch.phi, 1, algorithm.features)
            step = Batch(*rows, batch.outcomes)
        is_checked_late = algorithm.checks_dense_input and not (batch.observed or len(batch.phi.indptr))
        if not (is_checked_late or is_sound(batch, algorithm.features)):
            return None
        mark, started = model.begin(stream), perf_counter()
        try:
            state = model.states[group.learner]
            carry = algorithm.update(state, step, model.steps, group.carry_of(stream), predictions)
            value = model.served_values(batch.phi).item() if batch.observed else predictions.item(VALUE)
        except BaseException as failure:
            model.roll_back(mark)
            if isinstance(failure, NotFiniteError):
                return None
            raise
        self._unsettled = step, stream, carry, perf_counter() - started
        return Reply(1, model.steps + 1, value, predictions.item(TD_ERROR))

    def settle(self, batch: Batch, name: str, digests: Sequence[int]) -> None:
        model, (step, stream, carry, seconds) = self._model, self._unsettled
        del self._unsettled
        if batch.observed and not (batch.outcomes.item(TERMINATED) or batch.outcomes.item(TRUNCATED)):
            observations.remember(stream, batch.phi)
        elif observations.has_row(stream):
            observations.forget(stream)
        model.score(self._group, step, stream, carry, self._predictions)
        model.advance(1)
        model.finish(batch, name, stream, seconds, digests)
        model.look_ahead(stream, perf_counter())
