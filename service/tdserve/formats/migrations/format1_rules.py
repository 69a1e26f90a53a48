"""Format 1's arrays of each algorithm, as today's."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from tdserve.learning.algorithms.base import Algorithm
from tdserve.learning.model.arrays import State


def learner_state(algorithm: Algorithm, get: Callable[[str, tuple[int, ...]], NDArray[Any]]) -> State:
    """`get` gives a stored array by its name and its shape in format 1. Each must be asked for."""
    return {name: get(name, spec.shape) for name, spec in algorithm.arrays.items()}
