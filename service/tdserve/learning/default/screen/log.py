"""A bounded list of transitions in the state, as sparse rows, with notes on each."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.default.screen.ranges import Marks
from tdserve.learning.kernels.jit import Floats, Ints
from tdserve.learning.model.arrays import ArraySpec, State
from tdserve_client.batch import GAMMA, NO_INDICES, NO_VALUES, OUTCOME_FIELDS, RHO, TERMINATED, TRUNCATED, Batch, Rows

MOST_ENTRIES = 2**18  # of phi, of phi_next and of the rewards, each: 6 MiB of rows
SIDES = ("phi", "next")
EMPTY_ROW = Rows(NO_VALUES, np.zeros(2, np.int32), NO_INDICES)


def as_sparse(batch: Batch, width: int) -> Batch:
    """The same transitions as a log keeps them: sparse, and with an empty phi_next where they terminate."""
    going_on = batch.outcomes[:, TERMINATED] == 0
    following = batch.phi_next.as_sparse(width)
    lengths = np.diff(following.indptr)
    kept = going_on.repeat(lengths)
    following = Rows(following.values[kept], _indptr(lengths * going_on), following.indices[kept])
    return Batch(batch.phi.as_sparse(width), following, batch.outcomes, tables={"reward": batch.rewards})


def ends(outcomes: Floats) -> Marks:
    return np.asarray((outcomes[:, TERMINATED] + outcomes[:, TRUNCATED] > 0) | (outcomes[:, GAMMA] == 0))


class Log:
    """Its arrays are replaced and never written to."""

    def __init__(
        self, name: str, rows: int, width: int, rewards: int, notes: tuple[str, ...], tables: tuple[str, ...] = ()
    ) -> None:
        """A note is one number for each transition. A table has one for each of its rewards."""
        self._prefix, self._width = f"screen_{name}_", width
        self._rows = min(rows, max(MOST_ENTRIES // rewards, 16))
        self._entries = min(MOST_ENTRIES, self._rows * width)
        by_row: dict[str, tuple[tuple[int, ...], Any]] = {
            **{f"{side}_lengths": ((), np.int32) for side in SIDES},
            **dict.fromkeys(notes, ((), np.float64)),
            **dict.fromkeys(("rewards", *tables), ((rewards,), np.float64)),
            "outcomes": ((len(OUTCOME_FIELDS),), np.float64),
        }
        self._by_row = tuple(by_row)
        self.arrays = {
            self._prefix + field: ArraySpec(
                (self._rows, *shape), dtype, grows=True, append_only=True,
                reward_axis=1 if field in ("rewards", *tables) else None,
            )
            for field, (shape, dtype) in by_row.items()
        }  # fmt: skip
        for side in SIDES:
            for field, dtype in (("values", np.float64), ("indices", np.int32)):
                spec = ArraySpec((self._entries,), dtype, grows=True, append_only=True)
                self.arrays[f"{self._prefix}{side}_{field}"] = spec

    def get(self, state: State, field: str) -> NDArray[Any]:
        return state[self._prefix + field]

    def set(self, state: State, field: str, array: NDArray[Any]) -> None:
        state[self._prefix + field] = array

    def count(self, state: State) -> int:
        return len(self.get(state, "outcomes"))

    def batch(self, state: State, chosen: Marks | None = None) -> Batch:
        """Some of the transitions as a copy, or all."""
        fields = {name.removeprefix(self._prefix): state[name] for name in self.arrays}
        if chosen is not None:
            fields = self._select(state, chosen)
        phi, phi_next = [
            Rows(fields[f"{side}_values"], _indptr(fields[f"{side}_lengths"]), fields[f"{side}_indices"])
            for side in SIDES
        ]
        return Batch(phi, phi_next, fields["outcomes"], tables={"reward": fields["rewards"]})

    def room(self, state: State, batch: Batch) -> int:
        """How many of these sparse transitions would fit."""
        fitting = [
            int(np.searchsorted(rows.indptr, self._entries - len(self.get(state, f"{side}_values")), "right")) - 1
            for side, rows in zip(SIDES, (batch.phi, batch.phi_next), strict=True)
        ]
        return min(*fitting, self._rows - self.count(state))

    def append(self, state: State, batch: Batch, **notes: Any) -> None:
        """Add sparse transitions for which there is room. A note that is left out is 0."""
        fields = {"outcomes": batch.outcomes, "rewards": batch.rewards, **notes}
        for side, rows in zip(SIDES, (batch.phi, batch.phi_next), strict=True):
            fields[f"{side}_lengths"] = np.diff(rows.indptr)
            for field, added in ((f"{side}_values", rows.values), (f"{side}_indices", rows.indices)):
                self.set(state, field, np.concatenate([self.get(state, field), added]))
        for field in self._by_row:
            old = self.get(state, field)
            new = np.empty((len(old) + len(batch), *old.shape[1:]), old.dtype)
            new[: len(old)], new[len(old) :] = old, fields.get(field, 0)
            self.set(state, field, new)

    def push(self, state: State, row: Batch, **notes: Any) -> None:
        """Add one sparse transition, dropping the oldest to make room. One too large for an empty log is dropped."""
        dropped = self.count(state) + 1 - self._rows
        for side, rows in zip(SIDES, (row.phi, row.phi_next), strict=True):
            if len(rows.values) > self._entries:
                return
            surplus = len(self.get(state, f"{side}_values")) + len(rows.values) - self._entries
            dropped = max(dropped, int(np.searchsorted(_indptr(self.get(state, f"{side}_lengths")), surplus)))
        if dropped > 0:
            self.keep(state, np.arange(self.count(state)) >= dropped)
        self.append(state, row, **notes)

    def keep(self, state: State, chosen: Marks) -> None:
        for field, array in self._select(state, chosen).items():
            self.set(state, field, array)

    def check(self, state: State) -> None:
        sound = len({len(self.get(state, field)) for field in self._by_row}) == 1
        for side in SIDES:
            lengths, values, indices = (self.get(state, f"{side}_{part}") for part in ("lengths", "values", "indices"))
            sound &= bool((lengths >= 0).all()) and int(lengths.sum(dtype=np.int64)) == len(values) == len(indices)
            sound &= bool(((indices >= 0) & (indices < self._width)).all())
        if sound:
            outcomes = self.get(state, "outcomes")
            is_flag = np.isin(outcomes[:, [TERMINATED, TRUNCATED]], (0, 1)).all(1)
            in_range = (outcomes[:, RHO] >= 0) & (outcomes[:, GAMMA] >= 0) & (outcomes[:, GAMMA] <= 1)
            sound = bool((is_flag & in_range).all())
            sound &= not (outcomes[:, TERMINATED] * self.get(state, "next_lengths")).any()
        if not sound:
            raise ValueError("the transitions that the screen holds are malformed")

    def _select(self, state: State, chosen: Marks) -> State:
        fields = {field: self.get(state, field)[chosen] for field in self._by_row}
        for side in SIDES:
            entries = chosen.repeat(self.get(state, f"{side}_lengths"))
            for field in (f"{side}_values", f"{side}_indices"):
                fields[field] = self.get(state, field)[entries]
        return fields


def _indptr(lengths: NDArray[Any]) -> Ints:
    indptr = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=indptr[1:])
    return indptr
