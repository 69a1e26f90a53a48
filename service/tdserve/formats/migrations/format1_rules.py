"""Format 1's arrays of each algorithm, as today's."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from tdserve.learning.algorithms.base import Algorithm
from tdserve.learning.model.arrays import State

Getter = Callable[[str, tuple[int, ...]], NDArray[Any]]
PENDING_ROWS = 17  # below the matrix of a sum


def learner_state(algorithm: Algorithm, get: Getter) -> State:
    """`get` gives a stored array by its name and its shape in format 1. Each must be asked for."""
    specs = algorithm.arrays
    stored = _of_gradient(algorithm, get) if "table" in specs else _of_matrix(algorithm, get)
    return {name: stored[name].reshape(spec.shape) for name, spec in specs.items()}


def _of_gradient(algorithm: Algorithm, get: Getter) -> State:
    return {name: get(name, spec.shape[name == "began" :]) for name, spec in algorithm.arrays.items()}


def _of_matrix(algorithm: Algorithm, get: Getter) -> State:
    """Every method had the same four arrays, whose rows meant what it needed."""
    name, k, kept = algorithm.task.settings.algorithm, algorithm.features, algorithm.arrays
    if name in ("ntd", "fpkf"):
        vectors = ["theta", "scale", "top", "per_scale"]
    else:
        vectors = ["theta", "b", "squares", "seen", "residual" if name == "ilstd" else "reward_d"]
    sums = [matrix for matrix in "ach" if matrix in kept]
    inverse = get("inverse", (k, k) if kept.keys() & {"a_inverse", "c_inverse"} else (0, 0))
    totals = get("totals", (3,))
    return {
        **dict(zip(vectors, get("vectors", (len(vectors), k)), strict=True)),
        **dict(zip(sums, get("sums", (len(sums), k + PENDING_ROWS, k)), strict=True)),
        **{"a_inverse": inverse, "c_inverse": inverse, "rho_sums": totals[:2], "reward_squares": totals[2:]},
    }
