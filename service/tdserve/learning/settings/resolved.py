"""Everything that follows from a session's settings, worked out before anything large is allocated."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Self

import msgspec

from tdserve.learning.model.arrays import Specs
from tdserve.learning.settings.fields import MAX_FEATURES, MAX_MATRIX_FEATURES
from tdserve_client.batch import InputSpec
from tdserve_client.errors import InvalidInput


class ResolvedSettings(ABC):
    """A subclass is made from `created`, or from that and the `resolved` that was stored with it.

    Given `resolved`, it applies no default anew, so a stored session goes on as it was whatever the defaults become.
    """

    created: dict[str, Any]  # the settings that the session was made with
    resolved: dict[str, Any]  # what the defaults, and any changes since, made of them
    config: dict[str, Any]  # both, as users see them
    spec: InputSpec
    features: int
    predictions: list[str] | None  # their names, if the session lists them
    arrays: dict[str, Specs]  # of the state, in named parts
    stream_arrays: Specs  # of what each stream keeps. They are zeros, or empty, in a new stream
    workspace_bytes: int  # the most that learning or a read allocates for a while

    @abstractmethod
    def check_size(self, max_features: int = MAX_FEATURES, max_matrix_features: int = MAX_MATRIX_FEATURES) -> None: ...

    @abstractmethod
    def changed(self, changes: Any, prediction: str | None = None) -> Self:
        """With the changes of a PATCH, to one prediction or to all."""

    @abstractmethod
    def differences(self, asked: Self) -> list[str]:
        """The settings that keep a PUT from joining this session."""

    @abstractmethod
    def names(self, indices: Iterable[int]) -> list[str] | None:
        """Of these features, if they have any."""

    @cached_property
    def state_bytes(self) -> int:
        """At its largest."""
        return sum(spec.nbytes for specs in self.arrays.values() for spec in specs.values())

    @cached_property
    def settings_bytes(self) -> int:
        """Long with names, theta0, listed centres or many predictions."""
        text = msgspec.json.encode(self.config)
        return 64 * text.count(b",") + 3 * len(text)

    def position(self, prediction: str | None) -> int:
        """Of a prediction. Its name may be left out where there is only one."""
        names = self.predictions or []
        if prediction is None and len(names) <= 1:
            return 0
        if prediction in self._positions:
            return self._positions[prediction]
        if not names:
            raise InvalidInput("unknown_prediction", "the session lists no predictions; leave it out", "prediction")
        some = ", ".join(name[:40] for name in names[:5]) + (", ..." if len(names) > 5 else "")
        if prediction is None:
            raise InvalidInput("missing_field", f"name one of the session's predictions: {some}", "prediction")
        detail = f"there is no prediction {str(prediction)[:40]!r}; the session has {some}"
        raise InvalidInput("unknown_prediction", detail, "prediction")

    @cached_property
    def _positions(self) -> dict[str | None, int]:
        return {name: position for position, name in enumerate(self.predictions or ())}
