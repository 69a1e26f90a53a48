"""A Markov chain given as tables: its transitions, its true values and the errors of a weight vector."""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

END = -1  # the successor that terminates an episode
NOISE_SIGMA = 0.3
WALK_STEPS = 8192  # states are walked this far ahead
CHUNK_VALUES = 2**19  # the most feature values in a chunk's `phi`


class Columns(TypedDict):
    """Transitions, one array a field: the arguments of `learn_many`."""

    phi: Floats
    reward: Floats
    phi_next: Floats
    rho: Floats
    terminated: NDArray[np.bool_]


class Simulator:
    """One endless, seeded run of a Markov chain. Each call goes on from the last; how it is cut changes nothing.

    Every state has the same number of equally likely outcomes. `successors`, `rewards` and `rhos` are indexed
    by (state, outcome), and `features` by state. An episode begins in one of `starts`. Gaussian noise features,
    drawn anew at each visit, follow the real ones.
    """

    def __init__(
        self,
        *,
        features: ArrayLike,
        names: list[str],
        successors: ArrayLike,
        rewards: ArrayLike,
        rhos: ArrayLike = 1.0,
        starts: list[int],
        gamma: float,
        theta0: ArrayLike = 0.0,
        noise: int,
        seed: int,
    ) -> None:
        self.gamma = gamma
        self.noise = noise
        self.state_features = np.asarray(features, np.float64)
        self.real = len(names)
        self.feature_names = names + [f"noise{number}" for number in range(1, noise + 1)]
        self.theta0 = self._padded(theta0)
        self._successors = np.asarray(successors)
        self._rewards = np.broadcast_to(np.asarray(rewards, np.float64), self._successors.shape)
        self._rhos = np.broadcast_to(np.asarray(rhos, np.float64), self._successors.shape)
        self._solve(starts)

        self._walk_random, self._noise_random = np.random.default_rng(seed).spawn(2)
        self._starts = starts
        self._states = self._walk_random.choice(starts, 1)  # the current state, then those walked ahead
        self._outcomes = np.empty(0, np.int64)
        self._phi = self._visit(self._states)

    @property
    def settings(self) -> dict[str, Any]:
        """What a session or a `Learner` needs to know about this problem."""
        start = {"theta0": self.theta0.tolist()} if self.theta0.any() else {}
        return {"features": self.feature_names, "gamma": self.gamma, **start}

    def chunks(self, steps: int | None = None, episodes: int | None = None) -> Iterator[Columns]:
        """The next transitions, a few megabytes at a time, until `steps` or `episodes` is reached, or for ever."""
        if episodes is not None and END not in self._successors:
            raise ValueError("this problem has no episodes: ask for steps")
        steps_left = math.inf if steps is None else steps
        episodes_left = math.inf if episodes is None else episodes
        while steps_left > 0 and episodes_left > 0:
            if not len(self._outcomes):
                self._walk()
            count = int(min(steps_left, len(self._outcomes), max(1, CHUNK_VALUES // len(self.feature_names))))
            ends = np.flatnonzero(self._successors[self._states[:count], self._outcomes[:count]] == END)
            if len(ends) >= episodes_left:
                count = int(ends[int(episodes_left) - 1]) + 1
            steps_left -= count
            episodes_left -= len(ends)
            yield self._advance(count)

    def steps(self, count: int) -> Columns:
        """The next `count` transitions, in one piece."""
        return self._joined(self.chunks(steps=count))

    def episodes(self, count: int) -> Columns:
        """The transitions up to the end of the next `count` episodes, in one piece."""
        return self._joined(self.chunks(episodes=count))

    def values(self, theta: ArrayLike) -> Floats:
        """Each state's estimated value, without noise."""
        return self.state_features @ np.asarray(theta, np.float64)[: self.real]

    def rmsve(self, theta: ArrayLike) -> float:
        """Root mean squared error against the true values, over visits and noise."""
        return self._with_noise(self.visit_shares @ (self.values(theta) - self.true_values) ** 2, theta)

    def rmspbe(self, theta: ArrayLike) -> float:
        """Root mean squared projected Bellman error, over visits and noise."""
        residual = self._b - self._a @ np.asarray(theta, np.float64)[: self.real]
        return self._with_noise(residual @ self._covariance_inverse @ residual, theta)

    def _with_noise(self, squared_error: Any, theta: ArrayLike) -> float:
        noise_weights = np.asarray(theta, np.float64)[self.real :]
        return math.sqrt(max(squared_error, 0) + NOISE_SIGMA**2 * (noise_weights @ noise_weights))

    def _solve(self, starts: list[int]) -> None:
        """Work out `true_values`, `visit_shares` and `td_solution` (the shortest, if there are many)."""
        identity = np.eye(len(self._successors))
        leads_to = self._successors[:, :, None] == np.arange(len(identity))
        target = (leads_to * self._rhos[:, :, None]).mean(axis=1)
        mean_rewards = (self._rewards * self._rhos).mean(axis=1)
        self.true_values: Floats = np.linalg.solve(identity - self.gamma * target, mean_rewards)

        restarts = np.outer((self._successors == END).mean(axis=1), identity[starts].mean(axis=0))
        behaviour = leads_to.mean(axis=1) + restarts
        self.visit_shares: Floats = np.linalg.solve((identity - behaviour + 1).T, np.ones(len(identity)))

        phi = self.state_features
        weighted = phi.T * self.visit_shares
        self._a = weighted @ (phi - self.gamma * target @ phi)
        self._b = weighted @ mean_rewards
        self._covariance_inverse = np.linalg.pinv(weighted @ phi, rcond=1e-10)
        self.td_solution = self._padded(np.linalg.lstsq(self._a, self._b, rcond=1e-10)[0])

    def _padded(self, real_weights: ArrayLike) -> Floats:
        theta = np.zeros(len(self.feature_names))
        theta[: self.real] = real_weights
        return theta

    def _walk(self) -> None:
        """Walk ahead from the current state. Whatever follows an episode's end is the next one's start."""
        self._outcomes = self._walk_random.integers(self._successors.shape[1], size=WALK_STEPS)
        restarts = iter(self._walk_random.choice(self._starts, WALK_STEPS).tolist())
        successors = self._successors.tolist()

        def move(state: int, outcome: int) -> int:
            successor: int = successors[state][outcome]
            return next(restarts) if successor == END else successor

        self._states = np.fromiter(accumulate(self._outcomes.tolist(), move, initial=int(self._states[0])), np.int64)

    def _visit(self, states: NDArray[np.int64]) -> Floats:
        noise = self._noise_random.normal(0, NOISE_SIGMA, (len(states), self.noise))
        return np.hstack([self.state_features[states], noise])

    def _advance(self, count: int) -> Columns:
        moves = self._states[:count], self._outcomes[:count]
        terminated = self._successors[moves] == END
        phi_next = self._visit(self._states[1 : count + 1])
        visits = np.vstack([self._phi, phi_next])
        phi_next[terminated] = 0
        self._phi = visits[count:].copy()
        self._states, self._outcomes = self._states[count:], self._outcomes[count:]
        return Columns(
            phi=visits[:count],
            reward=self._rewards[moves],
            phi_next=phi_next,
            rho=self._rhos[moves],
            terminated=terminated,
        )

    def _joined(self, chunks: Iterator[Columns]) -> Columns:
        parts = list(chunks) or [self._advance(0)]
        return Columns(
            phi=np.concatenate([part["phi"] for part in parts]),
            reward=np.concatenate([part["reward"] for part in parts]),
            phi_next=np.concatenate([part["phi_next"] for part in parts]),
            rho=np.concatenate([part["rho"] for part in parts]),
            terminated=np.concatenate([part["terminated"] for part in parts]),
        )
