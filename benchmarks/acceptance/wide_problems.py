"""Problems with thousands to millions of features, and known values. Each is made from a seed and a number of steps."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import gymnasium
import numpy as np
from scipy import sparse

PIECE = 2000  # rows made at a time, since all of a dense problem's would take gigabytes


@dataclass
class Problem:
    settings: dict
    states: np.ndarray  # of each transition
    next_states: np.ndarray
    outcomes: dict  # reward, and any of rho, terminated and truncated
    probes: np.ndarray  # states
    values: np.ndarray
    rows: Callable = field(default=lambda states: states)
    unit: float | None = None  # of the error, where it is not the best constant's

    def teach(self, learner, start, stop):
        for first in range(start, stop, PIECE):
            part = slice(first, min(stop, first + PIECE))
            outcomes = {name: column[part] for name, column in self.outcomes.items()}
            learner.learn_many(phi=self.rows(self.states[part]), phi_next=self.rows(self.next_states[part]), **outcomes)

    def teach_interleaved(self, learner, start, stop, streams=10):
        """Each stream has its own stretch of the data, and sends one transition in its turn."""
        for step in range(start, stop):
            turn, stream = divmod(step, streams)
            at = stream * len(self.states) // streams + turn
            outcome = {name: column[at] for name, column in self.outcomes.items()}
            learner.learn(obs=self.states[at], obs_next=self.next_states[at], **outcome, stream=str(stream))

    def error(self, learner, **how):
        learner.weights(top=1)  # so that the prediction leaves nothing out
        errors = learner.predict(self.rows(self.probes), **how) - self.values
        return np.sqrt(np.mean(errors**2)) / (self.unit or self.values.std())


def one_hot(indices, k):
    """A row for each row of indices."""
    count, width = indices.shape
    return sparse.csr_array((np.ones(indices.size), indices.ravel(), width * np.arange(count + 1)), (count, k))


# Control, with Gymnasium's dynamics on arrays of states.


@dataclass(frozen=True)
class Control:
    start: Callable  # (random, count) to states
    usual_action: Callable
    move: Callable  # (states, actions) to next states, rewards, and whether each ended
    actions: int
    randomness: float  # how often the policy acts at random
    gamma: float

    def act(self, random, states, randomness):
        """Actions, and their ratios."""
        usual, at_random = self.usual_action(states), random.random(len(states)) < randomness
        actions = np.where(at_random, random.integers(self.actions, size=len(states)), usual)
        target, behaviour = (e / self.actions + (1 - e) * (actions == usual) for e in (self.randomness, randomness))
        return actions, target / behaviour

    def drive(self, seed, steps, randomness, length=1000):
        """Runs of `length` steps, one after another."""
        random, runs, log = np.random.default_rng(seed), -(-steps // length), []
        states = self.start(random, runs)
        for step in range(length):
            actions, rho = self.act(random, states, randomness)
            after, rewards, ended = self.move(states, actions)
            log.append((states, after, rewards, rho, ended, ~ended & (step == length - 1)))
            states = np.where(ended[:, None], self.start(random, runs), after)
        states, after, *outcomes = (np.concatenate(np.stack(column, 1))[:steps] for column in zip(*log, strict=True))
        return states, after, dict(zip(("reward", "rho", "terminated", "truncated"), outcomes, strict=True))


@cache
def _rollouts(task):
    """300 states that the policy visits, and the mean of 200 returns from each."""
    random = np.random.default_rng(1000)
    probes = random.choice(task.drive(1000, 50_000, task.randomness)[0], 300, replace=False)
    states = probes.repeat(200, axis=0)
    returns, running, discount = np.zeros(len(states)), np.arange(len(states)), 1.0
    while len(running) and discount > 1e-3:
        states, rewards, ended = task.move(states, task.act(random, states, task.randomness)[0])
        returns[running] += discount * rewards
        states, running, discount = states[~ended], running[~ended], discount * task.gamma
    return probes, returns.reshape(300, 200).mean(axis=1)


def _move_car(states, actions):
    speed = np.clip(states[:, 1] + 0.001 * (actions - 1) - 0.0025 * np.cos(3 * states[:, 0]), -0.07, 0.07)
    place = np.clip(states[:, 0] + speed, -1.2, 0.6)
    speed *= (place > -1.2) | (speed > 0)
    return np.column_stack([place, speed]), -np.ones(len(states)), (place >= 0.5) & (speed >= 0)


def _move_pole(states, actions):
    _, speed, angle, spin = states.T
    push = (20.0 * actions - 10 + 0.05 * spin**2 * np.sin(angle)) / 1.1
    turn = (9.8 * np.sin(angle) - np.cos(angle) * push) / (0.5 * (4 / 3 - 0.1 * np.cos(angle) ** 2 / 1.1))
    states = states + 0.02 * np.column_stack([speed, push - 0.05 * turn * np.cos(angle) / 1.1, spin, turn])
    return states, np.ones(len(states)), (abs(states[:, 0]) > 2.4) | (abs(states[:, 2]) > 0.2095)


def _move_pendulum(states, actions):
    angle, spin, torque = np.arctan2(states[:, 1], states[:, 0]), states[:, 2], 2.0 * (actions - 1)
    rewards = -(angle**2 + 0.1 * spin**2 + 0.001 * torque**2)
    spin = np.clip(spin + 0.05 * (15 * np.sin(angle) + 3 * torque), -8, 8)
    return _pendulum_state(angle + 0.05 * spin, spin), rewards, np.zeros(len(states), bool)


def _pendulum_state(angle, spin):
    return np.column_stack([np.cos(angle), np.sin(angle), spin])


CAR = Control(
    lambda random, count: random.uniform([-0.6, 0], [-0.4, 0], (count, 2)),
    lambda states: 2 * (states[:, 1] >= 0), _move_car, actions=3, randomness=0.2, gamma=0.99,
)  # fmt: skip
POLE = Control(
    lambda random, count: random.uniform(-0.05, 0.05, (count, 4)),
    lambda states: 1 * (states[:, 2] + 0.3 * states[:, 3] > 0), _move_pole, actions=2, randomness=0.7, gamma=0.99,
)  # fmt: skip
PENDULUM = Control(
    lambda random, count: _pendulum_state(*random.uniform([-np.pi, -1], [np.pi, 1], (count, 2)).T),
    lambda states: 2 * (states[:, 2] >= 0), _move_pendulum, actions=3, randomness=0.9, gamma=0.95,
)  # fmt: skip


def _tiled(task, seed, steps, randomness=None, **tiles):
    settings = {"gamma": task.gamma, "encoder": [{"type": "tiles", **tiles}]}
    return Problem(settings, *task.drive(seed, steps, randomness or task.randomness), *_rollouts(task))


def car(seed, steps, randomness=None, tiles=32, change=None):
    """MountainCar, pushing with the velocity. Another `randomness` is off-policy. Rewards flip at `change`."""
    problem = _tiled(CAR, seed, steps, randomness, low=[-1.2, -0.07], high=[0.6, 0.07], tilings=16, tiles=tiles)
    if change:
        problem.outcomes["reward"][change:] *= -1
        problem.values = -problem.values
    return problem


def pole(seed, steps):
    high = np.array([2.4, 3, 0.21, 3.5])
    return _tiled(POLE, seed, steps, low=-high, high=high, tilings=16, tiles=14)


def pendulum(seed, steps):
    """With the default tiles, of which there are 4,096."""
    return _tiled(PENDULUM, seed, steps, low=[-1, -1, -8], high=[1, 1, 8])


# Chains of numbered states.


def _walk(random, steps, successors, target, behaviour, length=200):
    """Runs from random states. Return states, next states, and the outcomes but for the rewards."""
    runs = -(-steps // length)
    actions, path = (
        random.choice(len(target), (runs, length), p=behaviour),
        [random.integers(len(successors), size=runs)],
    )
    for step in range(length):
        path.append(successors[path[-1], actions[:, step]])
    path, actions = np.array(path).T, actions.ravel()[:steps]
    outcomes = {"rho": np.divide(target, behaviour)[actions], "truncated": np.arange(steps) % length == length - 1}
    return path[:, :-1].ravel()[:steps], path[:, 1:].ravel()[:steps], outcomes


def _values(rewards, successors, target, gamma):
    values = np.zeros(len(rewards))
    for _ in range(int(15 / (1 - gamma))):
        values = rewards + gamma * (values[successors] @ target)
    return values


@cache
def _torus(side, axes, gamma):
    """Steps up an axis are four times as likely as steps down. The mean reward is 1 plus six waves."""
    cells, random = np.indices((side,) * axes).reshape(axes, -1).T, np.random.default_rng(1)
    moves, target = np.r_[np.eye(axes, dtype=int), -np.eye(axes, dtype=int)], np.repeat([0.8, 0.2], axes) / axes
    successors = np.column_stack([np.ravel_multi_index((cells + m).T, (side,) * axes, mode="wrap") for m in moves])
    waves = np.sin(2 * np.pi * cells @ random.integers(-2, 3, (axes, 6)) / side + random.uniform(0, 6, 6))
    pay = 1 + waves.sum(axis=1) / 3**0.5
    return cells, successors, target, pay, _values(pay, successors, target, gamma)


def grid(seed, steps, off_policy=False):
    """A table of 100 x 100 cells."""
    random, (_, successors, target, pay, values) = np.random.default_rng(seed), _torus(100, 2, 0.99)
    states, after, outcomes = _walk(random, steps, successors, target, np.full(4, 0.25) if off_policy else target)
    outcomes["reward"] = pay[states] + random.normal(size=steps)
    settings = {"gamma": 0.99, "encoder": [{"type": "one_hot", "size": len(pay)}]}
    return Problem(settings, states[:, None], after[:, None], outcomes, np.arange(len(pay))[:, None], values)


@cache
def _embedding(k):
    """The cells of a torus, through a random ReLU network."""
    random, angles = np.random.default_rng(7), 2 * np.pi * _torus(20, 3, 0.95)[0] / 20
    first = np.column_stack([np.cos(angles), np.sin(angles)]) @ random.normal(size=(6, 64)) * 2 / 6**0.5
    hidden = np.maximum(first + random.normal(size=64) * 0.5, 0)
    return np.maximum(hidden @ random.normal(size=(64, k)) / 8 + random.normal(size=k) * 0.2, 0).astype(np.float32)


def dense(seed, steps, k=2048):
    random, (_, successors, target, pay, values) = np.random.default_rng(seed), _torus(20, 3, 0.95)
    states, after, outcomes = _walk(random, steps, successors, target, target)
    outcomes["reward"] = pay[states] + random.normal(size=steps)
    probes = np.arange(0, len(pay), 7)
    return Problem(
        {"gamma": 0.95, "features": k}, states, after, outcomes, probes, values[probes], _embedding(k).__getitem__
    )


def maze(seed, steps, side=36):
    """The only reward is 1 in the far corner. That and twelve holes end an episode."""
    random, (row, column) = np.random.default_rng(seed), np.divmod(np.arange(side**2), side)
    moves, target = [(1, 0), (0, 1), (-1, 0), (0, -1)], np.array([3, 3, 1, 1]) / 8
    successors = np.column_stack(
        [side * (row + a).clip(0, side - 1) + (column + b).clip(0, side - 1) for a, b in moves]
    )
    pay, ends = np.eye(side**2)[-1], np.zeros(side**2, bool)
    ends[[*np.random.default_rng(5).choice(side**2, 12), -1]] = True
    values = _values(np.r_[pay, 0], np.r_[np.where(ends[:, None], -1, successors), [[-1] * 4]], target, 0.99)
    path = [0]
    for action, restart in zip(random.choice(4, steps, p=target), random.integers(side**2, size=steps), strict=True):
        path.append(restart if ends[path[-1]] else successors[path[-1], action])
    path, settings = np.array(path)[:, None], {"gamma": 0.99, "encoder": [{"type": "one_hot", "size": side**2}]}
    outcomes, probes = {"reward": pay[path[:-1, 0]], "terminated": ends[path[:-1, 0]]}, random.choice(path, 3000)
    return Problem(settings, path[:-1], path[1:], outcomes, probes, values[probes[:, 0]])


def taxi(seed, steps):
    """The best policy's action values in Gymnasium's Taxi, from a driver who acts at random half the time."""
    env = gymnasium.make(max(name for name in gymnasium.registry if name.startswith("Taxi-"))).unwrapped
    _, after, pay, ends = np.array([env.P[state][action][0] for state, action in np.ndindex(500, 6)]).T
    after, ends, values = after.astype(int), ends > 0, np.zeros(3000)
    for _ in range(100):
        values = pay + 0.99 * ~ends * values.reshape(500, 6).max(axis=1)[after]
    best, random = 6 * np.arange(500) + values.reshape(500, 6).argmax(axis=1), np.random.default_rng(seed)
    starts = random.choice(500, steps + 1, p=env.initial_state_distrib)
    state, pairs = starts[-1], []
    for action, start in zip(random.integers(12, size=steps), starts, strict=False):
        pairs.append(6 * state + action if action < 6 else best[state])
        state = start if ends[pairs[-1]] else after[pairs[-1]]
    pairs, settings = np.array(pairs), {"gamma": 0.99, "encoder": [{"type": "one_hot", "size": 3000}]}
    outcomes, probes = {"reward": pay[pairs], "terminated": ends[pairs]}, random.choice(pairs, 3000)
    return Problem(settings, pairs[:, None], best[after[pairs], None], outcomes, probes[:, None], values[probes])


def zipf(seed, steps, change=None, k=2**20, fields=12, levels=100_000):
    """Hashed fields, each of which keeps its level or draws another. Their effects are new from step `change` on."""
    random, each = np.random.default_rng(seed), np.arange(fields)
    shares = np.arange(1, levels + 1) ** -1.1 / np.sum(np.arange(1, levels + 1) ** -1.1)
    redraws, slots = np.geomspace(0.05, 1, fields), random.integers(k, size=(fields, levels))
    drawn, probes = (random.choice(levels, (count, fields), p=shares) for count in (steps + 1, 2000))
    path = drawn[np.maximum.accumulate((random.random(drawn.shape) < redraws) * np.arange(steps + 1)[:, None]), each]
    effects = random.normal(size=(2, fields, levels)) * np.where(each % 2, 0.05, 0.5)[:, None]
    eras = (np.arange(steps)[:, None] >= (change or steps)).astype(int)
    rewards = effects[eras, each, path[:-1]].sum(axis=1) + 2 * random.normal(size=steps)
    last, lasting = effects[eras[-1, 0]], 1 / (1 - 0.9 * (1 - redraws))
    values = last[each, probes] @ lasting + (last @ shares) @ (10 - lasting)
    settings, rows = {"gamma": 0.9, "features": k}, lambda states: one_hot(slots[each, states], k)
    return Problem(settings, path[:-1], path[1:], {"reward": rewards}, probes, values, rows)


def _scattered(seed, steps, chains, target, behaviour, gamma, theta0=None, k=2**16):
    """Small chains of (features, successors), at random places among k features. With theta0 all values are 0."""
    random, table = np.random.default_rng(seed + 500), sparse.csr_array(sparse.block_diag([phi for phi, _ in chains]))
    places = np.sort(random.choice(k, table.shape[1], replace=False))
    values = table @ random.normal(size=table.shape[1]) * (theta0 is None)
    table = sparse.csr_array((table.data, places[table.indices], table.indptr), (table.shape[0], k))
    successors = np.concatenate([after + i * len(after) for i, (_, after) in enumerate(chains)])
    states, after, outcomes = _walk(np.random.default_rng(seed), steps, successors, target, behaviour, length=50)
    settings, unit = {"gamma": gamma, "features": k}, None
    outcomes["reward"] = (values - gamma * values[successors] @ target)[states]
    if theta0 is None:
        outcomes["reward"] += 0.1 * random.normal(size=steps)
    else:
        settings["theta0"] = np.bincount(places, np.tile(theta0, len(chains)), k)
        unit = np.sqrt(np.mean((table @ settings["theta0"]) ** 2))
    return Problem(settings, states, after, outcomes, np.arange(len(values)), values, table.__getitem__, unit)


def baird(seed, steps):
    star = np.column_stack([np.diag([2.0] * 6 + [1]), [1] * 6 + [2]]), np.tile(np.arange(7), (7, 1))
    return _scattered(seed, steps, [star] * 20, np.eye(7)[6], [1 / 7] * 7, 0.99, [1] * 6 + [10, 1])


def two_theta(seed, steps):
    return _scattered(seed, steps, [([[1.0], [2]], np.array([[0, 1]] * 2))] * 20, [0, 1], [0.5, 0.5], 0.99, [1])


def unstable(seed, steps, copies=20):
    """Chains of 12 states and 3 exact features, each drawn until the expected TD update diverges on it."""
    random, chains = np.random.default_rng(seed), []
    while len(chains) < copies:
        phi, after = (
            random.normal(size=(12, 3)) * np.exp(random.normal(size=(12, 1))),
            random.integers(12, size=(12, 4)),
        )
        after[:, 0] = np.roll(np.arange(12), -1)
        weighted = phi.T * np.linalg.matrix_power(np.eye(12)[after].mean(axis=1), 256)[0]
        update = np.linalg.solve(weighted @ phi, weighted @ (phi - 0.95 * phi[after[:, 1]]))
        if np.linalg.eigvals(update).real.min() < -0.2:
            chains.append((phi, after))
    return _scattered(seed, steps, chains, [0, 1, 0, 0], [0.25] * 4, 0.95)


def few_useful(seed, steps, k=3005, likeness=0.0, glitch=False, change=None):
    """Off-policy, in units from 0.01 to 100. Features 0 to 4 give the values; from step `change` on, 2 to 6 do.

    The others are noise, to which `likeness` times one of those is added.
    """
    random, behaviour = np.random.default_rng(seed), np.full(4, 0.25)
    phi, successors = random.normal(size=(50, 7)), random.integers(50, size=(50, 4))
    successors[:, 0], target = np.roll(np.arange(50), -1), np.array([2.2, 1, 0.6, 0.2]) / 4
    weights = random.uniform(0.5, 1.5, 5) * random.choice([-1, 1], 5)
    values = np.array([phi[:, :5] @ weights, phi[:, 2:] @ weights])
    states, after, outcomes = _walk(random, steps, successors, target, behaviour, length=steps)
    eras, path = (np.arange(steps) >= (change or steps)).astype(int), np.r_[states, after[-1]]
    outcomes["reward"] = (values - 0.9 * values[:, successors] @ target)[eras, states] + random.normal(size=steps)
    table = random.standard_normal((steps + 1, k), np.float32)
    table += likeness * phi.astype(np.float32)[path][:, np.arange(k) % 7]
    table[:, :7] = phi[path]
    table *= 10 ** random.uniform(-2, 2, k).astype(np.float32)
    table[steps // 3, 1] *= 1e4 if glitch else 1
    places, probes = np.arange(steps + 1), np.arange(steps - 1000, steps)
    settings = {"gamma": 0.9, "features": k, "eta": "auto"}
    return Problem(
        settings, places[:-1], places[1:], outcomes, probes, values[eras[-1], path[probes]], table.__getitem__
    )
