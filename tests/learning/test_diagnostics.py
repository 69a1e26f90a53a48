"""Diagnostics against the same figures worked out from every stored prediction and reward."""

import copy

import numpy as np
import pytest
from scipy.signal import lfilter
from scipy.sparse import csr_array

from tdserve import Learner
from tdserve.learning.model.streams import MAX_STREAMS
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
            "breaks": 0,
            "forgotten_streams": 0,
            "set_aside": 0,
            "projected_error": None,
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


def walk(seed, count, features):
    """A steady linear process. The reward follows its first feature."""
    rng = np.random.default_rng(seed)
    rows = lfilter([1], [1, -0.5], rng.normal(size=(count + 1, features)), axis=0)
    return {"phi": rows[:-1], "reward": rows[:-1, 0] + 0.3 * rng.normal(size=count), "phi_next": rows[1:]}


@pytest.mark.parametrize("algorithm", ["auto", "lstd"])
@pytest.mark.parametrize(("features", "column", "gain"), [(5, 0, -2), (5, 3, 0.5), (5, 4, 0.2), (40, 35, 1)])
def test_converged_is_not_shown_soon_after_a_change(algorithm, features, column, gain):
    data, learner = walk(0, 50_400, features), Learner(features=features, gamma=0.5, algorithm=algorithm)
    data["reward"][50_000:] += gain * data["phi"][50_000:, column]
    learner.learn_many(**part(data, 0, 50_000))
    assert learner.status == "converged"
    learner.learn_many(**part(data, 50_000, 50_400))
    assert learner.status == "learning"


@pytest.mark.parametrize("seed", range(3))
def test_tdc_stalled_on_bairds_star_is_not_converged_and_the_default_is(seed):
    star = Star(seed, target="solid")
    stalled, solved = Learner(**star.settings, algorithm="tdc"), Learner(**star.settings)
    for _ in range(30):
        stalled.learn_many(**(data := star.steps(1000)))
        solved.learn_many(**data)
        assert stalled.status == "learning"
    assert solved.status == "converged"


def test_the_projected_error_is_the_root_of_the_projected_bellman_error():
    data, theta0 = walk(0, 20_000, 4), np.array([0, 1, 0, -0.5])
    data["rho"] = np.random.default_rng(1).choice([0, 2.0], 20_000)
    stuck = Learner(features=4, gamma=0.5, algorithm="td", alpha=1e-30, theta0=theta0)
    good = Learner(features=4, gamma=0.5)
    for learner in (stuck, good):
        learner.learn_many(**data)
    errors = data["rho"] * (data["reward"] + (0.5 * data["phi_next"] - data["phi"]) @ theta0)
    foretold = data["phi"] @ np.linalg.lstsq(data["phi"], errors)[0]
    assert stuck.describe()["diagnostics"]["projected_error"] == pytest.approx(rms(foretold), rel=0.05)
    assert good.history()["points"][-1]["projected_error"] < 0.05 * rms(foretold)


def test_breaks_are_counted_however_rows_are_spelled_or_split():
    data = walk(0, 300, 50)
    data["phi"] = data["phi"].copy()
    data["phi"][[10, 100, 101, 299], 25] += 1e-3
    data["truncated"] = np.arange(300) == 100  # so that row 101 begins an episode
    learner = Learner(features=50, gamma=0.5, algorithm="td")
    for start in range(0, 300, 50):
        piece = part(data, start, start + 50)
        learner.learn_many(**piece | ({"phi": csr_array(piece["phi"])} if start % 100 else {}))
    diagnostics = learner.describe()["diagnostics"]
    assert diagnostics["breaks"] == 3
    assert diagnostics["return_rmse"] > 0


def test_shuffled_transitions_have_no_return_error():
    order = np.random.default_rng(0).permutation(500)
    learner = Learner(features=3, gamma=0.5)
    learner.learn_many(**{name: column[order] for name, column in walk(0, 500, 3).items()})
    diagnostics = learner.describe()["diagnostics"]
    assert diagnostics["breaks"] == np.count_nonzero(np.diff(order) != 1)
    assert diagnostics["return_rmse"] is diagnostics["baseline_rmse"] is diagnostics["start_value"] is None


def test_forgotten_streams_are_counted_across_a_copy():
    learner = Learner(features=1, gamma=0.5, algorithm="td")
    for number in range(MAX_STREAMS + 2):
        learner.observe([1], stream=str(number))
    assert copy.deepcopy(learner).describe()["diagnostics"]["forgotten_streams"] == 2
