"""Blends several forecasts by how well each has done so far. The first is persistence, which the others must beat."""

import numpy as np

from tdserve.learning.kernels.jit import Floats
from tdserve.replay.features import Flags
from tdserve.replay.series import Average, DecayingSum, Previous

# Memories, in horizons of 1 / (1 - gamma) rows.
SHORTEST_HORIZON = 10
LATEST, RECENT, RECORD = 3, 10, 50
# A forecast's weight is exp(-penalty). These weigh the penalty's three terms.
RECORD_WEIGHT, ALARM_WEIGHT, HEAD_START = 10, 5, 50
WORST_RATIO = 2  # one bad stretch, such as a learner's first rows or a glitch, counts as no worse than this


class Blend:
    def __init__(self, gamma: float) -> None:
        self._gamma = gamma
        self._horizon = max(1 / (1 - gamma), SHORTEST_HORIZON)
        self._previous, self._errors = Previous(0.0), DecayingSum(gamma)
        self._latest, self._recent, self._record = (Average(n * self._horizon) for n in (LATEST, RECENT, RECORD))
        self._rows = DecayingSum(1)

    def __call__(self, changes: Floats, forecasts: Floats, ready: Flags) -> Floats:
        """The blend for each row. Forecasts, one a column, are of the return less the target's current value."""
        penalties = np.where(ready, self._penalties(changes, forecasts), np.inf)
        weights = np.exp(penalties.min(axis=1, keepdims=True) - penalties)
        blended: Floats = (weights * forecasts).sum(axis=1) / weights.sum(axis=1)
        return blended

    def _penalties(self, changes: Floats, forecasts: Floats) -> Floats:
        # A forecast's true error is the discounted sum of the TD errors after it. The sum of those before it has the
        # same mean square, and is known now.
        td_errors = changes[:, None] + self._gamma * forecasts - self._previous(forecasts)
        losses = self._errors(td_errors) ** 2 + np.finfo(float).tiny
        recent, latest = np.log(self._recent(losses)), np.log(self._latest(losses))

        behind_best = np.minimum(recent - recent.min(axis=1, keepdims=True), np.log(WORST_RATIO))
        behind_persistence = np.maximum(latest - latest[:, :1], 0)
        penalties: Floats = RECORD_WEIGHT * self._record(behind_best) + ALARM_WEIGHT * behind_persistence
        # Over the first few horizons a good record is mostly luck.
        penalties[:, 0] -= HEAD_START * self._horizon / self._rows(np.ones(len(changes)))
        return penalties
