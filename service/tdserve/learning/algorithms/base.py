"""What every algorithm provides, and the step-size schedule that most of them use."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.batch import Batch
from tdserve.learning.jit import Floats, Ints, inlined
from tdserve.learning.settings import Schedule, Settings
from tdserve.learning.streams import Carry

State = dict[str, Floats]  # all that an algorithm has learned. No value in it can lead a kernel out of bounds
VALUE, TD_ERROR = range(2)  # the columns of `predictions`


class NotFiniteError(Exception):
    """An update met or made a number that is not finite. The state is spoilt."""


@dataclass(frozen=True)
class Task:
    """What an algorithm is built from."""

    settings: Settings  # with the algorithm's defaults filled in
    features: int
    theta0: Floats  # empty for zeros
    made_automatic: bool  # whether the steps were changed to automatic ones
    unit_scale: Callable[[], NDArray[np.bool_]] | None  # marks the features known to lie within [-1, 1]


class Algorithm(ABC):
    """An update rule with its settings. It holds no state of its own: that is passed in, as named arrays."""

    checks_dense_input = False  # whether `learn` raises NotFiniteError on dense numbers that Batch.check would refuse

    def __init__(self, task: Task) -> None:
        self.task = task
        self.features = task.features

    @abstractmethod
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The arrays of the state."""

    @abstractmethod
    def start(self, state: State) -> None:
        """Turn arrays of zeros into the state before any transition."""

    @abstractmethod
    def learn(self, state: State, batch: Batch, steps: int, carry: Carry, predictions: Floats) -> Carry:
        """Apply a batch that crosses no upkeep, and write each row's VALUE and TD_ERROR.

        `carry.scalars` is changed in place; the trace is returned anew.
        """

    @abstractmethod
    def next_upkeep(self, steps: int) -> int:
        """The next step count at which `upkeep` is due. It depends on nothing else, so splitting changes nothing."""

    @abstractmethod
    def upkeep(self, state: State, steps: int) -> None: ...

    @abstractmethod
    def theta(self, state: State, indices: Ints | None = None) -> Floats:
        """A copy of the weights that replies use, or of some of them."""

    @abstractmethod
    def expose(self, state: State, steps: int) -> dict[str, Floats]:
        """The state besides theta, in the papers' names and signs and the user's units."""

    @abstractmethod
    def work(self, count: int, entries: int, sparse: bool, steps: int, carry: Carry) -> float:
        """About how many multiply-adds `count` rows with so many entries take, with the upkeep that they cross."""

    def solve(self, state: State, steps: int) -> Floats | None:
        """The weights for all the transitions so far, where `theta` lags behind them; otherwise None."""
        return None

    def solve_work(self) -> float:
        return 0

    def adopt(self, state: State, earlier: "Algorithm") -> None:  # noqa: B027
        """Take over the state of the same method with other steps or another penalty."""


@dataclass(frozen=True)
class Method:
    """An entry of the registry."""

    name: str
    summary: str
    citation: str
    build: Callable[[Task], Algorithm]
    defaults: dict[str, Any]  # the settings that it takes beyond those of every session; None where there is no default
    cost: str = "O(k)"

    @property
    def keeps_matrix(self) -> bool:
        return self.cost != "O(k)"


def schedule(step: Any) -> tuple[float, float, float]:
    """A given step size as initial, offset and power; zeros where none is given."""
    if isinstance(step, Schedule):
        return step.initial, step.offset, step.power
    return (step, 1.0, 0.0) if isinstance(step, float) else (0.0, 1.0, 0.0)


@inlined
def step_size(initial: float, offset: float, power: float, steps: int) -> float:
    return initial if power == 0.0 else initial * float((offset / (offset + steps)) ** power)


@inlined
def soft_threshold(x: float, amount: float) -> float:
    """S(x, v) = sign(x) max(|x| - v, 0)."""
    clipped = amount if x > amount else x
    return x - (-amount if clipped < -amount else clipped)
