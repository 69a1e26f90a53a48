"""The minimiser of x.Gx / 2 - c.x + sum penalty_j |x_j|, by FISTA with restarts (Beck, Teboulle 2009)."""

import math
from contextlib import suppress

import numpy as np

from tdserve.learning.algorithms.base import NotFiniteError
from tdserve.learning.algorithms.l1.path import follow_path
from tdserve.learning.algorithms.matrix.solving import finite
from tdserve.learning.algorithms.matrix.sums import multiply
from tdserve.learning.algorithms.stepping import soft_threshold
from tdserve.learning.kernels.jit import FLOAT, INT, MATRIX, OUT_INDICES, OUT_MATRIX, VECTOR, Floats, Ints, kernel

TOLERANCE = 1e-8  # the relative change at which the rounds stop
ROUNDS, ROUNDS_A_TRY = 5000, 250
PATH_FEATURES = 256
X, AHEAD, SLOPE = range(3)  # rows of the kernel's vectors


def minimise(hessian: Floats, linear: Floats, penalty: Floats, start: Floats | None = None) -> Floats:
    """Iterate on a unit diagonal. Once the signs are found, solving for them ends the search with an exact answer."""
    root = np.sqrt(np.maximum(finite(hessian).diagonal(), 0))
    scale = np.divide(1, root, out=np.zeros_like(root), where=root > 1e-150)
    hessian, linear, penalty = np.ascontiguousarray(hessian * scale * scale[:, None]), linear * scale, penalty * scale
    vectors = np.zeros((3, len(linear)))
    if start is not None:
        vectors[X] = vectors[AHEAD] = start * root
    step, momentum, places = 1 / _largest_eigenvalue(hessian), 1.0, np.empty(len(linear), np.int32)
    for _ in range(ROUNDS // ROUNDS_A_TRY):
        momentum = _iterate(hessian, linear, penalty, step, momentum, ROUNDS_A_TRY, vectors, places)
        exact = _solve_for_signs(hessian, linear, penalty, finite(vectors[X]))
        if exact is not None:
            return exact * scale
        if not momentum:
            break
    candidates = [vectors[X]]
    if len(linear) <= PATH_FEATURES and penalty[scale > 0].all():  # too ill-conditioned to iterate, but small
        with suppress(NotFiniteError):
            candidates.append(finite(follow_path(hessian, linear, np.where(scale > 0, penalty, 1.0), 1.0)))
    best: Floats = min(candidates, key=lambda x: float(x @ (hessian @ x / 2 - linear) + penalty @ np.abs(x)))
    return best * scale


def _largest_eigenvalue(hessian: Floats) -> float:
    """A little above it, by the power method."""
    vector = np.random.default_rng(0).normal(size=len(hessian))
    size = 0.0
    for _ in range(20):
        vector = hessian @ vector / (size or 1.0)
        size = float(np.linalg.norm(vector))
    return max(1.0, 1.2 * size)


def _solve_for_signs(hessian: Floats, linear: Floats, penalty: Floats, x: Floats) -> Floats | None:
    """The minimiser, if it has the signs of x and is the only one that does."""
    active = np.flatnonzero(x)
    block, signs = hessian[np.ix_(active, active)], np.sign(x[active])
    try:
        if np.linalg.cholesky(block).diagonal().min(initial=1) < 1e-6:
            return None
    except np.linalg.LinAlgError:
        return None
    exact = np.zeros_like(x)
    exact[active] = np.linalg.solve(block, linear[active] - penalty[active] * signs)
    excess = np.abs(linear - exact[active] @ hessian[active]) - penalty
    holds = (exact[active] * signs > 0).all() and (excess <= 1e-10 * np.abs(linear).max()).all()
    return exact if holds else None


@kernel(MATRIX, VECTOR, VECTOR, FLOAT, FLOAT, INT, OUT_MATRIX, OUT_INDICES)
def _iterate(
    hessian: Floats, linear: Floats, penalty: Floats, step: float, momentum: float, rounds: int, vectors: Floats,
    places: Ints,
) -> float:  # fmt: skip
    """Return the momentum to go on with, or 0 once x has stopped moving."""
    x, ahead, slope = vectors[X], vectors[AHEAD], vectors[SLOPE]
    for _ in range(rounds):
        multiply(hessian, ahead, slope, places)
        uphill = change = size = 0.0
        for j in range(len(x)):
            new = soft_threshold(ahead[j] - step * (slope[j] - linear[j]), step * penalty[j])
            slope[j] = new - x[j]
            uphill += (ahead[j] - new) * slope[j]
            change += slope[j] ** 2
            size += new * new
            x[j] = new
        if change <= TOLERANCE**2 * size:
            return 0.0
        previous = 1.0 if uphill > 0.0 else momentum
        momentum = (1 + math.sqrt(1 + 4 * previous * previous)) / 2
        for j in range(len(x)):
            ahead[j] = x[j] + (previous - 1) / momentum * slope[j]
    return momentum
