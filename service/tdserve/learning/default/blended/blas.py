"""SciPy's BLAS and LAPACK, for kernels: no GIL, no allocation, and none of Python's cost for a small matrix.

Every array is C-ordered, which these routines read as its transpose.
"""

from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic

from tdserve.learning.kernels.jit import Floats, Ints, inlined

PLAIN, TRANSPOSED = ord("N"), ord("T")


def _routine(library: str, name: str) -> Any:
    """A function of one tuple, whose items are all passed by address, as Fortran expects."""
    symbol = f"tdserve_{name}"  # linked by name, since an address would keep kernels out of the cache
    binding.add_symbol(symbol, get_cython_function_address(f"scipy.linalg.cython_{library}", name))

    def call(_context: Any, kinds: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
            addresses = []
            for kind, value in zip(kinds, cgutils.unpack_tuple(builder, arguments[0]), strict=True):
                if isinstance(kind, numba.types.Array):
                    address = context.make_array(kind)(context, builder, value).data
                else:
                    narrow = numba.int32 if isinstance(kind, numba.types.Integer) else kind
                    address = cgutils.alloca_once_value(builder, context.cast(builder, value, kind, narrow))
                addresses.append(builder.bitcast(address, cgutils.voidptr_t))
            prototype = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * len(addresses))
            builder.call(cgutils.get_or_insert_function(builder.module, prototype, symbol), addresses)

        return numba.void(kinds), generate

    return intrinsic(call)


_gemm, _getrf, _getrs = _routine("blas", "dgemm"), _routine("lapack", "dgetrf"), _routine("lapack", "dgetrs")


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
