"""How far sampling may have moved a prediction: the size of what the shadows predict, when solved for as b was."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy import sparse

from tdserve.learning.algorithms.one_thread import one_thread
from tdserve.learning.default.blended.candidates import LIGHT_RIDGE, ROUNDING
from tdserve.learning.default.blended.sums import SPREAD, UNIT, VISITS, System
from tdserve.learning.kernels.jit import Floats
from tdserve_client.batch import Rows

UNFAMILIAR = 0.1  # of a row's part that only the ridge answers, squared and in spreads. An unseen state has 1 or more
NUMBERS_AT_ONCE = 2**20


class StandardErrors:
    """Nothing is solved until it is called. `shadow_weights` gives shadows x rewards x features.

    `dropped` marks the features that selection set to 0. Nothing is known of a row that has only those.
    """

    def __init__(self, system: System, shadow_weights: Callable[[], Floats], dropped: Floats | None = None) -> None:
        self._system, self._shadow_weights, self._dropped = system, shadow_weights, dropped

    @one_thread()
    def __call__(self, rows: Rows) -> Floats:
        shadows, rewards, k = self._weights.shape
        if rows.is_sparse:
            table = sparse.csr_array((rows.values, rows.indices, rows.indptr), (len(rows.indptr) - 1, k))
        else:
            table = rows.values.reshape(-1, k)
        errors, step = np.empty((table.shape[0], rewards)), NUMBERS_AT_ONCE // max(k, shadows * rewards) + 1
        with np.errstate(all="ignore"):
            for first in range(0, len(errors), step):
                part = table[first : first + step]
                values = (part @ self._weights.reshape(-1, k).T).reshape(-1, shadows, rewards)
                familiar = np.square(part @ self._unanswered).sum(axis=1) + self._unseen(part) <= UNFAMILIAR
                if self._dropped is not None:
                    familiar &= (abs(part) @ (1 - self._dropped) > 0) | (abs(part) @ self._dropped == 0)
                errors[first : first + step] = np.where(familiar[:, None], np.linalg.norm(values, axis=1), np.inf)
        return np.where(np.isnan(errors), np.inf, errors)

    @cached_property
    def _weights(self) -> Floats:
        return self._shadow_weights()

    @cached_property
    def _unanswered(self) -> Floats:
        """Takes a row to the part of it that only the light ridge has a value for, in the columns' spreads."""
        live, columns = self._system.live, self._system.columns[:, :-1]
        ridge = np.diag(LIGHT_RIDGE * columns[SPREAD] + ROUNDING * columns[VISITS])
        inverse = np.linalg.inv(self._system.a[0, :-1, :-1].T + ridge)
        out = np.zeros((self._weights.shape[2], len(live)))
        out[live] = columns[UNIT, :, None] * inverse * (LIGHT_RIDGE * np.sqrt(columns[SPREAD]))
        return out

    def _unseen(self, table: Floats) -> Floats:
        """The same for the columns never yet active, whose whole size counts."""
        units = np.full(table.shape[1], self._system.columns[UNIT, -1])
        units[self._system.live] = 0
        return np.asarray((table * table) @ units**2)
