"""The records of a session's journal, in MessagePack, and their replay. Arrays are raw little-endian bytes."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tdserve.formats import serialization
from tdserve.formats.migrations import format1_records
from tdserve.learning.model.model import AnyModel
from tdserve_client.batch import NO_ROWS, OUTCOME_FIELDS, Batch, Rows

Raw = memoryview
SHARING_ENTRIES = 2**13  # from so many in a batch's dense rows, it pays to look for those that it has twice


class LearnedBatch(Struct, gc=False):
    stream: str
    digests: list[int]
    batch: Batch


class Checkpoint(Struct, array_like=True, tag=3):
    header: serialization.Header
    arrays: dict[str, Raw]

    def load(self) -> AnyModel:
        settings = serialization.settings_of(self.header)
        return serialization.rebuild(self.header, settings, serialization.reader_of(self.arrays))


class StoredBatch(Struct, array_like=True, gc=False):
    """A set of rows is its values, then, if it is sparse, its indptr and indices. Observations have no next rows."""

    stream: str
    digests: list[int]
    phi: list[Raw]
    phi_next: list[Raw] | None
    outcomes: Raw
    tables: dict[str, Raw] | None
    blank: Raw | None
    times: Raw | None
    own_next: Raw | None = None  # marks the next rows that are stored; each of the others is the row that follows

    def to_batch(self, predictions: int) -> Batch:
        outcomes = np.frombuffer(self.outcomes).reshape(-1, len(OUTCOME_FIELDS))
        batch = Batch(_rows(self.phi), _rows(self.phi_next) if self.phi_next else NO_ROWS, outcomes, borrowed=True)
        if self.own_next is not None:
            following = np.roll(batch.phi.values.reshape(len(outcomes), -1), -1, 0)
            following[np.frombuffer(self.own_next, bool)] = batch.phi_next.values.reshape(-1, following.shape[1])
            batch.phi_next = Rows(following.ravel())
        batch.observed = self.phi_next is None
        if self.tables:
            batch.tables = {name: np.frombuffer(raw).reshape(-1, predictions) for name, raw in self.tables.items()}
        batch.blank = None if self.blank is None else np.frombuffer(self.blank, bool)
        batch.times = None if self.times is None else np.frombuffer(self.times)
        return batch


class Batches(Struct, array_like=True, tag=4):
    """To be learned again."""

    batches: list[StoredBatch]

    def apply(self, model: AnyModel) -> None:
        for stored in self.batches:
            model.learn(stored.to_batch(model.settings.spec.predictions or 1), stored.stream, stored.digests)


class Outcome(Struct, array_like=True, tag=5):
    """What some batches led to, where that is the shorter: the state, and that of each stream that they came by."""

    steps: int
    batches: list[tuple[str, list[int]]]  # each one's stream and digests, as their order decides which are forgotten
    streams: list[str]
    shapes: serialization.Shapes
    arrays: dict[str, Raw]

    def apply(self, model: AnyModel) -> None:
        settings, read = model.settings, serialization.reader_of(self.arrays)
        model.restore(serialization.read_states(settings, self.shapes, read), self.steps)
        states = serialization.read_streams(settings, len(self.streams), self.shapes, read)
        carried = dict(zip(self.streams, states, strict=True))
        for stream, digests in self.batches:
            model.streams.advance(stream, carried.get(stream, {}), digests)


_encode = msgspec.msgpack.Encoder().encode
_decode_checkpoint = msgspec.msgpack.Decoder(Checkpoint | format1_records.Checkpoint).decode
_decode_entry = msgspec.msgpack.Decoder(Batches | Outcome | format1_records.Batches | format1_records.Outcome).decode


def checkpoint(model: AnyModel) -> bytes:
    header, arrays = serialization.take(model)
    return _encode(Checkpoint(header, {name: _raw(array) for name, array in arrays.items()}))


def batches(learned: Sequence[LearnedBatch]) -> bytes:
    return _encode(Batches([_stored(one.stream, one.digests, one.batch) for one in learned]))


def outcome(model: AnyModel, learned: Sequence[LearnedBatch]) -> bytes:
    states = {one.stream: known.state for one in learned if (known := model.streams.get(one.stream))}
    arrays = serialization.flatten(model.states) | serialization.join_streams(list(states.values()), model.settings)
    listed = [(one.stream, one.digests) for one in learned]
    raw = {name: _raw(array) for name, array in arrays.items()}
    return _encode(Outcome(model.steps, listed, list(states), serialization.shapes_of(arrays), raw))


def replay(records: Sequence[bytearray]) -> AnyModel:
    model: AnyModel = _decode_checkpoint(records[0]).load()
    for record in records[1:]:
        _decode_entry(record).apply(model)
    return model


def _stored(stream: str, digests: list[int], batch: Batch) -> StoredBatch:
    stored = StoredBatch(
        stream,
        digests,
        _raw_rows(batch.phi),
        None if batch.observed else _raw_rows(batch.phi_next),
        _raw(batch.outcomes),
        {name: _raw(table) for name, table in batch.tables.items()} if batch.tables else None,
        None if batch.blank is None else _raw(batch.blank),
        None if batch.times is None else _raw(batch.times),
    )
    if len(batch.phi_next.values) >= SHARING_ENTRIES and not batch.phi.is_sparse:
        rows, following = (part.values.view(np.uint64).reshape(len(batch), -1) for part in (batch.phi, batch.phi_next))
        own = np.append((following[:-1] != rows[1:]).any(1), True)
        if 2 * np.count_nonzero(own) < len(own):
            stored.phi_next, stored.own_next = [_raw(following[own])], _raw(own)
    return stored


def _raw(array: NDArray[Any]) -> Raw:
    return array.ravel().data


def _raw_rows(rows: Rows) -> list[Raw]:
    return [rows.values.data, rows.indptr.data, rows.indices.data] if len(rows.indptr) else [rows.values.data]


def _rows(parts: list[Raw]) -> Rows:
    return Rows(np.frombuffer(parts[0]), *(np.frombuffer(part, np.int32) for part in parts[1:]))
