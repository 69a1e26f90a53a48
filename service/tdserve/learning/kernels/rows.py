"""Rows of features, dense or sparse, in the one form that kernels read."""

from tdserve.learning.kernels.jit import INDICES, VECTOR, Floats, inlined
from tdserve_client.batch import Rows

ROWS = (VECTOR, INDICES, INDICES)  # the kernel types of `*rows`
PENDING = 8  # how many updates of a matrix are gathered, to be added in one pass over it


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


@inlined
def count_nonzeros(x: Floats) -> int:
    count = 0
    for j in range(len(x)):
        count += x[j] != 0.0
    return count


@inlined
def add_eight(target: Floats, factors: Floats, rows: Floats) -> None:
    """target += factors rows, for PENDING rows, in one pass."""
    a, b, c, d = factors[0], factors[1], factors[2], factors[3]
    e, f, g, h = factors[4], factors[5], factors[6], factors[7]
    if a or b or c or d or e or f or g or h:
        for j in range(len(target)):
            first = a * rows[0, j] + b * rows[1, j] + c * rows[2, j] + d * rows[3, j]
            target[j] += first + e * rows[4, j] + f * rows[5, j] + g * rows[6, j] + h * rows[7, j]
