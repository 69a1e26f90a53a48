"""Predictions use no later row, ignore units, beat persistence where that is possible and match it elsewhere."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

from tdserve.replay import log as log_module
from tdserve.replay import scoring
from tdserve.replay.run import replay_log
from tests.replay.logs import as_csv, moments, open_log, outcomes

GAMMA = 0.9


def noise(count, seed=0):
    return np.random.default_rng(seed).standard_normal(count)


def predictions(folder, text, gamma=GAMMA):
    replay_log(open_log(folder, text), gamma, out=folder / "out.csv")
    return np.genfromtxt(folder / "out.csv", delimiter=",", names=True, ndmin=1)["prediction"]


def share_of_persistence(folder, **columns):
    errors = replay_log(open_log(folder, as_csv(**columns)), GAMMA).errors
    return errors.prediction / errors.persistence


def plant(count=900):
    """Columns that bring every learner into play: a clock, a daily cycle and an input that leads the target."""
    flow = noise(count, 1)
    level = lfilter([0, 1], [1, -0.9], flow) + 3 * np.sin(np.arange(count) * np.pi / 12) + 0.2 * noise(count)
    return {"time": moments(count, 60), "level": level, "flow": flow, "state": ["off"] * count}


@pytest.mark.parametrize("kept", [1, 2, 11, 150, 256, 257, 700])
def test_changing_or_dropping_later_rows_changes_no_earlier_prediction(tmp_path, monkeypatch, kept):
    monkeypatch.setattr(log_module, "CHUNK_ROWS", 256)
    columns = plant()
    whole = predictions(tmp_path, as_csv(**columns))
    cut = predictions(tmp_path, as_csv(**{name: values[:kept] for name, values in columns.items()}))
    assert_allclose(cut, whole[:kept], rtol=1e-9, atol=1e-9)

    # Other sizes, another sampling period, a numeric column turned to text and the reverse.
    later = {"time": moments(2000, 600)[-900:], "level": 1e6 * noise(900), "flow": ["stuck"] * 900, "state": noise(900)}
    changed = predictions(tmp_path, as_csv(**{name: [*columns[name][:kept], *later[name][kept:]] for name in later}))
    assert changed[:kept].tolist() == whole[:kept].tolist()
    assert changed[kept] != whole[kept]


def test_the_size_of_chunks_changes_nothing(tmp_path, monkeypatch):
    columns = plant()
    columns["level"][[0, 36, 37, 38]] = columns["flow"][[0, 1, 73, 74]] = np.nan
    whole = predictions(tmp_path, as_csv(**columns))
    monkeypatch.setattr(log_module, "CHUNK_ROWS", 37)
    assert_allclose(predictions(tmp_path, as_csv(**columns)), whole, atol=1e-6)
    assert np.flatnonzero(np.isnan(whole)).tolist() == [0]


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1.8, 32), (-1e6, 1e10)])
def test_units_and_offsets_change_nothing(tmp_path, scale, offset):
    columns = plant()
    converted = columns | {"level": columns["level"] * scale + offset, "flow": columns["flow"] / 1000 + 273}
    expected = predictions(tmp_path, as_csv(**columns))
    assert_allclose((predictions(tmp_path, as_csv(**converted)) - offset) / scale, expected, atol=1e-4)


def test_text_and_constant_columns_change_nothing(tmp_path):
    columns = {name: plant()[name] for name in ("time", "level")}
    padded = predictions(tmp_path, as_csv(**columns, site=["north"] * 900, serial=[0.1] * 900))
    assert_allclose(padded, predictions(tmp_path, as_csv(**columns)), atol=1e-9)


def test_text_columns_change_nothing_beside_numeric_ones(tmp_path):
    columns = plant()
    padded = predictions(tmp_path, as_csv(**columns, remark=["", "checked"] * 450, site=["north"] * 900))
    assert_allclose(padded, predictions(tmp_path, as_csv(**columns)), atol=1e-9)


def test_a_weekly_pattern_is_learned_from_the_timestamps(tmp_path):
    times = moments(4000, 60)
    level = np.array([10 * (time.weekday() < 5 and 8 <= time.hour < 17) for time in times]) + 0.3 * noise(4000)
    assert share_of_persistence(tmp_path, time=times, level=level) < 0.1
    assert share_of_persistence(tmp_path, level=level) > 0.2


def test_a_yearly_pattern_is_learned_from_the_dates(tmp_path):
    days = [time.date() for time in moments(3000, 24 * 60)]
    level = np.array([10 * (day.month in (6, 7, 8)) for day in days]) + 0.3 * noise(3000)
    assert share_of_persistence(tmp_path, day=days, level=level) < 0.8 * share_of_persistence(tmp_path, level=level)


def test_another_column_that_leads_the_target_is_used(tmp_path):
    valve = lfilter([1], [1, -0.95], noise(4000))
    level = np.concatenate([np.zeros(8), valve[:-8]])
    assert share_of_persistence(tmp_path, level=level, valve=valve) < 0.8 * share_of_persistence(tmp_path, level=level)


def test_one_useful_column_is_found_among_many(tmp_path):
    others = {f"c{at}": lfilter([1], [1, -0.95], noise(1200, at)) for at in range(60)}
    level = np.concatenate([np.zeros(8), others["c40"][:-8]])
    assert share_of_persistence(tmp_path, level=level, **others) < 0.9 * share_of_persistence(tmp_path, level=level)


def test_a_counter_is_extrapolated(tmp_path):
    assert share_of_persistence(tmp_path, level=np.random.default_rng(0).poisson(3, 3000).cumsum()) < 0.25


def glitched(values, row):
    return np.where(np.arange(len(values)) == row, -9999, values)


WALK = noise(3000).cumsum()
UNPREDICTABLE = {
    "random walk": {"level": WALK},
    "short": {"level": WALK[:80]},
    "unrelated columns": {"level": WALK, **{f"c{at}": noise(3000, at + 1).cumsum() for at in range(30)}},
    "steps": {"level": np.repeat(noise(10), 300)},
    "a cycle that stops": {"level": np.concatenate([30 * np.sin(np.arange(1400) * np.pi / 24), WALK[:1600]])},
    "a glitch in the target": {"level": glitched(WALK, 300)},
    "a glitch in an input": {"level": WALK, "flow": glitched(noise(3000, 1), 2000)},
}


@pytest.mark.parametrize("columns", UNPREDICTABLE.values(), ids=UNPREDICTABLE)
def test_what_cannot_be_predicted_costs_little_more_than_persistence(tmp_path, columns):
    assert share_of_persistence(tmp_path, time=moments(len(columns["level"])), **columns) < 1.1


@pytest.mark.parametrize("gamma", [0, 0.9])
def test_the_errors_follow_their_definitions(tmp_path, monkeypatch, gamma):
    monkeypatch.setattr(scoring, "BLOCK_ROWS", 100)
    columns = plant()
    level, text = columns["level"], as_csv(**columns)
    score = replay_log(open_log(tmp_path, text), gamma)
    assert score.scored == range(450, 899 if gamma == 0 else 900 - 66)

    def error(forecast):
        return pytest.approx(np.sqrt(np.mean((forecast - outcomes(level, gamma))[score.scored] ** 2)))

    assert score.errors.prediction == error(predictions(tmp_path, text, gamma))
    assert score.errors.persistence == error(level)
    assert score.errors.running_mean == error(level.cumsum() / np.arange(1, 901))
    assert score.errors.moving_averages[0.8] == error(lfilter([0.2], [1, -0.8], level - level[0]) + level[0])


def test_memory_does_not_grow_with_the_log(tmp_path, monkeypatch):
    monkeypatch.setattr(log_module, "CHUNK_ROWS", 1000)
    monkeypatch.setattr(scoring, "BLOCK_ROWS", 1000)
    peaks = []
    for count in (100, 10_000, 50_000):  # the first loads the kernels
        log = open_log(tmp_path, as_csv(level=noise(count).round(2)))
        tracemalloc.start()
        replay_log(log, GAMMA, out=tmp_path / "out.csv")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 8 * 40_000  # less than one number a row
