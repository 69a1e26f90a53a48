"""The state of the O(k) methods, and the calls of their kernels."""

import threading
from typing import Any, NamedTuple

import numpy as np

from tdserve.learning.algorithms.base import Algorithm, Carry, NotFiniteError, Task
from tdserve.learning.algorithms.gradient import guard, many_rewards, one_reward, rules
from tdserve.learning.algorithms.gradient import working_set as ws
from tdserve.learning.algorithms.stepping import noise_span, schedule
from tdserve.learning.kernels.jit import Floats, Ints, aligned_zeros
from tdserve.learning.kernels.rows import PENDING
from tdserve.learning.model.arrays import ArraySpec, State, zeros
from tdserve_client.batch import NO_INDICES, Batch, Rows
from tdserve_client.errors import InvalidInput

KEPT_SLOTS = 8192  # a working set up to this size uses its thread's scratch space
FEW_REWARDS = 16  # up to here, padding and more pending steps would take more memory than the weights


def _new_scratch(slots: int) -> tuple[Floats, Ints]:
    slots = (slots // 16 + 1) * 16 + 8  # an odd number of cache lines, so that the rows fall in different cache sets
    return aligned_zeros((ws.WORK_ROWS, slots)), np.empty(slots, np.int32)


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.arrays = _new_scratch(KEPT_SLOTS)


_scratch = _Scratch()


class Rules(NamedTuple):
    """A method's rule without a trace, and with one."""

    one_step: int
    traced: int | None = None
    emphatic: bool = False


_FALLBACKS = {rules.TDC_IST: rules.GTD2_IST, rules.TDC: rules.GTD2, rules.TDC_RDA: rules.GTD2_RDA}  # for the guard


class Gradient(Algorithm):
    """`table` and `totals` are laid out in `working_set`.

    A growing scale shrinks what automatic steps added to the weights they began with: theta0, or else `began`.
    """

    checks_dense_input = True
    _kernel = staticmethod(one_reward.learn)

    def __init__(self, task: Task, forms: Rules) -> None:
        super().__init__(task)
        settings, k = task.settings, task.features
        rule = forms.traced if forms.traced and (settings.trace_decay or task.rewards > 1) else forms.one_step
        if rule == rules.TRUE_ONLINE_TD and settings.alpha in (None, "auto"):
            raise InvalidInput("missing_field", "true-online-td has no automatic step: give alpha", "alpha")
        guarded = settings.w_decay == "auto"
        self.tuning = tuning = ws.Tuning(
            rule,
            _FALLBACKS[rule] if guarded else rule,
            *schedule(settings.alpha),
            *schedule(settings.beta),
            trace_decay=settings.trace_decay or 0.0,
            emphatic=forms.emphatic,
            w_decay=1.0 if rule == rules.GTD_IST or guarded else float(settings.w_decay or 0),
            eta=settings.eta if isinstance(settings.eta, float) else 0.0,
            tau=noise_span(k) if settings.eta == "auto" else 0.0,
        )
        self._tuning, self._dual = np.array(tuning, np.float64), rule == rules.TDC_RDA
        self._traced = tuning.trace_decay > 0
        self._theta0 = np.tile(task.theta0.reshape(-1, k), (task.rewards, 1))
        self._settling_period = max(4 * k, 2**16) if tuning.eta else 2**62
        needs = {
            ws.DUAL: self._dual,
            ws.THRESHOLD: tuning.tau,
            ws.SEEN: not tuning.alpha,
            ws.ERA: tuning.w_decay,
            ws.PAID: settings.eta is not None,
            ws.W: settings.beta is not None,
            ws.THETA: True,
        }
        self.arrays = {
            "table": ArraySpec((k, 1 + max(field for field, needed in needs.items() if needed))),
            "totals": ArraySpec((guard.GUARDED_TOTALS if guarded else ws.TOTALS,)),
            **({"began": ArraySpec((task.rewards, k), reward_axis=0)} if task.made_automatic else {}),
        }
        self.workspace_bytes = 8 * (ws.WORK_ROWS + 4) * k if k > KEPT_SLOTS else 0  # a working set of every feature

    def start(self, state: State) -> None:
        table = state["table"]
        state["totals"][ws.W_SCALE] = 1.0
        if len(self._theta0):
            self._set_weights(state, self._theta0)
            table[:, ws.DUAL :] = table[:, ws.THETA, None]
            if "began" in state:
                state["began"][:] = self._theta0
        if self.task.unit_scale and not self.tuning.alpha:
            table[:, ws.SCALE] = table[:, ws.TOP] = self.task.unit_scale()

    def update(self, state: State, batch: Batch, steps: int, carry: Carry, predictions: Floats, *more: Any) -> Carry:
        """`more` are a subclass's further arguments to its kernel."""
        (values, indptr, indices), (next_values, next_indptr, next_indices) = batch.phi, batch.phi_next
        scalars, trace_indices, trace_values = carry
        slots = self.features
        if slots > KEPT_SLOTS and len(indptr):
            slots = min(slots, batch.entries + len(trace_indices))
        work, features = _scratch.arrays if slots <= KEPT_SLOTS else _new_scratch(slots)
        size = self._kernel(
            values, indptr, indices, next_values, next_indptr, next_indices, batch.outcomes, steps, self._tuning,
            state.get("began", self._theta0), state["table"], state["totals"], scalars, trace_indices, trace_values,
            work, features, predictions, *more,
        )  # fmt: skip
        if size < 0:
            raise NotFiniteError
        if len(indptr) and steps % self._settling_period + len(predictions) >= self._settling_period:
            self._settle(state)
        if not self._traced:
            return carry
        kept = work[ws.TRACE, :size].nonzero()[0]
        return Carry(scalars, features.take(kept), work[ws.TRACE].take(kept))

    def weights(self, state: State, indices: Ints | None = None) -> Floats:
        return self._read(state, ws.THETA, indices)

    def expose(self, state: State, steps: int, reward: int) -> dict[str, Floats]:
        fields = {"y": ws.DUAL, "threshold": ws.THRESHOLD} if self._dual else {}
        if self.task.settings.beta is not None:
            fields["u" if self.tuning.rule == rules.GTD_IST else "w"] = ws.W
        return {name: self._read(state, field)[0] for name, field in fields.items()}

    def adopt(self, earlier: Algorithm, state: State, rewards: list[int]) -> State:
        assert isinstance(earlier, Gradient)
        theta, adopted = earlier.weights(state)[rewards], zeros(self.arrays)
        self.start(adopted)
        adopted["totals"], old, table = state["totals"].copy(), state["table"].copy(), adopted["table"]
        earlier._settle({"table": old, "totals": adopted["totals"]})
        switched = bool(earlier.tuning.alpha) != bool(self.tuning.alpha)
        shared = min(old.shape[1], table.shape[1], ws.SCALE if switched else old.shape[1])
        table[:, :shared] = old[:, :shared]
        self._set_weights(adopted, theta)
        if switched:  # scales and dual averaging start again, from the weights as they are
            if self.tuning.tau and not self._dual and old.shape[1] > ws.THRESHOLD:
                table[:, ws.THRESHOLD] = old[:, ws.THRESHOLD]
            table[:, ws.DUAL :] = table[:, ws.THETA, None]
            adopted["totals"][ws.LOADS] = 0
        if "began" in adopted and (switched or "began" in state):
            adopted["began"][:] = theta if switched else state["began"][rewards]
        return adopted

    def _set_weights(self, state: State, theta: Floats) -> None:
        state["table"][:, ws.THETA] = theta[0]

    def _settle(self, state: State) -> None:
        """Let every feature pay what it owes, so that the total penalty stays small and its differences exact."""
        table = state["table"]
        if state["totals"][ws.PENALTY]:
            for field in (ws.THETA, ws.THRESHOLD) if self._dual else (ws.THETA,):
                table[:, field] = self._read(state, field)[0]
            table[:, ws.PAID] = state["totals"][ws.PENALTY] = 0.0

    def _read(self, state: State, field: int, indices: Ints | None = None) -> Floats:
        out = np.empty((1, self.features if indices is None else len(indices)))
        chosen = NO_INDICES if indices is None else indices
        one_reward.read(self._tuning, state["table"], state["totals"], *_scratch.arrays, chosen, field, out)
        return out


class ManyRewards(Gradient):
    """The weights are not in the table, but in the arrays of `many_rewards.Weights`."""

    _kernel = staticmethod(many_rewards.learn)  # type: ignore[assignment]

    def __init__(self, task: Task, forms: Rules) -> None:
        super().__init__(task, forms)
        self._width, self._depth = task.rewards, PENDING
        if task.rewards > FEW_REWARDS:  # rows fill whole cache lines, and are fetched half as often
            self._width, self._depth = task.rewards + -task.rewards % ws.LANES, 2 * PENDING
        self.arrays |= {
            "theta": ArraySpec((task.features, self._width)),
            "pending_directions": ArraySpec((task.features, self._depth)),
            "pending_deltas": ArraySpec((self._depth, self._width)),
            "pending_features": ArraySpec((task.features,), np.int32),
            "pending_counts": ArraySpec((2,), np.int32),
        }
        self.workspace_bytes += 2 * self.arrays["theta"].nbytes  # to read all the weights

    def update(self, state: State, batch: Batch, steps: int, carry: Carry, predictions: Floats, *_: Any) -> Carry:
        listed, scratch = (
            (state["pending_features"], state["pending_counts"]),
            np.empty((2, self._width + self._depth)),
        )
        return super().update(state, batch, steps, carry, predictions, batch.rewards, *_parts(state), *listed, scratch)

    def weights(self, state: State, indices: Ints | None = None) -> Floats:
        (theta, directions, deltas), chosen = _parts(state), slice(None) if indices is None else indices
        weights: Floats = directions[chosen] @ deltas
        weights += theta[chosen]
        return weights.T[: self.task.rewards]

    def values(self, state: State, rows: Rows) -> Floats:
        rows = rows.as_sparse(self.features)
        out = np.empty((len(rows.indptr) - 1, self._width))
        many_rewards.predict(*rows, *_parts(state), np.empty(self._depth), out)
        return out[:, : self.task.rewards]

    def check(self, state: State, carries: list[Carry]) -> None:
        steps, count = state["pending_counts"]
        directions, listed = state["pending_directions"], np.sort(state["pending_features"][:count])
        is_whole = count == len(listed) and np.array_equal(listed, np.flatnonzero(directions.any(1)))
        if not (is_whole and 0 <= steps < self._depth) or directions[:, steps:].any():
            raise ValueError("its pending steps do not match their features")

    def _set_weights(self, state: State, theta: Floats) -> None:
        state["theta"][:, : len(theta)] = theta.T


def _parts(state: State) -> tuple[Floats, Floats, Floats]:
    return state["theta"], state["pending_directions"], state["pending_deltas"]
