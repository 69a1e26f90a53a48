"""What the transitions themselves show: episodes, ratios, the features' spreads, and breaks.

A *break* is a transition whose row is not its stream's last next row. A stream keeps only that row's fingerprint.
"""

import numpy as np

from tdserve.learning.diagnostics import places as at
from tdserve.learning.diagnostics.stretch import NO_DENORMAL, RECENT_STEPS, SAMPLE_EVERY, YOUNG, Stretch
from tdserve.learning.kernels.jit import Floats, inlined
from tdserve.learning.kernels.outcomes import discount, ends_episode
from tdserve_client.batch import RHO, TRUNCATED, Rows

ROUNDING = 1e-9  # of a fingerprint's terms, which depends on their order


@inlined
def _key(index: int) -> float:
    """A number from 1 to 2 that looks random, so that different rows have different sums."""
    mixed = np.uint32(np.uint32(index + 1) * np.uint32(0x9E3779B1))
    mixed = np.uint32(np.uint32(mixed ^ (mixed >> np.uint32(15))) * np.uint32(0x85EBCA6B))
    return 1.0 + float(np.int32(mixed >> np.uint32(1))) * 2.0**-31


@inlined
def _fingerprint(rows: Rows, row: int, width: int) -> tuple[float, float]:
    """A weighted sum of a row's values, the same however the row is spelled; and the size of its terms."""
    total = size = 0.0
    if len(rows.indptr):
        first, last = rows.indptr[row], rows.indptr[row + 1]
        values, indices = rows.values[first:last], rows.indices[first:last]
        for entry in range(len(values)):
            total += values[entry] * _key(indices[entry])
            size += abs(values[entry])
    else:
        values = rows.values[row * width :]
        for j in range(width):
            total += values[j] * _key(j)
            size += abs(values[j])
    return total, size


@inlined
def _follow_on(rows: Stretch, start: int, stop: int) -> bool:
    """Whether these rows are plainly no breaks: dense, and equal to the next rows before them."""
    if not start or len(rows.phi.indptr):
        return False
    here = rows.phi.values[start * rows.width : stop * rows.width]
    there = rows.phi_next.values[(start - 1) * rows.width :]
    distance = 0.0
    for j in range(len(here) if here.ctypes.data != there.ctypes.data else 0):  # as in X[:-1] and X[1:]
        distance += abs(here[j] - there[j])
    return distance == 0.0


@inlined
def _is_break(rows: Stretch, row: int, last_print: float) -> bool:
    """`last_print` is for the batch's first row."""
    if _follow_on(rows, row, row + 1):
        return False
    width = rows.width
    found, size = _fingerprint(rows.phi, row, width)
    return bool(abs(found - (_fingerprint(rows.phi_next, row - 1, width)[0] if row else last_print)) > ROUNDING * size)


@inlined
def _add_moments(moments: Floats, phi: Rows, row: int) -> None:
    if len(phi.indptr):
        for entry in range(phi.indptr[row], phi.indptr[row + 1]):
            moments[phi.indices[entry], 0] += phi.values[entry]
            moments[phi.indices[entry], 1] += phi.values[entry] ** 2
    else:
        values, pairs = phi.values[row * len(moments) :], moments.reshape(2 * len(moments))
        for j in range(len(moments)):
            pairs[2 * j] += values[j]
            pairs[2 * j + 1] += values[j] ** 2


@inlined
def take_in(rows: Stretch, stats: Floats, stream: Floats, moments: Floats) -> int:
    """Every reward's stats get the same. Returns the breaks, as a bit for each row."""
    outcomes, steps = rows.outcomes, rows.steps + rows.start
    sampled = breaks = broken = 0
    every = 1 if steps < YOUNG else SAMPLE_EVERY if steps < 8 * YOUNG else 67  # in time, fewer rows show the spreads
    for row in range(rows.start + -steps % every, rows.stop, every):
        sampled += 1
        if len(moments):
            _add_moments(moments, rows.phi, row)
    has_next, last_gamma, share = stream[0, at.HAS_NEXT] != 0, stream[0, at.LAST_GAMMA], stats[0, at.BREAK_SHARE]
    is_whole = _follow_on(rows, rows.start, rows.stop)
    rho_sum = rho_max = rho_distance = episodes = truncations = 0.0
    for row in range(rows.start, rows.stop):
        is_break = has_next and not is_whole and _is_break(rows, row, stream[0, at.NEXT_PRINT])
        breaks, broken = breaks + is_break, broken | (is_break << (row - rows.start))
        share = share * (1 - 1 / RECENT_STEPS) + (1 / RECENT_STEPS if is_break and last_gamma > 0 else NO_DENORMAL)
        rho = outcomes[row, RHO]
        rho_sum, rho_max, rho_distance = rho_sum + rho, max(rho_max, rho), max(rho_distance, abs(rho - 1))
        has_next, last_gamma = not ends_episode(outcomes, row), discount(outcomes, row)
        episodes, truncations = episodes + (not has_next), truncations + outcomes[row, TRUNCATED]
    is_last = has_next and rows.stop == len(outcomes)
    next_print = _fingerprint(rows.phi_next, rows.stop - 1, rows.width)[0] if is_last else 0.0
    for reward in range(len(stats)):
        own = stats[reward]
        own[at.SAMPLED] += sampled
        own[at.BREAKS] += breaks
        own[at.EPISODES] += episodes
        own[at.TRUNCATIONS] += truncations
        own[at.RHO_SUM] += rho_sum
        own[at.RHO_MAX], own[at.BREAK_SHARE] = max(own[at.RHO_MAX], rho_max), share
        own[at.OFF_POLICY] = own[at.OFF_POLICY] or rho_distance > at.RHO_ROUNDING
        stream[reward, at.HAS_NEXT], stream[reward, at.NEXT_PRINT] = has_next, next_print
    return broken
