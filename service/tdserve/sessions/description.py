"""Describing a session, which listings and other nodes then read without waiting for it."""

from time import perf_counter
from typing import Any

import msgspec

from tdserve.formats.summary import brief_config
from tdserve.learning.model import queries
from tdserve.learning.model.model import AnyModel
from tdserve.sessions.workers import LONG_PASS, pass_over
from tdserve.store.tables import Summary

PREDICTION_BYTES = 2**16  # describing a prediction takes about as long as copying so many
CHEAP_BYTES = 2**18  # up to here, describing costs less than a commit to a shared database
REST = 50  # times as long as describing took, before it is due again
GLANCE_SECONDS = 0.05  # at least, between glances

_encode = msgspec.json.encode


class Describer:
    """Summarises a model as it is now, so only within its session's turn."""

    def __init__(self, model: AnyModel) -> None:
        settings, listed = model.settings, len(model.settings.predictions or ())
        self._model, self._nonzero = model, 0
        self._configs = _encode(settings.config), _encode(brief_config(settings.config))
        self._cost = 8 * settings.features * max(listed, 1) + PREDICTION_BYTES * listed
        self.is_cheap = self._cost <= CHEAP_BYTES
        self._whole_due = self.glance_due = 0.0  # by perf_counter

    @property
    def is_due(self) -> bool:
        """Whether a whole summary may be made for those who only look on."""
        return self._cost < LONG_PASS or perf_counter() > self._whole_due

    def whole_now(self) -> Summary:
        started, self._nonzero = perf_counter(), self._model.nonzero()
        progress = queries.progress(self._model, self._nonzero)
        predictions = _encode(progress.pop("predictions")) if "predictions" in progress else None
        self._whole_due = started + REST * (perf_counter() - started)
        return Summary(_encode(progress), predictions, *self._configs)

    async def whole(self) -> Summary:
        return await pass_over(self._cost, self.whole_now)

    def glance(self, last: Summary) -> Summary:
        """With no pass over long weights or many predictions: what needs one stays as it was."""
        started = perf_counter()
        if self.is_cheap:
            summary = self.whole_now()
        else:
            summary = last._replace(progress=_encode(queries.progress(self._model, self._nonzero, brief=True)))
        self.glance_due = started + max(REST * (perf_counter() - started), GLANCE_SECONDS)
        return summary


def to_description(name: str, summary: Summary, brief: bool = False, steps: int | None = None) -> dict[str, Any]:
    """As the interface shows a session. Its long parts stay JSON. `steps` is a later count than the summary's."""
    config = summary.brief_config if brief else summary.config
    assert config and summary.progress
    described = {"name": name, "config": msgspec.Raw(config), **msgspec.json.decode(summary.progress)}
    if summary.predictions and not brief:
        described["predictions"] = msgspec.Raw(summary.predictions)
    return described if steps is None else described | {"steps": steps}
