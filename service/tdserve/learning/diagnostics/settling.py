"""A prediction has *settled* when, over the last block, no value was impossible and its values differed by under 5%
from those of the weights of about half its life ago."""

from tdserve.learning.algorithms.base import VALUE
from tdserve.learning.diagnostics.places import CHANGE, IMPOSSIBLE, INITIAL_SIZE, SETTLED, SIZE
from tdserve.learning.diagnostics.stretch import SAMPLE_EVERY, YOUNG, Stretch, bounded, first_sampled, remembered_values
from tdserve.learning.kernels.jit import Floats, inlined
from tdserve.learning.kernels.rows import row_dot


@inlined
def compare_with_earlier(rows: Stretch, stats: Floats, earlier: Floats, theta0: Floats, then: Floats) -> None:
    for row in range(first_sampled(rows), rows.stop, SAMPLE_EVERY):
        remembered_values(rows.phi, row, rows.width, earlier, then)
        initial = row_dot(rows.phi, row, theta0) if len(theta0) else 0.0
        for reward in range(len(stats)):
            value = bounded(rows.predictions[row, 2 * reward + VALUE], 1e120)
            stats[reward, CHANGE] += bounded(value - then[reward], 1e120) ** 2
            stats[reward, SIZE] += value * value
            stats[reward, INITIAL_SIZE] += initial * initial


@inlined
def judge(stats: Floats, steps: int) -> None:
    steady = stats[CHANGE] < 0.05**2 * max(stats[SIZE], stats[INITIAL_SIZE])
    stats[SETTLED] = steps >= YOUNG and steady and stats[IMPOSSIBLE] < 1e-3
    stats[CHANGE] = stats[SIZE] = stats[INITIAL_SIZE] = 0.0
