"""Bytes to messages. What cannot be decoded is refused by field or by byte, with a hint at the likely cause."""

import codecs
import re
from contextlib import suppress
from typing import Any, Generic

import msgspec
import pydantic_core
import xxhash
from msgspec import UNSET, Struct, UnsetType

from tdserve.learning.model.streams import DEFAULT_STREAM, check_stream_name
from tdserve.learning.settings.fields import unknown_field
from tdserve.sessions.commit_group import Message
from tdserve.wire import messages
from tdserve.wire.messages import Columns, Numbers, Question, Raw, Sparse, States, Transition
from tdserve_client.errors import InvalidInput, TdserveError


class Envelope(Transition[Raw], Generic[Raw]):
    """One transition, or several under `transitions` or `columns`. `stream` and `seq` make resending safe.

    With `predict` instead, it learns nothing and is answered with that row's value.
    """

    reward: Numbers | UnsetType = UNSET  # type: ignore[assignment]
    transitions: list[Transition[Raw]] | Transition[Raw] | UnsetType = UNSET
    columns: Columns[Raw] | UnsetType = UNSET
    predict: Question[Raw] | UnsetType = UNSET
    stream: str | tuple[str] = DEFAULT_STREAM
    seq: int | float | tuple[int | float] | UnsetType = UNSET


class Query(Struct, Generic[Raw], forbid_unknown_fields=True):
    """One row to predict for, or several under `columns`."""

    phi: Numbers | Sparse[Raw] | Raw | UnsetType = UNSET
    obs: Numbers | Raw | UnsetType = UNSET
    columns: States[Raw] | UnsetType = UNSET


class _RawColumns(Struct, forbid_unknown_fields=True):
    columns: dict[str, memoryview | dict[str, memoryview]]
    stream: str = ""
    seq: int = 0


JsonMessage = Envelope[float] | list[Transition[float]]
# Each pair is indexed by whether the body is MessagePack.
_MESSAGES = (
    msgspec.json.Decoder(JsonMessage),
    msgspec.msgpack.Decoder(Envelope[memoryview] | list[Transition[memoryview]]),
)
_QUERIES = msgspec.json.Decoder(Query[float]), msgspec.msgpack.Decoder(Query[memoryview])
_RAW_COLUMNS = msgspec.msgpack.Decoder(_RawColumns)
_FLOAT64_MARK = b"\xcb"
_ANYTHING = msgspec.json.Decoder(), msgspec.msgpack.Decoder()


def decode_message(max_values: int, body: bytes, binary: bool) -> Message:
    """A refusal is the message's content, so that it is answered in its turn."""
    try:
        _check_swelling(body, max_values)
        decoded = _decode(_MESSAGES, body, binary)
        if type(decoded) is list:
            return Message(decoded, messages.SEVERAL, DEFAULT_STREAM)
        if decoded.transitions is UNSET and decoded.columns is UNSET and decoded.predict is UNSET:
            message = Message((decoded,), messages.ONE, decoded.stream)
        else:
            message = _other_form(decoded)
        if message.stream is not DEFAULT_STREAM:
            message.stream = decoded.stream[0] if type(decoded.stream) is tuple else decoded.stream
            check_stream_name(message.stream)
        if decoded.seq is not UNSET:
            message.seq, message.digest = _seq(decoded.seq), xxhash.xxh3_64_intdigest(body)
        return message
    except TdserveError as refusal:
        return Message(refusal, "", DEFAULT_STREAM)


def decode_query(max_values: int, body: bytes, binary: bool) -> Query[Any]:
    _check_swelling(body, max_values)
    query: Query[Any] = _decode(_QUERIES, body, binary)
    if query.columns is not UNSET and (query.phi is not UNSET or query.obs is not UNSET):
        raise InvalidInput("mixed_forms", "send either one row or columns, not both", "columns")
    return query


def decode_settings(max_values: int, body: bytes, binary: bool) -> Any:
    """Infinity passes here, so that it is refused by the name of the setting or the input that has it."""
    _check_swelling(body, max_values)
    if not binary:
        with suppress(ValueError):
            return pydantic_core.from_json(body, allow_inf_nan=True)
    return _decode(_ANYTHING, body, binary)


def _check_swelling(body: bytes, max_values: int) -> None:
    """Refuse MessagePack that would not fit in memory once decoded. Raw columns are used where they lie."""
    if len(body) <= max_values:
        return
    try:
        _RAW_COLUMNS.decode(body)
    except (msgspec.DecodeError, UnicodeError):
        if len(body) - 8 * body.count(_FLOAT64_MARK) > max_values:
            detail = "decoded, these lists would not fit within --max-memory; send raw columns, or split the message"
            raise InvalidInput("too_large", detail) from None


def _other_form(envelope: Envelope[Any]) -> Message:
    form = "predict" if envelope.predict is not UNSET else "columns" if envelope.transitions is UNSET else "transitions"
    for field in (*Transition.__struct_fields__, "columns", "transitions", *(("seq",) if form == "predict" else ())):
        if field != form and getattr(envelope, field) is not UNSET:
            raise InvalidInput("mixed_forms", f"{field} cannot stand beside {form}; put it inside", field)
    content = getattr(envelope, form)
    return Message([content] if isinstance(content, Transition) else content, messages.SEVERAL, envelope.stream)  # type: ignore[arg-type]


def _seq(given: Any) -> int:
    seq = given[0] if type(given) is tuple else given
    if not (0 <= seq <= 2**53 and seq == int(seq)):
        raise InvalidInput("out_of_range", "seq must be a whole number, from 0", "seq")
    return int(seq)


def _decode(decoders: tuple[Any, Any], body: bytes, binary: bool) -> Any:
    text = body if binary else body.removeprefix(codecs.BOM_UTF8)
    try:
        return decoders[binary].decode(text)
    except msgspec.ValidationError as invalid:
        if binary and body[:1] in (b"{", b"["):  # as MessagePack, each is a whole number
            raise _refuse_bytes("a number", text, binary, 0) from None
        raise _refuse_field(str(invalid), decoders is _QUERIES) from None
    except (msgspec.DecodeError, UnicodeError, TypeError) as malformed:
        raise _refuse_bytes(str(malformed), text, binary, len(body) - len(text)) from None
    except RecursionError:
        raise InvalidInput("malformed", "the body is nested too deeply") from None


def _refuse_field(complaint: str, is_query: bool) -> TdserveError:
    cause, located, path = complaint.rpartition(" - at `$")
    if not located:
        cause, path = complaint, ""
    path = path.rstrip("`").removeprefix(".")[:100]
    path = f"transitions{path}" if path.startswith("[") else path
    if cause.startswith("Object contains unknown field `"):
        return unknown_field(cause.partition("`")[2].removesuffix("`"), _fields_at(path, is_query), path)
    if cause.startswith("Object missing required field `"):
        missing = cause.split("`")[1]
        return InvalidInput("missing_field", f"{missing} is missing", f"{path}.{missing}")
    if "out of range" in cause:
        return InvalidInput("out_of_range", "a number's size is at most 1e50", path or None)
    found = cause.rpartition("got `")[2].rstrip("`").replace("None", "null")
    what = {"str": "text", "bool": "true or false", "array": "a list", "object": "an object", "null": "null"}
    hint = {"str": "; write numbers without quotes", "null": "; NaN and infinity are often written so"}
    if path.endswith("_next"):
        hint["null"] = "; a terminated transition may leave it out"
    if path.endswith("rho"):
        hint["bool"] = "; an episode's end goes in terminated"
    detail = f"{path or 'the body'} cannot be {what.get(found, 'of this type')}{hint.get(found, '') if path else ''}"
    return InvalidInput("wrong_type", detail, path or None)


def _fields_at(path: str, is_query: bool) -> tuple[str, ...]:
    if "phi" in path:
        return Sparse.__struct_fields__
    if path == "predict":
        return Question.__struct_fields__
    if is_query:
        return (States if path else Query).__struct_fields__
    return (Transition if path else Envelope).__struct_fields__


def _refuse_bytes(complaint: str, body: bytes, binary: bool, skipped: int) -> TdserveError:
    located = re.search(r"\(byte (\d+)\)", complaint)
    byte = int(located[1]) if located else len(body)
    start, around = bytes(body[:64]), bytes(body[max(0, byte - 4) : byte + 4]).lower()
    cause = complaint.rpartition(": ")[2].partition(" (byte")[0][:80].lower()
    if not body:
        cause = "it is empty"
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
