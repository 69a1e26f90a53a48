"""What the believed rewards could add up to, and predictions clipped to that.

If r + g M <= M for every reward r and its discount g, then no return exceeds M, under any policy. So the highest value
is the largest r / (1 - g), and the lowest the smallest. Both include 0, since an episode might end or the rewards stop.
"""

import numba
import numpy as np

from tdserve.learning.algorithms.base import TD_ERROR, VALUE
from tdserve.learning.kernels.jit import OUT_MATRIX, STRIDED_MATRIX, VECTOR, Floats, kernel
from tdserve.learning.kernels.outcomes import discount
from tdserve.learning.model.arrays import ArraySpec
from tdserve_client.batch import RHO, Rows

LOWEST, HIGHEST, TD_SQUARE, TD_COUNT = range(4)  # rows of the table, which has a column for each reward
TD_MEMORY = 256  # transitions over which the mean square TD error is taken: early errors must fade
TD_ENOUGH = 32  # with fewer, an ordinary error may seem a surprise


def array(rewards: int) -> ArraySpec:
    return ArraySpec((TD_COUNT + 1, rewards), reward_axis=1, has_gaps=True)  # undiscounted rewards have no bound


def limits(table: Floats) -> tuple[Floats, Floats]:
    return table[LOWEST], table[HIGHEST]


def usual_error(table: Floats) -> Floats:
    """The root mean square of each reward's recent TD errors; infinite until there are enough."""
    return np.where(table[TD_COUNT] >= TD_ENOUGH, np.sqrt(table[TD_SQUARE]), np.inf)


def check(table: Floats) -> None:
    errors = table[[TD_SQUARE, TD_COUNT]]
    if not ((table[LOWEST] <= 0).all() and (table[HIGHEST] >= 0).all() and ((errors >= 0) & (errors < np.inf)).all()):
        raise ValueError("the screen's bounds are malformed")


@kernel(STRIDED_MATRIX, STRIDED_MATRIX, VECTOR, OUT_MATRIX, numba.float64[:, :])
def clip_and_extend(outcomes: Floats, rewards: Floats, prior: Floats, table: Floats, predictions: Floats) -> None:
    """Clip each row's predictions, if there are any, and then take in its rewards. `prior` is from `prior_reach`."""
    for row in range(len(outcomes)):
        g = discount(outcomes, row)
        for j in range(rewards.shape[1]):
            lowest, highest, reward = table[LOWEST, j], table[HIGHEST, j], rewards[row, j]
            if len(prior):
                lowest, highest = min(lowest, -prior[row]), max(highest, prior[row])
            if len(predictions):
                value, error = predictions[row, 2 * j + VALUE], predictions[row, 2 * j + TD_ERROR]
                ahead = error - reward + value  # g times the next value
                if not lowest <= value <= highest or (g > 0 and not g * lowest <= ahead <= g * highest):
                    value = min(max(value, lowest), highest)
                    error = reward + (min(max(ahead, g * lowest), g * highest) if g > 0 else 0.0) - value
                    predictions[row, 2 * j + VALUE], predictions[row, 2 * j + TD_ERROR] = value, error
                if outcomes[row, RHO] > 0:
                    share = 1 / TD_MEMORY
                    if table[TD_COUNT, j] < TD_MEMORY:
                        table[TD_COUNT, j] += 1
                        share = 1 / table[TD_COUNT, j]
                    square = min(abs(error), 1e100) ** 2 + 1e-200  # neither infinite nor slow and subnormal
                    table[TD_SQUARE, j] = (1 - share) * table[TD_SQUARE, j] + share * square
            if reward > (1 - g) * highest:
                highest = reward / (1 - g)
            elif reward < (1 - g) * lowest:
                lowest = reward / (1 - g)
            table[LOWEST, j], table[HIGHEST, j] = lowest, highest


def prior_reach(rows: Rows, width: int, largest_weight: float) -> Floats:
    """For each row, the most that `theta0` could make of one of its size. Rewards yet unseen may warrant that much."""
    if not rows.is_sparse:
        return np.asarray(largest_weight * np.abs(rows.values).reshape(-1, width).sum(1))
    count = len(rows.indptr) - 1
    sizes = np.bincount(np.arange(count).repeat(np.diff(rows.indptr)), np.abs(rows.values), count)
    return np.asarray(largest_weight * sizes)
