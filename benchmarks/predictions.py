"""Many predictions from one stream: at the nexting robot's size, and with the default learner."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.common import dense, interleaved, product, seconds, table, verdict
from tdserve import Learner
from tdserve_client import Client

TILINGS, TILES, REWARDS = 450, 13, 540  # so 450 of 5,850 features are active
GAMMAS, TRACE_DECAY, ALPHA = (0.0, 0.8, 0.95, 0.9875), 0.9, 0.1 / TILINGS
FEATURES, STEPS = TILINGS * TILES, 200


def robot(rewards: int) -> list[tuple[dict[str, np.ndarray], np.ndarray]]:
    """Each step's row and rewards: 50 sensors wander through their ranges, and each has 9 tilings."""
    random = np.random.default_rng(0)
    sensors = np.abs((random.random(50) + np.cumsum(random.normal(0, 0.02, (STEPS, 50)), 0)) % 2 - 1)
    tiles = (sensors.repeat(9, 1) * (TILES - 1) + random.random(TILINGS)).astype(int) + TILES * np.arange(TILINGS)
    return [
        ({"indices": row}, np.tile(np.resize(now, rewards), len(GAMMAS)))
        for row, now in zip(tiles, sensors, strict=True)
    ]


def robot_settings(rewards: int) -> dict[str, Any]:
    predictions = [{"name": f"{n}@{gamma}", "gamma": gamma} for gamma in GAMMAS for n in range(rewards)]
    learning = {"algorithm": "td", "alpha": ALPHA, "trace_decay": TRACE_DECAY}
    return {"features": FEATURES, "predictions": predictions, **learning}


class NumpyNexting:
    """TD(lambda), vectorised over the rewards. It drops a trace's entries below 0.01, which we do not."""

    def __init__(self, rewards: int) -> None:
        self.theta, self.traces = np.zeros((len(GAMMAS), FEATURES, rewards)), np.zeros((len(GAMMAS), FEATURES))
        self.last: np.ndarray | None = None

    def observe(self, row: dict[str, np.ndarray], rewards: np.ndarray) -> None:
        last, self.last = self.last, row["indices"]
        if last is None:
            return
        for gamma, theta, z, r in zip(GAMMAS, self.theta, self.traces, rewards.reshape(len(GAMMAS), -1), strict=True):
            delta = r + gamma * theta[self.last].sum(0) - theta[last].sum(0)
            z *= gamma * TRACE_DECAY
            z[last] += 1
            traced = np.flatnonzero(z > 0.01)
            theta[traced] += np.outer(z[traced], ALPHA * delta)


def step_seconds(observe: Callable[..., object], steps: list[tuple[dict[str, np.ndarray], np.ndarray]]) -> float:
    return seconds(lambda: [observe(*step) for step in steps]) / len(steps)


def nexting() -> None:
    row = table("`observe` at the nexting robot's size, ms a step", "predictions", "through", "ours", "NumPy", "ratio")
    with product() as server, Client(server.url) as client:
        for rewards in (REWARDS // len(GAMMAS), REWARDS):
            settings, steps = robot_settings(rewards), robot(rewards)
            contenders = NumpyNexting(rewards), Learner(**settings), client.session(f"robot-{rewards}", **settings)
            theirs, *ours = interleaved(*(partial(step_seconds, c.observe, steps) for c in contenders), rounds=3)
            for through, own, least in zip(("`Learner`", "the server"), ours, (2.5, 1), strict=True):
                times = f"{own * 1e3:.3g}", f"{theirs * 1e3:.3g}"
                row(len(settings["predictions"]), through, *times, verdict(theirs / own, least=least))


def default_seconds(data: dict[str, np.ndarray], rewards: int) -> float:
    phi, names = data["phi"], [{"name": str(n)} for n in range(rewards)]
    learner = Learner(features=phi.shape[1], gamma=0.9, predictions=names)
    table_of_rewards = data["reward"][:, None] + phi[:, np.arange(rewards) % phi.shape[1]]
    return seconds(learner.learn_many, **{**data, "reward": table_of_rewards}) + seconds(learner.predict, phi[0])


def default_learner() -> None:
    row = table("The default learner: `learn_many` and a read, seconds", "k", "1 reward", "24 rewards", "ratio")
    for k, count in ((25, 50_000), (300, 10_000)):
        one, many = interleaved(*(partial(default_seconds, dense(count, k), n) for n in (1, 24)), rounds=3)
        row(k, f"{one:.3g}", f"{many:.3g}", verdict(many / one, most=3))


def main() -> None:
    nexting()
    default_learner()
