"""What blended-lstd learns depends only on the transitions, and its state stays small and safe."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from tdserve import Learner
from tdserve.learning.algorithms.base import Task
from tdserve.learning.default import blended
from tdserve.learning.default.blended.schedule import PENDING
from tdserve.learning.model.arrays import zeros
from tdserve.learning.settings.fields import Settings
from tests.learning.common import as_sparse, assert_close, differences, new, part, theta, trained, transitions


def changing(seed, count=1500, features=24, density=0.1):
    """Rows that are short and long by chance, and a reward that flips, so that every candidate has a part."""
    columns = transitions(seed, count, features, density)
    columns["reward"][count // 2 :] *= -1
    return columns


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    cuts=st.lists(st.integers(1, 1499), max_size=6, unique=True),
    density=st.sampled_from([0.03, 0.1, 1]),
    given_settings=st.sampled_from([{}, {"trace_decay": 0.7}, {"eta": "auto"}, {"theta0": [1] * 24}]),
)
def test_splitting_reading_and_spelling_change_nothing(cuts, density, given_settings):
    columns = changing(0, density=density)
    whole, learner, edges = trained(given_settings, columns), new(given_settings, features=24), [0, *sorted(cuts), 1500]
    for turn, (start, stop) in enumerate(pairwise(edges)):
        piece = part(columns, start, stop)
        learner.learn_many(**(as_sparse(piece) if turn % 2 else piece))
        learner.weights()
    assert_close(theta(learner), theta(whole), 1e-7)
    rows = columns["phi"][:20]
    assert learner.predict(rows, stderr=True)[1] == pytest.approx(whole.predict(rows, stderr=True)[1], rel=1e-5)


@pytest.mark.parametrize("density", [0.03, 0.1, 1])
def test_the_sums_are_those_of_lstd(density):
    columns = changing(1, density=density)
    state, z = trained({"theta0": [2] * 24}, columns).state(), columns["rho"][:, None] * columns["phi"]
    assert_close(state["a"], z.T @ differences(columns))
    assert_close(state["b"], z.T @ columns["reward"])


@pytest.mark.parametrize("density", [0.03, 1])
def test_each_of_many_rewards_is_learned_as_if_alone(density):
    columns = changing(2, density=density)
    rewards = np.column_stack([np.roll(columns["reward"], 3 * j) * 10.0 ** (j % 3) for j in range(11)])
    together = trained({"predictions": [{"name": f"r{j}"} for j in range(11)]}, {**columns, "reward": rewards})
    rows = columns["phi"][:20]
    for j in (0, 7, 10):
        alone = trained({}, {**columns, "reward": rewards[:, j]})
        assert_close(together.weights(prediction=f"r{j}").to_dense(), theta(alone), 1e-7)
        assert together.predict(rows, stderr=True)[1][:, j] == pytest.approx(alone.predict(rows, stderr=True)[1], 1e-5)


@pytest.mark.parametrize("given_settings", [{}, {"eta": "auto"}], ids=str)
@pytest.mark.parametrize("size", [0, 1e-200, 1e-90, 1e49])
def test_extreme_numbers_never_stop_the_learning(size, given_settings):
    columns = transitions(count=1100)
    learner = trained(given_settings, columns | {name: size * columns[name] for name in ("phi", "phi_next")})
    learner.learn_many(**columns | {"reward": 1e48 * columns["reward"]})
    assert np.isfinite(theta(learner)).all()
    assert not np.isnan(learner.predict(columns["phi"][:5], stderr=True)).any()


def test_waiting_sparse_rows_take_room_for_their_non_zeros():
    rows = sparse.eye_array(1000, format="csr")[np.arange(4001) % 10]
    learner = Learner(features=1000, gamma=0.9)
    learner.learn_many(rows[:-1], np.ones(4000), rows[1:])
    waiting = [array for state in learner._model.states.values() for name, array in state.items() if "block_" in name]
    assert 0 < sum(array.nbytes for array in waiting) < 100_000  # dense rows would take 5 MB


@pytest.mark.parametrize(
    ("name", "place", "value"),
    [("block_columns", 0, 6), ("block_columns", 0, -1), ("block_starts", 1, 7), ("block_starts", 0, 1),
     ("counts", PENDING, 5), ("counts", PENDING, 300), ("counts", PENDING, -1)],
)  # fmt: skip
def test_a_state_that_could_lead_out_of_bounds_is_refused(name, place, value):
    algorithm = blended.unscreened(Task(Settings(gamma=0.9), 6, np.zeros(0), False, None))
    state = zeros(algorithm.arrays)
    for grown, spec in algorithm.arrays.items():
        if spec.grows:
            state[grown] = np.zeros((spec.shape[0] // 256, *spec.shape[1:]), spec.dtype)  # room for two rows
    state["counts"][PENDING], state["block_starts"][1] = 1, 6
    algorithm.check(state, [])
    state[name][place] = value
    with pytest.raises(ValueError, match="inconsistent"):
        algorithm.check(state, [])


def test_an_old_session_saved_within_a_long_block_goes_on_the_same(tmp_path):
    columns = transitions(count=27_000)
    for cut in (26_000, 26_256):  # one of them leaves more rows waiting than a young block holds
        trained({}, part(columns, 0, cut)).save(tmp_path / "old.npz")
        learner = Learner.load(tmp_path / "old.npz")
        learner.learn_many(**part(columns, cut))
        assert_close(theta(learner), theta(trained({}, columns)))
