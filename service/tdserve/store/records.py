"""The records of a session's journal, in MessagePack, and their replay. Arrays are raw little-endian bytes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tdserve.formats import serialization
from tdserve.learning.model.model import Model
from tdserve.learning.model.streams import FRESH, Carry
from tdserve_client.batch import OUTCOME_FIELDS, Batch, Rows

Raw = memoryview
_ROW_TYPES = (np.float64, np.int32, np.int32)
_CARRY_TYPES = (np.float64, np.int32, np.float64)


class LearnedBatch(msgspec.Struct):
    """A batch that was learned."""

    stream: str
    digests: list[int]
    batch: Batch


class Checkpoint(msgspec.Struct, array_like=True, tag=0):
    header: serialization.Header
    arrays: dict[str, Raw]


class Batches(msgspec.Struct, array_like=True, tag=1):
    """Lessons to learn again: each one's stream, digests, two sets of rows and outcomes."""

    lessons: list[tuple[str, list[int], list[Raw], list[Raw], bytes]]


class Outcome(msgspec.Struct, array_like=True, tag=2):
    """What lessons led to, where that is the shorter: the state, and each one's stream, digests and carry."""

    steps: int
    state: dict[str, Raw]
    streams: list[tuple[str, list[int], list[Raw]]]


_encode = msgspec.msgpack.Encoder().encode
_decode_checkpoint = msgspec.msgpack.Decoder(Checkpoint).decode
_decode_entry = msgspec.msgpack.Decoder(Batches | Outcome).decode


def checkpoint(model: Model) -> bytes:
    header, arrays = serialization.take(model)
    return _encode(Checkpoint(header, {name: array.data for name, array in arrays.items()}))


def batches(lessons: Sequence[LearnedBatch]) -> bytes:
    listed = []
    for lesson in lessons:
        batch = lesson.batch
        listed.append((lesson.stream, lesson.digests, _raw(batch.phi), _raw(batch.phi_next), batch.outcomes.tobytes()))
    return _encode(Batches(listed))


def outcome(model: Model, lessons: Sequence[LearnedBatch]) -> bytes:
    """Every lesson is listed, since their order decides which streams are forgotten; a stream's carry only once."""
    last = {lesson.stream: lesson for lesson in lessons}
    streams = []
    for lesson in lessons:
        carry = model.carry(lesson.stream) if lesson is last[lesson.stream] else FRESH
        streams.append((lesson.stream, lesson.digests, _raw(carry)))
    return _encode(Outcome(model.steps, {name: array.data for name, array in model.state.items()}, streams))


def replay(records: Sequence[bytearray]) -> Model:
    first = _decode_checkpoint(records[0])
    model = serialization.rebuild(first.header, serialization.plan_of(first.header), partial(_fill, first.arrays))
    for record in records[1:]:
        entry = _decode_entry(record)
        if isinstance(entry, Outcome):
            model.restore(serialization.read_state(model.plan, partial(_fill, entry.state)), entry.steps)
            for stream, digests, carry in entry.streams:
                model.streams.advance(stream, Carry(*map(np.copy, _arrays(carry, _CARRY_TYPES))), digests)
            continue
        for stream, digests, phi, phi_next, outcomes in entry.lessons:
            rows = (Rows(*_arrays(parts, _ROW_TYPES)) for parts in (phi, phi_next))
            table = np.frombuffer(outcomes).reshape(-1, len(OUTCOME_FIELDS))
            model.learn(Batch(next(rows), next(rows), table, borrowed=True), stream, digests)
    return model


def _raw(arrays: Sequence[NDArray[Any]]) -> list[Any]:
    return [arrays[0].tobytes(), arrays[1].tobytes(), arrays[2].tobytes()]


def _arrays(parts: list[Raw], types: Sequence[Any]) -> list[NDArray[Any]]:
    return [np.frombuffer(part, element) for part, element in zip(parts, types, strict=True)]


def _fill(arrays: dict[str, Raw], name: str, target: NDArray[Any]) -> None:
    target[...] = np.frombuffer(arrays[name], target.dtype).reshape(target.shape)
