"""The refusal of the first number that is out of range, by field and position."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tdserve_client.batch import LARGEST, OUTCOME_FIELDS, TERMINATED, Batch, Floats, InputSpec, Rows
from tdserve_client.errors import InvalidInput

Mask = NDArray[np.bool_]
Fault = tuple[int, InvalidInput]  # with its row

_RANGES = {"reward": (-LARGEST, LARGEST), "rho": (0, LARGEST), "gamma": (0, 1)}
_RULES = {"rho": "at least 0", "gamma": "from 0 to 1"}


def check(batch: Batch, spec: InputSpec, steps: Mask | None = None) -> None:
    """Of observations, only the outcomes that `steps` marks are checked: those of rows that begin no episode."""
    faults = [*_outcome_faults(batch, steps)] if steps is not None or not batch.observed else []
    field = "observe" if batch.observed else spec.row_field
    faults += _row_faults(batch.phi, spec, batch.naming.replace("{field}", field))
    if not batch.observed:
        name = batch.naming.replace("{field}", spec.next_field)
        faults += _row_faults(batch.phi_next, spec, name, ignored=batch.outcomes[:, TERMINATED])
    _raise_first(faults)


def check_rows(rows: Rows, spec: InputSpec, name: str) -> None:
    """`name` may hold "{row}"."""
    _raise_first([*_row_faults(rows, spec, name)])


def _raise_first(faults: list[Fault]) -> None:
    if faults:
        raise min(faults, key=lambda fault: fault[0])[1]


def _outcome_faults(batch: Batch, steps: Mask | None) -> Iterator[Fault]:
    for place, field in enumerate(OUTCOME_FIELDS):
        table = (batch.tables or {}).get(field)
        values = batch.outcomes[:, place : place + 1] if table is None else table
        if field in _RANGES:
            sound = (_RANGES[field][0] <= values) & (values <= _RANGES[field][1])
        else:
            sound = (values == 0) | (values == 1)
        if sound.all() or not len(batch):
            continue
        faulty = ~sound.all(axis=1) & (True if steps is None else steps)
        if faulty.any():
            row = int(faulty.argmax())
            own = min(row, len(values) - 1)  # a table may have one row for all
            column = int(sound[own].argmin())
            name = batch.naming.format(row=row, field=field) + ("" if table is None else f"[{column}]")
            yield row, _outcome_refusal(field, float(values[own, column]), name, batch.observed)


def _outcome_refusal(field: str, value: float, name: str, observed: bool) -> InvalidInput:
    if observed and field == "reward" and np.isnan(value):
        detail = "reward is missing or NaN; only the observation that begins an episode needs no finite one"
        return InvalidInput("missing_field", detail, name)
    if not abs(value) <= LARGEST:
        return _number_refusal(value, name)
    rule = _RULES.get(field, "true, false, 1 or 0")
    return InvalidInput("out_of_range", f"{field} is {value:g}; it must be {rule}", name)


def _row_faults(rows: Rows, spec: InputSpec, name: str, ignored: Floats | None = None) -> Iterator[Fault]:
    values, indices = rows.values, rows.indices.view(np.uint32)  # so that negative ones are too large
    with np.errstate(all="ignore"):
        suspect = not np.einsum("i,i", values, values) < LARGEST**2 / 2  # one pass, and no copy
    if suspect:
        faulty = np.abs(values) > LARGEST if spec.signals else ~(np.abs(values) <= LARGEST)
        for entry, row, position in _first(faulty, rows, spec.width, ignored):
            place = f".values[{position}]" if rows.is_sparse else f"[{position}]"
            refusal = _number_refusal(values[entry], name.format(row=row) + place)
            feature = int(indices[entry]) if rows.is_sparse else position
            if spec.names and feature < spec.width:
                refusal.detail += f" (under {spec.names[feature][:60]!r})"
            yield row, refusal
    if len(indices) and indices.max() >= spec.width:
        for entry, row, position in _first(indices >= spec.width, rows, spec.width, ignored):
            base = spec.index_base
            index = int(rows.indices[entry]) + base
            detail = f"index {index} is outside {base} to {spec.width - 1 + base}"
            if index == (0 if base else spec.width):
                detail += f"; if your indices count from {1 - base}, create the session with index_base {1 - base}"
            yield row, InvalidInput("bad_index", detail, f"{name.format(row=row)}.indices[{position}]")


def _first(faulty: Mask, rows: Rows, width: int, ignored: Floats | None) -> Iterator[tuple[int, int, int]]:
    """The first marked entry, if any, with its row and its position in that."""
    if ignored is not None:
        faulty &= np.repeat(ignored == 0, np.diff(rows.indptr) if rows.is_sparse else width)
    if faulty.any():
        entry = int(faulty.argmax())
        row = int(np.searchsorted(rows.indptr, entry, side="right")) - 1 if rows.is_sparse else entry // width
        yield entry, row, entry - (int(rows.indptr[row]) if rows.is_sparse else row * width)


def _number_refusal(value: float, name: str) -> InvalidInput:
    if np.isfinite(value):
        return InvalidInput("out_of_range", f"{value:g} is too large; a number's size is at most 1e50", name)
    found = "NaN, masked or missing" if np.isnan(value) else value
    return InvalidInput("not_finite", f"numbers must be finite, and this one is {found}", name)
