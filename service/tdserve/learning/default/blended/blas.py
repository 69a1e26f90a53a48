"""SciPy's BLAS and LAPACK, for kernels: no GIL, no allocation, and none of Python's cost for a small matrix.

Every array is C-ordered, which these routines read as its transpose.
"""

from tdserve.learning.kernels.jit import Floats, Ints, inlined, scipy_routine

PLAIN, TRANSPOSED = ord("N"), ord("T")
_gemm = scipy_routine("blas", "dgemm")
_getrf, _getrs = scipy_routine("lapack", "dgetrf"), scipy_routine("lapack", "dgetrs")


@inlined
def multiply(out: Floats, x: Floats, y: Floats) -> None:
    """out = x y^T, in the first columns of out."""
    k = x.shape[1]
    _gemm((TRANSPOSED, PLAIN, len(y), len(x), k, 1.0, y, k, x, k, 0.0, out, out.shape[1]))


@inlined
def add_product(out: Floats, x: Floats, y: Floats) -> None:
    """out += x^T y."""
    rows, columns = out.shape
    _gemm((PLAIN, TRANSPOSED, columns, rows, len(x), 1.0, y, columns, x, rows, 1.0, out, columns))


@inlined
def subtract_product(out: Floats, x: Floats, square: Floats) -> None:
    """out -= x square."""
    n = len(square)
    _gemm((PLAIN, PLAIN, n, len(x), n, -1.0, square, n, x, n, 1.0, out, n))


@inlined
def factorise(square: Floats, pivots: Ints) -> None:
    """LU, in place. A singular matrix shows later, as a solution that is not finite."""
    n = len(square)
    _getrf((n, n, square, n, pivots, 0))


@inlined
def divide(rows: Floats, factors: Floats, pivots: Ints) -> None:
    """rows = rows square^-1, from the square's factors."""
    n = len(factors)
    _getrs((PLAIN, n, len(rows), factors, n, pivots, rows, n, 0))
