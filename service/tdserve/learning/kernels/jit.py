"""How kernels are compiled. Kernels check no bounds and allocate nothing: their callers do both.

Only this file uses numba's private parts: `_nrt`, `to_fixed_tuple` and the intrinsics.
"""

import hashlib
import math
import operator
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, ParamSpec, TypeVar, cast

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic, lower_builtin, models, register_model, type_callable
from numba.np.unsafe.ndarray import to_fixed_tuple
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
BYTES = numba.types.Array(numba.uint8, 1, "C", readonly=True)
OUT_BYTES = numba.uint8[::1]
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


def kernel(*argument_types: Any, exact: bool = False) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Compile a function for exactly these types, on first use. It is cached on disk and runs without the GIL.

    An `exact` one does its own arithmetic in the order written; what it calls may still reorder theirs.
    """
    options = _OPTIONS | {"fastmath": False} if exact else _OPTIONS

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        compiled: Any = None

        def build() -> Any:
            nonlocal compiled
            compiled = compiled or _compile(function, argument_types, options)
            return compiled

        @wraps(function)
        def call(*arguments: Any) -> Any:
            return (compiled or build())(*arguments)

        _compilers.append(build)
        return cast(Callable[P, R], call)

    return decorate


def _compile(function: Any, argument_types: tuple[Any, ...], options: dict[str, Any]) -> Any:
    # numba names the cache file after this, and by itself misses a change to anything in another file.
    function.__qualname__ = f"{function.__name__}_{cache_key(function)}"
    dispatcher = numba.njit(nogil=True, **options)(function)
    with suppress(RuntimeError):  # no folder can be written, so each start compiles
        dispatcher.enable_caching()
    dispatcher.compile(argument_types)
    dispatcher.disable_compile()
    return dispatcher


def compile_all() -> None:
    """Compile, or load from the cache, every kernel imported so far."""
    for compiled in _compilers:
        compiled()


def aligned_zeros(shape: tuple[int, ...], dtype: Any = np.float64) -> NDArray[Any]:
    """Zeros that start on a cache line, so that no vector or table row straddles two needlessly."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    spare = np.zeros(size + 63, np.uint8)
    start = -spare.__array_interface__["data"][0] % 64
    aligned: NDArray[Any] = spare[start : start + size].view(dtype)
    return aligned.reshape(shape)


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
as_tuple: Callable[[Floats, int], tuple[float, ...]] = to_fixed_tuple  # the length must be a constant


# Eight float32 in one register, since numba vectorises no loop that short. In a kernel they take +, -, * and min, with
# each other or with a number.
LANES = 8
_REGISTER = ir.VectorType(ir.FloatType(), LANES)
_LanesType = type("_LanesType", (numba.types.Type,), {})
_LANES = _LanesType("lanes")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _REGISTER))


def _register_at(context: Any, builder: Any, table: Any, arguments: Any) -> Any:
    first = context.make_array(table)(context, builder, arguments[0]).data
    return builder.gep(builder.bitcast(first, _REGISTER.as_pointer()), [arguments[1]])


def _load_lanes(_context: Any, table: Any, row: Any) -> Any:
    """A row of a C-ordered float32 table with LANES columns."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.load(_register_at(context, builder, table, arguments), align=4)

    return _LANES(table, INT), generate


def _store_lanes(_context: Any, table: Any, row: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _register_at(context, builder, table, arguments), align=4)

    return numba.void(table, INT, _LANES), generate


def _define_for_lanes(function: Any, build: Callable[[Any, Any, Any], Any]) -> None:
    def spread(context: Any, builder: Any, value: Any, kind: Any) -> Any:
        if kind == _LANES:
            return value
        number, index = context.cast(builder, value, kind, numba.float32), ir.IntType(32)
        first = builder.insert_element(_REGISTER(None), number, index(0))
        return builder.shuffle_vector(first, first, ir.VectorType(index, LANES)(None))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return build(builder, *(spread(context, builder, *of) for of in zip(arguments, signature.args, strict=True)))

    type_callable(function)(lambda _: lambda a, b: _LANES if _LANES in (a, b) else None)
    for kinds in ((_LANES, _LANES), (_LANES, numba.types.Number), (numba.types.Number, _LANES)):
        lower_builtin(function, *kinds)(generate)


load_lanes: Callable[[NDArray[np.float32], int], Any] = intrinsic(_load_lanes)
store_lanes: Callable[[NDArray[np.float32], int, Any], None] = intrinsic(_store_lanes)
_define_for_lanes(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=["contract"]))
_define_for_lanes(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=["contract"]))
_define_for_lanes(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=["contract"]))
_define_for_lanes(min, lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))


def scipy_routine(library: str, name: str) -> Any:
    """A routine of "blas" or "lapack". It takes one tuple, whose items are passed by address, as Fortran expects."""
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


def cache_key(function: Callable[..., Any]) -> str:
    """A digest of all that numba compiles in: the function's code, and each function and constant that it uses."""
    reached, parts = [function], [_OWN_SOURCE]

    def describe(value: Any, names: tuple[str, ...]) -> Any:
        """`names` are those by which a module's members may be used."""
        value = getattr(value, "__wrapped__", value)
        if isinstance(value, FunctionType):
            if value not in reached:
                reached.append(value)
            return "function", reached.index(value)
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, value.co_varnames, describe(value.co_consts, names)
        if isinstance(value, ModuleType) and value.__name__.startswith("tdserve"):
            return [describe(vars(value)[name], names) for name in names if name in vars(value)]
        if isinstance(value, tuple):
            return getattr(value, "_fields", None), [describe(item, names) for item in value]
        if isinstance(value, np.ndarray | np.generic):
            return value.dtype, value.tolist()
        if isinstance(value, type):  # a named tuple, or a type of number
            return value.__name__, getattr(value, "_fields", None), getattr(value, "_field_defaults", None)
        return value if isinstance(value, int | float | str | bytes) else getattr(value, "__name__", None)

    for each in reached:  # which grows meanwhile
        scope, names = each.__globals__, _names(each.__code__)
        enclosed = tuple(cell.cell_contents for cell in each.__closure__ or ())
        used = tuple(scope[name] for name in names if name in scope)
        parts.append(repr(describe((each.__code__, each.__defaults__, enclosed, used), names)))
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:12]


def _names(code: CodeType) -> tuple[str, ...]:
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant))
    return (*code.co_names, *inner)
