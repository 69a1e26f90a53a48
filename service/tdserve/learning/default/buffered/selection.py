"""`"eta": "auto"`: LSTD on the features whose weights stand out from their noise, and exact zeros for the rest.

Each round adds the columns that best foretell the TD errors, as OMP-TD does (Painter-Wakefield and Parr 2012), and then
removes, weakest first, those that the joint fit does not need. Evidence for each feature outlasts a full buffer.
"""

import math
from copy import copy

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.default.buffered import passes, scores
from tdserve.learning.default.buffered.memory import Memory
from tdserve.learning.default.buffered.operators import Matrix
from tdserve.learning.default.buffered.refit import Refit, Weights
from tdserve.learning.default.buffered.schedule import BEHIND, FEWEST_DROPPED
from tdserve.learning.default.buffered.subset import Places, SubsetFit
from tdserve.learning.default.buffered.work import Work
from tdserve.learning.kernels.jit import LANES, Floats

# Of a feature's row of "lanes": its last weight, and its t statistics from earlier buffers, each times the root of its
# rows, with the sum of those rows.
WEIGHT, T_SUM, T_ROWS = range(3)
MOST_KEPT = 1024  # a round's work grows with the cube of this
FEWEST_ADDED = 8  # a round may add this many, or as many as are kept
MOST_WITH_TURNS = 64  # columns tried, beyond which pruning once for each costs too much
MOST_CHANGES = 2  # followed in one solve; any more wait for the next
MOST_ROUNDS = 16
TRIED_FROM = 0.75  # of the bar. The statistic by which columns are tried is rough
DISAGREES = 3.5  # standard errors from what the earlier buffers foretold, beyond which they do not count
REMEMBERED = 4096  # features, with the most evidence
FEWEST_ROWS = 256  # from which a new buffer moves the weights


def fit(refit: Refit, kept: Memory) -> Work[Weights]:
    k, marks = refit.task.features, kept.marks
    for attempts_left in reversed(range(MOST_CHANGES + 1)):
        matrix = yield from refit.matrix(kept)
        search = _Search(matrix, kept, scores.bar(k))
        if marks[BEHIND] and matrix.count < min(FEWEST_ROWS, marks[BEHIND] // 2):
            return Weights(kept.base, 0.0, kept.features[:0], np.zeros(0))
        yield from search.run()
        onset = (yield from scores.find_change(matrix, search.errors)) if attempts_left else 0
        if onset < (1 if marks[BEHIND] or kept.changes[-1] else FEWEST_DROPPED // 2):
            break
        kept.follow_change(matrix.first + onset, refit.transitions)
        kept.lanes = kept.lanes * (np.arange(LANES) == WEIGHT)
    if search.overturned:
        kept.follow_change(matrix.first, refit.transitions)

    columns, share = matrix.columns, matrix.count / (matrix.count + marks[BEHIND])
    x = (yield from search.with_base(share)) if share < 1 else search.x
    x[~columns.is_met] = search.base[~columns.is_met] * (share < 1)
    known = search.known
    known[:, WEIGHT] = x * columns.factors
    if refit.closing:
        known[search.disagrees(search.t, slice(None)), T_SUM:] = 0
        known[:, T_SUM] += search.t * math.sqrt(matrix.count)
        known[:, T_ROWS] += matrix.count * columns.is_met
        marks[BEHIND] += matrix.count
    is_absent = (columns.of_feature[kept.features] == 0) & (share < 1)
    features, known = np.r_[columns.features, kept.features[is_absent]], np.r_[known[1:], kept.lanes[is_absent]]
    strength = np.where(known[:, WEIGHT] != 0, np.inf, abs(known[:, T_SUM]) / np.sqrt(known[:, T_ROWS] + 1))
    held = np.flatnonzero(strength)
    held = held[np.argsort(-strength[held], kind="stable")[: min(REMEMBERED, refit.most_features)]]
    kept.features, kept.lanes = features[held], known[held]
    return Weights(np.broadcast_to(0.0, k), 0.0, kept.features, kept.lanes[:, WEIGHT])


class _Search:
    """Its arrays have an entry for each column."""

    errors: Floats  # each row's rho delta

    def __init__(self, matrix: Matrix, kept: Memory, bar: float) -> None:
        columns = matrix.columns
        self._matrix, self._bar, self._rewards = matrix, bar, matrix.rewards(kept.reward)
        self.known = np.zeros((len(columns.factors), LANES))
        self.known[columns.of_feature[kept.features]] = kept.lanes
        self.known[0] = 0
        self.x, self.t, self.base = np.zeros((3, len(columns.factors)))
        self._behind, self.overturned = int(kept.marks[BEHIND]), False
        if self._behind:
            np.divide(kept.base[columns.features], columns.factors[1:], self.base[1:], where=columns.factors[1:] > 0)

    def run(self) -> Work[None]:
        columns = self._matrix.columns
        tried = np.flatnonzero(((self.known[:, WEIGHT] != 0) | (self.base != 0)) & columns.is_met)[:MOST_KEPT]
        chosen, outcomes = tried, set()
        for _ in range(MOST_ROUNDS):
            subset = yield from self._fit(tried, np.setdiff1d(tried, chosen))
            chosen = subset.places
            if chosen.tobytes() in outcomes and np.array_equal(chosen, np.flatnonzero(self.x)):
                return
            self.errors = yield from subset.errors()
            self.t, others = yield from scores.t_statistics(self._matrix, self.errors, subset)
            strength = self._strength(self.t, slice(None))
            self.t[chosen], strength[chosen] = subset.t(), 0
            self.x[:] = 0
            self.x[chosen] = subset.x
            best = np.flatnonzero(strength > TRIED_FROM * self._bar)
            best = best[np.argsort(-strength[best], kind="stable")][: max(FEWEST_ADDED, len(chosen))]
            tried = np.union1d(chosen, np.r_[best, others][: MOST_KEPT - len(chosen)])
            if chosen.tobytes() in outcomes or len(tried) == len(chosen):
                return
            outcomes.add(chosen.tobytes())

    def with_base(self, share: float) -> Work[Floats]:
        """The kept columns' nearest to a share of their fit and the rest of the base, which may have had others."""
        matrix, x = self._matrix, np.zeros(len(self.x))
        base = SubsetFit(matrix, self._rewards, np.flatnonzero(self.base * matrix.columns.is_met))
        base.x = self.base[base.places]
        errors = (yield from base.errors()) * base.size / np.maximum(matrix.steps[:, passes.RATIO], 1e-30)
        blend = SubsetFit(matrix, self._rewards - (1 - share) * errors, np.flatnonzero(self.x))
        yield from blend.solve(self.base[blend.places])
        x[blend.places] = blend.x
        return x

    def _fit(self, tried: Places, added: Places) -> Work[SubsetFit]:
        whole = SubsetFit(self._matrix, self._rewards, tried)
        yield from whole.solve(self.base[tried])
        if self._behind:  # these rows overrule the earlier ones wherever they differ beyond doubt
            doubt = math.sqrt(1 + self._matrix.count / self._behind)  # the base has its own error
            self.overturned |= bool((abs(whole.t(self.base[tried])) > self._bar * doubt).any())
            self.known[:, T_SUM:] *= not self.overturned
        subset = yield from self._pruned(whole, tried[self.base[tried] != 0])
        # A few lucky columns that are like a useful one can hide it, so each new one gets a turn at being spared.
        for column in np.setdiff1d(added, subset.places) if len(tried) <= MOST_WITH_TURNS and not self._behind else ():
            rival = yield from self._pruned(whole, np.array([column]))
            subset = rival if len(rival.places) < len(subset.places) else subset
        if len(subset.places) < len(tried):  # afresh, since removals round badly where columns are nearly alike
            yield from subset.solve(self.base[subset.places])
        return subset

    def _pruned(self, whole: SubsetFit, spared: Places) -> Work[SubsetFit]:
        """Remove the columns below the bar, weakest first, and those that are `spared` last."""
        subset = copy(whole)
        while len(subset.places):
            strength = self._strength(subset.t(), subset.places)
            weak = np.flatnonzero(~(strength >= self._bar))
            if not len(weak):
                break
            subset.remove(weak[np.argmin(strength[weak] + self._bar * np.isin(subset.places[weak], spared))])
            if len(subset.places) % 16 == 0:
                yield
        return subset

    def _strength(self, t: Floats, places: Places | slice) -> Floats:
        """Of these rows alone, or with the earlier buffers' by Stouffer's rule."""
        known, rows = self.known[places], self._matrix.count
        together = (known[:, T_SUM] + t * math.sqrt(rows)) / np.sqrt(known[:, T_ROWS] + rows)
        strength: Floats = np.maximum(abs(t), abs(together) * ~self.disagrees(t, places))
        return strength

    def disagrees(self, t: Floats, places: Places | slice) -> NDArray[np.bool_]:
        known, rows = self.known[places], self._matrix.count
        foretold = known[:, T_SUM] * math.sqrt(rows) / (known[:, T_ROWS] + 1)
        return abs(t - foretold) > DISAGREES * np.sqrt(1 + rows / (known[:, T_ROWS] + 1))
