"""Numbers and rows as Python, MATLAB, Octave, R, Julia and JavaScript write them, turned into arrays.

Only types and shapes are checked here. Each error's `field` is relative to the transition or the columns.
"""

import struct
from functools import lru_cache
from typing import Any

import numpy as np
from msgspec import UNSET, Struct

from tdserve.learning.kernels.jit import Floats, Ints
from tdserve_client.batch import NO_INDICES, NO_VALUES, InputSpec, Rows
from tdserve_client.errors import InvalidInput

Row = bytes | tuple[bytes, bytes] | None  # dense float64s; sparse int32 indices and float64 values; or left out
_RAW_TYPES = {"terminated": "u1", "truncated": "u1", "indices": "<i4", "indptr": "<i4"}  # the rest are float64
_FLOAT64 = np.dtype(np.float64)
_ONE = struct.pack("d", 1)
_LARGEST_INDEX = 2**31 - 2


def number(value: Any, field: str) -> float:
    numbers = vector(value, field)
    if len(numbers) != 1:
        detail = f"{field} has {len(numbers)} values; a transition takes one, and several go in 'columns'"
        raise InvalidInput("wrong_length", detail, field)
    return float(numbers[0])


def column(value: Any, field: str, count: int) -> Floats:
    numbers = vector(value, field)
    if len(numbers) != count:
        raise InvalidInput("wrong_length", f"{field} has {len(numbers)} values; reward has {count}", field)
    return numbers


def vector(value: Any, field: str) -> Floats:
    """A bare number, a flat list, or a list nested as n x 1 or 1 x n. The element type is left as it is."""
    numbers = _array(value, field)
    if numbers.size not in (0, max(numbers.shape, default=1)):
        shape = " x ".join(map(str, numbers.shape))
        raise InvalidInput(
            "wrong_shape",
            f"{field} is a {shape} table; it must be one list of numbers, and several rows go in 'columns'",
            field,
        )
    return numbers.reshape(-1)


def row(value: Any, layout: InputSpec, field: str) -> Row:
    width = layout.width
    if type(value) is list:
        try:
            return _packer(width).pack(*value) if len(value) == width else _dense_row(value, layout, field)
        except struct.error:
            return _dense_row(value, layout, field)
    if type(value) is np.ndarray and value.dtype is _FLOAT64 and value.shape == (width,):
        return value.tobytes()
    if isinstance(value, Struct) and layout.row_field == "phi" and (packed := _packed_sparse(value, layout.index_base)):
        return packed
    sparse = _sparse_parts(value, layout, field)
    if sparse is None:
        return _dense_row(value, layout, field)
    indices, values, indptr = sparse
    if indptr is not None and indptr.tolist() != [0, len(indices)]:
        raise InvalidInput("wrong_shape", f"{field} must be one row; several go in 'columns'", field)
    return indices.tobytes(), values.tobytes()


def join(parts: list[Row], layout: InputSpec, dense: bool) -> Rows:
    """Rows from what `row` gave. `dense` says that no part is sparse."""
    if dense:
        if None in parts:
            zeros = bytes(8 * layout.width)
            parts = [part or zeros for part in parts]
        return Rows(np.frombuffer(b"".join(parts)))  # type: ignore[arg-type]
    indptr, indices, values = [0], [], []
    for part in parts:
        row_indices, row_values = part if type(part) is tuple else _nonzeros(part)  # type: ignore[arg-type]
        indptr.append(indptr[-1] + len(row_indices) // 4)
        indices.append(row_indices)
        values.append(row_values)
    return Rows(np.frombuffer(b"".join(values)), np.array(indptr, np.int32), np.frombuffer(b"".join(indices), np.int32))


def rows(value: Any, layout: InputSpec, field: str, count: int | None, ignored: Floats | None = None) -> Rows:
    """A column of `count` rows, or of any number. Rows marked in `ignored` may be empty, or all left out."""
    left_out = value is UNSET or (type(value) is list and not value)
    if left_out and ignored is not None and ignored.all():
        if layout.row_field == "obs":
            return Rows(np.zeros(len(ignored) * layout.width))
        return Rows(NO_VALUES, np.zeros(len(ignored) + 1, np.int32), NO_INDICES)
    sparse = _sparse_parts(value, layout, field)
    if sparse is not None:
        result = _csr(*sparse, field)
    elif isinstance(value, list | tuple) and not all(isinstance(item, int | float) for item in value):
        result = _listed_rows(value, layout, field, count, ignored)
    else:
        result = _dense_rows(value, layout, field, count)
    found = len(result.indptr) - 1 if result.is_sparse else len(result.values) // layout.width
    if count not in (None, found):
        raise InvalidInput("wrong_length", f"{field} has {found} rows; reward has {count} values", field)
    return result


def _listed_rows(items: Any, layout: InputSpec, field: str, count: int | None, ignored: Floats | None) -> Rows:
    one_row = count == 1 or (count is None and len(items) == layout.width)
    if one_row and len(items) > 1 and all(isinstance(item, list) and len(item) == 1 for item in items):
        items = [items]  # the only row, as k x 1
    skipped = ignored.tolist() if ignored is not None and len(ignored) == len(items) else [False] * len(items)
    parts = [
        None if skip else row(item, layout, f"{field}[{position}]")
        for position, (item, skip) in enumerate(zip(items, skipped, strict=True))
    ]
    return join(parts, layout, layout.row_field == "obs" or set(map(type, parts)) == {bytes})


def _dense_rows(value: Any, layout: InputSpec, field: str, count: int | None) -> Rows:
    numbers, width = _array(value, field), layout.width
    if not numbers.size:
        return Rows(NO_VALUES)
    if numbers.ndim < 2 and not isinstance(value, memoryview):  # several rows in a flat list could be in either order
        numbers = numbers.reshape((-1, 1) if width == 1 and count != 1 else (1, -1))
        if len(numbers) == 1 and count not in (None, 1):
            detail = f"{field} is one flat list; it must be a list of {count} rows, as reward has {count} values"
            raise InvalidInput("wrong_length", detail, field)
    elif numbers.ndim < 2:
        count = count or (numbers.size // width if not layout.longer_rows else 1) or 1
        if numbers.size % count:
            detail = f"{field} has {numbers.size} values, which do not make {count} rows of {width}"
            raise InvalidInput("wrong_length", detail, field)
        numbers = numbers.reshape(count, -1)
    numbers = numbers.reshape(len(numbers), -1)
    _check_width(numbers.shape[1], layout, field, "rows of ")
    return Rows(np.ascontiguousarray(numbers[:, :width], np.float64).reshape(-1))


def _dense_row(value: Any, layout: InputSpec, field: str) -> bytes:
    numbers = _array(value, field).reshape(-1) if layout.row_field == "obs" else vector(value, field)
    _check_width(len(numbers), layout, field, "")
    return numbers[: layout.width].astype(np.float64).tobytes()


def _check_width(found: int, layout: InputSpec, field: str, what: str) -> None:
    if found == layout.width or (found > layout.width and layout.longer_rows):
        return
    wanted = f"session has {layout.width} features" if layout.row_field == "phi" else f"encoder reads {layout.width}"
    if layout.row_field == "obs" and layout.width == 1:
        wanted += " (for more inputs, give low and high as lists; for several observations, a table of one column)"
    raise InvalidInput("wrong_length", f"{field} has {what}{found} values; the {wanted}", field)


def _packed_sparse(row: Any, index_base: int) -> tuple[bytes, bytes] | None:
    """A sparse row of plain, sound lists, which NumPy would take five times as long over; else None."""
    indices, values = row.indices, row.values
    try:
        whole = list(map(int, indices))
        if whole != indices or row.indptr is not UNSET or not (values is UNSET or type(values) is list):
            return None
        count = len(whole)
        packed = struct.pack(f"{count}i", *([index - 1 for index in whole] if index_base else whole))
        return packed, _ONE * count if values is UNSET else _packer(count).pack(*values)
    except (TypeError, ValueError, OverflowError, struct.error):
        return None


def _sparse_parts(value: Any, layout: InputSpec, field: str) -> tuple[Ints, Floats, Ints | None] | None:
    """The indices, values and indptr of a sparse row or column; None if it is not sparse."""
    if isinstance(value, Struct):
        indices, values, indptr = value.indices, value.values, value.indptr  # type: ignore[attr-defined]
    elif isinstance(value, dict):
        if unknown := value.keys() - {"indices", "values", "indptr"}:
            raise InvalidInput("unknown_field", "a sparse row has indices and values", f"{field}.{unknown.pop()}")
        indices, values, indptr = (value.get(part, UNSET) for part in ("indices", "values", "indptr"))
    elif hasattr(value, "tocsr"):  # SciPy counts from 0 whatever the session does
        _check_width(value.shape[-1], layout, field, "rows of ")
        matrix = value.reshape(-1, value.shape[-1]).tocsr()
        indices = matrix.indices + layout.index_base if layout.index_base else matrix.indices
        values, indptr = matrix.data, matrix.indptr
    else:
        return None
    if layout.row_field == "obs":
        raise InvalidInput("wrong_type", f"{field} must be a list of numbers", field)
    indices = _whole_numbers(indices, f"{field}.indices")
    values = np.ones(len(indices)) if values is UNSET else vector(values, f"{field}.values")
    if len(values) != len(indices):
        detail = f"{field} has {len(indices)} indices and {len(values)} values"
        raise InvalidInput("wrong_length", detail, f"{field}.values")
    return (
        indices - np.int32(layout.index_base) if layout.index_base else indices,
        np.ascontiguousarray(values, np.float64),
        None if indptr is UNSET else _whole_numbers(indptr, f"{field}.indptr"),
    )


def _csr(indices: Ints, values: Floats, indptr: Ints | None, field: str) -> Rows:
    if indptr is None:
        indptr = np.array([0, len(indices)], np.int32)
    if not len(indptr) or indptr[0] != 0 or indptr[-1] != len(indices) or (indptr[1:] < indptr[:-1]).any():
        detail = f"indptr must start at 0, never fall, and end at the number of indices, {len(indices)}"
        raise InvalidInput("bad_index", detail, f"{field}.indptr")
    return Rows(values, indptr, indices)


def _whole_numbers(value: Any, field: str) -> Ints:
    numbers = vector(value, field)
    if numbers.dtype != np.int32:
        if numbers.dtype == np.bool_:
            raise InvalidInput("wrong_type", f"{field} must hold positions, not a mask", field)
        whole = (np.abs(numbers) <= _LARGEST_INDEX) & (numbers == np.floor(numbers))
        if not whole.all():
            position = int(whole.argmin())
            detail = f"{numbers[position]:g} is not an index: it must be a whole number within the session's features"
            raise InvalidInput("bad_index", detail, f"{field}[{position}]")
    return np.ascontiguousarray(numbers, np.int32)


def _array(value: Any, field: str) -> Floats:
    if value is UNSET:
        hint = "; only a terminated transition may leave it out" if field.endswith("_next") else ""
        raise InvalidInput("missing_field", f"{field} is missing{hint}", field)
    if isinstance(value, memoryview):
        element = np.dtype(_RAW_TYPES.get(field.rpartition(".")[2], "<f8"))
        if value.nbytes % element.itemsize:
            detail = f"{field} has {value.nbytes} bytes, which is not a whole number of {element.name} values"
            raise InvalidInput("wrong_length", detail, field)
        return np.frombuffer(value, element)
    try:
        numbers = np.asarray(value)
    except ValueError:
        raise InvalidInput("wrong_shape", f"{field} holds lists of different lengths", field) from None
    if numbers.dtype.kind not in "biuf":
        raise InvalidInput("wrong_type", f"{field} must hold numbers only", field)
    if field == "rho" and numbers.dtype.kind == "b":
        raise InvalidInput("wrong_type", "rho cannot be true or false; an episode's end goes in terminated", field)
    return numbers


def _nonzeros(part: bytes | None) -> tuple[bytes, bytes]:
    if part is None:
        return b"", b""
    values = np.frombuffer(part)
    indices = np.flatnonzero(values)
    return indices.astype(np.int32).tobytes(), values[indices].tobytes()


@lru_cache(maxsize=256)
def _packer(width: int) -> struct.Struct:
    return struct.Struct(f"{width}d")
