"""The wrapper against a log kept underneath every autoreset. LSTD with traces is sensitive to each transition and
each episode's end, but not to how streams interleave."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from tdserve import Learner
from tdserve_client import Client, TdserveError
from tdserve_client.gym import LearnValues

TRACED = {"algorithm": "lstd", "gamma": 0.9, "trace_decay": 0.8}
TABLE = TRACED | {"encoder": [{"type": "one_hot", "size": 5}]}


def rho(obs, action):
    return 0.5 + 0.1 * obs[0] + 0.4 * action


class Corridor(gym.Env):
    """Five places; the last one ends the episode, as does the sixth step. It logs what really happened."""

    observation_space = spaces.Box(0, 4, (1,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, reuse_buffer=True):
        self.place = np.zeros(1)
        self.reuse_buffer = reuse_buffer
        self.log = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.log:
            self.log[-1]["truncated"] = not self.log[-1]["terminated"]
        self.place[0], self.age = self.np_random.integers(3), 0
        return self.seen(), {}

    def step(self, action):
        obs = self.place.copy()
        self.place[0] = max(obs[0] + (1 if action else -1), 0)
        self.age += 1
        reward, ends = self.np_random.normal(1), {"terminated": self.place[0] == 4, "truncated": self.age == 6}
        self.log.append({"obs": obs, "reward": reward, "obs_next": self.place.copy(), "rho": rho(obs, action), **ends})
        return self.seen(), reward, *ends.values(), {}

    def seen(self):
        return self.place if self.reuse_buffer else self.place.copy()


def assert_learned(session, *logs):
    expected = Learner(**TABLE)
    for log in logs:
        for transition in [*log[:-1], log[-1] | {"truncated": True}]:
            expected.learn(**transition)
    assert session.weights().steps == expected.steps
    assert session.weights().to_dense() == pytest.approx(expected.weights().to_dense(), abs=1e-8)


@pytest.mark.parametrize("flush_chance", [0, 0.5])
def test_episodes_that_end_are_cut_or_are_abandoned(client, name, flush_chance):
    rng, corridor, session = np.random.default_rng(0), Corridor(), client.session(name, **TABLE)
    with LearnValues(corridor, session, rho=rho) as env:
        env.reset(seed=0)
        for _ in range(200):
            _, _, terminated, truncated, _ = env.step(rng.integers(2))
            if rng.random() < flush_chance:
                env.flush()
                assert session.weights().steps == len(corridor.log)
            while terminated or truncated or rng.random() < 0.1:
                env.reset()
                terminated = truncated = False
    assert_learned(session, corridor.log)


def test_an_abandoned_episode_counts_as_truncated(client, name):
    session = client.session(name, **TABLE)
    with LearnValues(Corridor(), session) as env:
        for _ in range(3):
            env.reset(seed=0)
            env.step(0)
    assert session.describe()["diagnostics"]["truncated"] == 2


def test_the_last_step_is_learned_if_the_client_closes_first(server, client, name):
    with Client(server.url) as first:
        env = LearnValues(Corridor(), first.session(name, **TABLE), rho)
        env.reset(seed=0)
        env.step(0)
        env.step(0)
    assert client.session(name).steps == 2
    env.close()


def test_a_single_environment_that_resets_itself(client, name):
    corridor, session = Corridor(), client.session(name, **TABLE)
    with LearnValues(gym.wrappers.Autoreset(corridor), session, rho=rho) as env:
        env.reset(seed=0)
        for action in np.random.default_rng(0).integers(2, size=100):
            env.step(action)
    assert_learned(session, corridor.log)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])
def test_vector_environments_with_partial_resets(client, name, vector, mode):
    rng = np.random.default_rng(1)
    corridors = vector([lambda: Corridor(reuse_buffer=False)] * 3, autoreset_mode=mode, copy=False)
    session = client.session(name, **TABLE)
    with LearnValues(corridors, session, rho=rho) as envs:
        assert isinstance(envs, gym.vector.VectorEnv)
        envs.reset(seed=0)
        for _ in range(100):
            _, _, terminated, truncated, _ = envs.step(rng.integers(2, size=3))
            chosen = (rng.random(3) < 0.1) | ((terminated | truncated) & (mode is AutoresetMode.DISABLED))
            if chosen.any():
                envs.reset(options={"reset_mask": chosen})
        logs = corridors.get_attr("log")
    assert_learned(session, *logs)


def test_infos_may_be_a_list_when_environments_reset_in_the_same_step(client, name):
    corridors = SyncVectorEnv([lambda: Corridor(reuse_buffer=False)] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    session = client.session(name, **TABLE)
    with LearnValues(gym.wrappers.vector.DictInfoToList(corridors), session, rho=rho) as envs:
        envs.reset(seed=0)
        for actions in np.random.default_rng(0).integers(2, size=(30, 2)):
            envs.step(actions)
    assert_learned(session, *corridors.get_attr("log"))


def test_each_prediction_may_have_its_own_ratio():
    corridor = Corridor()
    learner = Learner(**TABLE, predictions=[{"name": "acting"}, {"name": "other", "policy": "other"}])
    with LearnValues(gym.wrappers.Autoreset(corridor), learner, rho=lambda *step: [1, rho(*step)]) as env:
        env.reset(seed=0)
        for action in np.random.default_rng(0).integers(2, size=60):
            env.step(action)
    alone = Learner(**TABLE)
    for transition in corridor.log:
        alone.learn(**transition)
    assert learner.weights(prediction="other").to_dense() == pytest.approx(alone.weights().to_dense(), abs=1e-8)


def test_features_of_ones_own_may_be_sparse_and_reuse_a_buffer(client, name):
    row = {"indices": [0]}

    def features(obs):
        row["indices"][0] = int(obs[0])
        return row

    corridor, session = Corridor(), client.session(name, features=5, **TRACED)
    with LearnValues(gym.wrappers.Autoreset(corridor), session, rho=rho, features=features) as env:
        env.reset(seed=0)
        for action in np.random.default_rng(0).integers(2, size=100):
            env.step(action)
    assert_learned(session, corridor.log)


class Fixed(gym.Env):
    """Episodes of one step, from one observation, that pay 1."""

    action_space = spaces.Discrete(1)

    def __init__(self, space, obs):
        self.observation_space, self.obs, self.closed = space, obs, False

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, action):
        return self.obs, 1, True, False, {}

    def close(self):
        self.closed = True


def raw(count, **settings):
    return {"features": count, "encoder": [{"type": "raw"}], **settings}


@pytest.mark.parametrize("vectorised", [False, True])
@pytest.mark.parametrize(
    ("space", "obs", "settings", "row"),
    [
        (spaces.Box(0, 9, (2, 2)), np.float32([[1, 2], [3, 4]]), raw(4), [1, 2, 3, 4]),
        (spaces.Discrete(5, start=-2), 1, raw(1), [3]),
        (spaces.Discrete(5), 1, raw(1, index_base=1), [2]),
        (spaces.MultiDiscrete([3, 3], start=[1, -1]), np.array([2, 1]), raw(2), [1, 2]),
        (spaces.Tuple([spaces.Discrete(4, start=1), spaces.Box(0, 9, (2,))]), (3, np.ones(2)), raw(3), [2, 1, 1]),
        (spaces.Dict(a=spaces.MultiBinary(2), b=spaces.Discrete(9)), {"b": 7, "a": np.int8([0, 1])}, raw(3), [0, 1, 7]),
        (spaces.Discrete(3, start=1), 2, {"features": 3}, [0, 1, 0]),
    ],
)
def test_observations_are_flattened(client, name, space, obs, settings, row, vectorised):
    session = client.session(name, algorithm="td", alpha=1, gamma=1, **settings)
    inner = SyncVectorEnv([lambda: Fixed(space, obs)]) if vectorised else Fixed(space, obs)
    with LearnValues(inner, session) as env:
        env.reset()
        env.step([0] if vectorised else 0)
        assert env.row(obs).tolist() == row
    assert session.weights().to_dense().tolist() == row


def test_observations_of_no_fixed_length_are_refused(client, name):
    with pytest.raises(TypeError, match="features="):
        LearnValues(Fixed(spaces.Sequence(spaces.Discrete(2)), ()), client.session(name, **TABLE))


def test_a_refusal_is_raised_and_the_environment_still_closes(client, name):
    inner = Fixed(spaces.Discrete(9), 8)
    env = LearnValues(inner, client.session(name, **TABLE))
    with pytest.raises(TdserveError, match="0 to 4"), env:
        env.reset()
        env.step(0)
    assert inner.closed
    env.close()


def test_a_learner_stands_in_for_a_session():
    rng, learner = np.random.default_rng(0), Learner(**TABLE)
    alone, *together = corridors = [Corridor() for _ in range(4)]
    with LearnValues(alone, learner, rho) as env:
        for seed in range(30):
            env.reset(seed=seed)
            while not any(env.step(rng.integers(2))[2:4]) and rng.random() < 0.8:
                env.flush()
    with LearnValues(SyncVectorEnv([lambda each=each: each for each in together]), learner, rho) as env:
        env.reset(seed=0)
        for _ in range(60):
            env.step(rng.integers(2, size=3))
    assert_learned(learner, *(corridor.log for corridor in corridors))


def test_what_cannot_learn_and_a_boolean_ratio_are_refused(client):
    with pytest.raises(TypeError, match=r"Client\.session"):
        LearnValues(Corridor(), client)
    with LearnValues(Corridor(), Learner(**TABLE), lambda obs, action: action == 1) as env:
        env.reset()
        with pytest.raises(TdserveError, match="rho is a ratio"):
            env.step(1)
