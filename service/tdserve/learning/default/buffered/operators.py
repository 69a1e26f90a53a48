"""The buffer as a float32 matrix X, whatever its units, with a row after another along each chain.

Each column is divided by its spread. The common ones are a dense block, with their means kept apart in float64, and the
rare ones are CSR. Column 0 is made up: its weight is shared by all the features that come and go, so that a feature
seen little or never has a typical weight rather than 0.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.default.buffered import buffer, passes
from tdserve.learning.default.buffered.passes import Singles
from tdserve.learning.default.buffered.work import Work, parts
from tdserve.learning.kernels.jit import LANES, Floats, Ints
from tdserve.learning.model.arrays import State

COMMON = 1 / 3  # the share of non-zeros from which dense products are quicker, and take little more memory
SLICE_ENTRIES = 2**20  # about a millisecond of a pass
LEAST_SPREAD = 1e-5  # of a column's size; float32 stores little that is finer
STILL_ROWS = 40  # a column may only seem still, so the share of its size that counts as spread halves with these rows
LARGEST_RATIO = 1e9  # keeps products of ratios within float32
FAINT = 1e-100  # a smaller column counts as zero, so that a weight times any value is finite


class Values(NamedTuple):
    """Each lane's value of each row: `level` if the row is not empty, plus its entry in `rest`."""

    level: Floats
    rest: Singles


class Matrix:
    features: Ints  # of the columns after the first
    columns: Ints  # of each feature; 0 for one that is not here
    factors: Floats  # a feature's weight is its column's times this
    shares: Floats  # how much of the shared weight each column gets
    unseen_share: float  # and a feature that is not here, in its own units
    squares: Floats  # each column's sum of them
    visits: Floats  # each column's non-zeros
    means: Floats  # of the block's columns
    block: Singles
    rare: tuple[Ints, Ints, Singles]

    def __init__(self, state: State, first: int, stop: int) -> None:
        """Take these rows of the buffer. Nothing else is ready until `build` is done."""
        self.first, self.count = first, stop - first
        self._entries, self._most_features = state["entries"], int(state["counts"][buffer.FEATURES])
        self._rows, self._outcomes, self._rewards = (state[name][first:stop] for name in buffer.BY_ROW)
        self._slice_rows = slice_rows(self._rows)

    def build(self, k: int, unit_scale: NDArray[np.bool_] | None) -> Work[None]:
        self.order = np.argsort(self._rows[:, buffer.CHAIN], kind="stable")
        yield
        yield from self._read_steps()
        yield from self._lay_out(k, unit_scale)
        yield from self._fill()

    def _read_steps(self) -> Work[None]:
        """A row's step is stored with the row that follows it, and a chain's last row has none."""
        self.following = np.roll(self.order, -1)
        self.present = (self._rows[:, buffer.SIZE] > 0)[self.order].astype(np.float32)
        self.steps = np.empty((self.count, 3), np.float32)
        present_next, chains = np.roll(self.present, -1), self._rows[:, buffer.CHAIN]
        for part in self.parts():
            goes_on = chains[self.order[part]] == chains[self.following[part]]
            goes_on &= self.order[part] < self.following[part]
            rho, g = self._outcomes.take(self.following[part], axis=0).T * goes_on
            fall = self.present[part] - g * present_next[part]
            self.steps[part] = np.column_stack([np.minimum(rho, LARGEST_RATIO), g, fall])
            yield

    def _lay_out(self, k: int, unit_scale: NDArray[np.bool_] | None) -> Work[None]:
        """Find the features that are here, and give each a column and a scale."""
        sizes, slots = self._rows[:, buffer.SIZE], np.zeros(k, np.int32)
        features, moments, count = np.empty(self._most_features, np.int32), np.zeros((3, self._most_features)), 0
        if (sizes == k).any():
            features, count = np.arange(k, dtype=np.int32), k
            slots = features + 1
        for part in self.parts():
            count = passes.add_moments(*self._stored(), self._rows[part], slots, features, count, moments)
            yield
        features, rows = features[:count], max(float(self.present.sum(dtype=float)), 1.0)
        visits = moments[passes.VISITS, :count]
        is_common = (visits > COMMON * rows) | (visits.sum() > COMMON * rows * count)
        order = np.argsort(~is_common, kind="stable")
        self.features, self.columns = features[order], slots
        self.columns[self.features] = np.arange(1, count + 1)
        yield
        visits, sums, squares = np.insert(moments[:, order], 0, 0.0, axis=1)
        self.factors = _factors(visits, sums, squares, rows)
        if unit_scale is not None:
            self.factors[1:][unit_scale[self.features]] = 1.0
        self.factors *= squares > FAINT**2
        self.means = (sums * self.factors)[: 1 + is_common.sum()] / rows
        self.visits, self.squares = visits, squares * self.factors**2
        self.width = max(visits.sum() / rows, 1.0)  # the non-zeros of a row
        # The weight that brings a feature's non-zeros nearest to 1.
        unit_weights = np.where((self.factors > 0) & (visits < rows), sums / squares, 0.0)
        self.shares = np.where(self.factors > 0, unit_weights / self.factors, 0.0)
        self.unseen_share = _typical(unit_weights[self.factors > 0])
        yield

    def _fill(self) -> Work[None]:
        size = int(self.visits[len(self.means) :].sum())
        self.block, totals = np.empty((self.count, len(self.means)), np.float32), np.empty(self.count)
        self.rare = np.zeros(self.count + 1, np.int32), np.empty(size, np.int32), np.empty(size, np.float32)
        indptr, indices, values = self.rare
        for part in self.parts():
            passes.fill_matrix(
                *self._stored(), self._rows.take(self.order[part], axis=0), self.columns, self.factors, self.means,
                self.shares, self.block[part], indptr[part.start :], indices, values, totals[part],
            )  # fmt: skip
            yield
        rows, squares = max(float(self.present.sum(dtype=float)), 1.0), totals @ totals
        factor = float(_factors(np.array(rows), totals.sum(), squares, rows)) if squares else 0.0
        self.means[0], self.squares[0] = factor * totals.sum() / rows, factor**2 * squares
        self.block[:, 0] = factor * totals - self.means[0] * self.present
        self.shares *= factor
        self.unseen_share *= factor
        yield

    def _stored(self) -> tuple[Ints, Singles]:
        return self._entries, self._entries.view(np.float32)

    def parts(self, longer: int = 1) -> list[slice]:
        return list(parts(self.count, longer * self._slice_rows))

    def rewards(self, reward: int) -> Floats:
        return self._rewards[:, reward][self.following]

    def times(self, head: Floats, x: Singles) -> Work[Values]:
        """X x, where `head` stands in for the block's part of x."""
        rest, single_head = np.empty((self.count, LANES), np.float32), head.astype(np.float32)
        indptr, indices, values = self.rare
        for part in self.parts(4):
            np.dot(self.block[part], single_head, out=rest[part])
            passes.gather(indptr[part.start :], indices, values, x, rest[part])
            yield
        return Values(self.means @ head, rest)

    def transposed_times(self, u: Singles) -> Work[tuple[Floats, Singles]]:
        """X^T u: the block's part, and the others' below zeros in its place."""
        head, x = np.zeros((len(self.means), LANES)), np.zeros((len(self.factors), LANES), np.float32)
        indptr, indices, values = self.rare
        for part in self.parts(4):
            head += (u[part].T @ self.block[part]).T + np.outer(self.means, self.present[part] @ u[part])
            passes.scatter(indptr[part.start :], indices, values, u[part], x)
            yield
        return head, x

    def values(self, x: Floats) -> Work[Values]:
        return (yield from self.times(x[: len(self.means)], x.astype(np.float32)))

    def to_columns(self, weights: Floats) -> Floats:
        """The x that gives these weights of `features` the same values, with all that it can in the shared weight."""
        x = np.zeros((len(self.factors), weights.shape[1]))
        np.divide(weights, self.factors[1:, None], x[1:], where=self.factors[1:, None] > 0)
        return self.centred(x)

    def centred(self, x: Floats) -> Floats:
        """Move the mean into the shared weight, in place. No value changes, and GMRES would be slow to find it."""
        shared = self.shares @ x / (self.shares @ self.shares or 1.0)
        x -= np.outer(self.shares, shared)
        x[0] += shared
        return x

    def to_weights(self, x: Floats) -> tuple[Floats, Floats]:
        """The weights of `features`, and that of any other."""
        weights = (x[1:] + np.outer(self.shares[1:], x[0])) * self.factors[1:, None]
        weights[self.factors[1:] == 0] = self.unseen_share * x[0]
        return weights, self.unseen_share * x[0]


def slice_rows(rows: Ints) -> int:
    """How many of these rows make a slice of work. A row costs as much as 16 of its values."""
    entries = int(rows[-1, buffer.START] - rows[0, buffer.START] + rows[-1, buffer.SIZE])
    return 1 + SLICE_ENTRIES * len(rows) // (entries + 16 * len(rows))


def _factors(visits: Floats, sums: Floats, squares: Floats, rows: float) -> Floats:
    """One over each column's spread: about the size of its non-zeros if they are few, and its deviation if all are."""
    least = max(LEAST_SPREAD**2, 0.5 ** (rows / STILL_ROWS)) * squares
    return np.where(squares > FAINT**2, np.sqrt(visits / np.maximum(squares - sums**2 / rows, least)), 0.0)


def _typical(numbers: Floats) -> float:
    """What most of these are, to within a tenth; 0 if they differ more, as those of features in different units do."""
    middle = float(np.median(numbers)) if len(numbers) else 0.0
    return middle if 2 * np.count_nonzero(abs(numbers - middle) <= 0.1 * abs(middle)) > len(numbers) else 0.0
