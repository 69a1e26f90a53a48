"""Scores forecasts against what came. That takes the rows after each one, so they wait in a file until the log ends."""

import math
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from tdserve.learning.kernels.jit import Floats
from tdserve.replay.features import TARGET_DECAYS
from tdserve.replay.forecaster import Forecasts
from tdserve.replay.series import DecayingSum, Previous

BLOCK_ROWS = 2**14
CUT_SHORT = 1e-3  # a row is scored if the log's end cuts off no more than this share of its future
CURVE_POINTS = 2000
CLOSE_UP_ROWS = 500

_MEASURED, _PREDICTION, _PERSISTENCE = range(3)  # then the running mean and the moving averages
_COLUMNS = 4 + len(TARGET_DECAYS)


@dataclass(frozen=True)
class Errors:
    """Root mean squares."""

    prediction: float
    persistence: float
    running_mean: float
    moving_averages: dict[float, float]  # by decay


@dataclass(frozen=True)
class Score:
    rows: int
    scored: range  # counted from 0
    errors: Errors | None  # None if none of those rows has a measurement
    too_short: bool  # whether the log's end cuts off a notable part of the scored rows' future
    # For drawing, with the columns row (from 1), measurement, prediction and outcome:
    overview: Floats  # evenly spaced rows
    close_up: Floats  # the last scored rows


class Scorer:
    def __init__(self, gamma: float, scratch: BinaryIO) -> None:
        self._gamma = gamma
        self._scratch = scratch
        self.rows = 0

    def add(self, measured: Floats, forecasts: Forecasts) -> None:
        columns = [measured, forecasts.prediction, forecasts.persistence, forecasts.running_mean]
        self._scratch.write(np.column_stack(columns + forecasts.moving_averages).tobytes())
        self.rows += len(measured)

    def finish(self) -> Score:
        """Score the second half, from the last row backwards. Past the end, the target is taken to stay as it was."""
        reach = math.ceil(math.log(CUT_SHORT, self._gamma)) if self._gamma else 1
        scored = range(self.rows // 2, self.rows - max(1, min(reach, self.rows // 4)))
        stride = math.ceil(self.rows / CURVE_POINTS)
        following, changes_to_come = Previous(np.nan), DecayingSum(self._gamma)
        squares, count, overview, close_up = np.zeros(_COLUMNS - 1), 0, [], []
        for start in reversed(range(0, self.rows, BLOCK_ROWS)):
            block = self._block(start)[::-1]
            rows = np.arange(start, start + len(block))[::-1]
            held = block[:, _PERSISTENCE]
            outcome = held + changes_to_come(np.nan_to_num(following(held) - held))

            counted = (rows >= scored.start) & (rows < scored.stop) & ~np.isnan(block[:, _MEASURED])
            squares += np.square(block[counted, _PREDICTION:] - outcome[counted, None]).sum(axis=0)
            count += int(counted.sum())

            curve = np.column_stack([rows + 1, block[:, _MEASURED], block[:, _PREDICTION], outcome])
            overview.append(curve[rows % stride == 0])
            close_up.append(curve[(rows >= max(scored.start, scored.stop - CLOSE_UP_ROWS)) & (rows < scored.stop)])

        errors = None
        if count:
            prediction, persistence, running_mean, *averages = np.sqrt(squares / count).tolist()
            errors = Errors(prediction, persistence, running_mean, dict(zip(TARGET_DECAYS, averages, strict=True)))
        too_short = self._gamma ** (self.rows - scored.stop) > 0.1
        return Score(self.rows, scored, errors, too_short, np.vstack(overview)[::-1], np.vstack(close_up)[::-1])

    def _block(self, start: int) -> Floats:
        row_bytes = _COLUMNS * np.dtype(np.float64).itemsize
        self._scratch.seek(start * row_bytes)
        return np.frombuffer(self._scratch.read(BLOCK_ROWS * row_bytes)).reshape(-1, _COLUMNS)
