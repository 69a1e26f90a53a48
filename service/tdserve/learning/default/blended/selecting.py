"""The learner with `eta`: LSTD on the features that stand out, and exact zeros elsewhere.

A blend of memories would keep a trace of every feature that was ever useful. So when newer rows contradict the weights,
the older layers are forgotten. That makes A depend on the reward, and so rewards cannot share it.
"""

import numpy as np

from tdserve.learning.algorithms.base import Algorithm, Solution, Task
from tdserve.learning.default.blended import changes, products, selection, sums
from tdserve.learning.default.blended.blocks import Block
from tdserve.learning.default.blended.blockwise import Blockwise
from tdserve.learning.default.blended.candidates import LARGEST_WEIGHT
from tdserve.learning.default.blended.schedule import AGES, LEARNED, LIVE, has_short_memories
from tdserve.learning.default.blended.selection import Tableau
from tdserve.learning.default.blended.standard_errors import StandardErrors
from tdserve.learning.default.blended.sums import UNIT, System
from tdserve.learning.kernels.jit import Floats
from tdserve.learning.model.arrays import State, for_rewards

SHADOWS = 128  # with fewer, the noise in their own size would let some of a thousand idle features through


class Selecting(Blockwise):
    def __init__(self, task: Task) -> None:
        super().__init__(task, SHADOWS)
        self.origin = np.zeros(0)

    def learn_block(self, state: State, block: Block, rewards: Floats) -> None:
        sums.add(state, block, rewards, products.td_errors(block, rewards, state["theta"][0]))

    def renew(self, state: State, solve: bool) -> None:
        if solve:
            system, tableau = self._select(state)
            state["theta"][0] = self._weights(system, tableau, tableau.b)
            state["counts"][LIVE] = len(system.live)

    def solution(self, state: State) -> Solution:
        system, tableau = self._select(state)
        shadows = self._weights(system, tableau, tableau.shadows[:, None])
        return Solution(self._weights(system, tableau, tableau.b[None]), StandardErrors(system, lambda: shadows))

    def adopt(self, earlier: Algorithm, state: State, rewards: list[int]) -> State:
        """From a learner with another `eta`, or with none, which has fewer shadows and another origin."""
        adopted = for_rewards(state, self.arrays, rewards)
        adopted["shadows"] = np.pad(
            adopted["shadows"], [(0, 0), (0, SHADOWS - state["shadows"].shape[1]), (0, 0), (0, 0)]
        )
        if earlier.task.settings.eta is None and len(earlier.task.theta0):
            adopted["b"][:, 0] += earlier.task.theta0 @ adopted["a"]
        return adopted

    @np.errstate(all="ignore")
    def _select(self, state: State) -> tuple[System, Tableau]:
        counts = state["counts"]
        system = sums.system(state, AGES if has_short_memories(counts.item(LEARNED), counts.item(LIVE)) else 1)
        shadows, eta = system.scaled(state["shadows"][:, :, 0]), self.task.settings.eta
        tableau = selection.select(
            system, shadows[0], eta * state["layer_rows"].sum() if isinstance(eta, float) else None
        )
        for age in range(len(system.a) - 1, 0, -1):
            if system.shares[age] < 0.5 and selection.contradicts(system, age, shadows, tableau):
                sums.forget(state, age)
                changes.note(state, 0)
                return self._select(state)
        return system, tableau

    def _weights(self, system: System, tableau: Tableau, scaled: Floats) -> Floats:
        weights = np.zeros((*scaled.shape[:-1], self.features))
        weights[..., system.live] = np.where(tableau.kept, scaled * system.columns[UNIT], 0)[..., :-1]
        return np.where(np.abs(weights) < LARGEST_WEIGHT, weights, 0)
