"""LSTD on a few of the matrix's columns, solved directly, with the standard errors of its weights."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from tdserve.learning.default.buffered import passes
from tdserve.learning.default.buffered.operators import Matrix
from tdserve.learning.default.buffered.work import Work, parts
from tdserve.learning.kernels.jit import LANES, Floats

Places = NDArray[np.intp]

RUN = 32  # rows whose errors are also summed before they are squared, since errors may persist
ROUNDING = 1e-4  # of the rewards and values: the least TD error that is reckoned with, well above float32's
PART_VALUES = 2**17


def as_normal(t: Floats, freedom: Floats | int) -> Floats:
    """The normal deviate that is about as rare as Student's t. Few rows cannot be sure, however well they fit."""
    z: Floats = np.sign(t) * np.sqrt(freedom * np.log1p(np.minimum(t**2, 1e100) / np.maximum(freedom, 1)))
    return z


class SubsetFit:
    x: Floats
    size: float  # of the rewards and weights, which keeps float32 in range
    rounding: Floats  # each row's least error
    gram: Floats  # of the columns, less their means

    def __init__(self, matrix: Matrix, rewards: Floats, places: Places) -> None:
        """`places` are columns, in order."""
        self._matrix, self._rewards, self.places = matrix, rewards, places

    def solve(self, start: Floats) -> Work[None]:
        """A ridge, too slight to matter elsewhere, holds at `start` what the rows leave open."""
        matrix, size = self._matrix, len(self.places)
        rho, g = matrix.steps[:, passes.RATIO, None], matrix.steps[:, passes.DISCOUNT, None]
        a, gram, b = np.zeros((size, size)), np.zeros((size, size)), np.zeros(size)
        for part, rows, next_rows in self._rows():
            weighted = (rows * rho[part]).T
            a = a + weighted @ (rows - next_rows * g[part])
            b += weighted @ self._rewards[part]
            gram = gram + (rows * matrix.has_step[part, None]).T @ rows
            yield
        means = matrix.columns.all_means[self.places]
        self.gram = gram - np.count_nonzero(matrix.has_step) * np.outer(means, means)
        ridge = np.diag(1e-6 + 1e-13 * abs(a).diagonal())
        self._inverse = np.linalg.inv(a + ridge)
        self.x = self._inverse @ (b + ridge @ start)
        yield
        errors = yield from self.errors()
        by_row, by_run = np.zeros((2, size, size))
        for part, rows, _ in self._rows():
            count = part.stop - part.start
            runs = sparse.csr_array((errors[part], np.arange(count), np.r_[0:count:RUN, count])) @ rows
            by_row = by_row + (rows * (errors[part] ** 2 + self.rounding[part] ** 2)[:, None]).T @ rows
            by_run = by_run + runs.T @ runs
            yield
        pooled = gram * (errors @ errors / matrix.count)  # for a column whose few rows happen to agree
        self._covariances = self._inverse @ np.array([by_row, by_run, pooled]) @ self._inverse.T

    def errors(self) -> Work[Floats]:
        """Each row's rho delta, in units of `size`. It sets that and `rounding`."""
        matrix, x = self._matrix, np.zeros((len(self._matrix.columns.factors), LANES))
        self.size = max(abs(self._rewards).max(), abs(self.x).max(initial=0), 1e-200)
        x[self.places, 0] = self.x / self.size
        level, rest = yield from matrix.values(x)
        rho, g, fall = matrix.steps.T
        rewards, values = self._rewards / self.size, rest[:, 0].astype(float)
        self.rounding = rho * (ROUNDING * np.sqrt((rewards @ rewards + values @ values) / matrix.count))
        errors: Floats = rho * (rewards - fall * level[0] + g * np.roll(values, -1) - values)
        return errors

    def t(self, against: Floats | float = 0.0) -> Floats:
        """Each weight over the largest of its standard errors."""
        variances = np.maximum(self._covariances.diagonal(axis1=1, axis2=2).max(axis=0), 1e-300)
        return as_normal(
            (self.x - against) / self.size / np.sqrt(variances), self._matrix.columns.visits[self.places] - 1
        )

    def remove(self, which: int) -> None:
        """Go to the fit without this one of `places`."""
        others = np.arange(len(self.places)) != which
        inverse, covariances = self._inverse[others], self._covariances
        effect = inverse[:, which] / (self._inverse[which, which] or np.inf)
        self.places, self.x = self.places[others], self.x[others] - effect * self.x[which]
        self._inverse = (inverse - np.outer(effect, self._inverse[which]))[:, others]
        covariances = covariances[:, others] - effect[:, None] * covariances[:, None, which]
        self._covariances = covariances[..., others] - covariances[..., which, None] * effect

    def _rows(self) -> Iterator[tuple[slice, Any, Any]]:
        """Parts of the columns, and the same a row later: dense, or CSR where most of them are zero."""
        matrix, columns = self._matrix, self._matrix.columns
        common, rare = self.places[self.places < columns.common], self.places[self.places >= columns.common]
        values = columns.visits[self.places].sum() / matrix.count
        is_dense = len(self.places) <= 16 * (values + 1)
        for part in parts(
            matrix.count - 1, PART_VALUES // int(16 + columns.rare_values / matrix.count + 4 * values) + 1
        ):
            longer = slice(part.start, part.stop + 1)
            rows = matrix.block[longer, common] + np.outer(matrix.present[longer], columns.means[common])
            if len(rare):
                rest = matrix.rare_rows(longer)[:, rare].astype(float)
                rows = np.hstack([rows, rest.toarray()]) if is_dense else sparse.hstack([rows, rest], "csr")
            yield part, rows[:-1], rows[1:]
