"""The arrays of a session and of each of its streams.

Those with an axis for the features are stored flat. They leave out the calendar until the first time arrives.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.kernels.jit import Floats, Ints, aligned_zeros
from tdserve.learning.model.arrays import ArraySpec, Specs, State
from tdserve.learning.signals import blend, features, solves, tracking
from tdserve.learning.signals.clock import CLOCK
from tdserve.learning.signals.records import Records, floats_in
from tdserve.learning.signals.screening.records import SIGNAL

# The shared fits cost the cube of the signals to solve, and signals times predictions at each reading. Past either of
# these the small fits, which pick their inputs, are left to themselves.
MOST_SHARED_SIGNALS, MOST_SHARED_PAIRS = 300, 2**16
Shapes = dict[str, tuple[int, ...]]


class Session(NamedTuple):
    """Views of a session's arrays. What each prediction has is by target, then horizon."""

    tally: Records
    losses: Floats
    chosen: Ints  # the small fits' features
    small_weights: Floats
    shared_weights: Floats
    rows: Floats  # that wait to be added to the sums, with their traces, offsets and TD errors
    traces: Floats
    offsets: Floats
    td_errors: Floats
    curves: Floats
    recent: Floats
    products: Floats
    returns: Floats


class Stream(NamedTuple):
    clock: Records
    signals: Records
    averages: Floats
    forecasts: Floats
    trace: Floats


class Layout:
    def __init__(self, signals: int, targets: Sequence[int], horizons: Sequence[float]) -> None:
        self.signals, self.targets, self.horizons = signals, np.array(targets, np.int32), np.array(horizons, np.float64)
        self.gammas = 1 - 1 / self.horizons
        self.grid = len(targets), len(horizons)
        self.narrow, self.wide = features.width(signals, timed=False), features.width(signals, timed=True)
        shares = signals <= MOST_SHARED_SIGNALS and signals * math.prod(self.grid) <= MOST_SHARED_PAIRS
        self.shared_fits = solves.SHARED_FITS if shares else 0
        self.capacity = 64 if signals <= 128 else 256  # waiting rows; a larger matrix needs more to repay a pass
        self.workspace_bytes = 8 * self.wide * (self.wide + math.prod(self.grid)) * (4 if shares else 1) + 2**24

    def session_specs(self) -> Specs:
        targets, horizons = self.grid
        by_row = ArraySpec((self.capacity, horizons, targets))
        return {
            "tally": ArraySpec((floats_in(tracking.TALLY),)),
            "losses": ArraySpec((*self.grid, blend.LOSSES)),
            "chosen": ArraySpec((*self.grid, solves.MOST_CHOSEN), np.int32),
            "small_weights": ArraySpec((*self.grid, solves.SMALL_FITS, solves.MOST_CHOSEN)),
            "offsets": by_row,
            "td_errors": by_row,
            "curves": ArraySpec((tracking.POINTS, *self.grid, len(tracking.CURVES)), has_gaps=True),
            "recent": ArraySpec((tracking.RECENT, targets, tracking.PREDICTED + horizons), has_gaps=True),
        } | {name: ArraySpec((math.prod(shape),), grows=True) for name, shape in self._shapes(self.wide).items()}

    def stream_specs(self) -> Specs:
        return {
            "clock": ArraySpec((floats_in(CLOCK),)),
            "signals": ArraySpec((self.signals * floats_in(SIGNAL),)),
            "averages": ArraySpec((self.signals, features.KEPT)),
            "forecasts": ArraySpec((*self.grid, 2, blend.FORECASTS)),
            "trace": ArraySpec((len(self.horizons) * self.wide,), grows=True),
        }

    def session(self, state: State) -> Session:
        """Raises ValueError if the arrays' lengths disagree."""
        width = self.wide if len(state["products"]) == self.wide**2 else self.narrow
        shaped = {name: state[name].reshape(shape) for name, shape in self._shapes(width).items()}
        views: dict[str, Any] = state | shaped | {"tally": state["tally"].view(tracking.TALLY)}
        return Session(**views)

    def stream(self, state: State, width: int) -> Stream:
        horizons = len(self.horizons)
        if len(state["trace"]) != horizons * width:
            state["trace"] = _widened(state["trace"].reshape(horizons, -1), (horizons, width))
        clock, signals, trace = state["clock"].view(CLOCK), state["signals"].view(SIGNAL), state["trace"]
        return Stream(clock, signals, state["averages"], state["forecasts"], trace.reshape(horizons, width))

    def widen(self, state: State, before: int, after: int) -> None:
        old = self._shapes(before)
        state |= {name: _widened(state[name].reshape(old[name]), new) for name, new in self._shapes(after).items()}

    def _shapes(self, width: int) -> Shapes:
        return {
            "shared_weights": (*self.grid, self.shared_fits, width),
            "rows": (self.capacity, width),
            "traces": (self.capacity, len(self.horizons), width),
            "products": (width, width),
            "returns": (*self.grid, width),
        }


def _widened(array: Floats, shape: tuple[int, ...]) -> NDArray[Any]:
    wider = aligned_zeros(shape)
    wider[tuple(map(slice, array.shape))] = array
    return wider.reshape(-1)
