"""The settings of a session of signals."""

from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, Strict

from tdserve.learning.settings.fields import MAX_FEATURES, MAX_MATRIX_FEATURES, Label, StrictModel, parse
from tdserve.learning.settings.resolved import ResolvedSettings
from tdserve.learning.signals import features
from tdserve.learning.signals.state import Layout
from tdserve_client.batch import InputSpec
from tdserve_client.errors import InvalidInput

MAX_SIGNALS, MAX_HORIZONS = 512, 16
LONGEST_HORIZON = 1e16  # rows; gamma is 1 from about here


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


Names = Annotated[
    list[Label], Strict(), Field(min_length=1, max_length=MAX_SIGNALS, fail_fast=True), BeforeValidator(_listed)
]
Horizon = Annotated[float, Strict(), Field(ge=1, le=LONGEST_HORIZON, allow_inf_nan=False)]


class Signals(StrictModel):
    """A session that predicts the discounted average of each target's future at each horizon h, with gamma 1 - 1/h."""

    signals: Names = Field(description="The names of a reading's values.")
    targets: Names | None = Field(None, description="The signals to predict. All of them, unless given.")
    horizons: Annotated[
        list[Horizon], Field(min_length=1, max_length=MAX_HORIZONS, fail_fast=True), BeforeValidator(_listed)
    ] = Field(description="How many readings ahead the predictions look.")


def horizon_name(horizon: float) -> str:
    return f"{horizon:.10g}"


class SignalSettings(ResolvedSettings):
    def __init__(self, created: Any, resolved: dict[str, Any] | None = None) -> None:
        given = parse(Signals, created)
        self.signals, self.targets = given.signals, given.targets or given.signals
        horizons = [int(horizon) if horizon.is_integer() else horizon for horizon in given.horizons]
        _check_distinct(self.signals, "signals")
        _check_distinct(self.targets, "targets")
        _check_distinct(map(horizon_name, horizons), "horizons")
        places = {name: place for place, name in enumerate(self.signals)}
        for at, name in enumerate(self.targets):
            if name not in places:
                raise InvalidInput(
                    "bad_setting", f"the target {name[:40]!r} is not among the signals", f"targets[{at}]"
                )

        self.created, self.resolved = given.model_dump(exclude_none=True) | {"horizons": horizons}, {}
        self.config = {"signals": self.signals, "targets": self.targets, "horizons": horizons}
        self.predictions = [f"{target}@{horizon_name(horizon)}" for target in self.targets for horizon in horizons]
        self.features = features.width(len(self.signals), timed=True)
        count = len(self.predictions)
        self.spec = InputSpec(len(self.signals), 0.0, 0, "obs", False, tuple(self.signals), count, signals=True)
        self.layout = Layout(len(self.signals), [places[name] for name in self.targets], given.horizons)
        self.arrays, self.stream_arrays = {"signals": self.layout.session_specs()}, self.layout.stream_specs()
        self.workspace_bytes = self.layout.workspace_bytes

    def check_size(self, max_features: int = MAX_FEATURES, max_matrix_features: int = MAX_MATRIX_FEATURES) -> None:
        for limit, option in ((max_features, "--max-features"), (max_matrix_features, "--max-matrix-features")):
            if self.features > limit:
                detail = f"these signals make {self.features} features, which is over the limit of {limit} ({option})"
                raise InvalidInput("too_many_features", detail, "signals")

    def changed(self, changes: Any, prediction: str | None = None) -> Self:
        field = next(iter(changes), None) if isinstance(changes, dict) else None
        raise InvalidInput("fixed_setting", "a session of signals has no setting that can change", field and field[:40])

    def differences(self, asked: ResolvedSettings) -> list[str]:
        return [name for name, value in self.config.items() if asked.config.get(name) != value]

    def names(self, indices: Iterable[int]) -> list[str]:
        return [self._names[index] for index in indices]

    @cached_property
    def _names(self) -> list[str]:
        return features.names(self.signals)


def _check_distinct(names: Iterable[str], field: str) -> None:
    seen: set[str] = set()
    for at, name in enumerate(names):
        if name in seen:
            raise InvalidInput("bad_setting", f"{field} lists {name[:40]!r} twice", f"{field}[{at}]")
        seen.add(name)
