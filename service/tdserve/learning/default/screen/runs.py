"""Runs of wild values. One that lasts is a change, and no burst of glitches."""

from typing import Any, NamedTuple

import numpy as np

from tdserve.learning.kernels.jit import Floats

LASTING = 320  # wild transitions in a run: longer than most outages, and a short wait for a change
LEAK = 0.1  # each tame transition makes up for this much of a wild one, so that anything commoner adds up
PATIENCE = 1 / 3  # no wait is longer than this share of the transitions before it. It is more than hindsight trims

STRIKES, START, LATEST = range(3)  # of a run: its wild transitions less the leak; when the first and the last came
RUN_FIELDS = 3


class Clock(NamedTuple):
    now: float  # transitions taken so far
    reviewed: float  # those judged in hindsight, which is more while they are learned again

    def patience(self, most: int, start: Any) -> Any:
        """How many transitions to wait on something that began at `start`."""
        return np.clip(PATIENCE * np.maximum(start, self.reviewed), 1, most)


def strike(runs: Floats, now: float) -> None:
    """Add a wild transition to a run, or to a column of them each."""
    left = np.maximum(runs[STRIKES] - LEAK * (now - runs[LATEST] - 1), 0) * (runs[STRIKES] > 0)
    runs[START] = np.where(left > 0, runs[START], now)
    runs[STRIKES], runs[LATEST] = left + 1, now
