"""Bytes to plain values. What cannot be decoded is refused by byte, with a hint at the likely cause."""

import codecs
import re
from contextlib import suppress
from typing import Any

import msgspec
import pydantic_core
from msgspec import UNSET, Struct, UnsetType

from tdserve_client.errors import InvalidInput, TdserveError


class _Parts(Struct, forbid_unknown_fields=True):
    """Typed bytes, or CSR."""

    dtype: str | UnsetType = UNSET
    data: memoryview | UnsetType = UNSET
    indptr: "memoryview | _Parts | UnsetType" = UNSET
    indices: "memoryview | _Parts | UnsetType" = UNSET
    values: "memoryview | _Parts | UnsetType" = UNSET


class _RawColumns(Struct, forbid_unknown_fields=True):
    columns: dict[str, msgspec.Raw]
    count: int | UnsetType = UNSET
    each: bool | UnsetType = UNSET
    raw: bool | UnsetType = UNSET
    stream: str | UnsetType = UNSET
    seq: int | UnsetType = UNSET


_RAW_COLUMNS = msgspec.msgpack.Decoder(_RawColumns)
_RAW_COLUMN = msgspec.msgpack.Decoder(memoryview | _Parts)
_FEW_BYTES = 2**16
_DECODERS = msgspec.json.Decoder().decode, msgspec.msgpack.Decoder().decode  # by whether the body is MessagePack
_MALFORMED = (msgspec.DecodeError, TypeError, ValueError, OverflowError)
_FLOAT64_MARK = b"\xcb"
_COMPRESSED = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\x78\x9c", b"\x78\xda", b"\x78\x01")  # gzip, zstd and zlib


def raw_columns(body: bytes) -> dict[str, Any] | None:
    """MessagePack of raw columns, which are left where they lie, and of little else. None for any other."""
    columns, others = {}, 0
    try:
        decoded = _RAW_COLUMNS.decode(body)
        for field, column in decoded.columns.items():
            try:
                columns[field] = _RAW_COLUMN.decode(column)
            except msgspec.ValidationError:
                if (others := others + len(column)) > _FEW_BYTES:
                    return None
                columns[field] = _DECODERS[True](column)
    except (*_MALFORMED, RecursionError):
        return None
    given = {name: value for name, value in msgspec.structs.asdict(decoded).items() if value is not UNSET}
    return given | {"columns": columns}


def decode(max_values: int, body: bytes, binary: bool) -> Any:
    """NaN and infinity pass, even in JSON, so that they are refused by the name of the field that has them."""
    if binary and len(body) > max_values:
        if columns := raw_columns(body):
            return columns
        if len(body) - 8 * body.count(_FLOAT64_MARK) > max_values:
            detail = "decoded, these lists would not fit within --max-memory; send raw columns, or split the message"
            raise InvalidInput("too_large", detail)
    text = body if binary else body.removeprefix(codecs.BOM_UTF8)
    try:
        return _DECODERS[binary](text)
    except _MALFORMED as malformed:
        if not binary:
            with suppress(ValueError):
                return pydantic_core.from_json(text, allow_inf_nan=True)
        raise _refuse_bytes(str(malformed), text, binary, len(body) - len(text)) from None
    except RecursionError:
        raise InvalidInput("malformed", "the body is nested too deeply") from None


def _refuse_bytes(complaint: str, body: bytes, binary: bool, skipped: int) -> TdserveError:
    located = re.search(r"\(byte (\d+)\)", complaint)
    byte = int(located[1]) if located else len(body)
    start, around = body[:64], body[max(0, byte - 4) : byte + 4].lower()
    cause = complaint.rpartition(": ")[2].partition(" (byte")[0][:80].lower()
    if not body:
        cause = "it is empty"
    elif start.startswith(_COMPRESSED):
        cause = "it looks compressed; send it uncompressed"
    elif binary:
        cause = "it looks like JSON, which must not be sent as MessagePack" if start[:1] in b"{[" else cause
    elif re.match(rb"%(7B|5B|22)|[\w.%\[\]]+=", start, re.IGNORECASE):
        cause = "it looks URL-encoded; send the JSON text itself as the body"
    elif 0x80 <= start[0] <= 0x9F:
        cause = "it looks like MessagePack, which needs Content-Type: application/msgpack, or a binary frame"
    elif b"nan" in around or b"inf" in around:
        cause = "NaN and infinity are not allowed"
    where = f" at byte {byte + skipped}" if located or "truncated" in cause else ""
    return InvalidInput("malformed", f"the body is not valid {'MessagePack' if binary else 'JSON'}{where}: {cause}")
