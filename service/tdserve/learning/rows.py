"""Rows of features, dense or sparse, in the one form that kernels read."""

from typing import NamedTuple

import numpy as np

from tdserve.learning.jit import INDICES, VECTOR, Floats, Ints, inlined

NO_INDICES: Ints = np.zeros(0, np.int32)
NO_VALUES: Floats = np.zeros(0)
ROWS = (VECTOR, INDICES, INDICES)  # the kernel types of `*rows`


class Rows(NamedTuple):
    """Dense rows lie one after another in `values`, and `indptr` is empty. Sparse rows are CSR.

    Sparse indices count from 0, come in any order and may repeat; repeats add up.
    """

    values: Floats
    indptr: Ints = NO_INDICES
    indices: Ints = NO_INDICES

    @property
    def is_sparse(self) -> bool:
        return len(self.indptr) > 0

    def part(self, start: int, stop: int, width: int) -> "Rows":
        """Some of the rows, as a view where they are dense."""
        if not self.is_sparse:
            return Rows(self.values[start * width : stop * width])
        first, last = self.indptr[start], self.indptr[stop]
        return Rows(self.values[first:last], self.indptr[start : stop + 1] - first, self.indices[first:last])

    def as_sparse(self, width: int) -> "Rows":
        if self.is_sparse:
            return self
        matrix = self.values.reshape(-1, width)
        rows, columns = np.nonzero(matrix)
        indptr = np.searchsorted(rows, np.arange(len(matrix) + 1))
        return Rows(matrix[rows, columns], indptr.astype(np.int32), columns.astype(np.int32))


@inlined
def unpack_row(rows: Rows, row: int, out: Floats) -> None:
    """Write a row of either kind into a dense vector."""
    if len(rows.indptr):
        fill(out, 0.0)
        for entry in range(rows.indptr[row], rows.indptr[row + 1]):
            out[rows.indices[entry]] += rows.values[entry]
    else:
        values = rows.values[row * len(out) :]
        for j in range(len(out)):
            out[j] = values[j]


@inlined
def row_dot(rows: Rows, row: int, vector: Floats) -> float:
    if not len(rows.indptr):
        return dot(vector, rows.values[row * len(vector) :])
    total = 0.0
    for entry in range(rows.indptr[row], rows.indptr[row + 1]):
        total += rows.values[entry] * vector[rows.indices[entry]]
    return total


@inlined
def dot(x: Floats, y: Floats) -> float:
    total = 0.0
    for j in range(len(x)):
        total += x[j] * y[j]
    return total


@inlined
def add_scaled(target: Floats, factor: float, x: Floats) -> None:
    for j in range(len(target)):
        target[j] += factor * x[j]


@inlined
def fill(target: Floats, value: float) -> None:
    for j in range(len(target)):
        target[j] = value


@inlined
def all_finite(x: Floats) -> bool:
    total = 0.0
    for j in range(len(x)):
        total += 0.0 * x[j]  # NaN unless x[j] is finite
    return total == 0.0
