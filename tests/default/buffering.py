"""Small problems with known values, and `buffered-lstd` on its own, without the screen or a model around it."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from tdserve.learning.algorithms.base import Carry, Task
from tdserve.learning.default.buffered.algorithm import BufferedLstd
from tdserve.learning.model.arrays import zeros
from tdserve.learning.settings.fields import Settings
from tdserve_client.batch import NO_INDICES, NO_VALUES, Batch, Rows

GAMMA = 0.9


@dataclass
class Walk:
    rows: object  # one more than the rewards; an array or CSR
    rewards: np.ndarray
    theta: np.ndarray  # the true weights
    rho: object = 1.0

    def __len__(self):
        return len(self.rewards)

    def batch(self, start, stop):
        outcomes = np.zeros((stop - start, 5))
        rewards = self.rewards[start:stop].reshape(stop - start, -1)
        outcomes[:, 0], outcomes[:, 2] = rewards[:, 0], GAMMA
        outcomes[:, 1] = np.broadcast_to(self.rho, len(self))[start:stop]
        phi, phi_next = as_rows(self.rows[start:stop]), as_rows(self.rows[start + 1 : stop + 1])
        return Batch(phi, phi_next, outcomes, tables={"reward": rewards})

    def error(self, theta):
        return np.sqrt(np.mean((self.rows @ (theta - self.theta)) ** 2)) / np.std(self.rows @ self.theta)


def as_rows(matrix):
    if sparse.issparse(matrix):
        return Rows(matrix.data, matrix.indptr.astype(np.int32), matrix.indices.astype(np.int32))
    return Rows(np.ascontiguousarray(matrix, float).ravel())


def table_walk(steps, k=2000, states=40, noise=0.5, seed=0):
    """Steps of 1 or 2 round a ring of one-hot states. Without noise, every TD error of the true values is 0."""
    random = np.random.default_rng(seed)
    places, theta = random.choice(k, states, replace=False), np.zeros(k)
    theta[places] = 5 + random.normal(size=states)
    path = places[np.cumsum(random.integers(1, 3, steps + 1)) % states]
    rows = sparse.csr_array((np.ones(steps + 1), path, np.arange(steps + 2)), (steps + 1, k))
    return Walk(rows, theta[path[:-1]] - GAMMA * theta[path[1:]] + noise * random.normal(size=steps), theta)


def dense_walk(steps, k=40, useful=(3, 7, 11), noise=0.5, seed=0):
    """A constant, and then Gaussian columns of which a few matter."""
    random = np.random.default_rng(seed)
    rows, theta = random.normal(size=(steps + 1, k)), np.zeros(k)
    rows[:, 0], theta[0], theta[list(useful)] = 1, 10, 1
    values = rows @ theta
    return Walk(rows, values[:-1] - GAMMA * values[1:] + noise * random.normal(size=steps), theta)


class Run:
    def __init__(self, k, rewards=1, theta0=NO_VALUES, **settings):
        self.task = Task(Settings(features=k, gamma=GAMMA, **settings), k, theta0, False, None, rewards)
        self.algorithm = BufferedLstd(self.task)
        self.state, self.carries = zeros(self.algorithm.arrays), {}
        self.algorithm.start(self.state)

    def update(self, batch, stream=0):
        carry = self.carries.setdefault(stream, Carry(np.zeros(1), NO_INDICES, NO_VALUES))
        predictions = np.empty((len(batch), 2 * self.task.rewards))
        self.algorithm.update(self.state, batch, 0, carry, predictions)
        return predictions

    def learn(self, walk, start=0, stop=None):
        self.update(walk.batch(start, len(walk) if stop is None else stop))
        return self

    def fresh(self, reward=0):
        return self.algorithm.solve(self.state, 0).theta[reward]

    def served(self, reward=0):
        return self.algorithm.weights(self.state)[reward]

    def changes(self, reward=0):
        return self.algorithm.report(self.state, reward)["changes"]

    def check(self):
        self.algorithm.check(self.state, list(self.carries.values()))
