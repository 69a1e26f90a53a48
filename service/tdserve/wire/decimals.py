"""Dense rows straight from JSON text into arrays. Making a Python float of each number would take most of the time."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.kernels.jit import BYTES, OUT_BYTES, OUT_MATRIX, VECTOR, Floats, inlined, kernel

Text = NDArray[np.uint8]

_END = 0  # the byte after each message; JSON has no place for it
_OPEN, _CLOSE, _COMMA, _QUOTE, _BACKSLASH, _MINUS, _PLUS, _POINT, _ZERO, _E = b'[],"\\-+.0e'
_SPACE, _TAB, _RETURN, _NEWLINE = b" \t\r\n"
_LOWER_CASE = 0x20
_FULL = 10**17  # digits to which no other can be added within 63 bits
_WIDEST = 80  # exponent of ten, either way
_DOUBT = 2.0**-73  # a bound on the relative error of a product's two parts


def _two_parts(power: Fraction) -> tuple[float, float]:
    """The first has 29 bits, so that its product with a float32 is exact."""
    fraction, exponent = np.frexp(float(power))
    high = float(np.ldexp(np.round(fraction * 2**29), exponent - 29))
    return high, float(power - Fraction(high))


_POWERS = np.array([_two_parts(Fraction(10) ** n) for n in range(-_WIDEST, _WIDEST + 1)]).reshape(-1)


def take_rows(bodies: Sequence[bytes], width: int) -> tuple[list[bytes], Floats, Floats] | None:
    """Move each message's first list of numbers to one table, and its second to another, leaving [0] and [1] behind.

    Gives what is left of each message, which may still be no JSON, and the tables. An absent list's row is not set.
    Gives None if there is any other list but [], an escape, or a number that a general parser had better read.
    """
    text = b"\0".join([*bodies, b""])
    if len(text) < 2 * width * len(bodies):
        return None
    rest, first, second = np.empty(len(text), np.uint8), np.empty((len(bodies), width)), np.empty((len(bodies), width))
    size = _take_rows(np.frombuffer(text, np.uint8), _POWERS, rest, first, second)
    return None if size < 0 else (rest[: size - 1].tobytes().split(b"\0"), first, second)


@inlined
def _at(text: Text, position: int) -> int:
    return np.int64(text[np.uint64(position)])  # type: ignore[return-value]


@inlined
def _skip_spaces(text: Text, position: int) -> int:
    byte = _at(text, position)
    while byte <= _SPACE and byte in (_SPACE, _NEWLINE, _RETURN, _TAB):
        position += 1
        byte = _at(text, position)
    return position


@inlined
def _digits(text: Text, position: int, number: int) -> tuple[int, int]:
    """Append digits to a number while it has room. The caller finds any that are left in its way."""
    digit = _at(text, position) - _ZERO
    while np.uint64(digit) < np.uint64(10) and number < _FULL:
        number = 10 * number + digit
        position += 1
        digit = _at(text, position) - _ZERO
    return position, number


@inlined
def _decimal(text: Text, start: int) -> tuple[int, int, int]:
    """The end of an unsigned JSON number, or -1; its digits; and the power of ten that they are multiplied by."""
    position, digits = _digits(text, start, 0)
    exponent, is_sound = 0, position == start + 1 or (position > start and _at(text, start) != _ZERO)
    if _at(text, position) == _POINT:
        start = position + 1
        position, digits = _digits(text, start, digits)
        exponent, is_sound = start - position, is_sound and position > start
    if _at(text, position) | _LOWER_CASE == _E:
        sign = _at(text, position + 1)
        start = position + 1 + (sign in (_MINUS, _PLUS))
        position, written = _digits(text, start, 0)
        exponent, is_sound = exponent + (-written if sign == _MINUS else written), is_sound and position > start
    return position if is_sound and abs(exponent) <= _WIDEST else -1, digits, exponent


@kernel(BYTES, VECTOR, OUT_BYTES, OUT_MATRIX, OUT_MATRIX, exact=True)
def _take_rows(text: Text, powers: Floats, rest: Text, first: Floats, second: Floats) -> int:
    """Return the size of `rest`, or -1. Every scan stops at _END, which is the last byte of `text`."""
    position = size = 0
    for message in range(len(first)):
        lists, byte, is_quoted = 0, -1, False
        while byte != _END:
            byte = _at(text, position)
            rest[size] = byte
            position, size = position + 1, size + 1
            is_quoted ^= byte == _QUOTE
            if byte == _BACKSLASH:
                return -1
            if byte != _OPEN or is_quoted or _at(text, position) == _CLOSE:
                continue
            if lists == 2:
                return -1
            row = second[message] if lists else first[message]
            for column in range(len(row)):
                if column and _at(text, position) != _COMMA:
                    return -1
                position = _skip_spaces(text, position + (column > 0))
                is_negative = _at(text, position) == _MINUS
                position, digits, exponent = _decimal(text, position + is_negative)
                if position < 0:
                    return -1
                # The product as an exact part and a small one. It is rounded rightly if the small one's error, either
                # way, makes no difference, which fails about once in a million.
                high, low = powers[2 * (exponent + _WIDEST)], powers[2 * (exponent + _WIDEST) + 1]
                leading = np.float64(np.float32(digits))
                exact = leading * high
                small = leading * low + np.float64(digits - np.int64(leading)) * (high + low)
                value = exact + (small + exact * _DOUBT)
                if value != exact + (small - exact * _DOUBT):
                    return -1
                row[column] = value * (1 - 2 * is_negative)
                position = _skip_spaces(text, position)
            if _at(text, position) != _CLOSE:
                return -1
            rest[size] = _ZERO + lists
            size, lists = size + 1, lists + 1
    return size if position == len(text) else -1
