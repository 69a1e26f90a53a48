"""The fast path: plain messages, each of one dense transition or observation, become one batch column by column.

Whatever is not plain, or not sound, is left to `forms`, which reads every spelling and words the refusals.
"""

import math
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec.structs import astuple
from xxhash import xxh3_64_intdigest

from tdserve.learning.model.streams import DEFAULT_STREAM, MAX_STREAM_NAME
from tdserve.sessions.messages import Lesson
from tdserve.wire import decimals
from tdserve_client.batch import NO_INDICES, NO_ROWS, OUTCOME_FIELDS, Batch, Floats, InputSpec, Rows
from tdserve_client.inputs.arrays import RAW_TYPES

_SHORT_JSON = 1024  # bytes, up to which making Python floats is quicker than calling the kernel
_FLOAT64, _ONE_OUTCOME = np.dtype(np.float64), (1, len(OUTCOME_FIELDS))
_pack_outcome = struct.Struct(f"{len(OUTCOME_FIELDS)}d").pack
_HEAD = 512  # bytes, within which a plain message names its first row
_UNNUMBERED = -1
_FIRST, _SECOND, _NO_LIST = (0,), (1,), ()  # what `decimals.take_rows` leaves of a row


class _Typed(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    dtype: str
    data: bytes


# By whether a message is MessagePack, and whether `lone_lesson` reads it.
_ROW_TYPES = {
    (False, False): tuple[int, ...],
    (False, True): tuple[float, ...],
    (True, False): bytes | _Typed,
    (True, True): bytes,
}


def lone_lesson(body: bytes, binary: bool, spec: InputSpec) -> Lesson | None:
    """As `lessons`, in half the time, for a sender that waits for each reply."""
    if spec.signals or type(spec.gamma) is tuple:
        return None
    observed = b"observe" in body[:_HEAD]
    is_short = binary or len(body) <= _SHORT_JSON
    decode = _decoder("observe" if observed else spec.row_field, spec.gamma, binary, is_short)
    try:
        if is_short:
            fields = astuple(decode(body))
            row = np.frombuffer(fields[0] if binary else spec.pack_row(*fields[0]))
            following = row if observed else np.frombuffer(fields[-1] if binary else spec.pack_row(*fields[-1]))
        elif taken := decimals.take_rows((body,), spec.width):
            fields, row, following = astuple(decode(taken[0][0])), taken[1][0], taken[2][0]
            if fields[0] != _FIRST or not (observed or fields[-1] == _SECOND):
                return found[0] if (found := lessons((body,), binary, spec)) else None
        else:
            return None
    except (msgspec.DecodeError, ValueError, struct.error):
        return None
    if not len(row) == len(following) == spec.width:
        return None
    outcomes = np.ndarray(_ONE_OUTCOME, _FLOAT64, _pack_outcome(*fields[1:6]))
    batch = Batch(_dense(row), NO_ROWS if observed else _dense(following), outcomes, observed=observed)
    stream, seq = fields[6:8]
    return Lesson(batch, stream) if seq == _UNNUMBERED else Lesson(batch, stream, 1, seq, [xxh3_64_intdigest(body)])


def lessons(bodies: Sequence[bytes], binary: bool, spec: InputSpec) -> list[Lesson] | None:
    """One for each run that is of one stream, and unnumbered or numbered in order. None unless all are plain alike."""
    count, observed, texts = len(bodies), b"observe" in bodies[0][:_HEAD], bodies
    if spec.signals or type(spec.gamma) is tuple:
        return None
    if not binary:
        if (taken := decimals.take_rows(bodies, spec.width)) is None:
            return None
        texts, first, second = taken
    try:
        decoded = map(_decoder("observe" if observed else spec.row_field, spec.gamma, binary, False), texts)
        rows, reward, rho, gamma, terminated, truncated, streams, seqs, *following = zip(
            *map(astuple, decoded), strict=True
        )
    except (msgspec.DecodeError, UnicodeError):
        return None
    if binary:
        phi, phi_next = _raw(rows, spec), NO_ROWS if observed else _raw(following[0], spec, terminated)
    elif observed or rows[0] == _FIRST:
        phi = _taken(rows, _FIRST, first)
        phi_next = NO_ROWS if observed else _taken(following[0], _SECOND, second, terminated)
    else:
        phi, phi_next = _taken(rows, _SECOND, second), _taken(following[0], _FIRST, first)
    if phi is None or phi_next is None:
        return None
    packed = struct.pack(f"{len(OUTCOME_FIELDS) * count}d", *reward, *rho, *gamma, *terminated, *truncated)
    batch = Batch(phi, phi_next, np.ndarray((count, len(OUTCOME_FIELDS)), buffer=packed, order="F"), observed=observed)
    runs = []
    for start, stop in pairwise(_cuts(streams, seqs)):
        part, seq = batch.part(start, stop, spec.width), None if seqs[start] == _UNNUMBERED else seqs[start]
        if part is not batch:  # whoever keeps a part must not keep the whole
            part.borrowed, part.outcomes = True, part.outcomes.copy()
        digests = [] if seq is None else list(map(xxh3_64_intdigest, bodies[start:stop]))
        runs.append(Lesson(part, streams[start], stop - start, seq, digests))
    return runs


def _cuts(streams: tuple[str, ...], seqs: tuple[int, ...]) -> list[int]:
    count, seq = len(seqs), seqs[0]
    in_order = seqs.count(seq) == count if seq == _UNNUMBERED else seqs == tuple(range(seq, seq + count))
    if in_order and streams.count(streams[0]) == count:
        return [0, count]
    following = [seq if seq == _UNNUMBERED else seq + 1 for seq in seqs]
    return [0, *(n for n in range(1, count) if streams[n] != streams[n - 1] or seqs[n] != following[n - 1]), count]


@lru_cache(maxsize=256)
def _decoder(row_field: str, gamma: float, binary: bool, is_lone: bool) -> Callable[[bytes], Any]:
    row: Any = _ROW_TYPES[binary, is_lone]
    absent = b"" if binary else _NO_LIST
    fields: list[Any] = [
        (row_field, row),
        ("reward", float, math.nan) if row_field == "observe" else ("reward", float),
        ("rho", float, 1.0),
        ("gamma", float, gamma),
        ("terminated", bool | float, 0.0),
        ("truncated", bool | float, 0.0),
        ("stream", Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_STREAM_NAME)], DEFAULT_STREAM),
        ("seq", Annotated[int, msgspec.Meta(ge=0, le=2**53)], _UNNUMBERED),
        *([] if row_field == "observe" else [(f"{row_field}_next", row, absent)]),
    ]
    plain = msgspec.defstruct("Plain", fields, forbid_unknown_fields=True, gc=False)
    return (msgspec.msgpack.Decoder(plain) if binary else msgspec.json.Decoder(plain)).decode


def _dense(values: Floats) -> Rows:
    return tuple.__new__(Rows, (values, NO_INDICES, NO_INDICES))  # twice as quick as calling the class


def _raw(rows: Sequence[Any], spec: InputSpec, unused: Sequence[float] = ()) -> Rows | None:
    """Raw rows of one type. Those that `unused` marks may be absent."""
    name = "float64"
    if _Typed in map(type, rows):
        names = {getattr(row, "dtype", name) for row in rows if row}
        if len(names) > 1 or (name := names.pop()) not in RAW_TYPES:
            return None
        rows = [getattr(row, "data", row) for row in rows]
    size = np.dtype(name).itemsize * spec.width
    if any(unused):
        zeros = bytes(size)
        rows = [zeros if is_unused else row for row, is_unused in zip(rows, unused, strict=True)]
    if set(map(len, rows)) != {size}:
        return None
    return Rows(np.frombuffer(b"".join(rows), RAW_TYPES[name]).astype(_FLOAT64, copy=False))


def _taken(marks: Sequence[Any], mark: Any, table: Any, unused: Sequence[float] = ()) -> Rows | None:
    """The table, if every row that is used was moved to it."""
    if marks.count(mark) < len(marks):
        absent = [row for row, found in enumerate(marks) if found != mark]
        if not (unused and all(unused[row] for row in absent)):
            return None
        table[absent] = 0
    return Rows(table.reshape(-1))
