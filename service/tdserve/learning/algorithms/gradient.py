"""The methods that take O(k) time and memory a step. Their rules are in `gradient_rules`."""

import math
import threading
from functools import partial
from typing import Any

import numpy as np

from tdserve.learning.algorithms import gradient_kernel, guard
from tdserve.learning.algorithms import gradient_rules as rules
from tdserve.learning.algorithms import working_set as ws
from tdserve.learning.algorithms.base import Algorithm, Carry, Method, NotFiniteError, Task
from tdserve.learning.algorithms.stepping import Periodic, schedule
from tdserve.learning.kernels.jit import Floats, Ints, aligned_zeros
from tdserve.learning.model.arrays import ArraySpec, State, zeros
from tdserve_client.batch import NO_INDICES, Batch
from tdserve_client.errors import InvalidInput

KEPT_SLOTS = 2048  # a working set up to this size uses its thread's scratch space


def noise_span(features: int) -> float:
    """How many standard deviations the largest of so many noise terms stays within, in about 99 runs of 100."""
    return math.sqrt(2 * math.log(200 * features))


def _new_scratch(slots: int) -> tuple[Floats, Ints]:
    slots = (slots // 16 + 1) * 16 + 8  # an odd number of cache lines, so that the rows fall in different cache sets
    return aligned_zeros((ws.WORK_ROWS, slots)), np.empty(slots, np.int32)


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.arrays = _new_scratch(KEPT_SLOTS)


_scratch = _Scratch()


class Gradient(Periodic):
    checks_dense_input = True

    def __init__(self, task: Task, rule: int, dual: bool = False) -> None:
        super().__init__(task)
        settings = task.settings
        if rule == rules.TRUE_ONLINE and settings.alpha in (None, "auto"):
            raise InvalidInput("missing_field", "true-online-td has no automatic step: give alpha", "alpha")
        self.tuning = gradient_kernel.Tuning(
            rule,
            *schedule(settings.alpha),
            *schedule(settings.beta),
            decay=settings.trace_decay or 0.0,
            w_decay=1.0 if rule == rules.GTD or settings.w_decay == "auto" else float(settings.w_decay or 0),
            guarded=settings.w_decay == "auto",
            eta=settings.eta if isinstance(settings.eta, float) else 0.0,
            tau=noise_span(task.features) if settings.eta == "auto" else 0.0,
            dual=dual,
        )
        self._settings = np.array(self.tuning, np.float64)
        self.arrays = {name: ArraySpec(shape) for name, shape in self.shapes().items()}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        tuning = self.tuning
        needs = {
            ws.DUAL: tuning.dual,
            ws.THRESHOLD: tuning.tau,
            ws.SEEN: not tuning.alpha,
            ws.ERA: tuning.w_decay,
            ws.PAID: self.task.settings.eta is not None,
            ws.W: self.task.settings.beta is not None,
            ws.THETA: True,
        }
        last = max(field for field, needed in needs.items() if needed)
        # A growing scale shrinks what automatic steps added to the weights they began with: theta0, or else `began`.
        return {
            "table": (self.features, last + 1),
            "totals": (guard.GUARDED_TOTALS if tuning.guarded else ws.TOTALS,),
            **({"began": (self.features,)} if self.task.made_automatic else {}),
        }

    def start(self, state: State) -> None:
        table = state["table"]
        state["totals"][ws.W_SCALE] = 1.0
        if len(self.task.theta0):
            table[:, ws.THETA] = self.task.theta0
            table[:, ws.DUAL :] = self.task.theta0[:, None]
            if "began" in state:
                state["began"][:] = self.task.theta0
        if self.task.unit_scale and not self.tuning.alpha:
            table[:, ws.SCALE] = table[:, ws.TOP] = self.task.unit_scale()

    def learn(self, state: State, batch: Batch, steps: int, carry: Carry, predictions: Floats) -> Carry:
        slots = self.features
        if slots > KEPT_SLOTS and batch.phi.is_sparse:
            slots = min(slots, batch.entries + len(carry.trace_indices))
        work, features = _scratch.arrays if slots <= KEPT_SLOTS else _new_scratch(slots)
        began = state.get("began", self.task.theta0)
        size = gradient_kernel.learn(
            *batch.arrays(), steps, self._settings, began, state["table"], state["totals"], carry.scalars,
            carry.trace_indices, carry.trace_values, work, features, predictions,
        )  # fmt: skip
        if size == gradient_kernel.FAILED:
            raise NotFiniteError
        if not self.tuning.decay:
            return carry
        kept = work[ws.TRACE, :size].nonzero()[0]
        return Carry(carry.scalars, features[kept], work[ws.TRACE, kept])

    def next_upkeep(self, steps: int) -> int:
        period = max(4 * self.features, 2**16) if self.tuning.eta else 2**62
        return (steps // period + 1) * period

    def upkeep(self, state: State, steps: int) -> None:
        """Let every feature pay what it owes, so that the total penalty stays small and its differences exact."""
        table = state["table"]
        if not state["totals"][ws.PENALTY]:
            return
        for field in (ws.THETA, ws.THRESHOLD) if self.tuning.dual else (ws.THETA,):
            table[:, field] = self._read(state, field)
        table[:, ws.PAID] = state["totals"][ws.PENALTY] = 0.0

    def theta(self, state: State, indices: Ints | None = None) -> Floats:
        return self._read(state, ws.THETA, indices)

    def expose(self, state: State, steps: int, reward: int) -> dict[str, Floats]:
        fields = {"y": ws.DUAL, "threshold": ws.THRESHOLD} if self.tuning.dual else {}
        if self.task.settings.beta is not None:
            fields["u" if self.tuning.rule == rules.GTD else "w"] = ws.W
        return {name: self._read(state, field) for name, field in fields.items()}

    def adopt(self, earlier: Algorithm, state: State, rewards: list[int]) -> State:
        assert isinstance(earlier, Gradient)
        state = {name: state[name].copy() for name in earlier.arrays}
        earlier.upkeep(state, 0)
        old, fresh = state["table"], zeros(self.arrays)
        self.start(fresh)
        table = state["table"] = fresh["table"]
        switched = (earlier.task.settings.alpha == "auto") != (self.task.settings.alpha == "auto")
        shared = min(old.shape[1], table.shape[1], ws.SCALE if switched else old.shape[1])
        table[:, :shared] = old[:, :shared]
        if switched:  # scales and dual averaging start again, from the weights as they are
            if self.tuning.tau and not self.tuning.dual and old.shape[1] > ws.THRESHOLD:
                table[:, ws.THRESHOLD] = old[:, ws.THRESHOLD]
            table[:, ws.DUAL :] = table[:, ws.THETA, None]
            state["totals"][ws.LOADS] = 0
        began = state.pop("began", fresh.get("began"))
        if self.task.made_automatic and began is not None:
            state["began"] = table[:, ws.THETA].copy() if switched else began
        return state

    def _read(self, state: State, field: int, indices: Ints | None = None) -> Floats:
        out = np.empty(self.features if indices is None else len(indices))
        chosen = NO_INDICES if indices is None else indices
        gradient_kernel.read(self._settings, state["table"], state["totals"], chosen, field, *_scratch.arrays, out)
        return out


def _method(name: str, rule: int, summary: str, citation: str, dual: bool = False, **defaults: Any) -> Method:
    steps = {"alpha": "auto", "beta": "auto"} if rule in (rules.GTD, rules.GTD2, rules.TDC) else {"alpha": "auto"}
    build = partial(Gradient, rule=rule, dual=dual)
    return Method(name, summary, citation, build, {**steps, **defaults, "theta0": None})


MEYER = "Meyer, Shen, Diepold, l1 Regularized Gradient Temporal-Difference Learning"
METHODS = (
    _method("td", rules.TD, "TD(lambda); may diverge off-policy", "Sutton 1988", trace_decay=0.0),
    _method("gtd", rules.GTD, "Gradient descent on the expected TD update's norm", "Sutton, Szepesvari, Maei 2008"),
    _method("gtd2", rules.GTD2, "Descent on the projected Bellman error", "Sutton et al. 2009", trace_decay=0.0),
    _method("tdc", rules.TDC, "TD with a gradient correction", "Sutton et al. 2009; Maei 2011", trace_decay=0.0),
    _method("gtd-ist", rules.GTD, "GTD with a soft threshold after each step", MEYER, eta="auto"),
    _method("gtd2-ist", rules.GTD2, "GTD2 with a soft threshold after each step", MEYER, eta="auto"),
    _method("tdc-ist", rules.TDC, "TDC with a soft threshold after each step", MEYER, eta="auto"),
    _method("l1td", rules.TD, "TD with a soft threshold after each step", "Painter-Wakefield, Parr 2012", eta="auto"),
    _method(
        "tdc-rda", rules.TDC, "TDC with dual averaging, which leaves useless weights at exactly zero",
        "Sutton et al. 2009; Xiao 2010", dual=True, eta="auto", w_decay=0.0,
    ),
    _method("tdrc", rules.TDC, "TDC whose correction decays", "Ghiassian et al. 2020", trace_decay=0.0, w_decay=1.0),
    _method("etd", rules.ETD, "Emphatic TD(lambda)", "Sutton, Mahmood, White 2016", trace_decay=0.0),
    _method(
        "true-online-td", rules.TRUE_ONLINE, "TD(lambda) that matches the online forward view; needs alpha",
        "van Seijen, Sutton 2014", alpha=None, trace_decay=0.0,
    ),
)  # fmt: skip
