"""A session's settings on their way to the server, and what its description says about input."""

import json
from collections.abc import KeysView, Mapping
from typing import Any

import numpy as np

from tdserve_client.batch import InputSpec
from tdserve_client.errors import InvalidInput


def input_spec(description: Mapping[str, Any]) -> InputSpec:
    config = description["config"]
    if signals := config.get("signals"):
        count = len(config.get("targets") or signals) * len(config["horizons"])
        return InputSpec(len(signals), 0.0, names=tuple(signals), predictions=count, signals=True)
    listed = config.get("predictions")
    gammas = tuple(own.get("gamma", config.get("gamma")) for own in listed or [{}])
    gamma = gammas if len(set(gammas)) > 1 else gammas[0]
    common: dict[str, Any] = {"gamma": gamma, "index_base": config.get("index_base") or 0}
    if listed:
        common |= {"predictions": len(listed), "prediction_names": tuple(own["name"] for own in listed)}
    if config.get("encoder"):
        return InputSpec(description["inputs"], row_field="obs", longer_rows=description["longer_rows"], **common)
    features = config["features"]
    if isinstance(features, list):
        return InputSpec(len(features), names=tuple(features), **common)
    return InputSpec(features, **common)


def settings_json(settings: dict[str, Any]) -> str:
    try:
        return json.dumps(settings, default=_plain, allow_nan=False)
    except ValueError:
        for name, value in json.loads(json.dumps(settings, default=_plain)).items():
            _require_finite(value, name)
        raise


def _plain(value: Any) -> Any:
    """Arrays, NumPy's scalars, pandas' labels, ranges and a dict's keys as lists and numbers."""
    if isinstance(value, range | KeysView):
        return list(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise InvalidInput("wrong_type", f"a value of type {type(value).__name__} cannot be sent")


def _require_finite(value: Any, field: str) -> None:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        for name, part in value.items():
            _require_finite(part, f"{field}.{name}")
    elif isinstance(value, list):
        for position, part in enumerate(value):
            _require_finite(part, f"{field}[{position}]")
    elif isinstance(value, float) and not np.isfinite(value):
        raise InvalidInput("not_finite", f"{field} is {value}; it must be finite", field)
