"""A learner's state, and the one way that it changes: a batch, applied whole or not at all."""

from collections.abc import Sequence

import numpy as np

from tdserve.learning import diagnostics
from tdserve.learning.algorithms.base import NotFiniteError, State
from tdserve.learning.batch import TERMINATED, Batch
from tdserve.learning.encoders import Encoder
from tdserve.learning.jit import Floats
from tdserve.learning.plan import Plan
from tdserve.learning.rollback import Rollback
from tdserve.learning.streams import FRESH, MAX_STREAMS, RESEND_WINDOW, STREAM_BYTES, Carry, Streams
from tdserve_client.errors import TdserveError

PIECE_ROWS, PIECE_ENTRIES = 2**14, 2**20  # a long batch is encoded and learned in pieces of at most this size
OBJECT_BYTES = 12 * 1024  # a model's size in memory without its arrays


class Model:
    def __init__(self, plan: Plan, state: State | None = None, steps: int = 0, streams: Streams | None = None) -> None:
        self.plan = plan
        self.streams = Streams() if streams is None else streams
        self.restore(state, steps)

    def restore(self, state: State | None, steps: int) -> None:
        """Take this state, or that of a new learner. The streams stay as they are."""
        self.state = self.plan.new_state() if state is None else state
        self.steps = steps
        self._rollback = Rollback(self.plan.state_bytes, is_new=state is None)
        self._solved: tuple[int, Floats | None] = (-1, None)

    def reset(self) -> None:
        self.restore(None, 0)
        self.streams.end_episodes()

    def replan(self, plan: Plan) -> None:
        """Go on under changed settings."""
        plan.algorithm.adopt(self.state, self.plan.algorithm)
        self.plan = plan
        self.restore(self.state if self.steps else None, self.steps)

    def learn(self, batch: Batch, stream: str, digests: Sequence[int] = ()) -> Floats:
        """Return each row's value and TD error. `digests` identify the numbered messages that made up the batch."""
        plan = self.plan
        checked_late = plan.algorithm.checks_dense_input and not (batch.phi.is_sparse or plan.encoder)
        if not checked_late:
            self._check(batch)
        carry = self.carry(stream)
        self._rollback.prepare(self.state, self.steps)
        try:
            predictions, new_carry = self._apply(batch, carry)
        except BaseException as failure:  # an interrupt too, so that the batch is never half applied
            self._roll_back()
            if not isinstance(failure, NotFiniteError):
                raise
            self._check(batch)
            raise diverged() from None
        self._rollback.record(batch, carry, self._row_work(batch, carry))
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
                    self._solved = self.steps, self.plan.algorithm.solve(self.state, self.steps)
            except NotFiniteError:
                raise diverged() from None
        return self._solved[1]

    def solve_work(self) -> float:
        """About how many multiply-adds `fresh_theta` would take now."""
        return 0 if self._solved[0] == self.steps else self.plan.algorithm.solve_work()

    def work(self, batch: Batch, stream: str) -> float:
        """About how many multiply-adds `learn` would take."""
        plan = self.plan
        remembers = diagnostics.next_remembered(self.steps) <= self.steps + len(batch)
        copies = self._rollback.is_due()
        return self._row_work(batch, self.carry(stream)) + (remembers + copies) * plan.state_bytes

    @property
    def nbytes(self) -> int:
        return reserved_bytes(self.plan) + self.streams.nbytes

    def growth(self, batch: Batch, stream: str, numbered: int) -> int:
        """At most how much `nbytes` grows by learning this batch, made of so many numbered messages."""
        plan, known = self.plan, self.streams.get(stream)
        growth = STREAM_BYTES if known is None and len(self.streams) < MAX_STREAMS else 0
        if numbered:
            growth += 8 * min(numbered, RESEND_WINDOW - (len(known.digests) if known else 0))
        if plan.settings.trace_decay:
            room = plan.features - (len(known.carry.trace_values) if known else 0)
            growth += 12 * min(room, len(batch) * plan.encoder.active if plan.encoder else len(batch.phi.values))
        return growth

    def _row_work(self, batch: Batch, carry: Carry) -> float:
        plan = self.plan
        if plan.encoder is None:
            return plan.algorithm.work(len(batch), batch.entries, batch.phi.is_sparse, self.steps, carry)
        entries = 2 * len(batch) * plan.encoder.active
        return plan.algorithm.work(len(batch), entries, True, self.steps, carry) + 100 * entries

    def _check(self, batch: Batch) -> None:
        batch.check(self.plan.layout)
        if encoder := self.plan.encoder:
            for field, observations in zip(("obs", "obs_next"), _observations(batch, encoder), strict=True):
                check_observations(encoder, observations, batch.naming.replace("{field}", field))

    def _apply(self, batch: Batch, carry: Carry) -> tuple[Floats, Carry]:
        """Learn in pieces that end wherever upkeep is due."""
        plan, state, algorithm, count = self.plan, self.state, self.plan.algorithm, len(batch.outcomes)
        predictions = np.empty((count, 2))
        carry = Carry(carry.scalars.copy(), carry.trace_indices, carry.trace_values)
        row_entries = 2 * plan.encoder.active if plan.encoder else batch.entries // (count or 1)
        most = min(PIECE_ROWS, PIECE_ENTRIES // (row_entries + 1) + 1)
        done = 0
        while done < count:
            steps = self.steps
            upkeep, remembered = algorithm.next_upkeep(steps), diagnostics.next_remembered(steps)
            size = min(count - done, most, upkeep - steps, remembered - steps)
            piece, results = batch.part(done, done + size, plan.layout.width), predictions[done : done + size]
            if plan.encoder:
                piece = self._encode(piece, plan.encoder)
            carry = algorithm.learn(state, piece, steps, carry, results)
            diagnostics.observe(state, piece, results, steps, carry.scalars, plan.theta0)
            done, self.steps = done + size, steps + size
            if self.steps == upkeep:
                with np.errstate(all="ignore"):
                    algorithm.upkeep(state, upkeep)
            if self.steps == remembered:
                diagnostics.remember(state, algorithm.theta(state))
        return predictions, carry

    def _encode(self, batch: Batch, encoder: Encoder) -> Batch:
        observations, next_observations = _observations(batch, encoder)
        (phi, clipped), (phi_next, next_clipped) = encoder.encode(observations), encoder.encode(next_observations)
        if clipped:  # those that stood in for an ignored obs_next were counted twice
            clipped -= encoder.encode(observations[batch.outcomes[:, TERMINATED] != 0])[1]
        self.state["stats"][diagnostics.CLIPPED] += clipped + next_clipped
        return Batch(phi, phi_next, batch.outcomes)

    def _roll_back(self) -> None:
        base, self.steps, since = self._rollback.take()
        self.state = self.plan.new_state() if base is None else base
        for batch, carry in since:
            self._apply(batch, carry)


def reserved_bytes(plan: Plan) -> int:
    """The memory of a model without streams: its state, the copy to roll back to, and the batches since."""
    settings = 100 * len(plan.feature_names or ()) + 48 * len(plan.theta0)
    return OBJECT_BYTES + settings + 2 * plan.state_bytes + Rollback.held_bytes(plan.state_bytes)


def diverged() -> TdserveError:
    detail = "the learner's numbers would overflow, so nothing was changed; use smaller steps, and reset the session"
    return TdserveError(409, "diverged", detail)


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
