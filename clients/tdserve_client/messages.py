"""Batches as the fields of MessagePack messages, in raw bytes, and the raw numbers of replies as arrays."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tdserve_client.batch import GAMMA, OUTCOME_FIELDS, REWARD, TERMINATED, Batch, Floats, InputSpec, Rows
from tdserve_client.inputs.batches import SHIFTED
from tdserve_client.transport.channel import Fields


def cuts(count: int, size: int, row_bytes: int, *columns: Rows) -> Iterator[tuple[int, int]]:
    """Ranges of about `size` bytes, or of one row where that is larger. `row_bytes` leaves out sparse entries."""
    ends = row_bytes * np.arange(count + 1)
    for column in columns:
        ends += 12 * column.indptr.astype(np.int64) if column.is_sparse else 0
    start = 0
    while start < count:
        stop = max(int(np.searchsorted(ends, ends[start] + size, side="right")) - 1, start + 1)
        yield start, stop
        start = stop


def split(batch: Batch, spec: InputSpec, size: int, each: bool) -> Iterator[tuple[Batch, Fields]]:
    """Parts with their messages, each of about `size` bytes together with its reply's values if it asks for `each`.

    Where each next row is the following transition's row, as in most data, it is sent only once.
    """
    dense = 0 if batch.phi.is_sparse else spec.width
    others = 3 + each * (spec.predictions or 1)
    others += sum(table.shape[1] for table in (batch.tables or {}).values() if len(table) > 1)
    for start, stop in cuts(len(batch), size, 8 * (dense + others), batch.phi, batch.phi_next):
        piece = batch.part(start, stop, spec.width)
        if batch.observed:
            yield piece, _many(piece, spec, each, {"observe": _observed(piece, spec)})
        elif dense and _is_chained(piece, dense):
            chain = np.concatenate((piece.phi.values, piece.phi_next.values[-dense:]))
            yield piece, _many(piece, spec, each, {spec.row_field: chain.data, spec.next_field: SHIFTED})
        else:
            for first, last in cuts(len(piece), size, 8 * (2 * dense + others)):
                part = piece.part(first, last, spec.width)
                rows = {spec.row_field: column(part.phi, spec), spec.next_field: column(part.phi_next, spec)}
                yield part, _many(part, spec, each, rows)


def one(batch: Batch, spec: InputSpec) -> Fields:
    """A batch of one, in the form that the server reads fastest."""
    fields = {"observe" if batch.observed else spec.row_field: [] if batch.blank is not None else row(batch.phi, spec)}
    reward, rho, gamma, terminated, truncated = batch.outcomes[0].tolist()
    if not (batch.observed or terminated):
        fields[spec.next_field] = row(batch.phi_next, spec)
    if not spec.signals:
        if not (batch.observed and reward != reward):
            fields["reward"] = reward
        if rho != 1:
            fields["rho"] = rho
        if gamma != spec.gamma:
            fields["gamma"] = gamma
    if terminated:
        fields["terminated"] = True if terminated == 1 else terminated
    if truncated:
        fields["truncated"] = True if truncated == 1 else truncated
    if batch.times is not None and not np.isnan(batch.times[0]):
        fields["time"] = float(batch.times[0])
    for field, table in (batch.tables or {}).items():
        fields[field] = _raw(table)
        if table is spec.gammas:
            del fields[field]
    if spec.predictions:
        fields["raw"] = True
    return fields


def last_observation(batch: Batch, spec: InputSpec) -> Fields:
    """A message that begins an episode at the batch's last row. It shares no memory with the caller's arrays."""
    count = len(batch)
    fields = {"observe": row(batch.phi.part(count - 1, count, spec.width).copy(), spec)}
    if batch.times is not None and not np.isnan(batch.times[-1]):
        fields["time"] = float(batch.times[-1])
    return fields


def row(rows: Rows, spec: InputSpec) -> Any:
    if not rows.is_sparse:
        return rows.values.data
    indices = rows.indices + np.int32(spec.index_base) if spec.index_base else rows.indices
    return {"indices": indices.data, "values": rows.values.data}


def column(rows: Rows, spec: InputSpec) -> Any:
    return row(rows, spec) | {"indptr": rows.indptr.data} if rows.is_sparse else rows.values.data


def array(sent: Any) -> Any:
    """A reply's list of numbers as an array, with NaN for null. A single number, or None, stays as it is."""
    if isinstance(sent, bytes):
        return np.frombuffer(sent).copy()
    return np.array(sent, np.float64) if isinstance(sent, list) else sent


def _many(batch: Batch, spec: InputSpec, each: bool, columns: Fields) -> Fields:
    """Adds the outcomes to the columns of rows, less those that only repeat their default."""
    defaults = (None, 1, None if isinstance(spec.gamma, tuple) else spec.gamma, 0, 0)
    for place in range(TERMINATED if spec.signals else REWARD, len(OUTCOME_FIELDS)):
        field, values = OUTCOME_FIELDS[place], batch.outcomes[:, place]
        if (table := (batch.tables or {}).get(field)) is not None:
            if table is not spec.gammas:
                columns[field] = _raw(table) if len(table) == len(batch) else table.tolist()
        elif defaults[place] is None or (values != defaults[place]).any():
            columns[field] = _raw(values) if place <= GAMMA else _flags(values)
    if batch.times is not None:
        columns["time"] = _raw(batch.times)
    wishes = {"each": each, "raw": each or bool(spec.predictions)}
    return {"columns": columns, "count": len(batch)} | {name: True for name, wished in wishes.items() if wished}


def _is_chained(batch: Batch, width: int) -> bool:
    following, next_rows = (
        batch.phi.values[width:].reshape(-1, width),
        batch.phi_next.values[:-width].reshape(-1, width),
    )
    if following.ctypes.data == next_rows.ctypes.data:  # as in learn_many(rows[:-1], reward, rows[1:])
        return True
    terminated = batch.outcomes[:-1, TERMINATED] != 0
    for some in slice(4), slice(None):  # the first few tell most other data apart
        differs = following[some] != next_rows[some]
        differs[terminated[some]] = False
        if differs.any():
            return False
    return True


def _observed(batch: Batch, spec: InputSpec) -> Any:
    if batch.blank is None or not batch.blank.any():
        return column(batch.phi, spec)
    return [[] if blank else row(batch.phi.part(n, n + 1, spec.width), spec) for n, blank in enumerate(batch.blank)]


def _flags(values: Floats) -> Any:
    """An observation's may be anything, as those that begin an episode are ignored."""
    flags = values == 1
    return flags.view(np.uint8).data if (flags == values).all() else {"dtype": "float64", "data": _raw(values)}


def _raw(values: Floats) -> memoryview:
    return np.ascontiguousarray(values).reshape(-1).data
