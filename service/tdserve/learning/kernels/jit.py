"""How kernels are compiled. Kernels check no bounds and allocate nothing: their callers do both."""

import hashlib
import math
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, ParamSpec, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

P = ParamSpec("P")
R = TypeVar("R")
Floats = NDArray[np.float64]
Ints = NDArray[np.int32]

# The types of a kernel's arguments. A read-only type takes writable arrays too.
VECTOR = numba.types.Array(numba.float64, 1, "C", readonly=True)
MATRIX = numba.types.Array(numba.float64, 2, "C", readonly=True)
SINGLE_MATRIX = numba.types.Array(numba.float32, 2, "C", readonly=True)
STRIDED_MATRIX = numba.types.Array(numba.float64, 2, "A", readonly=True)
INDICES = numba.types.Array(numba.int32, 1, "C", readonly=True)
OUT_VECTOR = numba.float64[::1]
OUT_MATRIX = numba.float64[:, ::1]
OUT_MATRICES = numba.float64[:, :, ::1]
OUT_INDICES = numba.int32[::1]
OUT_INDEX_MATRIX = numba.int32[:, ::1]
INT = numba.int64
FLOAT = numba.float64

_OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract"},  # vectorises sums, and keeps the NaN checks that full fastmath erases
    "error_model": "numpy",  # division by zero gives infinity
    "no_cfunc_wrapper": True,
    "_nrt": False,  # no reference counting of arrays, which would cost more than a small update
}
_OWN_SOURCE = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()  # for the options and the intrinsics
_compilers: list[Callable[[], object]] = []


def inlined(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a part of a kernel. Only kernels can call it."""
    return cast(Callable[P, R], numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))


def kernel(*argument_types: Any) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Compile a function for exactly these types, on first use. It is cached on disk and runs without the GIL."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @cache
        def compiled() -> Any:
            # numba names the cache file after this, and by itself misses a change to anything in another file.
            function.__qualname__ += f"_{hashlib.sha256(_ingredients(function).encode()).hexdigest()[:12]}"
            return numba.njit(argument_types, cache=True, nogil=True, **_OPTIONS)(function)

        @wraps(function)
        def call(*arguments: Any) -> Any:
            return compiled()(*arguments)

        _compilers.append(compiled)
        return cast(Callable[P, R], call)

    return decorate


def compile_all() -> None:
    """Compile, or load from the cache, every kernel imported so far."""
    for compiled in _compilers:
        compiled()


def aligned_zeros(shape: tuple[int, ...], dtype: Any = np.float64) -> NDArray[Any]:
    """Zeros that start on a cache line, so that no vector or table row straddles two needlessly."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    spare = np.zeros(size + 63, np.uint8)
    start = -spare.__array_interface__["data"][0] % 64
    return spare[start : start + size].view(dtype).reshape(shape)


def _prefetch(_context: Any, array: Any, offset: Any) -> Any:
    """Ask the processor to start loading the element at this flat offset of a C-ordered array."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        address = builder.gep(context.make_array(array)(context, builder, arguments[0]).data, [arguments[1]])
        flag = ir.IntType(32)
        hint = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, hint, "llvm.prefetch.p0")
        builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), flag(0), flag(3), flag(1)])

    return numba.void(array, INT), generate


prefetch: Callable[[Floats, int], None] = intrinsic(_prefetch)


def _ingredients(value: Any, names: tuple[str, ...] = ()) -> str:
    """All that numba compiles in: a function's code, and each function and constant that it uses by these names."""
    value = getattr(value, "py_func", value)
    if isinstance(value, FunctionType):
        code, scope = value.__code__, value.__globals__
        used = [_ingredients(scope[name], code.co_names) for name in code.co_names if name in scope]
        return repr((code.co_code, code.co_consts, code.co_names, value.__defaults__, used, _OWN_SOURCE))
    if isinstance(value, ModuleType) and value.__name__.startswith("tdserve"):
        return repr([_ingredients(vars(value)[name]) for name in names if name in vars(value)])
    if isinstance(value, np.ndarray):
        return repr(value.tolist())
    return repr(value if isinstance(value, int | float | tuple) else getattr(value, "_fields", None))
