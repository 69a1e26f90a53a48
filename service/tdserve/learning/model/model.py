"""A session's state, and the one way that it changes: a batch, applied whole or not at all."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from time import perf_counter
from typing import Any, Generic, TypeVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tdserve.learning.algorithms.base import NotFiniteError
from tdserve.learning.kernels.jit import Floats
from tdserve.learning.model.arrays import State, States, zeros
from tdserve.learning.model.rollback import Rollback, held_bytes
from tdserve.learning.model.streams import MAX_STREAMS, RESEND_WINDOW, Streams, stream_bytes
from tdserve.learning.settings.resolved import ResolvedSettings
from tdserve_client.batch import Batch, Rows
from tdserve_client.errors import Diverged

PART_BYTES = 6 * 1024  # the Python objects for each part of a state
SettingsType = TypeVar("SettingsType", bound=ResolvedSettings)


class Learned(Struct, gc=False):
    """What a batch gave. Prediction j's columns are 2 j + VALUE and 2 j + TD_ERROR, with NaN where there is none.

    A transition's are from just before its update. An observation's value is from just after the step to it.
    """

    predictions: Floats  # a row for each of the batch's, if each was asked for; otherwise only the last is sure
    stepped: NDArray[np.int32] | None = None  # of observations: 1 where a step was learned, 0 where an episode began


class Model(ABC, Generic[SettingsType]):
    """Named arrays, a count of steps and the streams. A subclass says what a batch does to them, and what they mean."""

    def __init__(
        self, settings: SettingsType, states: States | None = None, steps: int = 0, streams: Streams | None = None
    ) -> None:
        self.settings = settings
        self.streams = Streams() if streams is None else streams
        self.restore(states, steps)

    def restore(self, states: States | None, steps: int) -> None:
        """Take this state, or that of a new model. The streams stay as they are."""
        self.is_new = states is None  # whether nothing has changed the state, which then needs no storing
        self._adopt(states, steps)
        self._rollback = Rollback(self.settings.arrays, self.states, is_new=self.is_new)
        self._reserved = reserved_bytes(self.settings)

    def reset(self) -> None:
        streams = {name: zeros(self.settings.stream_arrays) for name, _ in self.streams}
        self._go_on_from(self.settings, None, 0, streams)

    def _go_on_from(self, settings: SettingsType, states: States | None, steps: int, streams: dict[str, State]) -> None:
        """Take all of these together, even if interrupted."""
        try:
            self.settings = settings
            self.restore(states, steps)
            for name, state in streams.items():
                self.streams.advance(name, state)
        except KeyboardInterrupt:
            self._go_on_from(settings, states, steps, streams)
            raise

    def learn(self, batch: Batch, stream: str, digests: Sequence[int] = (), each: bool = False) -> Learned:
        """`digests` identify the numbered messages that made up the batch."""
        state = self.stream_state(stream)
        self._check(batch, state)
        mark, started = self.begin(state), perf_counter()
        try:
            learned = self._apply(batch, state, each)
            self.finish(batch, stream, state, perf_counter() - started, digests)
        except BaseException as failure:  # an interrupt too
            self.roll_back(mark)
            if not isinstance(failure, NotFiniteError):
                raise
            self._explain(batch)
            raise diverged() from None
        self._rollback.shed(started)
        return learned

    def stream_state(self, name: str) -> State:
        known = self.streams.get(name)
        return known.state if known else zeros(self.settings.stream_arrays)

    def begin(self, stream: State) -> int:
        """Call before changing the state or this stream's. Until `finish`, `roll_back` can undo that, by this mark."""
        rollback = self._rollback
        if rollback.is_due:
            rollback.renew(self.states, self.steps)
        rollback.keep_stream(stream)
        self.is_new = False
        return len(rollback.since)

    def finish(self, batch: Batch, name: str, stream: State, seconds: float, digests: Sequence[int] = ()) -> None:
        self._rollback.record(batch, stream, seconds)
        self.streams.advance(name, stream, digests)

    def look_ahead(self, stream: State, now: float) -> None:
        """Call when what was finished can no longer be undone, to do now what would delay the next `begin`."""
        rollback = self._rollback
        rollback.shed(now)
        if rollback.is_due and rollback.base:
            self.begin(stream)

    def roll_back(self, mark: int) -> None:
        rollback = self._rollback
        while True:
            with suppress(KeyboardInterrupt):  # a second one must not leave it half way back
                del rollback.since[mark:]
                self._adopt(rollback.rewind(), rollback.steps)
                for batch, stream in rollback.since:
                    self._apply(batch, stream, False)
                return

    @property
    def nbytes(self) -> int:
        """The memory that is set aside for it."""
        return self._reserved + self.streams.nbytes

    @property
    def state_bytes(self) -> int:
        """Of the state as it is now, without the streams."""
        return sum([array.nbytes for state in self.states.values() for array in state.values()])

    def growth(self, batch: Batch, stream: str, numbered: int) -> int:
        """At most how much `nbytes` grows by learning this batch, made of so many numbered messages."""
        known = self.streams.get(stream)
        growth = self._stream_growth(batch, known.state if known else None)
        if known:
            return growth + 8 * min(numbered, max(RESEND_WINDOW - known.next_seq, 0))
        specs = self.settings.stream_arrays.values()
        fixed = stream_bytes(len(specs), sum(spec.nbytes for spec in specs if not spec.grows), 0)
        return growth + 8 * min(numbered, RESEND_WINDOW) + (fixed if len(self.streams) < MAX_STREAMS else 0)

    def _adopt(self, states: States | None, steps: int) -> None:
        """Called whenever the state is replaced, so a subclass drops here what it had worked out from the old one."""
        self.steps = steps
        self.states = states or {part: zeros(specs) for part, specs in self.settings.arrays.items()}
        if states is None:
            self._start()

    # What a kind of session provides for learning.

    @abstractmethod
    def _start(self) -> None:
        """Turn `states`, which are zeros, into those of a new model."""

    @abstractmethod
    def _check(self, batch: Batch, stream: State) -> None:
        """Refuse a batch that cannot be learned, without changing anything."""

    @abstractmethod
    def _apply(self, batch: Batch, stream: State, each: bool) -> Learned:
        """Change `states`, `steps` and the stream's state, in place or by replacing arrays; or raise NotFiniteError."""

    def _explain(self, batch: Batch) -> None:
        """After NotFiniteError, refuse any number of the batch that `_check` had left to the update to find."""

    def _stream_growth(self, batch: Batch, stream: State | None) -> int:
        """At most how many bytes the batch adds to those of a stream's arrays that grow."""
        return 0

    def change(self, settings: SettingsType) -> None:
        """Go on under what `self.settings.changed` gave."""
        raise NotImplementedError

    def check_imported(self) -> None:
        """Raise ValueError if the arrays, whose shapes are right, could lead a kernel out of bounds."""

    # And for `queries`. None of these changes what is learned. A prediction is given by its position.

    @abstractmethod
    def theta(self, prediction: int) -> Floats:
        """Its weights, for everything learned so far."""

    @abstractmethod
    def spreads(self) -> Floats:
        """Each feature's standard deviation."""

    @abstractmethod
    def expose(self, prediction: int) -> dict[str, Floats]:
        """Its state besides theta."""

    @abstractmethod
    def predict(self, rows: Rows, name: str, fresh: bool, stderr: bool) -> tuple[Floats, Floats | None]:
        """Values, and standard errors if asked for: rows x predictions. `name` is a row's, and may hold "{row}"."""

    @abstractmethod
    def nonzero(self) -> int:
        """How many features have a weight, in any prediction. It may lag as replies do."""

    @abstractmethod
    def counts(self) -> dict[str, int]:
        """`episodes`, and the diagnostics that all predictions share."""

    @abstractmethod
    def statuses(self) -> list[str]:
        """Each prediction's: "new", "learning", "converged" or "diverged"."""

    @abstractmethod
    def diagnostics(self, prediction: int) -> dict[str, Any]:
        """Its own, as plain values."""

    @abstractmethod
    def history(self, prediction: int) -> dict[str, Any]:
        """Its learning curve, as `points`."""


AnyModel = Model[Any]


def reserved_bytes(settings: ResolvedSettings) -> int:
    """The memory of a model without streams: its state, the copy to roll back to, and the batches since."""
    shared = sum(spec.nbytes for specs in settings.arrays.values() for spec in specs.values() if spec.append_only)
    copied = settings.state_bytes - shared
    return PART_BYTES * len(settings.arrays) + settings.settings_bytes + shared + 2 * copied + held_bytes(copied)


def diverged() -> Diverged:
    detail = "the learner's numbers would overflow, so nothing was changed; use smaller steps, and reset the session"
    return Diverged("diverged", detail)
