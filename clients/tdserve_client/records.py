"""A stream's buffered steps. Making one converts, copies and checks it, and is nearly the whole cost of `send`."""

import struct
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from tdserve_client import inputs
from tdserve_client.batch import NO_ROWS, OUTCOME_FIELDS, Batch, InputSpec, Rows
from tdserve_client.inputs import batches, features, outcomes
from tdserve_client.inputs.arrays import FLOAT64, NUMBER_TYPES, SCALAR_TYPES
from tdserve_client.inputs.features import Packed, packed
from tdserve_client.inputs.outcomes import Tables, of_one, pack, unpack


class Step(NamedTuple):
    kind: Any  # the same for steps that can share a message
    size: int  # in bytes
    outcome: bytes
    tables: Tables
    row: Packed
    rest: Any  # a transition's next row, or an observation's time


Record = bytes | Step  # a dense transition without tables is just its outcome and its two rows

# A float64's last byte holds its sign and the top of its exponent. This table maps those of NaN, infinity and every
# size from 3e48 to a byte that is not ASCII, which finds suspect numbers in a short row far sooner than NumPy does.
_SUSPECT = bytes(0xFF if byte & 0x7F >= 0x4A else 0 for byte in range(256))
_FLAGS = (0.0, 1.0)
_new = tuple.__new__  # makes a Step in half the time that calling the class takes


def transition(
    spec: InputSpec, phi: Any, reward: Any, phi_next: Any, rho: Any, terminated: Any, truncated: Any, gamma: Any
) -> Record:
    # Most transitions are of this one form, which needs no converting.
    if (
        type(phi) is type(phi_next) is np.ndarray
        and phi.dtype is phi_next.dtype is FLOAT64
        and phi.shape == phi_next.shape == (spec.width,)
        and terminated is truncated is False
        and gamma is None
        and type(reward) in SCALAR_TYPES
        and type(rho) in NUMBER_TYPES
        and rho >= 0
    ):
        try:
            floats = b"".join((pack(reward, rho, spec.gamma, 0.0, 0.0), phi.tobytes(), phi_next.tobytes()))
            if floats[7::8].translate(_SUSPECT).isascii():
                return floats
        except (struct.error, OverflowError):
            pass

    outcome, tables = of_one(spec, reward, rho, gamma, terminated, truncated)
    row = packed(phi, spec, spec.row_field)
    ended = terminated is not False and outcomes.is_terminated(outcome)
    next_row = None if ended else packed(phi_next, spec, spec.next_field)
    floats, sound = _floats(spec, outcome, row, next_row)
    if tables or not sound:
        inputs.check(batches.joined(spec, [outcome], [tables], [row], [next_row], batches.ONE), spec)
    if not tables and type(row) is bytes and type(next_row) is not tuple:
        return floats + bytes(len(row)) if ended else floats
    return _step(spec, False, len(floats), outcome, tables, row, next_row)


def observation(spec: InputSpec, batch: Batch, continuing: bool) -> tuple[Step, bool]:
    """The record of a converted observation, and whether an episode is open after it."""
    outcome, tables, (values, indptr, indices) = batch.outcomes.tobytes(), batch.tables, batch.phi
    row = (indices.tobytes(), values.tobytes()) if len(indptr) else values.tobytes()
    floats, sound = _floats(spec, outcome, row, None)
    if tables or not sound:
        inputs.check(batch, spec, np.array([continuing]))
    time = np.nan if batch.times is None else batch.times.item()
    step = _step(spec, True, len(floats), outcome, tables, row if batch.blank is None else None, time)
    return step, batch.blank is None and not (continuing and any(unpack(outcome)[3:]))


def joined(spec: InputSpec, records: list[Any]) -> Iterator[Batch]:
    if Step not in map(type, records):
        if records:
            table = np.frombuffer(b"".join(records)).reshape(len(records), -1)
            outcome, rows, next_rows = np.hsplit(table, [len(OUTCOME_FIELDS), len(OUTCOME_FIELDS) + spec.width])
            yield Batch(Rows(rows.ravel()), Rows(next_rows.ravel()), outcome)
        return
    steps = (record if type(record) is Step else _split(spec, record) for record in records)
    for (observed, _), run in groupby(steps, lambda step: step.kind):
        _, _, packed_outcomes, tables, parts, rest = zip(*run, strict=True)
        join = _observations if observed else batches.joined
        yield join(spec, packed_outcomes, tables, parts, rest)


def _observations(
    spec: InputSpec, packed: Sequence[bytes], tables: Sequence[Tables], rows: Sequence[Packed], times: Sequence[Any]
) -> Batch:
    table = np.frombuffer(b"".join(packed)).reshape(len(packed), -1)
    return Batch(
        features.stacked(rows, spec, "observe"),
        NO_ROWS,
        table,
        tables=outcomes.stacked_tables(tables, table),
        observed=True,
        blank=np.array([row is None for row in rows]) if None in rows else None,
        times=np.array(times) if spec.signals and not np.isnan(times).all() else None,
    )


def _floats(spec: InputSpec, outcome: bytes, row: Packed, next_row: Packed) -> tuple[bytes, bool]:
    """All the numbers of a step, and whether it is plainly sound. If not, `inputs.check` decides."""
    _, rho, gamma, terminated, truncated = unpack(outcome)
    floats, sound = outcome, rho >= 0 and 0 <= gamma <= 1 and terminated in _FLAGS and truncated in _FLAGS
    for part in row, next_row:
        if type(part) is bytes:
            floats += part
        elif type(part) is tuple:
            floats += part[1]
            sound = sound and max(memoryview(part[0]).cast("I"), default=0) < spec.width
    return floats, sound and floats[7::8].translate(_SUSPECT).isascii()


def _step(spec: InputSpec, observed: bool, size: int, outcome: bytes, tables: Tables, row: Packed, rest: Any) -> Step:
    """Steps with other tables are of another kind, or one table would blow the others' single numbers up."""
    own: tuple[Any, ...] = ()
    if tables:
        own = tuple((field, table is spec.gammas) for field, table in tables.items())
        size += sum(table.nbytes for table in tables.values() if table is not spec.gammas)
    return _new(Step, ((observed, own), size, outcome, tables, row, rest))


def _split(spec: InputSpec, record: bytes) -> Step:
    start, middle = 8 * len(OUTCOME_FIELDS), len(record) - 8 * spec.width
    return _step(spec, False, len(record), record[:start], None, record[start:middle], record[middle:])
