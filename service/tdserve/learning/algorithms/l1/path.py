"""The theta where (b - A theta)_j = penalty_j sign(theta_j) on the support, and is within the penalty elsewhere."""

import math

import numpy as np

from tdserve.learning.algorithms.matrix.solving import finite
from tdserve.learning.kernels.jit import Floats

DEPENDENT = 1e-10  # a joining feature with a smaller relative pivot is a combination of the active ones
EVENTS_A_FEATURE = 8


def follow_path(a: Floats, b: Floats, costs: Floats, eta: float) -> Floats:
    """Lower the penalty, level * costs, from where theta is zero until the level is eta.

    Where A + A^T is not positive definite the path may turn back. It is followed all the same; should it never come
    down to eta, the answer is the fixed point for the lowest level that it reached.
    """
    theta, level = np.zeros(len(b)), float(np.abs(finite(b) / costs).max())
    active, lowest = _ActiveSet(finite(a)), (level, theta.copy())
    barred = np.zeros(len(b), bool)  # dependent on the active features, until one of those leaves
    for _ in range(EVENTS_A_FEATURE * len(b) + 100 if level > eta else 0):
        chosen, way = active.features, active.orientation
        direction = active.solve(active.signs * costs[chosen])  # of theta, as the level falls by one
        correlation, fall = (b - theta[chosen] @ active.columns) / costs, direction @ active.columns / costs
        sides = np.array([[1.0], [-1.0]])
        closing = way * (1 - sides * fall)
        joins = np.where(closing > 1e-12, np.maximum(level - sides * correlation, 0) / np.abs(closing), np.inf)
        joins[:, chosen] = joins[:, barred] = np.inf
        shrinking = way * direction * active.signs < 0
        leaves = np.where(shrinking, np.abs(theta[chosen] / direction), np.inf)
        remaining = level - eta if way > 0 else math.inf
        step = min(remaining, joins.min(), leaves.min(initial=np.inf))
        if not math.isfinite(step):
            break
        theta[chosen] += way * step * direction
        level -= way * step
        if step == remaining:
            return active.refine(theta, b, eta * costs)
        if step == leaves.min(initial=np.inf):
            place = int(leaves.argmin())
            theta[chosen[place]], barred[:] = 0.0, False
            active.remove(place)
        else:
            side, feature = divmod(int(joins.argmin()), len(b))
            barred[feature] = not active.add(feature, float(sides[side, 0]))
        if level < lowest[0]:
            lowest = level, theta.copy()
    return lowest[1]


class _ActiveSet:
    """The features on the support, with the inverse of their block of A, kept at O(k^2) a change."""

    def __init__(self, a: Floats) -> None:
        self._a = a
        self._inverse = np.zeros((0, 0))
        self._columns = np.empty_like(a, order="C")
        self.features, self.signs = np.zeros(0, np.intp), np.zeros(0)
        self.orientation = 1.0  # the sign of the block's determinant: 1 where the path goes down, -1 where it goes up

    @property
    def columns(self) -> Floats:
        """The active columns of A, as rows."""
        return self._columns[: len(self.features)]

    def solve(self, right: Floats) -> Floats:
        return self._inverse @ right

    def add(self, feature: int, sign: float) -> bool:
        column, row, corner = (
            self._a[self.features, feature],
            self._a[feature, self.features],
            self._a[feature, feature],
        )
        down, across = self._inverse @ column, row @ self._inverse
        pivot = corner - row @ down
        if not abs(pivot) > DEPENDENT * (abs(corner) + np.abs(row) @ np.abs(down)):
            return False
        grown = np.outer(np.append(down, -1), np.append(across, -1) / pivot)
        grown[:-1, :-1] += self._inverse
        self._inverse = grown
        self.orientation *= np.sign(pivot)
        self._columns[len(self.features)] = self._a[:, feature]
        self.features, self.signs = np.append(self.features, feature), np.append(self.signs, sign)
        return True

    def remove(self, place: int) -> None:
        kept, inverse = np.arange(len(self.features)) != place, self._inverse
        pivot = inverse[place, place]
        self._inverse = inverse[np.ix_(kept, kept)] - np.outer(inverse[kept, place], inverse[place, kept] / pivot)
        self.orientation *= np.sign(pivot)
        self._columns[: kept.sum()] = self.columns[kept]
        self.features, self.signs = self.features[kept], self.signs[kept]

    def refine(self, theta: Floats, b: Floats, penalty: Floats) -> Floats:
        """Take out the rounding that the path gathered."""
        chosen = self.features
        theta[chosen] += self.solve((b - theta[chosen] @ self.columns)[chosen] - penalty[chosen] * self.signs)
        theta[chosen[theta[chosen] * self.signs < 0]] = 0.0
        return theta
