"""What the session made of the log's odd readings, noted with their lines."""

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.signals.model import Screened
from tdserve.learning.signals.screening.habits import USUAL_CHANGES
from tdserve.learning.signals.screening.records import AFTER_GLITCH, CODE, DOUBTED, JUMP, LONGEST_OPENING, MISSING, USED
from tdserve.learning.signals.stages import AFTER_HOLE
from tdserve.replay.reading.log import Chunk, Log
from tdserve_client.batch import Floats

FEWEST_KNOWN, HINDSIGHT = 12, 50  # readings by which the first few are judged


def mark_opening_glitches(values: Floats, statuses: NDArray[np.int8]) -> None:
    """The session learns nothing from a signal's first changes, but only hindsight tells the glitches among them."""
    for column, status in zip(values.T, statuses.T, strict=True):
        rows = np.flatnonzero(status == USED)[:HINDSIGHT]
        if len(rows) < FEWEST_KNOWN:
            continue
        distances = np.abs(column[rows] - np.median(column[rows]))
        if np.median(distances):  # or it mostly rests, and its spikes may be real
            farthest_real = np.sort(distances)[-3]
            glitches = np.flatnonzero(distances[: LONGEST_OPENING + 1] > USUAL_CHANGES * farthest_real)
            status[rows[glitches + 1]] = AFTER_GLITCH
            status[rows[glitches]] = DOUBTED


class Findings:
    def __init__(self, log: Log) -> None:
        self._notes, self._labels = log.notes, [signal.label for signal in log.signals]
        self._doubted: list[list[int]] = [[] for _ in log.signals]  # the lines that wait for a verdict

    def add(self, chunk: Chunk, screened: Screened) -> None:
        holes = chunk.lines[screened.links == AFTER_HOLE].min(axis=1)
        self._notes.add_each("A hole in time, which nothing was learned or scored across, ends here", holes.tolist())
        unusual = screened.statuses.max(axis=0) > MISSING
        for signal, doubted in enumerate(self._doubted):
            if unusual[signal] or doubted:
                statuses, lines = screened.statuses[:, signal], chunk.lines[:, signal]
                for code in np.unique(chunk.values[statuses == CODE, signal]).tolist():
                    coded = lines[(statuses == CODE) & (chunk.values[:, signal] == code)]
                    what = f"{code:.10g} in {self._labels[signal]} is a code for a missing value"
                    self._notes.add(what, int(coded[0]), len(coded))
                read = (statuses != MISSING) & (statuses != CODE)
                for status, line in zip(statuses[read].tolist(), lines[read].tolist(), strict=True):
                    if status != USED or doubted:
                        self._settle(signal, status, line)

    def finish(self) -> None:
        for signal in range(len(self._doubted)):
            self._settle(signal, AFTER_GLITCH, 0)

    def _settle(self, signal: int, status: int, line: int) -> None:
        doubted, label = self._doubted[signal], self._labels[signal]
        if status == DOUBTED:
            doubted.append(line)
            return
        if status == JUMP:  # it came with the last reading in doubt, if there is one
            what = f"A reset or jump in {label}, which nothing was learned or scored across"
            self._notes.add_each(what, [doubted.pop() if doubted else line])
        if status != USED:
            self._notes.add_each(f"A glitch in {label} was set aside", doubted)
        doubted.clear()
