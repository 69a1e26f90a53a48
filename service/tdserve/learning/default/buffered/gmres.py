"""GMRES (Saad and Schultz 1986), on a linear system for each lane at once."""

from collections.abc import Callable

import numpy as np

from tdserve.learning.default.buffered.passes import Singles
from tdserve.learning.default.buffered.work import Work, parts
from tdserve.learning.kernels.jit import LANES, Floats

EXHAUSTED = 1e-5  # a new direction that is this small a part of its product is float32's rounding
SLICE_FEATURES = 2**16  # times lanes
CHECK_EVERY = 8  # iterations between looks at the residual


def gmres(
    apply: Callable[[Singles], Work[Singles]], right: Singles, iterations: int, tolerance: float
) -> Work[tuple[Singles, int]]:
    """Bring apply(x) near to `right`, whose lanes have length 1. Return x and the iterations taken."""
    basis = np.empty((LANES, iterations + 1, len(right)), np.float32)
    # Column 0 is `right` in the basis, and the others are the products of the basis's vectors.
    hessenberg = np.zeros((LANES, iterations + 1, iterations + 1))
    groups = list(parts(LANES, 1 + SLICE_FEATURES // len(right)))
    for j in range(iterations + 1):
        product = (yield from apply(np.ascontiguousarray(basis[:, j - 1].T))) if j else right
        for group in groups:
            basis[group, j] = product.T[group]
            hessenberg[group, : j + 1, j] = _orthonormalise(basis[group, :j], basis[group, j : j + 1])
            yield
        if j == iterations or (j and j % CHECK_EVERY == 0):
            shares, left = _least_squares(hessenberg[:, : j + 1, 1 : j + 1], hessenberg[:, : j + 1, :1])
            if (left <= tolerance).all():
                break
    return (shares.astype(np.float32).mT @ basis[:, :j])[:, 0].T, j


def _orthonormalise(earlier: Singles, vector: Singles) -> Singles:
    """Gram-Schmidt, in place, for some lanes. Return how much of the vector was along each earlier one, and its own."""
    along = vector @ earlier.mT
    vector -= along @ earlier
    size = np.sqrt(vector @ vector.mT)
    size *= size > EXHAUSTED * np.sqrt(along @ along.mT)
    vector *= np.divide(1, size, np.zeros_like(size), where=size > 0)
    return np.concatenate([along, size], axis=2)[:, 0]


def _least_squares(matrices: Floats, right: Floats) -> tuple[Floats, Floats]:
    """Damped at float32's rounding, since a system may be singular."""
    normal = matrices.mT @ matrices
    damping = 1e-13 * normal.max(axis=(1, 2), keepdims=True) + 1e-300
    shares = np.linalg.solve(normal + damping * np.eye(normal.shape[1]), matrices.mT @ right)
    return shares, np.linalg.norm(right - matrices @ shares, axis=(1, 2))
