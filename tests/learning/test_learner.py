"""What only the in-process learner offers, and what `auto` does with an encoder."""

import copy
import pickle

import numpy as np
import pytest

from tdserve import Learner, TdserveError


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda learner: pickle.loads(pickle.dumps(learner))])
def test_a_copy_goes_on_by_itself_with_its_trace(duplicate):
    learner = Learner(algorithm="td", features=2, gamma=1, alpha=0.5, trace_decay=1)
    learner.learn([1, 0], 0, [0, 1])
    other = duplicate(learner)
    other.learn([0, 1], 1, terminated=True)
    assert other.weights().to_dense().tolist() == [0.5, 0.5]
    assert (learner.steps, learner.weights().nonzero) == (1, 0)


@pytest.mark.parametrize("done", [True, np.False_, [True], np.array([False])])
@pytest.mark.parametrize("call", ["learn", "learn_many"])
def test_done_in_the_place_of_rho_is_refused(call, done):
    learner = Learner(features=2, gamma=0.9)
    with pytest.raises(TdserveError, match="terminated") as refusal:
        getattr(learner, call)([[1, 0]], [1], [[0, 1]], done)
    assert (refusal.value.field, learner.steps) == ("rho", 0)


def test_auto_solves_a_table_of_a_few_thousand_states():
    states = 3 * np.random.default_rng(0).integers(300, size=(20_001, 1)).astype(float)
    learner = Learner(gamma=0.9, encoder=[{"type": "one_hot", "size": 2000}])
    learner.learn_many(states[:-1], np.ones(20_000), states[1:])
    assert learner.predict(states[:100]) == pytest.approx(10, abs=0.02)
    assert learner.weights().nonzero == 300


def test_the_count_of_weights_is_right_from_the_first_transition():
    learner = Learner(features=3, gamma=0.9)
    learner.learn([1, 0, 0], 1, terminated=True)
    assert learner.describe()["nonzero"] == learner.weights().nonzero == 1


def test_a_snapshot_with_a_foreign_array_is_refused(tmp_path):
    Learner(features=3, gamma=0.9).save(file := tmp_path / "learner.npz")
    np.savez(file, **dict(np.load(file)), theta=np.ones(3))
    with pytest.raises(TdserveError, match=r"theta\.npy does not belong"):
        Learner.load(file)
