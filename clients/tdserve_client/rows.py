"""One row or observation, however the caller holds it, as NumPy arrays. SciPy is recognised without importing it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tdserve_client.errors import InvalidInput, TdserveError

Array = NDArray[Any]

FLOAT = np.dtype("<f8")
INDEX = np.dtype("<i4")
LARGEST = 1e50  # the server refuses numbers beyond this size
BOUNDS = {"rho": (0, LARGEST), "gamma": (0, 1), "terminated": (0, 1), "truncated": (0, 1)}
NUMBER_TYPES = frozenset({float, int, np.float64, np.float32})


class SparseRow(NamedTuple):
    indices: Array
    values: Array


@dataclass(frozen=True)
class Layout:
    """What a session takes. `features` is None when it has an encoder, whose observations have a width of their own."""

    features: int | None
    gamma: float
    index_base: int

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        features = None if config.get("encoder") else config["features"]
        count = len(features) if isinstance(features, list) else features
        return cls(count, config["gamma"], config.get("index_base") or 0)

    @property
    def fields(self) -> tuple[str, str]:
        return ("obs", "obs_next") if self.features is None else ("phi", "phi_next")

    def either(self, phi: Any, phi_next: Any, obs: Any, obs_next: Any) -> tuple[Any, Any]:
        """With an encoder, observations may be given by name or in the place of rows."""
        if obs is None and obs_next is None:
            return phi, phi_next
        if self.features is not None:
            raise invalid("obs", "needs a session with an encoder; this one takes phi", "unknown_field")
        if (phi is not None and obs is not None) or (phi_next is not None and obs_next is not None):
            raise invalid("obs", "cannot be given together with phi", "unknown_field")
        return phi if obs is None else obs, phi_next if obs_next is None else obs_next

    def row(self, row: Any, field: str) -> Array | SparseRow:
        """A flat float64 array, or indices that count from `index_base` with their values."""
        if self.features is None:
            return observation(row, field)
        if isinstance(row, Mapping):
            if "indices" not in row or not row.keys() <= {"indices", "values"}:
                raise invalid(field, 'must be a list of numbers or {"indices", "values"}', "unknown_field")
            return self.sparse(row["indices"], row.get("values"), field)
        values = row if is_scipy(row) else numbers(row, field)
        size = int(np.prod(values.shape)) if values.ndim > 1 or is_scipy(row) else values.size
        if values.ndim > 1 and size not in values.shape:
            raise invalid(field, f"must be one row, not an array of shape {values.shape}", "wrong_shape")
        self.check_width(size, field)
        if is_scipy(row):
            csr = (row if row.shape[0] == 1 else row.reshape(1, -1)).tocsr()
            return SparseRow(csr.indices + self.index_base, numbers(csr.data, field))
        return values.astype(FLOAT, copy=False).ravel()

    def sparse(self, indices: Any, values: Any, field: str) -> SparseRow:
        assert self.features is not None
        indices = numbers(indices, f"{field}.indices").ravel()
        values = np.ones(len(indices)) if values is None else numbers(values, f"{field}.values").ravel()
        if len(values) != len(indices):
            raise invalid(field, f"has {len(indices)} indices and {len(values)} values", "wrong_length")
        first, last = self.index_base, self.features - 1 + self.index_base
        if indices.dtype.kind == "b" or (indices.dtype.kind == "f" and (indices != np.floor(indices)).any()):
            raise invalid(f"{field}.indices", "must be whole numbers", "bad_index")
        if len(indices) and not (first <= indices.min() and indices.max() <= last):
            detail = f"must lie between {first} and {last} (the session's index_base is {first})"
            raise invalid(f"{field}.indices", detail, "bad_index")
        return SparseRow(indices, values)

    def check_width(self, width: int, field: str) -> None:
        if self.features is not None and width != self.features:
            raise invalid(field, f"has {width} values; the session has {self.features} features", "wrong_length")


def invalid(field: str, problem: str, code: str) -> TdserveError:
    """The refusal that the server would give."""
    return InvalidInput(code, f"{field} {problem}", field)


def is_scipy(value: Any) -> bool:
    return hasattr(value, "tocsr")


def numbers(value: Any, field: str) -> Array:
    if value is None:
        raise invalid(field, "is missing", "missing_field")
    try:
        array = np.asarray(value)
    except ValueError:
        raise invalid(field, "has rows of different lengths", "wrong_shape") from None
    if array.dtype.kind == "O" and any(isinstance(value, int) and value.bit_length() >= 64 for value in array.flat):
        raise too_long(field)
    if array.dtype.kind not in "biuf":
        raise invalid(field, "must hold only numbers", "wrong_type")
    return array


def too_long(field: str) -> TdserveError:
    return invalid(field, "holds an integer beyond 64 bits; give it as a float", "out_of_range")


def check_not_flags(rho: Any) -> None:
    """`rho` comes fourth, where many callers expect to put `done`."""
    if type(rho) not in NUMBER_TYPES and numbers(rho, "rho").dtype.kind == "b":
        raise invalid("rho", "is a ratio, not true or false; give an episode's end as terminated=", "wrong_type")


def observation(obs: Any, field: str) -> Array:
    """A number, an array, or tuples of them to any depth, as one flat row."""
    if isinstance(obs, tuple | list) and obs and not all(isinstance(part, int | float) for part in obs):
        return np.concatenate([observation(part, field) for part in obs])
    return numbers(obs, field).astype(FLOAT, copy=False).ravel()


def sparsified(row: Array, index_base: int) -> SparseRow:
    indices = np.flatnonzero(row)
    return SparseRow(indices + index_base, row[indices])


def check_range(values: Array, field: str, start: int = 0) -> None:
    """Refuse NaN and what lies outside the field's bounds. The first of `values` is at position `start` in it."""
    low, high = BOUNDS.get(field, (-LARGEST, LARGEST))
    if not values.size or (low <= float(values.min()) and float(values.max()) <= high):
        return
    values = values.astype(FLOAT)
    position = np.argwhere(~((low <= values) & (values <= high)))[0]
    value = values[tuple(position)]
    if len(position):
        position[0] += start
        field += "".join(f"[{index}]" for index in position)
    if not np.isfinite(value):
        raise invalid(field, f"is {value:g}; numbers must be finite", "not_finite")
    raise invalid(field, f"is {value:g}; it must lie between {low:g} and {high:g}", "out_of_range")


def plain(value: Any) -> Any:
    """NumPy's arrays and scalars, and ranges, as lists and numbers that an encoder knows."""
    if isinstance(value, range) or hasattr(value, "tolist"):
        return np.asarray(value).tolist()
    raise InvalidInput("wrong_type", f"a value of type {type(value).__name__} cannot be sent")
