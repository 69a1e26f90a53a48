"""Messages as a session gets them, already converted, and the replies to them."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, repeat
from typing import Any

import numpy as np
from msgspec import Struct

from tdserve.learning.algorithms.base import TD_ERROR, VALUE
from tdserve.learning.model import queries
from tdserve.learning.model.model import AnyModel, Learned
from tdserve_client.batch import Batch, InputSpec, Rows
from tdserve_client.errors import TdserveError
from tdserve_client.results import Reply


class Lesson(Struct, gc=False):
    """The batch of one message, or of several that follow one another in a stream."""

    batch: Batch
    stream: str
    messages: int = 1
    seq: int | None = None  # of the first
    digests: list[int] = []  # of each one's bytes, if they are numbered
    counts: list[int] | None = None  # each one's rows, if they are several messages and not of one row each
    each: bool = False  # whether the reply has every row's value
    raw: bool = False  # whether its lists are bytes


class Question(Struct, gc=False):
    rows: Rows
    name: str  # what the sender calls a row
    several: bool = False
    fresh: bool = True
    stderr: bool = False
    raw: bool = False


Body = tuple[bytes, bool]  # a message's bytes, and whether they are MessagePack
Message = Lesson | Question | TdserveError
Decoded = Message | Callable[[], Message]  # the last stands for one whose decoding takes long
Decoder = Callable[[Sequence[Body], InputSpec], Iterable[Decoded]]
Answer = Reply | TdserveError


def predict(model: AnyModel, question: Question) -> tuple[Any, Any]:
    """The values and the standard errors, or None, as a reply holds them."""
    values, errors = queries.predict(
        model, question.rows, question.several, question.name, question.fresh, question.stderr
    )
    errors = None if errors is None else np.asarray(errors)  # even a single one, so that infinity is written as null
    return (_raw(values), _raw(errors)) if question.raw else (values, errors)


def replies(model: AnyModel, lesson: Lesson, learned: Learned, steps: int) -> list[Reply]:
    """One for each message of a lesson that was learned from `steps` on."""
    predictions, stepped = learned.predictions, learned.stepped
    if lesson.messages == 1:
        answers = [queries.reply(model, model.steps - steps, model.steps, predictions, lesson.each)]
    elif lesson.counts is None and model.settings.predictions is None:  # column by column, for speed
        values, errors = predictions[:, VALUE].tolist(), predictions[:, TD_ERROR]
        if stepped is None or model.steps - steps == lesson.messages:
            return list(map(Reply, repeat(1), range(steps + 1, model.steps + 1), values, errors.tolist()))
        after = (steps + stepped.cumsum(dtype=np.int64)).tolist()
        return list(map(Reply, stepped.tolist(), after, values, np.where(stepped, errors, None).tolist()))  # type: ignore[call-overload]
    else:
        counts, answers = lesson.counts or [1] * lesson.messages, []
        for count, stop in zip(counts, accumulate(counts), strict=True):
            applied = count if stepped is None else int(stepped[stop - 1])
            steps += applied
            answers.append(queries.reply(model, applied, steps, predictions[stop - count : stop]))
    if lesson.raw:
        for reply in answers:
            reply.value, reply.td_error, reply.values = _raw(reply.value), _raw(reply.td_error), _raw(reply.values)
    return answers


def _raw(numbers: Any) -> Any:
    return numbers.tobytes() if isinstance(numbers, np.ndarray) and numbers.ndim else numbers
