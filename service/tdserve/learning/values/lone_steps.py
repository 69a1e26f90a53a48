"""A transition whose sender waits for the reply. What the reply does not need is left until it has been sent."""

from collections.abc import Sequence
from time import perf_counter

import numpy as np

from tdserve.learning.algorithms.base import TD_ERROR, VALUE, NotFiniteError
from tdserve.learning.kernels.outcomes import is_sound
from tdserve.learning.model.model import AnyModel
from tdserve.learning.values import observations
from tdserve.learning.values.model import ValueModel
from tdserve_client.batch import Batch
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
        """None, with nothing changed, unless it is one sound transition that `settle` cannot fail on."""
        model, group, predictions = self._model, self._group, self._predictions
        algorithm = group.algorithm
        if batch.observed or len(batch.outcomes) != 1 or model.until_pause == 1:
            return None
        if (len(batch.phi.indptr) or not algorithm.checks_dense_input) and not is_sound(batch, algorithm.features):
            return None
        stream = model.stream_state(name)
        mark, started = model.begin(stream), perf_counter()
        try:
            carry = algorithm.update(
                model.states[group.learner], batch, model.steps, group.carry_of(stream), predictions
            )
        except BaseException as failure:
            model.roll_back(mark)
            if isinstance(failure, NotFiniteError):
                return None
            raise
        self._unsettled = stream, carry, perf_counter() - started
        return Reply(1, model.steps + 1, predictions.item(VALUE), predictions.item(TD_ERROR))

    def settle(self, batch: Batch, name: str, digests: Sequence[int]) -> None:
        model, (stream, carry, seconds) = self._model, self._unsettled
        del self._unsettled
        if observations.has_row(stream):
            observations.forget(stream)
        model.score(self._group, batch, stream, carry, self._predictions)
        model.advance(1)
        model.finish(batch, name, stream, seconds, digests)
        model.look_ahead(stream, perf_counter())
