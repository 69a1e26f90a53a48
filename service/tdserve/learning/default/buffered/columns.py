"""Which column of the matrix each feature has, and in what unit.

Each column is divided by its spread. Column 0 is made up: its weight is shared by all the features that come and go, so
that one seen little or never has a typical weight rather than 0.
"""

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.kernels.jit import Floats, Ints

COMMON = 1 / 3  # the share of non-zeros from which dense products are quicker, and take little more memory
LEAST_SPREAD = 1e-5  # of a column's size; float32 stores little that is finer
STILL_ROWS = 40  # a column may only seem still, so the share of its size that counts as spread halves with these rows
FAINT = 1e-120  # a column whose squares add up to less counts as zero, so that a weight times any value is finite


class Columns:
    """Arrays have an entry for each column. Their statistics are of the rows that a step starts from."""

    def __init__(
        self, features: Ints, slots: Ints, moments: Floats, rows: Floats, unit_scale: NDArray[np.bool_] | None
    ) -> None:
        """`moments` has the features' visits, sums and squares; it and `rows` are of chains' ends, then of the rest."""
        stored = moments[0, 0] + moments[1, 0]
        is_common = (stored > COMMON * rows.sum()) | (stored.sum() > COMMON * rows.sum() * len(features))
        order = np.argsort(~is_common, kind="stable")
        self.common = 1 + int(is_common.sum())  # these come first
        self.rare_values = int(stored[~is_common].sum())
        self.features = features[order]  # of the columns after the first
        self.of_feature = slots  # 0 for a feature that is not here
        slots[self.features] = np.arange(1, len(features) + 1)

        self._rows = max(float(rows[1]), 1.0)
        moments = np.insert(moments.take(order, axis=2), 0, 0.0, axis=2)
        (end_visits, _, end_squares), (visits, sums, squares) = moments
        is_met = squares > np.maximum(FAINT, 1e-24 * end_squares)  # nothing is learned of the others
        self.factors = np.where(  # a feature's weight is its column's times this
            is_met, self._factors(visits, sums, squares), np.sqrt(end_visits / end_squares)
        )
        is_unit = np.zeros(len(visits), bool) if unit_scale is None else np.r_[False, unit_scale[self.features]]
        self.factors[is_unit] = 1.0
        self.factors[squares + end_squares <= FAINT] = 0
        self.is_met, self.visits, self.all_means = is_met, visits, sums * self.factors / self._rows
        self.means = self.all_means[: self.common]
        self.squares = squares * self.factors**2
        # A row's squared length: its non-zeros, but that an encoder's bumps count as little as they are.
        self.width = max(float(np.where(is_unit, squares, visits).sum()) / self._rows, 1.0)

        # Of the shared weight, a feature gets what brings its non-zeros nearest to 1.
        shares = np.where(visits < self._rows, sums / squares, 0.0)
        self._unseen_share = _typical(shares[is_met])
        self.shares = np.where(self.factors > 0, np.where(is_met, shares, self._unseen_share) / self.factors, 0.0)

    def scale_shared(self, totals: Floats) -> float:
        """Give column 0 its unit, from the rows' products with `shares`. Return its factor."""
        total, squares = totals.sum(), totals @ totals
        factor = float(self._factors(np.array(self._rows), total, squares)) if squares > FAINT else 0.0
        self.means[0], self.squares[0] = factor * total / self._rows, factor**2 * squares
        self.shares *= factor
        self._unseen_share *= factor
        return factor

    def from_weights(self, weights: Floats) -> Floats:
        """The x that gives the same values as these weights of `features`."""
        x = np.zeros((len(self.factors), weights.shape[1]))
        np.divide(weights, self.factors[1:, None], x[1:], where=self.factors[1:, None] > 0)
        return self.centred(x)

    def to_weights(self, x: Floats) -> tuple[Floats, Floats]:
        """The weights of `features`, and that of any other."""
        weights = (x[1:] + np.outer(self.shares[1:], x[0])) * self.factors[1:, None]
        weights[self.factors[1:] == 0] = self._unseen_share * x[0]
        return weights, self._unseen_share * x[0]

    def centred(self, x: Floats) -> Floats:
        """Move the mean into the shared weight, in place. No value changes, and GMRES would be slow to find it."""
        shared = self.shares @ x / (self.shares @ self.shares or 1.0)
        x -= np.outer(self.shares, shared)
        x[0] += shared
        return x

    def _factors(self, visits: Floats, sums: Floats, squares: Floats) -> Floats:
        """One over the spread: about the size of a column's non-zeros if they are few, and its deviation if all are."""
        least = max(LEAST_SPREAD**2, 0.5 ** (self._rows / STILL_ROWS)) * squares
        factors: Floats = np.sqrt(visits / np.maximum(squares - sums**2 / self._rows, least))
        return factors


def _typical(numbers: Floats) -> float:
    """What most of these are, to within a tenth; 0 if they differ more, as those of features in different units do."""
    middle = float(np.median(numbers)) if len(numbers) else 0.0
    return middle if 2 * np.count_nonzero(abs(numbers - middle) <= 0.1 * abs(middle)) > len(numbers) else 0.0
