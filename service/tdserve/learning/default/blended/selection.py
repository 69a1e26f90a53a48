"""Which features stand out from noise, by stepwise selection on LSTD's equations (close to OMP-TD, Painter-Wakefield
and Parr 2012).

A *tableau* has a row for each column of A, then b, then b's shadows. Exchanging feature j solves equation j for weight
j, or undoes that. Entry j of b is then the weight of a feature that is kept, or else what its equation leaves over;
entry j of the shadows is the noise in either. Their ratio says how far the feature stands out.
"""

import math

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.default.blended.sums import SPREAD, UNIT, VISITS, System
from tdserve.learning.kernels.jit import INT, OUT_MATRIX, Floats, kernel
from tdserve.learning.kernels.rows import add_scaled

COLLINEAR = 1e-12  # of a column's squares: a smaller pivot is rounding, and the features kept already span the column
CONSTANT = 1e-9  # a column with a smaller spread is one
CHANGE_MARGIN = 1.0  # further standard errors for a change, which is looked for at every solve and cannot be undone
ENTRIES = 2  # times that a feature may enter. A is not symmetric, so adding and dropping could go round for ever


class Tableau:
    def __init__(self, system: System, age: int, b: Floats, shadows: Floats) -> None:
        self._table, self._n = np.vstack([system.a[age], b, shadows]), len(b)
        self._least_pivots = COLLINEAR * system.shares[age] * system.columns[VISITS]
        self.kept = np.zeros(len(b), bool)

    @property
    def b(self) -> Floats:
        return self._table[self._n]  # type: ignore[no-any-return]

    @property
    def shadows(self) -> Floats:
        return self._table[self._n + 1 :]

    @property
    def pivots(self) -> Floats:
        return np.abs(self._table.diagonal())

    @property
    def can_enter(self) -> NDArray[np.bool_]:
        return ~self.kept & (self.pivots > self._least_pivots)

    def exchange(self, feature: int) -> None:
        _exchange(self._table, feature)
        self.kept[feature] ^= True


def select(system: System, shadows: Floats, least_residual: float | None) -> Tableau:
    """Keep the feature that stands out most while any does, drop those that no longer do, and repeat.

    Given `least_residual`, a feature stands out if its entry of b - A theta would be larger than that without it.
    """
    tableau, entered = Tableau(system, 0, system.b[0, 0], shadows), np.zeros(shadows.shape[1])
    bars = _bar(len(entered)) * _understatement(system, shadows)
    for constant in np.flatnonzero(system.columns[SPREAD] < CONSTANT):  # without it, an offset hides a column's worth
        if tableau.can_enter[constant]:
            tableau.exchange(constant)
    while True:
        if least_residual is None:
            scores = np.abs(tableau.b) / (bars * _noise(tableau.shadows))
        else:
            residuals = np.abs(tableau.b) / np.where(tableau.kept, tableau.pivots, 1) / system.columns[UNIT]
            scores = residuals / (least_residual + 1e-300)
        outside = np.where(tableau.can_enter & (entered < ENTRIES), scores, 0)
        inside = np.where(tableau.kept, scores, np.inf)
        if outside.max() > 1:
            entered[outside.argmax()] += 1
            tableau.exchange(int(outside.argmax()))
        elif inside.min() < 1:
            tableau.exchange(int(inside.argmin()))
        else:
            return tableau


def contradicts(system: System, age: int, shadows: Floats, selected: Tableau) -> bool:
    """Whether the rows of this age call for other weights than those selected from all rows.

    The noise is the larger of their own and the usual, which knows of rare rewards even in a lull.
    """
    residual = system.b[age, 0] - np.where(selected.kept, selected.b, 0) @ system.a[age]
    tableau = Tableau(system, age, residual, np.vstack([shadows[age], math.sqrt(system.shares[age]) * shadows[0]]))
    for feature in np.flatnonzero(selected.kept):
        if tableau.can_enter[feature]:
            tableau.exchange(feature)
    noise = np.maximum(*map(_noise, np.split(tableau.shadows, 2))) * _understatement(system, shadows[0])
    stands_out = np.abs(tableau.b) > (_bar(len(noise)) + CHANGE_MARGIN) * noise
    return bool((stands_out & (tableau.kept | tableau.can_enter)).any())


def _bar(features: int) -> float:
    """In standard errors. Noise lifts any of so many features over it about once in a thousand times."""
    return math.sqrt(2 * math.log(200 * features))


def _noise(shadows: Floats) -> Floats:
    return np.sqrt(np.einsum("sj,sj->j", shadows, shadows)) + 1e-300  # type: ignore[no-any-return]


def _understatement(system: System, shadows: Floats) -> Floats:
    """A rare column's few rows may all have missed the large errors, so it is taken to be as noisy as the mean one."""
    noise, visits = _noise(shadows), system.columns[VISITS]
    return np.maximum(np.sqrt(visits * (noise @ noise) / (visits.sum() + 1e-300)) / noise, 1)  # type: ignore[no-any-return]


@kernel(OUT_MATRIX, INT)
def _exchange(table: Floats, feature: int) -> None:
    column, pivot = table[feature], table[feature, feature]
    for i in range(len(table)):
        if i != feature and table[i, feature] != 0.0:
            factor = table[i, feature] / pivot
            add_scaled(table[i], -factor, column)
            table[i, feature] = factor
    for j in range(len(column)):
        column[j] /= -pivot
    column[feature] = 1 / pivot
