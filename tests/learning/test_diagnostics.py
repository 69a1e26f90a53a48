"""Diagnostics against the same figures worked out from every stored prediction and reward."""

import numpy as np
import pytest

from tdserve import Learner
from tdserve_client.simulators import Boyan, Chain, Star
from tests.learning.common import differences, new, part, trained, transitions

FROZEN = {"algorithm": "td", "alpha": 1e-30, "theta0": [2, -1, 0.5, 0, 1, 0]}


def rms(numbers):
    return np.sqrt(np.mean(np.square(numbers)))


def returns(data, theta0):
    """Each transition's discounted return. What is cut off is filled in by prediction."""
    result, rest = [], 0.0
    for row in reversed(range(len(data["reward"]))):
        rest = data["phi_next"][row] @ theta0 if data["truncated"][row] else rest
        rest = data["reward"][row] + (0 if data["terminated"][row] else data["gamma"][row] * rest)
        result.append(rest)
    return np.array(result[::-1])


@pytest.mark.parametrize("seed", range(8))
def test_return_errors_are_those_of_the_returns_that_came(seed):
    data, learner = transitions(seed, 900, off_policy=False), new(FROZEN)
    data["terminated"][-1] = True
    values = learner.predict_and_learn(**data)
    came, reported = returns(data, FROZEN["theta0"]), learner.describe()["diagnostics"]
    assert reported["return_rmse"] == pytest.approx(rms(came - values), rel=1e-3)
    assert reported["baseline_rmse"] == pytest.approx(came.std(), rel=1e-3)


def test_a_run_without_end_is_scored_on_recent_predictions():
    never = np.zeros(12_000, bool)
    data = {**transitions(0, 12_000, off_policy=False), "terminated": never, "truncated": never}
    data["reward"][:2000] *= 10
    learner = new(FROZEN)
    errors = returns(data, FROZEN["theta0"]) - learner.predict_and_learn(**data)
    assert learner.describe()["diagnostics"]["return_rmse"] == pytest.approx(rms(errors[-2000:]), rel=0.07)


def test_each_stream_has_its_own_returns():
    runs, learner = [transitions(seed, 300, off_policy=False) for seed in range(3)], new(FROZEN)
    for run in runs:
        run["terminated"][-1] = True
    for start in range(0, 300, 5):
        for number, run in enumerate(runs):
            learner.learn_many(**part(run, start, start + 5), stream=f"run{number}")
    errors = [returns(run, FROZEN["theta0"]) - run["phi"] @ FROZEN["theta0"] for run in runs]
    assert learner.describe()["diagnostics"]["return_rmse"] == pytest.approx(rms(errors), rel=1e-3)


def test_counts_and_means():
    data = transitions(count=120)
    ends = data["terminated"] | data["truncated"]
    described = trained(FROZEN, data).describe()
    assert described["episodes"] == ends.sum() > 2
    assert described["diagnostics"] == pytest.approx(
        {
            "td_rmse": rms(data["reward"] - differences(data) @ FROZEN["theta0"]),
            "return_rmse": None,
            "baseline_rmse": None,
            "start_value": np.mean(data["phi"][np.append(True, ends[:-1])] @ FROZEN["theta0"]),
            "rho_mean": data["rho"].mean(),
            "rho_max": 2,
            "truncated": data["truncated"].sum(),
            "clipped": 0,
        }
    )


def test_each_point_of_the_history_covers_its_own_transitions():
    data = transitions(count=8192)
    errors = data["reward"] - differences(data) @ FROZEN["theta0"]
    points = trained(FROZEN, data).history()["points"]
    assert 32 < len(points) <= 128
    stretches = np.split(errors, [point["steps"] for point in points[:-1]])
    assert [point["td_rmse"] for point in points] == pytest.approx([rms(stretch) for stretch in stretches])


def test_status_goes_from_new_to_converged():
    boyan = Boyan()
    learner = Learner(**boyan.settings)
    statuses = [learner.status]
    for count in 100, 10_000:
        learner.learn_many(**boyan.steps(count))
        statuses.append(learner.status)
    assert statuses == ["new", "learning", "converged"]


@pytest.mark.parametrize("seed", range(5))
def test_td_on_bairds_star_shows_as_diverged_within_1000_steps(seed):
    star = Star(seed, target="solid")
    learner = Learner(**star.settings, algorithm="td", alpha=0.01)
    learner.learn_many(**star.steps(1000))
    assert learner.status == "diverged"


@pytest.mark.parametrize("algorithm", ["auto", "ntd", "td", "tdc", "tdc-rda"])
@pytest.mark.parametrize("problem", [Chain, Boyan, Star])
def test_sound_learning_never_shows_as_diverged(algorithm, problem):
    simulator = problem(seed=1)
    learner = Learner(**simulator.settings, algorithm=algorithm)
    for _ in range(40):
        learner.learn_many(**simulator.steps(100))
        assert learner.status != "diverged"


def test_a_blow_up_in_a_few_states_is_diverged():
    calm = {"phi": [1, 0], "reward": 1.0, "phi_next": [1, 0]}
    runaway = {"phi": [0, 1], "reward": 1.0, "phi_next": [0, 2]}
    learner = Learner(algorithm="td", features=2, gamma=0.9, alpha=0.1)
    for step in range(4000):
        learner.learn(**(runaway if step % 8 == 0 else calm))
    assert learner.status == "diverged"
