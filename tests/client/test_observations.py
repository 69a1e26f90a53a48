"""Observations, many predictions and signals through the client, against the in-process learner."""

from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tdserve import Learner
from tdserve_client import Client, InvalidInput
from tests.client.common import CROWD, crowd_out_streams, one_by_one, part
from tests.client.proxies import Proxy

ONE = {"algorithm": "td", "features": 3, "gamma": 0.9, "alpha": 0.05, "trace_decay": 0.7}
MANY = {
    "algorithm": "td",
    "features": 3,
    "gamma": 0.9,
    "predictions": [{"name": "a"}, {"name": "b", "gamma": 0.5}, {"name": "c", "algorithm": "ntd"}],
}


def episodes(count, predictions=None):
    """Arguments of `observe_many`. The first rows of episodes have no reward, and the terminated ones are left out."""
    random = np.random.default_rng(0)
    rows, rewards = random.normal(size=(count, 3)).tolist(), random.normal(size=(count, predictions or 1))
    terminated, truncated = np.arange(count) % 14 == 6, np.arange(count) % 14 == 13
    rewards[::7] = np.nan
    rho = random.uniform(0, 2, rewards.shape)
    return {
        "rows": [[] if ended else row for row, ended in zip(rows, terminated, strict=True)],
        "reward": rewards if predictions else rewards[:, 0],
        "rho": rho if predictions else rho[:, 0],
        "terminated": terminated,
        "truncated": truncated,
    }


def singly(columns):
    return [(fields.pop("rows"), fields) for fields in one_by_one(columns)]


def thetas(learner):
    names = [each["name"] for each in learner.describe().get("predictions", [{"name": None}])]
    return [learner.weights(prediction=name).to_dense() for name in names]


@pytest.mark.parametrize("transport", ["ws", "http"])
@pytest.mark.parametrize(("settings", "predictions"), [(ONE, None), (MANY, 3)])
def test_every_way_to_observe_learns_the_same(server, name, settings, predictions, transport):
    columns, learner = episodes(60, predictions), Learner(**settings)
    expected = learner.observe_many(**columns)
    with Client(server.url, transport=transport, message_size=600) as client:
        session = client.session(name, **settings)
        first = session.observe_many(**part(columns, 0, 33))
        replies = [session.observe(row, **fields) for row, fields in singly(part(columns, 33))]
        assert_allclose([*first, *(reply.value for reply in replies)], expected, atol=1e-9)
        assert [reply.applied for reply in replies] == [int(row % 7 > 0) for row in range(33, 60)]
        assert_allclose(thetas(session), thetas(learner), atol=1e-9)
        session.reset()
        with session.stream() as stream:
            for row, fields in singly(columns):
                stream.observe(row, **fields)
        assert stream.learned == session.steps == learner.steps == 51
        assert_allclose(thetas(session), thetas(learner), atol=1e-9)


def test_many_predictions_take_and_give_arrays(client, name):
    settings = {"features": 3, "gamma": 0.9, "predictions": [{"name": "a"}, {"name": "b"}, {"name": "c", "gamma": 0.5}]}
    random = np.random.default_rng(0)
    rows, rewards = random.normal(size=(301, 3)), random.normal(size=(300, 3))

    def answers(to):
        return [
            to.predict_and_learn(rows[:-1], rewards, rows[1:]),
            to.learn(rows[0], [1, 2, 3], rows[1], gamma=[0.1, 0.1, 0.2]).td_error,
            to.learn(rows[0], 1, rows[1], gamma=0.3).value,
            to.learn_many(rows[:3], [1, 2, 3], rows[4:7], gamma=[[0.1, 0.1, 0.2]]).value,
            to.predict(rows[:5], stderr=True),
            to.predict(rows[0], stderr=True),
            to.predict(np.zeros((0, 3))),
            to.weights(prediction="c", order="effect").effects,
            to.state(prediction="b")["theta"],
            to.history(prediction="b")["steps"],
        ]

    remote, local = answers(client.session(name, **settings)), answers(Learner(**settings))
    assert remote[0].shape == (300, 3) and remote[5][1].shape == (3,)
    for ours, theirs in zip(remote[1:], local[1:], strict=True):
        assert np.shape(ours) == np.shape(theirs)
        assert_allclose(ours, theirs, atol=1e-6)


def test_a_row_unlike_any_seen_has_an_infinite_standard_error(client, name):
    session = client.session(name, features=2, gamma=0)
    session.learn_many([[1, 0]] * 100, np.arange(100) % 2, terminated=True)
    assert session.predict([0, 1], stderr=True)[1] == np.inf
    assert session.predict(np.eye(2), stderr=True)[1] == pytest.approx([0.05, np.inf], rel=0.3)


def test_a_missing_reward_is_refused_before_anything_is_sent(server, name):
    columns = episodes(60)
    columns["reward"][59] = np.nan
    with Client(server.url, message_size=600) as client:
        session = client.session(name, **ONE)
        with pytest.raises(InvalidInput) as refusal:
            session.observe_many(**columns)
        assert (refusal.value.field, session.steps) == ("reward[59]", 0)
        with session.stream() as stream:
            stream.observe([1, 0, 0])
            with pytest.raises(InvalidInput, match="reward is missing"):
                stream.observe([0, 1, 0])
            stream.observe([0, 1, 0], 1)
        assert session.weights().to_dense().tolist() == [0.05, 0, 0]


def test_a_forgotten_stream_loses_no_step(server, client, name):
    session, row = client.session(name, **ONE), np.array([1.0, 0, 0])
    session.observe(row)
    row[:] = 0, 1, 0
    crowd_out_streams(server, name)
    assert session.observe(row, 1, terminated=True).applied == 1
    assert (session.steps, session.weights().to_dense().tolist()) == (CROWD + 1, [0.05, 0, 0])


def test_where_only_replies_are_lost_no_value_is_wrong(server, name):
    columns, learner = episodes(40), Learner(**ONE)
    expected = learner.observe_many(**columns)
    with Proxy(server) as proxy, Client(proxy.url) as client:
        session = client.session(name, **ONE)
        session.observe_many(**part(columns, 0, 10))
        proxy.losses = 1
        ((row, fields),) = singly(part(columns, 10, 11))
        reply = session.observe(row, **fields)
        assert (reply.duplicate, reply.applied, reply.value) == (True, 1, pytest.approx(expected[10]))
        proxy.losses = 1
        assert np.isnan(session.observe_many(**part(columns, 11, 20))).all()
        assert_allclose(session.observe_many(**part(columns, 20)), expected[20:])


def test_a_named_stream_goes_on_from_a_snapshot_and_from_another_client(client, name, tmp_path):
    columns, learner = episodes(12), Learner(**ONE)
    learner.observe_many(**part(columns, 0, 3))
    learner.save(tmp_path / "saved.npz")
    session = client.load(name, tmp_path / "saved.npz")
    for row, fields in singly(part(columns, 3)):
        assert session.on_stream("default").observe(row, **fields).value == pytest.approx(
            learner.observe(row, **fields).value
        )
    assert session.steps == learner.steps


def test_readings_may_be_missing_and_timed_in_any_way(client, name):
    settings = {"signals": ["temp", "supply"], "horizons": [1, 10]}
    times = [datetime(2027, 1, 2) + timedelta(hours=hour) for hour in range(30)]
    readings = np.random.default_rng(0).normal(size=(30, 2))
    readings[:3, 1] = readings[10, 0] = np.nan
    learner, session = Learner(**settings), client.session(name, **settings)
    expected = learner.observe_many(readings, time=[1798848000 + 3600 * hour for hour in range(30)])
    assert np.isnan(expected[2]).tolist() == [False, False, True, True]

    frame = pd.DataFrame({"supply": pd.array(readings[:, 1], "Float64"), "temp": readings[:, 0]}, index=times)
    assert_allclose(session.observe_many(frame, time=frame.index), expected, atol=1e-9)
    session.reset()
    for reading, time, values in zip(np.ma.masked_invalid(readings), times, expected, strict=True):
        assert_allclose(session.observe(reading, time=time.isoformat()).value, values, atol=1e-9)
    session.reset()
    with session.stream() as stream:
        for time, reading in frame.iterrows():
            stream.observe(reading.dropna().to_dict(), time=time)
    assert_allclose(thetas(session), thetas(learner), atol=1e-9)


@pytest.mark.parametrize("transport", ["ws", "http"])
def test_a_refused_call_can_be_mended_and_loses_no_step(server, name, transport):
    rows = np.tile([0.0, 1, 0], (100, 1))
    with Client(server.url, transport=transport, message_size=600) as client:
        session = client.session(name, **ONE)
        for is_reset in False, True:
            session.observe([1, 0, 0], 0)
            with pytest.raises(InvalidInput, match="reward is missing"):
                session.observe_many(rows, [None] + [1] * 99)
            if is_reset:
                session.reset()
            assert session.observe(rows[0], 1).applied == (not is_reset)


def test_a_reset_reaches_the_open_streams_of_its_session_only(client, name):
    session, other = client.session(name, **ONE), client.session(f"{name}-other", **ONE)
    with client.session(name).stream() as stream, other.stream() as untouched:
        for each in stream, untouched:
            each.observe([1, 0, 0])
            each.observe([0, 1, 0], 5)
        session.reset()
        stream.observe([0, 0, 1])
        stream.observe([1, 0, 0], 1)
        with pytest.raises(InvalidInput, match="reward is missing"):
            untouched.observe([0, 0, 1])
    assert session.steps == other.steps == 1
    assert session.weights().to_dense() == pytest.approx([0, 0, 0.05])


def test_a_named_stream_may_go_on_with_the_end_of_an_episode(client, name):
    session = client.session(name, **ONE)
    session.on_stream("robot").observe([1, 0, 0])
    session.on_stream("robot").observe_many(np.eye(3), [1, None, 1], terminated=[True, False, False])
    assert session.steps == 2


def test_a_row_from_before_a_delete_is_not_learned_from(client, name):
    session = client.session(name, **ONE)
    session.observe([1, 0, 0])
    session.delete()
    client.session(name, **ONE)
    assert session.observe([0, 1, 0], 1).applied == 0


def test_a_refusal_by_the_server_names_the_callers_row(server, name):
    rho = np.ones((100, 2))
    rho[77, 1] = 2
    with Client(server.url, message_size=600) as client:
        session = client.session(name, **ONE, predictions=[{"name": "a"}, {"name": "b"}])
        with pytest.raises(InvalidInput, match="policy") as refusal:
            session.observe_many(np.ones((100, 3)), 1, rho=rho)
    assert refusal.value.field == "rho[77][1]"
