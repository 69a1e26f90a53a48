"""td-ist and lars-td give the weights that their definitions ask for, checked from the raw transitions."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_info, threadpool_limits

from tests.learning.common import assert_close, differences, theta, trained, transitions


@st.composite
def problems(draw, counts=(3, 8, 30, 200)):
    """Off-policy too, with fewer transitions than features, and with correlated, repeated or unequally scaled ones."""
    seed, features = draw(st.integers(0, 10**6)), draw(st.integers(2, 20))
    data = transitions(seed, draw(st.sampled_from(counts)), features, off_policy=draw(st.booleans()))
    random, same = np.random.default_rng(seed), np.eye(features)
    mixes = {
        "plain": same,
        "correlated": same + 0.5,
        "scaled": same * 10 ** random.uniform(-1, 1, features),
        "repeated": same[:, random.integers(features, size=features)],
    }
    mix = mixes[draw(st.sampled_from(list(mixes)))]
    return {**data, "phi": data["phi"] @ mix, "phi_next": data["phi_next"] @ mix}


shares = st.sampled_from([0.01, 0.1, 0.5, 1.1])  # of the eta that leaves every weight at zero


def means(data):
    """A / n and b / n."""
    weighted = data["phi"].T * data["rho"] / len(data["rho"])
    return weighted @ differences(data), weighted @ data["reward"]


def downhill(objective, data, weights):
    """Minus the objective's gradient."""
    (a, b), count = means(data), len(data["rho"])
    if objective == "msbe":
        d = differences(data)
        return d.T @ (data["rho"] * (data["reward"] - d @ weights)) / count
    metric = np.linalg.pinv(data["phi"].T @ data["phi"] / count, 1e-13) if objective == "mspbe" else np.eye(len(b))
    return a.T @ metric @ (b - a @ weights)


def assert_balanced(pull, weights, eta, tolerance):
    """The pull on a weight equals eta where it is not zero, and is within eta where it is."""
    excess = np.where(weights != 0, np.abs(pull - eta * np.sign(weights)), np.abs(pull) - eta)
    assert excess.max() <= tolerance * eta + 1e-14


@pytest.mark.parametrize("objective", ["msbe", "mspbe", "neu"])
@settings(max_examples=200)
@given(problems(), shares)
def test_td_ist_minimises_its_objective(objective, data, share):
    eta = share * np.abs(downhill(objective, data, np.zeros(data["phi"].shape[1]))).max()
    weights = theta(trained({"algorithm": "td-ist", "objective": objective, "eta": eta, "refit": False}, data))
    assert_balanced(downhill(objective, data, weights), weights, eta, 1e-3)


@settings(max_examples=400)
@given(problems(), shares)
def test_lars_td_finds_the_penalised_fixed_point(data, share):
    a, b = means(data)
    eta = share * np.abs(b).max()
    weights = theta(trained({"algorithm": "lars-td", "eta": eta}, data))
    pull = b - a @ weights
    if np.linalg.eigvalsh(a + a.T).min() < -1e-12:  # there may be no answer: then that of a larger eta is given
        eta = max(eta, np.abs(pull).max())
    assert_balanced(pull, weights, eta, 1e-6)


@given(problems(counts=(200,)), shares)
def test_refit_is_lstd_on_the_features_kept(data, share):
    chosen = {"algorithm": "td-ist", "eta": share * np.abs(downhill("mspbe", data, 0 * data["phi"][0])).max()}
    kept, refitted = theta(trained(chosen, data, refit=False)) != 0, theta(trained(chosen, data))
    assert not refitted[~kept].any()
    if kept.any():
        narrow = {**data, "phi": data["phi"][:, kept], "phi_next": data["phi_next"][:, kept]}
        assert_close(refitted[kept], theta(trained({"algorithm": "lstd"}, narrow)))


def test_lars_td_treats_tied_features_alike():
    columns = {"phi": np.eye(4), "reward": [2, 2, -2, 0.1], "phi_next": np.zeros((4, 4))}
    assert_close(theta(trained({"algorithm": "lars-td", "eta": 0.1}, columns)), [1.6, 1.6, -1.6, 0])


def test_td_ist_leaves_the_blas_threads_as_they_were():
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(4) as pool:
        before = threadpool_info()
        list(pool.map(lambda seed: trained({"algorithm": "td-ist"}, transitions(seed)), range(12)))
        assert threadpool_info() == before
