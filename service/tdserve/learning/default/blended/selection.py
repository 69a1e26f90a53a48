"""Which features stand out from noise, by stepwise selection on LSTD's equations (close to OMP-TD, Painter-Wakefield
and Parr 2012).

A *tableau* has a row for each column of A, then b, then b's shadows. Exchanging feature j solves equation j for weight
j, or undoes that. Entry j of b is then the weight of a feature that is kept, or else what its equation leaves over;
entry j of the shadows is the noise in either. Their ratio says how far the feature stands out.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.default.blended.sums import IS_CONSTANT, UNIT, VISITS, System
from tdserve.learning.kernels.jit import INT, OUT_MATRIX, Floats, kernel
from tdserve.learning.kernels.rows import add_scaled

COLLINEAR = 1e-12  # of a column's squares: a smaller pivot is rounding, and the features kept already span the column
FADED_SQUARES = 0.6  # of the rows in a fading memory: the sum of their weights' squares
JOINT_MARGIN = 4.0  # standard errors by which the features left out must stand out together
LOWEST_BAR = 1.0  # a weight below its standard error does more harm than good
LEAST_VISITS = 20  # to a column in one memory: fewer say too little about its noise to show a change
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
    def pivots_if_kept(self) -> Floats:
        """A kept feature's entries over its pivot are what they would be if it were dropped."""
        return np.where(self.kept, np.abs(self._table.diagonal()), 1)

    @property
    def can_enter(self) -> NDArray[np.bool_]:
        return np.where(self.kept, False, np.abs(self._table.diagonal()) > self._least_pivots)

    def exchange(self, feature: int) -> None:
        _exchange(self._table, feature)
        self.kept[feature] ^= True

    def keep(self, features: NDArray[np.bool_]) -> None:
        for feature in np.flatnonzero(features).tolist():
            if self.can_enter[feature]:
                self.exchange(feature)


def by_noise(system: System, shadows: Floats) -> Tableau:
    """Keep the features that stand out from noise one by one, and weaker ones if the rest stands out as a whole."""
    tableau, plain_noise, understated = _start(system, shadows), _noise(shadows), _understatement(system, shadows)

    def scores() -> Floats:
        # The kept weights' own doubt is no reason to leave an equation unmet, or linked states would drop each other.
        noise = np.minimum(_noise(tableau.shadows), plain_noise * tableau.pivots_if_kept)
        return np.abs(tableau.b) / (understated * noise)

    bar, limit = _bar(len(plain_noise)), JOINT_MARGIN
    while True:
        _step(tableau, scores, bar)
        rest = tableau.can_enter
        if bar <= LOWEST_BAR or not _joint_score(scores()[rest], tableau.shadows[:, rest]) > limit:
            return tableau
        bar, limit = 0.8 * bar, 0.0  # until the rest looks like noise


def by_residual(system: System, shadows: Floats, least: float) -> Tableau:
    """Keep the features without which their entry of b - A theta would be larger than `least`."""
    tableau = _start(system, shadows)
    _step(tableau, lambda: np.abs(tableau.b) / tableau.pivots_if_kept / system.columns[UNIT], least)
    return tableau


def contradicts(system: System, age: int, shadows: Floats, selected: Tableau, unfaded: float) -> bool:
    """Whether the rows of this age call for other weights than those selected from all rows.

    The noise is the larger of their own and the usual, which knows of rare rewards even in a lull. `unfaded` is the
    share of all rows that came since the last solve.
    """
    share, kept = system.shares[age], selected.kept
    unmet = ~kept * selected.b  # by a weak feature, in all rows alike
    residual = system.b[age, 0] - (kept * selected.b) @ system.a[age] - share * unmet
    own = shadows[age] - (kept * selected.shadows) @ system.a[age]
    usual = shadows[0] * math.sqrt(unfaded + FADED_SQUARES * abs(share - unfaded) - share**2)
    tableau = Tableau(system, age, residual, np.vstack([own, usual]))
    tableau.keep(kept)
    noise = np.maximum(*map(_noise, np.split(tableau.shadows, 2))) * _understatement(system, shadows[0])
    # A short memory has more tries, and loses more by a false alarm.
    bars = np.where(kept, _bar(max(kept.sum(), 1) / share**2), _bar(len(kept) / share**2))
    testable = (tableau.kept | tableau.can_enter) & (share * system.columns[VISITS] >= LEAST_VISITS)
    return bool(((np.abs(tableau.b) > bars * noise) & testable).any())


def _start(system: System, shadows: Floats) -> Tableau:
    """With a constant column kept, if there is one. Without it, an offset would hide a column's worth."""
    tableau = Tableau(system, 0, system.b[0, 0], shadows)
    tableau.keep(system.columns[IS_CONSTANT] > 0)
    return tableau


def _step(tableau: Tableau, scores: Callable[[], Floats], bar: float) -> None:
    """Keep the feature that scores most while any is over the bar, drop those that no longer are, and repeat."""
    entered = np.zeros(len(tableau.kept))
    while True:
        now = scores()
        outside, inside = np.where(tableau.can_enter & (entered < ENTRIES), now, 0), np.where(tableau.kept, now, np.inf)
        if outside.max() > bar:
            entered[outside.argmax()] += 1
            tableau.exchange(int(outside.argmax()))
        elif inside.min() < bar:
            tableau.exchange(int(inside.argmin()))
        else:
            return


def _joint_score(scores: Floats, shadows: Floats) -> float:
    """The scores' mean square in standard errors above noise's, as a chi-squared's cube root (Wilson, Hilferty 1931).

    Correlated features count as fewer. The shadows show that, less what so few of them show by chance.
    """
    count, directions = len(scores), shadows / _noise(shadows)
    if not count:
        return 0.0
    overlap = np.sum((directions @ directions.T) ** 2) - count**2 / len(shadows)
    variance = 2 / 9 * max(overlap, count) / count**2
    return float((np.cbrt(np.mean(scores**2)) - 1 + variance) / math.sqrt(variance))


def _bar(tries: float) -> float:
    """In standard errors. Noise lifts any of so many tries over it about once in a thousand times."""
    return math.sqrt(2 * math.log(200 * tries))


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
