"""What the screen sets aside, what it comes to believe, and what it lets through untouched."""

import numpy as np
import pytest
from scipy.signal import lfilter

from tdserve.learning.algorithms.base import Algorithm, Task
from tdserve.learning.default.screen import Screened
from tdserve.learning.model.arrays import ArraySpec
from tdserve_client.batch import NO_VALUES, RHO, Batch, Rows
from tests.default.screening import Run, plain, screened, transitions

N = 2000


def plant(seed=0, n=N):
    """A bias, a temperature near 60 and two other readings, and a noisy reward."""
    rng = np.random.default_rng(seed)
    x = lfilter([1], [1, -0.7], rng.normal(size=(n + 1, 3)), axis=0)
    return np.c_[np.ones(n + 1), x + np.array([60, 0, 0])], x[:-1].sum(1) + rng.normal(size=n)


def stream(rows, reward, **options):
    return transitions(rows[:-1], reward, rows[1:], **options)


def unscreened(batch, width):
    return Run(plain(width, batch.rewards.shape[1])).learn(batch)


def assert_all_learned(batch, width):
    run = screened(width).learn(batch)
    assert run.set_aside() == 0
    np.testing.assert_allclose(run.theta, unscreened(batch, width).theta, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("value", [850, 0, -1e50])
@pytest.mark.parametrize(
    "when", [[0], [2], range(1, 25), range(110, 135), [700, 1500], range(1200, 1500), range(50, N, 150)], ids=str
)
def test_wild_readings_are_as_if_never_sent(when, value, sparse):
    rows, reward = plant()
    wild = np.isin(np.arange(N + 1), when)
    without = stream(rows, reward, rho=1.0 * ~(wild[:-1] | wild[1:]))
    rows[wild, 1] = value
    run = screened(4).learn(stream(rows, reward, sparse=sparse))
    assert run.set_aside() == len(when)
    np.testing.assert_allclose(run.theta, unscreened(without, 4).theta, rtol=1e-6)


def test_recurring_glitches_in_the_bias_stay_out():
    rows, reward = plant(n=6000)
    rows[100::200, 0] = 65535
    assert screened(4).learn(stream(rows, reward + 5)).set_aside() == 30


def test_a_glitch_is_not_borne_out_before_the_usual_error_is_known():
    rows, reward = plant()
    rows[3, 1], reward[:3], reward[3] = 1e6, 0.01, 3
    assert screened(4).learn(stream(rows, reward)).set_aside() == 1


@pytest.mark.parametrize("side", ["phi", "phi_next"])
def test_a_glitch_on_one_side_costs_one_transition(side):
    rows, reward = plant()
    batch = stream(rows, reward)
    getattr(batch, side).values[4 * 900 + 1] = 850
    run = screened(4).learn(batch)
    assert run.set_aside() == 1
    np.testing.assert_allclose(run.theta, unscreened(stream(rows, reward, rho=1.0 * (np.arange(N) != 900)), 4).theta)


def test_the_row_after_an_end_is_never_read():
    rows, reward = plant()
    ends = np.arange(N) % 10 == 9
    batch = transitions(rows[:-1], reward, np.where(ends[:, None], np.nan, rows[1:]), terminated=ends)
    assert_all_learned(batch, 4)


def test_two_glitches_that_the_reward_shares_stay_out():
    rows, _ = plant()
    clean = unscreened(stream(rows, rows[:-1, 1]), 4).theta
    rows[[600, 1500], 1] = 850
    run = screened(4).learn(stream(rows, rows[:-1, 1]))
    assert run.set_aside() == 2
    assert abs(run.theta[0, 1] - clean[0, 1]) < 0.02


@pytest.mark.parametrize("when", [[0], [40], [900], range(900, 930), range(1200, 1500)], ids=str)
def test_a_wild_reward_is_not_learned(when):
    rows, reward = plant()
    clean = unscreened(stream(rows, reward), 4).theta
    reward[when] = -9999
    run = screened(4).learn(stream(rows, reward))
    assert run.set_aside() == len(when)
    assert np.abs(rows @ (run.theta - clean).T).std() < 0.3
    assert run.algorithm.bounds(run.state)[0] > -200


def test_an_error_code_at_an_end_is_held_but_an_early_prize_is_not():
    rows, reward = plant()
    ends = np.arange(N) % 50 == 49
    for row, held in ((49, 0), (999, 1)):
        paid = np.where(np.arange(N) == row, 999, reward)
        assert screened(4).learn(stream(rows, paid, terminated=ends)).set_aside() == held


@pytest.mark.parametrize(("usual", "rare"), [(0, 1), (0, 100), (-1, -100)])
def test_a_first_reward_or_cliff_is_believed_at_once(usual, rare):
    rows = np.eye(5)[np.arange(N + 1) % 5]
    assert_all_learned(stream(rows, np.where(np.arange(N) == 1500, rare, usual)), 5)


def test_a_jackpot_is_paid_in_full_once_it_comes_again():
    rows, reward = plant()
    reward[[500, 1500]] += 1000, 700
    batch = stream(rows, reward, rho=np.random.default_rng(0).uniform(0.5, 1.5, N))
    assert screened(4).learn(batch.part(0, 1500, 4)).set_aside() == 1
    assert_all_learned(batch, 4)


@pytest.mark.parametrize("code", [-9999, 65535, np.float32(999.9)])
def test_an_error_code_that_comes_again_stays_out(code):
    rows, reward = plant()
    clean = unscreened(stream(rows, reward), 4).theta
    reward[[300, 700, 701, 1200, 1900]] = code
    reward[1500] = 1.5 * code  # no witness for it
    run = screened(4).learn(stream(rows, reward, terminated=np.arange(N) == N - 1))
    assert run.set_aside() == 6
    assert np.abs(rows @ (run.theta - clean).T).std() < 0.3


@pytest.mark.parametrize("sign", ["ends", "one state", "keeps coming", "comes often"])
def test_a_penalty_that_looks_like_an_error_code_is_learned(sign):
    rows, reward = plant()
    when = {"keeps coming": range(500, 1700, 100), "comes often": range(500, N, 15)}.get(sign, [500, 1500])
    reward[when] = -9999
    if sign == "one state":
        rows[when] = rows[500]
    assert_all_learned(stream(rows, reward, terminated=(np.arange(N) % 20 == 0) & (sign == "ends")), 4)


def test_a_late_prize_is_paid_along_its_trace():
    rows, reward = plant()
    reward[[499, 1499]] = 1e5
    batch = stream(rows, reward, terminated=np.arange(N) % 20 == 19)
    run = screened(4, decay=0.9).learn(batch)
    np.testing.assert_allclose(run.theta, Run(plain(4, decay=0.9)).learn(batch).theta, rtol=1e-6)
    np.testing.assert_allclose(run.algorithm.bounds(run.state)[1], 1e5)


@pytest.mark.parametrize("quiet", [0, 0.01])
def test_a_rare_event_is_learned_once_the_rewards_bear_it_out(quiet):
    rows, reward = plant()
    event = quiet * np.random.default_rng(1).normal(size=N + 1)
    event[[600, 1100, 1700]] = 50
    assert_all_learned(stream(np.c_[rows, event], reward + 0.2 * event[:-1]), 5)


def test_a_spike_that_the_weights_foretell_is_believed_at_once():
    rows, reward = plant()
    rows[1500, 2] = 1000
    reward[1500] += 1000 / (1 - 0.9 * 0.7)
    assert_all_learned(stream(rows, reward), 4)


def test_a_spike_that_dies_away_is_believed():
    rows, reward = plant()
    tail = 1000 * 0.7 ** np.arange(40)
    rows[1500:1540, 2] += tail
    reward[1500:1540] += tail
    assert_all_learned(stream(rows, reward), 4)


@pytest.mark.parametrize("change", ["scale", "step", "off", "reward", "stuck reward"])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_change_that_lasts_is_learned_from_its_start(change, sparse):
    rows, reward = plant()
    if change == "reward":
        reward[1000:] *= 1000
    elif change == "stuck reward":
        reward[300:] = 500
    else:
        rows[1000:, 1] = {"scale": 1000 * rows[1000:, 1], "step": rows[1000:, 1] + 500, "off": 0}[change]
    assert_all_learned(stream(rows, reward, sparse=sparse), 4)


def test_a_glitch_amid_a_change_stays_out():
    rows, reward = plant()
    rows[1000:, 1] += 500
    rows[1100, 2] = 1e6
    without = stream(rows, reward, rho=1.0 * ~np.isin(np.arange(N), [1099, 1100]))
    np.testing.assert_allclose(screened(4).learn(stream(rows, reward)).theta, unscreened(without, 4).theta, rtol=1e-6)


def test_bumps_and_indicators_may_wake_late():
    place = np.r_[np.random.default_rng(0).uniform(0, 0.1, N - 4), 0.9, 0.5, 0.7, 0.3, 1]
    bumps = np.exp(-(((place[:, None] - np.linspace(0, 1, 6)) / 0.1) ** 2) / 2)
    assert_all_learned(stream(np.c_[bumps, np.eye(11)[(10 * place).astype(int)]], np.sin(100 * place[:-1])), 17)


def test_features_of_unit_scale_are_never_wild():
    rows = np.random.default_rng(0).normal(-0.5, 0.001, (N + 1, 2))
    rows[1000, 0] = rows[1500, 1] = 0.9
    for marks, held in (([False, False], 2), ([True, False], 1), ([True, True], 0)):
        assert screened(2, unit_scale=np.array(marks).copy).learn(stream(rows, np.ones(N))).set_aside() == held


def test_a_glitch_in_one_reward_leaves_the_others_alone():
    rows, reward = plant()
    rewards = np.c_[reward, rows[1:, 1], -reward]
    rewards[[5, 900], [0, 1]] = 1e6
    rewards[[400, 1400], 2] = 1000
    rows[1200, 1] = 850
    shared = screened(4, 3).learn(stream(rows, rewards))
    for j in range(3):
        own = screened(4).learn(stream(rows, rewards[:, j]))
        assert shared.set_aside(j) == own.set_aside() == (2, 2, 1)[j]
        np.testing.assert_allclose(shared.theta[j], own.theta[0], rtol=1e-6)
    parted = Screened(plain(4))
    state = parted.adopt(shared.algorithm, shared.state, [2])
    assert all(spec.allows(state[name].shape) for name, spec in parted.arrays.items())
    assert parted.report(state, 0)["set_aside"] == 1


def test_a_restart_keeps_each_streams_trace_and_drops_the_glitch_from_it():
    (rows, reward), (others, other_reward) = plant(0, 64), plant(1, 64)
    without = stream(others, other_reward, rho=1.0 * ~np.isin(np.arange(64), [5, 6]))
    others[6, 1] = 1e9
    run, expected = screened(4, decay=0.9), Run(plain(4, decay=0.9))
    for learner, second in ((run, stream(others, other_reward)), (expected, without)):
        for t in range(8):
            learner.learn(stream(rows, reward).part(t, t + 1, 4), stream=0).learn(second.part(t, t + 1, 4), stream=1)
    np.testing.assert_allclose(run.state["a"], expected.state["a"])
    assert run.set_aside() == 1


@pytest.mark.parametrize(
    ("rewards", "gamma", "ends", "expected"),
    [
        ([1, -2], 0.9, False, (-20, 10)),
        ([1, 2], 0.9, False, (0, 20)),
        ([0, 5], 0.9, [False, True], (0, 5)),
        ([-1, 5], 1.0, [False, True], (-np.inf, 5)),
        ([0, 0], 1.0, False, (0, 0)),
        ([1, 3], [0.9, 0.5], False, (0, 10)),
    ],
)
def test_bounds_are_what_the_rewards_could_add_up_to(rewards, gamma, ends, expected):
    run = screened(2)
    assert run.algorithm.bounds(run.state) is None
    run.learn(transitions(np.eye(2), rewards, np.eye(2)[::-1], gamma, terminated=ends))
    np.testing.assert_allclose(np.ravel(run.algorithm.bounds(run.state)), expected)


def test_starting_weights_are_not_clipped():
    run = screened(2, theta0=np.array([30.0, -4])).learn(transitions([[1, 0]], [0], [[0, 1]]))
    np.testing.assert_allclose(run.predictions, [[30, -3.6 - 30]])
    assert run.algorithm.bounds(run.state)[1] >= 30


def test_replies_stay_within_the_bounds():
    rows, _ = plant(3)
    rows[900, 1] = 1e9
    reward = np.tanh(rows[:-1, 2])
    batch = stream(rows, reward, gamma=0.5)
    value, error = screened(4).learn(batch).predictions.T
    assert np.abs(unscreened(batch, 4).predictions[:900, 0]).max() > 2 >= np.abs(value).max()
    assert np.abs(error - reward + value).max() <= 1 + 1e-9


@pytest.mark.parametrize("sparse", [False, True])
def test_a_wild_row_has_no_standard_error(sparse):
    rows, reward = plant()
    run = screened(4).learn(stream(rows, reward))
    solution = run.algorithm.solve(run.state, N)
    rows[:, 1] = 850
    run.learn(stream(rows, reward))
    asked = Rows(np.array([1, 60, 0, 0, 1, 850, 0, 0, 1, 0, 1, 1.0]))
    assert solution.stderr(asked.as_sparse(4) if sparse else asked).ravel().tolist() == [1, np.inf, np.inf]


class Counter(Algorithm):
    """Counts what it is given, at any width, and reports a change at each reward of 7."""

    def __init__(self, features):
        super().__init__(Task(None, features, NO_VALUES, False, None))
        self.arrays, self.batches = {"learned": ArraySpec((2,)), "changes": ArraySpec((16,), grows=True)}, []

    def start(self, state):
        pass

    def update(self, state, batch, steps, carry, predictions):
        self.batches.append(batch)
        state["learned"][0] += batch.outcomes[:, RHO].sum()
        state["learned"][1] = np.abs(batch.phi.values).max(initial=state["learned"][1])
        state["changes"] = np.r_[state["changes"], steps + 1 + np.flatnonzero(batch.rewards == 7)]
        predictions[:] = 0
        return carry

    def weights(self, state, indices=None):
        return np.zeros((1, len(indices)))

    def report(self, state, reward):
        return {"changes": state["changes"].astype(int).tolist()}


def test_tame_batches_are_passed_on_as_they_are():
    batch = stream(*plant())
    run = Run(Screened(Counter(4))).learn(batch).learn(batch)
    assert run.algorithm.inner.batches[-1] is batch


def test_changes_are_in_the_sessions_steps():
    rows, reward = plant()
    rows[1000:, 1] += 500
    reward[[499, 1799]] = 7
    run = Run(Screened(Counter(4))).learn(stream(rows, reward))
    assert run.algorithm.report(run.state, 0) == {"changes": [500, 1800], "set_aside": 0}


@pytest.mark.parametrize("sizes", [np.ones, lambda n: np.random.default_rng(0).normal(0, 300, n)])
def test_sparse_rows_of_any_width_take_little_room(sizes):
    width, active = 2**24, 8
    indices = np.random.default_rng(0).integers(width, size=active * (N + 1), dtype=np.int32)
    values, indptr = sizes(len(indices)), active * np.arange(N + 1, dtype=np.int32)
    values[[active * 3, active * 1500]] = 1e6
    phi, phi_next = (Rows(values[part], indptr, indices[part]) for part in (slice(-active), slice(active, None)))
    run = Run(Screened(Counter(width))).learn(Batch(phi, phi_next, np.tile([1, 1, 0.9, 0, 0], (N, 1))))
    assert run.set_aside() == 2
    assert run.state["learned"][0] == N - 4
    assert sum(spec.nbytes for spec in run.algorithm.arrays.values()) < 20 * 2**20


def test_rows_too_large_to_hold_are_still_screened_and_a_change_believed():
    width = 2**18 + 1
    rng, run = np.random.default_rng(0), Run(Screened(Counter(width)))
    row = rng.uniform(1, 2, (1, width))
    for scale in (1,) * 12 + (1e6, 1):
        run.learn(transitions(scale * row, [1], row))
    assert run.state["learned"].tolist() == [13, row.max()]
    for _ in range(6):
        run.learn(transitions(1000 * row, [1], 1000 * row))
    assert run.state["learned"][1] > 1000
