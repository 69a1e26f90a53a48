"""Rows whose values are matched by name: dicts, pandas' Series, named tuples and data frames."""

import struct
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from itertools import chain, islice
from typing import Any

import numpy as np

from tdserve_client.batch import InputSpec, Rows
from tdserve_client.errors import InvalidInput
from tdserve_client.inputs.arrays import SCALAR_TYPES, Array, can_pack, is_raw, is_scalar, numbers, require_room, vector


def packed(row: dict[Any, Any], spec: InputSpec) -> bytes | None:
    """The values of a row that has a plain number under every name; else None."""
    try:
        values = list(map(row.__getitem__, spec.positions)) if len(row) == spec.width else None
        return spec.pack_row(*values) if values and can_pack(values) else None
    except (KeyError, struct.error, OverflowError):
        return None


def has_names(parts: Mapping[Any, Any], spec: InputSpec) -> bool:
    """Whether an object is a row by name, and not a sparse row. A feature may well be called "indices"."""
    if spec.names is None or spec.signals:
        return spec.signals
    return "indices" not in parts or ("indices" in spec.positions and is_scalar(parts["indices"]))


def labels_of(value: Any, spec: InputSpec, field: str) -> Sequence[Any] | None:
    """The names that an array's values go by; None if they go by position."""
    if spec.names is None or type(value) is np.ndarray:
        return None
    if isinstance(value, tuple):
        fields = getattr(value, "_fields", ())
        is_in_order = all(spec.positions.get(name, place) == place for place, name in enumerate(fields))
        return fields if fields and (not is_in_order or all(name in spec.positions for name in fields)) else None
    for attribute in ("column_names", "columns", *(("index",) if hasattr(value, "iloc") else ())):
        if hasattr(type(value), attribute):
            labels = list(getattr(value, attribute))
            if any(isinstance(label, str | bytes | tuple) for label in labels):
                return labels
            if attribute == "columns" and any(label in spec.positions for label in getattr(value, "index", ())[:1]):
                raise InvalidInput("wrong_shape", f"{field} has names for its rows; they must be its columns", field)
            break
    return None


def by_prediction(value: Any, spec: InputSpec, field: str) -> Any:
    """What is labelled with the predictions' names, as a table in their order. The rest goes by position."""
    names = spec.prediction_names
    if names is None or type(value) is np.ndarray or is_scalar(value) or is_raw(value):
        return value
    parts = value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else value
    if isinstance(parts, list | tuple):
        if not any(hasattr(kind, "keys") or hasattr(kind, "_asdict") for kind in set(map(type, parts))):
            return value
        rows = [by_prediction(row, spec, f"{field}[{n}]") for n, row in enumerate(parts)]
        return [row.reshape(-1) if isinstance(row, np.ndarray) else row for row in rows]
    labels, known = parts.keys() if hasattr(parts, "keys") else (), set(names)
    if known.isdisjoint(islice(labels, len(names))):
        return value
    if len(labels) != len(names) or known != set(labels):
        odd = next(chain((name for name in labels if name not in known), known.difference(labels), labels))
        detail = f"{field} goes by name, so it needs each prediction once and nothing else: see {str(odd)[:60]!r}"
        raise InvalidInput("unknown_prediction", detail, field)
    columns = [_column(parts[name], f"{field}.{name}", gaps=True) for name in names]
    if len(set(map(len, columns)) - {1}) > 1:
        raise InvalidInput("wrong_length", f"{field} has columns of different lengths", field)
    return np.column_stack(np.broadcast_arrays(*columns))


def from_mapping(parts: Mapping[Any, Any], spec: InputSpec, field: str) -> Rows:
    """A number for each name makes one row, and a column for each name several."""
    places, values = _places(list(parts), spec, field), list(parts.values())
    if SCALAR_TYPES.issuperset(map(type, values)):
        return _placed(numbers(values, field)[None], places, spec, field)
    columns = [_column(value, f"{field}.{name}", spec.signals) for name, value in parts.items()]
    if len(set(map(len, columns))) > 1:
        raise InvalidInput("wrong_length", f"{field} has columns of different lengths", field)
    return _placed(np.column_stack(columns), places, spec, field)


def from_labelled(value: Any, labels: Sequence[Any], spec: InputSpec, field: str) -> Rows:
    places, table = _places(labels, spec, field), numbers(value, field, spec.signals)
    if table.shape[-1:] != (len(labels),) or table.ndim > 2:
        raise InvalidInput("wrong_shape", f"{field} must have one number under each name", field)
    if table.ndim == 2 and len(places) < spec.width and not spec.signals:  # far more often a slip than meant as zeros
        absent = min(spec.positions.keys() - set(labels))
        detail = f"{field} has no column {absent[:60]!r}; a data frame needs one for every feature"
        raise InvalidInput("missing_field", detail, f"{field}.{absent[:60]}")
    return _placed(table.reshape(-1, len(labels)), places, spec, field)


def _column(value: Any, field: str, gaps: bool) -> Array:
    return vector(np.nan if value is None and gaps else value, field, gaps)


def _places(labels: Sequence[Any], spec: InputSpec, field: str) -> list[int]:
    positions = spec.positions
    try:
        places = [positions[label] for label in labels]
    except KeyError as unknown:
        name = str(unknown.args[0])[:60]
        nearest = get_close_matches(name, (spec.names or ())[:1000], n=1)
        hint = f"; did you mean {nearest[0][:60]!r}?" if nearest else ""
        detail = f"the session has no {'signal' if spec.signals else 'feature'} named {name!r}{hint}"
        raise InvalidInput("unknown_field", detail, f"{field}.{name}") from None
    if len(set(places)) < len(places):
        raise InvalidInput("wrong_shape", f"{field} has the same name twice", field)
    return places


def _placed(table: Array, places: list[int], spec: InputSpec, field: str) -> Rows:
    """Features that are left out make the rows sparse. Signals that are left out are missing."""
    count = len(table)
    if spec.signals or len(places) == spec.width:
        require_room(count * spec.width, table.size, field)
        rows = np.full((count, spec.width), np.nan)
        rows[:, places] = table
        return Rows(rows.reshape(-1))
    indptr = np.arange(count + 1, dtype=np.int32) * np.int32(len(places))
    return Rows(table.astype(np.float64).reshape(-1), indptr, np.tile(np.array(places, np.int32), count))
