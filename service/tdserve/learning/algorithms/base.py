"""What an algorithm is: `start`, `update` and `weights`, over a state that is passed in."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.kernels.jit import Floats, Ints
from tdserve.learning.model.arrays import ArraySpec, State, for_rewards
from tdserve.learning.settings.fields import Settings
from tdserve_client.batch import Batch, Rows

VALUE, TD_ERROR = range(2)  # reward j's columns of `predictions` are 2 j + VALUE and 2 j + TD_ERROR


class NotFiniteError(Exception):
    """An update met or made a number that is not finite. The state is spoilt."""


class Carry(NamedTuple):
    """What passes from one of a stream's transitions to the next. A new stream's is zeros and no trace."""

    scalars: Floats
    trace_indices: Ints
    trace_values: Floats


@dataclass(frozen=True)
class Task:
    """What an algorithm is built from."""

    settings: Settings  # with the algorithm's defaults filled in
    features: int
    theta0: Floats  # empty for zeros
    made_automatic: bool  # whether the steps were changed to automatic ones
    unit_scale: Callable[[], NDArray[np.bool_]] | None  # marks the features known to lie within [-1, 1]
    rewards: int = 1  # more only where the method `shares_rewards`


class Solution(NamedTuple):
    """The weights for all the transitions so far. It stays as it is when the state moves on."""

    theta: Floats  # rewards x features
    stderr: Callable[[Rows], Floats] | None = None  # rows x rewards; infinity for a row unlike anything seen


def linear_values(rows: Rows, weights: Floats) -> Floats:
    """Rows x rewards. For sparse rows, `weights` has a column for each of their entries."""
    if not rows.is_sparse:
        return rows.values.reshape(-1, weights.shape[1]) @ weights.T
    if len(rows.indptr) == 2:
        return rows.values[None] @ weights.T
    values, filled = np.zeros((len(rows.indptr) - 1, len(weights))), np.flatnonzero(np.diff(rows.indptr))
    values[filled] = np.add.reduceat(weights * rows.values, rows.indptr[filled], axis=1).T
    return values


class Algorithm(ABC):
    """An update rule with its settings. It holds no state of its own.

    What it learns depends only on the transitions and their order: not on how they are split, nor on reads.
    """

    arrays: dict[str, ArraySpec]  # of its state
    carry_scalars = 4
    workspace_bytes = 0  # the most that an update or a solve allocates for a while
    checks_dense_input = False  # whether `update` raises NotFiniteError on any dense number that is not allowed

    def __init__(self, task: Task) -> None:
        self.task = task
        self.features = task.features

    @abstractmethod
    def start(self, state: State) -> None:
        """Turn arrays of zeros into the state before any transition."""

    @abstractmethod
    def update(self, state: State, batch: Batch, steps: int, carry: Carry, predictions: Floats) -> Carry:
        """Learn from transitions of one stream, and write each one's VALUE and TD_ERROR from just before its update.

        `batch.rewards` has a column for each reward. `carry.scalars` is changed in place; the trace is returned anew.
        """

    @abstractmethod
    def weights(self, state: State, indices: Ints | None = None) -> Floats:
        """A copy of the weights that the next transition's VALUE comes from, or of some of them: rewards x features."""

    # The rest is for the methods that need it.

    def values(self, state: State, rows: Rows) -> Floats:
        """By `weights`: rows x rewards."""
        return linear_values(rows, self.weights(state, rows.indices if rows.is_sparse else None))

    def solve(self, state: State, steps: int) -> Solution | None:
        """Catch up where `weights` lags behind the transitions, without changing the state."""
        return None

    def lag(self, steps: int) -> int:
        """For how many more transitions a solution made after `steps` may answer `predict`."""
        return 0

    def bounds(self, state: State) -> tuple[Floats, Floats] | None:
        """The lowest and highest value of each reward, to which its predictions are clipped."""
        return None

    def expose(self, state: State, steps: int, reward: int) -> dict[str, Floats]:
        """The state besides theta, in the papers' names and signs and the user's units."""
        return {}

    def report(self, state: State, reward: int) -> dict[str, Any]:
        """Its own entries in the diagnostics, as plain values. Listings call this, so it is quick."""
        return {}

    def check(self, state: State, carries: list[Carry]) -> None:  # noqa: B027
        """Raise ValueError if an imported state, whose shapes are right, could lead a kernel out of bounds."""

    def adopt(self, earlier: "Algorithm", state: State, rewards: list[int]) -> State:
        """A state to go on from, out of that of the same method with other steps, another penalty or more rewards."""
        return for_rewards(state, self.arrays, rewards)


@dataclass(frozen=True)
class Method:
    """An entry of the registry."""

    name: str
    summary: str
    citation: str
    build: Callable[[Task], Algorithm]
    defaults: dict[str, Any]  # the settings that it takes beyond those of every session; None where there is no default
    cost: str = "O(k)"
    keeps_matrix: bool = False
    shares_rewards: Callable[[Settings], bool] = lambda _: False  # whether one state can learn several rewards
    has_stderr: bool = False
