"""Predicts the discounted average of the target's future, G[t] = (1 - gamma) sum gamma^i x[t+1+i].

G[t] - x[t] is the discounted sum of the changes to come. Learners therefore get the change as their reward: zero
weights are persistence, and the target's offset does not matter. No one set of features suits every log, so several
learners run side by side and are blended with the baselines.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from tdserve.learner import Learner
from tdserve.learning.kernels.jit import Floats
from tdserve.replay.blend import Blend
from tdserve.replay.features import Features, Rows, joined
from tdserve.replay.log import Chunk

OWN = ("recent", "level")
LSTD = {"algorithm": "lstd", "trace_decay": 0.9}
SPARSE = {"algorithm": "td-ist"}  # finds the few inputs that matter among many
# Each learner's settings and groups of features. Until its groups are ready, its record is that of the first.
LEARNERS: list[tuple[dict[str, Any], tuple[str, ...]]] = [
    (LSTD, OWN),
    (LSTD, ("recent",)),
    (LSTD, (*OWN, "day")),
    (LSTD, (*OWN, "week")),
    (LSTD, (*OWN, "year")),
    (LSTD, (*OWN, "inputs")),
    (SPARSE, (*OWN, "numeric inputs")),
    (LSTD, (*OWN, "inputs", "week")),
]


@dataclass(frozen=True)
class Forecasts:
    """For each row of a chunk. All are NaN until the target has had a number."""

    prediction: Floats
    persistence: Floats
    running_mean: Floats
    moving_averages: list[Floats]  # one for each of TARGET_DECAYS


class Forecaster:
    def __init__(self, gamma: float) -> None:
        self._features = Features()
        self._learners = [(names, _RowLearner({**settings, "gamma": gamma})) for settings, names in LEARNERS]
        self._blend = Blend(gamma)

    def advance(self, chunk: Chunk) -> Forecasts:
        groups = self._features.advance(chunk)
        target = self._features.target
        baselines = [np.zeros_like(target.changes), -target.above_mean, *(-above for above in target.above_averages)]
        always = np.ones(len(target.changes), dtype=bool)
        learned: list[Floats] = []
        ready = [always] * len(baselines)
        for names, learner in self._learners:
            if all(name in groups for name in names):
                values = learner.advance(joined([groups[name] for name in names]), target.changes)
                ready.append(reduce(np.logical_and, (groups[name].ready for name in names), always))
                learned.append(np.where(ready[-1], values, learned[0]) if learned else values)
        blended = self._blend(target.changes, np.column_stack(baselines + learned), np.column_stack(ready))
        persistence, running_mean, *averages = (target.held + baseline for baseline in baselines)
        return Forecasts(target.held + blended, persistence, running_mean, averages)


class _RowLearner:
    """Learns from consecutive rows: each row is valued once the step into it is learned, and before the step out."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._learner: Learner | None = None
        self._last_row: Rows | None = None

    def advance(self, rows: Rows, rewards: Floats) -> Floats:
        """Each row's value. `rewards` are those of the steps into the rows."""
        if self._learner is None:
            self._learner = Learner(features=rows.shape[1], **self._settings)
        else:
            self._learner.learn_many(phi=self._last_row, reward=rewards[:1], phi_next=rows[:1])
        self._last_row = rows[-1:]
        values = np.empty(len(rewards))
        if len(rewards) > 1:
            values[:-1] = self._learner.predict_and_learn(phi=rows[:-1], reward=rewards[1:], phi_next=rows[1:])
        values[-1:] = self._learner.predict(self._last_row, fresh=False)
        return values
