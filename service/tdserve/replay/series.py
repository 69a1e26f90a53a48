"""Running quantities over rows that arrive in chunks. Each value depends on its own row and earlier ones only."""

import numpy as np
from scipy.signal import lfilter

from tdserve.learning.kernels.jit import Floats


class DecayingSum:
    """s[t] = decay * s[t-1] + x[t], down the rows."""

    def __init__(self, decay: float) -> None:
        self._decay = decay
        self._state: Floats | None = None

    def __call__(self, rows: Floats) -> Floats:
        if self._state is None:
            self._state = np.zeros((1, *rows.shape[1:]))
        sums: Floats
        sums, self._state = lfilter([1.0], [1.0, -self._decay], rows, axis=0, zi=self._state)
        return sums


class Previous:
    """The row before each row. The very first gets `start`."""

    def __init__(self, start: float) -> None:
        self._last: Floats | float = start

    def __call__(self, rows: Floats) -> Floats:
        earlier = np.empty_like(rows)
        earlier[0], earlier[1:] = self._last, rows[:-1]
        self._last = rows[-1].copy()
        return earlier


class Hold:
    """Fills each NaN with the last number in its column. Those before the column's first number stay."""

    def __init__(self) -> None:
        self._last: Floats | float = np.nan

    def __call__(self, rows: Floats) -> Floats:
        missing = np.isnan(rows)
        if missing.any():
            with_last = np.insert(rows, 0, self._last, axis=0)
            sources = np.maximum.accumulate(np.where(missing, 0, np.indices(rows.shape)[0] + 1), axis=0)
            rows = np.take_along_axis(with_last, sources, axis=0)
        self._last = rows[-1].copy()
        return rows


class Signals:
    """Follows columns of numbers. After `advance`, each attribute has a row for each row given.

    All but `held` are built from changes, so they ignore a column's offset and are exactly zero while it is constant.
    """

    held: Floats  # the values, with gaps filled
    changes: Floats  # since the row before
    above_mean: Floats  # the value less its running mean
    above_averages: list[Floats]  # the value less its moving average, for each decay

    def __init__(self, decays: tuple[float, ...]) -> None:
        self._hold, self._previous = Hold(), Previous(np.nan)
        self._count, self._weighted_changes = DecayingSum(1), DecayingSum(1)
        self._sums = {decay: DecayingSum(decay) for decay in decays}

    def advance(self, values: Floats) -> None:
        self.held = self._hold(values)
        self.changes = np.nan_to_num(self.held - self._previous(self.held))
        # A change lifts the value above each of the rows before it.
        count = np.maximum(self._count(1.0 - np.isnan(self.held)), 1)
        self.above_mean = self._weighted_changes(self.changes * (count - 1)) / count
        self.above_averages = [decay * total(self.changes) for decay, total in self._sums.items()]


class Average:
    """The mean of the rows so far, weighted to remember about `memory` of them."""

    def __init__(self, memory: float) -> None:
        self._total, self._weight = DecayingSum(1 - 1 / memory), DecayingSum(1 - 1 / memory)

    def __call__(self, rows: Floats) -> Floats:
        return self._total(rows) / self._weight(np.ones((len(rows), 1)))
