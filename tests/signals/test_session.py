"""A session of signals: its settings, its replies and queries, and that nothing depends on how readings arrive."""

import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tdserve import Learner
from tdserve.learning.signals import schedule
from tdserve_client import Client
from tdserve_client.errors import InvalidInput
from tests.replay.logs import outcomes
from tests.servers import clean_environment
from tests.signals.common import clock, learner_for, meter, plant

SETTINGS = {"signals": ["temp", "supply"], "horizons": [1, 10]}
ROUGH = plant(400)
ROUGH[[0, 1, 70, 71], 0], ROUGH[[130, 200], 1], ROUGH[250:, 0] = np.nan, (900, -9999), ROUGH[250:, 0] + 300
TIMES = np.where(np.arange(400) < 37, np.nan, clock(400, 3600) + 1e6 * (np.arange(400) > 300))


def test_predictions_are_named_by_target_then_horizon_and_missing_until_a_reading():
    learner = Learner(signals=["a", "b", "c"], targets=["c", "a"], horizons=[10, 2.5])
    assert learner.status == "new"
    assert [each["name"] for each in learner.describe()["predictions"]] == ["c@10", "c@2.5", "a@10", "a@2.5"]
    first, second = learner.observe({"a": 3, "b": None}), learner.observe([None, 1, 7], time="2027-01-02T10:00:00")
    assert_array_equal([first.value, second.value], [[np.nan, np.nan, 3, 3], [7, 7, 3, 3]])
    assert (first.applied, second.applied, learner.status) == (0, 1, "learning")


@settings(max_examples=12)
@given(st.sets(st.integers(1, 399), max_size=8), st.booleans())
def test_splitting_and_snapshots_change_nothing(cuts, copies):
    whole, learner, parts = Learner(**SETTINGS), Learner(**SETTINGS), []
    expected = whole.observe_many(ROUGH, time=TIMES)
    for rows in np.split(np.arange(400), sorted(cuts)):
        parts.append(learner.observe_many(ROUGH[rows], time=TIMES[rows]))
        learner.describe()
        learner = pickle.loads(pickle.dumps(learner)) if copies else learner
    assert_array_equal(np.vstack(parts), expected)
    assert (learner.describe(), learner.history("temp@10")) == (whole.describe(), whole.history("temp@10"))


def test_the_server_gives_the_same_one_reading_at_a_time(server, name):
    with Client(server.url) as client:
        session = client.session(name, **SETTINGS)
        values = [session.observe(ROUGH[row], time=TIMES[row]).value for row in range(80)]
        values += list(session.observe_many(ROUGH[80:], time=TIMES[80:]))
    assert_array_equal(values, Learner(**SETTINGS).observe_many(ROUGH, time=TIMES))


def test_a_batch_that_is_refused_or_interrupted_changes_nothing(monkeypatch):
    learner = Learner(**SETTINGS)
    learner.observe_many(ROUGH[:20])
    with pytest.raises(InvalidInput, match="supply"):
        learner.observe_many([[1, 2], [1, np.inf]])
    do_what_is_due = schedule.do_what_is_due

    def interrupted(session, layout):
        if session.tally["rows"] > 100:
            raise KeyboardInterrupt
        do_what_is_due(session, layout)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(schedule, "do_what_is_due", interrupted)
        learner.observe_many(ROUGH[20:], time=TIMES[20:])
    expected = Learner(**SETTINGS).observe_many(ROUGH, time=TIMES)[20:]
    assert_array_equal(learner.observe_many(ROUGH[20:], time=TIMES[20:]), expected)


def test_streams_keep_their_own_levels_and_share_what_is_learned():
    values = meter(1200)
    learner = learner_for(values)
    for start in range(0, 1000, 50):
        learner.observe_many(values[start : start + 50], stream="near")
        learner.observe_many(values[start : start + 50] + 1e6, stream="far")
    assert learner.describe()["diagnostics"]["jumps"] == 0
    assert learner.history()["recent"]["reading"] == values[800:1000, 0].tolist()
    came = outcomes(values[1000:, 0], 0.9)
    late, fresh = (each.observe_many(values[1000:], stream="late")[:, 0] for each in (learner, learner_for(values)))
    assert np.abs(late - came)[20:40].mean() < 0.5 * np.abs(fresh - came)[20:40].mean()


def test_an_episode_s_end_is_not_learned_across():
    learner = Learner(**SETTINGS)
    learner.observe_many(plant(300))
    assert learner.observe([], terminated=True).applied == 1
    reply = learner.observe([5000, 40])
    assert (reply.applied, reply.td_error) == (0, None)
    assert_allclose(reply.value[:2], 5000, atol=10)
    described = learner.describe()
    assert (described["episodes"], described["diagnostics"]["set_aside"]) == (1, 0)


def test_diagnostics_and_history_show_the_error_against_what_came():
    values = plant(5000)
    learner = learner_for(values)
    predicted, came = learner.observe_many(values)[:, 0], outcomes(values[:, 0], 0.9)
    (described,) = learner.describe()["predictions"]
    assert described["status"] == "converged"
    for name, forecast in (("return_rmse", predicted), ("baseline_rmse", values[:, 0])):
        error = np.sqrt(np.mean((forecast - came)[2500:-50] ** 2))
        assert described["diagnostics"][name] == pytest.approx(error, rel=0.12)

    history = learner.history()
    assert [point["steps"] for point in history["points"]] == [*range(64, 4999, 64), 4999]
    earlier = learner_for(values)
    earlier.observe_many(values[:641])
    assert history["points"][9] == earlier.history()["points"][-1]
    recent = history["recent"]
    assert (recent["reading"], recent["prediction"]) == (values[-200:, 0].tolist(), predicted[-200:].tolist())
    assert recent["came"][-22:] == [None] * 22
    assert_allclose(recent["came"][:120], came[-200:-80], atol=0.01)


def test_weights_are_named_and_give_the_prediction():
    values = plant(1501)
    learner = Learner(**SETTINGS)
    predicted = learner.observe_many(values)[-1, 1]
    weights = learner.weights(prediction="temp@10")
    assert any(name.startswith("supply") for name in learner.weights(3, prediction="temp@10", order="effect").names)
    total = 0.0
    for name, weight in zip(weights.names, weights.values, strict=True):
        if name == "bias":
            total += weight
            continue
        signal, decay = re.fullmatch(r"(\w+) - average\((.*)\)", name).groups()
        column, average = values[3:, SETTINGS["signals"].index(signal)], 0.0
        for age, value in enumerate(column, 1):
            average += max(1 - float(decay), 1 / age) * (value - average)
        total += weight * (column[-1] - average)
    assert values[-1, 0] + total == pytest.approx(predicted, abs=0.01)


def test_the_calendar_costs_nothing_until_a_time_comes():
    learner = Learner(**SETTINGS)
    learner.observe_many(ROUGH)
    untimed = len(pickle.dumps(learner))
    learner.observe(ROUGH[-1], time=0)
    assert len(pickle.dumps(learner)) > 10 * untimed


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"signals": ["a", "a"]}, "signals lists 'a' twice"),
        ({"signals": [str(at) for at in range(513)]}, "at most 512"),
        ({"signals": None}, "signals is required"),
        ({"targets": ["flow"]}, "'flow' is not among the signals"),
        ({"horizons": None}, "horizons is required"),
        ({"horizons": [0.9]}, "greater than or equal to 1"),
        ({"horizons": [10, 10.0]}, "horizons lists '10' twice"),
        ({"horizons": range(1, 18)}, "at most 16"),
        ({"gamma": 0.9}, "unknown field 'gamma'"),
    ],
)
def test_wrong_settings_are_refused(changes, message):
    with pytest.raises(InvalidInput, match=message):
        Learner(**SETTINGS | changes)


def test_what_a_session_of_signals_cannot_do_is_refused():
    learner = Learner(**SETTINGS)
    for call in (lambda: learner.predict([1, 2]), lambda: learner.learn([1, 2], 0, [1, 2])):
        with pytest.raises(InvalidInput, match="send observe"):
            call()
    with pytest.raises(InvalidInput, match="no setting that can change"):
        learner.update(alpha=0.1)


@pytest.mark.parametrize(
    ("array", "damage"),
    [
        ("signals.chosen", lambda chosen: chosen + 10**6),
        ("signals.tally", lambda tally: -tally),
        ("signals.tally", lambda tally: np.r_[tally[:2], 64, tally[3:]]),
    ],
)
def test_a_snapshot_that_would_lead_out_of_bounds_is_refused(tmp_path, array, damage):
    learner = Learner(**SETTINGS)
    learner.observe_many(ROUGH)
    learner.save(tmp_path / "good.npz")
    arrays = dict(np.load(tmp_path / "good.npz"))
    np.savez(tmp_path / "bad.npz", **arrays | {array: damage(arrays[array])})
    with pytest.raises(InvalidInput, match="not a whole tdserve snapshot"):
        Learner.load(tmp_path / "bad.npz")


ODD = st.sampled_from([np.nan, 0.0, 1.0, 1.0, 2.5, 99.0, -1e35, 1e35, 1e-300, 1e-160, 1e50])


@settings(max_examples=40)
@given(st.lists(st.tuples(ODD, ODD, st.sampled_from([np.nan, 0.0, 1e-300, 1.0, 2.0, -2e11, 2e11])), max_size=60))
def test_any_readings_leave_a_session_that_can_be_stored(rows):
    learner, table = Learner(**SETTINGS), np.tile(np.reshape(rows, (-1, 3)), (3, 1))
    values = learner.observe_many(table[:, :2], time=table[:, 2])
    has_read = np.logical_or.accumulate((np.abs(table[:, :2]) < 1e36) & (table[:, :2] != 99))
    assert_array_equal(np.isfinite(values), np.repeat(has_read, 2, axis=1))
    assert pickle.loads(pickle.dumps(learner)).describe() == learner.describe()


def test_the_example_predicts_its_plant(server):
    example, environment = Path(__file__).parents[2] / "examples/plant.py", clean_environment(TDSERVE_URL=server.url)
    output = subprocess.run([sys.executable, example], env=environment, capture_output=True, text=True, check=True)
    assert len(output.stdout.splitlines()) == 11
    errors = [each["diagnostics"] for each in server.http.get("/v1/sessions/plant").json()["predictions"]]
    shares = [error["return_rmse"] / error["baseline_rmse"] for error in errors]
    assert shares[0] < 0.5
    assert max(shares) < 0.95
