"""The record of when a learner began to follow a change."""

from tdserve.learning.default.blended.schedule import LEARNED, LIVE, USUAL_BLOCK
from tdserve.learning.model.arrays import ArraySpec, State

KEPT = 16


def arrays(rewards: int) -> dict[str, ArraySpec]:
    return {"changes": ArraySpec((rewards, KEPT), reward_axis=0)}


def note(state: State, reward: int) -> None:
    """Following one change takes several blocks and solves, which are not noted again. Nor are the first swings."""
    changes, counts = state["changes"][reward], state["counts"]
    if counts[LEARNED] - changes[-1] >= 4 * max(USUAL_BLOCK, 2 * counts[LIVE]):
        changes[:] = [*changes[1:], counts[LEARNED]]


def listed(state: State, reward: int) -> list[int]:
    return [int(step) for step in state["changes"][reward].tolist() if step]
