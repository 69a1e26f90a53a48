"""Every algorithm by name, and the settings that each takes."""

from difflib import get_close_matches
from typing import Any

from tdserve.learning.algorithms import gradient, l1, matrix
from tdserve.learning.algorithms.base import Method
from tdserve.learning.default import blended, buffered
from tdserve.learning.settings.fields import Settings
from tdserve_client.errors import InvalidInput, TdserveError

METHODS: dict[str, Method] = {
    method.name: method
    for method in (
        *gradient.METHODS,
        *matrix.METHODS,
        *l1.METHODS,
        blended.METHOD,
        buffered.METHOD,
    )
}

AUTO_MATRIX_FEATURES = 1024  # up to here, "auto" picks a method that keeps a matrix
AUTO_ENCODED_FEATURES = 4096  # and of the papers' methods, lstd up to here with an encoder, as tdrc learns those slowly
_OF_EVERY_SESSION = ("algorithm", "features", "gamma", "index_base", "encoder", "predictions")
_OF_AUTO = ("eta", "trace_decay", "theta0")
# Given any value but "auto", these ask for one of the papers' methods.
_OF_PAPERS = ("alpha", "beta", "ridge", "eta", "safeguard", "objective", "refit", "w_decay", "updates_per_step")
_NO_REQUEST = {"alpha": "auto", "beta": "auto", "ridge": "auto", "trace_decay": 0}  # fine for any algorithm


def resolve(given: Settings, features: int) -> Settings:
    """Pick the algorithm, refuse what it would ignore, and fill in its defaults."""
    method, chosen = _choose(given, features)
    for name, value in given:
        if name not in _OF_EVERY_SESSION and value is not None:
            if name in method.defaults:
                chosen[name] = value
            elif value != _NO_REQUEST.get(name):
                raise _unused(name, method, given.algorithm)
    values = {**dict.fromkeys(_NO_REQUEST), **method.defaults, **chosen, "algorithm": method.name}
    if values["beta"] is not None and not values.get("safeguard"):
        if values["alpha"] == "auto" != values["beta"]:
            raise InvalidInput("bad_setting", "beta needs alpha: give both, alpha alone, or neither", "beta")
        if values["beta"] == "auto":
            values["beta"] = values["alpha"]
    return given.model_copy(update=values)


def settings_of(algorithm: str) -> set[str]:
    """The learning settings that an algorithm has a use for."""
    return {"algorithm", "gamma", *(METHODS[algorithm].defaults if algorithm in METHODS else _OF_AUTO)}


def catalogue() -> list[dict[str, Any]]:
    entries = [
        {"name": m.name, "summary": m.summary, "settings": m.defaults, "cost": m.cost, "citation": m.citation}
        for m in METHODS.values()
    ]
    summary = (
        f"blended-lstd up to {AUTO_MATRIX_FEATURES} features, then buffered-lstd. With a setting that only the papers'"
        " methods take, lstd and then tdrc; or, if eta is given, td-ist and then tdc-rda"
    )
    picked = "that of the algorithm it picks"
    return [
        *entries,
        {"name": "auto", "summary": summary, "settings": dict.fromkeys(_OF_AUTO), "cost": picked, "citation": picked},
    ]


def _choose(given: Settings, features: int) -> tuple[Method, dict[str, Any]]:
    if given.algorithm in METHODS:
        return METHODS[given.algorithm], {}
    if given.algorithm != "auto":
        nearest = get_close_matches(given.algorithm, METHODS, n=1)
        hint = f"did you mean {nearest[0]}?" if nearest else f"there are auto, {', '.join(METHODS)}"
        raise InvalidInput("unknown_algorithm", f"unknown algorithm {given.algorithm!r}; {hint}", "algorithm")
    if all(getattr(given, name) in (None, "auto") for name in _OF_PAPERS) and given.w_decay is None:
        return (blended if features <= AUTO_MATRIX_FEATURES else buffered).METHOD, {}
    if features <= AUTO_MATRIX_FEATURES:
        return METHODS["lstd" if given.eta is None else "td-ist"], {}
    if given.encoder and features <= AUTO_ENCODED_FEATURES and given.eta is None and given.alpha in (None, "auto"):
        return METHODS["lstd"], {}
    w_decay = "auto" if given.alpha in (None, "auto") else 1.0  # given steps ask for the paper's rule
    return METHODS["tdrc" if given.eta is None else "tdc-rda"], {"w_decay": w_decay}


def _unused(name: str, method: Method, asked_for: str) -> TdserveError:
    takers = [other.name for other in METHODS.values() if name in other.defaults]
    picked = ", which auto picks here," if asked_for == "auto" else ""
    detail = (
        f"{method.name}{picked} would ignore {name}; it takes {', '.join(method.defaults)}."
        f" For {name}, name an algorithm such as {', '.join(takers[:4])}"
    )
    return InvalidInput("unused_setting", detail, name)
