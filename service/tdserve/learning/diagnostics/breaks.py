"""Breaks: transitions whose row is not their stream's last next row. A stream keeps only that row's fingerprint."""

import numpy as np

from tdserve.learning.kernels.jit import inlined
from tdserve_client.batch import Rows

ROUNDING = 1e-9  # of a fingerprint's terms, which depends on their order


@inlined
def _key(index: int) -> float:
    """A number from 1 to 2 that looks random, so that different rows have different sums."""
    mixed = np.uint32(np.uint32(index + 1) * np.uint32(0x9E3779B1))
    mixed = np.uint32(np.uint32(mixed ^ (mixed >> np.uint32(15))) * np.uint32(0x85EBCA6B))
    return 1.0 + float(np.int32(mixed >> np.uint32(1))) * 2.0**-31


@inlined
def fingerprint(rows: Rows, row: int, width: int) -> tuple[float, float]:
    """A weighted sum of a row's values, the same however the row is spelled; and the size of its terms."""
    total = size = 0.0
    if len(rows.indptr):
        first, last = rows.indptr[row], rows.indptr[row + 1]
        values, indices = rows.values[first:last], rows.indices[first:last]
        for entry in range(len(values)):
            total += values[entry] * _key(indices[entry])
            size += abs(values[entry])
    else:
        values = rows.values[row * width :]
        for j in range(width):
            total += values[j] * _key(j)
            size += abs(values[j])
    return total, size


@inlined
def is_break(phi: Rows, phi_next: Rows, row: int, width: int, last_print: float) -> bool:
    """`last_print` is for the batch's first row."""
    if row and not len(phi.indptr):
        here, there, same = phi.values[row * width :], phi_next.values[(row - 1) * width :], True
        for j in range(width):
            same &= here[j] == there[j]
        if same:
            return False
    found, size = fingerprint(phi, row, width)
    return bool(abs(found - (fingerprint(phi_next, row - 1, width)[0] if row else last_print)) > ROUNDING * size)
