"""Blends the candidates by how they predict rows that they have not seen.

It is LSTD on those rows with one feature at a time: a challenger's values less those of the blend so far. The
challenger's weight is its share, if that stands out from luck.
"""

import math

import numpy as np

from tdserve.learning.default.blended import blas, deflation, products
from tdserve.learning.default.blended.blocks import BLOCK, COUNTS, Block
from tdserve.learning.default.blended.candidates import CANDIDATES, EXACT, HEAVY, LIGHT, SHORT
from tdserve.learning.default.blended.schedule import AGES, LEARNED, LIVE, block_length, is_settled, memory
from tdserve.learning.default.blended.sums import OUT_LAYERS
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
from tdserve.learning.kernels.rows import all_finite, dot, fill
from tdserve.learning.model.arrays import ArraySpec, State

# Each age's evidence is three tables, with an entry [i, j] for challenger i and candidate j. GAINS sums the move
# z . step_i times j's TD error. The others are its covariance: ACTUAL from those rows, and USUAL from the shadows,
# which know where rare rewards fall even in a lull.
TABLES = 3
GAINS, USUAL, ACTUAL = range(TABLES)
LARGEST, LIGHT_SQUARES, EXACT_SQUARES = range(3)  # of state["sizes"]: a reward, and the last block's squared TD errors
HEAVY_MARGIN, SHORT_MARGIN = 4.0, 3.0  # standard errors to win by. Less lets luck win, and lulls favour the heavy ridge
NOISELESS = 1e-4  # if the exact solution has this share of the light one's squared errors, the ridge caused them all
SANE = 100  # times the squared rewards and errors: a block whose errors are larger counts for little
REWARDS_AT_ONCE = 8  # few enough for their rows' products to stay in the cache


def arrays(features: int, rewards: int) -> dict[str, ArraySpec]:
    return {
        "candidates": ArraySpec((rewards, CANDIDATES, features), reward_axis=0),
        "evidence": ArraySpec((rewards, AGES * TABLES, CANDIDATES, CANDIDATES), reward_axis=0),
        "sizes": ArraySpec((rewards, 3), reward_axis=0),
        "energies": ArraySpec((rewards, deflation.ENERGIES), reward_axis=0),
        "shares": ArraySpec((rewards, CANDIDATES), reward_axis=0),
    }


def watch(state: State, block: Block, rewards: Floats) -> Floats:
    """Weigh the candidates on rows not yet learned, and renew their shares. Return the rows' noise, for the shadows."""
    counts, shadows, noise = state["counts"], state["shadows"], np.empty(rewards.shape)
    rows, (_, count, _, k) = len(rewards), shadows.shape
    by_row = np.empty((2, CANDIDATES * min(REWARDS_AT_ONCE, rewards.shape[1]), rows))
    _watch(
        *block, rewards, state["block_rho"], counts, rows / block_length(counts.item(LEARNED), k), state["candidates"],
        shadows, state["evidence"], state["sizes"], state["energies"], state["shares"], by_row,
        np.empty((count, k)), np.empty((CANDIDATES, count)), np.zeros((TABLES + 1, CANDIDATES, CANDIDATES)), noise,
    )  # fmt: skip
    return noise


@inlined
def _to_errors(errors: Floats, rewards: Floats, rho: Floats, squares: Floats) -> int:
    """Turn products with d into each candidate's TD errors, sum their squares, and say whose are the smallest."""
    best = LIGHT
    for which in range(CANDIDATES):
        own, start, total = errors[which], errors[LIGHT] if which else rewards, 0.0
        for t in range(len(rewards)):
            own[t] = start[t] - own[t]
        for t in range(len(rewards)):
            total += rho[t] * own[t] * own[t]
        squares[which] = total
        best = which if total < squares[best] else best
    return best


@inlined
def _set_gains(table: Floats, moves: Floats, errors: Floats) -> None:
    for i in range(EXACT, CANDIDATES):
        for j in range(CANDIDATES):
            table[i, j] = dot(moves[i], errors[j])


@inlined
def _set_covariance(table: Floats, samples: Floats) -> None:
    for i in range(EXACT, CANDIDATES):
        for j in range(EXACT, i + 1):
            table[i, j] = table[j, i] = dot(samples[i], samples[j])


@inlined
def _usual_luck(table: Floats, candidates: Floats, shadows: Floats, reward: int, whole: Floats, moves: Floats) -> None:
    """Over as many rows as have been learned."""
    for shadow in range(len(whole)):
        for j in range(whole.shape[1]):
            total = 0.0
            for layer in range(AGES):
                total += shadows[layer, shadow, reward, j]
            whole[shadow, j] = total
    blas.multiply(moves, candidates, whole)
    _set_covariance(table, moves)


@inlined
def _fade_in(table: Floats, kept: float, weight: float, new: Floats) -> None:
    old, added = table.reshape(table.size), new.reshape(table.size)
    for entry in range(len(old)):
        old[entry] = kept * old[entry] + weight * added[entry]


@inlined
def _along(table: Floats, challenger: int, shares: Floats) -> tuple[float, float]:
    """A table's products step . shares and step . step, for the step from the shares to the challenger."""
    with_shares = with_challenger = 0.0
    for i in range(CANDIDATES):
        step = (i == challenger) - shares[i]
        with_challenger += step * table[i, challenger]
        for j in range(CANDIDATES):
            with_shares += step * table[i, j] * shares[j]
    return with_shares, with_challenger - with_shares


@inlined
def _share_out(shares: Floats, evidence: Floats, sizes: Floats) -> None:
    """Start from the light or the exact candidate. The heavy one, then each shorter memory, takes what it earns."""
    fill(shares, 0.0)
    shares[EXACT if sizes[EXACT_SQUARES] < NOISELESS * sizes[LIGHT_SQUARES] else LIGHT] = 1.0
    for challenger in range(HEAVY, CANDIDATES):
        tables = evidence[TABLES * (challenger - HEAVY) :]  # the heavy one is judged on all rows
        gain, slope = _along(tables[GAINS], challenger, shares)
        luck = max(_along(tables[USUAL], challenger, shares)[1], _along(tables[ACTUAL], challenger, shares)[1], 0.0)
        bar = (SHORT_MARGIN if challenger >= SHORT else HEAVY_MARGIN) * math.sqrt(luck)
        if gain > bar and slope < 0:
            share = min((gain - bar * (bar / gain)) / -slope, 1.0)
            for j in range(CANDIDATES):
                shares[j] += share * ((j == challenger) - shares[j])
    shares[LIGHT] = 1.0  # the others are steps from it


@kernel(
    *BLOCK, MATRIX, VECTOR, COUNTS, FLOAT, OUT_MATRICES, OUT_LAYERS, OUT_LAYERS, OUT_MATRIX, OUT_MATRIX, OUT_MATRIX,
    OUT_MATRICES, OUT_MATRIX, OUT_MATRIX, OUT_MATRICES, OUT_MATRIX,
)  # fmt: skip
def _watch(
    z: Floats, d: Floats, columns: Ints, starts: Ints, rewards: Floats, rho: Floats, counts: Ints, fullness: float,
    candidates: Floats, shadows: Floats, evidence: Floats, sizes: Floats, energies: Floats, shares: Floats,
    by_row: Floats, whole_shadows: Floats, by_shadow: Floats, tables: Floats, noise: Floats,
) -> None:  # fmt: skip
    block, rows, learned, k = Block(z, d, columns, starts), len(rewards), counts[LEARNED], candidates.shape[2]
    squares, kept = tables[TABLES, 0], tables[TABLES, 1]
    for age in range(AGES):
        kept[age] = math.exp(-rows / memory(age, learned + rows, counts[LIVE]))
    for reward in range(len(candidates)):
        first, size = reward % REWARDS_AT_ONCE * CANDIDATES, sizes[reward]
        if not first:
            several = candidates[reward : reward + REWARDS_AT_ONCE]
            vectors = several.reshape(len(several) * CANDIDATES, k)
            products.set_dots(by_row[0], vectors, block, z)
            products.set_dots(by_row[1], vectors, block, d)
        moves, errors = by_row[0, first : first + CANDIDATES], by_row[1, first : first + CANDIDATES]
        paid, largest = moves[LIGHT], size[LARGEST]  # that row is spare: the light candidate makes no move
        for t in range(rows):
            paid[t] = rewards[t, reward]
            if abs(paid[t]) > largest:
                largest = size[LARGEST] = abs(paid[t])
        best = _to_errors(errors, paid, rho, squares)
        quiet = errors[best if 4 * squares[best] < squares[LIGHT] else LIGHT]  # unless another's are half the size

        _set_gains(tables[GAINS], moves, errors)
        for i in range(EXACT, CANDIDATES):
            for t in range(rows):
                moves[i, t] *= quiet[t]
        _set_covariance(tables[ACTUAL], moves)
        _usual_luck(tables[USUAL], candidates[reward], shadows, reward, whole_shadows, by_shadow)

        sound = all_finite(tables.reshape(tables.size)[: TABLES * CANDIDATES**2]) and all_finite(squares)
        quiet = quiet if sound else paid
        for t in range(rows):
            noise[t, reward] = quiet[t]
        if is_settled(learned, counts[LIVE]):  # until then, the blunders rightly keep the bar high
            deflation.deflate(shadows, reward, energies[reward], learned)
        deflation.record(energies[reward], quiet, paid, rho, learned)
        if sound:  # numbers near the limit of 1e50 can overflow these fourth powers
            size[LIGHT_SQUARES] = (1 - fullness) * size[LIGHT_SQUARES] + squares[LIGHT]
            size[EXACT_SQUARES] = (1 - fullness) * size[EXACT_SQUARES] + squares[EXACT]
            sane = SANE * (largest**2 * rows + squares[best])
            weight = (sane / (sane + squares[LIGHT] + 1e-300)) ** 2  # or an early blow-up would drown later blocks
            for age in range(AGES):
                old = evidence[reward, TABLES * age :]
                _fade_in(old[GAINS], kept[age], weight, tables[GAINS])
                _fade_in(old[ACTUAL], kept[age] ** 2, weight**2, tables[ACTUAL])
                _fade_in(old[USUAL], kept[age] ** 2, weight**2 * rows / max(learned, 1), tables[USUAL])
        _share_out(shares[reward], evidence[reward], size)
