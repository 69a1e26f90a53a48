"""Sparse rows: {"indices", "values"}, CSR with "indptr", and SciPy's."""

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from tdserve_client.batch import InputSpec, Ints, Rows
from tdserve_client.errors import InvalidInput
from tdserve_client.inputs.arrays import INT32, NUMBER_TYPES, can_pack, left_out, vector

PARTS = frozenset({"indices", "values", "indptr"})
_LARGEST_INDEX = 2**31 - 2
_ONE = struct.pack("d", 1)


def packed(parts: Mapping[Any, Any], index_base: int) -> tuple[bytes, bytes] | None:
    """The indices and values of a row of plain lists or bytes, which NumPy would take far longer over; else None."""
    indices, values = parts.get("indices"), parts.get("values")
    if type(indices) is bytes and type(values) is bytes and len(parts) == 2 and not index_base:
        return (indices, values) if 2 * len(indices) == len(values) and not len(indices) % 4 else None
    if type(indices) is np.ndarray and indices.size < 256:
        indices = indices.tolist()
    if type(indices) is not list or len(parts) != (1 if values is None else 2):
        return None
    if values is not None and not (type(values) is list and can_pack(values)):
        return None
    count, kinds = len(indices), set(map(type, indices))
    try:
        whole = indices if kinds == {int} else list(map(int, indices))
        if not kinds <= NUMBER_TYPES or whole != indices:
            return None
        positions = struct.pack(f"{count}i", *([index - 1 for index in whole] if index_base else whole))
        return positions, _ONE * count if values is None else struct.pack(f"{count}d", *values)
    except (TypeError, ValueError, OverflowError, struct.error):
        return None


def from_parts(parts: Mapping[Any, Any], spec: InputSpec, field: str) -> Rows:
    """One row, or with `indptr` any number."""
    for name in parts:
        if name not in PARTS:
            shown = str(name)[:40]
            hint = "" if "indices" in parts else "; rows by name need a session whose features are named"
            detail = f"unknown field {shown!r}; a sparse row has indices and values{hint}"
            raise InvalidInput("unknown_field", detail, f"{field}.{shown}")
    indices = _whole_numbers(parts.get("indices"), f"{field}.indices")
    given = parts.get("values")
    values = np.ones(len(indices)) if left_out(given) else vector(given, f"{field}.values")
    if len(values) != len(indices):
        detail = f"{field} has {len(indices)} indices and {len(values)} values"
        raise InvalidInput("wrong_length", detail, f"{field}.values")
    indptr = _whole_numbers(parts.get("indptr", [0, len(indices)]), f"{field}.indptr")
    if not len(indptr) or indptr[0] != 0 or indptr[-1] != len(indices) or (indptr[1:] < indptr[:-1]).any():
        detail = f"indptr must start at 0, never fall, and end at the number of indices, {len(indices)}"
        raise InvalidInput("bad_index", detail, f"{field}.indptr")
    if spec.index_base:
        indices = indices - np.int32(spec.index_base)
    return Rows(np.ascontiguousarray(values, np.float64), indptr, indices)


def from_scipy(matrix: Any, spec: InputSpec, field: str) -> Rows:
    """SciPy counts from 0 whatever the session does."""
    if matrix.ndim == 1 or matrix.shape == (spec.width, 1) != (1, 1):
        matrix = matrix.reshape(1, -1)
    if matrix.shape[1:] != (spec.width,):
        detail = f"{field} has rows of {matrix.shape[-1]} values; the session has {spec.width} features"
        raise InvalidInput("wrong_length", detail, field)
    csr = matrix.tocsr()
    values = np.ascontiguousarray(vector(csr.data[: csr.nnz], f"{field}.values"), np.float64)
    return Rows(values, _whole_numbers(csr.indptr, field), _whole_numbers(csr.indices[: csr.nnz], field))


def _whole_numbers(value: Any, field: str) -> Ints:
    given = vector(value, field)
    if given.dtype.kind == "b":
        raise InvalidInput("wrong_type", f"{field} must hold positions, not a mask of true and false", field)
    if given.dtype != INT32:
        exact = given.astype(np.float64, copy=False)
        whole = (np.abs(exact) <= _LARGEST_INDEX) & (exact == np.floor(exact))
        if not whole.all():
            position = int(whole.argmin())
            detail = f"{exact[position]:g} is not an index: it must be a whole number within the session's features"
            raise InvalidInput("bad_index", detail, f"{field}[{position}]")
    return np.ascontiguousarray(given, np.int32)
