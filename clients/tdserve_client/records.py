"""A stream's buffered steps. Making one converts, copies and checks it, and is nearly the whole cost of `send`."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from tdserve_client import inputs
from tdserve_client.batch import NO_ROWS, TERMINATED, Batch, InputSpec
from tdserve_client.inputs import batches, features, outcomes
from tdserve_client.inputs.features import Packed, packed
from tdserve_client.inputs.outcomes import Tables, of_one, unpack

# Its kind, which it shares with those that it can be sent with; its size in bytes; its outcome, tables and row; and
# a transition's next row or an observation's time.
Record = tuple[Any, int, bytes, Tables, Packed, Any]

# A float64's last byte holds its sign and the top of its exponent. This table maps those of NaN, infinity and every
# size from 3e48 to a byte that is not ASCII, which finds suspect numbers in a short row far sooner than NumPy does.
_SUSPECT = bytes(0xFF if byte & 0x7F >= 0x4A else 0 for byte in range(256))
_FLAGS = (0.0, 1.0)


def transition(
    spec: InputSpec, phi: Any, reward: Any, phi_next: Any, rho: Any, terminated: Any, truncated: Any, gamma: Any
) -> Record:
    outcome, tables = of_one(spec, reward, rho, gamma, terminated, truncated)
    _, rho, gamma, terminated, truncated = unpack(outcome)
    row = packed(phi, spec, spec.row_field)
    next_row = None if terminated else packed(phi_next, spec, spec.next_field)
    if type(row) is bytes and type(next_row) is bytes:
        floats, sound = b"".join((outcome, row, next_row)), True
    else:
        floats, sound = _floats(spec, outcome, row, next_row)
    sound = sound and rho >= 0 and 0 <= gamma <= 1 and terminated in _FLAGS and truncated in _FLAGS
    if tables or not (sound and floats[7::8].translate(_SUSPECT).isascii()):
        inputs.check(batches.joined(spec, [outcome], [tables], [row], [next_row], batches.ONE), spec)
        return _kind(spec, False, tables), len(floats) + _size(tables), outcome, tables, row, next_row
    return (False, ()), len(floats), outcome, tables, row, next_row


def observation(spec: InputSpec, batch: Batch, continuing: bool) -> tuple[Record, bool]:
    """The record of a converted observation, and whether an episode is open after it."""
    outcome, tables, (values, indptr, indices) = batch.outcomes.tobytes(), batch.tables, batch.phi
    row: Packed = (indices.tobytes(), values.tobytes()) if len(indptr) else values.tobytes()
    _, rho, gamma, terminated, truncated = unpack(outcome)
    floats, sound = _floats(spec, outcome, row)
    sound = sound and rho >= 0 and 0 <= gamma <= 1 and terminated in _FLAGS and truncated in _FLAGS
    if tables or not (sound and floats[7::8].translate(_SUSPECT).isascii()):
        inputs.check(batch, spec, np.array([continuing]))
    if batch.blank is not None:
        row = None
    time = np.nan if batch.times is None else batch.times.item()
    is_open = row is not None and not (continuing and (terminated or truncated))
    return (_kind(spec, True, tables), len(floats) + _size(tables), outcome, tables, row, time), is_open


def joined(spec: InputSpec, records: Sequence[Record]) -> Iterator[Batch]:
    for (observed, _), run in groupby(records, itemgetter(0)):
        _, _, steps, tables, rows, rest = zip(*run, strict=True)
        if not observed:
            yield batches.joined(spec, steps, tables, rows, rest)
            continue
        table = np.frombuffer(b"".join(steps)).reshape(len(steps), -1)
        blank = np.array([row is None for row in rows]) if table[:, TERMINATED].any() else None
        times = np.array(rest) if spec.signals and not np.isnan(rest).all() else None
        column, stacked = features.stacked(rows, spec, "observe"), outcomes.stacked_tables(tables, table)
        yield Batch(column, NO_ROWS, table, tables=stacked, observed=True, blank=blank, times=times)


def _floats(spec: InputSpec, outcome: bytes, *rows: Packed) -> tuple[bytes, bool]:
    """All the numbers of a step, and whether its indices are in range."""
    floats, sound = outcome, True
    for row in rows:
        if type(row) is tuple:
            floats += row[1]
            sound = sound and max(memoryview(row[0]).cast("I"), default=0) < spec.width
        elif type(row) is bytes:
            floats += row
    return floats, sound


def _kind(spec: InputSpec, observed: bool, tables: Tables) -> Any:
    """Steps with other tables go in other messages, or one table would blow the others' single numbers up."""
    return observed, tuple((field, table is spec.gammas) for field, table in tables.items()) if tables else ()


def _size(tables: Tables) -> int:
    return sum(table.nbytes for table in tables.values()) if tables else 0
