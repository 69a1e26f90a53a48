"""Format 1: one prediction, settings stored as they were given, and array shapes that followed from them."""

from collections.abc import Callable
from itertools import pairwise
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from tdserve.formats import serialization
from tdserve.formats.migrations import format1_rules
from tdserve.formats.serialization import Count, Reader, StreamHeader
from tdserve.learning.diagnostics import tracking
from tdserve.learning.model.arrays import State, States, zeros
from tdserve.learning.model.model import AnyModel, reserved_bytes
from tdserve.learning.model.streams import MAX_STREAMS, RESEND_WINDOW, stream_bytes
from tdserve.learning.settings.resolved import ResolvedSettings
from tdserve.learning.values.settings import ValueSettings
from tdserve_client.errors import TdserveError

STATS, HISTORY, STREAM_SCALARS = (22,), (128, 4), 24
RULE_SCALARS, RETURN_SCALARS = 4, 19  # of a stream's, in this order
_STEPS, _TRACED, _SAFE = {"alpha": "auto", "beta": "auto"}, {"trace_decay": 0.0}, {"safeguard": True, "ridge": "auto"}
_DEFAULTS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("td", "etd"), {"alpha": "auto"} | _TRACED),
    **dict.fromkeys(("gtd2", "tdc"), _STEPS | _TRACED),
    **dict.fromkeys(("gtd-ist", "gtd2-ist", "tdc-ist"), _STEPS | {"eta": "auto"}),
    "gtd": _STEPS,
    "l1td": {"alpha": "auto", "eta": "auto"},
    "tdc-rda": _STEPS | {"eta": "auto", "w_decay": 0.0},
    "tdrc": _STEPS | _TRACED | {"w_decay": 1.0},
    "true-online-td": _TRACED,
    "ntd": _STEPS | _SAFE,
    "fpkf": {"alpha": "auto"} | _SAFE,
    "lstd": {"ridge": "auto"} | _TRACED,
    "lspe": {"alpha": "auto"} | _SAFE | _TRACED,
    "ilstd": {"alpha": "auto", "updates_per_step": 1},
    "td-ist": {"eta": "auto", "objective": "mspbe", "refit": True, "ridge": "auto"},
    "lars-td": {"eta": "auto"},
}


class OldStream(StreamHeader, array_like=True):
    trace_entries: Count


class Header(Struct):
    settings: dict[str, Any]
    changes: dict[str, Any]
    steps: Count
    streams: Annotated[list[OldStream], Meta(max_length=MAX_STREAMS)]


def settings_of(header: Header) -> ResolvedSettings:
    """Under the algorithm and the defaults that format 1 gave them."""
    given, whole = header.settings, ("features", "encoder", "index_base")
    try:
        features = ValueSettings({"gamma": 0, "algorithm": "td"} | {n: given[n] for n in whole if n in given}).features
    except TdserveError as error:
        raise ValueError(f"its settings are wrong: {error}") from None
    learning = {name: value for name, value in given.items() if name not in (*whole, "theta0")}
    chosen = _chosen(given, features)
    settings = _DEFAULTS[chosen["algorithm"]] | chosen | learning | {"algorithm": chosen["algorithm"]} | header.changes
    resolved = {"variants": [{"settings": settings, "changes": header.changes, "groups": [[0]]}]}
    return serialization.settings_of(serialization.Header(given, resolved, 0, [], 0, {}))


def _chosen(given: dict[str, Any], features: int) -> dict[str, Any]:
    is_sparse, is_automatic = "eta" in given, given.get("alpha", "auto") == "auto"
    if given["algorithm"] != "auto":
        return {"algorithm": given["algorithm"]}
    if features <= 1024:
        return {"algorithm": "td-ist" if is_sparse else "lstd"}
    if "encoder" in given and features <= 4096 and is_automatic and not is_sparse:
        return {"algorithm": "lstd"}
    return {"algorithm": "tdc-rda" if is_sparse else "tdrc", "w_decay": "auto" if is_automatic else 1.0}


def memory_needed(header: Header, settings: ResolvedSettings) -> int:
    arrays = len(settings.stream_arrays)
    streams = sum(stream_bytes(arrays, 8 * STREAM_SCALARS + 12 * s.trace_entries, s.next_seq) for s in header.streams)
    return reserved_bytes(settings) + streams


def rebuild(header: Header, settings: ResolvedSettings, read: Reader) -> AnyModel:
    if any(stream.trace_entries > settings.features for stream in header.streams):
        raise ValueError("a trace is longer than the features")
    get, ends = _getter(read), np.cumsum([0, *(stream.trace_entries for stream in header.streams)])
    scalars = get("stream_scalars", (len(header.streams), STREAM_SCALARS))
    indices, values = get("trace_indices", (ends[-1],), np.int32), get("trace_values", (ends[-1],))
    traces = (slice(*pair) for pair in pairwise(ends))
    streams = [stream_state(settings, own, indices[t], values[t]) for own, t in zip(scalars, traces, strict=True)]
    arrays = serialization.flatten(read_states(settings, read)) if header.steps else {}
    arrays |= serialization.join_streams(streams, settings)
    digests = sum(min(stream.next_seq, RESEND_WINDOW) for stream in header.streams)
    arrays[serialization.DIGESTS] = get("digests", (digests,), np.uint64)
    arrays[serialization.FIRSTS] = np.zeros(0, np.uint64)
    listed = [StreamHeader(stream.name, stream.next_seq) for stream in header.streams]
    current = serialization.Header({}, {}, header.steps, listed, 0, serialization.shapes_of(arrays))
    return serialization.rebuild(current, settings, serialization.reader_of(arrays))


def read_states(settings: ResolvedSettings, read: Reader) -> States:
    assert isinstance(settings, ValueSettings)
    get, (group,) = _getter(read), settings.groups
    tracked = zeros(settings.arrays[group.tracker])
    tracked["stats"][0, : STATS[0]] = get("stats", STATS)
    tracked["history"] = np.full(settings.arrays[group.tracker]["history"].shape, np.nan)
    tracked["history"][:, 0, : HISTORY[1]] = get("history", HISTORY)
    for name in ("earlier", "recent"):
        tracked[name] = np.empty((settings.features, 1), np.float32)
        tracking.narrow(get(name, (settings.features,))[:, None], tracked[name])
    return {group.learner: format1_rules.learner_state(group.algorithm, get), group.tracker: tracked}


def stream_state(
    settings: ResolvedSettings, scalars: NDArray[Any], indices: NDArray[Any], values: NDArray[Any]
) -> State:
    assert isinstance(settings, ValueSettings)
    state, (group,) = zeros(settings.stream_arrays), settings.groups
    state[group.carry[0]][:RULE_SCALARS] = scalars[:RULE_SCALARS]
    state[group.carry[1]], state[group.carry[2]] = indices.copy(), values.copy()
    state[group.returns][0, :RETURN_SCALARS] = scalars[RULE_SCALARS:][:RETURN_SCALARS]
    return state


def _getter(read: Reader) -> Callable[..., NDArray[Any]]:
    def get(name: str, shape: tuple[int, ...], dtype: Any = np.float64) -> NDArray[Any]:
        target = np.empty(shape, dtype)
        read(name, target)
        return target

    return get
