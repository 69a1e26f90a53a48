import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tdserve_client.simulators import Boyan, Chain, Star


def test_the_chain_knows_its_values():
    chain = Chain()
    assert_allclose(chain.true_values, [0.0984, 0.1203, 0.1689, 0.2550, 0.3978, 0.6290, 1], atol=5e-5)
    assert_allclose(chain.visit_shares * 31, [6, 6, 6, 6, 4, 2, 1])
    assert_allclose(chain.td_solution, [0.3361, 0.1753, 0.1029] + [0] * 10, atol=5e-5)
    assert chain.rmsve(chain.td_solution) == pytest.approx(0.1004, abs=5e-5)
    assert (chain.rmsve(chain.theta0), chain.rmspbe(chain.theta0)) == pytest.approx((0.3178, 0.0636), abs=5e-5)
    assert chain.rmspbe(chain.td_solution + np.eye(13)[5]) == pytest.approx(0.3)


@pytest.mark.parametrize(("target", "rmspbe"), [("dotted", 3.4131), ("solid", 8.2214)])
def test_the_star_knows_its_values(target, rmspbe):
    star = Star(target=target)
    assert len(star.settings["theta0"]) == len(star.settings["features"]) == 28
    assert (star.rmsve(star.theta0), star.rmspbe(star.theta0)) == pytest.approx((5.3184, rmspbe), abs=5e-5)
    assert_allclose(Star(target=target, reward=True).true_values, range(1, 8))
    with pytest.raises(ValueError, match="no episodes"):
        star.episodes(1)


def test_boyan_knows_its_values():
    boyan = Boyan()
    assert_allclose(boyan.true_values, -2 * np.arange(1, 13))
    assert_allclose(boyan.td_solution, [-24, -16, -8, 0], atol=1e-9)


@pytest.mark.parametrize(
    "simulator", [Chain(), Boyan(), Star(reward=True, noise=0), Star(target="solid", reward=True, noise=0)]
)
def test_least_squares_on_the_samples_finds_the_td_solution(simulator):
    data = simulator.steps(200_000)
    weighted = data["phi"].T * data["rho"]
    a, b = weighted @ (data["phi"] - simulator.gamma * data["phi_next"]), weighted @ data["reward"]
    theta = np.linalg.lstsq(a, b, rcond=1e-9)[0]
    error = simulator.values(theta - simulator.td_solution) / np.ptp(simulator.true_values)
    assert np.ptp(error) < 0.02
    assert abs(error.mean()) < 0.1  # a discount of 0.99 leaves the common level far less certain


def test_a_step_starts_where_the_last_one_led():
    data = Chain().episodes(2000)
    going_on = ~data["terminated"][:-1]
    assert data["terminated"].sum() == 2000 and data["terminated"][-1]
    assert_array_equal(data["phi"][1:][going_on], data["phi_next"][:-1][going_on])
    assert (data["phi"][1:][~going_on, :3] == [1, 0, 0]).all()
    assert data["phi"][:, 3:].std() == pytest.approx(0.3, rel=0.01)


@given(st.sampled_from([Chain, Star, Boyan]), st.lists(st.integers(0, 9000), min_size=1, max_size=3), st.integers(0, 9))
def test_a_run_depends_on_its_seed_and_not_on_how_it_is_cut(problem, counts, seed):
    simulator = problem(seed, noise=2)
    parts = [simulator.steps(count) for count in counts]
    for field, whole in problem(seed, noise=2).steps(sum(counts)).items():
        assert_array_equal(np.concatenate([part[field] for part in parts]), whole)
    assert not np.array_equal(problem(seed).steps(50)["phi"], problem(seed + 1).steps(50)["phi"])


def test_chunks_of_wide_rows_stay_small():
    sizes = [chunk["phi"].nbytes for chunk in Chain(noise=4997).chunks(steps=300)]
    assert sum(sizes) == 300 * 5000 * 8 and max(sizes) <= 4 * 2**20
