"""Settings as MATLAB and R write them: they tell neither a number from a list of one, nor 3 from 3.0."""

from typing import Any


def unboxed(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


def whole(value: Any) -> Any:
    value = unboxed(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value
