"""Replay's predictions use no later row, and its errors and notes follow from the log's real readings."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

from tdserve.replay import scoring
from tdserve.replay.reading import table
from tdserve.replay.run import Files, replay_log
from tests.replay.logs import as_csv, moments, open_log, outcomes

GAMMA = 0.9


def noise(count, seed=0):
    return np.random.default_rng(seed).standard_normal(count)


def replayed(folder, columns, gamma=GAMMA):
    """The predictions, the score and the notes."""
    log = open_log(folder, as_csv(**columns))
    _, (score,) = replay_log(log, [gamma], Files(out=folder / "out.csv"))
    written = np.genfromtxt(folder / "out.csv", delimiter=",", names=True, ndmin=1)
    return written["prediction"], score, log.notes.sentences()


def share(score):
    return score.errors.prediction / score.errors.persistence


def plant(count=600):
    """A clock, a daily cycle and an input that leads the target."""
    flow = noise(count, 1)
    level = lfilter([0, 1], [1, -0.9], flow) + 3 * np.sin(np.arange(count) * np.pi / 12) + 0.2 * noise(count)
    return {"time": moments(count, 60), "level": level, "flow": flow, "state": ["idle"] * count}


@pytest.mark.parametrize("kept", [1, 11, 256, 257])
def test_changing_or_dropping_later_rows_changes_no_earlier_prediction(tmp_path, monkeypatch, kept):
    monkeypatch.setattr(table, "CHUNK_ROWS", 256)
    columns = plant(300)
    whole = replayed(tmp_path, columns)[0]
    cut = replayed(tmp_path, {name: values[:kept] for name, values in columns.items()})[0]
    assert cut.tolist() == whole[:kept].tolist()

    # Other sizes, another sampling period, a numeric column turned to text and the reverse.
    later = {"time": moments(2000, 600)[-300:], "level": 1e6 * noise(300), "flow": ["stuck"] * 300, "state": noise(300)}
    changed = replayed(tmp_path, {name: [*columns[name][:kept], *later[name][kept:]] for name in later})[0]
    assert_allclose(changed[:kept], whole[:kept], rtol=1e-9, atol=1e-9)


def test_text_and_constant_columns_change_nothing(tmp_path):
    columns = plant(300)
    padded = replayed(tmp_path, columns | {"remark": ["", "checked"] * 150, "serial": [0.1] * 300})[0]
    assert_allclose(padded, replayed(tmp_path, columns)[0], atol=1e-9)


@pytest.mark.parametrize("gamma", [0, 0.9])
def test_the_errors_follow_their_definitions(tmp_path, monkeypatch, gamma):
    monkeypatch.setattr(scoring, "BLOCK_CELLS", 500)
    columns = plant()
    level = columns["level"]
    predictions, score, notes = replayed(tmp_path, columns, gamma)
    assert (score.scored, notes) == (range(300, 599 if gamma == 0 else 600 - 66), [])

    def error(forecast):
        return pytest.approx(np.sqrt(np.mean((forecast - outcomes(level, gamma))[score.scored] ** 2)))

    assert score.errors.prediction == error(predictions)
    assert score.errors.persistence == error(level)
    assert score.errors.running_mean == error(level.cumsum() / np.arange(1, 601))
    assert score.errors.moving_averages[0.8] == error(lfilter([0.2], [1, -0.8], level - level[0]) + level[0])


@pytest.mark.parametrize("chunk_rows", [4096, 351])  # the second parts a glitch from its verdict
def test_glitches_jumps_and_holes_are_reported_by_line_and_nothing_is_scored_across_them(
    tmp_path, monkeypatch, chunk_rows
):
    monkeypatch.setattr(table, "CHUNK_ROWS", chunk_rows)
    monkeypatch.setattr(scoring, "BLOCK_CELLS", 6 * chunk_rows // 10)
    columns = plant(700)
    real = columns["level"] + 500 * (np.arange(700) >= 450)
    columns["level"] = real.copy()
    columns["level"][[350, 380, 381, 699]] = 900, -700, 800, 9000
    columns["flow"][20 * 5] = 300
    columns["time"] = moments(900, 60)[:560] + moments(900, 60)[760:]
    predictions, score, notes = replayed(tmp_path, columns)
    assert sorted(notes) == [
        "A glitch in 'flow' was set aside: line 102.",
        "A glitch in 'level' was set aside: line 352, line 382, line 383, line 701.",
        "A hole in time, which nothing was learned or scored across, ends here: line 562.",
        "A reset or jump in 'level', which nothing was learned or scored across: line 452.",
    ]
    sound = np.setdiff1d(np.arange(699), [350, 380, 381])
    line = np.interp(np.arange(699), sound, real[sound])
    came = np.concatenate([outcomes(part, GAMMA) for part in np.split(line, [450, 560])])
    rows = np.intersect1d(sound, np.r_[350 : 450 - 66, 451 : 560 - 66, 560 : 700 - 66])
    assert score.errors.prediction == pytest.approx(np.sqrt(np.mean((predictions[rows] - came[rows]) ** 2)))
    assert score.errors.persistence == pytest.approx(np.sqrt(np.mean((real[rows] - came[rows]) ** 2)))
    assert score.errors.running_mean < 10


def test_a_log_with_a_hole_every_night_is_still_scored(tmp_path):
    times = [time for time in moments(4000, 10) if 8 <= time.hour < 16][:600]
    _, score, _ = replayed(tmp_path, plant() | {"time": times})
    assert score.near_cuts
    assert share(score) < 1


def test_runs_of_a_code_are_reported_and_score_as_empty_cells_do(tmp_path):
    columns, gaps = plant(), np.arange(600) % 140 > 120

    def with_gaps(cell):
        return columns | {name: np.where(gaps, cell, (columns[name] + 40).astype(str)) for name in ("level", "flow")}

    (blank, blank_score, _), (coded, coded_score, notes) = (replayed(tmp_path, with_gaps(c)) for c in ("", "-200"))
    assert (coded.tolist(), coded_score) == (blank.tolist(), blank_score)
    assert "-200 in 'level' is a code for a missing value: line 123 and 75 more." in notes


@pytest.mark.parametrize("reset", [400, 1400])
def test_a_meter_is_predicted_through_its_reset(tmp_path, reset):
    rows = np.arange(2000)
    meter = 400_000 + np.cumsum(10 + 3 * np.sin(rows * np.pi / 72) + np.random.default_rng(0).random(2000))
    meter[reset:] -= meter[reset]
    assert share(replayed(tmp_path, {"time": moments(2000, 10), "level": meter.round(1)})[1]) < 0.02


def test_the_first_row_hardly_matters(tmp_path):
    level = (20 + 3 * np.sin(np.arange(200) * np.pi / 12) + 0.2 * noise(200)).round(2)
    columns = {"time": moments(200, 60), "level": level, "humidity": (50 + noise(200, 1)).round(1)}
    logs = [{name: values[skip:] for name, values in columns.items()} for skip in range(6)]
    shares = [share(replayed(tmp_path, log, 0.8)[1]) for log in logs]
    assert max(shares) < 1.5 * min(shares) < 0.3


def test_memory_does_not_grow_with_the_log(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "CHUNK_ROWS", 500)
    monkeypatch.setattr(scoring, "BLOCK_CELLS", 3000)
    peaks = []
    for count in (100, 2000, 12_000):  # the first loads the kernels
        log = open_log(tmp_path, as_csv(level=noise(count).round(2)))
        tracemalloc.start()
        replay_log(log, [GAMMA], Files(out=tmp_path / "out.csv"))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 8 * 10_000  # less than one number a row


def test_an_unlisted_code_is_known_at_once_when_it_comes_again(tmp_path):
    notes = replayed(tmp_path, {"level": np.where(np.arange(400) % 100 > 95, -6999, 20 + noise(400))})[2]
    assert sorted(notes) == [
        "-6999 in 'level' is a code for a missing value: line 99 and 14 more.",
        "A glitch in 'level' was set aside: line 98.",
    ]


@pytest.mark.parametrize("row", range(5))
def test_a_glitch_among_the_first_readings_is_reported_and_left_out_of_the_baselines(tmp_path, row):
    level = 20 + noise(200)
    level[row] = 5000
    _, score, notes = replayed(tmp_path, {"level": level})
    assert notes == [f"A glitch in 'level' was set aside: line {row + 2}."]
    assert score.errors.running_mean < 0.5
