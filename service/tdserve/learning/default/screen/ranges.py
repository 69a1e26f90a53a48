"""The range of values that is believed of each feature and each reward. A value far outside it is *wild*."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.kernels.jit import Floats, Ints, inlined
from tdserve.learning.model.arrays import ArraySpec, State
from tdserve_client.batch import LARGEST, NO_INDICES, NO_VALUES, TERMINATED, Batch, Rows

SLOTS = 2**16  # features this many apart share a range, which keeps the state small and can only make it lenient
LOW, HIGH, SEEN = range(3)  # rows of a table of ranges. SEEN counts the believed values that are not 0
# Of "screen_pooled": the size of a new feature's values; how many features have never been 0; the episodes ended.
USUAL, NEVER_ZERO, ENDS_SEEN = range(3)

FAR = 1.5  # widths outside the range: about 15 standard deviations of normal noise
FAR_SKEWED = 4.0  # for rewards, and features that rise from 0, whose tails are often long
EARLY_FAR = 300.0  # divided by the values seen, and added: a range made of few values is too narrow
YOUNG = 16  # a feature with fewer values borrows the width that is usual
SETTLED = 256  # one with fewer has not shown its range
CLIFF, PRIZE = 200.0, 2000.0  # how many times its size a reward may leap after equal ones, and at an episode's end
MANY_ENDS = 8  # after so many episodes, a prize is no longer expected
TRIM = 0.25  # the share at each end that the core of some values leaves out: the longest burst that hindsight sees
FEW = 8  # fewer values than this have no core

Marks = NDArray[np.bool_]


@inlined
def feature_limits(low: Any, high: Any, seen: Any, usual: float) -> tuple[Any, Any]:
    """The least and the greatest tame value. It has no branches, so that it serves arrays too."""
    size = np.maximum(-low, high)
    width = np.maximum(high - low, size * ((seen < YOUNG) | (low == high)))
    width = np.maximum(width, usual * ((seen < YOUNG) & (low <= 0) & (high >= 0)))
    margin = width * (FAR + (FAR_SKEWED - FAR) * ((low == 0) | (high == 0)) + EARLY_FAR / (seen + YOUNG))
    # A basis function seen only at its peak or in its tail may take any value in [-1, 1] once the state moves.
    may_be_basis = (size <= 1) & ((seen < SETTLED) | (size > 0.9) | ((low >= 0) & (low <= high / 4)))
    return low - np.maximum(margin, (low + 1) * may_be_basis), high + np.maximum(margin, (1 - high) * may_be_basis)


@inlined
def reward_limits(low: Any, high: Any, seen: Any, ends: Any, ends_seen: float) -> tuple[Any, Any]:
    """The same for a reward, which `ends` an episode or does not."""
    size = np.maximum(-low, high)
    is_flat = high - low <= 1e-6 * size
    leap = np.maximum(CLIFF * is_flat, PRIZE * (ends & (is_flat | (ends_seen < MANY_ENDS))))
    margin = np.maximum((high - low) * (FAR_SKEWED + EARLY_FAR / (seen + YOUNG)), leap * np.maximum(size, 1.0))
    return low - margin, high + margin


class Entries(NamedTuple):
    """Values of features."""

    indices: Ints
    values: Floats

    @staticmethod
    def of(rows: Rows) -> "Entries":
        return Entries(rows.indices, rows.values)

    def join(self, other: "Entries") -> "Entries":
        return Entries(np.concatenate([self.indices, other.indices]), np.concatenate([self.values, other.values]))

    def where(self, marks: Marks) -> "Entries":
        return Entries(self.indices[marks], self.values[marks])


NO_ENTRIES = Entries(NO_INDICES, NO_VALUES)


class FeatureRanges(NamedTuple):
    table: Floats  # LOW, HIGH and SEEN of each slot
    pooled: Floats

    def limits(self, slots: Ints | slice) -> tuple[Floats, Floats]:
        return feature_limits.py_func(*self.table[:, slots], self.pooled[USUAL])  # type: ignore[attr-defined, no-any-return]

    def are_wild(self, entries: Entries) -> Marks:
        slots = entries.indices % SLOTS
        wild: Marks = (entries.values < self.table[LOW, slots]) | (entries.values > self.table[HIGH, slots])
        least, most = self.limits(slots[wild])
        wild[wild] = (entries.values[wild] < least) | (entries.values[wild] > most)
        return wild

    def distances(self, entries: Entries) -> Floats:
        """How far each value lies from the middle of its range."""
        slots = entries.indices % SLOTS
        return np.asarray(entries.values - (self.table[LOW, slots] + self.table[HIGH, slots]) / 2)

    def widths(self, entries: Entries) -> Floats:
        return np.asarray(self.table[HIGH, entries.indices % SLOTS] - self.table[LOW, entries.indices % SLOTS])

    def wildest(self, wild: Entries) -> Entries:
        least, most = self.limits(wild.indices % SLOTS)
        worst = np.lexsort((wild.indices, (most - least) / np.abs(self.distances(wild))))[:1]
        return Entries(wild.indices[worst], wild.values[worst])

    def entries(self, row: Batch) -> tuple[Entries, Entries]:
        """Of one sparse transition's phi and phi_next, with the zeros that they leave out where those would be news."""
        return self._with_zeros(row.phi), NO_ENTRIES if row.outcomes[0, TERMINATED] else self._with_zeros(row.phi_next)

    def believe(self, entries: Entries) -> None:
        slots = entries.indices % SLOTS
        low, high, seen = self.table[:, slots]
        is_new = (seen < YOUNG) & (low <= 0) & (high >= 0) & ((entries.values < low) | (entries.values > high))
        if is_new.any():  # a rare event in one feature says nothing of the others
            is_new &= ~self.are_wild(entries)
        self.pooled[USUAL] = np.abs(entries.values[is_new]).max(initial=self.pooled[USUAL])
        np.minimum.at(self.table[LOW], slots, entries.values)
        np.maximum.at(self.table[HIGH], slots, entries.values)
        self.pooled[NEVER_ZERO] = np.count_nonzero(self._never_zero())

    def tally(self, entries: Entries, weight: float = 1.0) -> None:
        np.add.at(self.table[SEEN], entries.indices[entries.values != 0] % SLOTS, weight)

    def believe_core(self, batch: Batch) -> None:
        """Believe the middle half of each feature's values in these sparse transitions."""
        common, matrix, rare = _observations(batch)
        for values in _core(matrix):
            self.believe(Entries(common, values))
        if len(rare.values) >= FEW:
            self.pooled[USUAL] = max(self.pooled[USUAL], _core(np.abs(rare.values))[1])

    def start_from(self, batch: Batch, bounded: Ints) -> bool:
        """Grow new ranges from the core of these transitions, as far as their values reach. Say if any is left wild."""
        common, matrix, rare = _observations(batch)
        self.table[:] = 0
        self.table[LOW, common], self.table[HIGH, common] = _core(matrix)
        self.table[LOW, bounded], self.table[HIGH, bounded] = -1, 1
        self.pooled[USUAL] = max(1.0, _core(np.abs(rare.values))[1]) if len(rare.values) >= FEW else 1.0
        left = Entries(np.tile(common, len(matrix)), matrix.ravel()).join(rare)
        inside = (left.values >= self.table[LOW, left.indices]) & (left.values <= self.table[HIGH, left.indices])
        tame = inside | (len(batch) < FEW)
        while True:
            self.believe(left.where(tame))
            self.tally(left.where(tame), 0.5)  # each came as phi_next and then as phi
            left = left.where(~tame)
            tame = ~self.are_wild(left)
            if not tame.any():
                return len(left.values) > 0

    def wild_rows(self, rows: Rows, width: int) -> Marks:
        least, most = self.limits(slice(None))
        if not rows.is_sparse:
            matrix = rows.values.reshape(-1, width)
            return np.asarray(((matrix < np.resize(least, width)) | (matrix > np.resize(most, width))).any(1))
        count, slots, needed = len(rows.indptr) - 1, rows.indices % SLOTS, (least > 0) | (most < 0)
        owners = np.arange(count).repeat(np.diff(rows.indptr))
        wild = np.bincount(owners, (rows.values < least[slots]) | (rows.values > most[slots]), count) > 0
        return wild | (np.bincount(owners, needed[slots], count) < np.count_nonzero(needed))

    def _with_zeros(self, row: Rows) -> Entries:
        if not self.pooled[NEVER_ZERO]:
            return Entries.of(row)
        missing = self._never_zero()
        missing[row.indices % SLOTS] = False
        zeros = np.flatnonzero(missing).astype(np.int32)
        return Entries.of(row).join(Entries(zeros, np.zeros(len(zeros))))

    def _never_zero(self) -> Marks:
        return np.asarray((self.table[LOW] > 0) | (self.table[HIGH] < 0))


class RewardRanges(NamedTuple):
    table: Floats  # LOW, HIGH and SEEN of each reward
    ends_seen: float

    def are_wild(self, rewards: Floats, ends: Marks) -> Marks:
        """Both are rows x rewards; `ends` has one mark for each row."""
        least, most = reward_limits.py_func(*self.table, ends[:, None], self.ends_seen)  # type: ignore[attr-defined]
        return np.asarray((rewards < least) | (rewards > most))

    def believe(self, rewards: Floats, which: Marks) -> None:
        np.minimum(self.table[LOW], rewards.min(0, where=which, initial=np.inf), out=self.table[LOW])
        np.maximum(self.table[HIGH], rewards.max(0, where=which, initial=-np.inf), out=self.table[HIGH])
        self.table[SEEN] += (which & (rewards != 0)).sum(0)

    def excess(self, rewards: Floats) -> Floats:
        return np.asarray(rewards - rewards.clip(self.table[LOW], self.table[HIGH]))

    def start_from(self, rewards: Floats, ends: Marks) -> bool:
        """Grow new ranges from the core of these rewards, as far as they reach. Say if any is left wild."""
        self.table[LOW], self.table[HIGH] = _core(rewards) if len(rewards) else (0, 0)
        self.table[SEEN] = 0
        left, tame = np.ones(rewards.shape, bool), self.excess(rewards) == 0
        while True:
            self.believe(rewards, tame)
            left &= ~tame
            tame = left & ~self.are_wild(rewards, ends)
            if not tame.any():
                return bool(left.any())


def arrays(features: int, rewards: int) -> dict[str, ArraySpec]:
    return {
        "screen_features": ArraySpec((SEEN + 1, min(features, SLOTS))),
        "screen_rewards": ArraySpec((SEEN + 1, rewards), reward_axis=1),
        "screen_pooled": ArraySpec((ENDS_SEEN + 1,)),
    }


def start(state: State) -> None:
    """Believe everything."""
    for name in ("screen_features", "screen_rewards"):
        state[name][LOW], state[name][HIGH] = -LARGEST, LARGEST


def check(state: State) -> None:
    for low, high, seen in (state["screen_features"], state["screen_rewards"]):
        if (low > high).any() or (seen < 0).any() or (state["screen_pooled"] < 0).any():
            raise ValueError("the screen's ranges are malformed")


def feature_ranges(state: State) -> FeatureRanges:
    return FeatureRanges(state["screen_features"], state["screen_pooled"])


def reward_ranges(state: State) -> RewardRanges:
    return RewardRanges(state["screen_rewards"], state["screen_pooled"][ENDS_SEEN])


def slots_of(features: Marks) -> Ints:
    """The slots of the marked features."""
    marked = np.zeros(SLOTS, bool)
    for first in range(0, len(features), SLOTS):
        marked[: len(features) - first] |= features[first : first + SLOTS]
    return np.flatnonzero(marked).astype(np.int32)


def _core(values: Floats) -> tuple[Any, Any]:
    """The least and the greatest of the middle values, along the first axis."""
    if not len(values):
        return np.zeros(0), np.zeros(0)
    ordered, trimmed = np.sort(values, 0), int(TRIM * len(values)) * (len(values) >= FEW)
    return ordered[trimmed], ordered[-1 - trimmed]


def _observations(batch: Batch) -> tuple[Ints, Floats, Entries]:
    """Of sparse transitions: the slots that are often in use, their values in a row for each state, and the others'."""
    lengths = np.r_[np.diff(batch.phi.indptr), np.diff(batch.phi_next.indptr)[batch.outcomes[:, TERMINATED] == 0]]
    owners = np.arange(len(lengths)).repeat(lengths)
    slots, values = (
        np.r_[batch.phi.indices, batch.phi_next.indices] % SLOTS,
        np.r_[batch.phi.values, batch.phi_next.values],
    )
    is_common = np.bincount(slots) > TRIM * len(lengths)
    common, chosen = np.flatnonzero(is_common).astype(np.int32), is_common[slots]
    matrix = np.zeros((len(lengths), len(common)))
    matrix[owners[chosen], np.searchsorted(common, slots[chosen])] = values[chosen]
    return common, matrix, Entries(slots[~chosen], values[~chosen])
