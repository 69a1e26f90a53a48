"""Running sums of outer products, and the other O(k^2) steps of the matrix methods.

Every matrix is stored transposed, so that multiplying it by a sparse vector reads only a few of its rows.

A *sum* is one array: the matrix, then room for PENDING pairs of dense vectors, then a row whose first number counts the
pairs. Adding them together costs one pass over the matrix, not one each.
"""

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.kernels.jit import Floats, Ints, inlined
from tdserve.learning.kernels.rows import PENDING, add_eight, add_scaled, count_nonzeros, dot, fill

SPARSE_SHARE = 64  # an outer product with fewer than one in so many entries non-zero is added entry by entry
FEW_FEATURES = 32  # up to here, counting the non-zeros would cost more than it saves


def sum_shape(features: int) -> tuple[int, int]:
    return features + 2 * PENDING + 1, features


def total(running: Floats, half: bool = False, among: NDArray[np.intp] | None = None) -> Floats:
    """The matrix that a sum stands for, or its block of these rows and columns."""
    k = running.shape[1]
    count = _pending.py_func(running)  # type: ignore[attr-defined]
    columns = slice(None) if among is None else among
    matrix: Floats = running[k + PENDING : k + PENDING + count, columns].T @ running[k : k + count, columns]
    matrix += running[:k] if among is None else running[np.ix_(among, among)]
    return np.where(np.tri(len(matrix), dtype=bool), matrix, matrix.T) if half else matrix.T


@inlined
def _pending(running: Floats) -> int:
    count = running[len(running) - 1, 0]
    return int(count) if 0 <= count < PENDING else 0


@inlined
def list_nonzeros(x: Floats, places: Ints) -> int:
    count = 0
    for j in range(len(x)):
        places[count] = j
        count += x[j] != 0.0
    return count


@inlined
def is_sparse(left: Floats, right: Floats) -> bool:
    k = len(left)
    return k > FEW_FEATURES and SPARSE_SHARE * count_nonzeros(left) * count_nonzeros(right) < k * k


@inlined
def add_outer(running: Floats, weight: float, left: Floats, right: Floats, places: Ints, half: bool) -> None:
    """running += weight * left right^T. Of a `half` sum, which is symmetric, only one triangle is kept up."""
    k = len(left)
    if weight == 0.0:
        return
    if is_sparse(left, right):
        lefts = list_nonzeros(left, places)
        for j in range(k):
            if right[j] != 0.0:
                for n in range(lefts):
                    running[j, places[n]] += weight * right[j] * left[places[n]]
        return
    count = _pending(running)
    pending_left, pending_right = running[k : k + PENDING], running[k + PENDING : k + 2 * PENDING]
    for j in range(k):
        pending_left[count, j], pending_right[count, j] = left[j], weight * right[j]
    running[len(running) - 1, 0] = (count + 1) % PENDING
    if count + 1 == PENDING:
        for j in range(k):
            add_eight(running[j, : j + 1 if half else k], pending_right[:, j], pending_left)


@inlined
def multiply(matrix: Floats, x: Floats, out: Floats, places: Ints) -> None:
    """out = matrix x, four of the stored rows at a time."""
    fill(out, 0.0)
    count = list_nonzeros(x, places)
    for n in range(0, count - 3, 4):
        p, q, r, s = matrix[places[n]], matrix[places[n + 1]], matrix[places[n + 2]], matrix[places[n + 3]]
        a, b, c, d = x[places[n]], x[places[n + 1]], x[places[n + 2]], x[places[n + 3]]
        for j in range(len(out)):
            out[j] += a * p[j] + b * q[j] + c * r[j] + d * s[j]
    for n in range(count - count % 4, count):
        add_scaled(out, x[places[n]], matrix[places[n]])


@inlined
def multiply_sum(running: Floats, x: Floats, out: Floats, places: Ints) -> None:
    k = len(x)
    multiply(running, x, out, places)
    for n in range(_pending(running)):
        add_scaled(out, dot(running[k + PENDING + n], x), running[k + n])


@inlined
def sherman_morrison(inverse: Floats, u: Floats, right: Floats, weight: float, scale: float) -> bool:
    """P = scale * (P + weight * u (right^T P)). Say whether the result is finite."""
    check = 0.0
    for j in range(len(u)):
        row = inverse[j]
        factor = weight * dot(row, right)
        for i in range(len(u)):
            entry = scale * (row[i] + factor * u[i])
            row[i] = entry
            check += 0.0 * entry
    return check == 0.0
