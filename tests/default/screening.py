"""A plain LSTD(lambda) to stand behind the screen, and the means to drive either."""

from itertools import pairwise

import numpy as np

from tdserve.learning.algorithms.base import Algorithm, Carry, Solution, Task
from tdserve.learning.default.screen import Screened
from tdserve.learning.model.arrays import ArraySpec, zeros
from tdserve_client.batch import NO_INDICES, NO_VALUES, Batch, Rows


def table(rows, width):
    if not rows.is_sparse:
        return rows.values.reshape(-1, width)
    matrix = np.zeros((len(rows.indptr) - 1, width))
    np.add.at(matrix, (np.arange(len(matrix)).repeat(np.diff(rows.indptr)), rows.indices), rows.values)
    return matrix


class PlainLstd(Algorithm):
    """Its replies' weights are solved for at each power of two and each 512 transitions."""

    def __init__(self, task, decay=0.0):
        super().__init__(task)
        k, rewards, self.decay = task.features, task.rewards, decay
        by_reward = ArraySpec((rewards, k), reward_axis=0)
        self.arrays = {"a": ArraySpec((k, k)), "b": by_reward, "theta": by_reward}

    def start(self, state):
        state["theta"][:] = self.task.theta0 if len(self.task.theta0) else 0

    def update(self, state, batch, steps, carry, predictions):
        k, done = self.features, 0
        _, rho, gamma, terminated, truncated = batch.outcomes.T
        phi, g = table(batch.phi, k), gamma * (1 - terminated)
        d = phi - g[:, None] * np.where(terminated[:, None], 0, table(batch.phi_next, k))
        z, trace = rho[:, None] * phi, carry.trace_values if len(carry.trace_values) else np.zeros(k)
        for t in range(len(z) if self.decay else 0):
            z[t] += rho[t] * trace
            trace = self.decay * g[t] * (1 - truncated[t]) * z[t]
        while done < len(z):
            count = steps + done
            due = min(1 << count.bit_length(), count // 512 * 512 + 512)
            part = slice(done, done + due - count)
            predictions[part, 0::2] = phi[part] @ state["theta"].T
            predictions[part, 1::2] = batch.rewards[part] - d[part] @ state["theta"].T
            state["a"] += z[part].T @ d[part]
            state["b"] += batch.rewards[part].T @ z[part]
            done = part.stop
            if done <= len(z):
                state["theta"][:] = self.solve(state, due).theta
        return Carry(carry.scalars, np.arange(k, dtype=np.int32), trace)

    def weights(self, state, indices=None):
        return state["theta"].copy() if indices is None else state["theta"][:, indices]

    def solve(self, state, steps):
        theta = np.linalg.solve(state["a"] + 1e-3 * np.eye(self.features), state["b"].T).T
        return Solution(theta, lambda rows: np.ones((len(table(rows, self.features)), len(theta))))


class Run:
    def __init__(self, algorithm):
        self.algorithm, self.state, self.steps, self.carries = algorithm, zeros(algorithm.arrays), 0, {}
        algorithm.start(self.state)

    def learn(self, batch, cuts=(), stream=0):
        algorithm, predictions = self.algorithm, np.empty((len(batch), 2 * self.algorithm.task.rewards))
        carry = self.carries.get(stream, Carry(np.zeros(algorithm.carry_scalars), NO_INDICES, NO_VALUES))
        edges = sorted({0, *cuts, len(batch)})
        for start, stop in pairwise(edges):
            piece = batch.part(start, stop, algorithm.features)
            carry = algorithm.update(self.state, piece, self.steps, carry, predictions[start:stop])
            self.steps += stop - start
        self.carries[stream], self.predictions = carry, predictions
        return self

    @property
    def theta(self):
        return self.algorithm.solve(self.state, self.steps).theta

    def set_aside(self, reward=0):
        return self.algorithm.report(self.state, reward)["set_aside"]


def plain(features, rewards=1, decay=0.0, theta0=NO_VALUES, unit_scale=None):
    return PlainLstd(Task(None, features, theta0, False, unit_scale, rewards), decay)


def screened(*arguments, **options):
    return Run(Screened(plain(*arguments, **options)))


def transitions(phi, reward, phi_next, gamma=0.9, rho=1.0, terminated=False, truncated=False, sparse=False):
    rewards = np.array(reward, float).reshape(len(phi), -1)
    outcomes = np.column_stack(np.broadcast_arrays(rewards[:, 0], rho, gamma, terminated, truncated))
    rows = [Rows(np.array(side, float).ravel()) for side in (phi, phi_next)]
    rows = [side.as_sparse(np.shape(phi)[1]) for side in rows] if sparse else rows
    return Batch(*rows, outcomes, tables={"reward": rewards})
