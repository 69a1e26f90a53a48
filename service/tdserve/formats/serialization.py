"""A model as plain data, which is what snapshots and checkpoints hold: a header that describes named arrays."""

import math
from array import array
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from tdserve.learning import kinds
from tdserve.learning.kernels.jit import aligned_zeros
from tdserve.learning.model.arrays import ArraySpec, State, States
from tdserve.learning.model.model import AnyModel, reserved_bytes
from tdserve.learning.model.streams import (
    FORGOTTEN_FIRSTS,
    MAX_STREAM_NAME,
    MAX_STREAMS,
    RESEND_WINDOW,
    Stream,
    Streams,
    stream_bytes,
)
from tdserve.learning.settings.resolved import ResolvedSettings
from tdserve_client.errors import TdserveError

Count = Annotated[int, Meta(ge=0, le=2**60)]
Arrays = dict[str, NDArray[Any]]
Shapes = dict[str, tuple[Count, ...]]
# Fills an array of the right shape and type with the stored array of that name, or raises ValueError.
Reader = Callable[[str, NDArray[Any]], None]

STREAMS = "streams."  # leads the names of the streams' arrays, in which theirs lie one after another
LENGTHS, DIGESTS, FIRSTS = f"{STREAMS}lengths", f"{STREAMS}digests", f"{STREAMS}forgotten_firsts"


class StreamHeader(Struct, array_like=True):
    name: Annotated[str, Meta(min_length=1, max_length=MAX_STREAM_NAME)]
    next_seq: Count


class Header(Struct):
    """All of a model but its arrays. A new model has no state arrays."""

    created: dict[str, Any]
    resolved: dict[str, Any]
    steps: Count
    streams: Annotated[list[StreamHeader], Meta(max_length=MAX_STREAMS)]
    forgotten_streams: Count
    shapes: Shapes


def take(model: AnyModel) -> tuple[Header, Arrays]:
    """The state's arrays are not copied: use them before the model learns again."""
    settings, streams = model.settings, [stream for _, stream in model.streams]
    arrays = {} if model.is_new else flatten(model.states)
    arrays |= join_streams([stream.state for stream in streams], settings)
    arrays[DIGESTS] = np.frombuffer(b"".join(stream.digests for stream in streams), np.uint64)
    arrays[FIRSTS] = np.array(model.streams.forgotten_firsts, np.uint64)
    listed = [StreamHeader(name, stream.next_seq) for name, stream in model.streams]
    header = Header(
        settings.created, settings.resolved, model.steps, listed, model.streams.forgotten, shapes_of(arrays)
    )
    return header, arrays


def flatten(states: States) -> Arrays:
    return {f"{part}.{name}": np.ascontiguousarray(a) for part, state in states.items() for name, a in state.items()}


def join_streams(states: list[State], settings: ResolvedSettings) -> Arrays:
    specs = settings.stream_arrays
    if not states:
        return {}
    lengths = np.array([[len(state[name]) for name in specs] for state in states], np.int64)
    return {LENGTHS: lengths} | {STREAMS + name: np.concatenate([state[name] for state in states]) for name in specs}


def shapes_of(arrays: Arrays) -> Shapes:
    return {name: array.shape for name, array in arrays.items()}


def settings_of(header: Header) -> ResolvedSettings:
    try:
        return kinds.resolve(header.created, header.resolved)
    except (TdserveError, msgspec.ValidationError) as error:
        raise ValueError(f"its settings are wrong: {error}") from None


def memory_needed(header: Header, settings: ResolvedSettings) -> int:
    specs = settings.stream_arrays
    arrays = sum(math.prod(header.shapes.get(STREAMS + n, (0,))) * np.dtype(s.dtype).itemsize for n, s in specs.items())
    return reserved_bytes(settings) + arrays + sum(stream_bytes(len(specs), 0, s.next_seq) for s in header.streams)


def rebuild(header: Header, settings: ResolvedSettings, read: Reader) -> AnyModel:
    """Raises ValueError if the arrays do not fit the settings, or would lead a kernel out of bounds."""
    is_new = not header.steps and all(name.startswith(STREAMS) for name in header.shapes)
    states = None if is_new else read_states(settings, header.shapes, read)
    counts = [min(stream.next_seq, RESEND_WINDOW) for stream in header.streams]
    digests = _read(DIGESTS, ArraySpec((sum(counts),), np.uint64), header.shapes, read)
    carried = read_streams(settings, len(header.streams), header.shapes, read)
    firsts = _read(FIRSTS, ArraySpec((FORGOTTEN_FIRSTS,), np.uint64, grows=True), header.shapes, read)
    streams = Streams(header.forgotten_streams, firsts.tobytes())
    for stream, state, own in zip(header.streams, carried, _split(digests, counts), strict=True):
        if streams.get(stream.name):
            raise ValueError("two streams have one name")
        streams.add(stream.name, Stream(state, stream.next_seq, array("Q", own.tobytes())))
    model = kinds.build(settings, states, header.steps, streams)
    model.check_imported()
    return model


def read_states(settings: ResolvedSettings, shapes: Shapes, read: Reader) -> States:
    return {
        part: {name: _read(f"{part}.{name}", spec, shapes, read) for name, spec in specs.items()}
        for part, specs in settings.arrays.items()
    }


def read_streams(settings: ResolvedSettings, count: int, shapes: Shapes, read: Reader) -> list[State]:
    specs = settings.stream_arrays
    states: list[State] = [{} for _ in range(count)]
    if not count:
        return states
    lengths = _read(LENGTHS, ArraySpec((count, len(specs)), np.int64), shapes, read)
    for (name, spec), own in zip(specs.items(), lengths.T.tolist(), strict=True):
        if not all(length >= 0 and spec.allows((length, *spec.shape[1:])) for length in set(own)):
            raise ValueError(f"a stream's {name} has the wrong length")
        joined = ArraySpec((sum(own), *spec.shape[1:]), spec.dtype, has_gaps=spec.has_gaps)
        for state, part in zip(states, _split(_read(STREAMS + name, joined, shapes, read), own), strict=True):
            state[name] = part.copy()
    return states


def reader_of(arrays: Mapping[str, Any]) -> Reader:
    """For arrays that are in memory, as they are or as raw bytes."""

    def read(name: str, target: NDArray[Any]) -> None:
        given = arrays[name]
        target[...] = (given if isinstance(given, np.ndarray) else np.frombuffer(given, target.dtype)).reshape(
            target.shape
        )

    return read


def _read(name: str, spec: ArraySpec, shapes: Shapes, read: Reader) -> NDArray[Any]:
    if name not in shapes or not spec.allows(shapes[name]):
        raise ValueError(f"{name} is missing, or has the wrong shape for its settings")
    target = aligned_zeros(shapes[name], spec.dtype)
    read(name, target)
    if target.size and not spec.has_gaps and not (np.isfinite(target.min()) and np.isfinite(target.max())):
        raise ValueError(f"{name} holds a number that is not finite")
    return target


def _split(joined: NDArray[Any], lengths: list[int]) -> Iterable[NDArray[Any]]:
    return np.split(joined, np.cumsum(lengths))[:-1]
