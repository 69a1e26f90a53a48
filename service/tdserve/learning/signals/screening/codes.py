"""Numbers that loggers and instruments send for "no reading"."""

import math

import numpy as np

from tdserve.learning.kernels.jit import inlined
from tdserve.learning.signals.records import Record

OVERLOAD = 1e36  # sizes beyond this, such as 9.9E37, are always missing
_NINES = (99, 999, 9999, 99999, 999999, 9999999, 99.9, 999.9, 9999.9, 99999.9, 99.99, 999.99, 9999.99)
_OTHERS = (-200, -127, -999.25, -32768, -32767, 32767, 65535, -2147483648, 2147483647, 4294967295)
CODES = np.array([*_NINES, *(-code for code in _NINES), *_OTHERS], dtype=np.float64)
SMALLEST = 98.0  # no code is smaller in size
PRECISION = 1e-7  # a code may have passed through single precision
REACH = 5.0  # a signal that comes to a code within this many usual changes may just be passing through it


@inlined
def is_code(signal: Record, x: float) -> bool:
    """Whether x is a listed code, and no likely reading."""
    if abs(x) < SMALLEST:
        return False
    listed = False
    for code in CODES:
        listed |= abs(x - code) <= PRECISION * abs(code)
    if not listed or not signal.readings or x < 0 <= signal.low:
        return listed
    reach, distance = REACH * math.sqrt(signal.square), abs(x - signal.level)
    if signal.low <= x <= signal.high:
        return bool(distance > max(reach, signal.largest))
    return bool(distance > reach or x == signal.code)
