"""Observations teach what the transitions that they imply do, however they are sent."""

import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tdserve import InvalidInput, Learner

TILES = {"encoder": [{"type": "tiles", "low": [-1] * 3, "high": [1] * 3, "tilings": 2, "tiles": 2}]}
SETTINGS = [
    {"features": 3, "algorithm": "tdc", "trace_decay": 0.6},
    {"features": 3, "algorithm": "lstd", "trace_decay": 0.6},
    {"features": 3},
    {**TILES, "algorithm": "td", "trace_decay": 0.6},
]


def episodes(seed, count):
    rng = np.random.default_rng(seed)
    rows = rng.uniform(-1, 1, (count, 3)) * (rng.random((count, 3)) < 0.8)
    flags = {"terminated": rng.random(count) < 0.15, "truncated": rng.random(count) < 0.1}
    return rows, {"reward": rng.normal(size=count), "rho": rng.uniform(0.5, 1.5, count), **flags}


def by_transitions(learner, rows, columns):
    values, last = [], None
    for n, row in enumerate(rows):
        outcome = {name: column[n] for name, column in columns.items()}
        if last is not None:
            learner.learn(last, phi_next=row, **outcome)
        last = None if last is not None and (outcome["terminated"] or outcome["truncated"]) else row
        values.append(learner.predict(row, fresh=False))
    return values


@given(
    st.sampled_from(SETTINGS), st.integers(0, 99), st.lists(st.integers(1, 20), min_size=1, max_size=5), st.booleans()
)
def test_observations_equal_their_transitions_however_they_are_split(settings, seed, sizes, sparse):
    rows, columns = episodes(seed, sum(sizes))
    expected, learner = Learner(gamma=0.9, **settings), Learner(gamma=0.9, **settings)
    wanted, values, start = by_transitions(expected, rows, columns), [], 0
    for size in sizes:
        part = list(rows[start : start + size])
        if sparse and size % 2 and "encoder" not in settings:
            part = [{"indices": row.nonzero()[0], "values": row[row != 0]} for row in part]
        outcomes = {name: column[start : start + size] for name, column in columns.items()}
        if size == 1:
            values.append(learner.observe(part[0], **{name: one[0] for name, one in outcomes.items()}).value)
        else:
            values += list(learner.observe_many(part, **outcomes))
        learner, start = copy.deepcopy(learner), start + size
    assert values == pytest.approx(wanted, abs=1e-8)
    assert learner.steps == expected.steps
    assert learner.weights().to_dense() == pytest.approx(expected.weights().to_dense(), abs=1e-8)
    assert learner.describe()["diagnostics"]["breaks"] == 0


def test_the_first_observation_of_an_episode_needs_no_outcome():
    learner = Learner(features=2, gamma=0.5, algorithm="td", alpha=1.0)
    first = learner.observe([1, 0], terminated=True)
    assert (first.applied, first.steps, first.value, first.td_error) == (0, 0, 0, None)
    with pytest.raises(InvalidInput, match="reward is missing"):
        learner.observe([0, 1])
    assert learner.observe([0, 1], 2).td_error == 2
    last = learner.observe([], 3, terminated=True)
    assert (last.applied, last.steps, last.value) == (1, 2, 0)
    assert learner.observe([0, 1]).value == 3
    assert learner.observe([1, 1], 0, stream="other").applied == 0


def test_an_end_without_a_row_is_not_encoded():
    learner = Learner(
        gamma=1, algorithm="td", alpha=1.0, encoder=[{"type": "tiles", "low": [5], "high": [6], "tilings": 1}]
    )
    values = learner.observe_many([[5.5], [], [5.5]], [np.nan, 4, np.nan], terminated=[False, True, False])
    assert values.tolist() == [0, 0, 4]
    assert learner.describe()["diagnostics"]["clipped"] == 0


def test_a_refused_batch_leaves_the_last_row_as_it_was():
    learner = Learner(features=2, gamma=0, algorithm="td", alpha=1.0)
    learner.observe([1, 0])
    with pytest.raises(InvalidInput) as refusal:
        learner.observe_many([[0, 1], [1, np.inf]], [1, 1])
    assert refusal.value.field == "observe[1][1]"
    learner.observe([0, 1], 5)
    assert learner.weights().to_dense().tolist() == [5, 0]


def test_a_transition_or_a_reset_ends_the_run_of_observations():
    learner = Learner(features=1, gamma=0.5)
    learner.observe([1])
    learner.learn([1], 1, [1])
    assert learner.observe([1], 1).applied == 0
    learner.reset()
    assert learner.observe([1], 1).applied == 0
