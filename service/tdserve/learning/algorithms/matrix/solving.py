"""Linear algebra that raises NotFiniteError in place of giving a wrong number."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.algorithms.base import NotFiniteError
from tdserve.learning.kernels.jit import Floats


def finite(result: NDArray[Any]) -> Floats:
    if not np.isfinite(result).all():
        raise NotFiniteError
    return result


def solve(matrix: Floats, right: Floats) -> Floats:
    """matrix^-1 right; where the matrix is exactly singular, the shortest least-squares answer."""
    try:
        return finite(np.linalg.solve(finite(matrix), right))
    except np.linalg.LinAlgError:
        return finite(np.linalg.lstsq(matrix, right)[0])


def plus_diagonal(matrix: Floats, diagonal: Floats | float) -> Floats:
    """Add in place."""
    np.einsum("ii->i", matrix)[:] += diagonal
    return matrix
