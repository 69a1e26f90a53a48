"""The kernels that pass over rows: two that turn the buffer into a matrix, and those that multiply by it."""

import math

import numba
import numpy as np
from numpy.typing import NDArray

from tdserve.learning.default.buffered.buffer import EXPONENT, SIZE, START
from tdserve.learning.kernels.jit import (
    BYTES,
    INDICES,
    INT,
    OUT_INDEX_MATRIX,
    OUT_INDICES,
    OUT_MATRICES,
    OUT_MATRIX,
    OUT_VECTOR,
    VECTOR,
    Floats,
    Ints,
    kernel,
    load_lanes,
    store_lanes,
)

Singles = NDArray[np.float32]
SINGLES, TABLE = numba.float32[::1], numba.float32[:, ::1]


@kernel(OUT_INDICES, SINGLES, OUT_INDEX_MATRIX, BYTES, OUT_INDICES, OUT_INDICES, INT, OUT_MATRICES)
def add_moments(
    entries: Ints, values: Singles, rows: Ints, kinds: NDArray[np.uint8], slots: Ints, features: Ints, count: int,
    moments: Floats,
) -> int:  # fmt: skip
    """Add to each feature's visits, sum and squares, by kind of row. Return how many features there are.

    A new feature takes the next slot, counting from 1. With a full row, all must have slots already, in order.
    """
    for row in range(len(rows)):
        start, size, factor = rows[row, START], rows[row, SIZE], math.ldexp(1.0, rows[row, EXPONENT])
        visits, sums, squares = moments[kinds[row], 0], moments[kinds[row], 1], moments[kinds[row], 2]
        if size == len(slots):
            full = values[start:]
            for j in range(size):
                value = factor * full[j]
                visits[j] += value != 0.0
                sums[j] += value
                squares[j] += value * value
            continue
        for entry in range(start, start + size):
            feature, value = entries[entry], factor * values[entry + size]
            if not slots[feature]:
                features[count] = feature
                count += 1
                slots[feature] = count
            j = slots[feature] - 1
            visits[j] += value != 0.0
            sums[j] += value
            squares[j] += value * value
    return count


@kernel(
    OUT_INDICES, SINGLES, OUT_INDEX_MATRIX, INDICES, VECTOR, VECTOR, VECTOR, TABLE, OUT_INDICES, OUT_INDICES, SINGLES,
    OUT_VECTOR,
)  # fmt: skip
def fill_matrix(
    entries: Ints, values: Singles, rows: Ints, columns: Ints, factors: Floats, means: Floats, shares: Floats,
    block: Singles, indptr: Ints, indices: Ints, rare_values: Singles, totals: Floats,
) -> None:  # fmt: skip
    """Write the rows, scaled by `factors`: the first columns into `block`, less their means, and the others as CSR.

    `columns` has each feature's column, which is 0 for one that is always zero. `totals` gets each row times `shares`.
    """
    k, width = len(columns), len(means)
    for row in range(len(rows)):
        start, size, factor = rows[row, START], rows[row, SIZE], math.ldexp(1.0, rows[row, EXPONENT])
        out, at, total = block[row], indptr[row], 0.0
        if size == k and width == k + 1:
            full = values[start:]
            for j in range(k):
                value = factor * full[j] * factors[j + 1]
                out[j + 1] = value - means[j + 1]
                total += value * shares[j + 1]
        else:
            for j in range(width):
                out[j] = -means[j] if size else 0.0
            for i in range(size):
                column = columns[i if size == k else entries[start + i]]
                value = factor * values[start + i + (0 if size == k else size)] * factors[column]
                total += value * shares[column]
                if column < width:
                    out[column] = value - means[column]
                elif value != 0.0 and at < len(indices):
                    indices[at], rare_values[at] = column, value
                    at += 1
        indptr[row + 1], totals[row] = at, total


@kernel(INDICES, INDICES, SINGLES, TABLE, TABLE)
def gather(indptr: Ints, indices: Ints, values: Singles, x: Singles, out: Singles) -> None:
    """out += M x, for M in CSR."""
    for row in range(len(out)):
        total = load_lanes(out, row)
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            total = total + values[entry] * load_lanes(x, indices[entry])
        store_lanes(out, row, total)


@kernel(INDICES, INDICES, SINGLES, TABLE, TABLE)
def scatter(indptr: Ints, indices: Ints, values: Singles, u: Singles, out: Singles) -> None:
    """out += M^T u."""
    for row in range(len(u)):
        lanes = load_lanes(u, row)
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            store_lanes(out, indices[entry], load_lanes(out, indices[entry]) + values[entry] * lanes)


RATIO, DISCOUNT, FALL = range(3)  # of a row's step. A value that all rows share falls by the last over it
LEVEL, TRACE, OLD, NEW = range(4)  # of a pass's settings for each lane


@kernel(TABLE, SINGLES, BYTES, TABLE, TABLE)
def to_returns(steps: Singles, rewards: Singles, eras: NDArray[np.uint8], settings: Singles, values: Singles) -> None:
    """Turn values, less their LEVEL, into u = rho delta + g min(1, lambda rho) u', weighted by the row's era."""
    level, trace = load_lanes(settings, LEVEL), load_lanes(settings, TRACE)
    following = later = 0.0 * trace
    for row in range(len(values) - 1, -1, -1):
        rho, g, value = steps[row, RATIO], steps[row, DISCOUNT], load_lanes(values, row)
        error = rho * ((rewards[row] - steps[row, FALL] * level) + (g * following - value))
        following, later = value, error + (g * min(rho * trace, 1.0)) * later
        store_lanes(values, row, later * load_lanes(settings, OLD + eras[row]))


@kernel(VECTOR, OUT_MATRIX)
def to_traces(decays: Floats, values: Floats) -> None:
    """Add to each row the one before it, times that one's decay."""
    for row in range(1, len(values)):
        for lane in range(values.shape[1]):
            values[row, lane] += decays[row - 1] * values[row - 1, lane]
