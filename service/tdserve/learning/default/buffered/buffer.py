"""The buffer: rows in float32, each with the outcome of the step that led to it.

A transition adds its next row, and its first row too unless its stream's last ended there. Rows joined so are a chain.
A row is stored by what it holds, not by how it was spelled: as sorted indices and then their values, or in full.
"""

import math
from typing import NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from tdserve.learning.algorithms.base import TD_ERROR, VALUE, Carry, NotFiniteError
from tdserve.learning.kernels.jit import (
    INT,
    MATRIX,
    OUT_INDEX_MATRIX,
    OUT_INDICES,
    OUT_MATRIX,
    OUT_VECTOR,
    STRIDED_MATRIX,
    Floats,
    Ints,
    inlined,
    kernel,
)
from tdserve.learning.kernels.outcomes import BATCH, discount, ends_episode
from tdserve.learning.kernels.rows import row_dot
from tdserve.learning.model.arrays import ArraySpec, State
from tdserve_client.batch import LARGEST, RHO, TERMINATED, Batch, Rows

Counts = NDArray[np.int64]

# Of "counts": what is in use; all transitions so far; the rows dropped so far; the first row from which a chain may go
# on; and the entries that the last transition without room would have brought the buffer to.
ROWS, ENTRIES, FEATURES, TRANSITIONS, DROPPED, OPEN_FROM, WANTED = range(7)
# Of "rows": where its entries start, how many values it has, the power of two that scales them, and its chain's name.
START, SIZE, EXPONENT, CHAIN = range(4)
RATIO, DISCOUNT = range(2)  # of "outcomes"
BY_ROW = ("rows", "outcomes", "rewards")
ERROR_SUMS = 4  # of "error_sums", which their reader clears: e = rho delta, |e|, e times the value, and the value
LAST_ROW = 0  # of a carry's scalars: the number of its stream's last row, counting from 1 and with those dropped
ROW_BYTES = 40  # in "rows", "outcomes" and "rewards", with one reward
FEATURE_BYTES = 512  # the buffer's size allows a distinct feature for each of these, which bounds a solve's vectors
SHORT_ROW = 256  # scratch space is kept for so many values, since making it would cost more than storing them
TOP_EXPONENT = 60  # float32 ends at 2^127, so a row whose largest value is beyond 2^60 or 2^-60 is stored scaled


class Capacity(NamedTuple):
    """The buffer is full when it has this many of any of these. In the order of "counts"."""

    rows: int
    entries: int
    features: int


class Buffer:
    def __init__(self, mib: float, features: int, rewards: int) -> None:
        size = int(mib * 2**20)
        self.features, self._scratch = features, _scratch(SHORT_ROW)
        self.most = most = Capacity(size // 4 // ROW_BYTES, min(3 * size // 16, 2**31 - 1), size // FEATURE_BYTES)
        self.arrays = {
            "counts": ArraySpec((WANTED + 1,), np.int64),
            "entries": ArraySpec((most.entries,), np.int32, grows=True, append_only=True),
            "rows": ArraySpec((most.rows, CHAIN + 1), np.int32, grows=True, append_only=True),
            "outcomes": ArraySpec((most.rows, DISCOUNT + 1), grows=True, append_only=True),
            "rewards": ArraySpec((most.rows, rewards), grows=True, append_only=True, reward_axis=1),
            "seen": ArraySpec((-(-features // 8),), np.uint8),  # a bit for each feature in the buffer
            "error_sums": ArraySpec((ERROR_SUMS, rewards), reward_axis=1),
        }

    def append(self, state: State, batch: Batch, start: int, stop: int, carry: Carry, predictions: Floats) -> int:
        """Predict and store these transitions. Return where it stopped, which is early if the buffer is full."""
        phi, phi_next = batch.phi, batch.phi_next
        longest = max(len(phi.values), len(phi_next.values)) if len(phi.indptr) else self.features
        places, numbers = self._scratch if longest <= SHORT_ROW else _scratch(longest)
        while True:
            start = _append(
                *phi, *phi_next, batch.outcomes, batch.rewards, start, stop, self.most.features, state["theta"],
                state["counts"], state["entries"], state["rows"], state["outcomes"], state["rewards"], state["seen"],
                state["error_sums"], carry.scalars, places, numbers, predictions,
            )  # fmt: skip
            if start < 0:
                raise NotFiniteError
            if start == stop or not self._grow(state):
                return start

    def fullness(self, state: State) -> float:
        used = state["counts"][: FEATURES + 1] / self.most
        return float(used.max() if self.features > self.most.features else used[:FEATURES].max())

    def drop(self, state: State, count: int) -> None:
        """Remove the oldest rows. No chain goes on from them."""
        counts = state["counts"]
        end = counts[ENTRIES]
        start = state["rows"][count, START] if count < counts[ROWS] else end
        for name in BY_ROW:
            state[name] = state[name][count : counts[ROWS]].copy()
        state["rows"][:, START] -= start
        state["rows"][:, CHAIN] -= count
        state["entries"] = state["entries"][start:end].copy()
        counts[[ROWS, ENTRIES, DROPPED]] += -count, -start, count
        counts[[FEATURES, OPEN_FROM]] = 0
        state["seen"][:] = 0
        _count_features(state["entries"], state["rows"], self.features, state["seen"], counts)

    def check(self, state: State, carries: list[Carry]) -> None:
        counts, k = state["counts"], self.features
        held = min(len(state[name]) for name in BY_ROW)
        if counts.min() < 0 or counts.max() > 2**52 or counts[ROWS] > held or counts[ENTRIES] > len(state["entries"]):
            raise ValueError("the buffer's counts are out of range")
        if not all(0 <= carry.scalars[LAST_ROW] <= 2**52 for carry in carries):
            raise ValueError("a stream's last row is out of range")
        outcomes = state["outcomes"][: counts[ROWS]]
        if not ((outcomes >= 0) & (outcomes <= [LARGEST, 1])).all():
            raise ValueError("a ratio or a discount in the buffer is out of range")
        starts, sizes, exponents, _ = state["rows"][: counts[ROWS]].T.astype(np.int64)
        ends = np.cumsum(np.where(sizes == k, k, 2 * sizes))
        if (sizes < 0).any() or not np.array_equal(np.r_[starts, counts[ENTRIES]], np.r_[0, ends]):
            raise ValueError("the buffer's rows do not follow each other")
        index_counts = np.where(sizes == k, 0, sizes)
        is_index = np.tile([True, False], len(sizes)).repeat(np.column_stack([index_counts, sizes]).ravel())
        entries = state["entries"][: counts[ENTRIES]]
        if (entries[is_index].view(np.uint32) >= k).any():
            raise ValueError("an index in the buffer is out of range")
        if not np.isfinite(entries[~is_index].view(np.float32)).all() or (abs(exponents) > 1000).any():
            raise ValueError("a value in the buffer is not finite")
        seen, recount = np.zeros_like(state["seen"]), np.zeros_like(counts)
        _count_features(state["entries"], state["rows"][: counts[ROWS]], k, seen, recount)
        if recount[FEATURES] != counts[FEATURES] or not np.array_equal(seen, state["seen"]):
            raise ValueError("the buffer's features are miscounted")

    def _grow(self, state: State) -> bool:
        """Lengthen by half whatever was too short, so that a small session stores little. Say if anything was."""
        counts, grown = state["counts"], False
        rows = int(counts[ROWS])
        for name in ("entries", *BY_ROW):
            wanted, used = (int(counts[WANTED]), counts[ENTRIES]) if name == "entries" else (rows + 2, rows)
            old, most = state[name], self.arrays[name].shape[0]
            if len(old) < wanted <= most:
                state[name], grown = np.zeros((min(most, wanted + wanted // 2), *old.shape[1:]), old.dtype), True
                state[name][:used] = old[:used]
        return grown


def _scratch(size: int) -> tuple[Ints, Floats]:
    """For the places and numbers of a transition's two rows."""
    return np.empty((2, size), np.int32), np.empty((2, size))


@inlined
def _sort(places: Ints, numbers: Floats, count: int) -> None:
    """Shell's sort, by place. A row that is in order costs one pass."""
    gap = 0
    for i in range(1, count):
        if places[i] < places[i - 1]:
            gap = count
    while gap > 1:
        gap = (3 * gap + 4) // 7
        for i in range(gap, count):
            place, number, j = places[i], numbers[i], i
            while j >= gap and places[j - gap] > place:
                places[j], numbers[j] = places[j - gap], numbers[j - gap]
                j -= gap
            places[j], numbers[j] = place, number


@inlined
def _non_zeros(rows: Rows, row: int, k: int, places: Ints, numbers: Floats) -> int:
    """Write a row's non-zeros in order, with repeats added up, and count them."""
    count = 0
    if not len(rows.indptr):
        values = rows.values[row * k :]
        for j in range(k):
            places[count], numbers[count] = j, values[j]
            count += values[j] != 0.0
        return count
    first, given = rows.indptr[row], rows.indptr[row + 1] - rows.indptr[row]
    for i in range(given):
        places[i], numbers[i] = rows.indices[first + i], rows.values[first + i]
    _sort(places, numbers, given)
    for i in range(given):
        if i + 1 < given and places[i + 1] == places[i]:
            numbers[i + 1] += numbers[i]
        else:
            places[count], numbers[count] = places[i], numbers[i]
            count += numbers[count] != 0.0
    return count


@inlined
def _length(count: int, k: int) -> int:
    """The entries of a row with so many non-zeros. In full it is quicker to read, which is worth half as many again."""
    return k if 3 * count > k else 2 * count


@inlined
def _write(places: Ints, numbers: Floats, count: int, k: int, entries: Ints, row: Ints) -> None:
    """Write a row's entries from its START, and its SIZE and EXPONENT."""
    largest = 0.0
    for i in range(count):
        largest = max(largest, abs(numbers[i]))
    exponent = math.frexp(largest)[1]
    exponent = 0 if abs(exponent) <= TOP_EXPONENT else max(exponent - TOP_EXPONENT, -1000)
    factor, out = math.ldexp(1.0, -exponent), entries[row[START] :]
    row[SIZE], row[EXPONENT] = k if 3 * count > k else count, exponent
    if row[SIZE] == k:
        for j in range(k):
            out[j] = 0
        for i in range(count):
            out[np.uint32(places[i])] = np.float32(factor * numbers[i]).view(np.int32)
    else:
        for i in range(count):
            out[i], out[count + i] = places[i], np.float32(factor * numbers[i]).view(np.int32)


@inlined
def _are_equal(entries: Ints, row: Ints, other: Ints, k: int) -> bool:
    if row[SIZE] != other[SIZE] or row[EXPONENT] != other[EXPONENT]:
        return False
    ours, theirs, differences = entries[row[START] :], entries[other[START] :], 0
    for i in range(_length(row[SIZE], k)):
        differences |= ours[i] ^ theirs[i]
    return differences == 0


@inlined
def _mark(entries: Ints, row: Ints, k: int, seen: NDArray[np.uint8], counts: Counts) -> None:
    if row[SIZE] == k:
        counts[FEATURES] = k
    if counts[FEATURES] < k:
        for entry in range(row[START], row[START] + row[SIZE]):
            byte, bit = entries[entry] >> 3, 1 << (entries[entry] & 7)
            counts[FEATURES] += not seen[byte] & bit
            seen[byte] |= bit


@kernel(OUT_INDICES, OUT_INDEX_MATRIX, INT, numba.uint8[::1], numba.int64[::1])
def _count_features(entries: Ints, rows: Ints, k: int, seen: NDArray[np.uint8], counts: Counts) -> None:
    for row in range(len(rows)):
        _mark(entries, rows[row], k, seen, counts)


@kernel(
    *BATCH, STRIDED_MATRIX, INT, INT, INT, MATRIX, numba.int64[::1], OUT_INDICES, OUT_INDEX_MATRIX, OUT_MATRIX,
    OUT_MATRIX, numba.uint8[::1], OUT_MATRIX, OUT_VECTOR, OUT_INDEX_MATRIX, OUT_MATRIX, OUT_MATRIX,
)  # fmt: skip
def _append(
    values: Floats, indptr: Ints, indices: Ints, next_values: Floats, next_indptr: Ints, next_indices: Ints,
    outcomes: Floats, rewards: Floats, start: int, stop: int, most_features: int, theta: Floats, counts: Counts,
    entries: Ints, rows: Ints, kept_outcomes: Floats, kept_rewards: Floats, seen: NDArray[np.uint8],
    error_sums: Floats, carry: Floats, places: Ints, numbers: Floats, predictions: Floats,
) -> int:  # fmt: skip
    """Return the first transition that is not stored, or -1 if a prediction is not finite."""
    phi, phi_next = Rows(values, indptr, indices), Rows(next_values, next_indptr, next_indices)
    k, room = theta.shape[1], min(len(rows), len(kept_outcomes), len(kept_rewards))
    for t in range(start, stop):
        count = next_count = 0
        for side in range(1 if outcomes[t, TERMINATED] else 2):
            found = _non_zeros(phi_next if side else phi, t, k, places[side], numbers[side])
            count, next_count = (count, found) if side else (found, 0)
        added = _length(count, k) + _length(next_count, k)
        new_features = k if 3 * max(count, next_count) > k else count + next_count  # at most
        too_varied = min(k, counts[FEATURES] + new_features) > most_features
        if counts[ROWS] + 2 > room or counts[ENTRIES] + added > len(entries) or too_varied:
            counts[WANTED] = counts[ENTRIES] + added
            return t

        g, last = discount(outcomes, t), int(carry[LAST_ROW]) - 1 - counts[DROPPED]
        chain = counts[ROWS]
        for side in range(2):
            at, size = counts[ROWS], next_count if side else count
            rows[at, START] = counts[ENTRIES]
            _write(places[side], numbers[side], size, k, entries, rows[at])
            if not side and counts[OPEN_FROM] <= last < at and _are_equal(entries, rows[at], rows[last], k):
                chain = rows[last, CHAIN]
                continue
            rows[at, CHAIN] = chain
            kept_outcomes[at, RATIO], kept_outcomes[at, DISCOUNT] = side * outcomes[t, RHO], side * g
            for j in range(len(theta)):
                kept_rewards[at, j] = side * rewards[t, j]
            _mark(entries, rows[at], k, seen, counts)
            counts[ROWS] += 1
            counts[ENTRIES] += _length(size, k)
        counts[TRANSITIONS] += 1
        carry[LAST_ROW] = 0 if ends_episode(outcomes, t) else counts[DROPPED] + counts[ROWS]

        for j in range(len(theta)):
            value = row_dot(phi, t, theta[j])
            error = rewards[t, j] - value + (g * row_dot(phi_next, t, theta[j]) if g else 0.0)
            predictions[t, 2 * j + VALUE], predictions[t, 2 * j + TD_ERROR] = value, error
            error *= outcomes[t, RHO]
            for which, term in enumerate((error, abs(error), error * value, value)):
                error_sums[which, j] += term
            if not math.isfinite(error_sums[1, j] + error_sums[2, j]):
                return -1
    return stop
