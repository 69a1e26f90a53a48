"""Everything that follows from a session's settings, worked out before anything large is allocated."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import numpy as np

from tdserve.learning import diagnostics
from tdserve.learning.algorithms import registry
from tdserve.learning.algorithms.base import State, Task
from tdserve.learning.encoders import Encoder
from tdserve.learning.kernels.jit import aligned_zeros
from tdserve.learning.settings.fields import MAX_FEATURES, MAX_MATRIX_FEATURES, Settings, parse_changes, parse_settings
from tdserve_client.batch import InputSpec
from tdserve_client.errors import InvalidInput


class ResolvedSettings:
    """`created` are the settings that the session was made with, and `changes` what has been changed since."""

    def __init__(self, created: Any, changes: Mapping[str, Any] | None = None) -> None:
        self.created = parse_settings(created)
        self.changes = parse_changes(changes) if changes else {}
        given = self.created
        self.feature_names = given.features if isinstance(given.features, list) else None
        count = len(given.features) if isinstance(given.features, list) else given.features
        self.encoder = Encoder(given.encoder, count, given.index_base) if given.encoder else None
        if self.encoder:
            self.features = self.encoder.features
            self.layout = InputSpec(self.encoder.inputs, given.gamma, given.index_base, "obs", not self.encoder.exact)
        elif count:
            self.features = count
            self.layout = InputSpec(count, given.gamma, given.index_base)
        else:
            raise InvalidInput("missing_field", "features is required, unless an encoder is given", "features")
        self._check_lists()

        self._as_created = self._resolve(given)
        self.settings = self._resolve(self._with_changes()) if self.changes else self._as_created
        self.config = self.settings.to_dict()
        self.method = registry.METHODS[self.settings.algorithm]
        self.check_size(MAX_FEATURES, MAX_FEATURES)  # no server takes more, and a rule need not expect it
        self.theta0 = np.array(given.theta0 or (), np.float64)
        unit_scale = self.encoder.unit_scale if self.encoder else None
        self.algorithm = self.method.build(
            Task(self.settings, self.features, self.theta0, self.changes.get("alpha") == "auto", unit_scale)
        )
        self.shapes = {
            **{name: spec.shape for name, spec in self.algorithm.arrays.items()},
            **diagnostics.shapes(self.features),
        }
        text = msgspec.json.encode(self.config)  # long with names, theta0 or listed centres
        self.settings_bytes = 64 * text.count(b",") + 3 * len(text)
        self.state_bytes = 8 * sum(map(math.prod, self.shapes.values()))

    def check_size(self, max_features: int = MAX_FEATURES, max_matrix_features: int = MAX_MATRIX_FEATURES) -> None:
        if self.features > max_features:
            detail = f"there are more features than the limit of {max_features} (--max-features)"
        elif self.method.keeps_matrix and self.features > max_matrix_features:
            detail = (
                f"{self.method.name} keeps a matrix, and {self.features} features are over its limit of"
                f" {max_matrix_features} (--max-matrix-features); tdrc and tdc-rda take more"
            )
        else:
            return
        raise InvalidInput("too_many_features", detail, "encoder" if self.encoder else "features")

    def changed(self, changes: Any) -> "ResolvedSettings":
        changes = parse_changes(changes)
        if changes.get("alpha") == "auto":  # automatic steps are both or neither
            changes.setdefault("beta", "auto")
        return ResolvedSettings(self.created.to_dict(), {**self.changes, **changes})

    def differences(self, other: "ResolvedSettings") -> list[str]:
        """The settings in which two sessions were created differently, once defaults are filled in."""
        ours, theirs = self._as_created.to_dict(), other._as_created.to_dict()
        differing = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
        given = self.created.model_fields_set | other.created.model_fields_set
        return [name for name in differing if name in given] or differing

    def new_state(self) -> State:
        state = {name: aligned_zeros(shape) for name, shape in self.shapes.items()}
        self.algorithm.start(state)
        diagnostics.freeze(state)
        return state

    def names(self, indices: Iterable[int]) -> list[str] | None:
        if self.feature_names:
            return [self.feature_names[index] for index in indices]
        return self.encoder.names(indices) if self.encoder else None

    def _resolve(self, given: Settings) -> Settings:
        complete = given.model_copy(update={"features": self.feature_names or self.features})
        return registry.resolve(complete, self.features)

    def _with_changes(self) -> Settings:
        """A change never switches the algorithm, nor a default that "auto" chose with it."""
        first = self._as_created
        kept = {"algorithm": first.algorithm, "w_decay": first.w_decay}
        return parse_settings({**self.created.to_dict(), **kept, **self.changes})

    def _check_lists(self) -> None:
        theta0 = self.created.theta0
        if theta0 is not None and len(theta0) != self.features:
            detail = f"theta0 has {len(theta0)} values; the session has {self.features} features"
            raise InvalidInput("wrong_length", detail, "theta0")
        seen: set[str] = set()
        for position, name in enumerate(self.feature_names or ()):
            if name in seen:
                raise InvalidInput("bad_setting", f"two features are named {name[:40]!r}", f"features[{position}]")
            seen.add(name)
