"""Rows of features, dense or sparse, in the one form that kernels read."""

from tdserve.learning.kernels.jit import INDICES, VECTOR, Floats, inlined
from tdserve_client.batch import Rows

ROWS = (VECTOR, INDICES, INDICES)  # the kernel types of `*rows`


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
