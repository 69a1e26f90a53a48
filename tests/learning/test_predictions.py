"""Each of a session's predictions equals a session of its own."""

import copy
import tracemalloc

import numpy as np
import pytest

from tdserve import Diverged, InvalidInput, Learner

OWN = {
    "near": {},
    "twin": {},
    "far": {"gamma": 0.99},
    "other": {"policy": "b"},
    "rival": {"algorithm": "ntd"},
    "quick": {"algorithm": "td", "alpha": 0.05, "trace_decay": 0.5},
    "quick too": {"algorithm": "td", "alpha": 0.05, "trace_decay": 0.5},
    "solved": {"algorithm": "lstd"},
    "solved too": {"algorithm": "lstd"},
}
BASE = {"features": 4, "gamma": 0.9}


def sessions():
    many = Learner(**BASE, predictions=[{"name": name, **own} for name, own in OWN.items()])
    return many, {name: Learner(**BASE | {k: v for k, v in own.items() if k != "policy"}) for name, own in OWN.items()}


def feed(many, alone, seed, count=300):
    rng = np.random.default_rng(seed)
    rows, rewards, ended = rng.normal(size=(count, 4)), rng.normal(size=(count, len(OWN))), rng.random(count) < 0.05
    rho = np.ones((count, len(OWN)))
    rho[:, list(OWN).index("other")] = rng.uniform(0, 2, count)
    values = many.observe_many(rows, rewards, rho=rho, terminated=ended)
    for n, (name, learner) in enumerate(alone.items()):
        assert values[:, n] == pytest.approx(learner.observe_many(rows, rewards[:, n], rho=rho[:, n], terminated=ended))
        assert many.weights(prediction=name).to_dense() == pytest.approx(learner.weights().to_dense(), abs=1e-9)


def test_each_equals_a_session_of_its_own_through_a_snapshot_and_a_change():
    many, alone = sessions()
    feed(many, alone, 0)
    many = copy.deepcopy(many)
    many.update(alpha=0.01, prediction="quick too")
    alone["quick too"].update(alpha=0.01)
    feed(many, alone, 1)
    feed(many := copy.deepcopy(many), alone, 2)
    assert many.predict([1, 2, 3, 4]) == pytest.approx([learner.predict([1, 2, 3, 4]) for learner in alone.values()])
    for listed, (name, learner) in zip(many.describe()["predictions"], alone.items(), strict=True):
        described = learner.describe()
        assert (listed["name"], listed["status"]) == (name, described["status"])
        assert listed["diagnostics"].pop("changes", []) == described["diagnostics"].pop("changes", [])
        assert listed["diagnostics"] == pytest.approx(described["diagnostics"])
        assert many.history(name)["points"][-1] == pytest.approx(learner.history()["points"][-1])


def test_one_number_stands_for_all():
    many, alone = sessions()
    for learner in (many, *alone.values()):
        learner.learn([1, 0, 0, 0], 2, [0, 1, 0, 0])
    reply = many.learn([1, 0, 0, 0], 1, [1, 0, 0, 0], gamma=0.5)
    replies = [learner.learn([1, 0, 0, 0], 1, [1, 0, 0, 0], gamma=0.5) for learner in alone.values()]
    assert reply.td_error == pytest.approx([one.td_error for one in replies])


def test_equal_settings_must_get_the_same_ratio():
    many, _ = sessions()
    with pytest.raises(InvalidInput, match=r"'near' and 'twin'.*policy"):
        many.learn([1, 0, 0, 0], 1, [0, 1, 0, 0], rho=[1, 2] + [1] * 7)
    assert many.steps == 0


def test_one_prediction_that_overflows_undoes_them_all():
    listed = [{"name": "calm", "alpha": 0.1}, {"name": "wild", "alpha": 1e40}]
    many = Learner(features=1, gamma=0.5, algorithm="td", predictions=listed)
    many.learn([1], 1, [1])
    with pytest.raises(Diverged):
        many.learn_many(np.ones((50, 1)), np.ones(50), np.ones((50, 1)))
    assert (many.steps, many.state("calm")["theta"][0]) == (1, 0.1)


def test_a_prediction_takes_only_those_defaults_that_its_own_algorithm_uses():
    listed = [{"name": "a", "gamma": 0.5}, {"name": "b", "gamma": 0.9, "algorithm": "lstd"}]
    first, second = Learner(features=2, algorithm="td", alpha=0.1, predictions=listed).config["predictions"]
    assert (first["algorithm"], first["alpha"], second["algorithm"], "alpha" in second) == ("td", 0.1, "lstd", False)


@pytest.mark.parametrize(
    ("listed", "field"),
    [
        ([{"name": "a", "gamma": 0.9}, {"name": "b"}], "predictions[1].gamma"),
        ([{"name": "a", "gamma": 0.9}, {"name": "a", "gamma": 0.5}], "predictions[1].name"),
        ([{"name": "a", "gamma": 0.9, "features": 3}], "predictions[0].features"),
        ([{"name": "a", "gamma": 0.9, "algorithm": "lstd", "alpha": 0.1}], "predictions[0].alpha"),
        ([{"gamma": 0.9}], "predictions[0].name"),
        ([], "predictions"),
    ],
)
def test_wrong_predictions_are_refused_by_field(listed, field):
    with pytest.raises(InvalidInput) as refusal:
        Learner(features=2, predictions=listed)
    assert refusal.value.field == field


def test_reads_name_a_prediction():
    many, alone = sessions()
    for read in (many.weights, lambda: many.state("nearer"), lambda: alone["near"].history("near")):
        with pytest.raises(InvalidInput) as refusal:
            read()
        assert refusal.value.field == "prediction"


def test_a_snapshot_has_the_weights_as_a_plain_array(tmp_path):
    many, alone = sessions()
    feed(many, alone, 0, 40)
    many.save(tmp_path / "many.npz")
    alone["far"].save(tmp_path / "far.npz")
    theta = alone["far"].weights().to_dense()
    assert np.load(tmp_path / "far.npz")["theta"].tolist() == theta.tolist()
    assert np.load(tmp_path / "many.npz")["theta"][2] == pytest.approx(theta)


def test_the_streams_of_many_policies_take_no_more_memory_than_is_counted():
    listed = [{"name": str(n), "policy": str(n)} for n in range(20)]
    many = Learner(**BASE, algorithm="tdc", trace_decay=0.9, predictions=listed)
    many.observe_many(np.eye(4), 1)
    counted = many._model.nbytes
    tracemalloc.start()
    for stream in range(100):
        many.observe_many(np.eye(4)[:2], 1, stream=str(stream))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held <= many._model.nbytes - counted
