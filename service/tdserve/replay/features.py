"""The features of each row, in groups that learners combine."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from tdserve.learning.kernels.jit import Floats
from tdserve.replay.log import Chunk
from tdserve.replay.series import Hold, Signals
from tdserve.replay.times import DAY

TARGET_DECAYS = (0.5, 0.8, 0.95, 0.99)
INPUT_DECAYS = (0.8, 0.95)
WEEK = 7 * DAY
YEAR = 365.2425 * DAY
HARMONICS = 4
CALENDAR_SLOTS = {DAY: 48, WEEK: 168}

Rows: TypeAlias = Floats | sparse.csr_array
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Group:
    """Features for each row of a chunk, and whether by that row the log has shown enough to predict from them."""

    rows: Rows
    ready: Flags | bool = True


class Features:
    def __init__(self) -> None:
        self.target = Signals(TARGET_DECAYS)
        self._inputs = Signals(INPUT_DECAYS)
        self._an_input_changed = False
        self._numeric: Flags | None = None  # the inputs with a number in the first row
        self._hold_time = Hold()
        self._earliest = np.nan

    def advance(self, chunk: Chunk) -> dict[str, Group]:
        """The groups that this log has, by name."""
        self.target.advance(chunk.target)
        groups = {
            "recent": Group(np.column_stack(self.target.above_averages[:-1])),
            "level": Group(
                np.column_stack([np.ones(len(chunk.target)), self.target.above_mean, self.target.above_averages[-1]])
            ),
        }
        if chunk.inputs.size:
            groups |= self._input_groups(chunk.inputs)
        if chunk.seconds is not None:
            groups |= self._time_groups(chunk.seconds)
        return groups

    def _input_groups(self, inputs: Floats) -> dict[str, Group]:
        self._inputs.advance(inputs)
        changed = np.logical_or.accumulate(self._inputs.changes.any(axis=1)) | self._an_input_changed
        self._an_input_changed = bool(changed[-1])
        blocks = [self._inputs.above_mean, *self._inputs.above_averages]
        groups = {"inputs": Group(np.hstack(blocks), changed)}
        # A sparse learner's threshold grows with its width, so it gets no column that may be text.
        if self._numeric is None:
            self._numeric = ~np.isnan(inputs[0])
        if self._numeric.any():
            groups["numeric inputs"] = Group(np.hstack([block[:, self._numeric] for block in blocks]), changed)
        return groups

    def _time_groups(self, seconds: Floats) -> dict[str, Group]:
        seconds = self._hold_time(seconds)
        earliest = np.fmin(np.fmin.accumulate(seconds), self._earliest)
        self._earliest = earliest[-1]
        # Before one full turn a clock can only extrapolate. The extra tenth lets the weights take that turn in.
        turned = (seconds - earliest) / 1.1
        seconds = np.nan_to_num(seconds)
        return {
            "day": Group(_waves(seconds, DAY), turned > DAY),
            "week": Group(_calendar(seconds), turned > WEEK),
            "year": Group(_waves(seconds, YEAR), turned > YEAR),
        }


def joined(groups: list[Group]) -> Rows:
    blocks = [group.rows for group in groups]
    if all(isinstance(block, np.ndarray) for block in blocks):
        return np.hstack(blocks)
    return sparse.hstack([sparse.csr_array(block) for block in blocks], format="csr")


def _waves(seconds: Floats, period: float) -> Floats:
    angles = np.outer(seconds % period * (2 * np.pi / period), np.arange(1, HARMONICS + 1))
    # Rounded, so that a log sampled once a period has zeros here and not noise that a fit would scale up.
    return np.hstack([np.sin(angles), np.cos(angles)]).round(12)


def _calendar(seconds: Floats) -> sparse.csr_array:
    """Slots of the day and of the week. A time is shared between the two slots on either side of it."""
    indices, values, width = [], [], 0
    for period, slots in CALENDAR_SLOTS.items():
        slot, past = np.divmod(seconds % period, period / slots)
        share = past / (period / slots)
        indices += [width + slot % slots, width + (slot + 1) % slots]
        values += [1 - share, share]
        width += slots
    starts = np.arange(len(seconds) + 1, dtype=np.int32) * len(indices)
    columns = np.column_stack(indices).astype(np.int32)
    return sparse.csr_array((np.column_stack(values).ravel(), columns.ravel(), starts), shape=(len(seconds), width))
