"""The state under changed settings: each new group goes on from its predictions' share of the group they were in."""

from tdserve.learning.model.arrays import State, States, for_rewards
from tdserve.learning.values.groups import Group
from tdserve.learning.values.settings import ValueSettings


def model_states(states: States, old: ValueSettings, new: ValueSettings) -> States:
    regrouped: States = {}
    moments = states[old.groups[0].tracker]["moments"]  # which only the first group keeps
    for group in new.groups:
        earlier, rewards = _origin(group, old)
        regrouped[group.learner] = group.algorithm.adopt(earlier.algorithm, states[earlier.learner], rewards)
        tracked = states[earlier.tracker] | {"moments": moments if group is new.groups[0] else moments[:0]}
        regrouped[group.tracker] = for_rewards(tracked, new.arrays[group.tracker], rewards)
    return regrouped


def stream_state(state: State, old: ValueSettings, new: ValueSettings) -> State:
    regrouped = {name: array for name, array in state.items() if name.startswith("row.")}
    for group in new.groups:
        earlier, rewards = _origin(group, old)
        regrouped |= {name: state[was].copy() for name, was in zip(group.carry, earlier.carry, strict=True)}
        regrouped[group.returns] = state[earlier.returns][rewards]
    return regrouped


def _origin(group: Group, old: ValueSettings) -> tuple[Group, list[int]]:
    return old.places[group.members[0]][0], [old.places[member][1] for member in group.members]
