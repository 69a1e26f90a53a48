"""What `buffered-lstd` learns."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

from tdserve import Learner
from tdserve.learning.default.buffered import scores
from tdserve_client.errors import InvalidInput
from tests.default.buffering import GAMMA, Run, Walk, dense_walk, table_walk


def kept(theta):
    return np.flatnonzero(theta).tolist()


def lstd(walk):
    rows = walk.rows.toarray() if sparse.issparse(walk.rows) else walk.rows
    live, theta = np.flatnonzero(rows.any(axis=0)), np.zeros(rows.shape[1])
    phi, phi_next = rows[:-1, live], rows[1:, live]
    theta[live] = np.linalg.solve(phi.T @ (phi - GAMMA * phi_next), phi.T @ walk.rewards)
    return theta


@pytest.mark.parametrize("make", [table_walk, dense_walk])
def test_noiseless_problems_become_exact(make):
    walk = make(500, noise=0)
    assert walk.error(Run(len(walk.theta)).learn(walk).fresh()) < 1e-3


@pytest.mark.parametrize("make", [table_walk, dense_walk])
def test_steady_problems_are_learned_as_well_as_by_lstd(make):
    walk = make(2000)
    run, limit = Run(len(walk.theta)).learn(walk), walk.error(lstd(walk))
    assert walk.error(run.fresh()) < 1.05 * limit
    assert walk.error(run.served()) < 3 * limit
    assert run.changes() == []


def test_a_long_noiseless_loop_becomes_exact():
    rows, values = sparse.eye_array(2000, format="csr")[np.arange(1501) % 300], np.sin(np.arange(1501) % 300)
    learner = Learner(features=2000, gamma=0.99)
    learner.learn_many(rows[:-1], values[:-1] - 0.99 * values[1:] + (np.arange(1500) % 300 == 0), rows[1:])
    values += 0.99 ** (-np.arange(1501) % 300) / (1 - 0.99**300)
    assert learner.predict(rows) == pytest.approx(values, abs=1e-4)


@pytest.mark.parametrize("seed", range(2))
def test_an_early_blow_up_is_not_held_against_a_lane_for_good(seed):
    """The walk is slow, so the first solves know some bumps only by their far tails."""
    random = np.random.default_rng(seed)
    place = np.cumsum(random.choice([-1, 1, 2], 3001)) % 200 / 200
    rows = np.exp(-((20 * ((place[:, None] - np.arange(20) / 20 + 0.5) % 1 - 0.5)) ** 2) / 2)
    rewards = random.normal(size=3000) + np.sin(2 * np.pi * place[:-1])
    learner = Learner(features=20, gamma=0.99, algorithm="buffered-lstd")
    learner.learn_many(rows[:-1], rewards, rows[1:])
    values = rows @ np.linalg.solve(rows[:-1].T @ (rows[:-1] - 0.99 * rows[1:]), rewards @ rows[:-1])
    assert np.sqrt(np.mean((learner.predict(rows) - values) ** 2)) < 0.03 * values.std()


def test_an_encoders_bumps_get_no_heavier_ridge_for_their_tails():
    random = np.random.default_rng(0)
    places = np.cumsum(random.uniform(-0.05, 0.1, (1201, 2)), axis=0) % 1
    ends, encoder = places[:-1].sum(axis=1) > 1.8, {"type": "rbf", "low": [0, 0], "high": [1, 1], "centers": 16}
    values = 50 + 10 * np.sin(2 * np.pi * places[:, 0])
    rewards = values[:-1] - values[1:] * ~ends + random.normal(size=1200)
    errors = []
    for algorithm in ("buffered-lstd", "lstd"):
        learner = Learner(gamma=1, encoder=encoder, algorithm=algorithm)
        learner.learn_many(obs=places[:-1], reward=rewards, obs_next=places[1:], terminated=ends)
        errors.append(np.linalg.norm(learner.predict(obs=places) - values))
    assert errors[0] < 0.85 * errors[1]  # whose own ridge holds these large values back


def test_a_read_follows_a_change_that_raises_no_alarm():
    walk = dense_walk(9000, k=12, noise=3)
    walk.rewards[8000:] += (walk.rows[:-1, 5] - GAMMA * walk.rows[1:, 5])[8000:] * 1.5
    assert Run(12).learn(walk).fresh()[5] == pytest.approx(1.5, abs=0.4)


@np.errstate(all="ignore")
def test_a_rare_states_few_visits_show_no_change():
    sizes = 1.0 * (np.arange(320) % 40 == 0)
    errors = sizes * np.where(np.arange(320) < 160, 1, -1) * np.random.default_rng(0).normal(1, 0.1, 320)
    assert scores._best_split(sizes, errors)[0] < scores.CHANGE_BAR


def test_bairds_star_is_solved():
    random, features = np.random.default_rng(0), np.column_stack([np.diag([2.0] * 6 + [1]), [1] * 6 + [2]])
    path, theta0 = random.integers(7, size=1001), np.array([1.0] * 6 + [10, 1])
    walk = Walk(features[path], np.zeros(1000), np.zeros(8), rho=7.0 * (path[1:] == 6))
    assert abs(features @ Run(8, theta0=theta0).learn(walk).fresh()).max() < 1e-3


def test_an_unseen_state_gets_a_typical_value():
    walk = table_walk(500)
    unseen = Run(2000).learn(walk).fresh()[walk.theta == 0]
    assert np.ptp(unseen) == 0
    assert unseen[0] == pytest.approx(5, abs=1)


def test_a_feature_met_only_in_next_rows_does_not_upset_the_rest():
    walk = table_walk(600, noise=0)
    batch, strays = walk.batch(0, 600), np.flatnonzero(walk.theta == 0)[:600]
    following = walk.rows[1:] + sparse.csr_array((np.full(600, 1e-3), strays, np.arange(601)), (600, 2000))
    batch.phi_next = type(batch.phi)(following.data, following.indptr.astype("i4"), following.indices.astype("i4"))
    run = Run(2000)
    run.update(batch)
    assert walk.error(run.fresh()) < 0.1


@pytest.mark.parametrize("eta", [None, "auto"])
@pytest.mark.parametrize(
    ("least", "most", "pay", "offset"), [(-6, 9, 1, 3000), (48, 49, 1e48, 0), (-45, -30, 1e-40, 0)]
)
def test_units_and_offsets_do_not_matter(least, most, pay, offset, eta):
    walk = dense_walk(400, k=12, noise=0)
    units, shifts = np.logspace(least, most, 12), np.r_[0, np.full(11, offset)]
    theta = walk.theta - np.eye(12)[0] * (shifts @ walk.theta)
    moved = Walk((walk.rows + shifts) * units, pay * walk.rewards, pay * theta / units)
    assert moved.error(Run(12, eta=eta).learn(moved).fresh()) < 0.02


def test_a_sensor_with_an_offset_works_beside_a_table():
    table, signal = table_walk(1000, noise=0), np.random.default_rng(1).normal(size=1001)
    rows = sparse.hstack([table.rows, 101_325 + 300 * signal[:, None]], "csr")
    theta = np.r_[table.theta - 101_325 / 300, 1 / 300]
    walk = Walk(rows, table.rewards + signal[:-1] - GAMMA * signal[1:], theta)
    assert walk.error(Run(2001).learn(walk).fresh()) < 0.01


def test_a_change_of_rewards_is_followed_and_reported():
    walk = table_walk(9000)
    walk.rewards[6000:] *= -1
    run = Run(2000).learn(walk)
    assert replace(walk, theta=-walk.theta).error(run.served()) < 0.3
    assert 6000 < run.changes()[0] < 8000


def test_learning_goes_on_past_a_full_buffer():
    walk = dense_walk(5000, k=200, noise=0.3)
    run = Run(200, buffer_mib=1).learn(walk, 0, 1100)
    first = walk.error(run.served())
    assert walk.error(run.learn(walk, 1100).fresh()) < 0.75 * first
    assert run.state["counts"][0] < 1000


def test_selection_keeps_the_useful_features_among_others_like_them():
    walk = dense_walk(1500, k=300)
    walk.rows[:, 100:200] = 0.3 * walk.rows[:, 100:200] + walk.rows[:, [3, 7] * 50]
    run = Run(300, eta="auto").learn(walk)
    assert kept(run.fresh()) == kept(run.served()) == [0, 3, 7, 11]
    assert walk.error(run.fresh()) < 0.1


def test_selection_keeps_rare_features_of_sparse_rows():
    random, theta = np.random.default_rng(0), np.zeros(5000)
    rows, theta[[5, 50]] = sparse.random_array((2001, 200), density=0.03, rng=random, format="csr").ceil(), 3
    rows.resize((2001, 5000))
    values = rows @ theta
    walk = Walk(rows, values[:-1] - GAMMA * values[1:] + random.normal(size=2000), theta)
    assert kept(Run(5000, eta="auto").learn(walk).fresh()) == [5, 50]


@pytest.mark.parametrize("buffer_mib", [None, 1])
def test_selection_follows_a_change(buffer_mib):
    before, after = dense_walk(4500, k=200), dense_walk(4500, k=200, useful=(3, 20))
    run = Run(200, eta="auto", buffer_mib=buffer_mib).learn(before, 0, 2500)
    assert kept(run.fresh()) == [0, 3, 7, 11]
    assert kept(run.learn(after, 2500).fresh()) == [0, 3, 20]
    assert run.changes()


def test_selection_finds_a_feature_too_weak_for_any_one_buffer():
    walk = dense_walk(8000, k=200)
    walk.rewards += 0.045 * (walk.rows[:-1, 30] - GAMMA * walk.rows[1:, 30])  # under three standard errors a buffer
    assert kept(Run(200, eta="auto", buffer_mib=1).learn(walk).fresh()) == [0, 3, 7, 11, 30]


def test_a_session_selects_through_a_glitch_and_can_stop_selecting():
    walk = dense_walk(600, k=1100)
    walk.rows[300, 7] = 65535
    learner = Learner(features=1100, gamma=GAMMA, eta="auto")
    learner.learn_many(walk.rows[:-1], walk.rewards, walk.rows[1:])
    assert learner.config["algorithm"] == "buffered-lstd"
    assert kept(learner.weights().to_dense()) == [0, 3, 7, 11]
    learner.update(eta=0)
    assert len(kept(learner.weights().to_dense())) == 1100
    with pytest.raises(InvalidInput, match="name tdc-rda"):
        learner.update(eta=0.1)
