"""The rows that the diagnostics take in together, and what their stages share."""

import math
from typing import NamedTuple

from tdserve.learning.kernels.jit import Floats, inlined
from tdserve.learning.kernels.rows import add_scaled, fill, row_dot
from tdserve_client.batch import Rows

LONGEST = 64  # rows. Stretches end at its multiples, and a stretch's breaks are the bits of one number
BLOCK = 256  # transitions between judgements of convergence
YOUNG = 4 * BLOCK  # before which nothing has settled
SAMPLE_EVERY = 13  # one row in so many is looked at closely
NO_DENORMAL = 1e-30  # added to an average that fades to nothing, as arithmetic on denormals is slow
RECENT_STEPS = 128  # the span of the moving averages


class Stretch(NamedTuple):
    """The rows from `start` to `stop` of a learned batch, before whose first there were `steps`."""

    phi: Rows
    phi_next: Rows
    width: int
    outcomes: Floats
    rewards: Floats
    predictions: Floats
    steps: int
    start: int
    stop: int


@inlined
def first_sampled(rows: Stretch) -> int:
    return rows.start + -(rows.steps + rows.start) % SAMPLE_EVERY


@inlined
def bounded(x: float, bound: float) -> float:
    return x if abs(x) <= bound else math.copysign(bound, x)


@inlined
def remembered_values(rows: Rows, row: int, width: int, weights: Floats, out: Floats) -> None:
    """A row's value for each reward; zeros until weights have been remembered."""
    fill(out, 0.0)
    if len(weights) != width:
        return
    if len(out) == 1:
        out[0] = row_dot(rows, row, weights.reshape(width))
        return
    is_sparse = len(rows.indptr) > 0
    first = rows.indptr[row] if is_sparse else row * width
    for entry in range(first, rows.indptr[row + 1] if is_sparse else first + width):
        add_scaled(out, rows.values[entry], weights[rows.indices[entry] if is_sparse else entry - first])
