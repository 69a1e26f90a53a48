"""Regressing TD errors on the features at a small cost: on a *sketch* of each row, in which features share columns.

Up to WIDTH features, the sketch is the row itself. A sketch's array holds the sum of its outer products, then that
sum's Cholesky factor, then the current row's sketch.
"""

import math

import numpy as np

from tdserve.learning.kernels.jit import Floats, inlined
from tdserve.learning.kernels.rows import add_scaled, dot, fill
from tdserve_client.batch import Rows

WIDTH = 32  # a power of two. Its square is the cost of a row
DEPENDENT = 1e-9  # a column with a smaller relative pivot is a combination of earlier ones


def shape(features: int) -> tuple[int, int]:
    width = min(features, WIDTH)
    return 2 * width + 1, width


@inlined
def take_in(sketch: Floats, rows: Rows, row: int, features: int, weight: float) -> None:
    """Make this row's sketch the current one, and add it to the sum so many times."""
    width = sketch.shape[1]
    x = sketch[2 * width]
    fill(x, 0.0)
    if len(rows.indptr):
        for entry in range(rows.indptr[row], rows.indptr[row + 1]):
            x[rows.indices[entry] & (WIDTH - 1)] += rows.values[entry]
    else:
        values, whole = rows.values[row * features :], features - features % WIDTH
        for start in range(0, whole, WIDTH):
            for j in range(WIDTH):
                x[j] += values[np.uint32(start + j)]
        add_scaled(x[: features - whole], 1.0, values[whole:])
    for i in range(width if weight else 0):
        factor = weight * x[i]
        if factor != 0.0:
            for j in range(width):
                sketch[i, j] += factor * x[j]


@inlined
def refactor(sketch: Floats, keep: float) -> None:
    """Fade the sum, and factor it. The factor's diagonal holds reciprocals, and zero for a dependent column."""
    width = sketch.shape[1]
    for i in range(width):
        lower = sketch[width + i]
        for j in range(width):
            sketch[i, j] *= keep
        for j in range(i):
            lower[j] = (sketch[i, j] - dot(lower[:j], sketch[width + j])) * sketch[width + j, j]
        pivot = sketch[i, i] - dot(lower[:i], lower)
        lower[i] = 1 / math.sqrt(pivot) if pivot > DEPENDENT * sketch[i, i] + 1e-200 else 0.0


@inlined
def whiten(sketch: Floats, products: Floats, out: Floats) -> None:
    """out = L^-1 products, whose squared length is what a regression on the sketch would explain."""
    width = sketch.shape[1]
    for i in range(width):
        out[i] = (products[i] - dot(out[:i], sketch[width + i])) * sketch[width + i, i]


@inlined
def regress(sketch: Floats, products: Floats, out: Floats) -> None:
    """out = (L L^T)^-1 products."""
    width = sketch.shape[1]
    whiten(sketch, products, out)
    for i in range(width - 1, -1, -1):
        out[i] *= sketch[width + i, i]
        add_scaled(out[:i], -out[i], sketch[width + i])
