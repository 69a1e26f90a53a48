"""A file with a row for each sensor and time becomes a column for each sensor, and no other file does."""

from datetime import timedelta

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tdserve.replay.reading import table
from tdserve_client.errors import TdserveError
from tests.replay.logs import as_csv, moments, open_log

TIMES = moments(60, minutes=10)
WALKS = (np.random.default_rng(0).standard_normal((2, 60)).cumsum(axis=1) * 0.1 + [[21], [55]]).round(2)
SERIES = dict(zip(("north", "south"), WALKS.tolist(), strict=True))
BY_TIME = [(time, name, SERIES[name][row]) for row, time in enumerate(TIMES) for name in SERIES]
BY_SENSOR = sorted(BY_TIME, key=lambda row: row[1])
LATE = [(time + timedelta(seconds=3 * (name == "south")), name, value) for time, name, value in BY_TIME]


def long_csv(rows, header="time,room,level", spelling="{0},{1},{2}"):
    return "\n".join([header, *(spelling.format(*row) for row in rows)])


def columns_of(log):
    values = np.vstack([chunk.values for chunk in log.chunks()])
    return {signal.name: column for signal, column in zip(log.signals, values.T.tolist(), strict=True)}


@pytest.mark.parametrize(
    "text",
    [
        long_csv(BY_TIME),
        long_csv(BY_SENSOR),
        long_csv(BY_SENSOR[::-1]),
        long_csv(LATE),
        long_csv(BY_SENSOR, "entity_id,level,last_changed", "{1},{2},{0:%Y-%m-%dT%H:%M:%S}Z"),
        long_csv(BY_TIME, "room,level", "{1},{2}"),
        long_csv(BY_TIME, "time,room,level,unit", "{0},{1},{2},mm"),
    ],
    ids=["by time", "by sensor", "newest first", "own times", "time last", "no time", "a unit"],
)
def test_each_sensor_becomes_a_column(tmp_path, monkeypatch, text):
    monkeypatch.setattr(table, "CHUNK_ROWS", 30)  # so that the second block starts with a chunk
    assert columns_of(open_log(tmp_path, text)) == SERIES


def test_a_key_may_be_a_number_or_two_columns(tmp_path):
    numbered = [(time, 7 + (name == "south"), value) for time, name, value in BY_TIME]
    for rows in (numbered, sorted(numbered, key=lambda row: row[1])):
        assert columns_of(open_log(tmp_path, long_csv(rows))) == {"7": SERIES["north"], "8": SERIES["south"]}
    rows = [(time, f"{name},{kind}", value + at) for time, name, value in BY_TIME for at, kind in enumerate("ab")]
    columns = columns_of(open_log(tmp_path, long_csv(rows, "time,room,kind,level")))
    assert list(columns) == ["north a", "north b", "south a", "south b"]
    assert columns["south a"] == SERIES["south"]


def test_a_row_that_is_absent_leaves_a_gap_and_the_lines_stay_the_files(tmp_path):
    log = open_log(tmp_path, long_csv(BY_TIME[:4] + BY_TIME[5:]))
    (chunk,) = log.chunks()
    assert_array_equal(chunk.values[:, 0], [*SERIES["north"][:2], np.nan, *SERIES["north"][3:]])
    assert chunk.values[:, 1].tolist() == SERIES["south"]
    assert chunk.lines[3].tolist() == [7, 8]


def test_other_values_become_inputs_and_series_of_text_are_left_out(tmp_path):
    rows = [*BY_TIME, *((time, "door", "open") for time in TIMES)]
    log = open_log(tmp_path, long_csv(rows, "time,room,level,volts", "{0},{1},{2},3"))
    names = [signal.name for signal in log.signals]
    assert names == ["north level", "north volts", "south level", "south volts", "door volts"]
    assert log.targets == [0, 2]


NOISE = np.random.default_rng(1).standard_normal(60).round(2)
ONE_SERIES = {
    "a label that follows the target": {"time": TIMES, "state": np.where(NOISE > 0, "high", "low"), "level": NOISE},
    "a device that was replaced": {"time": TIMES, "device": ["a"] * 30 + ["b"] * 30, "level": WALKS[0]},
    "ten rows a second": {"time": np.repeat(TIMES[:6], 10), "tenth": [*range(10)] * 6, "level": WALKS[0]},
}


@pytest.mark.parametrize("columns", ONE_SERIES.values(), ids=ONE_SERIES)
def test_one_series_stays_one(tmp_path, columns):
    assert columns_of(open_log(tmp_path, as_csv(**columns)))["level"] == columns["level"].tolist()


def test_the_option_overrules_the_file(tmp_path):
    assert list(columns_of(open_log(tmp_path, long_csv(BY_TIME), key="none"))) == ["level"]
    text = as_csv(**ONE_SERIES["a device that was replaced"])
    assert list(columns_of(open_log(tmp_path, text, key="device"))) == ["a", "b"]


def test_a_sensor_is_no_column(tmp_path):
    with pytest.raises(TdserveError, match="no column 'south'; give --target one of 'time', 'room', 'level'"):
        open_log(tmp_path, long_csv(BY_TIME), "south")


def test_too_many_sensors_are_refused_with_the_key_named(tmp_path):
    with pytest.raises(TdserveError, match=r"a row for each 'room' and time.*over 512 series"):
        open_log(tmp_path, long_csv([(time, f"r{room}", room) for time in TIMES[:3] for room in range(600)]))
