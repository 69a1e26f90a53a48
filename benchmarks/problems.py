"""Problems with known values, beyond the bundled simulators, on which the defaults are measured."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import sparse

from tdserve import Learner
from tdserve_client.simulators.simulator import END, Simulator

LOW, HIGH = np.array([-1.2, -0.07]), np.array([0.6, 0.07])  # of MountainCar's position and velocity
CAR_GAMMA, CAR_RANDOMNESS = 0.99, 0.2
TILES = {"type": "tiles", "low": LOW, "high": HIGH}


@dataclass
class Problem:
    settings: dict
    columns: dict
    error: Callable[[Learner], float]  # RMSVE as a share of the best constant prediction's

    def run(self, **settings):
        learner = Learner(**{**self.settings, **settings})
        learner.learn_many(**self.columns)
        return learner


def simulated(simulator, steps, scales=1.0):
    """A bundled simulator, its columns multiplied by `scales`. Where all values are equal, theta0 sets the unit."""
    columns, shares, values = simulator.steps(steps), simulator.visit_shares, simulator.true_values
    columns["phi"], columns["phi_next"] = columns["phi"] * scales, columns["phi_next"] * scales
    unit = math.sqrt(shares @ (values - shares @ values) ** 2) or simulator.rmsve(simulator.theta0)
    return Problem(
        simulator.settings, columns, lambda learner: simulator.rmsve(learner.weights().to_dense() * scales) / unit
    )


def theta_to_2theta(seed, steps):
    """Two states with the one feature 1 and 2. The target always goes to the second, and every value is 0."""
    phi = np.random.default_rng(seed).integers(1, 3, (steps + 1, 1)).astype(float)
    columns = {"phi": phi[:-1], "reward": np.zeros(steps), "phi_next": phi[1:], "rho": 2 * (phi[1:, 0] - 1)}
    return Problem({"features": 1, "gamma": 0.99, "theta0": [1]}, columns, lambda learner: abs(learner.predict([1])))


def tiles(observations):
    """Eight tilings of 8 x 8 cells."""
    tilings = np.arange(8)
    offsets = np.column_stack([tilings, 3 * tilings % 8]) / 8
    cells = (7 * (observations[:, None] - LOW) / (HIGH - LOW) + offsets).astype(int)
    indices = (64 * tilings + 8 * cells[..., 0] + cells[..., 1]).ravel()
    return sparse.csr_array((np.ones(len(indices)), indices, np.arange(0, len(indices) + 1, 8)), (len(cells), 512))


def rbfs(observations, sigma=0.1):
    """Gaussians on an 8 x 8 grid; `sigma` is a share of each range."""
    scaled = (observations - LOW) / (HIGH - LOW)
    across, along = np.exp(-(((scaled.T[..., None] - np.linspace(0, 1, 8)) / sigma) ** 2) / 2)
    return (across[:, :, None] * along[:, None]).reshape(-1, 64)


def mountain_car(seed, steps, features=None, encoder=None, randomness=CAR_RANDOMNESS):
    """The value of pushing with the velocity, at random one time in five. Another `randomness` is off-policy."""
    observations, following, rho = _drive(seed, steps, randomness)
    probes, values = _car_values()
    rows = features or (lambda observations: observations)
    settings = {"encoder": encoder} if encoder else {"features": rows(probes).shape[1]}
    columns = {
        "phi": rows(observations),
        "reward": np.full(steps, -1.0),
        "phi_next": rows(following),
        "rho": rho,
        "terminated": _at_goal(*following.T),
    }
    return Problem(
        {**settings, "gamma": CAR_GAMMA},
        columns,
        lambda learner: math.sqrt(np.mean((learner.predict(rows(probes)) - values) ** 2)) / values.std(),
    )


def _at_goal(position, velocity):
    return (position >= 0.5) & (velocity >= 0)


def _move(position, velocity, push, clip=np.clip, cos=np.cos):
    """Gymnasium's dynamics, for arrays or, with other functions, for plain numbers."""
    velocity = clip(velocity + 0.001 * push - 0.0025 * cos(3 * position), -0.07, 0.07)
    position = clip(position + velocity, -1.2, 0.6)
    return position, velocity * ((position > -1.2) | (velocity > 0))


@cache
def _drive(seed, steps, randomness):
    random = np.random.default_rng(seed)
    draws = zip(random.random(steps).tolist(), random.integers(-1, 2, steps).tolist(), strict=True)
    state, moves = (random.uniform(-0.6, -0.4), 0.0), []
    for chance, random_push in draws:
        usual = 1 if state[1] >= 0 else -1
        push = random_push if chance < randomness else usual
        after = _move(*state, push, lambda x, low, high: min(max(x, low), high), math.cos)
        moves.append((*state, *after, push == usual))
        state = (random.uniform(-0.6, -0.4), 0.0) if _at_goal(*after) else after
    table = np.array(moves)
    target, behaviour = (share / 3 + (1 - share) * table[:, 4] for share in (CAR_RANDOMNESS, randomness))
    return table[:, :2], table[:, 2:4], target / behaviour


@cache
def _car_values():
    """500 visited states, and the mean return of 100 rollouts from each."""
    random = np.random.default_rng(1000)
    probes = random.choice(_drive(1000, 50_000, CAR_RANDOMNESS)[0], 500, replace=False)
    position, velocity = probes.repeat(100, axis=0).T
    returns, running, discount = np.zeros(len(position)), np.arange(len(position)), 1.0
    while len(running):
        returns[running] -= discount
        at_random = random.random(len(running)) < CAR_RANDOMNESS
        push = np.where(at_random, random.integers(-1, 2, len(running)), np.where(velocity >= 0, 1, -1))
        position, velocity = _move(position, velocity, push)
        going = ~_at_goal(position, velocity)
        position, velocity, running, discount = position[going], velocity[going], running[going], discount * CAR_GAMMA
    return probes, returns.reshape(500, 100).mean(axis=1)


def random_chain(seed, states=50, features=10, gamma=0.9, noise=0, rhos=(1, 1, 1, 1), offset=0.0):
    """Four random successors a state and Gaussian features, in which the values are linear. Rewards are noisy."""
    random = np.random.default_rng(seed)
    phi = random.normal(offset, 1, (states, features))
    successors = random.integers(states, size=(states, len(rhos)))
    successors[:, 0] = np.roll(np.arange(states), -1)
    values = phi @ (random.uniform(0.5, 1.5, features) * random.choice([-1, 1], features))
    means = values - gamma * (values[successors] * rhos).mean(axis=1)
    spread = random.normal(size=successors.shape)
    return Simulator(
        features=phi,
        names=[f"real{j}" for j in range(features)],
        successors=successors,
        rewards=means[:, None] + spread - (spread * rhos).mean(axis=1, keepdims=True),
        rhos=rhos,
        starts=[0],
        gamma=gamma,
        noise=noise,
        seed=seed,
    )


def unstable_chain(seed):
    """A random off-policy chain, drawn until the expected TD update diverges on it. Its three features are exact."""
    random = np.random.default_rng(seed)
    while True:
        phi = random.normal(size=(12, 3)) * np.exp(random.normal(size=(12, 1)))
        successors = random.integers(12, size=(12, 4))
        successors[:, 0] = np.roll(np.arange(12), -1)
        d = phi - 0.95 * phi[successors[:, 1]]
        chain = Simulator(
            features=phi,
            names=["a", "b", "c"],
            successors=successors,
            rewards=d @ random.normal(size=(3, 1)),
            rhos=[0, 4, 0, 0],
            starts=[0],
            gamma=0.95,
            noise=0,
            seed=seed,
        )
        weighted = phi.T * chain.visit_shares
        if np.linalg.eigvals(np.linalg.solve(weighted @ phi, weighted @ d)).real.min() < -0.2:
            return chain


def grid(seed, side=8, greed=0.9):
    """A table of values for walking to a corner, at 1 a step and 30 on arrival, learned from a random walk."""
    cells = np.arange(side * side)
    row, column = np.divmod(cells, side)
    moves = [(1, 0), (0, 1), (-1, 0), (0, -1)]
    successors = np.column_stack(
        [side * np.clip(row + down, 0, side - 1) + np.clip(column + right, 0, side - 1) for down, right in moves]
    )
    successors[-1] = END
    return Simulator(
        features=np.eye(len(cells)),
        names=[f"cell{cell}" for cell in cells],
        successors=successors,
        rewards=np.where(successors == END, 30, -1),
        rhos=[1 + greed, 1 + greed, 1 - greed, 1 - greed],
        starts=[0],
        gamma=0.99,
        noise=0,
        seed=seed,
    )
