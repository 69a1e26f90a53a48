"""LSTD's sums A = sum z d^T and b = sum r z, at several ages. A is stored transposed.

The sums lie in layers, oldest first. Rows enter the last and seep towards the first, which keeps everything. The sums
of age i are those of the layers from i on.

Each reward has *shadows*: further vectors b, among which the rows' TD errors are dealt out with random signs. Their
outer products add up to the covariance of b - A theta, so whatever is solved for b can be solved for its noise.
"""

import math
from typing import NamedTuple

import numba
import numpy as np

from tdserve.learning.default.blended import products
from tdserve.learning.default.blended.blocks import BLOCK, COUNTS, NONZERO, SIZES, SQUARES, TOTAL, Block
from tdserve.learning.default.blended.schedule import AGES, LEARNED, LIVE, PENDING, SOLVED_AT, USED, memory
from tdserve.learning.kernels.jit import (
    INDICES,
    INT,
    MATRIX,
    OUT_MATRICES,
    OUT_MATRIX,
    OUT_VECTOR,
    Floats,
    Ints,
    inlined,
    kernel,
)
from tdserve.learning.model.arrays import ArraySpec, State

OUT_LAYERS = numba.float64[:, :, :, ::1]
NEVER_ACTIVE = 1e-200  # a column whose squares sum to less has no usable scale
# A bump seen only in its far tail would get a huge weight, so a column's mean square counts as at least FAINT. But one
# with enough values, of even size, is a reading in small units, for which only VANISHING holds.
FAINT, VANISHING = 1e-4, 1e-24
ENOUGH_VALUES, EVEN = 64, 0.25  # the squared mean size over the mean square is 0.64 for Gaussian values
SETTLING_ROWS = 40  # the half-life of a column's offset in its spread: a sensor may only seem still at first
ROUND_ROWS = 512  # in which each shadow gets one run of rows. A run is added by one matrix product
UNIT, SPREAD, VISITS, B_ONE, IS_CONSTANT = range(5)  # the rows of System.columns


class System(NamedTuple):
    """The sums of the first few ages, on columns scaled to a unit mean square.

    The columns never yet active are pooled into one, the last: they have no equation, and share one weight.
    """

    live: Ints  # the other columns
    a: Floats  # ages x n x n
    b: Floats  # ages x rewards x n
    shares: Floats  # of all rows, that each age holds
    # UNIT turns a scaled weight into the user's. SPREAD is the variance for each non-zero value, which is 1 for a rare
    # indicator and next to 0 for a constant. VISITS counts those values. B_ONE is b for a value of 1 everywhere.
    columns: Floats

    def scaled(self, layers: Floats) -> Floats:
        """Layers of vectors like b, as `b` holds them."""
        ages = np.zeros((len(self.a), *layers.shape[1:-1], len(self.live) + 1))
        for age in range(len(ages)):
            ages[age, ..., :-1] = layers[age:].sum(axis=0)[..., self.live] * self.columns[UNIT, :-1]
        return ages


def arrays(features: int, rewards: int, shadows: int) -> dict[str, ArraySpec]:
    return {
        "a": ArraySpec((AGES, features, features)),
        "b": ArraySpec((AGES, rewards, features), reward_axis=1),
        "shadows": ArraySpec((AGES, shadows, rewards, features), reward_axis=2),
        "layer_rows": ArraySpec((AGES,)),
        "b_one": ArraySpec((1, features)),
    }


def add(state: State, block: Block, rewards: Floats, noise: Floats) -> None:
    """Move the waiting rows into the newest layer. `noise` has their TD errors, and is overwritten."""
    counts = state["counts"]
    ending = state["block_ending"].reshape(-1, 1)
    _add(*block, rewards, noise, ending, counts.item(LEARNED), state["a"], state["b"], state["shadows"], state["b_one"])
    state["layer_rows"][-1] += len(rewards)
    counts[LEARNED] += len(rewards)
    counts[PENDING] = 0


def seep(state: State) -> None:
    """Age the rows by as many as have been learned since the last solve."""
    _seep(state["counts"], state["a"], state["b"], state["shadows"], state["layer_rows"])


def forget(state: State, age: int) -> None:
    """Keep only the rows of this age."""
    for name in ("a", "b", "shadows", "layer_rows"):
        state[name][:age] = 0


def system(state: State, ages: int) -> System:
    live = (state["columns"][SQUARES] > NEVER_ACTIVE).nonzero()[0].astype(np.int32)
    n, rewards = len(live) + 1, state["b"].shape[1]
    out = System(live, np.zeros((ages, n, n)), np.zeros((ages, rewards, n)), np.zeros(ages), np.zeros((5, n)))
    used = state["counts"].item(USED)
    _gather(state["a"], state["b"], state["b_one"], state["layer_rows"], state["columns"], used, *out)
    return out


@inlined
def _random_bits(row: int) -> int:
    """The mixer of SplitMix64 (Steele, Lea, Flood 2014), so that a row's draw depends only on its number."""
    x = np.uint64(row + 1) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(x >> np.uint64(33))  # type: ignore[return-value]


@kernel(*BLOCK, MATRIX, OUT_MATRIX, MATRIX, INT, OUT_MATRICES, OUT_MATRICES, OUT_LAYERS, OUT_MATRIX)
def _add(
    z: Floats, d: Floats, columns: Ints, starts: Ints, rewards: Floats, noise: Floats, ending: Floats, learned: int,
    a: Floats, b: Floats, shadows: Floats, b_one: Floats,
) -> None:  # fmt: skip
    block, rows = Block(z, d, columns, starts), len(rewards)
    products.add_outers(a[-1], block)
    products.add_traces(b[-1], rewards, block, 0, rows)
    products.add_traces(b_one, ending, block, 0, rows)
    for t in range(rows):
        sign = 1.0 - 2 * (_random_bits(learned + t) & 1)
        for reward in range(noise.shape[1]):
            noise[t, reward] *= sign
    run = min(1 + learned // ROUND_ROWS, ROUND_ROWS // shadows.shape[1])
    shadow = learned if run == 1 else _random_bits(learned) >> 1  # in turn at first, so that few rows share one
    for first in range(0, rows, run):
        products.add_traces(shadows[-1, shadow % shadows.shape[1]], noise, block, first, min(first + run, rows))
        shadow += 1


@inlined
def _pass_on(layers: Floats, age: int, kept: float) -> None:
    size = len(layers) // AGES
    older, newer = layers[(age - 1) * size :], layers[age * size :]
    for j in range(size):
        older[j] += (1 - kept) * newer[j]
        newer[j] = kept * newer[j] if abs(newer[j]) > 1e-280 else 0.0  # denormal numbers are slow


@kernel(COUNTS, OUT_MATRICES, OUT_MATRICES, OUT_LAYERS, OUT_VECTOR)
def _seep(counts: Ints, a: Floats, b: Floats, shadows: Floats, layer_rows: Floats) -> None:
    for age in range(1, AGES):
        kept = math.exp((counts[SOLVED_AT] - counts[LEARNED]) / memory(age, counts[LEARNED], counts[LIVE]))
        for layers in (a.reshape(a.size), b.reshape(b.size), shadows.reshape(shadows.size), layer_rows):
            _pass_on(layers, age, kept)


@inlined
def _describe(out: Floats, sums: Floats, used: int, b_one: Floats, live: Ints) -> None:
    largest = 0.0
    for j in live:
        largest = max(largest, sums[SQUARES, j] / sums[NONZERO, j])
    ceiling, unsettled = min(largest or 1.0, 1.0), 0.5 ** (used / SETTLING_ROWS)
    for i, j in enumerate(live):
        size = sums[SQUARES, j] / sums[NONZERO, j]
        variance = max(sums[SQUARES, j] - sums[TOTAL, j] ** 2 / used, 0.0) / sums[NONZERO, j]
        even = sums[SIZES, j] ** 2 >= EVEN * sums[SQUARES, j] * sums[NONZERO, j]
        least = ceiling * (VANISHING if even and sums[NONZERO, j] >= ENOUGH_VALUES else FAINT)
        out[UNIT, i] = 1 / math.sqrt(size + least)
        out[SPREAD, i] = (variance + unsettled * size + max(least - size, 0.0)) / (size + least)
        out[VISITS, i] = sums[SQUARES, j] / (size + least)
        out[IS_CONSTANT, i] = variance < 1e-10 * size  # but for rounding
        out[B_ONE, i] = b_one[0, j] * out[UNIT, i]
    out[UNIT, -1], out[SPREAD, -1] = 1 / math.sqrt(ceiling * FAINT), 1.0


@inlined
def _add_live(target: Floats, factor: float, source: Floats, live: Ints, units: Floats) -> None:
    if len(live) == len(source):
        for i in range(len(live)):
            target[i] += factor * units[i] * source[i]
    else:
        for i in range(len(live)):
            target[i] += factor * units[i] * source[live[i]]


@kernel(
    OUT_MATRICES, OUT_MATRICES, MATRIX, OUT_VECTOR, MATRIX, INT, INDICES, OUT_MATRICES, OUT_MATRICES, OUT_VECTOR,
    OUT_MATRIX,
)  # fmt: skip
def _gather(
    a_layers: Floats, b_layers: Floats, b_one: Floats, layer_rows: Floats, sums: Floats, used: int, live: Ints,
    a: Floats, b: Floats, shares: Floats, columns: Floats,
) -> None:  # fmt: skip
    _describe(columns, sums, used, b_one, live)
    units, passed = columns[UNIT], 0
    for j in range(a_layers.shape[1]):
        is_live = passed < len(live) and live[passed] == j
        i = passed if is_live else len(live)
        passed += is_live
        for age in range(len(a)):
            for layer in range(age, AGES):
                _add_live(a[age, i], units[i], a_layers[layer, j], live, units)
    for age in range(len(a)):
        for layer in range(age, AGES):
            shares[age] += layer_rows[layer] / layer_rows.sum()
            for reward in range(b.shape[1]):
                _add_live(b[age, reward], 1.0, b_layers[layer, reward], live, units)
