"""A session's settings: their types and ranges. The registry knows which of them an algorithm takes."""

from collections.abc import Iterable, KeysView, Mapping
from difflib import get_close_matches
from itertools import islice
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Strict, ValidationError, field_validator

from tdserve.learning.encoders import BLOCKS, Block
from tdserve.learning.settings.scalars import unboxed, whole
from tdserve_client.batch import LARGEST
from tdserve_client.errors import InvalidInput, TdserveError

MAX_FEATURES = 2**24
MAX_MATRIX_FEATURES = 4096
MAX_PREDICTIONS = 2**16

# What people call a field before they have read its name here.
_USUAL_NAMES = {
    **dict.fromkeys(("lambda", "lam", "lambda_", "lmbda", "trace"), "trace_decay"),
    **dict.fromkeys(("lr", "learning_rate", "step_size", "stepsize", "step"), "alpha"),
    **dict.fromkeys(("discount", "discount_factor"), "gamma"),
    **dict.fromkeys(("k", "n_features", "num_features", "dim"), "features"),
    **dict.fromkeys(("l1", "penalty"), "eta"),
    **dict.fromkeys(("method", "algo"), "algorithm"),
    **dict.fromkeys(("next_phi", "phi_prime", "next_state"), "phi_next"),
    **dict.fromkeys(("next_obs", "next_observation"), "obs_next"),
    "r": "reward",
    "state": "phi",
    "observation": "obs",
}


def _word(value: Any) -> Any:
    value = unboxed(value)
    return value.strip().lower().replace("_", "-") if isinstance(value, str) else value


def _flag(value: Any) -> Any:
    value = unboxed(value)
    return bool(value) if value in (0, 1) else value


def _flat(value: Any) -> Any:
    """A bare number, or a list nested as k x 1 or 1 x k."""
    value = unboxed(value)
    return [unboxed(item) for item in value] if isinstance(value, list) else [value]


Number = Annotated[float, Strict(), Field(allow_inf_nan=False, ge=-LARGEST, le=LARGEST)]
Positive = Annotated[float, Strict(), Field(allow_inf_nan=False, gt=0, le=LARGEST), BeforeValidator(unboxed)]
NonNegative = Annotated[float, Strict(), Field(allow_inf_nan=False, ge=0, le=LARGEST), BeforeValidator(unboxed)]
Share = Annotated[float, Strict(), Field(allow_inf_nan=False, ge=0, le=1), BeforeValidator(unboxed)]
Auto = Annotated[Literal["auto"], BeforeValidator(_word)]
AlgorithmName = Annotated[str, Field(max_length=40), BeforeValidator(_word)]
Label = Annotated[str, Field(min_length=1, max_length=256), BeforeValidator(unboxed)]
FeatureNames = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256)]], Strict(), Field(min_length=1, fail_fast=True)
]


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


Parsed = TypeVar("Parsed", bound=StrictModel)


class Schedule(StrictModel):
    """The step size initial * (offset / (offset + t)) ** power, after t transitions."""

    initial: Positive
    offset: Positive
    power: NonNegative


Step = Positive | Annotated[Schedule, BeforeValidator(unboxed)] | Auto


class Changes(StrictModel):
    """The settings that may change while a session learns."""

    alpha: Step | None = Field(None, description="The step size of the weights.")
    beta: Step | None = Field(None, description="The second step size. It equals alpha unless given.")
    eta: NonNegative | Auto | None = Field(None, description="The weight of the l1 penalty.")


class LearningSettings(Changes):
    gamma: Share | None = None
    trace_decay: Share | None = None
    ridge: NonNegative | Auto | None = None
    theta0: Annotated[list[Number], Field(fail_fast=True), BeforeValidator(_flat)] | None = None
    safeguard: Annotated[bool, Strict(), BeforeValidator(_flag)] | None = None
    objective: Annotated[Literal["msbe", "mspbe", "neu"], BeforeValidator(_word)] | None = None
    refit: Annotated[bool, Strict(), BeforeValidator(_flag)] | None = None
    w_decay: NonNegative | Auto | None = None
    updates_per_step: Annotated[int, Strict(), Field(ge=1, le=4096), BeforeValidator(whole)] | None = None
    buffer_mib: Annotated[float, Strict(), Field(ge=1, le=2**14), BeforeValidator(unboxed)] | None = None


class Prediction(LearningSettings):
    """One of a session's predictions. What it leaves out is the session's."""

    name: Label
    policy: Label | None = Field(None, description="Parts predictions with equal settings that get other rho or gamma.")
    algorithm: AlgorithmName | None = None


class Settings(LearningSettings):
    """`gamma` is required, and so is `features` or `encoder`. /v1/algorithms lists the rest by algorithm."""

    features: Annotated[int, Strict(), Field(ge=1), BeforeValidator(whole)] | FeatureNames | None = None
    algorithm: AlgorithmName = "auto"
    predictions: Annotated[list[Prediction], Field(min_length=1, max_length=MAX_PREDICTIONS, fail_fast=True)] | None = (
        None
    )
    index_base: Annotated[int, Strict(), Field(ge=0, le=1), BeforeValidator(whole)] = 0
    encoder: Annotated[list[Block], Field(min_length=1, max_length=1024, fail_fast=True)] | None = None

    @field_validator("encoder", "predictions", mode="before")
    @classmethod
    def _lone_object(cls, value: Any) -> Any:
        return [value] if isinstance(value, dict) else value

    def to_dict(self) -> dict[str, Any]:
        settings = self.model_dump(mode="json", exclude_none=True)
        return {name: settings[name] for name in ("algorithm", "features", "gamma", *settings) if name in settings}


LEARNING_FIELDS = ("algorithm", *LearningSettings.model_fields)


def parse_settings(given: Any) -> Settings:
    return parse(Settings, given)


def parse_changes(given: Any) -> dict[str, Any]:
    for name in given if isinstance(given, Mapping) else ():
        if name in Settings.model_fields and name not in Changes.model_fields:
            raise InvalidInput("fixed_setting", f"{name} cannot change; only alpha, beta and eta can", name)
    return parse(Changes, given).model_dump(exclude_none=True)


def unknown_field(name: str, known: Iterable[str], path: str = "") -> TdserveError:
    """The refusal of a field, with the nearest right one."""
    name, known = name[:40], list(known)
    usual = _USUAL_NAMES.get(name.lower())
    nearest = [usual] if usual in known else get_close_matches(name.lower(), known, n=1)
    if name.lower() in ("done", "terminal") and "terminated" in known:
        hint = "send terminated where no value follows, or truncated where the episode was cut short"
    else:
        hint = f"did you mean {nearest[0]}?" if nearest else f"the fields are {', '.join(known)}"
    return InvalidInput("unknown_field", f"unknown field {name!r}; {hint}", f"{path}.{name}" if path else name)


def parse(model: type[Parsed], given: Any) -> Parsed:
    """Raises one short refusal, by field."""
    if not isinstance(given, Mapping):
        raise InvalidInput("wrong_type", 'settings are an object, such as {"features": 13, "gamma": 0.9}')
    plain = _plain({name: value for name, value in given.items() if value is not None})
    try:
        return model.model_validate(plain)
    except ValidationError as invalid:
        raise _explain(invalid, model, plain) from None


def _plain(value: Any, depth: int = 0) -> Any:
    """NumPy's and pandas' values, and tuples, as the lists and numbers that JSON would give.

    pydantic makes an error for each unknown field, so of an object with more than any has, only some are kept.
    """
    if hasattr(value, "tolist"):
        return value.tolist()
    if depth < 7 and isinstance(value, list | tuple | range | KeysView):
        return [_plain(item, depth + 1) for item in value]
    if depth < 7 and isinstance(value, dict):
        return {name: _plain(item, depth + 1) for name, item in islice(value.items(), 32)}
    return value


def _explain(invalid: ValidationError, model: type[StrictModel], given: dict[str, Any]) -> TdserveError:
    """One short refusal out of pydantic's many: an unknown field first, then the union member that came nearest."""
    errors = invalid.errors(include_url=False, include_context=False, include_input=False)
    unknown = [error for error in errors if error["type"] == "extra_forbidden"]
    if unknown:
        *parents, name = unknown[0]["loc"]
        if not parents:
            return unknown_field(str(name), model.model_fields)
        if parents[0] == "predictions" and len(parents) == 2:
            return unknown_field(str(name), Prediction.model_fields, f"predictions[{parents[1]}]")
        if parents[0] != "encoder":
            return unknown_field(str(name), Schedule.model_fields, str(parents[0]))
        return unknown_field(str(name), BLOCKS[str(parents[2])].model_fields, f"encoder[{parents[1]}]")
    setting = errors[0]["loc"][0]
    of_setting = [error for error in errors if error["loc"][0] == setting]
    error = min(of_setting, key=lambda e: e["type"].endswith(("_type", "literal_error")) - len(e["loc"]) / 10)
    names = {"name", *Schedule.model_fields, *_keys_within(given.get(str(setting)))}
    field = str(setting) + "".join(
        f"[{part}]" if isinstance(part, int) else f".{part}" if part in names else "" for part in error["loc"][1:]
    )
    if error["type"] == "missing":
        return InvalidInput("missing_field", f"{error['loc'][-1]} is required", field)
    if field in ("alpha", "beta") and error["type"].endswith("_type"):
        detail = f'{field} must be a number, "auto" or an object with initial, offset and power'
    else:
        detail = f"{field} {error['msg'].removeprefix('Input ').removeprefix('Value error, ')}"[:200]
    return InvalidInput("bad_setting", detail.replace(str(10**50), "1e50"), field)


def _keys_within(value: Any) -> set[str]:
    blocks = value if isinstance(value, list) else [value]
    return {name for block in blocks if isinstance(block, dict) for name in block}
