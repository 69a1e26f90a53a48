"""Turns a row for each sensor and time into a row for each time, with a column for each sensor."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.signals.settings import MAX_SIGNALS
from tdserve.replay.problems import Notes, refusal
from tdserve.replay.reading.clock import Clock
from tdserve.replay.reading.keys import NO_KEY
from tdserve.replay.reading.numbers import ColumnReader
from tdserve.replay.reading.table import Table
from tdserve_client.batch import Floats

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Pivoted:
    series: list[tuple[str, int]]  # for each new column: its sensor, and which of the file's values it has
    places: Integers  # the new column for each sensor and value, or -1
    rows: int
    # Of the file's rows, oldest first:
    new_rows: Integers
    sensors: Integers
    values: Floats
    seconds: Floats | None
    lines: Integers

    def part(self, start: int, stop: int) -> tuple[Floats, Floats | None, Integers]:
        """The values, times and lines of some new rows."""
        firsts = np.searchsorted(self.new_rows, np.arange(start, min(stop, self.rows) + 1))
        old = slice(firsts[0], firsts[-1])
        values = np.full((len(firsts) - 1, len(self.series) + 1), np.nan)  # the last column takes what has no place
        lines = np.repeat(self.lines[firsts[:-1], None], values.shape[1], axis=1)
        cells = self.new_rows[old, None] - start, self.places[self.sensors[old]]
        values[cells], lines[cells] = self.values[old], self.lines[old, None]
        return values[:, :-1], None if self.seconds is None else self.seconds[firsts[:-1]], lines[:, :-1]


def pivot(table: Table, clock: Clock, key: list[int], columns: list[int], notes: Notes) -> Pivoted:
    names, sensors, values, times, lines = _read(table, clock, key, columns, notes)
    if len(timeless := np.flatnonzero(np.isnan(times))):
        notes.add("No time, so the row was skipped", lines[timeless[0]], len(timeless))
    order = np.argsort(times, kind="stable")[: len(times) - len(timeless)]
    sensors, values, times, lines = sensors[order], values[order], times[order], lines[order]

    has_numbers = np.zeros((len(names), len(columns)), dtype=bool)
    np.logical_or.at(has_numbers, sensors, ~np.isnan(values))
    series = [(names[sensor], place) for sensor, place in np.argwhere(has_numbers).tolist()]
    _check_count(len(series), table, key)
    places = np.where(has_numbers, np.cumsum(has_numbers).reshape(has_numbers.shape) - 1, -1)
    new_rows = _new_rows(sensors, times)
    rows, seconds = int(new_rows.max(initial=-1)) + 1, times if clock.columns else None
    return Pivoted(series, places, rows, new_rows, sensors, values, seconds, lines)


def _read(
    table: Table, clock: Clock, key: list[int], columns: list[int], notes: Notes
) -> tuple[list[str], Integers, Floats, Floats, Integers]:
    """The sensors' names; then each row's sensor, values, time and line. With no clock, a time is a count."""
    numbers: dict[str, int] = {}
    readers: dict[int, list[ColumnReader]] = {}  # each sensor's own, as one may say "off" for 0 and another for a gap
    counts = np.zeros(MAX_SIGNALS)
    parts = []
    for lines, cells in table.chunks(notes):
        names = (
            " ".join(map(str.strip, labels)).strip() or "(blank)"
            for labels in zip(*(cells[at] for at in key), strict=True)
        )
        sensors = np.array([numbers.setdefault(name, len(numbers)) for name in names])
        _check_count(len(numbers), table, key)
        values = np.empty((len(lines), len(columns)))
        times = clock.read(cells, lines) if clock.columns else np.empty(len(lines))
        for sensor in np.unique(sensors).tolist():
            rows = np.flatnonzero(sensors == sensor).tolist()
            own = readers.setdefault(sensor, [ColumnReader(table.decimal_mark) for _ in columns])
            values[rows] = np.column_stack(
                [read([cells[at][row] for row in rows]) for read, at in zip(own, columns, strict=True)]
            )
            if not clock.columns:
                times[rows] = counts[sensor] + np.arange(len(rows))
                counts[sensor] += len(rows)
        parts.append((sensors, values, times, np.array(lines)))
    all_sensors, all_values, all_times, all_lines = map(np.concatenate, zip(*parts, strict=True))
    return list(numbers), all_sensors, all_values, all_times, all_lines


def _check_count(series: int, table: Table, key: list[int]) -> None:
    if series > MAX_SIGNALS:
        labels = " and ".join(map(table.layout.label, key))
        raise refusal(
            f"the file has a row for each {labels} and time, which makes over {MAX_SIGNALS} series; keep the rows of"
            f" fewer, choose columns with --input, or add --key {NO_KEY} if it is all one series"
        )


def _new_rows(sensors: Integers, times: Floats) -> Integers:
    """A row ends when a sensor comes again, or after half the usual period of the sensor that reports most."""
    periods = np.diff(times[sensors == np.bincount(sensors, minlength=1).argmax()])
    longest = float(np.median(periods)) / 2 if len(periods) else 0.0
    rows, row, start = [], -1, -np.inf
    seen: set[int] = set()
    for sensor, time in zip(sensors.tolist(), times.tolist(), strict=True):
        if sensor in seen or time - start > longest:
            row, start, seen = row + 1, time, set()
        seen.add(sensor)
        rows.append(row)
    return np.array(rows, dtype=np.int64)
