"""Predictions that differ only in their reward form a group, which one algorithm learns with one state."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from tdserve.learning.algorithms.base import Algorithm, Carry, Method
from tdserve.learning.model.arrays import ArraySpec, State
from tdserve.learning.settings.fields import Settings
from tdserve_client.batch import GAMMA, REWARD, RHO, Batch


@dataclass(eq=False)
class Variant:
    """Learning settings that some predictions have in common."""

    settings: Settings  # with every default filled in
    policy: str | None
    changes: dict[str, Any] = field(default_factory=dict)  # by PATCH, since the session was created


class Group:
    """`members` are its predictions' positions. Its place in the session names its parts of the state."""

    def __init__(self, place: int, variant: Variant, members: list[int], method: Method, algorithm: Algorithm) -> None:
        self.variant, self.members, self.method, self.algorithm = variant, members, method, algorithm
        self.learner, self.tracker = f"learner{place}", f"diagnostics{place}"
        self.carry = tuple(f"{self.learner}.{name}" for name in ("scalars", "trace_indices", "trace_values"))
        self.returns = f"{self.tracker}.returns"

    def carry_arrays(self) -> dict[str, ArraySpec]:
        k = self.algorithm.features
        scalars = ArraySpec((self.algorithm.carry_scalars,))
        specs = scalars, ArraySpec((k,), np.int32, grows=True), ArraySpec((k,), grows=True)
        return dict(zip(self.carry, specs, strict=True))

    def carry_of(self, stream: State) -> Carry:
        scalars, indices, values = self.carry
        return Carry(stream[scalars], stream[indices], stream[values])

    @cached_property
    def positions(self) -> NDArray[np.intp]:
        return np.array(self.members)

    @cached_property
    def columns(self) -> NDArray[np.intp]:
        """Its members' values and TD errors among all of the session's."""
        return (2 * self.positions[:, None] + np.arange(2)).ravel()

    def view(self, batch: Batch) -> Batch:
        """The session's transitions with this group's own rho, gamma and rewards."""
        if not batch.tables and len(self.members) == 1:
            return batch
        outcomes, tables = np.array(batch.outcomes, order="C"), batch.tables or {}
        for name, column in (("reward", REWARD), ("rho", RHO), ("gamma", GAMMA)):
            if name in tables:
                outcomes[:, column] = tables[name][:, self.members[0]]
        if len(self.members) == 1:
            return replace(batch, outcomes=outcomes, tables=None)
        rewards = np.empty((len(outcomes), len(self.members)))
        rewards[:] = tables["reward"].take(self.positions, 1) if "reward" in tables else outcomes[:, REWARD, None]
        return replace(batch, outcomes=outcomes, tables={"reward": rewards})
