"""Every method that declares `shares_rewards` gives each reward what a learner of its own would get."""

import numpy as np
import pytest

from tdserve import Learner, TdserveError
from tdserve.learning.algorithms.gradient.algorithm import ManyRewards
from tdserve.learning.algorithms.registry import METHODS
from tdserve.learning.settings.fields import parse_settings
from tests.learning.common import (
    FEATURES,
    GAMMA,
    VARIANTS,
    as_sparse,
    assert_close,
    each,
    new,
    part,
    trained,
    transitions,
)

NAMES = ("a", "b", "c")
DATA = transitions(count=150)
REWARDS = np.column_stack([DATA["reward"], 50 - 20 * DATA["phi"][:, 2], np.zeros(150)])
SHARING = [v for v in VARIANTS if METHODS[v["algorithm"]].shares_rewards(parse_settings({**v, "gamma": GAMMA}))]


def together_and_apart(settings, **others):
    return new(settings, predictions=[{"name": name} for name in NAMES], **others), [
        new(settings, **others) for _ in NAMES
    ]


def learn(together, apart, start, stop, form=dict, stream="default", data=DATA):
    piece, rewards = form(part(data, start, stop)), REWARDS[start:stop]
    values = together.predict_and_learn(**{**piece, "reward": rewards}, stream=stream)
    for column, learner in enumerate(apart):
        own = learner.predict_and_learn(**{**piece, "reward": rewards[:, column]}, stream=stream)
        assert_close(values[:, column], own, 1e-7)


def assert_equal(together, apart):
    for column, (name, learner) in enumerate(zip(NAMES, apart, strict=True)):
        state, own = together.state(name), learner.state()
        assert state.keys() == own.keys()
        for key in own:
            assert_close(state[key], own[key], 1e-7)
        row = np.arange(len(own["theta"])) % 3
        for form in row, {"indices": np.flatnonzero(row), "values": row[row > 0]}:
            assert_close(together.predict(form, fresh=False)[column], learner.predict(form, fresh=False), 1e-7)


def test_td_and_lstd_share():
    assert {"td", "lstd"} <= {variant["algorithm"] for variant in SHARING}


@each(SHARING)
def test_each_reward_equals_a_learner_of_its_own(settings, tmp_path):
    together, apart = together_and_apart(settings)
    learn(together, apart, 0, 45)
    learn(together, apart, 45, 46, as_sparse, "other")
    together.save(tmp_path / "saved.npz")
    together = Learner.load(tmp_path / "saved.npz")
    learn(together, apart, 46, 100, as_sparse)
    learn(together, apart, 100, 150, dict, "other")
    assert_equal(together, apart)


@each([{"algorithm": "td", "trace_decay": 0.5}, {"algorithm": "etd", "trace_decay": 0.5, "alpha": 0.01}])
def test_features_come_and_go_from_a_shared_trace(settings):
    together, apart = together_and_apart(settings, features=300)
    learn(together, apart, 0, 150, as_sparse, data=transitions(5, 150, 300, density=0.02))
    assert_equal(together, apart)


@each([{"algorithm": "td", "trace_decay": 0.7, "alpha": 0.02}, {"algorithm": "td"}, {"algorithm": "ntd"}])
def test_a_change_to_one_reward_parts_it_from_the_others(settings):
    together, apart = together_and_apart(settings)
    learn(together, apart, 0, 43)
    together.update(alpha=0.005, prediction="b"), apart[1].update(alpha=0.005)
    learn(together, apart, 43, 90, data={**DATA, "phi": 2 * DATA["phi"]})
    for learner in together, *apart:
        learner.update(alpha="auto")
    learn(together, apart, 90, 120)
    together.update(alpha=0.01, prediction="a"), apart[0].update(alpha=0.01)
    learn(together, apart, 120, 150, data={**DATA, "phi": 3 * DATA["phi"]})
    assert_equal(together, apart)


def test_padded_rows_of_many_rewards_change_nothing():
    settings, factors = {"algorithm": "td", "trace_decay": 0.7, "theta0": [1] * FEATURES}, np.arange(19)
    many = new(settings, predictions=[{"name": str(n)} for n in factors])
    many.learn_many(**{**DATA, "reward": DATA["reward"][:, None] * factors})
    for n in 0, 18:
        own = trained(settings, {**DATA, "reward": DATA["reward"] * n})
        assert_close(many.weights(prediction=str(n)).to_dense(), own.weights().to_dense())
        assert_close(many.predict(DATA["phi"][:5])[:, n], own.predict(DATA["phi"][:5]))


def test_one_diverging_reward_refuses_the_batch_for_all():
    together, apart = together_and_apart({"algorithm": "td", "alpha": 0.02})
    learn(together, apart, 0, 43)
    with pytest.raises(TdserveError) as refusal:
        together.learn_many(**{**DATA, "phi": 1e40 * DATA["phi"], "reward": REWARDS})
    assert refusal.value.code == "diverged"
    learn(together, apart, 43, 60)
    assert_equal(together, apart)


@pytest.mark.parametrize(
    ("name", "place", "value"),
    [
        ("pending_counts", 0, 8),
        ("pending_counts", 0, -1),
        ("pending_counts", 1, FEATURES + 1),
        ("pending_counts", 1, -1),
        ("pending_features", 0, FEATURES),
        ("pending_directions", slice(None), 0),
    ],
)
def test_pending_steps_that_would_lead_out_of_bounds_are_refused(name, place, value, monkeypatch, tmp_path):
    update = ManyRewards.update

    def spoil(self, state, *arguments):
        carry = update(self, state, *arguments)
        state[name][place] = value
        return carry

    monkeypatch.setattr(ManyRewards, "update", spoil)
    together, _ = together_and_apart({"algorithm": "td", "alpha": 0.02})
    together.learn_many(**{**part(DATA, 0, 7), "reward": REWARDS[:7]})
    together.save(tmp_path / "saved.npz")
    with pytest.raises(TdserveError, match="pending steps"):
        Learner.load(tmp_path / "saved.npz")
