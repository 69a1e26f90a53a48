"""Decoded messages to lessons and questions. The envelope is checked here, and the numbers by `inputs`."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

from tdserve.learning.model.streams import DEFAULT_STREAM, check_stream_name
from tdserve.learning.settings.fields import unknown_field
from tdserve.sessions.messages import Lesson, Question
from tdserve.wire import float32, schema
from tdserve_client import inputs
from tdserve_client.batch import OUTCOME_FIELDS, Batch, InputSpec, Rows
from tdserve_client.errors import InvalidInput

TRANSITION, TRANSITIONS, OBSERVE, COLUMNS, PREDICT = "transition", "transitions", "observe", "columns", "predict"
REPLY_VALUES = 2**22  # that a reply may hold, or else two for each row

_TRANSITION, _OBSERVATION = schema.Transition.__annotations__.keys(), schema.Observation.__annotations__.keys()
_STREAM = ("stream", "seq", "raw")
_FIELDS = {  # of a message, by its form
    TRANSITION: dict.fromkeys((*_TRANSITION, *_STREAM)).keys(),
    OBSERVE: dict.fromkeys((*_OBSERVATION, *_STREAM)).keys(),
    TRANSITIONS: dict.fromkeys((TRANSITIONS, *_STREAM)).keys(),
    COLUMNS: dict.fromkeys((COLUMNS, "count", "each", *_STREAM)).keys(),
    PREDICT: dict.fromkeys((PREDICT, "stream", "raw")).keys(),
}
_KINDS = {str: "text", bool: "true or false", list: "a list", type(None): "null", int: "a number", float: "a number"}


class Sent(Struct):
    """A message whose envelope is sound."""

    form: str
    fields: dict[str, Any]
    stream: str
    seq: int | None
    raw: bool
    digest: int = 0


def opened(decoded: Any, binary: bool) -> Sent:
    fields = {TRANSITIONS: decoded} if type(decoded) is list else _object(decoded, "")
    form = TRANSITION
    if not fields.keys() <= _FIELDS[form]:
        form = next((name for name in (PREDICT, TRANSITIONS, COLUMNS, OBSERVE) if name in fields), form)
        is_reading = all(type(value) in (int, float) for value in fields.values())
        if is_reading and fields.keys().isdisjoint(schema.Message.__annotations__):
            name = str(next(iter(fields)))[:40]
            raise InvalidInput("unknown_field", f'unknown field {name!r}; a reading by name goes under "observe"', name)
        for field in fields:
            if field not in _FIELDS[form]:
                raise _misplaced(field, form)
    stream, seq, raw = DEFAULT_STREAM, None, _asks_raw(fields, binary, "")
    if "stream" in fields:
        check_stream_name(stream := _unboxed(fields.pop("stream")))
    if "seq" in fields:
        seq = _whole(fields.pop("seq"), "seq")
    if form == TRANSITIONS:
        fields[form] = _transitions(fields[form])
    elif form == OBSERVE:
        _refuse_nulls(fields, "")
    elif form == PREDICT:
        raw |= _asks_raw(_known(fields[form], schema.Question.__annotations__, form), binary, "predict.")
    return Sent(form, fields, stream, seq, raw)


def joins(sent: Sent, before: Sent, spec: InputSpec) -> bool:
    """Whether a message may be learned in one batch with the one before it."""
    in_order = sent.seq == (None if before.seq is None else before.seq + 1)
    if not in_order or sent.stream != before.stream or sent.raw != before.raw:
        return False
    if sent.form == before.form == OBSERVE:
        return (
            _stacks(sent.fields) and _stacks(before.fields) and ("gamma" in sent.fields) == ("gamma" in before.fields)
        )
    if spec.predictions is None:  # else the values of every row of long lists could be very many
        return sent.form in (TRANSITION, TRANSITIONS) and before.form in (TRANSITION, TRANSITIONS)
    return sent.form == before.form == TRANSITION


def alone(sent: Sent, spec: InputSpec) -> Lesson | Question:
    fields, each = sent.fields, False
    if sent.form == PREDICT:
        asked = fields[PREDICT]
        row = _rows(spec, asked, "predict.", several=False)
        fresh, stderr = _flag(asked, "fresh", True, "predict."), _flag(asked, "stderr", False, "predict.")
        return Question(row, f"predict.{spec.row_field}", False, fresh, stderr, sent.raw)
    if sent.form == TRANSITION:
        phi, phi_next = inputs.sent_rows(spec, fields)
        outcome = {field: fields[field] for field in fields.keys() & OUTCOME_FIELDS[1:]}
        batch = inputs.transition(spec, phi, fields.get("reward"), phi_next, **outcome)
    elif sent.form == TRANSITIONS:
        batch = inputs.listed(spec, fields[TRANSITIONS])
    elif sent.form == OBSERVE:
        batch = inputs.observation(spec, fields.pop(OBSERVE), **fields)
    else:
        batch, each = _columns(fields, spec), _flag(fields, "each", False, "")
        if each:
            _check_reply_size(len(batch), spec)
    return Lesson(batch, sent.stream, 1, sent.seq, [] if sent.seq is None else [sent.digest], None, each, sent.raw)


def together(run: Sequence[Sent], spec: InputSpec) -> Lesson:
    """Messages that each `joins` the one before. A refusal does not say which of them is at fault."""
    first, counts = run[0], None
    if first.form == OBSERVE:
        given = set().union(*[sent.fields for sent in run])
        defaults = {"rho": 1.0, "terminated": False, "truncated": False}
        columns = {field: [sent.fields.get(field, defaults.get(field)) for sent in run] for field in given}
        batch = _observations(spec, columns, len(run))
    else:
        lists = [sent.fields[TRANSITIONS] if sent.form == TRANSITIONS else (sent.fields,) for sent in run]
        batch, counts = inputs.listed(spec, [fields for listed in lists for fields in listed]), list(map(len, lists))
        counts = None if counts.count(1) == len(run) else counts
    digests = [] if first.seq is None else [sent.digest for sent in run]
    return Lesson(batch, first.stream, len(run), first.seq, digests, counts, False, first.raw)


def query(decoded: Any, binary: bool, spec: InputSpec, fresh: bool, stderr: bool) -> Question:
    """The body of the predict route."""
    fields = _known(decoded, schema.Query.__annotations__, "")
    raw = _asks_raw(fields, binary, "")
    if COLUMNS not in fields:
        if "count" in fields:
            raise _misplaced("count", TRANSITION)
        return Question(_rows(spec, fields, "", several=False), spec.row_field, False, fresh, stderr, raw)
    if fields.keys() & schema.States.__annotations__:
        raise InvalidInput("mixed_forms", "send either one row or columns, not both", COLUMNS)
    columns = _known(fields[COLUMNS], schema.States.__annotations__, COLUMNS)
    rows = _rows(spec, columns, "columns.", several=True, count=_count(fields))
    return Question(rows, f"columns.{spec.row_field}[{{row}}]", True, fresh, stderr, raw)


def _stacks(fields: dict[str, Any]) -> bool:
    """In a column of numbers, a boolean rho would no longer be refused."""
    return type(fields.get("rho")) is not bool


def _columns(fields: dict[str, Any], spec: InputSpec) -> Batch:
    columns = _object(fields[COLUMNS], COLUMNS)
    observed = OBSERVE in columns
    _known(columns, _OBSERVATION if observed else _TRANSITION, COLUMNS)
    count = _count(fields)
    if observed:
        _refuse_nulls(columns, "columns.")
        return _observations(spec, columns, count)
    phi, phi_next = inputs.sent_rows(spec, columns, "columns.")
    outcomes = {field: columns.get(field) for field in OUTCOME_FIELDS}
    return inputs.transitions(spec, phi, phi_next=phi_next, **outcomes, naming="columns.{field}[{row}]", count=count)


def _observations(spec: InputSpec, columns: dict[str, Any], count: int | None) -> Batch:
    return inputs.observations(spec, columns.pop(OBSERVE), **columns, naming="columns.{field}[{row}]", count=count)


def _count(fields: dict[str, Any]) -> int | None:
    if "count" in fields:
        return _whole(fields["count"], "count")
    float32.refuse_bare(fields[COLUMNS])
    return None


def _rows(spec: InputSpec, fields: dict[str, Any], prefix: str, several: bool, count: int | None = None) -> Rows:
    row, _ = inputs.sent_rows(spec, fields, prefix)
    return inputs.rows(spec, row, several=several, prefix=prefix, count=count)[0]


def _transitions(given: Any) -> list[dict[str, Any]]:
    listed = given if type(given) is list else [_object(given, TRANSITIONS)]
    for row, fields in enumerate(listed):
        if not (type(fields) is dict and fields.keys() <= _TRANSITION):
            _known(fields, _TRANSITION, f"transitions[{row}]")
    return listed


def _check_reply_size(rows: int, spec: InputSpec) -> None:
    if (values := rows * (spec.predictions or 1)) > max(REPLY_VALUES, 2 * rows):
        detail = f"the reply would hold {values:,} values, and may hold {REPLY_VALUES:,}; send fewer rows at a time"
        raise InvalidInput("too_large", detail, "each")


def _object(value: Any, path: str) -> dict[str, Any]:
    if type(value) is not dict:
        detail = f"{path or 'the body'} cannot be {_KINDS.get(type(value), 'of this type')}; it must be an object"
        raise InvalidInput("wrong_type", detail, path or None)
    return value


def _known(value: Any, known: Iterable[str], path: str) -> dict[str, Any]:
    fields = _object(value, path)
    for field in fields:
        if field == OBSERVE and field not in known and path.startswith(TRANSITIONS):
            raise InvalidInput("mixed_forms", "several observations go in columns", f"{path}.{field}")
        if field not in known:
            raise unknown_field(str(field), known, path)
    return fields


def _misplaced(field: Any, form: str) -> Exception:
    if field in ("count", "each"):
        return InvalidInput("mixed_forms", f"{field} goes only beside columns", field)
    if field not in schema.Message.__annotations__:
        return unknown_field(str(field), schema.Message.__annotations__)
    hint = "" if form in (TRANSITION, OBSERVE) or field in (*_FIELDS, "seq") else "; put it inside"
    beside = "a transition's fields" if form == TRANSITION else form
    return InvalidInput("mixed_forms", f"{field} cannot stand beside {beside}{hint}", field)


def _refuse_nulls(fields: dict[str, Any], prefix: str) -> None:
    """An observation's reward may be null, as where an episode begins, and so may a reading's time."""
    for field, value in fields.items():
        if value is None and field not in ("reward", "time"):
            raise InvalidInput("wrong_type", f"{field} cannot be null", prefix + field)


def _asks_raw(fields: dict[str, Any], binary: bool, prefix: str) -> bool:
    if "raw" not in fields:
        return False
    raw = _flag(fields, "raw", False, prefix)
    if raw and not binary:
        raise InvalidInput("wrong_type", "only a reply in MessagePack can be raw", f"{prefix}raw")
    del fields["raw"]
    return raw


def _unboxed(value: Any) -> Any:
    return value[0] if type(value) is list and len(value) == 1 else value


def _flag(fields: dict[str, Any], name: str, default: bool, prefix: str) -> bool:
    value = _unboxed(fields.get(name, default))
    if value not in (True, False):
        raise InvalidInput("wrong_type", f"{name} must be true or false", prefix + name)
    return bool(value)


def _whole(given: Any, name: str) -> int:
    value = _unboxed(given)
    if not (type(value) in (int, float) and 0 <= value <= 2**53 and value == int(value)):
        raise InvalidInput("out_of_range", f"{name} must be a whole number, from 0", name)
    return int(value)
