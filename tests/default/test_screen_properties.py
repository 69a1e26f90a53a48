"""What holds for the screen on any stream, however damaged."""

import numpy as np
import pytest

from tests.default.screening import screened, transitions

N, K, REWARDS = 500, 5, 2


def damaged(seed, sparse=False):
    """Dense, offset, rare and heavy-tailed features, with glitches, bursts and changes in them and in the rewards."""
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(N + 1, K))
    rows[:, 1] += 50
    rows[:, 2] *= rng.random(N + 1) < 0.1
    rows[:, 3] = rng.standard_cauchy(N + 1)
    rewards = rows[:-1, :REWARDS] + rng.normal(size=(N, REWARDS))
    for target in (rows, rewards):
        for _ in range(rng.integers(5)):
            start = int(N * rng.random() ** 2)
            part = target[start : start + rng.choice([1, 1, 10, N]), rng.integers(target.shape[1])]
            part[:] = rng.choice([0, 1, 300]) * part + rng.choice([0, 200, -999])
    rho, ends = rng.choice([0, 1, 2.0], N), rng.random((2, N)) < 0.03
    return transitions(rows[:-1], rewards, rows[1:], 0.8, rho, *ends, sparse=sparse)


def learned(batch, cuts=()):
    run = screened(K, REWARDS, decay=0.5)
    for stream, (start, stop) in enumerate([(0, 20), (20, 70), (70, N)]):
        run.learn(batch.part(start, stop, K), [cut - start for cut in cuts if start < cut < stop], stream % 2)
    return run


@pytest.mark.parametrize("seed", range(12))
def test_neither_splits_nor_sparse_rows_change_anything(seed):
    whole = learned(damaged(seed))
    cuts = np.random.default_rng(seed).integers(N, size=150).tolist()
    for other in (learned(damaged(seed), cuts), learned(damaged(seed, sparse=True))):
        np.testing.assert_allclose(other.predictions, whole.predictions, rtol=1e-5, atol=1e-5)
        for name, array in whole.state.items():
            np.testing.assert_allclose(other.state[name], array, rtol=1e-5, atol=1e-5, err_msg=name)
    for name, spec in whole.algorithm.arrays.items():
        assert spec.allows(whole.state[name].shape)
        assert whole.state[name].dtype == spec.dtype
        assert spec.has_gaps or np.isfinite(whole.state[name]).all()
    whole.algorithm.check(whole.state, [])


@pytest.mark.parametrize("seed", range(4))
def test_what_a_copy_may_share_is_never_written_to(seed):
    batch, run = damaged(seed), screened(K, REWARDS)
    for start in range(0, N, 5):
        for name, spec in run.algorithm.arrays.items():
            run.state[name].flags.writeable = not spec.append_only
        run.learn(batch.part(start, start + 5, K))
    np.testing.assert_allclose(run.theta, screened(K, REWARDS).learn(batch).theta, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("rows_phi_indices", K), ("rows_next_indices", -1), ("rows_phi_lengths", 9), ("rows_feature", K),
        ("rows_outcomes", -1), ("owed_phi_indices", K), ("opening_phi_lengths", -1), ("counts", 0.5),
        ("bounds", np.nan), ("features", 1e9), ("pooled", -1), ("wild_rewards", -1), ("rows_step", None),
    ],
)  # fmt: skip
def test_a_malformed_state_is_refused(name, value):
    rows = np.random.default_rng(0).normal(size=(51, K))
    reward = rows[:-1, 1].copy()
    rows[20, 1] = reward[30] = 1e6
    run = screened(K).learn(transitions(rows[:-1], reward, rows[1:]))
    run.algorithm.check(run.state, [])
    if value is None:
        run.state[f"screen_{name}"] = run.state[f"screen_{name}"][1:]
    else:
        run.state[f"screen_{name}"][0] = value
    with pytest.raises(ValueError, match=r"screen|held"):
        run.algorithm.check(run.state, [])
