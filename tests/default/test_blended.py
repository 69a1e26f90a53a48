"""blended-lstd is right on steady, changing, offset and scarce streams, and knows how far."""

import numpy as np
import pytest

from benchmarks.acceptance.families import lake
from benchmarks.acceptance.stories import AFTER, STEPS, TURN, customers, loop, pressure, tank
from benchmarks.problems import simulated
from tdserve import Learner
from tdserve_client.simulators import Star


def last(story, **settings):
    return list(story.follow(**settings))[-1][0]


def changes(learner):
    return learner.describe()["diagnostics"]["changes"]


def test_two_transitions_give_their_values():
    learner = Learner(features=2, gamma=0.9)
    learner.learn([1, 0], 0, [0, 1])
    assert learner.predict([1, 0]) == 0
    learner.learn([0, 1], 1, terminated=True)
    assert learner.predict(np.eye(2)) == pytest.approx([0.9, 1], abs=0.01)


@pytest.mark.parametrize("make", [tank, lambda seed: lake(seed, greed=0.9, at=(8000,))], ids=["tank", "lake"])
def test_a_steady_stream_is_learned_as_well_as_by_lstd(make):
    story = make(0)
    assert story.error() < 1.05 * story.error(algorithm="lstd")
    assert changes(last(story)) == []


def test_noiseless_problems_become_exact():
    assert loop(0).error() < 1e-6
    star = simulated(Star(0, target="solid"), 1000)
    assert star.error(star.run()) < 1e-6


def test_a_change_is_followed_and_reported():
    story = tank(0, later=-1, at=AFTER)
    assert story.error() < 0.25 * story.error(algorithm="lstd")
    assert TURN < changes(last(story))[0] < TURN + 1000


def test_an_offset_costs_nothing():
    assert pressure(0).error() < 0.1
    assert tank(0, offset=10_000).error() == pytest.approx(tank(0).error(), rel=0.02)


def test_a_reading_in_tiny_units_is_learned():
    story = tank(0, at=(3000,))
    usual, units = story.error(), np.r_[1, 1e-9, np.ones(6)]
    story.columns |= {name: story.columns[name] * units for name in ("phi", "phi_next")}
    story.checks = [(steps, rows * units, values) for steps, rows, values in story.checks]
    assert story.error() == pytest.approx(usual, rel=0.01)


def test_rare_idle_categories_are_shrunk():
    assert customers(0, cities=100).error() < 0.25


def test_only_in_a_table_does_an_unseen_state_get_the_typical_value():
    table, readings = Learner(features=9, gamma=0.9), Learner(features=9, gamma=0.9)
    table.learn_many(np.eye(9)[np.arange(80) % 8], np.full(80, 5.0), np.zeros((80, 9)), terminated=True)
    value, stderr = table.predict(np.eye(9)[8], stderr=True)
    assert (value, stderr) == (pytest.approx(5, abs=0.01), np.inf)
    rows = np.c_[np.ones(81), np.random.default_rng(0).normal(size=(81, 7)), np.zeros(81)]
    readings.learn_many(rows[:-1], np.full(80, 5.0), rows[1:])
    assert readings.weights().to_dense()[8] == 0


def test_intervals_cover_the_truth():
    covered = []
    for seed in range(20):
        [(learner, rows, values)] = tank(seed, idle=20, at=(3000,)).follow()
        predicted, stderr = learner.predict(rows, stderr=True)
        covered.append(np.abs(predicted - values) < 1.96 * stderr)
    assert 0.88 < np.mean(covered) < 0.99


def test_early_blunders_do_not_widen_the_intervals_for_good():
    star = Star(0, target="solid", reward=True)
    columns = star.steps(5000)
    learner = Learner(**star.settings)
    learner.learn_many(**columns)
    assert learner.predict(columns["phi"][:20], stderr=True)[1].max() < 0.01


def test_a_mixture_never_seen_has_no_standard_error():
    x = np.random.default_rng(0).normal(size=501)
    rows, learner = np.c_[x, x], Learner(features=2, gamma=0.5)
    learner.learn_many(rows[:-1], x[:-1] + x[1:], rows[1:])
    assert np.isfinite(learner.predict([[1, 1], [1, -1]], stderr=True)[1]).tolist() == [True, False]


@pytest.mark.parametrize(
    ("story", "useful"),
    [({}, [1, 2, 3, 4]), ({"offset": 1000}, [0, 1, 2, 3, 4]), ({"later": [1, 0, 1, 1]}, [1, 3, 4])],
    ids=["steady", "offset", "one goes idle"],
)
def test_an_automatic_eta_keeps_exactly_the_useful_features(story, useful):
    [(learner, rows, values)] = tank(0, idle=30, mixed=False, at=(STEPS,), **story).follow(eta="auto")
    assert sorted(learner.weights().indices) == useful
    assert bool(changes(learner)) == ("later" in story)
    predicted, stderr = learner.predict(rows, stderr=True)
    assert np.mean(np.abs(predicted - values) < 4 * stderr) > 0.95
    assert stderr.mean() < 0.2 * values.std()


def test_an_automatic_eta_keeps_a_table_whose_states_all_matter():
    story = lake(0, greed=0.9, at=(12_000,))
    assert story.error(eta="auto") < 1.5 * story.error()


def test_a_row_of_dropped_features_is_not_certain_to_be_worth_nothing():
    random = np.random.default_rng(0)
    rows, learner = random.normal(size=(501, 2)), Learner(features=2, gamma=0.5, eta="auto")
    learner.learn_many(rows[:-1], rows[:-1, 0] + random.normal(size=500), rows[1:])
    values, errors = learner.predict([[1, 1], [0, 1], [0, 0]], stderr=True)
    assert 0 < errors[0] < 0.2
    assert (values[1:].tolist(), errors[1:].tolist()) == ([0, 0], [np.inf, 0])


def test_eta_can_be_given_and_changed_later():
    learner = last(tank(0, idle=10, mixed=False, at=(5000,)), theta0=np.ones(15))
    dense = learner.weights().to_dense()
    learner.update(eta="auto")
    assert sorted(learner.weights().indices) == [1, 2, 3, 4]
    learner.update(eta=0)
    assert learner.weights().to_dense() == pytest.approx(dense, rel=0.01, abs=1e-3)
    learner.update(eta=1e6)
    assert learner.weights().nonzero == 0
