"""The learner without a penalty: the judge's blend of the candidates."""

import numpy as np

from tdserve.learning.algorithms.base import Solution, Task
from tdserve.learning.default.blended import candidates, changes, judge, products, sums
from tdserve.learning.default.blended.blocks import Block
from tdserve.learning.default.blended.blockwise import Blockwise
from tdserve.learning.default.blended.candidates import CANDIDATES, HEAVY, SHORT
from tdserve.learning.default.blended.schedule import AGES, LEARNED, LIVE, has_short_memories
from tdserve.learning.default.blended.standard_errors import StandardErrors
from tdserve.learning.kernels.jit import Floats
from tdserve.learning.model.arrays import ArraySpec, State

SHADOWS = 32  # standard errors are then good to about an eighth
# The blend follows a change when its mean age rises by so much from its lowest since the last. If that is still being
# followed, neighbouring memories take turns by chance, so it must rise further.
FIRST_RISE, FURTHER_RISE = 0.75, 1.25
AGE_OF_CANDIDATE = np.maximum(np.arange(CANDIDATES) - SHORT + 1.0, 0)


class Blending(Blockwise):
    def __init__(self, task: Task) -> None:
        super().__init__(task, SHADOWS)
        self.origin = task.theta0
        self.arrays |= judge.arrays(task.features, task.rewards)
        self.arrays["calmest_age"] = ArraySpec((task.rewards,), reward_axis=0)

    def learn_block(self, state: State, block: Block, rewards: Floats) -> None:
        if len(self.origin):
            rewards = products.td_errors(block, rewards, self.origin)
        sums.add(state, block, rewards, judge.watch(state, block, rewards))

    def renew(self, state: State, solve: bool) -> None:
        counts = state["counts"]
        if solve:
            system = sums.system(state, AGES if has_short_memories(counts.item(LEARNED), counts.item(LIVE)) else 1)
            candidates.solve(system, system.b, state["candidates"])
            counts[LIVE] = len(system.live)
        self._blend(state)
        ages, calmest = state["shares"].dot(AGE_OF_CANDIDATE), state["calmest_age"]
        if np.count_nonzero(ages) or np.count_nonzero(calmest):
            np.minimum(calmest, ages, out=calmest)
            following = state["shares"][:, SHORT:].sum(axis=1) > 0.5
            rising = ages > calmest + np.where(calmest > 0, FURTHER_RISE, FIRST_RISE)
            for reward in np.flatnonzero(following & rising).tolist():
                changes.note(state, reward)
                calmest[reward] = ages[reward]

    def solution(self, state: State) -> Solution:
        """Only the candidates that have a share are solved for."""
        shares, layers = state["shares"], state["shadows"]
        wanted = shares.max(axis=0) > 0
        system, heavy = sums.system(state, 1 + int(AGE_OF_CANDIDATE[wanted].max(initial=0))), bool(wanted[HEAVY])
        candidates.solve(system, system.b, state["candidates"], heavy=heavy)

        def shadow_weights() -> Floats:
            b, found = system.scaled(layers), np.empty((SHADOWS, len(shares), CANDIDATES, self.features))
            candidates.solve(
                system, b.reshape(len(b), -1, b.shape[-1]), found.reshape(-1, *found.shape[2:]), heavy=heavy
            )
            return np.asarray(np.vecmat(shares, found))

        self._blend(state)
        return Solution(state["theta"], StandardErrors(system, shadow_weights))

    def _blend(self, state: State) -> None:
        """The shares multiply the light candidate and the steps from it."""
        np.vecmat(state["shares"], state["candidates"], out=state["theta"])
        if len(self.origin):
            state["theta"] += self.origin
