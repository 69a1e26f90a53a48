"""Numbers, however they are held or written, as NumPy arrays. What is masked or marked as missing becomes NaN.

pandas and SciPy are recognised by their attributes, and never imported.
"""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from msgspec import UNSET, Struct
from numpy.typing import NDArray

from tdserve_client.errors import InvalidInput

Array = NDArray[Any]

FLOAT64, INT32 = np.dtype(np.float64), np.dtype(np.int32)
NUMBER_TYPES = frozenset({float, int, np.float64, np.float32, np.int64, np.int32})
SCALAR_TYPES = NUMBER_TYPES | {bool, np.bool_}
RAW_TYPES = {"float64": "<f8", "float32": "<f4", "int32": "<i4", "int64": "<i8", "uint8": "u1"}
_BARE_TYPES = {"terminated": "uint8", "truncated": "uint8", "indices": "int32", "indptr": "int32"}  # else float64
# These have a __float__, so `struct` would pack them, dropping an imaginary part or a unit.
_NOT_REAL = frozenset({np.complex64, np.complex128, np.clongdouble, np.datetime64, np.timedelta64, np.str_, np.bytes_})
WHERE_SEVERAL_GO = "'columns', or to Python's learn_many and observe_many"
_DEEPEST = 16
_FREE_VALUES = 2**22  # what any input may be filled out to: 32 MiB


def left_out(value: Any) -> bool:
    return value is None or value is UNSET


def numbers(value: Any, field: str, gaps: bool = False) -> Array:
    """An array of any shape and of any real or boolean type. With `gaps`, None within it is NaN."""
    if left_out(value):
        hint = "; only a terminated transition may leave it out" if field.endswith("_next") else ""
        raise InvalidInput("missing_field", f"{field} is missing{hint}", field)
    return _numbers(value, field, gaps, 0)


def vector(value: Any, field: str, gaps: bool = False) -> Array:
    """A bare number, a flat list, or a list nested as n x 1 or 1 x n."""
    array = numbers(value, field, gaps)
    if array.size not in (0, max(array.shape, default=1)):
        shape = " x ".join(map(str, array.shape))
        detail = (
            f"{field} is a {shape} table; it must be one list of numbers, and several rows go in {WHERE_SEVERAL_GO}"
        )
        raise InvalidInput("wrong_shape", detail, field)
    return array.reshape(-1)


def as_mapping(value: Any) -> Mapping[Any, Any] | None:
    """A dict, or the fields that a decoded struct was given. None for anything else."""
    if type(value) is dict:
        return value
    if isinstance(value, Struct):
        return {name: part for name in value.__struct_fields__ if (part := getattr(value, name)) is not UNSET}
    return value if isinstance(value, Mapping) and not hasattr(value, "tocsr") else None


def is_raw(value: Any) -> bool:
    """Whether these are bare or typed bytes, which show no shape."""
    parts = as_mapping(value)
    data = value if parts is None else parts.get("data")
    return type(data) is bytes or (type(data) is memoryview and data.format == "B" and data.ndim == 1)


def is_scalar(value: Any) -> bool:
    if type(value) in SCALAR_TYPES or value is None or isinstance(value, str):
        return True
    return not (hasattr(value, "__len__") or isinstance(value, Struct)) or getattr(value, "ndim", None) == 0


def can_pack(items: Sequence[Any]) -> bool:
    """Whether `struct` will either pack these as the real numbers that they are, or refuse them."""
    try:  # a sum vouches for Python's own numbers in a quarter of the time that a look at each type takes
        if items and type(items[0]) in (float, int) and type(sum(items, 0.0)) is float:
            return True
    except (TypeError, ValueError, OverflowError):
        return False
    return _NOT_REAL.isdisjoint(map(type, items))


def require_room(needed: int, given: int, field: str) -> None:
    """Refuse to fill a few `given` values out to very many."""
    if needed > max(_FREE_VALUES, 16 * given):
        detail = f"filled out, {field} would have {needed:,} values; send fewer rows at a time"
        raise InvalidInput("too_large", detail, field)


def _numbers(value: Any, field: str, gaps: bool, depth: int) -> Array:
    if type(value) is np.ndarray:
        array = value
    elif isinstance(value, list | tuple):
        return _listed(value, field, gaps, depth)
    elif is_scalar(value) and not isinstance(value, np.ndarray):
        return np.asarray(_scalar(value, field, gaps))
    elif is_raw(value):
        return _raw(value, field)
    elif isinstance(value, np.ma.MaskedArray):
        return _unmasked(value, field, gaps, depth)
    elif hasattr(value, "iloc") and value.ndim == 2 and len(set(value.dtypes)) > 1:  # as a whole, it would be objects
        return np.column_stack([_numbers(column, field, gaps, depth) for _, column in value.items()])
    elif as_mapping(value) is not None:
        raise _wrong_type("an object", field)
    else:
        try:
            array = np.asarray(value)
        except (TypeError, ValueError):
            raise _wrong_type(f"a {type(value).__name__}", field) from None
    if array.dtype.kind == "O" and depth < _DEEPEST and (array.ndim or array.item() is not value):
        return _numbers(array.tolist(), field, gaps, depth + 1)
    if array.dtype.kind not in "biuf":
        raise InvalidInput("wrong_type", f"{field} must hold only numbers", field)
    return array


def _listed(items: list[Any] | tuple[Any, ...], field: str, gaps: bool, depth: int) -> Array:
    if SCALAR_TYPES.issuperset(map(type, items)) and (array := np.array(items)).dtype.kind != "O":
        return array
    if depth >= _DEEPEST:
        raise InvalidInput("wrong_shape", "the lists are nested too deeply", field)
    parts = [_numbers(item, f"{field}[{position}]", gaps, depth + 1) for position, item in enumerate(items)]
    shapes = {part.shape for part in parts}
    if len(shapes) > 1 and gaps and any(item is None for item in items):  # a gap in place of a list
        shape = max(shapes, key=len)
        require_room(len(items) * int(np.prod(shape)), sum(part.size for part in parts), field)
        parts = [np.broadcast_to(np.nan, shape) if item is None else p for item, p in zip(items, parts, strict=True)]
        shapes = {part.shape for part in parts}
    if len(shapes) > 1:
        raise InvalidInput("wrong_shape", f"{field} holds lists of different lengths", field)
    return np.array(parts)


def _scalar(value: Any, field: str, gaps: bool) -> Any:
    if isinstance(value, bool | np.bool_):
        return value
    if isinstance(value, Real | Decimal) and not isinstance(value, np.timedelta64):
        try:
            return float(value)
        except (OverflowError, ValueError):
            raise InvalidInput(
                "out_of_range", f"{field} is too large; a number's size is at most 1e50", field
            ) from None
    if type(value).__name__ == "NAType" or (value is None and gaps):
        return np.nan
    if value is None:
        raise _wrong_type("null or None; NaN and infinity are often written so", field)
    if isinstance(value, str):
        raise _wrong_type("text; write numbers without quotes", field)
    if hasattr(value, "__array__") and (array := np.asarray(value)).dtype.kind in "biuf":  # a tensor of one number
        return array
    raise _wrong_type(f"of type {type(value).__name__}", field)


def _unmasked(masked: Any, field: str, gaps: bool, depth: int) -> Array:
    mask = np.ma.getmaskarray(masked)
    array = _numbers(np.asarray(masked), field, gaps or bool(mask.any()), depth)
    return np.where(mask, np.nan, array) if mask.any() else array


def _raw(value: Any, field: str) -> Array:
    bare_type = _BARE_TYPES.get(field.rpartition(".")[2], "float64")
    parts = as_mapping(value) or {"dtype": bare_type, "data": value}
    name, data = parts.get("dtype"), parts["data"]
    if len(parts) != 2 or not isinstance(name, str) or name not in RAW_TYPES:
        detail = f'raw numbers are {{"dtype", "data"}}, with a dtype of {", ".join(RAW_TYPES)}'
        raise InvalidInput("wrong_type", detail, f"{field}.dtype")
    element = np.dtype(RAW_TYPES[name])
    if len(data) % element.itemsize:
        detail = f"{field} has {len(data)} bytes, which is not a whole number of {name} values"
        raise InvalidInput("wrong_length", detail, field)
    return np.frombuffer(data, element)


def _wrong_type(what: str, field: str) -> InvalidInput:
    return InvalidInput("wrong_type", f"{field} cannot be {what}", field)
