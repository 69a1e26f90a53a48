"""Ridge regressions on parts of the sums. No one set of features suits every signal, so each gives a forecast.

The small fits are nested, and come from one Cholesky factor that grows a feature at a time:

    fast     the target's three fastest averages
    own      all its averages, the bias, and the waves of the day and of the year
    sparse   and the few features of other signals that help by more than chance, picked one by one

The shared fits take every feature, with a light ridge and a heavy one, and are solved once for all predictions.
"""

import math

import numpy as np

from tdserve.learning.kernels.jit import (
    INDICES,
    INT,
    MATRIX,
    OUT_MATRICES,
    OUT_MATRIX,
    VECTOR,
    Floats,
    Ints,
    inlined,
    kernel,
)
from tdserve.learning.signals.features import AVERAGES, CALENDAR, DECAYS, WAVES
from tdserve.learning.signals.records import TINY, array_of

SMALL_FITS = 3
FAST_AVERAGES, MOST_PICKED = 3, 12
MOST_CHOSEN = AVERAGES + 1 + 2 * WAVES + MOST_PICKED
# Ridges are in rows: a feature of typical size is half believed once it has been seen that often.
RIDGE = 0.5
SHARED_RIDGES = ((0.05, 0.1), (2.0, 3.0))  # for each fit: on the averages for each signal, and on the slots
SHARED_FITS = len(SHARED_RIDGES)
FULL_TURN = 1.1  # periods; before one has passed, the calendar could only extrapolate


class Problem:
    """What the fits have in common."""

    def __init__(self, products: Floats, signals: int, seconds_covered: float) -> None:
        self._products, self._bias = products, signals * AVERAGES
        sums = products.diagonal()[: self._bias]
        # Ridges and thresholds grow with this count, so that a signal that is constant or missing changes nothing.
        self._moved = max(int(np.count_nonzero(sums[::AVERAGES])), 1)
        # Ridges are in units of each average's mean square, so that a signal's own units cancel.
        self._squares = np.ones(len(products))
        np.divide(sums, max(products[self._bias, self._bias], 1.0), out=self._squares[: self._bias], where=sums > TINY)
        usable, start = np.ones(len(products), dtype=bool), self._bias + 1
        for _, period, count in CALENDAR:
            usable[start : start + count] = seconds_covered > FULL_TURN * period
            start += count
        self._usable = np.flatnonzero(usable).astype(np.int32)

    def solve_shared(self, returns: Floats, fit: int, weights: Floats) -> None:
        (signal_ridge, slot_ridge), usable, bias = SHARED_RIDGES[fit], self._usable, self._bias
        ridges = np.where(usable > bias + 2 * WAVES, slot_ridge, 1 + signal_ridge * self._moved * (usable < bias))
        scales = 1 / np.sqrt(self._squares[usable])
        matrix = self._products.take(usable, 0).take(usable, 1)
        matrix *= scales
        matrix *= scales[:, None]
        matrix.flat[:: len(usable) + 1] += ridges
        right = returns.take(usable, -1) * scales
        solution = np.linalg.solve(matrix.T, right.reshape(-1, len(usable)).T)  # LAPACK copies these the fastest
        weights[..., usable] = solution.T.reshape(right.shape) * scales

    def solve_small(
        self, returns: Floats, targets: Ints, gammas: Floats, losses: Floats, chosen: Ints, weights: Floats
    ) -> None:
        """`chosen` gets each prediction's features, then -1, and `weights` those of each fit in the same order."""
        usable, bias = self._usable, self._bias
        common = usable[(usable >= bias) & (usable <= bias + 2 * WAVES)]
        by_chance = (math.log(self._moved * AVERAGES) + 1) * losses  # the best of so many features may gain this
        width = int(common[-1]) + 1
        scratch = np.empty((MOST_CHOSEN, width)), np.empty((3, width)), np.empty((2, MOST_CHOSEN))
        _solve_small(
            self._products, returns, self._squares, common, targets, bias, gammas, by_chance, *scratch, chosen, weights
        )


@inlined
def _extend(factor: Floats, pivots: Floats, order: Ints, count: int, products: Floats, left: Floats) -> None:
    """Add the Cholesky factor's row for feature `order[count]`. `left` is what the factor leaves of the diagonal."""
    feature, row = order[count], factor[count]
    pivots[count] = math.sqrt(left[feature])
    for at in range(len(row)):
        row[at] = products[feature, at]
    for earlier in range(count):
        share = factor[earlier, feature]
        for at in range(len(row)):
            row[at] -= share * factor[earlier, at]
    inverse = 1 / pivots[count]
    for at in range(len(row)):
        row[at] *= inverse
        left[at] -= row[at] ** 2
    left[feature] = math.inf  # never picked again


@inlined
def _explain(residual: Floats, row: Floats, feature: int, pivot: float) -> float:
    """Take a feature's part out of the returns' sums, and give its size."""
    part = residual[feature] / pivot
    for at in range(len(row)):
        residual[at] -= part * row[at]
    return float(part)


@inlined
def _best_input(residual: Floats, left: Floats, inputs: int, gamma: float, least_gain: float) -> int:
    """The feature that would cut the squared error most, or -1 if none would by enough."""
    best, best_gain = -1, least_gain
    for average in range(AVERAGES):
        overlap = (1 + gamma * DECAYS[average]) / (1 - gamma * DECAYS[average])  # rows that count as one
        for at in range(average, inputs, AVERAGES):
            if residual[at] ** 2 > best_gain * overlap * left[at]:
                best, best_gain = at, residual[at] ** 2 / (overlap * left[at])
    return best


@inlined
def _substitute(factor: Floats, pivots: Floats, order: Ints, parts: Floats, count: int, weights: Floats) -> None:
    for at in range(len(weights) - 1, -1, -1):
        weights[at] = 0.0
        if at < count:
            rest = parts[at]
            for later in range(at + 1, count):
                rest -= factor[at, order[later]] * weights[later]
            weights[at] = rest / pivots[at]


@kernel(
    *(MATRIX, OUT_MATRICES, VECTOR, INDICES, INDICES, INT, VECTOR, MATRIX),
    *(OUT_MATRIX, OUT_MATRIX, OUT_MATRIX, array_of(np.int32, 3), array_of(np.float64, 4)),
)
def _solve_small(
    products: Floats,
    returns: Floats,
    squares: Floats,
    common: Ints,
    targets: Ints,
    bias: int,
    gammas: Floats,
    least_gains: Floats,
    factor: Floats,
    vectors: Floats,
    short_vectors: Floats,
    chosen: Ints,
    weights: Floats,
) -> None:
    residual, left, left_by_own = vectors[0], vectors[1], vectors[2]
    pivots, parts, fixed = short_vectors[0], short_vectors[1], AVERAGES + len(common)
    for target in range(len(targets)):
        for at in range(len(left)):
            left_by_own[at] = products[at, at] + RIDGE * squares[at]
        for horizon in range(len(gammas)):
            order = chosen[target, horizon]
            for at in range(len(left)):
                residual[at] = returns[target, horizon, at]
            for count in range(fixed):
                order[count] = targets[target] * AVERAGES + count if count < AVERAGES else common[count - AVERAGES]
                if horizon == 0:  # these rows of the factor serve every horizon
                    _extend(factor, pivots, order, count, products, left_by_own)
                parts[count] = _explain(residual, factor[count], order[count], pivots[count])
            for at in range(len(left)):
                left[at] = left_by_own[at]
            count = fixed
            while count < fixed + MOST_PICKED:
                best = _best_input(residual, left, bias, gammas[horizon], least_gains[target, horizon])
                if best < 0:
                    break
                order[count] = best
                _extend(factor, pivots, order, count, products, left)
                parts[count] = _explain(residual, factor[count], best, pivots[count])
                count += 1
            for at in range(count, len(order)):
                order[at] = -1
            for fit, size in enumerate((FAST_AVERAGES, fixed, count)):
                _substitute(factor, pivots, order, parts, size, weights[target, horizon, fit])
