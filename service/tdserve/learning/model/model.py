"""A learner's state, and the one way that it changes: a batch, applied whole or not at all."""

import time
from collections.abc import Sequence

import numpy as np

from tdserve.learning import diagnostics
from tdserve.learning.algorithms.base import NotFiniteError
from tdserve.learning.encoders import Encoder
from tdserve.learning.kernels.jit import Floats
from tdserve.learning.kernels.outcomes import check
from tdserve.learning.model.arrays import State
from tdserve.learning.model.rollback import Rollback
from tdserve.learning.model.streams import FRESH, MAX_STREAMS, Carry, Streams, stream_bytes
from tdserve.learning.settings.resolved import ResolvedSettings
from tdserve_client.batch import TERMINATED, Batch
from tdserve_client.errors import Diverged, TdserveError

PIECE_ROWS, PIECE_ENTRIES = 2**14, 2**20  # a long batch is encoded and learned in pieces of at most this size
OBJECT_BYTES = 12 * 1024  # a model's size in memory without its arrays


class Model:
    steps: int
    _next_pause: int  # the step count at which some upkeep is next due

    def __init__(
        self, plan: ResolvedSettings, state: State | None = None, steps: int = 0, streams: Streams | None = None
    ) -> None:
        self.plan = plan
        self.streams = Streams() if streams is None else streams
        self.restore(state, steps)

    def restore(self, state: State | None, steps: int) -> None:
        """Take this state, or that of a new learner. The streams stay as they are."""
        self.state = self.plan.new_state() if state is None else state
        self._move_to(steps)
        self._rollback = Rollback(self.plan.state_bytes, is_new=state is None)
        self._reserved = reserved_bytes(self.plan)
        self._solved: tuple[int, Floats | None] = (-1, None)

    def reset(self) -> None:
        self.restore(None, 0)
        self.streams.end_episodes()

    def replan(self, plan: ResolvedSettings) -> None:
        """Go on under changed settings."""
        kept = {name: array for name, array in self.state.items() if name not in self.plan.algorithm.arrays}
        self.state = {**plan.algorithm.adopt(self.plan.algorithm, self.state, [0]), **kept}
        self.plan = plan
        self.restore(self.state if self.steps else None, self.steps)

    def learn(self, batch: Batch, stream: str, digests: Sequence[int] = ()) -> Floats:
        """Return each row's value and TD error. `digests` identify the numbered messages that made up the batch."""
        plan = self.plan
        checked_late = plan.algorithm.checks_dense_input and not (len(batch.phi.indptr) or plan.encoder)
        if not checked_late:
            self._check(batch)
        carry = self.carry(stream)
        if self._rollback.is_due:
            self._rollback.renew(self.state, self.steps)
        started = time.perf_counter()
        try:
            predictions, new_carry = self._apply(batch, carry)
        except BaseException as failure:  # an interrupt too, so that the batch is never half applied
            self._roll_back()
            if not isinstance(failure, NotFiniteError):
                raise
            self._check(batch)
            raise diverged() from None
        self._rollback.record(batch, carry, time.perf_counter() - started)
        self.streams.advance(stream, new_carry, digests)
        return predictions

    def carry(self, stream: str) -> Carry:
        known = self.streams.get(stream)
        return FRESH if known is None else known.carry

    def fresh_theta(self) -> Floats | None:
        """The weights for every transition so far, where those that replies use lag behind; otherwise None."""
        if self._solved[0] != self.steps:
            try:
                with np.errstate(all="ignore"):
                    solution = self.plan.algorithm.solve(self.state, self.steps)
                    self._solved = self.steps, solution and solution.theta[0]
            except NotFiniteError:
                raise diverged() from None
        return self._solved[1]

    def solve_work(self) -> float:
        """About how many multiply-adds `fresh_theta` would take now."""
        return 0 if self._solved[0] == self.steps else self.plan.method.keeps_matrix * (1e7 + self.plan.features**3)

    def work(self, batch: Batch, stream: str) -> float:
        """About how many multiply-adds `learn` would take."""
        plan, count = self.plan, len(batch.outcomes)
        entries = 2 * count * plan.encoder.active if plan.encoder else batch.entries
        work = 500 * count + 100 * entries + plan.method.keeps_matrix * (count + plan.features) * plan.features**2
        passes = self._rollback.is_due + (self._next_pause <= self.steps + count)  # over the whole state
        return work + (100 * entries if plan.encoder else 0) + 2 * passes * plan.state_bytes

    @property
    def nbytes(self) -> int:
        return self._reserved + self.streams.nbytes

    def growth(self, batch: Batch, stream: str, numbered: int) -> int:
        """At most how much `nbytes` grows by learning this batch, made of so many numbered messages."""
        plan, known = self.plan, self.streams.get(stream)
        if known and not (numbered or plan.settings.trace_decay):
            return 0
        traced, next_seq = (len(known.carry.trace_values), known.next_seq) if known else (0, 0)
        if plan.settings.trace_decay:
            added = len(batch) * plan.encoder.active if plan.encoder else len(batch.phi.values)
            traced = min(plan.features, traced + added)
        freed = known.nbytes if known else stream_bytes(0, 0) if len(self.streams) == MAX_STREAMS else 0
        return stream_bytes(traced, next_seq + numbered) - freed

    def _check(self, batch: Batch) -> None:
        check(batch, self.plan.layout)
        if encoder := self.plan.encoder:
            for field, observations in zip(("obs", "obs_next"), _observations(batch, encoder), strict=True):
                check_observations(encoder, observations, batch.naming.replace("{field}", field))

    def _apply(self, batch: Batch, carry: Carry) -> tuple[Floats, Carry]:
        """Learn in pieces of bounded size, which end wherever upkeep is due."""
        plan, count = self.plan, len(batch.outcomes)
        predictions = np.empty((count, 2))
        carry = Carry(carry.scalars.copy(), carry.trace_indices, carry.trace_values)
        if count == 1:
            return predictions, self._apply_piece(batch, carry, predictions)
        row_entries = 2 * plan.encoder.active if plan.encoder else batch.entries // (count or 1)
        most, done = min(PIECE_ROWS, PIECE_ENTRIES // (row_entries + 1) + 1), 0
        while done < count:
            stop = min(count, done + most, done + self._next_pause - self.steps)
            carry = self._apply_piece(batch.part(done, stop, plan.layout.width), carry, predictions[done:stop])
            done = stop
        return predictions, carry

    def _apply_piece(self, piece: Batch, carry: Carry, predictions: Floats) -> Carry:
        plan, state, steps = self.plan, self.state, self.steps
        if plan.encoder:
            piece = self._encode(piece, plan.encoder)
        carry = plan.algorithm.update(state, piece, steps, carry, predictions)
        diagnostics.observe(state, piece, predictions, steps, carry.scalars, plan.theta0)
        self.steps = steps + len(predictions)
        if self.steps == self._next_pause:
            if self.steps == diagnostics.next_remembered(steps):
                diagnostics.remember(state, plan.algorithm.weights(state)[0])
            self._move_to(self.steps)
        return carry

    def _move_to(self, steps: int) -> None:
        self.steps = steps
        self._next_pause = diagnostics.next_remembered(steps)

    def _encode(self, batch: Batch, encoder: Encoder) -> Batch:
        observations, next_observations = _observations(batch, encoder)
        (phi, clipped), (phi_next, next_clipped) = encoder.encode(observations), encoder.encode(next_observations)
        if clipped:  # those that stood in for an ignored obs_next were counted twice
            clipped -= encoder.encode(observations[batch.outcomes[:, TERMINATED] != 0])[1]
        self.state["stats"][diagnostics.CLIPPED] += clipped + next_clipped
        return Batch(phi, phi_next, batch.outcomes)

    def _roll_back(self) -> None:
        base, steps, since = self._rollback.take()
        self._move_to(steps)
        self.state = self.plan.new_state() if base is None else base
        for batch, carry in since:
            self._apply(batch, carry)


def reserved_bytes(plan: ResolvedSettings) -> int:
    """The memory of a model without streams: its state, the copy to roll back to, and the batches since."""
    return OBJECT_BYTES + plan.settings_bytes + 2 * plan.state_bytes + Rollback.held_bytes(plan.state_bytes)


def diverged() -> TdserveError:
    detail = "the learner's numbers would overflow, so nothing was changed; use smaller steps, and reset the session"
    return Diverged("diverged", detail)


def check_observations(encoder: Encoder, observations: Floats, name: str) -> None:
    """`name` may hold "{row}"."""
    try:
        encoder.check(observations, "")
    except TdserveError as error:
        error.field = name.format(row=str(error.field)[1:].partition("]")[0])
        raise


def _observations(batch: Batch, encoder: Encoder) -> tuple[Floats, Floats]:
    """obs and obs_next as tables. Where obs_next is ignored, obs stands in for it."""
    observations, following = (rows.values.reshape(-1, encoder.inputs) for rows in (batch.phi, batch.phi_next))
    terminated = batch.outcomes[:, TERMINATED, None]
    return observations, np.where(terminated, observations, following) if terminated.any() else following
