"""What only the in-process learner offers, and what `auto` does with an encoder."""

import copy
import pickle
import sys
from functools import partial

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
    assert learner.predict([1]) == pytest.approx(10, abs=0.5)  # a state that was never seen gets a typical value


def test_the_count_of_weights_is_right_from_the_first_transition():
    learner = Learner(features=3, gamma=0.9)
    learner.learn([1, 0, 0], 1, terminated=True)
    assert learner.describe()["nonzero"] == learner.weights().nonzero == 1


def test_a_snapshot_with_a_foreign_array_is_refused(tmp_path):
    Learner(features=3, gamma=0.9).save(file := tmp_path / "learner.npz")
    np.savez(file, **dict(np.load(file)), extra=np.ones(3))
    with pytest.raises(TdserveError, match=r"extra\.npy does not belong"):
        Learner.load(file)


def interrupted_at(line, call):
    """Raise KeyboardInterrupt at the so-manieth line that the service runs. Say whether it got that far."""

    def trace(frame, event, _):
        nonlocal line
        if event == "line" and (line := line - 1) == 0:
            raise KeyboardInterrupt
        return trace if "tdserve/learning/" in frame.f_code.co_filename else None

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


ROWS = np.random.default_rng(0).random((41, 4))
CALLS = {
    "learn": lambda learner: learner.learn(ROWS[0], 1.0, ROWS[1]),
    "learn_many": lambda learner: learner.learn_many(ROWS[:-1], ROWS[1:, 0], ROWS[1:]),
    "observe_many": lambda learner: learner.observe_many(ROWS[:5], ROWS[:5, 0]),
}


@pytest.mark.parametrize("call", CALLS)
def test_an_interrupt_at_any_line_leaves_a_call_whole_or_undone(call):
    def begun():
        learner = Learner(features=4, gamma=0.9, algorithm="td", alpha=0.01, trace_decay=0.9)
        for n in range(32):  # the last waits for the next call to be scored
            learner.learn(ROWS[n], 1.0, ROWS[n + 1])
        return learner

    def outcome(learner):
        CALLS[call](learner)
        return [learner.steps, *learner.weights().to_dense(), learner.describe()["diagnostics"]["td_rmse"]]

    whole = begun()
    undone, whole = outcome(whole), outcome(whole)
    line = 1
    while interrupted_at(line, partial(CALLS[call], learner := begun())):
        assert outcome(learner) in (pytest.approx(undone), pytest.approx(whole)), line
        line += 1
    assert line > 50


@pytest.mark.parametrize("algorithm", ["tdc", "lstd"])
def test_single_steps_equal_a_batch_through_refusals_reads_and_other_streams(algorithm):
    rng = np.random.default_rng(0)
    rows, rewards = rng.normal(size=(601, 3)), rng.normal(size=600)
    single, batched = (Learner(features=3, gamma=0.9, algorithm=algorithm, trace_decay=0.5) for _ in range(2))
    for start in range(0, 600, 200):
        run, stream = slice(start, start + 200), f"s{start % 400}"
        values = batched.predict_and_learn(rows[:-1][run], rewards[run], rows[1:][run], stream=stream)
        for n, value in enumerate(values, start):
            if n % 170 == 3:
                with pytest.raises(TdserveError, match=r"phi_next\[0\]"):
                    single.learn(rows[n], 1.0, rows[n] * np.nan, stream=stream)
            reply = single.learn(rows[n] if n % 3 else list(rows[n]), rewards[n], rows[n + 1], stream=stream)
            assert (reply.steps, reply.value) == (n + 1, pytest.approx(value))
    assert single.weights().to_dense() == pytest.approx(batched.weights().to_dense())
    assert single.describe()["diagnostics"] == pytest.approx(batched.describe()["diagnostics"])


def test_weights_by_effect_put_a_useless_column_in_tiny_units_last():
    rows = np.random.default_rng(0).normal(size=(2000, 3)) * [1, 1e-6, 10]
    learner = Learner(features=["useful", "tiny", "large"], gamma=0)
    learner.learn_many(rows, rows @ [1, 0, 0.5] + np.random.default_rng(1).normal(size=2000), rows)
    assert learner.weights(top=1).names == ["tiny"]
    ranked = learner.weights(order="effect")
    assert ranked.names == ["large", "useful", "tiny"]
    assert ranked.effects == pytest.approx([5, 1, 0], abs=0.3)
