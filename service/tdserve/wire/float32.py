"""Bare bytes are float64s, but JavaScript's Float32Array comes as bare bytes too, and would make half the rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tdserve_client.errors import InvalidInput

_FLAGS = ("terminated", "truncated")  # a byte for each row, so they show the count
_SAMPLE = 256  # float64s from each column
_SMALLEST, _LARGEST = 1e-9, 1e9  # the size of an everyday float32; 32 random bits fall outside three times in four
_CONVINCING = 24  # so many different numbers all fall inside by chance once in 1e15
_WIDENED = 2**29 - 1  # these bits are zero in a float32 or a round number that is held as a float64


def refuse_bare(columns: Mapping[str, Any]) -> None:
    """If nothing in a message shows its number of rows, look at whether its bytes read better as float32s."""
    if not all(type(column) in (bytes, memoryview, float, int, bool, str) for column in columns.values()):
        return
    bare = {field: column for field, column in columns.items() if type(column) in (bytes, memoryview)}
    if not bare or any(flag in bare for flag in _FLAGS) or any(len(column) % 8 for column in bare.values()):
        return
    halves = np.frombuffer(b"".join([column[: 8 * _SAMPLE] for column in bare.values()]), "<f4")
    sizes = np.abs(halves[halves.view("<u4") << 1 != 0])
    if not len(sizes) or not (sizes.min() > _SMALLEST and sizes.max() < _LARGEST):
        return
    low, high = halves.view("<u4").reshape(-1, 2).T
    is_subnormal = (high << 1 == 0) & (low << 1 != 0)  # as a float64: a float32 that is followed by a zero
    if is_subnormal.any() or len(np.unique(high[low & _WIDENED != 0])) >= _CONVINCING:
        detail = 'bare bytes are float64, and these look like float32; send {"dtype": "float32", "data": bytes}'
        raise InvalidInput("wrong_type", f"{detail}, or give count if they are float64", f"columns.{next(iter(bare))}")
