"""The screen as users meet it, before each default learner."""

import pickle

import numpy as np
import pytest

from tdserve import Learner
from tests.default.test_screen import plant

pytestmark = pytest.mark.parametrize("algorithm", ["auto", "buffered-lstd"])


def test_observations_count_a_bad_reading_once_and_stay_near_the_clean_run(algorithm):
    rows, reward = plant(n=1500)
    clean, damaged = (Learner(features=4, gamma=0.9, algorithm=algorithm) for _ in range(2))
    sent, paid = rows.copy(), np.r_[0, reward]
    clean.observe_many(rows, paid)
    sent[[2, 900], 1], paid[600] = 850, 1e6
    values = damaged.observe_many(sent, paid)
    assert damaged.describe()["diagnostics"]["set_aside"] == 3
    assert np.abs(values).max() <= 10 * np.abs(reward).max() + 1e-9
    assert np.std(damaged.predict(rows) - clean.predict(rows)) < 0.05 * clean.predict(rows).std()


def test_saving_and_loading_changes_nothing_that_is_held(algorithm):
    rows, reward = plant(n=700)
    rows[3, 2], reward[[200, 400]] = -9999, 1000
    rows[450:, 1] += 500
    whole, reloaded = (Learner(features=4, gamma=0.9, algorithm=algorithm, trace_decay=0.5) for _ in range(2))
    whole.learn_many(rows[:-1], reward, rows[1:])
    for start, stop in ((0, 10), (10, 100), (100, 300), (300, 500), (500, 700)):
        reloaded.learn_many(rows[start:stop], reward[start:stop], rows[start + 1 : stop + 1])
        reloaded = pickle.loads(pickle.dumps(reloaded))
    assert reloaded.describe()["diagnostics"]["set_aside"] == 1
    np.testing.assert_allclose(reloaded.predict(rows), whole.predict(rows), rtol=1e-6, atol=1e-6)


def test_an_early_wild_reward_leaves_other_predictions_and_streams_alone(algorithm):
    rows, reward = plant(n=300)
    rewards = np.c_[reward, np.where(np.arange(300) == 5, 1e7, reward)]
    settings = {"features": 4, "gamma": 0.9, "algorithm": algorithm, "trace_decay": 0.8}
    both, alone = Learner(**settings, predictions=[{"name": "a"}, {"name": "b"}]), Learner(**settings)
    for learner, paid in ((both, rewards), (alone, reward)):
        for start in np.c_[0:150:10, 150:300:10].ravel():
            part = slice(start, start + 10)
            learner.learn_many(rows[:-1][part], paid[part], rows[1:][part], stream=str(start // 150))
    assert both.describe()["predictions"][1]["diagnostics"]["set_aside"] == 1
    np.testing.assert_allclose(both.predict(rows)[:, 0], alone.predict(rows), rtol=1e-6, atol=1e-6)
