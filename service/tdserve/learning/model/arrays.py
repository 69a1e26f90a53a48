"""State is named arrays. Whatever has a state declares them, which is all that storage and rollback need to know."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.kernels.jit import aligned_zeros

State = dict[str, NDArray[Any]]
States = dict[str, State]  # a model's, in named parts


@dataclass(frozen=True)
class ArraySpec:
    shape: tuple[int, ...]
    dtype: Any = np.float64
    grows: bool = False  # the first axis starts empty, and the array is replaced by others of up to this length
    reward_axis: int | None = None  # the axis with an entry for each reward
    append_only: bool = False  # what is in use is never overwritten, so a copy of the state may share the array
    has_gaps: bool = False  # it may hold NaN or infinity

    @property
    def nbytes(self) -> int:
        """At its largest."""
        return math.prod(self.shape) * int(np.dtype(self.dtype).itemsize)

    def zeros(self) -> NDArray[Any]:
        return aligned_zeros((0, *self.shape[1:]) if self.grows else self.shape, self.dtype)

    def allows(self, shape: tuple[int, ...]) -> bool:
        return shape == self.shape or (
            self.grows and shape[1:] == self.shape[1:] and shape[:1] < self.shape[:1] and len(shape) > 0
        )


Specs = Mapping[str, ArraySpec]


def zeros(specs: Specs) -> State:
    return {name: spec.zeros() for name, spec in specs.items()}


def aligned_copy(array: NDArray[Any]) -> NDArray[Any]:
    copy = aligned_zeros(array.shape, array.dtype)
    copy[...] = array
    return copy


def for_rewards(state: State, specs: Specs, rewards: list[int]) -> State:
    """A copy of the state as it would be with only these rewards."""
    return {
        name: state[name].copy() if spec.reward_axis is None else state[name].take(rewards, spec.reward_axis)
        for name, spec in specs.items()
    }
