"""The rows that wait to be learned together, each as its trace z and its difference d = phi - discount phi_next.

A row's z and d share one list of columns. A *full* row lists all of them in order, so a block of full rows is two
matrices. Any other row lists only its non-zeros, whether it was sent dense or sparse.
"""

import math
from typing import NamedTuple

import numba
import numpy as np

from tdserve.learning.algorithms.base import TD_ERROR, VALUE, NotFiniteError
from tdserve.learning.default.blended.schedule import LEARNED, OLD_AGE, PENDING, USED, block_length
from tdserve.learning.kernels.jit import (
    FLOAT,
    INDICES,
    INT,
    MATRIX,
    OUT_INDICES,
    OUT_MATRIX,
    OUT_VECTOR,
    STRIDED_MATRIX,
    VECTOR,
    Floats,
    Ints,
    inlined,
    kernel,
)
from tdserve.learning.kernels.outcomes import BATCH, discount, ends_episode
from tdserve.learning.kernels.rows import count_nonzeros, dot
from tdserve.learning.model.arrays import ArraySpec, State
from tdserve_client.batch import RHO, Batch, Rows

TOTAL, SIZES, SQUARES, NONZERO = range(4)  # the rows of state["columns"]: sums over each column of phi
FULL_SHARE = 8  # with one non-zero in so many, matrix products beat going entry by entry
FADED = 1e-100  # a smaller entry of a trace is dropped, before it becomes a slow denormal number
BLOCK = (VECTOR, VECTOR, INDICES, INDICES)  # the kernel types of `*block`
COUNTS = numba.int64[::1]
_ENTRIES, _ROWS = ("block_z", "block_d", "block_columns"), ("block_rewards", "block_rho", "block_ending")


class Block(NamedTuple):
    z: Floats
    d: Floats
    columns: Ints
    starts: Ints  # of each row's entries, and the end of the last


def arrays(features: int, rewards: int) -> dict[str, ArraySpec]:
    rows = block_length(OLD_AGE, features)
    entries = (rows * features,)
    return {
        "block_z": ArraySpec(entries, grows=True),
        "block_d": ArraySpec(entries, grows=True),
        "block_columns": ArraySpec(entries, np.int32, grows=True),
        "block_starts": ArraySpec((rows + 1,), np.int32),
        "block_rewards": ArraySpec((rows, rewards), grows=True, reward_axis=1),
        "block_rho": ArraySpec((rows,), grows=True),
        "block_ending": ArraySpec((rows,), grows=True),  # 1 - discount
        "columns": ArraySpec((4, features)),
    }


def append(state: State, batch: Batch, start: int, decay: float, trace: Floats, predictions: Floats) -> int:
    """Predict and append rows from `start` on. Return where it stopped: at the end, or where the block is full."""
    theta, counts = state["theta"], state["counts"]
    rows, places = length(state), np.empty(theta.shape[1], np.int32)
    while True:
        start = _append(
            *batch.arrays(), batch.rewards, start, rows, decay, trace, theta, counts, state["columns"],
            state["block_z"], state["block_d"], state["block_columns"], state["block_starts"], state["block_rewards"],
            state["block_rho"], state["block_ending"], places, predictions,
        )  # fmt: skip
        if start < 0:
            raise NotFiniteError
        if start == len(predictions) or counts[PENDING] == rows:
            return start
        _make_room(state)


def length(state: State) -> int:
    """The rows that the block will hold when it is complete."""
    return block_length(state["counts"].item(LEARNED), state["theta"].shape[1])


def is_complete(state: State) -> bool:
    return bool(state["counts"].item(PENDING) == length(state))


def pending(state: State) -> Block:
    """The waiting rows, all made full if most are."""
    rows, k = state["counts"].item(PENDING), state["theta"].shape[1]
    block = Block(state["block_z"], state["block_d"], state["block_columns"], state["block_starts"][: rows + 1])
    entries = block.starts.item(rows)
    if entries == rows * k or FULL_SHARE * entries < rows * k:
        return block
    places = np.repeat(np.arange(rows) * k, np.diff(block.starts)) + block.columns[:entries]
    z, d = np.zeros((2, rows * k))
    z[places], d[places] = block.z[:entries], block.d[:entries]
    return Block(z, d, block.columns, np.arange(rows + 1, dtype=np.int32) * k)


def check(state: State) -> None:
    counts, columns, k = state["counts"], state["block_columns"], state["theta"].shape[1]
    rows = counts.item(PENDING)
    starts = state["block_starts"][: rows + 1].astype(np.int64)
    if not (
        0 <= counts.min() <= counts.max() < 2**62
        and rows < length(state)
        and all(len(state[name]) == len(columns) for name in _ENTRIES)
        and all(rows <= len(state[name]) == len(state["block_rho"]) for name in _ROWS)
        and starts[0] == 0
        and starts[-1] <= len(columns)
        and all(0 <= size <= k for size in np.diff(starts))
        and ((columns >= 0) & (columns < k)).all()
    ):
        raise ValueError("the block of waiting rows is inconsistent")


def _make_room(state: State) -> None:
    """For one more row, however long."""
    rows, k = state["counts"].item(PENDING), state["theta"].shape[1]
    for names, needed, row_size in ((_ENTRIES, state["block_starts"].item(rows) + k, k), (_ROWS, rows + 1, 1)):
        for name in names:
            if len(old := state[name]) < needed:
                state[name] = np.zeros(
                    (min(2 * needed, block_length(OLD_AGE, k) * row_size), *old.shape[1:]), old.dtype
                )
                state[name][: len(old)] = old


@inlined
def _row(rows: Rows, row: int, k: int) -> tuple[Floats, Ints]:
    """Its values, and their columns if it is sparse."""
    if not len(rows.indptr):
        return rows.values[row * k : (row + 1) * k], rows.indices[:0]
    first, last = rows.indptr[row], rows.indptr[row + 1]
    return rows.values[first:last], rows.indices[first:last]


@inlined
def _merge(out: Block, size: int, places: Ints, values: Floats, columns: Ints, to_z: float, to_d: float) -> int:
    """Add multiples of a vector to a row of this size, and return its new size. `places` needs no clearing."""
    for entry in range(len(values)):
        if values[entry] != 0.0:
            j = columns[entry] if len(columns) else entry
            place = j if size == len(places) else places[j]
            if not (0 <= place < size and out.columns[place] == j):
                place = places[j] = size
                out.z[place], out.d[place], out.columns[place] = 0.0, 0.0, j
                size += 1
            out.z[place] += to_z * values[entry]
            out.d[place] += to_d * values[entry]
    return size


@inlined
def _write(out: Block, phi: Rows, phi_next: Rows, row: int, g: float, trace: Floats, places: Ints) -> int:
    """Write a row with z = phi and with a place for each of the trace's non-zeros. Return its size."""
    k = len(places)
    here, here_columns = _row(phi, row, k)
    there, there_columns = _row(phi_next, row, k) if g else (here, here_columns)  # else it may hold anything
    full = FULL_SHARE * max(count_nonzeros(here), count_nonzeros(there) + count_nonzeros(trace)) >= k
    if full and not len(phi.indptr):
        for j in range(k):
            out.z[j], out.d[j], out.columns[j] = here[j], here[j] - g * there[j], j
        return k
    size = k if full else 0
    for j in range(size):
        out.z[j], out.d[j], out.columns[j] = 0.0, 0.0, j
    size = _merge(out, size, places, here, here_columns, 1.0, 1.0)
    size = _merge(out, size, places, there, there_columns, 0.0, -g)
    return _merge(out, size, places, trace, here_columns[:0], 0.0, 0.0)


@inlined
def _dots(z: Floats, d: Floats, columns: Ints, vector: Floats) -> tuple[float, float]:
    with_z = with_d = 0.0
    if len(z) == len(vector):
        for j in range(len(z)):
            with_z += z[j] * vector[j]
            with_d += d[j] * vector[j]
    else:
        for entry in range(len(z)):
            with_z += z[entry] * vector[columns[entry]]
            with_d += d[entry] * vector[columns[entry]]
    return with_z, with_d


@inlined
def _count(sums: Floats, j: int, value: float) -> None:
    sums[TOTAL, j] += value
    sums[SIZES, j] += abs(value)
    sums[SQUARES, j] += value * value
    sums[NONZERO, j] += 1.0 if value != 0.0 else 0.0


@kernel(
    *BATCH, STRIDED_MATRIX, INT, INT, FLOAT, OUT_VECTOR, MATRIX, COUNTS, OUT_MATRIX, OUT_VECTOR, OUT_VECTOR,
    OUT_INDICES, OUT_INDICES, OUT_MATRIX, OUT_VECTOR, OUT_VECTOR, OUT_INDICES, OUT_MATRIX,
)  # fmt: skip
def _append(
    values: Floats, indptr: Ints, indices: Ints, next_values: Floats, next_indptr: Ints, next_indices: Ints,
    outcomes: Floats, rewards: Floats, start: int, wanted: int, decay: float, trace: Floats, theta: Floats,
    counts: Ints, sums: Floats, all_z: Floats, all_d: Floats, all_columns: Ints, starts: Ints, all_rewards: Floats,
    all_rho: Floats, all_ending: Floats, places: Ints, predictions: Floats,
) -> int:  # fmt: skip
    """Also stops where the arrays are full. Returns -1 if a trace overflows."""
    phi, phi_next, k = Rows(values, indptr, indices), Rows(next_values, next_indptr, next_indices), len(places)
    for row in range(start, len(outcomes)):
        t = counts[PENDING]
        first = starts[t]
        if t == wanted or t == len(all_rho) or first + k > len(all_z):
            return row
        g, rho = discount(outcomes, row), outcomes[row, RHO]
        free = Block(all_z[first:], all_d[first:], all_columns[first:], starts)
        size = _write(free, phi, phi_next, row, g, trace, places)
        z, d, columns = free.z[:size], free.d[:size], free.columns[:size]

        for reward in range(len(theta)):
            value, difference = _dots(z, d, columns, theta[reward])
            paid = all_rewards[t, reward] = rewards[row, reward]
            predictions[row, 2 * reward + VALUE], predictions[row, 2 * reward + TD_ERROR] = value, paid - difference
        if size == k:
            for j in range(k):
                _count(sums, j, z[j])
        else:
            for entry in range(size):
                _count(sums, columns[entry], z[entry])
        counts[USED] += size > 0

        if len(trace):
            kept = 0.0 if ends_episode(outcomes, row) else decay * g
            for entry in range(size):
                z[entry] = rho * (z[entry] + trace[columns[entry]])
                trace[columns[entry]] = kept * z[entry] if abs(z[entry]) > FADED else 0.0
            if not math.isfinite(dot(z, z)):  # which bounds every sum
                return -1
        elif rho != 1.0:
            for entry in range(size):
                z[entry] *= rho
        all_rho[t], all_ending[t], starts[t + 1], counts[PENDING] = rho, 1 - g, first + size, t + 1
    return len(outcomes)
