"""A message whose sender waits, answered in the call that read it. A turn's coroutines cost more than its learning.

That is only for the usual case, which has nothing to wait for. So it needs no turn: nothing else can run meanwhile.
"""

from collections.abc import Callable

from tdserve.sessions import messages
from tdserve.sessions.holder import Holder, as_refusal
from tdserve.sessions.messages import Answer, Body, Decoder, Lesson, Question
from tdserve.sessions.stored import Stored
from tdserve_client.errors import TdserveError
from tdserve_client.results import Reply


class AtOnce:
    """Answers one sender's messages to the session that has this name now."""

    def __init__(self, holder: Holder, decode: Decoder, deliver: Callable[[Answer], None]) -> None:
        self._holder, self._id, self._limits = holder, holder.id, holder.limits
        self._decode, self._deliver = decode, deliver
        self._is_answered = False

    def answer(self, body: Body) -> bool:
        """Say whether it was answered. If not, nothing has changed, and it must take a turn."""
        holder = self._holder
        stored = holder.stored
        if holder.is_busy or not stored or holder.id != self._id or not stored.can_commit_now(len(body[0])):
            return False
        self._is_answered = False
        try:
            (message,) = self._decode((body,), stored.model.settings.spec)
            if type(message) is Lesson:
                self._learn(stored, message, len(body[0]))
            elif type(message) is Question:
                self._predict(stored, message)
        except Exception as failure:
            if not isinstance(failure, TdserveError):
                holder.drop()
            refusal = failure if isinstance(failure, TdserveError) else as_refusal(failure)
            if isinstance(refusal, TdserveError) and not self._is_answered:
                self._give(refusal.with_traceback(None))
        return self._is_answered

    def _learn(self, stored: Stored, lesson: Lesson, sent_bytes: int) -> None:
        model, limits, name = stored.model, self._limits, self._holder.name
        known = model.streams.get(lesson.stream)
        is_next = known and lesson.seq in (None, known.next_seq or None)  # a turn looks into any other
        size = lesson.batch.nbytes
        if is_next and (size <= sent_bytes or stored.can_commit_now(size)):
            if growth := model.growth(lesson.batch, lesson.stream, len(lesson.digests)):
                limits.claim(name, model.nbytes + growth)
            try:
                stored.commit_now(lesson, size, self._give)
            finally:
                limits.settle(name, model.nbytes)

    def _predict(self, stored: Stored, question: Question) -> None:
        model, size = stored.model, question.rows.values.nbytes
        if stored.predicting.is_quick(size):
            value, error = stored.predicting.time(size, messages.predict, model, question)
            self._give(Reply(0, model.steps, value, stderr=error))

    def _give(self, answer: Answer) -> None:
        self._is_answered = True
        self._deliver(answer)
