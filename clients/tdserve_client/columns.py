"""Many transitions, an array a field: gathering and checking them, and cutting them into messages."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tdserve_client.errors import TdserveError
from tdserve_client.rows import (
    FLOAT,
    INDEX,
    LARGEST,
    Array,
    Layout,
    SparseRow,
    check_range,
    invalid,
    is_scipy,
    numbers,
    observation,
    sparsified,
)

FLAGS = ("terminated", "truncated")


@dataclass(frozen=True)
class Csr:
    """Sparse rows, with indices that count from the session's `index_base`."""

    indptr: Array
    indices: Array
    values: Array

    def __len__(self) -> int:
        return len(self.indptr) - 1

    def __getitem__(self, rows: slice) -> "Csr":
        indptr = self.indptr[rows.start : rows.stop + 1]
        entries = slice(indptr[0], indptr[-1])
        return Csr(indptr - indptr[0], self.indices[entries], self.values[entries])


Columns = dict[str, Array | Csr]


def gather(layout: Layout, rows: Any, rows_next: Any, reward: Any, **optional: Any) -> Columns:
    """Columns of equal length. Those of `optional` may be None, or one value for all."""
    field, next_field = layout.fields
    rewards = numbers(reward, "reward").ravel()
    count = len(rewards)
    columns: Columns = {"reward": rewards, field: as_rows(layout, rows, field, count)}
    for name, value in optional.items():
        if value is not None:
            array = numbers(value, name)
            columns[name] = array.ravel() if array.ndim else np.broadcast_to(array, count)
    if count and not np.all(optional["terminated"]):
        if isinstance(rows_next, list | tuple) and "terminated" in columns and len(rows_next) == count:
            rows_next = _with_gaps_filled(rows_next, columns["terminated"])
        columns[next_field] = as_rows(layout, rows_next, next_field, count)
    for name, column in columns.items():
        if len(column) != count:
            raise invalid(name, f"has {len(column)} rows; reward has {count}", "wrong_length")
    return columns


def _with_gaps_filled(rows_next: Sequence[Any], terminated: Any) -> Sequence[Any]:
    """What follows a terminated transition is ignored, and may be None or []. Any real row can stand in for it."""
    if len(terminated) != len(rows_next):
        return rows_next
    stand_in = rows_next[int(terminated.argmin())]
    return [stand_in if ended else row for row, ended in zip(rows_next, terminated.tolist(), strict=True)]


def as_rows(layout: Layout, rows: Any, field: str, count: int | None = None) -> Array | Csr:
    """A matrix or CSR. A flat list is the only row, unless it has `count` numbers, one for each row."""
    if is_scipy(rows) and layout.features is not None:
        csr = (rows if rows.ndim == 2 else rows.reshape(1, -1)).tocsr()
        layout.check_width(csr.shape[1], field)
        indices = csr.indices + layout.index_base if layout.index_base else csr.indices
        return Csr(csr.indptr, indices, numbers(csr.data, field))
    if isinstance(rows, Mapping) and layout.features is not None:
        return _csr_from_mapping(layout, rows, field)
    if isinstance(rows, list | tuple) and any(isinstance(row, Mapping) or is_scipy(row) for row in rows):
        return stack_sparse([layout.row(row, f"{field}[{n}]") for n, row in enumerate(rows)], layout.index_base)
    if isinstance(rows, list | tuple) and layout.features is None and any(isinstance(row, tuple) for row in rows):
        rows = [observation(row, f"{field}[{n}]") for n, row in enumerate(rows)]
    matrix = numbers(rows, field)
    if not matrix.size and not count:
        return matrix.reshape(0, 0)
    length = len(matrix) if matrix.ndim > 1 or (matrix.ndim and len(matrix) == count) else 1
    matrix = matrix.reshape(length, matrix.size // max(length, 1))
    layout.check_width(matrix.shape[1], field)
    return matrix


def _csr_from_mapping(layout: Layout, rows: Mapping[str, Any], field: str) -> Csr:
    if "indptr" not in rows:
        return stack_sparse([layout.row(rows, field)], layout.index_base)
    entries = layout.row({key: value for key, value in rows.items() if key != "indptr"}, field)
    assert isinstance(entries, SparseRow)
    indptr = numbers(rows["indptr"], f"{field}.indptr").ravel()
    ends_fit = len(indptr) and indptr[0] == 0 and indptr[-1] == len(entries.indices)
    if not ends_fit or (indptr[1:] < indptr[:-1]).any() or (indptr != np.floor(indptr)).any():
        raise invalid(f"{field}.indptr", "must rise from 0 to the number of indices", "bad_index")
    return Csr(indptr.astype(np.int64), *entries)


def stack_sparse(rows: Sequence[Array | SparseRow], index_base: int) -> Csr:
    sparse = [row if isinstance(row, SparseRow) else sparsified(row, index_base) for row in rows]
    indices, values = zip(*sparse, strict=True)
    return Csr(np.cumsum([0, *map(len, indices)]), np.concatenate(indices), np.concatenate(values))


def cut(columns: Columns, size: int) -> Iterator[tuple[int, Columns]]:
    """Views of about `size` bytes, or of one row where that is larger, each with the position of its first row."""
    count = len(next(iter(columns.values())))
    sparse = [column.indptr for column in columns.values() if isinstance(column, Csr)]
    row_bytes = sum(4 if isinstance(column, Csr) else 8 * column[:1].size for column in columns.values())
    start = 0
    while start < count:
        stop = min(start + size // max(row_bytes, 1), count)
        if sparse:
            entries = sum(indptr[start + 1 : stop + 1].astype(np.int64) - int(indptr[start]) for indptr in sparse)
            stop = start + int(np.searchsorted(12 * entries + row_bytes * np.arange(1, stop - start + 1), size))
        stop = max(stop, start + 1)
        yield start, {name: column[start:stop] for name, column in columns.items()}
        start = stop


def check(columns: Columns, size: int) -> None:
    """Find bad numbers before anything is sent. Piece by piece, so that each is read from memory once."""
    for start, piece in cut(columns, size):
        for name, column in piece.items():
            try:
                _check_column(column, name, start)
            except TdserveError:
                if not (name.endswith("_next") and "terminated" in piece):
                    raise
                _check_column(_zeroed(column, np.asarray(piece["terminated"], bool)), name, start)


def _check_column(column: Array | Csr, name: str, start: int) -> None:
    if not isinstance(column, Csr):
        check_range(column, name, start)
        if name in FLAGS and column.dtype.kind == "f" and (column % 1).any():
            raise invalid(name, "must be true or false", "out_of_range")
    elif not (fine := np.abs(column.values.astype(FLOAT, copy=False)) <= LARGEST).all():
        row = int(np.searchsorted(column.indptr, fine.argmin(), side="right")) - 1
        check_range(column[row : row + 1].values, f"{name}[{start + row}].values")


def _zeroed(rows: Array | Csr, ignored: Array) -> Array | Csr:
    if isinstance(rows, Csr):
        return Csr(rows.indptr, rows.indices, np.where(ignored.repeat(np.diff(rows.indptr)), 0, rows.values))
    return np.where(ignored[:, None], 0, rows)


def to_message(columns: Columns, layout: Layout) -> dict[str, Any]:
    """Raw little-endian columns, less those that only repeat their default."""
    defaults = {"rho": 1, "gamma": layout.gamma, "terminated": 0, "truncated": 0}
    raw: dict[str, Any] = {}
    for name, column in columns.items():
        if isinstance(column, Csr):
            indptr, indices = _raw(column.indptr, INDEX), _raw(column.indices, INDEX)
            raw[name] = {"indptr": indptr, "indices": indices, "values": _raw(column.values, FLOAT)}
        elif name not in defaults or (column != np.float64(defaults[name])).any():
            raw[name] = _raw(column, np.dtype(np.uint8) if name in FLAGS else FLOAT)
    return {"columns": raw}


def _raw(array: Array, dtype: np.dtype[Any]) -> memoryview:
    return np.ascontiguousarray(array, dtype).ravel().data
