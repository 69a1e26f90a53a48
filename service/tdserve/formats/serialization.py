"""A model as plain data, which is what snapshots and checkpoints hold."""

from array import array
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from tdserve.learning import diagnostics
from tdserve.learning.algorithms.base import State
from tdserve.learning.kernels.jit import aligned_zeros
from tdserve.learning.model.model import Model
from tdserve.learning.model.streams import (
    CARRY_SCALARS,
    MAX_STREAM_NAME,
    MAX_STREAMS,
    RESEND_WINDOW,
    Carry,
    Stream,
    Streams,
    stream_bytes,
)
from tdserve.learning.settings.resolved import ResolvedSettings
from tdserve_client.errors import TdserveError

Count = Annotated[int, Meta(ge=0, le=2**60)]
Arrays = dict[str, NDArray[Any]]
# Fills an array of the right shape and type with the image's array of that name, or raises ValueError.
Reader = Callable[[str, NDArray[Any]], None]


class StreamHeader(Struct, array_like=True):
    name: Annotated[str, Meta(min_length=1, max_length=MAX_STREAM_NAME)]
    next_seq: Count
    trace_entries: Count


class Header(Struct):
    """All of a model but its arrays. It fixes their shapes. A model with no steps has no state arrays."""

    settings: dict[str, Any]
    changes: dict[str, Any]
    steps: Count
    streams: Annotated[list[StreamHeader], Meta(max_length=MAX_STREAMS)]

    @property
    def stream_bytes(self) -> int:
        return sum(stream_bytes(s.trace_entries, s.next_seq) for s in self.streams)


def take(model: Model) -> tuple[Header, Arrays]:
    """The state's arrays are not copied: use them before the model learns again."""
    plan, streams = model.plan, [stream for _, stream in model.streams]
    listed = [StreamHeader(name, s.next_seq, len(s.carry.trace_values)) for name, s in model.streams]
    arrays: Arrays = dict(model.state) if model.steps else {}
    arrays["stream_scalars"] = np.array([s.carry.scalars for s in streams]).reshape(-1, CARRY_SCALARS)
    arrays["trace_indices"] = np.concatenate([np.zeros(0, np.int32), *(s.carry.trace_indices for s in streams)])
    arrays["trace_values"] = np.concatenate([np.zeros(0), *(s.carry.trace_values for s in streams)])
    arrays["digests"] = np.frombuffer(b"".join(s.digests for s in streams), np.uint64)
    return Header(plan.created.to_dict(), plan.changes, model.steps, listed), arrays


def rebuild(header: Header, plan: ResolvedSettings, read: Reader) -> Model:
    """Raises ValueError if the arrays do not fit the header, or would lead a kernel out of bounds."""
    state = read_state(plan, read) if header.steps else None
    if any(stream.trace_entries > plan.features for stream in header.streams):
        raise ValueError("a trace is longer than the features")
    trace_ends = np.cumsum([0, *(stream.trace_entries for stream in header.streams)])
    digest_ends = np.cumsum([0, *(min(stream.next_seq, RESEND_WINDOW) for stream in header.streams)])
    arrays: Arrays = {
        "stream_scalars": np.empty((len(header.streams), CARRY_SCALARS)),
        "trace_indices": np.empty(trace_ends[-1], np.int32),
        "trace_values": np.empty(trace_ends[-1]),
        "digests": np.empty(digest_ends[-1], np.uint64),
    }
    for name, target in arrays.items():
        read(name, target)
    if ((arrays["trace_indices"] < 0) | (arrays["trace_indices"] >= plan.features)).any():
        raise ValueError("a trace has an index outside the features")
    streams = Streams()
    for n, stream in enumerate(header.streams):
        if streams.get(stream.name):
            raise ValueError("two streams have one name")
        trace = slice(trace_ends[n], trace_ends[n + 1])
        parts = arrays["stream_scalars"][n], arrays["trace_indices"][trace], arrays["trace_values"][trace]
        digests = array("Q", arrays["digests"][digest_ends[n] : digest_ends[n + 1]].tobytes())
        streams.add(stream.name, Stream(Carry(*(part.copy() for part in parts)), stream.next_seq, digests))
    return Model(plan, state, header.steps, streams)


def read_state(plan: ResolvedSettings, read: Reader) -> State:
    state = {name: aligned_zeros(shape) for name, shape in plan.shapes.items()}
    for name, target in state.items():
        read(name, target)
    diagnostics.freeze(state)
    return state


def plan_of(header: Header) -> ResolvedSettings:
    try:
        return ResolvedSettings(header.settings, header.changes)
    except TdserveError as error:
        raise ValueError(f"its settings are wrong: {error}") from None
