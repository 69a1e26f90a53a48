"""A stream's buffered transitions. Making one copies and checks it, and is nearly the whole cost of `Stream.send`."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from tdserve_client.columns import Columns, Csr
from tdserve_client.rows import (
    FLOAT,
    INDEX,
    NUMBER_TYPES,
    Layout,
    SparseRow,
    check_not_flags,
    check_range,
    invalid,
    numbers,
    sparsified,
)

Copy = bytes | tuple[bytes, bytes]  # a dense row's values, or a sparse row's indices and values
# The scalars, then both rows. Where a row is sparse: the scalars, then the indices and values of each row.
Record = bytes | tuple[bytes, ...]

SCALARS = np.dtype(
    {"names": ["reward", "rho", "gamma", "terminated", "truncated"], "formats": [FLOAT] * 3 + ["?"] * 2, "itemsize": 32}
)
pack_scalars = struct.Struct("<3d2?6x").pack
ONE = struct.pack("<d", 1)

# A float64's last byte holds its sign and the top of its exponent. This table maps those of NaN, infinity and every
# size from 3e48 to a byte that is not ASCII, which finds suspect numbers in a short row far sooner than NumPy does.
SUSPECT = bytes(0xFF if byte & 0x7F >= 0x4A else 0 for byte in range(256))


class Recorder:
    """The usual forms of input take a quick path. Any other, and any mistake, is left to `Layout`."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._field, self._next_field = layout.fields
        self._index_end = (layout.features or 0) + layout.index_base
        self._set_width(layout.features)  # with an encoder, the first observation sets it

    def record(
        self, row: Any, reward: Any, row_next: Any, rho: Any, terminated: Any, truncated: Any, gamma: Any
    ) -> Record:
        if gamma is None:
            gamma = self._layout.gamma
        if type(rho) not in NUMBER_TYPES:  # spares the usual rho a call
            check_not_flags(rho)
        try:
            scalars = pack_scalars(reward, rho, gamma, terminated, truncated)
            usual = rho >= 0 and 0 <= gamma <= 1
        except (struct.error, TypeError, ValueError):
            usual = False
        if not usual:
            scalars = _pack_carefully(reward=reward, rho=rho, gamma=gamma, terminated=terminated, truncated=truncated)

        values = self._copy(row, self._field)
        if not terminated:
            next_values = self._copy(row_next, self._next_field)
        else:
            next_values = bytes(len(values)) if isinstance(values, bytes) else (b"", b"")
        record: Record
        if isinstance(values, bytes) and isinstance(next_values, bytes):
            record = floats = b"".join((scalars, values, next_values))
        else:
            record = scalars, *self._sparse(values), *self._sparse(next_values)
            floats, values, next_values = b"".join(record[::2]), record[2], record[4]
        if not floats[7::8].translate(SUSPECT).isascii():
            _pack_carefully(reward=reward, rho=rho)
            check_range(np.frombuffer(values, FLOAT), self._field)
            check_range(np.frombuffer(next_values, FLOAT), self._next_field)
        return record

    def columns(self, records: list[Any]) -> Columns:
        columns: Columns
        if tuple in map(type, records):  # some rows are sparse, so all are sent that way
            parts = list(zip(*map(self._sparse_record, records), strict=True))
            scalars = np.frombuffer(b"".join(parts[0]), SCALARS)
            columns = {self._field: _csr(parts[1], parts[2]), self._next_field: _csr(parts[3], parts[4])}
        else:
            table = np.frombuffer(b"".join(records), [("scalars", SCALARS), ("rows", FLOAT, (2, self._width))])
            scalars = table["scalars"]
            columns = {self._field: table["rows"][:, 0], self._next_field: table["rows"][:, 1]}
        return columns | {name: scalars[name] for name in SCALARS.names or ()}

    def _set_width(self, width: int | None) -> None:
        self._width, self._shape = width, (width,)
        self._pack_row = struct.Struct(f"<{width or 0}d").pack

    def _copy(self, row: Any, field: str) -> Copy:
        kind = type(row)
        try:
            if kind is np.ndarray:
                if row.shape == self._shape:
                    copy: bytes = (row if row.dtype is FLOAT else row.astype(FLOAT, casting="safe")).tobytes()
                    return copy
            elif (kind is list or kind is tuple) and row:
                return self._pack_row(*row)
            elif kind is dict:
                indices = row["indices"].tolist() if type(row["indices"]) is np.ndarray else row["indices"]
                count = len(indices)
                if len(row) <= 2 and self._layout.index_base <= min(indices) and max(indices) < self._index_end:
                    values = ONE * count if len(row) == 1 else struct.pack(f"<{count}d", *row["values"])
                    return struct.pack(f"<{count}i", *indices), values
            elif kind is int or kind is float:
                return self._pack_row(row)
        except (struct.error, KeyError, TypeError, ValueError):
            pass

        row = self._layout.row(row, field)
        if isinstance(row, SparseRow):
            return _sparse_copy(row)
        if not len(row):
            raise invalid(field, "is empty", "wrong_length")
        if self._width is None:
            self._set_width(len(row))
        if len(row) != self._width:
            raise invalid(field, f"has {len(row)} values; the stream's first had {self._width}", "wrong_length")
        return bytes(row.data)

    def _sparse(self, copy: Copy) -> tuple[bytes, bytes]:
        if isinstance(copy, tuple):
            return copy
        return _sparse_copy(sparsified(np.frombuffer(copy, FLOAT), self._layout.index_base))

    def _sparse_record(self, record: Record) -> tuple[bytes, ...]:
        if isinstance(record, tuple):
            return record
        start, middle = SCALARS.itemsize, (SCALARS.itemsize + len(record)) // 2
        return record[:start], *self._sparse(record[start:middle]), *self._sparse(record[middle:])


def _sparse_copy(row: SparseRow) -> tuple[bytes, bytes]:
    return row.indices.astype(INDEX).tobytes(), row.values.astype(FLOAT).tobytes()


def _csr(indices: Sequence[bytes], values: Sequence[bytes]) -> Csr:
    indptr = np.cumsum([0, *map(len, indices)]) // INDEX.itemsize
    return Csr(indptr, np.frombuffer(b"".join(indices), INDEX), np.frombuffer(b"".join(values), FLOAT))


def _pack_carefully(**scalars: Any) -> bytes:
    """Take one-element arrays for numbers, and name whatever is wrong."""
    packed = np.zeros(1, SCALARS)
    for name, value in scalars.items():
        array = numbers(value, name)
        if array.size != 1:
            raise invalid(name, f"must be one number, not {array.size}", "wrong_length")
        check_range(array.reshape(()), name)
        packed[name] = array.item()
    return packed.tobytes()
