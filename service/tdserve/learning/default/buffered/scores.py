"""How well each column foretells the TD errors of a fit: over all the rows, and over the recent ones."""

import math

import numpy as np

from tdserve.learning.default.buffered.operators import Matrix
from tdserve.learning.default.buffered.subset import RUN, Places, SubsetFit, as_normal
from tdserve.learning.default.buffered.work import Work, parts
from tdserve.learning.kernels.jit import LANES, Floats

MOST_PARTIALLED = 32  # each LANES of these cost two passes
ALIKE_TRIED = 8  # a few for each of a few kept columns
LEAST_NEW = 1e-5  # the share of a column that the kept ones do not explain; less is rounding
CHANGE_BAR = 6.0  # the least t statistic of a change, which is tested for at many rows and in many solves
FEWEST_RUNS = 24  # fewer tell too little of the errors' size
WINDOWS = np.array([1, 15 / 16, 3 / 4, 1 / 2, 1 / 4, 1 / 16, 1 / 64, 1 / 256])  # shares of the rows, newest first


def bar(features: int) -> float:
    """The t statistic that one of so many useless features passes about once in a thousand solves."""
    return math.sqrt(2 * math.log(200 * features))


def t_statistics(matrix: Matrix, errors: Floats, fit: SubsetFit) -> Work[tuple[Floats, Places]]:
    """That of what each column has beyond its mean and the fit's columns, and some columns to try whatever theirs is.

    Those are the best for a level, and the most like the fit's columns, which may be only standing in for them.
    """
    columns, u = matrix.columns, np.zeros((matrix.count, LANES), np.float32)
    weights = (errors**2 + fit.rounding**2) * matrix.has_step
    u[:, 0], total = errors * matrix.has_step, errors @ matrix.has_step
    sums = (yield from matrix.centred_products(u))[:, 0]
    u[:, 0] = weights
    variances = (yield from matrix.centred_products(u, squared=True))[:, 0]
    spreads = columns.squares - np.count_nonzero(matrix.has_step) * columns.all_means**2
    new = np.maximum(1 - (yield from _explained(matrix, fit)) / spreads, LEAST_NEW)
    is_varied = columns.is_met & (spreads > 1e-3) & (variances > 0)
    t = np.where(is_varied, sums / np.sqrt(variances * new), 0.0)

    means = columns.all_means
    levels = np.where(columns.is_met, abs(sums + means * total) / np.sqrt(variances + means**2 * weights.sum()), 0.0)
    constant = np.flatnonzero(columns.is_met & (spreads <= 1e-3))
    best = np.array([np.argmax(np.nan_to_num(levels))])
    is_alike = is_varied & (new < 0.5) & (new > LEAST_NEW)
    is_alike[fit.places] = False
    alike = np.flatnonzero(is_alike)[np.argsort(new[is_alike])[:ALIKE_TRIED]]
    return t, np.r_[constant[:1] if len(constant) else best[levels[best] > 3], alike]


def _explained(matrix: Matrix, fit: SubsetFit) -> Work[Floats]:
    """How much of each column's squares about its mean lies along the fit's main directions."""
    powers, turn = np.linalg.eigh(fit.gram)
    is_used = (powers > 1e-4 * matrix.count**0.5) & (np.arange(len(powers)) >= len(powers) - MOST_PARTIALLED)
    directions, explained = turn[:, is_used] / np.sqrt(powers[is_used]), np.zeros(len(matrix.columns.factors))
    yield
    for part in parts(directions.shape[1], LANES):
        x = np.zeros((len(explained), LANES))
        x[fit.places, : part.stop - part.start] = directions[:, part]
        u = (yield from matrix.values(x)).rest * matrix.has_step[:, None]
        explained += np.square((yield from matrix.centred_products(u))).sum(axis=1)
    return explained


def find_change(matrix: Matrix, errors: Floats, least: float = CHANGE_BAR) -> Work[int]:
    """The row of the matrix's part of the buffer from which the errors differ beyond doubt, or 0.

    The columns that tell old rows from recent ones best, and the errors' mean, each get a test at every row.
    """
    ages = 1 - matrix.order / matrix.count
    is_recent = (ages[:, None] <= WINDOWS) & matrix.has_step[:, None]
    u = is_recent * errors.astype(np.float32)[:, None]
    sums = yield from matrix.centred_products(u)
    variances = yield from matrix.centred_products(u * u, squared=True)
    shares = np.minimum(variances / variances[:, :1], 1)
    t = np.nan_to_num(abs(sums - shares * sums[:, :1]) / np.sqrt(variances * (1.01 - shares)), posinf=0)
    t[~matrix.columns.is_met] = 0
    x = np.zeros((len(t), LANES))
    x[t.argmax(axis=0), np.arange(LANES)] = 1
    rows = (yield from matrix.values(x)).rest
    rows[:, 0] = 1
    rows *= matrix.has_step[:, None]
    times, best = matrix.order // RUN, (max(bar(len(t)) + 1, least), 0)
    for column in rows.T:
        sizes, scores = (np.bincount(times, column * other).astype(float) for other in (column, errors))
        best = max(best, _best_split(sizes, scores))
        yield
    return min(best[1] * RUN, matrix.count - 2)


def _best_split(sizes: Floats, scores: Floats) -> tuple[float, int]:
    """The t statistic of the difference between the runs up to one and those after it, and the run to go on from."""
    if len(sizes) < FEWEST_RUNS or not sizes.any():
        return 0.0, 0
    terms = np.cumsum([sizes, scores, sizes**2, sizes * scores, scores**2], axis=1)
    # Before each split and after it, the scores are about a slope times the sizes.
    size, score, size_squares, products, squares = np.stack([terms, terms[:, -1:] - terms], axis=1)[..., :-1]
    slopes = score / size
    residuals = np.maximum(squares - 2 * slopes * products + slopes**2 * size_squares, 0)
    pooled = residuals.sum(axis=0) / size.prod(axis=0)  # in a lull between rare rewards, a side's own errors mislead
    own = (residuals / size**2).sum(axis=0)
    is_sound = (size**2 > 3 * size_squares).all(axis=0)  # each side is worth over three runs
    rough, t = (
        np.nan_to_num(abs(slopes[1] - slopes[0]) / np.sqrt(variance), posinf=0) * is_sound
        for variance in (pooled, np.maximum(pooled, own))
    )
    freedom = max(int(np.count_nonzero(sizes)) - 2, 0)  # a rare column's few runs may agree by chance
    return float(as_normal(t.max(), freedom)), int(np.argmax(rough * (t > 0.5 * t.max()))) + 2
