"""The messages that have arrived for a session are learned in order, to be stored by one commit."""

import asyncio
import time
from collections.abc import Sequence

import numpy as np

from tdserve.sessions import messages, workers
from tdserve.sessions.limits import Limits
from tdserve.sessions.messages import Answer, Body, Decoder, Lesson, Question
from tdserve.sessions.stored import Stored
from tdserve_client.errors import Conflict, TdserveError
from tdserve_client.results import Reply

# Short messages can make large batches and large replies. Past either of these, the rest wait for the next group.
GROUP_BYTES = 2**24  # of batches and of the values asked for with them
GROUP_PREDICTIONS = 2**16  # messages times predictions


class CommitGroup:
    def __init__(self, name: str, stored: Stored, limits: Limits) -> None:
        self._name, self._stored, self._limits = name, stored, limits
        self._model, self._spec = stored.model, stored.model.settings.spec
        self._bytes, self._message_bytes, self._resumed = 0, 0, time.perf_counter()
        self.answers: list[Answer] = []

    async def run(self, bodies: Sequence[Body], decode: Decoder) -> None:
        """Answer the first of these messages, and as many more as fit."""
        if self._spec.predictions:
            bodies = bodies[: GROUP_PREDICTIONS // self._spec.predictions or 1]
        first = len(self.answers)
        self._message_bytes = self._message_bytes or len(bodies) * len(bodies[0][0])  # a guess is enough
        for message in decode(bodies, self._spec):
            if self._bytes > GROUP_BYTES:
                return
            if self.answers and time.perf_counter() > self._resumed + workers.HOLD_SECONDS:
                await asyncio.sleep(0)
                self._resumed = time.perf_counter()
            if callable(message):
                message = await workers.decode(len(bodies[len(self.answers) - first][0]), message)
            try:
                if isinstance(message, Lesson):
                    await self._learn(message)
                elif isinstance(message, Question):
                    await self._predict(message)
                else:
                    self.answers.append(message)
            except TdserveError as refusal:
                if isinstance(message, Lesson) and message.messages > 1:  # none was learned; refuse only the faulty
                    for body in bodies[len(self.answers) - first :][: message.messages]:
                        await self.run((body,), decode)
                else:
                    self.answers.append(refusal.with_traceback(None))

    async def _predict(self, question: Question) -> None:
        model = self._model
        value, error = await self._stored.predicting.run(question.rows.values.nbytes, messages.predict, model, question)
        self.answers.append(Reply(0, model.steps, value, stderr=error))

    async def _learn(self, lesson: Lesson) -> None:
        model, batch, stream, digests = self._model, lesson.batch, lesson.stream, lesson.digests
        if lesson.seq is not None and self._is_duplicate(lesson, lesson.seq):
            self.answers.append(Reply(0, model.steps, duplicate=True))
            return
        if growth := model.growth(batch, stream, len(digests)):
            self._limits.claim(self._name, model.nbytes + growth)
        steps, size, each = model.steps, batch.nbytes, lesson.each or lesson.messages > 1
        learned = await self._stored.learn(batch, stream, digests, each, self._message_bytes)
        self.answers += messages.replies(model, lesson, learned, steps)
        self._bytes += size + learned.predictions.nbytes

    def _is_duplicate(self, lesson: Lesson, seq: int) -> bool:
        """Raises unless the lesson is the stream's next, or one message that was learned and is sent again."""
        streams, digest = self._model.streams, lesson.digests[0]
        known = streams.get(lesson.stream)
        expected = known.next_seq if known else 0
        if known and 0 < expected - seq <= len(known.digests):
            is_resent = known.digests[seq - expected] == digest
            cause = "was used for other data (a restarted sender needs a new stream name)"
        elif seq == expected:  # a first message's bytes hold its stream's name, so they are known without the stream
            if seq or not (np.frombuffer(streams.forgotten_firsts, np.uint64) == digest).any():
                return False
            is_resent, cause = True, "is sent again"
        elif known:
            is_resent, cause = False, "is too old to recognise" if seq < expected else "is ahead of its stream"
        else:
            is_resent, cause = False, "is of a stream that is new or has been forgotten"
        if is_resent and lesson.messages == 1:
            return True
        raise Conflict("sequence", f"seq {seq} {cause}; the next is {expected}", "seq", expected)
