"""Eight solutions of ridge LSTD(lambda), refined together.

With v the values of base + x, each solves X^T u = ridge x, where u = rho (r + g v' - v) + g min(1, lambda rho) u'.
"""

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.default.buffered import passes
from tdserve.learning.default.buffered.gmres import gmres
from tdserve.learning.default.buffered.operators import Matrix, Values
from tdserve.learning.default.buffered.passes import Singles
from tdserve.learning.default.buffered.work import Work
from tdserve.learning.kernels.jit import LANES, Floats

# Each lane's ridge, in rows' worth of data, and its trace decay. The first is about what `lstd` gives, and the second
# is for data without noise, where any trace is exact and a long one takes far fewer iterations. One more lane is the
# best of these again, on the recent rows.
RIDGES = np.array([0.003, 1e-6, 0.03, 0.3, 5, 0.1, 1])
TRACES = np.array([0, 0.9, 0.5, 0.5, 0.5, 0.9, 0.9])
PLAIN, RECENT = 0, LANES - 1
LIGHT = 2  # how many lanes have next to no ridge
DIAGONAL = 0.3  # about the size of A against X^T X, over the usual discounts and traces
SAMPLE = 256  # rows that give the block's main directions; more cost more than the iterations that they save
SAMPLE_VALUES = 2**22
FLATTEST = 1e-3  # of a column's variance: the least that any direction is taken to have
TOLERANCE = 1e-3  # of the first residual. Each solve starts from the last
BASIS_VECTORS = 2**22  # times features: 128 MiB of them
FEWEST_ITERATIONS, MOST_ITERATIONS = 12, 24
ITERATION_ENTRIES = 2**25  # between those, the iterations read this many values in all: about a twentieth of a second
THOROUGH = 4  # times as many for a read, which has no later solve to finish its work


def returns(matrix: Matrix, values: Values, rewards: Singles, eras: NDArray[np.uint8], settings: Singles) -> Singles:
    """u, in the place of `values.rest`."""
    settings[passes.LEVEL] = values.level
    passes.to_returns(matrix.steps, rewards, eras, settings, values.rest)
    return values.rest


class System:
    """The lanes' equations, preconditioned on both sides."""

    def __init__(self, matrix: Matrix, since: int, old_share: float, favourite: int, trace: float | None) -> None:
        """The recent rows are those from the buffer's row `since`. The others weigh `old_share` of them in all."""
        self._matrix = matrix
        self._eras = (matrix.order >= since - matrix.first).view(np.uint8)
        self._no_rewards = np.zeros(matrix.count, np.float32)
        recent = int(np.count_nonzero(self._eras))
        self._settings = np.ones((passes.NEW + 1, LANES), np.float32)
        self._settings[passes.TRACE] = np.r_[TRACES, TRACES[favourite]] if trace is None else trace
        self._settings[passes.OLD, RECENT] = min(1, old_share * recent / max(matrix.count - recent, 1))
        self._ridges = np.r_[RIDGES, RIDGES[favourite]] * matrix.columns.width * reach(matrix) ** 2
        self._sizes = DIAGONAL * np.where(np.arange(LANES) == RECENT, max(recent, 1) / matrix.count, 1)

    def prepare(self) -> Work[None]:
        """The preconditioner is the inverse root of ridge + DIAGONAL X^T X, as far as a sample or a diagonal tells."""
        matrix = self._matrix
        self._scales = (np.outer(matrix.columns.squares, self._sizes) + self._ridges).astype(np.float32) ** -0.5
        self._scales[: matrix.columns.common] = 0
        self._ridged = self._scales * self._ridges.astype(np.float32)
        yield
        rows = np.flatnonzero(matrix.has_step)
        count = min(len(rows), SAMPLE, 1 + SAMPLE_VALUES // matrix.columns.common)
        sample = matrix.block[rows[np.linspace(0, len(rows) - 1, count).astype(int)]]
        sample = np.vstack([sample / max(len(sample), 1) ** 0.5, matrix.columns.means])
        is_narrow = sample.shape[1] <= len(sample)
        gram = sample.T @ sample if is_narrow else sample @ sample.T
        yield
        powers, turn = np.linalg.eigh(gram)
        yield
        rank = count // 2 if count < len(rows) else SAMPLE // 2  # a sample's weaker directions are mostly chance
        floor = max(powers[-rank - 1] if len(powers) > rank else 0.0, FLATTEST, 1e-14 * powers[-1])
        powers, turn = powers[powers > floor], turn[:, powers > floor]
        self._main = turn.T if is_narrow else (turn / np.sqrt(powers)).T @ sample
        self._rest_scale = (floor * matrix.count * self._sizes + self._ridges) ** -0.5
        self._main_scales = (np.outer(powers * matrix.count, self._sizes) + self._ridges) ** -0.5 - self._rest_scale
        yield

    def refine(self, x: Floats, base: Floats, rewards: Floats, *, thorough: bool) -> Work[Floats]:
        """Improve x. `base` is a column, in the matrix's units too."""
        iterations = _iterations(self._matrix, thorough)
        for _ in range(2 if thorough else 1):
            if iterations:
                x, taken = yield from self._cycle(x, base, rewards, iterations)
                iterations -= taken
        return x

    def _cycle(self, x: Floats, base: Floats, rewards: Floats, iterations: int) -> Work[tuple[Floats, int]]:
        matrix, scaled = self._matrix, base + x
        size = max(abs(rewards).max(), scaled.max(), -scaled.min(), 1e-200)  # which keeps float32 in range
        scaled /= size
        yield
        values = yield from matrix.values(scaled)
        head, ridged = x[: matrix.columns.common] / size, (x / size).astype(np.float32)
        ridged *= self._ridged
        yield
        right = yield from self._residual(values, (rewards / size).astype(np.float32), head, ridged)
        lengths = np.sqrt(np.einsum("jl,jl->l", right, right, dtype=float)) + 1e-30
        right /= lengths.astype(np.float32)
        yield
        step, taken = yield from gmres(self._apply, right, iterations, TOLERANCE)
        yield
        change = (step * self._scales).astype(float)
        change[: len(head)] = self._head_scaled(step[: len(head)])
        change *= -size * lengths
        change += x
        yield
        return matrix.columns.centred(change), taken

    def _apply(self, y: Singles) -> Work[Singles]:
        head, x = self._head_scaled(y[: self._matrix.columns.common]), y * self._scales
        values = yield from self._matrix.times(head, x)
        x *= self._ridged
        return (yield from self._residual(values, self._no_rewards, head, x))

    def _residual(self, values: Values, rewards: Singles, head: Floats, ridged: Singles) -> Work[Singles]:
        """X^T u - ridge x, preconditioned. `head` is the block's part of x, and `ridged` the rest's finished term."""
        u = returns(self._matrix, values, rewards, self._eras, self._settings)
        yield
        head_sums, residual = yield from self._matrix.transposed_times(u)
        residual *= self._scales
        residual -= ridged
        head_sums[1:] -= self._ridges * head[1:]  # the shared weight is free
        residual[: len(head)] = self._head_scaled(head_sums)
        return residual

    def _head_scaled(self, head: Floats | Singles) -> Floats:
        head = head.astype(float)
        scaled: Floats = self._rest_scale * head + self._main.T @ (self._main_scales * (self._main @ head))
        return scaled


def workspace_bytes(features: int) -> int:
    """For the basis, the sample, and some twenty vectors."""
    basis = min((THOROUGH * MOST_ITERATIONS + 1) * features, max(BASIS_VECTORS, FEWEST_ITERATIONS * features))
    return 4 * LANES * (basis + 20 * features) + 20 * min(SAMPLE * features, SAMPLE_VALUES + features) + 2**22


def _iterations(matrix: Matrix, thorough: bool) -> int:
    entries = matrix.block.size // 4 + matrix.columns.rare_values + 4 * matrix.count  # dense ones are quicker
    wanted = min(max(FEWEST_ITERATIONS, ITERATION_ENTRIES // entries), MOST_ITERATIONS) * (THOROUGH if thorough else 1)
    return min(wanted, max(BASIS_VECTORS // len(matrix.columns.factors), FEWEST_ITERATIONS))


def reach(matrix: Matrix) -> float:
    """1 on-policy. Off-policy, traces are cut short, and a ridge pulls harder on what they no longer reach."""
    rho, g = matrix.steps[:, passes.RATIO], matrix.steps[:, passes.DISCOUNT]
    ending = 1 + np.sum(rho * (1 - g), dtype=float)
    return float(ending / (ending + np.sum(g * np.maximum(rho - 1, 0), dtype=float)))
