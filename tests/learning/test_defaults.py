"""With no tuning, the values come out right."""

import re
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

from benchmarks.problems import (
    grid,
    mountain_car,
    random_chain,
    rbfs,
    simulated,
    theta_to_2theta,
    tiles,
    unstable_chain,
)
from tdserve import Learner
from tdserve.learning.algorithms.registry import METHODS
from tdserve_client.simulators import Chain, Star
from tests.learning.common import assert_close, each, new, theta, trained, transitions

GUARDED = {"algorithm": "tdrc", "w_decay": "auto"}


@pytest.mark.parametrize(
    ("given", "picked"),
    [
        ({"features": 1024}, {"algorithm": "blended-lstd"}),
        ({"features": 1024, "eta": "auto"}, {"algorithm": "blended-lstd"}),
        ({"features": 1024, "eta": 0.1}, {"algorithm": "td-ist"}),
        ({"features": 1024, "ridge": 1}, {"algorithm": "lstd"}),
        ({"features": 1025}, {"algorithm": "buffered-lstd"}),
        ({"features": 1025, "eta": "auto"}, {"algorithm": "buffered-lstd"}),
        ({"features": 1025, "eta": 0.1}, {"algorithm": "tdc-rda", "w_decay": "auto"}),
        ({"features": 1025, "alpha": 0.1}, {"algorithm": "tdrc", "w_decay": 1}),
    ],
)
def test_what_auto_picks(given, picked):
    assert new(given).config.items() >= picked.items()


@pytest.mark.parametrize("algorithm", [name for name in METHODS if name != "true-online-td"])
def test_the_chain_is_learned(algorithm):
    chain = Chain()
    assert chain.rmsve(theta(simulated(chain, 62_000).run(algorithm=algorithm))) < 0.12  # the TD solution has 0.100


@pytest.mark.parametrize(
    "shape", [{}, {"gamma": 0.999}, {"offset": 100}, {"rhos": (0, 4, 0, 0)}, {"rhos": (0, 20, *[0] * 18)}], ids=str
)
def test_auto_learns_random_chains(shape):
    problem = simulated(random_chain(0, **shape), 20_000, scales=10.0 ** np.arange(-5, 5))
    assert problem.error(problem.run()) < 0.1


def test_auto_does_not_diverge_above_1024_features():
    problem = theta_to_2theta(0, 20_000)
    padding = sparse.csr_array((20_000, 1999))
    rows = {name: sparse.hstack([problem.columns[name], padding], format="csr") for name in ("phi", "phi_next")}
    learner = Learner(features=2000, gamma=0.99, theta0=np.eye(1, 2000)[0])
    learner.learn_many(**{**problem.columns, **rows})
    assert np.abs(theta(learner)).max() < 1e-3
    assert problem.run(algorithm="tdrc").status == "diverged"


def test_an_automatic_w_decay_learns_bairds_star():
    problems = [simulated(Star(seed, target="solid"), 50_000) for seed in range(5)]
    assert np.median([problem.error(problem.run(**GUARDED)) for problem in problems]) < 0.4


@pytest.mark.parametrize("seed", range(4))
def test_an_automatic_w_decay_stays_bounded_where_tdrc_does_not(seed):
    problem = simulated(unstable_chain(seed), 50_000)
    assert problem.error(problem.run(**GUARDED)) < min(10, problem.error(problem.run(algorithm="tdrc")) / 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: simulated(Chain(), 20_000),
        lambda: simulated(grid(0), 50_000),
        lambda: mountain_car(0, 50_000, tiles, randomness=0.5),
    ],
    ids=["on-policy", "off-policy grid", "off-policy car"],
)
def test_an_automatic_w_decay_is_tdrc_where_that_is_safe(make):
    problem = make()
    assert_close(theta(problem.run(**GUARDED)), theta(problem.run(algorithm="tdrc")))


@each(
    [
        {"algorithm": "auto", "eta": "auto"},
        {"algorithm": "td-ist"},
        {"algorithm": "lars-td"},
        {"algorithm": "tdc-rda", "w_decay": "auto"},
    ]
)
def test_an_automatic_eta_keeps_exactly_the_true_features(settings):
    chain = Chain(noise=1000 if settings["algorithm"] == "tdc-rda" else 100)
    learner = Learner(**chain.settings, **settings)
    for columns in chain.chunks(episodes=2000):
        learner.learn_many(**columns)
    assert learner.weights().names == ["bit4", "bit2", "bit1"]
    assert chain.rmsve(theta(learner)) <= 0.11


def test_rda_with_an_automatic_eta_hardly_shrinks_the_true_weights():
    problems = [simulated(random_chain(seed, features=5, noise=100), 20_000) for seed in range(5)]
    shares = []
    for problem in problems:
        weights, full = theta(problem.run(algorithm="tdc-rda", w_decay="auto")), theta(problem.run())[:5]
        assert not weights[5:].any()
        shares.append(weights[:5] @ full / (full @ full))
    assert np.mean(shares) > 0.975


def test_rda_with_a_given_eta_thresholds_the_summed_steps():
    state = trained({"algorithm": "tdc-rda", "alpha": 0.02, "eta": 0.01}, transitions(count=500)).state()
    assert_close(state["threshold"], np.full(6, 500 * 0.02 * 0.01))
    assert_close(state["theta"], np.sign(state["y"]) * np.maximum(np.abs(state["y"]) - 0.1, 0))


def test_gtd_ist_keeps_a_clear_signal():
    data = transitions(count=5000)
    assert theta(trained({"algorithm": "gtd-ist"}, data))[0] > 0.7 * theta(trained({"algorithm": "gtd"}, data))[0] > 0


def test_gtd2_does_not_swing_out_on_an_off_policy_table():
    problem = simulated(grid(0), 20_000)
    assert problem.error(problem.run(algorithm="gtd2")) < 10


def test_ilstd_does_not_overshoot_under_a_large_rho():
    table = np.eye(4)[np.arange(300) % 4]
    columns = {"phi": table, "reward": np.ones(300), "phi_next": 0 * table, "rho": 20}
    assert_close(theta(trained({"algorithm": "ilstd"}, columns)), np.ones(4))


@pytest.mark.parametrize("algorithm", ["td", "tdrc", "ntd", "fpkf"])
def test_one_wild_visit_does_no_harm(algorithm):
    problem = simulated(Chain(), 20_000)
    clean = problem.error(problem.run(algorithm=algorithm))
    problem.columns["phi"][5000] *= 1e6
    problem.columns["phi_next"][4999] *= 1e6
    assert problem.error(problem.run(algorithm=algorithm)) == pytest.approx(clean, rel=0.02)


@pytest.mark.parametrize("algorithm", ["td", "tdrc", "ntd"])
def test_clipping_dies_out_on_narrow_rbfs(algorithm):
    problem = mountain_car(0, 100_000, lambda observations: rbfs(observations, 0.06))
    assert problem.error(problem.run(algorithm=algorithm)) < 1.35 * problem.error(problem.run())


def test_a_column_seen_only_in_its_far_tail_gets_no_vast_weight():
    learner = new({}, features=2)
    learner.learn_many(phi=[[1, 1e-80], [1, 3e-80]], reward=[0, 1], terminated=True, phi_next=np.zeros((2, 2)))
    assert learner.predict([1, 1]) == pytest.approx(0.5, abs=0.01)


def test_the_manual_lists_every_algorithm():
    manual = (Path(__file__).parents[2] / "docs" / "algorithms.md").read_text()
    table = manual.partition("## The algorithms")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `([a-z0-9-]+)` \|.*\| ([^|]*) \|$", table, re.MULTILINE)
    listed = {name: set(re.findall(r"`(\w+)`", takes)) for name, takes in rows}
    assert listed == {name: method.defaults.keys() - {"theta0"} for name, method in METHODS.items()}


def bumps(count, sigma):
    """Random states with a reward of 1 and gamma 0.5, so every value is 2."""
    states = np.random.default_rng(0).random((count + 1, 1))
    return states, np.exp(-((states - np.linspace(0, 1, 10)) ** 2) / (2 * sigma**2))


def test_a_column_first_seen_faintly_is_not_thresholded_for_good():
    _, phi = bumps(60_000, 0.07)
    learner = Learner(algorithm="tdc-rda", features=10, gamma=0.5, eta=1e-5)
    learner.learn_many(phi[:-1], np.ones(60_000), phi[1:])
    assert np.sqrt(np.mean((learner.predict(phi) - 2) ** 2)) < 0.05


@pytest.mark.parametrize("encoded", [False, True])
@pytest.mark.parametrize(
    "settings", [{"algorithm": "td"}, {"algorithm": "tdc-ist"}, {"algorithm": "tdc-rda", "eta": 1e-5}]
)
def test_changing_to_automatic_steps_keeps_what_was_learned(settings, encoded, tmp_path):
    states, phi = bumps(20_300, 0.1)
    shape = {"encoder": [{"type": "rbf", "low": 0, "high": 1, "centers": 10}]} if encoded else {"features": 10}
    rows, learner = states if encoded else phi, Learner(gamma=0.5, alpha=0.05, **settings, **shape)
    learner.learn_many(rows[:20_000], np.ones(20_000), rows[1:20_001])
    learner.update(alpha="auto")
    learner.save(tmp_path / "changed.npz")
    learner = Learner.load(tmp_path / "changed.npz")
    learner.learn_many(rows[20_000:-1], np.ones(300), rows[20_001:])
    assert np.sqrt(np.mean((learner.predict(rows) - 2) ** 2)) < 0.15


@pytest.mark.parametrize("seed", range(6))
def test_td_ist_finds_the_minimiser_of_nearly_equal_features(seed):
    random = np.random.default_rng(seed)
    phi, reward = 1 + 0.1 * random.normal(size=(16, 45)), random.normal(size=15)
    a, b = phi[:-1].T @ (phi[:-1] - 0.9 * phi[1:]) / 15, phi[:-1].T @ reward / 15
    eta = 0.001 * np.abs(b).max()
    learner = Learner(algorithm="td-ist", features=45, gamma=0.9, objective="neu", eta=eta, refit=False)
    learner.learn_many(phi[:-1], reward, phi[1:])
    theta = learner.weights().to_dense()
    slope = a.T @ (b - a @ theta)
    assert slope[theta != 0] == pytest.approx(eta * np.sign(theta[theta != 0]), rel=1e-4)
    assert np.abs(slope).max() <= eta * (1 + 1e-4)
