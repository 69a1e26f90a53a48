"""Blending the lanes by how they predict rows that they were not fitted to.

The lanes' moves from the base are the features of a small LSTD(1), whose solution is the blend nearest to the true
values. That is noisy, so the blend leaves what is expected beforehand only as far as its gain is beyond luck.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from tdserve.learning.default.buffered import passes
from tdserve.learning.default.buffered.lanes import LIGHT, RECENT, returns
from tdserve.learning.default.buffered.operators import Matrix, Values
from tdserve.learning.default.buffered.passes import Singles
from tdserve.learning.default.buffered.work import Work, parts
from tdserve.learning.kernels.jit import LANES, Floats

# The evidence is a matrix for each of these. With m the lanes' moves and z their trace, they sum: m m^T; z times how
# much each lane lessens rho delta; z z^T (rho delta)^2; and, in rows of TOTALS, the rest.
MOVES, SLOPES, NOISE, TOTALS = range(4)
GAINS = 0  # z times the base's rho delta
RETURN_ERRORS, TD_ERRORS = 1, 2  # each lane's u^2 and (rho delta)^2
BASE_RETURN_ERRORS, BASE_TD_ERRORS = (3, 0), (3, 1)
SHAPE = (TOTALS + 1, LANES, LANES)
KEEP = 0.25  # of earlier evidence, which is about earlier lanes
VETO = 4.0  # a lane whose returns err by this many times the best's, in square, has blown up
BLOWN_UP = 1e4  # times the base's squared TD errors
MARGIN = 2.5  # standard errors by which a blend must gain
BASE_MARGIN = 4.0  # the same against a base that holds earlier rows, since what it loses does not come back
EXACT = 0.1  # of the blend's squared TD errors. Fitting noise to twice as many rows as weights leaves a half
PART_ROWS = 4096


def weigh(matrix: Matrix, x: Floats, base: Floats, rewards: Floats, unseen_from: int) -> Work[Floats]:
    """The evidence of the steps that led to the buffer's rows from `unseen_from` on."""
    size = max(abs(rewards).max(), abs(base).max(), abs(x).max(), 1e-200)
    unseen = np.flatnonzero(matrix.following >= unseen_from - matrix.first)
    moves = yield from matrix.values(x / size)
    of_base = yield from matrix.values(np.repeat(base / size, LANES, axis=1))
    yield
    paid = (rewards / size).astype(np.float32)
    wholes = Values(moves.level + of_base.level, moves.rest + of_base.rest)
    base_values = of_base.rest[:, 0] + of_base.level[0] * matrix.present
    yield
    return_errors, base_return_errors = _returns(matrix, wholes, paid, 1.0), _returns(matrix, of_base, paid, 1.0)[:, 0]
    yield
    evidence, trace = np.zeros(SHAPE), np.zeros(LANES)
    totals = evidence[TOTALS]
    for part in parts(len(unseen), PART_ROWS):
        rows = unseen[part]
        following = (rows + 1) % matrix.count
        rho, g, _ = matrix.steps.take(rows, axis=0).T.astype(float)
        move, next_move = (
            moves.rest.take(at, axis=0) + np.outer(matrix.present[at], moves.level) for at in (rows, following)
        )
        base_error = rho * (rewards[rows] / size + g * base_values[following] - base_values[rows])
        lessened = rho[:, None] * (move - g[:, None] * next_move)
        errors = base_error[:, None] - lessened
        traces, decays = np.vstack([trace, move]), np.r_[1.0, g * np.minimum(rho, 1)]
        passes.to_traces(decays, traces)
        traces, trace = traces[1:], decays[-1] * traces[-1]
        squared_returns = np.square(return_errors.take(rows, axis=0), dtype=float).sum(axis=0)
        noise = traces * errors[:, [np.argmin(squared_returns)]]  # not by the least TD errors, which flat values have
        move *= (rho + g > 0)[:, None]
        evidence[MOVES] += move.T @ move
        evidence[SLOPES] += traces.T @ lessened
        evidence[NOISE] += noise.T @ noise
        totals[GAINS] += base_error @ traces
        totals[RETURN_ERRORS] += squared_returns
        totals[TD_ERRORS] += np.einsum("tl,tl->l", errors, errors)
        totals[BASE_RETURN_ERRORS] += np.square(base_return_errors[rows], dtype=float).sum()
        totals[BASE_TD_ERRORS] += base_error @ base_error
        yield
    evidence[NOISE] = np.sqrt(abs(evidence[NOISE])) * np.sign(evidence[NOISE])
    return evidence * min(float(size), 1e120) ** 2  # beyond that, only the proportions are kept


def blown_up(evidence: Floats) -> NDArray[np.bool_]:
    """The lanes that are so far out that refining had better start from the base."""
    totals = evidence[TOTALS]
    return np.asarray(totals[TD_ERRORS] > BLOWN_UP * totals[BASE_TD_ERRORS] + 1e-6 * evidence[MOVES].diagonal())


def pooled(earlier: Floats, evidence: Floats, *, is_ample: bool) -> Floats:
    """Against ample new evidence, no lane's earlier errors outweigh its new ones. An early blow-up would, for ever."""
    old, new = earlier[TOTALS, RETURN_ERRORS], evidence[TOTALS, RETURN_ERRORS]
    if is_ample and (is_stale := KEEP * old > new).any():
        earlier = earlier * (new[is_stale] / old[is_stale]).min() / KEEP
    both = KEEP * earlier + evidence
    size = max(abs(both[NOISE]).max(), abs(earlier[NOISE]).max(), 1e-300)
    noise = KEEP**2 * _noise(earlier / size) + _noise(evidence / size)
    both[NOISE] = size * np.sqrt(abs(noise)) * np.sign(noise)
    return both


def blend(evidence: Floats, expected: Floats, *, with_recent: bool, with_base: bool) -> Floats:
    """Each lane's share. What they leave is the base's."""
    if not evidence[MOVES].any():
        return expected
    evidence = evidence / evidence[MOVES].max()
    allowed = _allowed(evidence, with_recent=with_recent, with_base=with_base)
    best = _nearest_blend(evidence, allowed)
    if (expected[~allowed[:LANES]] > 0).any() or (expected.sum() < 1 - 1e-9 and not allowed[LANES]):
        return best
    gain, _, noise = _test(evidence, expected, best)
    bar = noise * (BASE_MARGIN if with_base else MARGIN)
    return expected + (best - expected) * (1 - (bar / gain) ** 2 if gain > bar else 0.0)


def shows_change(evidence: Floats, *, with_base: bool) -> bool:
    """Whether the recent rows tell more than all of them, beyond doubt."""
    if not evidence[MOVES].any() or np.argmin(evidence[TOTALS, RETURN_ERRORS]) != RECENT:
        return False
    evidence = evidence / evidence[MOVES].max()
    steady, best = (
        _nearest_blend(evidence, _allowed(evidence, with_recent=w, with_base=with_base)) for w in (False, True)
    )
    gain, cost, noise = _test(evidence, steady, best)
    return bool(best[RECENT] > 0.5 and gain > BASE_MARGIN * noise and cost > 1e-8)  # less is only rounding


def prefer_exact(matrix: Matrix, x: Floats, base: Floats, rewards: Floats, mix: Floats) -> Work[Floats]:
    """The blend, unless a light ridge fits the rows far better, although they outnumber its weights.

    Then there is no noise to fear. A heavy ridge that does so has only made the values flat.
    """
    if np.count_nonzero(matrix.steps[:, passes.RATIO]) < 2 * np.count_nonzero(matrix.columns.is_met):
        return mix
    rivals = base + x
    rivals[:, RECENT] = base[:, 0] + x @ mix
    errors = yield from td_errors(matrix, rivals, rewards)
    yield
    squares = np.einsum("tl,tl->l", errors, errors)
    best = int(np.argmin(squares[:LIGHT]))
    return np.eye(LANES)[best] if squares[best] < EXACT * squares[RECENT] else mix


def td_errors(matrix: Matrix, x: Floats, rewards: Floats) -> Work[Singles]:
    """Each lane's rho delta, in some unit."""
    size = max(abs(rewards).max(), x.max(), -x.min(), 1e-200)
    yield
    values = yield from matrix.values(x / size)
    return _returns(matrix, values, (rewards / size).astype(np.float32), 0.0)


def _returns(matrix: Matrix, values: Values, rewards: Singles, trace: float) -> Singles:
    """With one trace decay for all lanes, and all rows alike."""
    settings = np.ones((passes.NEW + 1, LANES), np.float32)
    settings[passes.TRACE] = trace
    return returns(matrix, values, rewards, np.zeros(matrix.count, np.uint8), settings)


def _allowed(evidence: Floats, *, with_recent: bool, with_base: bool) -> NDArray[np.bool_]:
    """Each lane, and then the base."""
    errors = np.r_[evidence[TOTALS, RETURN_ERRORS], evidence[TOTALS][BASE_RETURN_ERRORS] if with_base else np.inf]
    errors[RECENT] = errors[RECENT] if with_recent else np.inf
    return np.asarray(errors <= VETO * errors[:LANES].min())


def _noise(evidence: Floats) -> Floats:
    """It is kept as a signed root, so that all the evidence has one unit, and none of it overflows."""
    return np.asarray(evidence[NOISE] * abs(evidence[NOISE]))


def _test(evidence: Floats, held: Floats, rival: Floats) -> tuple[float, float, float]:
    """Going a share s of the way lessens the squared error by 2 s gain - s^2 cost. Last is gain's standard error."""
    way = rival - held
    gain = way @ (evidence[TOTALS, GAINS] - evidence[SLOPES] @ held)
    return gain, abs(way @ evidence[SLOPES] @ way), float(abs(way @ _noise(evidence) @ way)) ** 0.5


def _nearest_blend(evidence: Floats, allowed: NDArray[np.bool_]) -> Floats:
    """Solve LSTD on the moves, and take the nearest convex blend of the lanes and the base that are allowed."""
    lanes = np.flatnonzero(allowed[:LANES])
    among = np.ix_(lanes, lanes)
    powers, turn = np.linalg.eigh(evidence[MOVES][among])
    kept = powers > 1e-12 * max(powers[-1], 1e-200)
    mix = np.zeros(LANES + 1)
    if not kept.any():
        mix[lanes] = 1 / len(lanes)
        return mix[:LANES]
    powers, turn = powers[kept], turn[:, kept]
    white = turn / np.sqrt(powers)
    slopes, gains = white.T @ evidence[SLOPES][among] @ white, white.T @ evidence[TOTALS, GAINS, lanes]
    target = np.linalg.lstsq(slopes, gains, rcond=1e-6)[0]
    places = np.column_stack([(turn * np.sqrt(powers)).T, np.zeros(len(powers))])[:, : allowed.sum()]
    apart = places - target[:, None]
    apart /= np.linalg.norm(apart, axis=0).min() + 1e-7 * powers[-1] ** 0.5
    system = np.vstack([apart, 1e-3 * np.eye(allowed.sum()), np.ones(allowed.sum())])
    mix[allowed] = nnls(system, np.eye(len(system))[-1], maxiter=1000)[0]
    return mix[:LANES] / float(mix.sum())
