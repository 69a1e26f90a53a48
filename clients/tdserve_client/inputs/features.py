"""One row or a column of rows, in any spelling, as `Rows`. Each error's `field` is relative to the message."""

import struct
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from tdserve_client.batch import NO_INDICES, NO_ROWS, NO_VALUES, InputSpec, Rows
from tdserve_client.errors import InvalidInput
from tdserve_client.inputs import named, sparse
from tdserve_client.inputs.arrays import (
    FLOAT64,
    INT32,
    WHERE_SEVERAL_GO,
    Array,
    as_mapping,
    can_pack,
    is_raw,
    is_scalar,
    left_out,
    numbers,
    require_room,
    vector,
)

# A row that is to be joined to others: dense float64s; sparse int32 indices and float64 values; or None for zeros.
Packed = bytes | tuple[bytes, bytes] | None

_new = tuple.__new__  # makes Rows in half the time that calling the class takes


def row(value: Any, spec: InputSpec, field: str) -> Rows:
    """The values may be the caller's own array."""
    kind = type(value)
    if kind is np.ndarray:
        if value.shape == (spec.width,):
            if value.dtype is FLOAT64 and value.strides == (8,):
                return _new(Rows, (value, NO_INDICES, NO_INDICES))
            if value.dtype.kind in "biuf":
                return _new(Rows, (value.astype(FLOAT64), NO_INDICES, NO_INDICES))
    elif ((kind is list or kind is tuple) and can_pack(value)) or kind is int or kind is float:
        try:
            values = spec.pack_row(*value) if kind is list or kind is tuple else spec.pack_row(value)
            return _new(Rows, (np.frombuffer(values), NO_INDICES, NO_INDICES))
        except (struct.error, OverflowError):
            pass
    elif kind is bytes and len(value) == 8 * spec.width:
        return _new(Rows, (np.frombuffer(value), NO_INDICES, NO_INDICES))
    elif kind is dict and spec.names and (by_name := named.packed(value, spec)):
        return _new(Rows, (np.frombuffer(by_name), NO_INDICES, NO_INDICES))
    elif kind is dict and spec.takes_sparse and (entries := sparse.packed(value, spec.index_base)):
        indptr = np.array((0, len(entries[0]) // 4), INT32)
        return _new(Rows, (np.frombuffer(entries[1]), indptr, np.frombuffer(entries[0], INT32)))

    found = _sparse_or_named(value, spec, field)
    if found is None:
        flat = _flattened(value, field) if spec.has_encoder else vector(value, field, spec.signals)
        return _dense(flat[None], spec, field, "")
    if found.length(spec.width) != 1:
        raise InvalidInput("wrong_shape", f"{field} must be one row; several go in {WHERE_SEVERAL_GO}", field)
    return found


def packed(value: Any, spec: InputSpec, field: str) -> bytes | tuple[bytes, bytes]:
    """A copy of one row."""
    kind = type(value)
    if kind is np.ndarray:
        if value.dtype is FLOAT64 and value.shape == (spec.width,):
            return value.tobytes()  # type: ignore[no-any-return]
    elif (kind is list or kind is tuple) and can_pack(value):
        try:
            return spec.pack_row(*value)
        except (struct.error, OverflowError):
            pass
    elif kind is bytes and len(value) == 8 * spec.width:
        return value  # type: ignore[no-any-return]
    elif kind is dict and spec.names and (by_name := named.packed(value, spec)):
        return by_name
    elif kind is dict and spec.takes_sparse and (found := sparse.packed(value, spec.index_base)):
        return found
    values, indptr, indices = row(value, spec, field)
    return (indices.tobytes(), values.tobytes()) if len(indptr) else values.tobytes()


def column(value: Any, spec: InputSpec, field: str, count: int | None, skipped: Array | None = None) -> Rows:
    """`count` rows, or any number. Of listed rows, those that `skipped` marks are not looked at."""
    is_series = hasattr(value, "iloc") and value.ndim == 1
    if _holds_rows(value) or (is_series and spec.width == 1 < len(value)):  # its labels are of rows
        value = list(value)
    has_gaps = skipped is not None and isinstance(value, list | tuple) and len(value) == len(skipped) and skipped.any()
    if isinstance(value, list | tuple) and (has_gaps or not all(map(is_scalar, value))):
        found = _listed(value, spec, field, count, skipped)
    else:
        found = _sparse_or_named(value, spec, field) or _table(value, spec, field, count)
    if count not in (None, found.length(spec.width)):
        raise _wrong_count(f"{field} has {found.length(spec.width)} rows", count, field)
    return found


def is_several(value: Any, spec: InputSpec) -> bool:
    """Whether a caller who may give one row or several gave several."""
    if _holds_rows(value):
        return True
    if (parts := as_mapping(value)) is not None and not is_raw(value):
        return not all(map(is_scalar, parts.values())) if named.has_names(parts, spec) else "indptr" in parts
    if isinstance(value, list | tuple):
        if not value or is_scalar(value[0]):
            return not value
        if isinstance(value, tuple) and spec.has_encoder:  # one observation in parts, if it can be
            return not _fits(len(_flattened(value, "obs")), spec)
        return not (len(value) == spec.width and _is_upright(value))
    shape = tuple(getattr(value, "shape", ()))
    if len(shape) < 2 or hasattr(value, "columns"):
        return len(shape) == 2
    is_grid = spec.has_encoder and shape[0] > 1 and np.prod(shape) == spec.width
    return not (is_grid or shape == (spec.width, 1) != (1, 1))


def is_empty(value: Any) -> bool:
    if isinstance(value, list | tuple | bytes | memoryview):
        return not len(value)
    return left_out(value) or (isinstance(value, np.ndarray) and not value.size)


def zeros(count: int, spec: InputSpec, as_sparse: bool) -> Rows:
    if as_sparse:
        return Rows(NO_VALUES, np.zeros(count + 1, np.int32), NO_INDICES)
    return Rows(np.zeros(count * spec.width))


def stacked(parts: Sequence[Packed], spec: InputSpec, field: str, beside: Rows = NO_ROWS) -> Rows:
    """Single rows as a column. It is sparse if any of them is, or if zeros would far outweigh what was given."""
    kinds = set(map(type, parts))
    if kinds <= {bytes}:
        return Rows(np.frombuffer(b"".join(parts)))  # type: ignore[arg-type]
    given = (len(parts) - parts.count(None)) * spec.width + len(beside.values)
    if tuple not in kinds and not (spec.takes_sparse and (beside.is_sparse or 2 * given < len(parts) * spec.width)):
        require_room(len(parts) * spec.width, given, field)
        absent = bytes(8 * spec.width)
        return Rows(np.frombuffer(b"".join([part or absent for part in parts])))  # type: ignore[misc]
    indices, values = zip(*(parts if kinds == {tuple} else map(_entries, parts)), strict=True)
    indptr = (np.cumsum([0, *map(len, indices)]) // INT32.itemsize).astype(INT32)
    return Rows(np.frombuffer(b"".join(values)), indptr, np.frombuffer(b"".join(indices), INT32))


def _entries(part: Packed) -> tuple[bytes, bytes]:
    if not isinstance(part, bytes):
        return part or (b"", b"")
    values = np.frombuffer(part)
    indices = np.flatnonzero(values)
    return indices.astype(INT32).tobytes(), values[indices].tobytes()


def _sparse_or_named(value: Any, spec: InputSpec, field: str) -> Rows | None:
    """None for rows that are dense and go by position."""
    if type(value) is np.ndarray or type(value) is list:
        return None
    parts = as_mapping(value)
    if parts is None and not hasattr(value, "tocsr"):
        labels = named.labels_of(value, spec, field)
        return None if labels is None else named.from_labelled(value, labels, spec, field)
    if parts is not None and "data" in parts and is_raw(value) and ("dtype" in parts or spec.names is None):
        return None
    if parts is not None and named.has_names(parts, spec):
        return named.from_mapping(parts, spec, field)
    if not spec.takes_sparse:
        raise InvalidInput("wrong_type", f"{field} must be a list of numbers", field)
    if parts is None:
        return sparse.from_scipy(value, spec, field)
    return sparse.from_parts(parts, spec, field)


def _flattened(value: Any, field: str, depth: int = 0) -> Array:
    """An observation: a number, an array, or tuples of them."""
    if isinstance(value, list | tuple) and depth < 8 and not all(map(is_scalar, value)):
        return np.concatenate([_flattened(part, f"{field}[{n}]", depth + 1) for n, part in enumerate(value)])
    return numbers(value, field).reshape(-1)


def _holds_rows(value: Any) -> bool:
    """Whether this is a deque, or an array or a Series of objects, whose items are themselves rows."""
    of_objects = isinstance(value, deque) or (getattr(value, "dtype", None) == np.object_ and value.ndim == 1)
    return of_objects and not all(map(is_scalar, value))


def _is_upright(items: Sequence[Any]) -> bool:
    """Whether lists are nested as k x 1."""
    return len(items) > 1 and all(type(item) is list and len(item) == 1 for item in items)


def _listed(items: Sequence[Any], spec: InputSpec, field: str, count: int | None, skipped: Array | None) -> Rows:
    one_row = count == 1 or (count is None and len(items) == spec.width)
    in_parts = count == 1 < len(items) and isinstance(items, tuple) and spec.has_encoder
    if in_parts or (one_row and _is_upright(items)):
        items = [items]
    if spec.signals:  # a reading by name is filled out with missing values
        given = sum(len(item) if isinstance(item, dict) else spec.width for item in items)
        require_room(len(items) * spec.width, given, field)
    skips = skipped.tolist() if skipped is not None and len(skipped) == len(items) else [False] * len(items)
    parts = [None if skips[n] else packed(item, spec, f"{field}[{n}]") for n, item in enumerate(items)]
    return stacked(parts, spec, field)


def _table(value: Any, spec: InputSpec, field: str, count: int | None) -> Rows:
    table, width = numbers(value, field, spec.signals), spec.width
    if not table.size:
        return NO_ROWS
    if is_raw(value):
        count = count or (1 if spec.longer_rows else table.size // width) or 1
        if table.size % count:
            detail = f"{field} has {table.size} values, which do not make {count} rows of {width}"
            raise InvalidInput("wrong_length", detail, field)
        table = table.reshape(count, -1)
    elif table.ndim < 2:  # several rows in a flat list could be in either order
        table = table.reshape((-1, 1) if width == 1 and count != 1 else (1, -1))
        if len(table) == 1 and count not in (None, 1):
            raise _wrong_count(f"{field} is one flat list", count, field)
    elif table.shape == (width, 1) and count in (None, 1):
        table = table.T
    return _dense(table.reshape(len(table), -1), spec, field, "rows of ")


def _fits(length: int, spec: InputSpec) -> bool:
    return length == spec.width or (length > spec.width and spec.longer_rows)


def _dense(table: Array, spec: InputSpec, field: str, what: str) -> Rows:
    if _fits(table.shape[1], spec):
        return Rows(np.ascontiguousarray(table[:, : spec.width], np.float64).reshape(-1))
    wanted = f"session has {spec.width} {'signals' if spec.signals else 'features'}"
    if spec.has_encoder:
        wanted = f"encoder reads {spec.width}"
    if spec.has_encoder and spec.width == 1:
        wanted += " (for more inputs, give low and high as lists; for several observations, a table of one column)"
    raise InvalidInput("wrong_length", f"{field} has {what}{table.shape[1]} values; the {wanted}", field)


def _wrong_count(found: str, count: int | None, field: str) -> InvalidInput:
    return InvalidInput("wrong_length", f"{found}; it must have {count} rows, as many as reward or count has", field)
