"""Reading and changing one of many predictions, standard errors, and brief listings."""

import numpy as np
import pytest

from tdserve import Learner
from tests.server.common import Session, assert_close, assert_refused, teach, walk

MANY = {
    "features": ["x", "y", "z"],
    "gamma": 0.9,
    "algorithm": "td",
    "alpha": 0.05,
    "theta0": [1, 2, 3],
    "predictions": [{"name": "near"}, {"name": "far/away", "gamma": 0.99}],
}


@pytest.fixture
def many(server):
    session, learner, transitions = Session(server, **MANY), Learner(**MANY), walk(np.random.default_rng(0), 50)
    session.learn(transitions)
    teach(learner, transitions)
    return session, learner


def test_each_prediction_is_read_and_changed_by_name(many):
    session, learner = many
    assert_close(session.get(), {"name": session.name, **learner.describe()})
    for name in ("near", "far/away"):
        assert_close(session.get("weights", prediction=name)["values"], learner.weights(prediction=name).values)
        assert_close(session.get("state", prediction=name), learner.state(prediction=name))
        assert_close(session.get("history", prediction=name), learner.history(prediction=name))
    changed = session.ok("PATCH", body={"alpha": 0.01}, binary=True, prediction="near")
    assert [prediction["alpha"] for prediction in changed["config"]["predictions"]] == [0.01, 0.05]
    assert_refused(session.call("GET", "weights"), 422, field="prediction", hint="near")
    assert_refused(session.call("PATCH", body={"alpha": 0.5}, prediction="other"), 422, "unknown_prediction")


@pytest.mark.parametrize("binary", [False, True])
def test_values_are_a_list_and_a_table(many, binary):
    (session, learner), rows = many, [[1, 0, 0], [0, 1, 2], [3, 3, 3]]
    assert_close(session.ok("POST", "predict", {"phi": rows[0]}, binary), {"value": learner.predict(rows[0])})
    assert_close(session.ok("POST", "predict", {"columns": {"phi": rows}}, binary), {"values": learner.predict(rows)})
    assert_refused(session.call("POST", "predict", {"phi": rows[0]}, binary, stderr=True), 422, field="stderr")


def test_a_reply_that_would_not_fit_is_refused(small):
    session = Session(small, **MANY | {"predictions": [{"name": str(n)} for n in range(100)]})
    assert_refused(session.call("POST", "predict", {"columns": {"phi": [[0, 0, 0]] * 20_000}}, True), 413)


@pytest.mark.parametrize("binary", [False, True])
def test_a_standard_error_is_null_for_a_row_unlike_any_seen(server, binary):
    session, rewards = Session(server, features=2, gamma=0.0), np.random.default_rng(0).normal(size=400).tolist()
    session.learn([{"phi": [1, 0], "reward": reward, "terminated": True} for reward in rewards])
    seen, unseen = session.ok("POST", "predict", {"columns": {"phi": [[1, 0], [0, 1]]}}, binary, stderr=True)["stderr"]
    assert seen == pytest.approx(1 / 20, rel=0.3) and unseen is None
    assert session.ok("POST", "predict", {"phi": [0, 1]}, binary, stderr=True)["stderr"] is None


def test_by_effect_a_large_weight_on_a_tiny_feature_comes_last(server):
    session = Session(server, algorithm="td", features=2, gamma=0.9, alpha=1e-9, theta0=[1000, 1])
    rows = np.random.default_rng(0).normal(size=(500, 2)) * [1e-6, 1]
    session.learn([{"phi": row, "reward": 0, "terminated": True} for row in rows.tolist()])
    ranked = session.get("weights", order="effect")
    assert (session.get("weights", top=2)["indices"], ranked["indices"]) == ([0, 1], [1, 0])
    assert ranked["effects"] == pytest.approx([1, 1e-3], rel=0.4)


def test_a_brief_listing_counts_what_is_long(durable):
    rbf = {"type": "rbf", "low": [0], "high": [1], "centers": [[0], [0.5], [1]]}
    sessions = Session(durable, "a", **MANY), Session(durable, "b", gamma=0.9, encoder=[rbf])
    sessions[0].learn(walk(np.random.default_rng(0), 5))
    whole, brief = (durable.http.get("/v1/sessions", params={"brief": b}).json()["sessions"] for b in (False, True))
    assert whole == [session.get() for session in sessions]
    del whole[0]["predictions"]
    whole[0]["config"] |= {"features": 3, "theta0": 3, "predictions": 2}
    whole[1]["config"]["encoder"][0]["centers"] = 3
    assert brief == whole
