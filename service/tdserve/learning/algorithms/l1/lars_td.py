"""lars-td: the l1-penalised TD fixed point (Kolter, Ng 2009).

With c = (b - A theta) / n, it is the theta where c_j = eta sign(theta_j) on the support and |c_j| <= eta elsewhere.
"""

import math

import numpy as np

from tdserve.learning.algorithms.base import Task
from tdserve.learning.algorithms.l1.path import follow_path
from tdserve.learning.algorithms.l1.td_ist import noise_level
from tdserve.learning.algorithms.matrix.algorithm import matrix_method
from tdserve.learning.algorithms.matrix.lstd import Solved
from tdserve.learning.algorithms.matrix.sums import total
from tdserve.learning.algorithms.stepping import noise_span
from tdserve.learning.kernels.jit import Floats
from tdserve.learning.model.arrays import State


class LarsTd(Solved):
    def __init__(self, task: Task) -> None:
        super().__init__(task, "rho_sums", "reward_squares", solve_matrices=6)

    def solved(self, state: State, steps: int) -> Floats:
        squares, eta = state["squares"], self.task.settings.eta
        scales = np.sqrt(np.where(squares > 0, squares / steps, 1.0))
        a, theta = total(state["a"]) / steps / np.outer(scales, scales), []
        for b, reward_squares in zip(state["b"] / steps / scales, state["reward_squares"], strict=True):
            if isinstance(eta, float):
                theta.append(follow_path(a, b, 1 / scales, eta))
            else:
                noise = noise_level(reward_squares, state["rho_sums"], steps)
                theta.append(follow_path(a, b, np.ones(len(b)), noise_span(len(b)) * noise / math.sqrt(steps)))
        return np.array(theta) / scales


METHOD = matrix_method(
    "lars-td", "The l1-penalised TD fixed point of all the data, by following its path", "Kolter, Ng 2009", LarsTd,
    {"eta": "auto"}, "O(k^2); O(k^3) a read",
)  # fmt: skip
