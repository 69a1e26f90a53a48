"""The one way from bytes to batches. Messages that arrived together become as few batches as they can."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from xxhash import xxh3_64_intdigest

from tdserve.sessions.messages import Body, Decoded, Message
from tdserve.wire import decoding, forms, plain
from tdserve_client.batch import InputSpec
from tdserve_client.errors import TdserveError, from_dict

LONG_LISTS = 2**17  # bytes from which a message is decoded on a thread, as lists may take a microsecond a byte
LONG_PLAIN = 2**21  # the same for a plain message, and for raw columns
PIECE_BYTES = 2**20  # of messages that are read together: more would fall out of the processor's cache


def decode_messages(max_values: int, bodies: Sequence[Body], spec: InputSpec) -> Iterable[Decoded]:
    """A refusal takes its message's place, so that it is answered in its turn."""
    if len(bodies) > 1:
        return _in_pieces(max_values, bodies, spec)
    body, binary = bodies[0]
    lesson = plain.lone_lesson(body, binary, spec) if len(body) < LONG_PLAIN else None
    return (lesson,) if lesson else _in_any_form(max_values, bodies, spec)


def _in_pieces(max_values: int, bodies: Sequence[Body], spec: InputSpec) -> Iterator[Decoded]:
    texts, binaries = zip(*bodies, strict=True)
    longest = max(map(len, texts))
    most = PIECE_BYTES // (longest + 1) or 1
    for start in range(0, len(bodies), most):
        piece = slice(start, start + most)
        may_be_plain = longest < LONG_PLAIN and len(set(binaries[piece])) == 1
        lessons = plain.lessons(texts[piece], binaries[start], spec) if may_be_plain else None
        yield from lessons or _in_any_form(max_values, bodies[piece], spec)


def _in_any_form(max_values: int, bodies: Sequence[Body], spec: InputSpec) -> Iterator[Decoded]:
    """One by one as they are asked for, since a batch may be far larger than its message."""
    run: list[forms.Sent] = []
    run_bytes = 0
    for body, binary in bodies:
        is_long, fields = len(body) >= LONG_LISTS, None
        if is_long and binary and len(body) < LONG_PLAIN and (fields := decoding.raw_columns(body)):
            is_long = False
        sent = None if is_long else _opened(max_values, body, binary, fields)
        if run and not (isinstance(sent, forms.Sent) and run_bytes < LONG_LISTS and forms.joins(sent, run[-1], spec)):
            yield from _joined(run, spec)
            run, run_bytes = [], 0
        if isinstance(sent, forms.Sent):
            run.append(sent)
            run_bytes += len(body)
        else:
            yield sent or partial(_long, max_values, body, binary, spec)
    yield from _joined(run, spec)


def _opened(max_values: int, body: bytes, binary: bool, fields: object) -> forms.Sent | TdserveError:
    try:
        sent = forms.opened(fields or decoding.decode(max_values, body, binary), binary)
    except TdserveError as refusal:
        return _detached(refusal)
    if sent.seq is not None:
        sent.digest = xxh3_64_intdigest(body)
    return sent


def _joined(run: list[forms.Sent], spec: InputSpec) -> Iterable[Message]:
    if len(run) > 1:
        with suppress(TdserveError):
            return [forms.together(run, spec)]
    return (_alone(sent, spec) for sent in run)


def _alone(sent: forms.Sent | TdserveError, spec: InputSpec) -> Message:
    try:
        return sent if isinstance(sent, TdserveError) else forms.alone(sent, spec)
    except TdserveError as refusal:
        return _detached(refusal)


def _long(max_values: int, body: bytes, binary: bool, spec: InputSpec) -> Message:
    return _alone(_opened(max_values, body, binary, decoding.raw_columns(body) if binary else None), spec)


def _detached(refusal: TdserveError) -> TdserveError:
    """Without the frames that it passed through, which hold the decoded message."""
    return from_dict(refusal.to_dict())
