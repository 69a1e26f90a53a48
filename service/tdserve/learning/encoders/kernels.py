"""The compiled loops. Each fills its block's columns, from `column` on, in every row of the output.

Grids are laid out with the last input varying fastest. `unit` holds a block's inputs, scaled to [0, 1].
"""

import math

from tdserve.learning.kernels.jit import (
    INDICES,
    INT,
    MATRIX,
    OUT_INDEX_MATRIX,
    OUT_INDICES,
    OUT_MATRIX,
    VECTOR,
    Floats,
    Ints,
    kernel,
)

FLOAT32_ROUNDING = 1.2e-7  # a float32 observation that sits on a bound does not count as clipped
EDGE = 1e-9  # a value on a tile's edge belongs to the upper tile, however the scaling rounded
FAR = 400.0  # squared sigmas past which a bump is 0, as subnormal numbers would slow the learner


@kernel(MATRIX, INDICES, VECTOR, VECTOR, OUT_MATRIX, OUT_INDICES)
def scale_to_unit(obs: Floats, positions: Ints, low: Floats, high: Floats, unit: Floats, clipped: Ints) -> None:
    for row in range(len(obs)):
        for axis in range(len(positions)):
            value = obs[row, positions[axis]]
            inside = min(max(value, low[axis]), high[axis])
            if abs(value - inside) > FLOAT32_ROUNDING * abs(inside):
                clipped[row] = 1
            unit[row, axis] = (inside - low[axis]) / (high[axis] - low[axis])


@kernel(MATRIX, INDICES, INDICES, INT)
def first_outside_table(obs: Floats, positions: Ints, sizes: Ints, base: int) -> tuple[int, int]:
    """The row and axis of the first value that is no whole number in range, or -1 for both."""
    for row in range(len(obs)):
        for axis in range(len(positions)):
            value = obs[row, positions[axis]]
            if not (base <= value < base + sizes[axis] and value == int(value)):
                return row, axis
    return -1, -1


@kernel(MATRIX, INDICES, INDICES, INT, OUT_INDEX_MATRIX, INT, INT)
def one_hot(obs: Floats, positions: Ints, sizes: Ints, base: int, indices: Ints, column: int, first: int) -> None:
    for row in range(len(obs)):
        cell = 0
        for axis in range(len(positions)):
            value = min(max(obs[row, positions[axis]] - base, 0.0), sizes[axis] - 1.0)
            cell = cell * sizes[axis] + int(value)
        indices[row, column] = first + cell


@kernel(MATRIX, INDICES, INT, OUT_INDEX_MATRIX, INT, INT)
def tiles(unit: Floats, counts: Ints, tilings: int, indices: Ints, column: int, first: int) -> None:
    """Tilings are shifted by odd multiples (Miller & Glanz 1996; Sutton & Barto 2018, section 9.5.4)."""
    for tiling in range(tilings):
        for row in range(len(unit)):
            indices[row, column + tiling] = tiling
        for axis in range(len(counts)):
            last = counts[axis] - 1
            shift = (2 * axis + 1) * tiling % tilings / tilings + EDGE
            for row in range(len(unit)):
                tile = min(int(last * unit[row, axis] + shift), last)
                indices[row, column + tiling] = indices[row, column + tiling] * counts[axis] + tile
        for row in range(len(unit)):
            indices[row, column + tiling] += first


@kernel(MATRIX, INDICES, OUT_MATRIX, INT)
def fourier(unit: Floats, counts: Ints, values: Floats, column: int) -> None:
    """cos(pi c.x) for every c on the grid (Konidaris, Osentoski & Thomas 2011)."""
    for row in range(len(unit)):
        values[row, column] = 0.0
        size = 1
        for axis in range(len(counts)):
            # Each sum so far branches into one for each frequency: backwards, so that it can happen in place.
            for cell in range(size - 1, -1, -1):
                phase = values[row, column + cell]
                for frequency in range(counts[axis]):
                    values[row, column + cell * counts[axis] + frequency] = phase + frequency * unit[row, axis]
            size *= counts[axis]
        for cell in range(size):
            values[row, column + cell] = math.cos(math.pi * values[row, column + cell])


@kernel(MATRIX, MATRIX, VECTOR, OUT_MATRIX, INT)
def bumps(unit: Floats, centers: Floats, widths: Floats, values: Floats, column: int) -> None:
    """exp(-|(x - c) / sigma|^2 / 2) for each row c of `centers`."""
    for row in range(len(unit)):
        for center in range(len(centers)):
            distance = 0.0
            for axis in range(len(widths)):
                distance += ((unit[row, axis] - centers[center, axis]) / widths[axis]) ** 2
            values[row, column + center] = math.exp(-0.5 * distance) if distance < FAR else 0.0


@kernel(MATRIX, INDICES, VECTOR, OUT_MATRIX, INT)
def grid_bumps(unit: Floats, counts: Ints, widths: Floats, values: Floats, column: int) -> None:
    """`bumps` on an even grid, as products of one bump for each axis: no table of centers, and few exponentials."""
    for row in range(len(unit)):
        values[row, column] = 1.0
        size = 1
        for axis in range(len(counts) - 1, -1, -1):
            for step in range(counts[axis] - 1, -1, -1):
                center = step / (counts[axis] - 1) if counts[axis] > 1 else 0.5
                bump = math.exp(-0.5 * ((unit[row, axis] - center) / widths[axis]) ** 2)
                for cell in range(size):
                    product = values[row, column + cell] * bump
                    values[row, column + step * size + cell] = product if product > math.exp(-0.5 * FAR) else 0.0
            size *= counts[axis]
