"""The settings of a session of value functions, resolved into groups of predictions."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Self

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from tdserve.learning.algorithms import registry
from tdserve.learning.algorithms.base import Algorithm, Task
from tdserve.learning.diagnostics import tracking
from tdserve.learning.encoders import Encoder
from tdserve.learning.model.arrays import ArraySpec
from tdserve.learning.settings.fields import (
    LEARNING_FIELDS,
    MAX_FEATURES,
    MAX_MATRIX_FEATURES,
    Prediction,
    Settings,
    parse_changes,
    parse_settings,
)
from tdserve.learning.settings.resolved import ResolvedSettings
from tdserve.learning.values.groups import Group, Variant
from tdserve_client.batch import InputSpec
from tdserve_client.errors import InvalidInput, TdserveError

Members = list[tuple[Variant, list[int]]]  # for each group, its settings and its predictions' positions
_ONLY = Prediction.model_validate({"name": "value"})  # of a session that lists none


class StoredVariant(Struct):
    settings: dict[str, Any]  # less theta0, which is as it was created
    changes: dict[str, Any]
    groups: Annotated[list[Annotated[list[int], Meta(min_length=1)]], Meta(min_length=1)]


class ValueSettings(ResolvedSettings):
    def __init__(self, created: Any, resolved: dict[str, Any] | None = None) -> None:
        given = self._given = parse_settings(created)
        self.created = given.to_dict()
        self._asked = given.predictions or [_ONLY]
        self.predictions = None if given.predictions is None else [prediction.name for prediction in self._asked]
        self._feature_names = given.features if isinstance(given.features, list) else None
        _check_distinct(self._feature_names or (), "features", "features[{}]")
        _check_distinct(self.predictions or (), "predictions", "predictions[{}].name")
        count = len(given.features) if isinstance(given.features, list) else given.features
        self.encoder = Encoder(given.encoder, count, given.index_base) if given.encoder else None
        if not (self.encoder or count):
            raise InvalidInput("missing_field", "features is required, unless an encoder is given", "features")
        self.features = self.encoder.features if self.encoder else count or 0
        self._form_groups(self._resolve_anew() if resolved is None else self._read(resolved))

    def check_size(self, max_features: int = MAX_FEATURES, max_matrix_features: int = MAX_MATRIX_FEATURES) -> None:
        self._check_features(max_features)
        for method in (group.method for group in self.groups):
            if method.keeps_matrix and self.features > max_matrix_features:
                raise self._too_many(
                    f"{method.name} keeps a matrix, and {self.features} features are over its limit of"
                    f" {max_matrix_features} (--max-matrix-features); auto, tdrc and tdc-rda take more"
                )

    def changed(self, changes: Any, prediction: str | None = None) -> Self:
        """One prediction that is changed leaves its group, and goes on from what it had learned there."""
        changes = parse_changes(changes)
        if changes.get("alpha") == "auto":  # automatic steps are both or neither
            changes.setdefault("beta", "auto")
        chosen = None if prediction is None else self.position(prediction)
        successors: dict[tuple[Variant, Any], Variant] = {}
        groups: Members = []
        for group in self.groups:
            moved = [member for member in group.members if chosen in (None, member)]
            if stayed := [member for member in group.members if chosen not in (None, member)]:
                groups.append((group.variant, stayed))
            if moved:
                key = group.variant, self._asked[moved[0]].beta
                if key not in successors:
                    successors[key] = self._with_changes(group.variant, moved[0], changes)
                groups.append((successors[key], moved))
        return type(self)(self.created, _stored(groups))

    def differences(self, asked: ResolvedSettings) -> list[str]:
        """A PUT joins if it means what the creating one would mean today, or names what that one led to."""
        if not isinstance(asked, ValueSettings):
            return ["signals"]
        if self.created == asked.created:
            return []
        if self.config == asked.config and not any(group.variant.changes for group in self.groups):
            return []
        ours, theirs = type(self)(self.created).config, asked.config
        differing = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
        given = self._given.model_fields_set | asked._given.model_fields_set
        return [name for name in differing if name in given] or differing

    def names(self, indices: Iterable[int]) -> list[str] | None:
        if self._feature_names:
            return [self._feature_names[index] for index in indices]
        return self.encoder.names(indices) if self.encoder else None

    @cached_property
    def places(self) -> list[tuple[Group, int]]:
        """Each prediction's group, and which of its rewards it is."""
        found = {member: (group, reward) for group in self.groups for reward, member in enumerate(group.members)}
        return [found[position] for position in range(len(found))]

    @cached_property
    def leaders(self) -> NDArray[np.intp]:
        """For each prediction, the first with equal settings, whose rho and gamma it must share."""
        first: dict[Variant, int] = {}
        return np.array([first.setdefault(group.variant, n) for n, (group, _) in enumerate(self.places)])

    def _resolve_anew(self) -> Members:
        by_request: dict[str, Variant] = {}
        by_result: dict[str, Variant] = {}
        members: dict[Variant, list[int]] = {}
        for position, prediction in enumerate(self._asked):
            request = prediction.model_dump_json(exclude={"name"}, exclude_none=True)
            if request not in by_request:
                variant = Variant(self._complete(self._inherited(prediction), position), prediction.policy)
                result = repr((prediction.policy, _learning(variant.settings), prediction.theta0))
                by_request[request] = by_result.setdefault(result, variant)
            members.setdefault(by_request[request], []).append(position)
        groups: Members = []
        for variant, positions in members.items():
            shares = registry.METHODS[variant.settings.algorithm].shares_rewards(variant.settings)
            groups += [(variant, positions)] if shares else [(variant, [position]) for position in positions]
        return groups

    def _inherited(self, prediction: Prediction) -> dict[str, Any]:
        """One that names another algorithm takes only those of the session's settings that it has a use for."""
        own = {name: value for name in LEARNING_FIELDS if (value := getattr(prediction, name)) is not None}
        defaults = {name: getattr(self._given, name) for name in LEARNING_FIELDS}
        if prediction.algorithm not in (None, self._given.algorithm):
            taken = registry.settings_of(prediction.algorithm)
            defaults = {name: value if name in taken else None for name, value in defaults.items()}
        return defaults | own

    def _complete(self, learning: dict[str, Any], position: int) -> Settings:
        """A prediction's whole settings, from its learning settings."""
        whole = {**learning, "features": self._feature_names or self.features, "predictions": None}
        settings = self._given.model_copy(update=whole)
        try:
            if settings.gamma is None:
                raise InvalidInput("missing_field", "gamma is required", "gamma")
            if settings.theta0 is not None and len(settings.theta0) != self.features:
                detail = f"theta0 has {len(settings.theta0)} values; the session has {self.features} features"
                raise InvalidInput("wrong_length", detail, "theta0")
            return registry.resolve(settings, self.features)
        except TdserveError as refusal:
            raise self._located(refusal, position) from None

    def _recompleted(self, learning: dict[str, Any], position: int) -> Settings:
        """From settings that were resolved before, which name their algorithm."""
        parsed = parse_settings(learning)
        takes_theta0 = "theta0" in registry.settings_of(parsed.algorithm)
        theta0 = (self._asked[position].theta0 or self._given.theta0) if takes_theta0 else None
        return self._complete({name: getattr(parsed, name) for name in LEARNING_FIELDS} | {"theta0": theta0}, position)

    def _with_changes(self, variant: Variant, position: int, changes: dict[str, Any]) -> Variant:
        """A change never switches the algorithm. A beta that was never given goes on following alpha."""
        changes = variant.changes | changes
        beta = self._inherited(self._asked[position])["beta"]
        learning = _learning(variant.settings) | {"beta": beta} | changes
        return Variant(self._recompleted(learning, position), variant.policy, changes)

    def _read(self, resolved: dict[str, Any]) -> Members:
        stored = msgspec.convert(resolved["variants"], list[StoredVariant])
        positions = sorted(member for entry in stored for members in entry.groups for member in members)
        if positions != list(range(len(self._asked))):
            raise ValueError("its groups are not its predictions")
        groups: Members = []
        for entry in stored:
            first = entry.groups[0][0]
            changes = parse_changes(entry.changes)
            variant = Variant(self._recompleted(entry.settings, first), self._asked[first].policy, changes)
            groups += [(variant, members) for members in entry.groups]
        return groups

    def _form_groups(self, groups: Members) -> None:
        self._check_features(MAX_FEATURES)  # no server takes more, and a rule need not expect it
        built: dict[tuple[Variant, int], Algorithm] = {}
        self.groups: list[Group] = []
        for place, (variant, members) in enumerate(sorted(groups, key=lambda group: group[1][0])):
            if (variant, len(members)) not in built:
                built[variant, len(members)] = self._build(variant, members)
            method = registry.METHODS[variant.settings.algorithm]
            self.groups.append(Group(place, variant, members, method, built[variant, len(members)]))
        self.resolved, self.config, self.spec = _stored(groups), self._config(), self._input_spec()
        self.workspace_bytes = max(algorithm.workspace_bytes for algorithm in built.values())
        self.arrays = {}
        stream_arrays = {  # the last observation's features, dense if there are no indices
            "row.length": ArraySpec((1,), np.int32),  # one more than that of `row.values`; 0 between episodes
            "row.values": ArraySpec((2**31 - 2,), grows=True),
            "row.indices": ArraySpec((2**31 - 2,), np.int32, grows=True),
        }
        for group in self.groups:
            rewards = len(group.members)
            self.arrays[group.learner] = group.algorithm.arrays
            self.arrays[group.tracker] = tracking.arrays(self.features, rewards, with_spreads=group is self.groups[0])
            stream_arrays |= group.carry_arrays() | {group.returns: tracking.stream_array(rewards)}
        self.stream_arrays = stream_arrays

    def _build(self, variant: Variant, members: list[int]) -> Algorithm:
        settings, method = variant.settings, registry.METHODS[variant.settings.algorithm]
        if len(members) > 1 and not method.shares_rewards(settings):
            raise ValueError(f"{method.name} cannot learn several rewards in one state")
        theta0 = np.array(settings.theta0 or (), np.float64)
        made_automatic = variant.changes.get("alpha") == "auto"
        unit_scale = self.encoder.unit_scale if self.encoder else None
        try:
            return method.build(Task(settings, self.features, theta0, made_automatic, unit_scale, len(members)))
        except TdserveError as refusal:
            raise self._located(refusal, members[0]) from None

    def _config(self) -> dict[str, Any]:
        if self.predictions is None:
            return self.groups[0].variant.settings.to_dict()
        shown = {variant: _learning(variant.settings) for variant in {group.variant for group in self.groups}}
        listed = [
            {"name": asked["name"], **shown[group.variant], **{n: asked[n] for n in ("policy", "theta0") if n in asked}}
            for asked, (group, _) in zip(self.created["predictions"], self.places, strict=True)
        ]
        algorithms = {settings["algorithm"] for settings in shown.values()}
        common = {"algorithm": algorithms.pop()} if len(algorithms) == 1 else {}
        return self.created | common | {"features": self._feature_names or self.features, "predictions": listed}

    def _input_spec(self) -> InputSpec:
        gammas = tuple(group.variant.settings.gamma or 0.0 for group, _ in self.places)
        gamma = gammas[0] if len(set(gammas)) == 1 else gammas
        listed = tuple(self.predictions) if self.predictions else None
        spec = InputSpec(
            self.features, gamma, self._given.index_base, predictions=len(listed or ()) or None, prediction_names=listed
        )
        if self.encoder:
            return replace(spec, width=self.encoder.inputs, row_field="obs", longer_rows=not self.encoder.exact)
        return replace(spec, names=tuple(self._feature_names) if self._feature_names else None)

    def _check_features(self, limit: int) -> None:
        if self.features > limit:
            raise self._too_many(f"there are more features than the limit of {limit} (--max-features)")

    def _too_many(self, detail: str) -> InvalidInput:
        return InvalidInput("too_many_features", detail, "encoder" if self.encoder else "features")

    def _located(self, refusal: TdserveError, position: int) -> TdserveError:
        if self.predictions is not None:
            refusal.field = f"predictions[{position}].{refusal.field}"
        return refusal


def _learning(settings: Settings) -> dict[str, Any]:
    shown = settings.model_dump(mode="json", include={*LEARNING_FIELDS} - {"theta0"}, exclude_none=True)
    return {"algorithm": settings.algorithm, "gamma": settings.gamma} | shown


def _stored(groups: Members) -> dict[str, Any]:
    variants: dict[Variant, list[list[int]]] = {}
    for variant, members in groups:
        variants.setdefault(variant, []).append(members)
    return {
        "variants": [
            {"settings": _learning(v.settings), "changes": v.changes, "groups": g} for v, g in variants.items()
        ]
    }


def _check_distinct(names: Iterable[str], things: str, field: str) -> None:
    seen: set[str] = set()
    for position, name in enumerate(names):
        if name in seen:
            raise InvalidInput("bad_setting", f"two {things} are named {name[:40]!r}", field.format(position))
        seen.add(name)
