"""Scores predictions against what came. That takes the rows after each one, so they wait in a file until the log ends.

A pass from the last row backwards works out what came, and one forwards the baselines and errors. Both go by the real
readings alone: a straight line stands for those that are missing or glitches. A jump or hole cuts the log, and past a
cut, as past the end, the last value is held.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.kernels.jit import INT, OUT_MATRICES, OUT_MATRIX, VECTOR, Floats, inlined, kernel
from tdserve.learning.signals.records import array_of
from tdserve.learning.signals.screening.records import AFTER_GLITCH, CODE, DOUBTED, JUMP, MISSING, USED

BLOCK_CELLS = 2**17
CUT_SHORT = 1e-3  # a row is scored if no more than this share of its future is cut off
FEWEST_UNCUT = 0.1  # if a smaller share of the rows is left by that, those near cuts are scored too
CURVE_POINTS, CLOSE_UP_ROWS = 2000, 500
DECAYS = (0.5, 0.8, 0.95, 0.99)  # of the moving averages among the baselines

# What is kept of each row and target. CUT marks a cut before the row. The backward pass empties VALUE unless it is
# real, and fills in ROOM, the rows up to the next cut. Then come each gamma's prediction and outcome.
VALUE, STATUS, CUT, ROOM, PREDICTION, OUTCOME = range(6)
# Where the backward pass is, for each target: the next real value, the rows to it, its room, the status that settles
# readings in doubt, and whether a cut lies between. Then each gamma's outcome at that value.
NEXT, GAP, NEXT_ROOM, VERDICT, IS_CUT, NEXT_OUTCOME = range(6)
# Where the forward pass is: the rows so far, then the baselines.
SEEN, PERSISTENCE, RUNNING_MEAN, AVERAGES = range(4)
BASELINES = AVERAGES + len(DECAYS)
COUNT, OWN = BASELINES, SEEN  # the sums of squared errors lie as the baselines do, with these besides


@dataclass(frozen=True)
class Errors:
    """Root mean squares."""

    prediction: float
    persistence: float
    running_mean: float
    moving_averages: dict[float, float]  # by decay


@dataclass(frozen=True)
class Score:
    """Of one target at one gamma."""

    target: int  # its place among the targets
    gamma: float
    scored: range  # counted from 0
    errors: Errors | None  # None if none of those rows has a measurement
    too_short: bool  # whether the log's end cuts off a notable part of the scored rows' future
    near_cuts: bool  # whether rows were scored whose future a jump or hole cuts off


@inlined
def _look_ahead(cell: Floats, ahead: Floats, gammas: Floats) -> None:
    """Work out what came after a real value."""
    value, goes_on = cell[VALUE], not (ahead[IS_CUT] or math.isnan(ahead[NEXT]))
    cell[ROOM] = ahead[NEXT_ROOM] + ahead[GAP] if goes_on else math.inf if math.isnan(ahead[NEXT]) else 0.0
    for at, gamma in enumerate(gammas):
        outcome = ahead[NEXT_OUTCOME + at] if goes_on else value
        for rows_back in range(int(ahead[GAP]) if goes_on else 0):
            between = ahead[NEXT] + (value - ahead[NEXT]) * rows_back / ahead[GAP]
            outcome = between + gamma * (outcome - between)
        cell[OUTCOME + 2 * at] = ahead[NEXT_OUTCOME + at] = outcome
    ahead[NEXT], ahead[NEXT_ROOM], ahead[GAP], ahead[IS_CUT] = value, cell[ROOM], 0.0, 0.0


@kernel(OUT_MATRICES, OUT_MATRIX, VECTOR)
def _backward(block: Floats, aheads: Floats, gammas: Floats) -> None:
    for row in range(len(block) - 1, -1, -1):
        for target in range(len(aheads)):
            cell, ahead = block[row, target], aheads[target]
            status = cell[STATUS]
            ahead[GAP] += 1
            if MISSING <= status <= CODE or (status == DOUBTED and ahead[VERDICT] == AFTER_GLITCH):
                cell[VALUE] = math.nan
            elif status == DOUBTED and ahead[VERDICT] == JUMP:  # it came with this one, which could not know
                ahead[VERDICT], cell[VALUE], cell[CUT] = AFTER_GLITCH, math.nan, 1.0
            else:
                ahead[IS_CUT] = ahead[IS_CUT] or ahead[VERDICT] == JUMP  # the jump came with no doubt
                ahead[VERDICT] = USED if status == DOUBTED else status
                _look_ahead(cell, ahead, gammas)
            ahead[IS_CUT] = ahead[IS_CUT] or cell[CUT]


@kernel(OUT_MATRICES, INT, OUT_MATRIX, OUT_MATRIX, array_of(np.float64, 4))
def _forward(block: Floats, first_row: int, baselines: Floats, bounds: Floats, squares: Floats) -> None:
    """`bounds` has each gamma's first scored row, its end and the room needed. `squares` parts rows by that room."""
    for row in range(len(block)):
        for target in range(len(baselines)):
            cell, kept = block[row, target], baselines[target]
            value = kept[PERSISTENCE] if math.isnan(cell[VALUE]) else cell[VALUE]
            if math.isnan(value):
                continue
            kept[SEEN] += 1
            shift = value - kept[PERSISTENCE] if kept[SEEN] > 1 and (cell[STATUS] == JUMP or cell[CUT]) else 0.0
            kept[PERSISTENCE] = value
            for at in range(RUNNING_MEAN, BASELINES):
                share = 1 / kept[SEEN] if at == RUNNING_MEAN or kept[SEEN] == 1 else 1 - DECAYS[at - AVERAGES]
                kept[at] += shift + share * (value - kept[at] - shift)
            for at in range(0 if math.isnan(cell[VALUE]) else len(bounds)):
                if bounds[at, 0] <= first_row + row < bounds[at, 1]:
                    sums, outcome = squares[target, at, int(cell[ROOM] < bounds[at, 2])], cell[OUTCOME + 2 * at]
                    sums[OWN] += (cell[PREDICTION + 2 * at] - outcome) ** 2
                    sums[COUNT] += 1
                    for baseline in range(PERSISTENCE, BASELINES):
                        sums[baseline] += (kept[baseline] - outcome) ** 2


class Scorer:
    def __init__(self, targets: int, gammas: Sequence[float], scratch: BinaryIO) -> None:
        self._gammas, self._scratch = np.array(gammas, dtype=np.float64), scratch
        self._row_shape = targets, PREDICTION + 2 * len(gammas)
        self._block_rows = BLOCK_CELLS // math.prod(self._row_shape) + 1
        self.rows = 0

    def add(
        self, values: Floats, statuses: NDArray[np.int8], after_hole: NDArray[np.bool_], predictions: Floats
    ) -> None:
        """Predictions are by row, target and gamma."""
        block = np.zeros((len(values), *self._row_shape))
        block[..., VALUE], block[..., STATUS], block[..., CUT] = values, statuses, after_hole[:, None]
        block[..., PREDICTION::2] = predictions
        self._scratch.write(block.data)
        self.rows += len(values)

    def finish(self) -> list[Score]:
        """Score the second half. The scores are by target, then gamma."""
        targets, gammas = self._row_shape[0], self._gammas.tolist()
        aheads = np.zeros((targets, NEXT_OUTCOME + len(gammas)))
        aheads[:, NEXT], aheads[:, VERDICT] = np.nan, AFTER_GLITCH
        for start, block in self._blocks(backwards=True):
            _backward(block, aheads, self._gammas)
            self._scratch.seek(start * block[0].nbytes)
            self._scratch.write(block.data)

        reaches = [math.ceil(math.log(CUT_SHORT, gamma)) if gamma else 1 for gamma in gammas]
        scored = [range(self.rows // 2, self.rows - max(1, min(reach, self.rows // 4))) for reach in reaches]
        bounds = np.array([(rows.start, rows.stop, reach) for rows, reach in zip(scored, reaches, strict=True)], float)
        baselines, squares = np.zeros((targets, BASELINES)), np.zeros((targets, len(gammas), 2, BASELINES + 1))
        baselines[:, PERSISTENCE] = np.nan
        for start, block in self._blocks():
            _forward(block, start, baselines, bounds, squares)
        return [
            self._score(target, gamma, rows, *squares[target, at])
            for target in range(targets)
            for at, (gamma, rows) in enumerate(zip(gammas, scored, strict=True))
        ]

    def curves(self, score: Score) -> tuple[Floats, Floats]:
        """Evenly spaced real rows, and the last scored ones. Each has its row, value, prediction and outcome."""
        at = 2 * self._gammas.tolist().index(score.gamma)
        stride, overview, close_up = math.ceil(self.rows / CURVE_POINTS), [], []
        for start, block in self._blocks():
            rows = np.arange(start, start + len(block))
            curve = np.column_stack([rows + 1, block[:, score.target, [VALUE, PREDICTION + at, OUTCOME + at]]])
            real = ~np.isnan(curve[:, 1])
            overview.append(curve[real][::stride].copy())
            last = max(score.scored.start, score.scored.stop - CLOSE_UP_ROWS)
            close_up.append(curve[real & (rows >= last) & (rows < score.scored.stop)])
        return np.vstack(overview), np.vstack(close_up)

    def _score(self, target: int, gamma: float, scored: range, uncut: Floats, cut: Floats) -> Score:
        near_cuts = bool(uncut[COUNT] < FEWEST_UNCUT * (uncut[COUNT] + cut[COUNT]))
        sums, errors = uncut + cut if near_cuts else uncut, None
        if sums[COUNT]:
            own, persistence, running_mean, *averages = np.sqrt(sums[:COUNT] / sums[COUNT]).tolist()
            errors = Errors(own, persistence, running_mean, dict(zip(DECAYS, averages, strict=True)))
        return Score(target, gamma, scored, errors, gamma ** (self.rows - scored.stop) > 0.1, near_cuts)

    def _blocks(self, backwards: bool = False) -> Iterator[tuple[int, Floats]]:
        row_bytes = 8 * math.prod(self._row_shape)
        for start in range(0, self.rows, self._block_rows)[:: -1 if backwards else 1]:
            self._scratch.seek(start * row_bytes)
            data = bytearray(self._scratch.read(self._block_rows * row_bytes))
            yield start, np.frombuffer(data).reshape(-1, *self._row_shape)
