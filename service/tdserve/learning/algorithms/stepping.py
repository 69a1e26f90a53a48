"""What the families of rules share: step sizes, the soft threshold, and what a stream carries."""

import math
from typing import Any

from tdserve.learning.kernels.jit import inlined
from tdserve.learning.settings import fields

# Places in Carry.scalars. All are zero at the start of an episode.
LAST_DISCOUNT, FOLLOW_ON, LAST_VALUE, TRACE_NORM = range(4)
Schedule = tuple[float, float, float]  # initial, offset and power
MEYER = "Meyer, Shen, Diepold, l1 Regularized Gradient Temporal-Difference Learning"


def schedule(step: Any) -> Schedule:
    """Of a given step size; with an initial 0 where none is given."""
    if isinstance(step, fields.Schedule):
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


def noise_span(features: int) -> float:
    """How many standard deviations the largest of so many noise terms stays within, in about 99 runs of 100."""
    return math.sqrt(2 * math.log(200 * features))
