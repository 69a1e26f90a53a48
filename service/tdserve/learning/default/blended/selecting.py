"""The learner with `eta`: LSTD on the features that stand out, and exact zeros elsewhere.

A blend of memories would keep a trace of every feature that was ever useful. So when newer rows contradict the weights,
the older layers are forgotten. That makes A depend on the reward, and so rewards cannot share it.
"""

import numpy as np

from tdserve.learning.algorithms.base import Algorithm, Solution, Task
from tdserve.learning.default.blended import candidates, changes, deflation, products, selection, sums
from tdserve.learning.default.blended.blocks import Block
from tdserve.learning.default.blended.blockwise import Blockwise
from tdserve.learning.default.blended.candidates import CANDIDATES, LARGEST_WEIGHT, LIGHT
from tdserve.learning.default.blended.schedule import AGES, LEARNED, LIVE, SOLVED_AT, USUAL_BLOCK
from tdserve.learning.default.blended.selection import Tableau
from tdserve.learning.default.blended.standard_errors import StandardErrors
from tdserve.learning.default.blended.sums import UNIT, System
from tdserve.learning.kernels.jit import Floats
from tdserve.learning.model.arrays import ArraySpec, State, for_rewards, zeros

SHADOWS = 128  # with fewer, the noise in their own size would let some of a thousand idle features through


class Selecting(Blockwise):
    def __init__(self, task: Task) -> None:
        super().__init__(task, SHADOWS)
        self.origin = np.zeros(0)
        self.arrays |= {"unselected": ArraySpec((task.features,)), "energy": ArraySpec((deflation.ENERGIES,))}

    @np.errstate(over="ignore")
    def learn_block(self, state: State, block: Block, rewards: Floats) -> None:
        """The noise is the smaller of the TD errors with the features kept and with all, as either may be far off."""
        rho = state["block_rho"][: len(rewards)]
        both = (products.td_errors(block, rewards, theta) for theta in (state["theta"][0], state["unselected"]))
        noise = min(both, key=lambda errors: (rho @ errors**2).item())
        deflation.deflate_and_record(
            state["shadows"], state["energy"], noise[:, 0], rewards[:, 0], rho, state["counts"][LEARNED]
        )
        sums.add(state, block, rewards, noise)

    def renew(self, state: State, solve: bool) -> None:
        if solve:
            system, tableau = self._select(state)
            state["theta"][0] = self._weights(system, tableau, tableau.b)
            found = np.empty((1, CANDIDATES, self.features))
            candidates.solve(system._replace(a=system.a[:1]), system.b[0][None], found, heavy=False)
            state["unselected"][:], state["counts"][LIVE] = found[0, LIGHT], len(system.live)

    def solution(self, state: State) -> Solution:
        system, tableau = self._select(state)
        shadows = self._weights(system, tableau, tableau.shadows[:, None])
        dropped = np.ones(self.features)
        dropped[system.live] = ~tableau.kept[:-1]
        errors = StandardErrors(system, lambda: shadows, dropped)
        return Solution(self._weights(system, tableau, tableau.b[None]), errors)

    def adopt(self, earlier: Algorithm, state: State, rewards: list[int]) -> State:
        """From a learner with another `eta`, or with none, which has fewer shadows and another origin."""
        shared = {name: spec for name, spec in self.arrays.items() if name in state}
        adopted = zeros(self.arrays) | for_rewards(state, shared, rewards)
        adopted["shadows"] = np.pad(
            adopted["shadows"], [(0, 0), (0, SHADOWS - state["shadows"].shape[1]), (0, 0), (0, 0)]
        )
        if earlier.task.settings.eta is None and len(earlier.task.theta0):
            adopted["b"][:, 0] += earlier.task.theta0 @ adopted["a"]
        return adopted

    @np.errstate(all="ignore")
    def _select(self, state: State) -> tuple[System, Tableau]:
        counts = state["counts"]
        system = sums.system(state, AGES if counts[LEARNED] >= 4 * max(USUAL_BLOCK, counts[LIVE]) else 1)
        shadows, eta = system.scaled(state["shadows"][:, :, 0]), self.task.settings.eta
        if isinstance(eta, float):
            tableau = selection.by_residual(system, shadows[0], eta * state["layer_rows"].sum())
        else:
            tableau = selection.by_noise(system, shadows[0])
        unfaded = (counts[LEARNED] - counts[SOLVED_AT]) / state["layer_rows"].sum()
        for age in range(len(system.a) - 1, 0, -1):
            if 0 < system.shares[age] < 0.5 and selection.contradicts(system, age, shadows, tableau, unfaded):
                sums.forget(state, age)
                changes.note(state, 0)
                return self._select(state)
        return system, tableau

    def _weights(self, system: System, tableau: Tableau, scaled: Floats) -> Floats:
        weights = np.zeros((*scaled.shape[:-1], self.features))
        weights[..., system.live] = np.where(tableau.kept, scaled * system.columns[UNIT], 0)[..., :-1]
        return np.where(np.abs(weights) < LARGEST_WEIGHT, weights, 0)
