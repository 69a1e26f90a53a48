"""Six solutions of the sums: with a light, a negligible and a heavy ridge, and with three shorter memories.

They are kept as the light one, and the step from it to each of the others, its *challengers*.
"""

import numpy as np

from tdserve.learning.default.blended import blas
from tdserve.learning.default.blended.schedule import AGES
from tdserve.learning.default.blended.sums import B_ONE, SPREAD, UNIT, VISITS, System
from tdserve.learning.kernels.jit import (
    INDICES,
    INT,
    MATRIX,
    OUT_INDEX_MATRIX,
    OUT_MATRICES,
    OUT_MATRIX,
    VECTOR,
    Floats,
    Ints,
    inlined,
    kernel,
)
from tdserve.learning.kernels.rows import add_scaled, dot, fill

LIGHT, EXACT, HEAVY, SHORT = range(4)  # SHORT is the first of the shorter memories
CANDIDATES = SHORT + AGES - 1
EXACT_RIDGE, LIGHT_RIDGE, HEAVY_RIDGE = 1e-8, 0.03, 30.0  # for noiseless data, for most data, for rare categories
HOLDING_RIDGE = 0.3  # of a shorter memory, towards the next longer: a state keeps its value until it is visited
FROM_ALL_ROWS = 0.25  # the share of its A that is taken from all rows, so that unvisited mixtures keep theirs too
ROUNDING = 1e-15  # of a column's squares: the least ridge that A's rounding errors do not drown
LEAST_ALIKE, LEAST_PART = 4, 1e-3  # so many columns, each with such a part of the constant, speak for unseen ones
LARGEST_WEIGHT = 1e150  # beyond it a prediction could overflow


def solve(system: System, b: Floats, out: Floats, *, heavy: bool = True) -> None:
    """Write the candidates for each of these vectors b into `out`: vectors x candidates x features.

    A challenger that is not solved for, like a memory whose age the system lacks, has a step of zero.
    """
    _, vectors, n = b.shape
    found, spare = np.zeros((CANDIDATES + 1, vectors, n)), np.empty((2, n))
    squares, pivots = np.empty((2, n, n)), np.empty((2, n), np.int32)
    _solve(system.live, system.a, b, system.shares, system.columns, heavy, found, spare, squares, pivots, out)


@inlined
def _factorise(lu: Floats, pivots: Ints, system: System, age: int, ridge: float) -> None:
    own, whole = (1 - FROM_ALL_ROWS, FROM_ALL_ROWS * system.shares[age]) if age else (1.0, 0.0)
    for i in range(len(lu)):
        for j in range(len(lu)):
            lu[i, j] = own * system.a[age, i, j] + whole * system.a[0, i, j]
        lu[i, i] += ridge * system.columns[SPREAD, i] + ROUNDING * system.columns[VISITS, i]
    blas.factorise(lu, pivots)


@inlined
def _copy(target: Floats, source: Floats) -> None:
    for i in range(len(target)):
        for j in range(target.shape[1]):
            target[i, j] = source[i, j]


@inlined
def _add(target: Floats, factor: float, source: Floats) -> None:
    for i in range(len(target)):
        add_scaled(target[i], factor, source[i])


@inlined
def _step(out: Floats, start: Floats, a: Floats, b: Floats, lu: Floats, pivots: Ints) -> None:
    """The step from `start` to the solution whose ridge pulls towards it."""
    _copy(out, b)
    blas.subtract_product(out, start, a)
    blas.divide(out, lu, pivots)


@inlined
def _typical(x: Floats, units: Floats) -> float:
    """The median weight, if many are near it, as in a table or tiles; otherwise 0. Counting needs no room to sort."""
    for i in range(len(x)):
        weight, below, above, near = x[i] * units[i], 0, 0, 0
        for j in range(len(x)):
            other = x[j] * units[j]
            below += other < weight
            above += other > weight
            near += (weight / 2 < other) & (other < 2 * weight)
        if 2 * max(below, above) <= len(x):
            return float(weight) if near >= max(LEAST_ALIKE, len(x) / 4) and x[i] > LEAST_PART else 0.0
    return 0.0


@inlined
def _constant(one: Floats, typical: Floats, system: System, lu: Floats, pivots: Ints) -> None:
    """The weights that give every state the value 1. Where the data leave a weight open, it is a typical one."""
    units, b_one = system.columns[UNIT], system.columns[B_ONE : B_ONE + 1]
    _copy(one, b_one)
    blas.divide(one, lu, pivots)
    weight = _typical(one[0, :-1], units)
    for j in range(len(units)):
        typical[0, j] = weight / units[j]
    _step(one, typical, system.a[0], b_one, lu, pivots)
    add_scaled(one[0], 1.0, typical[0])


@inlined
def _ridge_solution(out: Floats, one: Floats, pull: Floats, system: System, lu: Floats, pivots: Ints) -> None:
    """The ridge pulls towards a constant value that it leaves free, and so does not shrink the values' level."""
    spread = system.columns[SPREAD]
    _copy(out, system.b[0])
    blas.divide(out, lu, pivots)
    fill(pull[0], 0.0)
    blas.subtract_product(pull, one, system.a[0])
    blas.divide(pull, lu, pivots)
    firmness = 1e-6  # the level keeps a millionth of the ridge, in case nothing else fixes it
    for j in range(len(spread)):
        firmness += spread[j] * one[0, j] * (1e-6 * one[0, j] - pull[0, j])
    for x in out:
        level = 0.0
        for j in range(len(x)):
            level += spread[j] * one[0, j] * x[j]
        for j in range(len(x)):
            x[j] += level / firmness * (one[0, j] + pull[0, j])


@inlined
def _unscale(out: Floats, x: Floats, live: Ints, units: Floats) -> None:
    """A solution that overflowed counts as zeros."""
    fill(out, x[-1] * units[-1])
    for i in range(len(live)):
        out[live[i]] = x[i] * units[i]
    if not dot(out, out) < LARGEST_WEIGHT**2:
        fill(out, 0.0)


@kernel(
    INDICES, OUT_MATRICES, OUT_MATRICES, VECTOR, MATRIX, INT, OUT_MATRICES, OUT_MATRIX, OUT_MATRICES, OUT_INDEX_MATRIX,
    OUT_MATRICES,
)  # fmt: skip
def _solve(
    live: Ints, a: Floats, b: Floats, shares: Floats, columns: Floats, heavy: int, found: Floats, spare: Floats,
    squares: Floats, both_pivots: Ints, out: Floats,
) -> None:  # fmt: skip
    system, light, longer = System(live, a, b, shares, columns), found[LIGHT], found[CANDIDATES]
    exact_lu, exact_pivots, lu, pivots = squares[0], both_pivots[0], squares[1], both_pivots[1]
    one, scratch = spare[:1], spare[1:]
    _factorise(exact_lu, exact_pivots, system, 0, EXACT_RIDGE)
    _constant(one, scratch, system, exact_lu, exact_pivots)
    for which, ridge in ((LIGHT, LIGHT_RIDGE), (HEAVY, HEAVY_RIDGE)):
        if heavy or which == LIGHT:
            _factorise(lu, pivots, system, 0, ridge)
            _ridge_solution(found[which], one, scratch, system, lu, pivots)
    _step(found[EXACT], light, a[0], b[0], exact_lu, exact_pivots)
    if heavy:
        _add(found[HEAVY], -1.0, light)
    _copy(longer, light)
    for age in range(1, len(a)):
        step = found[SHORT + age - 1]
        _factorise(lu, pivots, system, age, HOLDING_RIDGE)
        _step(step, longer, a[age], b[age], lu, pivots)
        _add(longer, 1.0, step)
        if age > 1:
            _add(step, 1.0, found[SHORT + age - 2])
    for vector in range(len(out)):
        for which in range(CANDIDATES):
            _unscale(out[vector, which], found[which, vector], live, columns[UNIT])
