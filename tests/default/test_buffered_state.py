"""How `buffered-lstd` keeps its state: what must not change what it learns, and what it costs."""

import tracemalloc
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from scipy import sparse

from tdserve import Learner
from tdserve.learning.default.buffered import buffer
from tdserve.learning.default.buffered.algorithm import BufferedLstd
from tdserve_client.batch import Rows
from tdserve_client.errors import InvalidInput
from tests.default.buffering import GAMMA, Run, Walk, dense_walk, table_walk


def mixed_walk(steps, k=600):
    """Rows from empty to full, which fill a buffer of 1 MiB in about 700."""
    random = np.random.default_rng(0)
    walk = dense_walk(steps, k)
    walk.rows *= random.random((steps + 1, k)) < random.choice([0, 0.02, 0.3, 1], (steps + 1, 1))
    return walk


@pytest.mark.parametrize("eta", [None, "auto"])
def test_splits_reads_and_restarts_change_nothing(eta):
    walk, random = mixed_walk(900), np.random.default_rng(1)
    whole, split = Run(600, buffer_mib=1, eta=eta), Run(600, buffer_mib=1, eta=eta)
    expected, predictions = whole.update(walk.batch(0, 900)), []
    for place, (start, stop) in enumerate(pairwise(np.unique([0, 900, *random.integers(900, size=40)]))):
        predictions.append(split.update(walk.batch(start, stop)))
        split.check()
        if place % 13 == 0:
            split.fresh()
        if place % 3 == 0:
            split.state = {name: array.copy() for name, array in split.state.items()}
            split.algorithm = BufferedLstd(split.task)
    assert whole.state["counts"][buffer.DROPPED]
    assert np.array_equal(np.vstack(predictions), expected)
    assert np.array_equal(split.fresh(), whole.fresh())


def test_an_older_state_does_not_get_a_later_ones_solve():
    walk, other = table_walk(200), table_walk(200, seed=1)
    run = Run(2000).learn(walk, 0, 20)
    older = {name: array.copy() for name, array in run.state.items()}, run.carries[0].scalars.copy()
    for stop in range(21, 60):
        run.learn(other, stop - 1, stop)
    run.state, run.carries[0].scalars[:] = older
    assert np.array_equal(run.learn(walk, 20).served(), Run(2000).learn(walk).served())


def test_how_rows_are_spelled_changes_nothing():
    walk, random = mixed_walk(100), np.random.default_rng(1)

    def respelled(rows):
        """In any order, each value in two halves, with some zeros."""
        table = rows.values.reshape(-1, 600)
        places = [random.permutation(np.tile(np.union1d(row.nonzero()[0], [1, 2]), 2)) for row in table]
        values = np.concatenate([row[some] / 2 for row, some in zip(table, places, strict=True)])
        return Rows(values, np.cumsum([0, *map(len, places)], dtype="i4"), np.concatenate(places, dtype="i4"))

    run = Run(600)
    for start in range(0, 100, 10):
        batch = walk.batch(start, start + 10)
        if start % 20:
            batch.phi, batch.phi_next = respelled(batch.phi), respelled(batch.phi_next)
        run.update(batch)
    assert run.state["counts"][buffer.ROWS] == 101
    assert np.array_equal(run.fresh(), Run(600).learn(walk).fresh())


def test_interleaved_streams_keep_their_traces():
    walk, in_turn, interleaved = table_walk(600), Run(2000, trace_decay=0.9), Run(2000, trace_decay=0.9)
    for stream in range(10):
        in_turn.update(walk.batch(60 * stream, 60 * stream + 60), stream)
    for step, stream in np.ndindex(60, 10):
        interleaved.update(walk.batch(60 * stream + step, 60 * stream + step + 1), stream)
    without = Run(2000, trace_decay=0).learn(walk).fresh()
    assert interleaved.state["counts"][buffer.ROWS] == 610
    assert abs(interleaved.fresh() - in_turn.fresh()).max() < 0.2 * abs(without - in_turn.fresh()).max()


@pytest.mark.parametrize("eta", [None, "auto"])
def test_each_reward_gets_the_weights_of_a_learner_of_its_own(eta):
    walk = table_walk(7000, states=10)
    rewards = np.column_stack([walk.rewards, walk.rewards * np.where(np.arange(7000) < 3500, 1e6, -1e6)])
    both = Run(2000, rewards=2, buffer_mib=1, eta=eta).learn(replace(walk, rewards=rewards))
    assert both.state["counts"][buffer.DROPPED]
    assert (both.changes(0), len(both.changes(1)) > 0) == ([], True)
    for reward in range(2):
        alone = Run(2000, buffer_mib=1, eta=eta).learn(replace(walk, rewards=rewards[:, reward]))
        assert np.array_equal(both.served(reward), alone.served())
        assert np.array_equal(both.fresh(reward), alone.fresh())


def test_a_saved_session_is_small_and_goes_on(tmp_path):
    walk, path = table_walk(300), tmp_path / "saved"
    columns = walk.rows[:-1], walk.rewards, walk.rows[1:]
    learner = Learner(features=2000, gamma=GAMMA)
    learner.learn_many(*(column[:163] for column in columns))
    learner.save(path)
    loaded = Learner.load(path)
    for each in (learner, loaded):
        each.learn_many(*(column[163:] for column in columns))
    assert path.stat().st_size < 2**20
    assert np.array_equal(loaded.weights().to_dense(), learner.weights().to_dense())


@pytest.mark.parametrize("eta", [None, "auto"])
@pytest.mark.parametrize(
    ("k", "width", "steps"), [(2000, 1, 7000), (2**16, 8, 300), (1500, 510, 150), (2000, 300, 400)]
)
def test_memory_stays_within_what_is_declared(k, width, steps, eta):
    random = np.random.default_rng(0)
    places = np.concatenate(
        [random.choice(k, width, replace=False) for _ in range(steps + 1)]
        if width > 1
        else [random.integers(k, size=steps + 1)]
    )
    rows = sparse.csr_array((np.ones(len(places)), places, np.arange(steps + 2) * width), (steps + 1, k))
    batch, run = Walk(rows, random.normal(size=steps), None).batch(0, steps), Run(k, buffer_mib=1, eta=eta)
    specs = run.algorithm.arrays
    tracemalloc.start()
    try:
        run.update(batch)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert run.state["counts"][buffer.DROPPED]
    assert all(specs[name].allows(array.shape) for name, array in run.state.items())
    assert peak < run.algorithm.workspace_bytes + sum(spec.nbytes for spec in specs.values())


def test_a_row_too_large_for_the_buffer_is_refused_and_nothing_is_lost():
    walk, learner = table_walk(100, k=5000), Learner(features=5000, gamma=GAMMA, buffer_mib=1)
    learner.learn_many(walk.rows[:-1], walk.rewards, walk.rows[1:])
    before = learner.state()["theta"]
    with pytest.raises(InvalidInput, match="larger buffer_mib"):
        learner.learn(np.ones(5000), 1.0, np.ones(5000))
    assert learner.steps == 100
    assert np.array_equal(learner.state()["theta"], before)


@pytest.mark.parametrize(
    ("name", "place", "value"),
    [
        ("counts", buffer.ROWS, 10**6),
        ("counts", buffer.ENTRIES, 4),
        ("counts", buffer.FEATURES, 1),
        ("counts", buffer.OPEN_FROM, -5),
        ("rows", (3, buffer.START), 10**6),
        ("rows", (3, buffer.SIZE), 2000),
        ("entries", 0, 2000),
        ("entries", 0, -1),
        ("entries", 1, 0x7FC00000),  # NaN
        ("outcomes", (3, buffer.RATIO), -1),
        ("outcomes", (3, buffer.DISCOUNT), 1e9),
        ("seen", slice(None), 255),
        ("lane_features", 0, 2000),
        ("marks", (0, -1), 10**6),
        ("marks", (0, 0), -1),
        ("pending", 0, 10**6),
        ("expected", (0, 0), 0),
    ],
)
def test_a_damaged_state_is_refused(name, place, value):
    run = Run(2000).learn(table_walk(20))
    run.check()
    run.state[name][place] = value
    with pytest.raises(ValueError, match=r"buffer|lanes|solves|blend"):
        run.check()
