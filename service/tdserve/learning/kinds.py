"""The kinds of session, and which one some settings ask for."""

from collections.abc import Mapping
from typing import Any

from tdserve.learning.model.arrays import States
from tdserve.learning.model.model import AnyModel
from tdserve.learning.model.streams import Streams
from tdserve.learning.settings.resolved import ResolvedSettings
from tdserve.learning.signals.model import SignalModel
from tdserve.learning.signals.settings import Signals, SignalSettings
from tdserve.learning.values.model import ValueModel
from tdserve.learning.values.settings import ValueSettings


def resolve(created: Any, resolved: dict[str, Any] | None = None) -> ResolvedSettings:
    """The settings of a new session; with `resolved`, of a stored one."""
    if isinstance(created, Mapping) and any(created.get(name) is not None for name in Signals.model_fields):
        return SignalSettings(created, resolved)
    return ValueSettings(created, resolved)


def build(
    settings: ResolvedSettings, states: States | None = None, steps: int = 0, streams: Streams | None = None
) -> AnyModel:
    """A new model; with the rest, a stored one."""
    if isinstance(settings, SignalSettings):
        return SignalModel(settings, states, steps, streams)
    assert isinstance(settings, ValueSettings)
    return ValueModel(settings, states, steps, streams)
