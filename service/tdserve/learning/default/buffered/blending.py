"""Weights as a base plus a blend of lanes, which are judged on the rows since the last solve and then refined."""

import numpy as np

from tdserve.learning.default.buffered import judge, lanes, schedule, scores
from tdserve.learning.default.buffered.lanes import RECENT
from tdserve.learning.default.buffered.memory import Memory
from tdserve.learning.default.buffered.operators import Matrix
from tdserve.learning.default.buffered.refit import Refit, Weights
from tdserve.learning.default.buffered.schedule import BEHIND, FEWEST_DROPPED, FIRST, ONSET, SINCE, SOLVED
from tdserve.learning.default.buffered.work import Work
from tdserve.learning.kernels.jit import LANES, Floats

SLIGHT = 0.25  # of the weights' spread: a typical weight below this would mend little, and leave no weight at zero
FADING = 1 / 3  # of a buffer's worth, lost at each: later buffers start from a better base, and so count for more
# The older rows' weight in all, against the recent ones', so that states not seen since keep a value. After an alarm
# they have none: the values that they keep would hold back all the others.
OLD_SHARE = 0.03
AMPLE = 0.1  # the share of the rows that must be new to overrule earlier evidence: a few may be a lull
PLENTY = 16  # rows for each feature
PLAIN_BAR = 8.0  # the t statistic of a change that the judge has not seen. Poor features on a slow walk reach 7
ON_POLICY = 0.9  # of the reach of traces
LEAST_SHARE = 1e-3  # of the lanes against the base, which is then worth a thousand buffers


def fit(refit: Refit, kept: Memory) -> Work[Weights]:
    marks = kept.marks
    matrix = yield from refit.matrix(kept)
    x, base = yield from _in_columns(matrix, kept)
    fresh = yield from judge.weigh(matrix, x, base, matrix.rewards(kept.reward), marks[SOLVED])
    is_ample = refit.rows - marks[SOLVED] >= AMPLE * matrix.count
    kept.evidence[:] = judge.pooled(kept.evidence, fresh, is_ample=is_ample)
    by_rows = matrix.count / (matrix.count + marks[BEHIND])
    has_old_rows = marks[SINCE] > marks[FIRST] + FEWEST_DROPPED
    mix = judge.blend(kept.evidence, by_rows * kept.expected, with_recent=has_old_rows, with_base=marks[BEHIND] > 0)
    yield
    if has_old_rows and (yield from _has_changed(matrix, kept, fresh, x, base)):
        if marks[SINCE] != marks[ONSET]:  # the recent lane knows something of the older rows
            kept.base = yield from _weights(matrix, kept, x[:, RECENT]).write(np.empty(len(kept.base)))
        kept.follow_change(marks[SINCE], refit.transitions)
        _start_again(kept, mix)
        matrix = yield from refit.matrix(kept)
        (x, base), mix = (yield from _in_columns(matrix, kept)), kept.expected

    x[:, judge.blown_up(fresh)] = 0
    if marks[ONSET] > marks[SINCE]:  # the recent lane starts again
        x[:, RECENT] = 0
    marks[SINCE] = schedule.recent_rows(marks, refit.rows)
    favourite = int(np.argmax(kept.expected if marks[ONSET] else mix[:RECENT] + 0.01 * kept.expected[:RECENT]))
    system = lanes.System(
        matrix, marks[SINCE], 0.0 if marks[ONSET] else OLD_SHARE, favourite, refit.task.settings.trace_decay
    )
    yield from system.prepare()
    x = yield from system.refine(x, base, matrix.rewards(kept.reward), thorough=refit.for_read)
    if onset := (yield from _plain_change(matrix, kept, x, base)):
        kept.follow_change(matrix.first + onset, refit.transitions)
        _start_again(kept, mix)
        return (yield from fit(refit, kept))
    mix = yield from judge.prefer_exact(matrix, x, base, matrix.rewards(kept.reward), mix)
    weights = _weights(matrix, kept, x @ mix)
    yield
    if refit.closing:
        share = max(mix.sum(), LEAST_SHARE)
        marks[BEHIND] = matrix.count * (1 / share - FADING * (1 - share))
        _start_again(kept, mix)
    elif not refit.for_read:
        kept.features, (kept.lanes, kept.elsewhere[:]) = matrix.columns.features, matrix.columns.to_weights(x)
    return weights


def _has_changed(matrix: Matrix, kept: Memory, evidence: Floats, x: Floats, base: Floats) -> Work[bool]:
    """Off-policy the judge favours flat values, as few rows give, so the TD errors must bear it out themselves."""
    if not judge.shows_change(evidence, with_base=kept.marks[BEHIND] > 0):
        return False
    return lanes.reach(matrix) > ON_POLICY or (yield from _onset(matrix, kept, x, base, scores.CHANGE_BAR)) > 0


def _plain_change(matrix: Matrix, kept: Memory, x: Floats, base: Floats) -> Work[int]:
    """Where the TD errors show a change, if the rows since then are plenty for a fresh fit; otherwise 0.

    The judge would take two more solves to see it, and only some changes raise the alarm that brings those forward.
    """
    plenty = max(PLENTY * int(np.count_nonzero(matrix.columns.is_met)), FEWEST_DROPPED)
    if matrix.count < plenty + FEWEST_DROPPED:
        return 0
    onset = yield from _onset(matrix, kept, x, base, PLAIN_BAR)
    return onset if FEWEST_DROPPED <= onset <= matrix.count - plenty else 0


def _onset(matrix: Matrix, kept: Memory, x: Floats, base: Floats, bar: float) -> Work[int]:
    errors = yield from judge.td_errors(matrix, base + x, matrix.rewards(kept.reward))
    return (yield from scores.find_change(matrix, errors[:, lanes.PLAIN].astype(float), bar))


def _in_columns(matrix: Matrix, kept: Memory) -> Work[tuple[Floats, Floats]]:
    """The lanes and the base."""
    columns = matrix.columns
    weights = np.tile(kept.elsewhere, (len(columns.factors), 1))
    weights[columns.of_feature[kept.features]] = kept.lanes
    yield
    x = columns.from_weights(weights[1:])
    yield
    return x, columns.from_weights(kept.base[columns.features, None])


def _weights(matrix: Matrix, kept: Memory, x: Floats) -> Weights:
    features, (weights, elsewhere) = matrix.columns.features, matrix.columns.to_weights(x[:, None])
    if len(features) and abs(elsewhere[0]) < SLIGHT * weights.std():
        elsewhere[0] = 0
    return Weights(kept.base, elsewhere[0], features, kept.base[features] + weights[:, 0])


def _start_again(kept: Memory, mix: Floats) -> None:
    """What suited the rows that are given up is expected to suit the next."""
    kept.forget_lanes()
    steady = mix * (np.arange(LANES) != RECENT)
    if steady.sum() > LEAST_SHARE:
        kept.expected[:] = steady / steady.sum()
