"""Step sizes, the soft threshold, and upkeep at set step counts."""

from abc import abstractmethod
from typing import Any

import numpy as np

from tdserve.learning.algorithms.base import Algorithm, Carry
from tdserve.learning.kernels.jit import Floats, Ints, inlined
from tdserve.learning.model.arrays import State
from tdserve.learning.settings.fields import Schedule
from tdserve_client.batch import Batch

# Places in Carry.scalars. All are zero at the start of an episode.
LAST_DISCOUNT, FOLLOW_ON, LAST_VALUE, TRACE_NORM = range(4)


class Periodic(Algorithm):
    """An algorithm that pauses for upkeep at step counts that depend on nothing else."""

    @abstractmethod
    def learn(self, state: State, batch: Batch, steps: int, carry: Carry, predictions: Floats) -> Carry: ...

    @abstractmethod
    def next_upkeep(self, steps: int) -> int: ...

    @abstractmethod
    def upkeep(self, state: State, steps: int) -> None: ...

    @abstractmethod
    def theta(self, state: State, indices: Ints | None = None) -> Floats: ...

    def weights(self, state: State, indices: Ints | None = None) -> Floats:
        return self.theta(state, indices)[None]

    def update(self, state: State, batch: Batch, steps: int, carry: Carry, predictions: Floats) -> Carry:
        done = 0
        while done < len(predictions):
            due = self.next_upkeep(steps + done)
            stop = min(len(predictions), due - steps)
            carry = self.learn(
                state, batch.part(done, stop, self.features), steps + done, carry, predictions[done:stop]
            )
            if steps + stop == due:
                with np.errstate(all="ignore"):
                    self.upkeep(state, due)
            done = stop
        return carry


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
