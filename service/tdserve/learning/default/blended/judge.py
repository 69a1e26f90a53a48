"""Blends the candidates by how they predict rows that they have not seen.

It is LSTD on those rows with one feature at a time: a challenger's values less those of the blend so far. The
challenger's weight is its share, if that stands out from luck.
"""

import math

import numpy as np

from tdserve.learning.default.blended import blas, products
from tdserve.learning.default.blended.blocks import BLOCK, COUNTS, Block
from tdserve.learning.default.blended.candidates import CANDIDATES, EXACT, HEAVY, LIGHT, SHORT
from tdserve.learning.default.blended.schedule import AGES, LEARNED, LIVE, block_length, memory
from tdserve.learning.default.blended.sums import SHADOW_LAYERS
from tdserve.learning.kernels.jit import (
    FLOAT,
    MATRIX,
    OUT_MATRICES,
    OUT_MATRIX,
    VECTOR,
    Floats,
    Ints,
    inlined,
    kernel,
)
from tdserve.learning.kernels.rows import add_scaled, all_finite, dot, fill
from tdserve.learning.model.arrays import ArraySpec, State

# The evidence is three tables, each with an entry [i, j] for each challenger i and candidate j. GAINS sums the move
# z . step_i times j's TD error. The others are its covariance: ACTUAL from those rows, and USUAL from the shadows,
# which know where rare rewards fall even in a lull.
GAINS, USUAL, ACTUAL = range(3)
LARGEST, LIGHT_SQUARES, EXACT_SQUARES = range(3)  # of state["sizes"]: a reward, and the last block's squared TD errors
HEAVY_MARGIN, SHORT_MARGIN = 4.0, 3.0  # standard errors to win by. Less lets luck win, and lulls favour the heavy ridge
NOISELESS = 1e-4  # if the exact solution has this share of the light one's squared errors, the ridge caused them all
SANE = 100  # times the squared rewards and errors: a block whose errors are larger counts for little
REWARDS_AT_ONCE = 8  # few enough for their rows' products to stay in the cache


def arrays(features: int, rewards: int) -> dict[str, ArraySpec]:
    return {
        "candidates": ArraySpec((rewards, CANDIDATES, features), reward_axis=0),
        "evidence": ArraySpec((rewards, AGES, 3, CANDIDATES * (CANDIDATES - 1)), reward_axis=0),
        "sizes": ArraySpec((rewards, 3), reward_axis=0),
        "shares": ArraySpec((rewards, CANDIDATES), reward_axis=0),
    }


def watch(state: State, block: Block, rewards: Floats) -> Floats:
    """Weigh the candidates on rows not yet learned, and renew their shares. Return the rows' noise, for the shadows."""
    counts, shadows, noise = state["counts"], state["shadows"], np.empty(rewards.shape)
    rows, (_, count, _, k) = len(rewards), shadows.shape
    _watch(
        *block, rewards, state["block_rho"], counts, rows / block_length(counts.item(LEARNED)), state["candidates"],
        shadows, state["evidence"], state["sizes"], state["shares"],
        np.empty((2, CANDIDATES * min(REWARDS_AT_ONCE, rewards.shape[1]), rows)), np.empty((count, k)),
        np.empty((CANDIDATES, count)), np.empty((4, CANDIDATES * (CANDIDATES - 1))), noise,
    )  # fmt: skip
    return noise


def blend(candidates: Floats, shares: Floats) -> Floats:
    """`shares` multiply the light candidate and the steps from it."""
    return (shares[..., None, :] @ candidates)[..., 0, :]


@inlined
def _place(challenger: int, candidate: int) -> int:
    return (challenger - 1) * CANDIDATES + candidate


@inlined
def _to_errors(errors: Floats, rewards: Floats, rho: Floats, squares: Floats) -> int:
    """Turn products with d into each candidate's TD errors, and say whose are the noise.

    That is the light ridge's, unless another's are under half as large.
    """
    best = LIGHT
    for which in range(CANDIDATES):
        total = 0.0
        for t in range(len(rewards)):
            errors[which, t] = (errors[LIGHT, t] if which else rewards[t]) - errors[which, t]
            total += rho[t] * errors[which, t] ** 2
        squares[which] = total
        best = which if total < squares[best] else best
    return best


@inlined
def _set_covariance(table: Floats, samples: Floats, factor: float) -> None:
    for i in range(1, CANDIDATES):
        table[_place(i, LIGHT)] = 0.0
        for j in range(1, i + 1):
            table[_place(i, j)] = table[_place(j, i)] = factor * dot(samples[i], samples[j])


@inlined
def _along(table: Floats, challenger: int, shares: Floats) -> tuple[float, float]:
    """A table's products step . shares and step . step, for the step from the shares to the challenger."""
    with_shares = with_challenger = 0.0
    for i in range(1, CANDIDATES):
        step = (i == challenger) - shares[i]
        with_challenger += step * table[_place(i, challenger)]
        for j in range(CANDIDATES):
            with_shares += step * table[_place(i, j)] * shares[j]
    return with_shares, with_challenger - with_shares


@inlined
def _share_out(shares: Floats, evidence: Floats, sizes: Floats) -> None:
    """Start from the light or the exact candidate. The heavy one, then each shorter memory, takes what it earns."""
    fill(shares, 0.0)
    shares[EXACT if sizes[EXACT_SQUARES] < NOISELESS * sizes[LIGHT_SQUARES] else LIGHT] = 1.0
    for challenger in range(HEAVY, CANDIDATES):
        tables = evidence[challenger - HEAVY]
        gain, slope = _along(tables[GAINS], challenger, shares)
        luck = max(_along(tables[USUAL], challenger, shares)[1], _along(tables[ACTUAL], challenger, shares)[1], 0.0)
        bar = (SHORT_MARGIN if challenger >= SHORT else HEAVY_MARGIN) * math.sqrt(luck)
        if gain > bar and slope < 0:
            share = min((gain - bar * (bar / gain)) / -slope, 1.0)
            for j in range(CANDIDATES):
                shares[j] += share * ((j == challenger) - shares[j])
    shares[LIGHT] = 1.0  # the others are steps from it


@kernel(
    *BLOCK, MATRIX, VECTOR, COUNTS, FLOAT, OUT_MATRICES, SHADOW_LAYERS, SHADOW_LAYERS, OUT_MATRIX, OUT_MATRIX,
    OUT_MATRICES, OUT_MATRIX, OUT_MATRIX, OUT_MATRIX, OUT_MATRIX,
)  # fmt: skip
def _watch(
    z: Floats, d: Floats, columns: Ints, starts: Ints, rewards: Floats, rho: Floats, counts: Ints, fullness: float,
    candidates: Floats, shadows: Floats, evidence: Floats, sizes: Floats, shares: Floats, by_row: Floats,
    whole_shadows: Floats, by_shadow: Floats, tables: Floats, noise: Floats,
) -> None:  # fmt: skip
    block, rows, learned, k = Block(z, d, columns, starts), len(rewards), counts[LEARNED], candidates.shape[2]
    squares, kept = tables[3, :CANDIDATES], tables[3, CANDIDATES:]
    for age in range(AGES):
        kept[age] = math.exp(-rows / memory(age, learned + rows, counts[LIVE]))
    for reward in range(len(candidates)):
        first = reward % REWARDS_AT_ONCE * CANDIDATES
        if not first:
            several = candidates[reward : reward + REWARDS_AT_ONCE]
            vectors = several.reshape(len(several) * CANDIDATES, k)
            products.set_dots(by_row[0], vectors, block, z)
            products.set_dots(by_row[1], vectors, block, d)
        moves, errors, size = (
            by_row[0, first : first + CANDIDATES],
            by_row[1, first : first + CANDIDATES],
            sizes[reward],
        )
        paid, largest = moves[LIGHT], size[LARGEST]  # that row is spare: the light candidate makes no move
        for t in range(rows):
            paid[t] = rewards[t, reward]
            largest = max(largest, abs(paid[t]))
        best = _to_errors(errors, paid, rho, squares)
        sane = SANE * (largest**2 * rows + squares[best])
        weight = (sane / (sane + squares[LIGHT] + 1e-300)) ** 2  # or an early blow-up would drown later blocks
        quiet = errors[best if 4 * squares[best] < squares[LIGHT] else LIGHT]

        for i in range(1, CANDIDATES):
            for j in range(CANDIDATES):
                tables[GAINS, _place(i, j)] = weight * dot(moves[i], errors[j])
            for t in range(rows):
                moves[i, t] *= quiet[t]
        _set_covariance(tables[ACTUAL], moves, weight**2)
        for shadow in range(len(whole_shadows)):
            for j in range(k):
                total = 0.0
                for layer in range(AGES):
                    total += shadows[layer, shadow, reward, j]
                whole_shadows[shadow, j] = total
        blas.multiply(by_shadow, candidates[reward], whole_shadows)
        _set_covariance(tables[USUAL], by_shadow, weight**2 * rows / max(learned, 1))

        size[LARGEST] = largest
        sound = all_finite(squares) and all_finite(tables[GAINS]) and all_finite(tables[USUAL])
        sound = sound and all_finite(tables[ACTUAL])
        for t in range(rows):
            noise[t, reward] = quiet[t] if sound else paid[t]
        if sound:  # numbers near the limit of 1e50 can overflow these fourth powers
            size[LIGHT_SQUARES] = (1 - fullness) * size[LIGHT_SQUARES] + squares[LIGHT]
            size[EXACT_SQUARES] = (1 - fullness) * size[EXACT_SQUARES] + squares[EXACT]
            for age in range(AGES):
                for which in range(3):
                    table = evidence[reward, age, which]
                    add_scaled(table, kept[age] ** (1 if which == GAINS else 2) - 1, table)
                    add_scaled(table, 1.0, tables[which])
        _share_out(shares[reward], evidence[reward], size)
