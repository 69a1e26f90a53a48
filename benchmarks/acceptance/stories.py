"""Streams whose true values are known at several moments: steady, changing, offset or scarce.

Each is made of `streams` runs that take turns row by row.
"""

from dataclasses import dataclass
from functools import cache

import gymnasium
import numpy as np
from scipy import sparse
from scipy.signal import lfilter

from tdserve import Learner

STEPS, TURN = 24_000, 12_000  # a change comes half way
STEADY, AFTER = (3000, 8000, STEPS), (13_000, 15_000, 18_000, STEPS)
CLIFF, LAKE = "CliffWalking-v1", "FrozenLake8x8-v1"


@dataclass
class Story:
    gamma: float
    columns: dict
    checks: list  # of (steps, rows, true values)
    streams: int = 1

    def follow(self, **settings):
        """Yield the learner, the rows and their values at each check."""
        learner, done = Learner(features=self.columns["phi"].shape[1], gamma=self.gamma, **settings), 0
        for steps, rows, values in self.checks:
            if self.streams == 1 or settings.get("algorithm") == "lstd":  # which, without traces, ignores streams
                learner.learn_many(**{name: column[done:steps] for name, column in self.columns.items()})
            else:
                columns = [_dense(column[done:steps]) for column in self.columns.values()]
                for t, row in enumerate(zip(*columns, strict=True), done):
                    learner.learn(**dict(zip(self.columns, row, strict=True)), stream=f"run{t % self.streams}")
            done = steps
            yield learner, rows, values

    def error(self, **settings):
        """The mean over the checks."""
        checks = self.follow(**settings)
        return np.mean([np.sqrt(np.mean((learner.predict(rows) - v) ** 2)) / v.std() for learner, rows, v in checks])


def tank(seed, streams=1, *, idle=3, later=1.0, fade=0.0, offset=0.0, mixed=True, at=STEADY):
    """A constant, then four levels that pay and idle ones, mixed and in units of 0.1 to 100.

    From half way the pay is multiplied by `later`; by the end it has lost the share `fade`.
    """
    random, levels, gamma = np.random.default_rng(seed), 4 + idle, 0.93
    poles, pay = random.uniform(0.5, 0.95, levels), np.r_[random.uniform(1, 2, 4), np.zeros(idle)]
    x = np.column_stack(
        [lfilter([1], [1, -pole], random.normal(size=(STEPS // streams + 1, streams)), 0).ravel() for pole in poles]
    )
    t = np.arange(STEPS)[:, None]
    pays = pay * (1 - fade * t / STEPS)
    pays[TURN:, :4] *= later
    seen = x @ random.normal(size=(levels, levels)) if mixed else x
    rows = np.c_[np.ones(len(x)), (seen + offset) * 10 ** random.uniform(-1, 2, levels)]
    reward = np.sum(x[:STEPS] * pays, axis=1) + 2 * random.normal(size=STEPS)
    checks = [(n, rows[::61], x[::61] @ (pays[n - 1] / (1 - gamma * poles))) for n in at]
    return Story(gamma, {"phi": rows[:STEPS], "reward": reward, "phi_next": rows[streams:]}, checks, streams)


def pressure(seed, streams=1):
    """Air pressure in pascals, whose departure from the usual is the reward, beside a constant and an idle reading."""
    x = lfilter([0.6], [1, -0.8], np.random.default_rng(seed).normal(size=(STEPS // streams + 1, streams, 2)), 0)
    x = x.reshape(-1, 2)
    rows = np.c_[np.ones(len(x)), 101_325 + 100 * x[:, 0], x[:, 1]]
    columns = {"phi": rows[:STEPS], "reward": x[:STEPS, 0], "phi_next": rows[streams:]}
    return Story(0.9, columns, [(STEPS, rows[::61], x[::61, 0] / (1 - 0.9 * 0.8))], streams)


def customers(seed, streams=1, *, cities=300, steps=8000):
    """Visits until a customer leaves, one time in five. The tier sets what is spent, and the city does not."""
    random = np.random.default_rng(seed)
    tier, city = random.integers(4, size=steps), np.minimum(random.zipf(1.4, steps), cities) - 1
    rows = sparse.hstack([_one_hot(tier, 4), _one_hot(city, cities)], format="csr")
    spent = 5 + 10 * tier
    columns = {"phi": rows, "reward": random.exponential(spent), "phi_next": rows}
    columns["terminated"] = random.random(steps) < 0.2
    return Story(1.0, columns, [(steps, rows[:1500], 5.0 * spent[:1500])], streams)


def table(seed, streams=1, *, name, gamma, greed, acting=None, later=None, prize=None, at=STEADY):
    """A Gymnasium table, valued for a policy that is optimal with chance `greed`, and from half way `later`.

    It acts by that policy, or with chance `acting`. With `prize`, rewards are so many times larger and steps cost 0.01.
    """
    env, moves, rewards, best = _model(name, gamma)
    random, actions = np.random.default_rng(seed), rewards.shape[1]
    scale, cost = (prize, 0.01) if prize else (1, 0)
    targets = [chance * best + (1 - chance) / actions for chance in (greed, later or greed)]
    behaviours = targets if acting is None else [acting * best + (1 - acting) / actions] * 2
    starts = random.choice(len(best), at[-1] + streams, p=env.initial_state_distrib).tolist()
    states, ladders, log = starts[-streams:], np.cumsum(behaviours, axis=2), []
    for t, (choice, luck) in enumerate(random.random((at[-1], 2)).tolist()):
        era, state = int(t >= TURN), states[t % streams]
        action = min(int(ladders[era, state].searchsorted(choice)), actions - 1)
        outcomes = env.P[state][action]  # equally likely
        _, after, reward, done = outcomes[int(luck * len(outcomes))]
        log.append(
            (state, scale * reward - cost, after, targets[era][state, action] / behaviours[era][state, action], done)
        )
        states[t % streams] = starts[t] if done else after
    here, reward, there, rho, done = map(np.array, zip(*log, strict=True))
    probes, checks = random.choice(here[len(here) // 2 :], 500), []
    for n in at:
        policy = targets[n > TURN]
        system = np.eye(len(best)) - gamma * np.einsum("sa,sat->st", policy, moves)
        values = np.linalg.solve(system, np.sum(policy * (scale * rewards - cost), axis=1))
        checks.append((n, _one_hot(probes, len(best)), values[probes]))
    columns = {"phi": _one_hot(here, len(best)), "reward": reward, "phi_next": _one_hot(there, len(best))}
    return Story(gamma, {**columns, "rho": rho, "terminated": done}, checks, streams)


def loop(seed, streams=1, *, states=10, laps=100):
    """One-hot states in a ring, with fixed rewards and no noise."""
    pay, path = np.random.default_rng(seed).random(states), np.arange(states * laps * streams) // streams % states
    values = np.linalg.solve(np.eye(states) - 0.99 * np.roll(np.eye(states), 1, axis=1), pay)
    columns = {"phi": _one_hot(path, states), "reward": pay[path], "phi_next": _one_hot((path + 1) % states, states)}
    return Story(0.99, columns, [(len(path), np.eye(states), values)], streams)


def _dense(column):
    return column.toarray() if sparse.issparse(column) else column


def _one_hot(indices, size):
    return sparse.csr_array((np.ones(len(indices)), indices, np.arange(len(indices) + 1)), (len(indices), size))


@cache
def _model(name, gamma):
    """The environment, its moves and mean rewards by state and action, and its optimal policy."""
    env = gymnasium.make(name).unwrapped
    states, actions = env.observation_space.n, env.action_space.n
    moves, rewards = np.zeros((states, actions, states)), np.zeros((states, actions))
    for state, action in np.ndindex(states, actions):
        for chance, after, reward, done in env.P[state][action]:
            moves[state, action, after] += chance * (not done)
            rewards[state, action] += chance * reward
    q = rewards
    for _ in range(400):
        q = rewards + gamma * moves @ q.max(axis=1)
    return env, moves, rewards, np.eye(actions)[q.argmax(axis=1)]
