"""The times of readings, as Unix seconds. A time without a zone is taken as UTC."""

from datetime import UTC, date, datetime
from typing import Any

import numpy as np

from tdserve_client.batch import Floats
from tdserve_client.errors import InvalidInput
from tdserve_client.inputs.arrays import is_raw, is_scalar, numbers

_LATEST = 2.6e11  # the year 10,000; milliseconds since 1970 passed it in 1978


def seconds(value: Any, count: int) -> Floats:
    """One time for each of `count` readings, with NaN where one has none."""
    if is_scalar(value):
        times = np.array([_seconds(value, "time")])
    elif isinstance(value, list | tuple):
        times = np.array([_seconds(item, f"time[{row}]") for row, item in enumerate(value)], np.float64)
    elif is_raw(value) or (array := np.asanyarray(value)).dtype.kind in "iuf":
        times = numbers(value, "time").astype(np.float64).reshape(-1)
    elif array.dtype.kind == "M":
        times = np.ma.filled(_since_1970(array), np.nan).reshape(-1)
    else:
        return seconds(array.reshape(-1).tolist(), count)
    if len(times) != count:
        raise InvalidInput("wrong_length", f"time has {len(times)} values; it must have {count}", "time")
    for row in np.flatnonzero(np.abs(times) > _LATEST)[:1]:
        detail = f"time is {times[row]:g}; it must be in seconds since 1970, not in smaller units"
        raise InvalidInput("out_of_range", detail, "time" if count == 1 else f"time[{row}]")
    return times


def _since_1970(times: Any) -> Any:
    return (times.astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")


def _seconds(value: Any, field: str) -> float:
    if isinstance(value, str):
        try:
            value = datetime.fromisoformat(value)
        except ValueError:
            detail = f"{value[:40]!r} is not a time; give Unix seconds, or ISO 8601 such as 2027-01-02T10:00:00"
            raise InvalidInput("wrong_type", detail, field) from None
    if value is None or type(value).__name__ == "NaTType":
        return np.nan
    if isinstance(value, datetime):
        return (value if value.tzinfo else value.replace(tzinfo=UTC)).timestamp()
    if isinstance(value, date):
        return datetime(value.year, value.month, value.day, tzinfo=UTC).timestamp()
    if isinstance(value, np.datetime64 | np.ndarray) and value.dtype.kind == "M" and not value.ndim:
        return float(_since_1970(value))
    number = numbers(value, field)
    if number.size != 1 or number.dtype.kind == "b":
        raise InvalidInput("wrong_type", f"{field} must be Unix seconds, or ISO 8601 text", field)
    return float(number.item())
