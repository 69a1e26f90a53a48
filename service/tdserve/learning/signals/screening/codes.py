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
# A code is a reading if the signal comes to it within this many usual changes: inside its range, and outside it, as
# when a level creeps up to 99.
REACH, REACH_OUTSIDE = 4.0, 1.5


@inlined
def is_code(signal: Record, x: float) -> bool:
    if abs(x) < SMALLEST:
        return False
    listed = False
    for code in CODES:
        listed |= abs(x - code) <= PRECISION * abs(code)
    if not listed or not signal.readings:
        return listed
    if x < 0 <= signal.low:
        return True
    usual, distance = math.sqrt(signal.square), abs(x - signal.level)
    reach = REACH if signal.low <= x <= signal.high else REACH_OUTSIDE
    return bool(distance > reach * usual)
