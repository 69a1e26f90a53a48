"""What the default up to 1,024 features costs in processor time: in batches, with many rewards, and row by row."""

import time

import numpy as np

from benchmarks.acceptance.common import report
from tdserve import Learner

GAMMA = 0.9


def transitions(features, steps, rewards=()):
    random = np.random.default_rng(0)
    rows = random.normal(size=(steps + 1, features))
    reward = rows[:-1] @ random.normal(size=(features, *rewards)) + random.normal(size=(steps, *rewards))
    return rows[:-1].copy(), reward, rows[1:].copy()


def seconds(work, *arguments):
    """The least of three."""
    times = []
    for _ in range(3):
        started = time.process_time()
        work(*arguments)
        times.append(time.process_time() - started)
    return min(times)


def one_shot(phi, reward, phi_next):
    np.linalg.solve(phi.T @ (phi - GAMMA * phi_next), phi.T @ reward)


def learn_and_read(phi, reward, phi_next):
    several = {"predictions": [{"name": f"reward{j}"} for j in range(reward.shape[1])]} if reward.ndim > 1 else {}
    learner = Learner(features=phi.shape[1], gamma=GAMMA, **several)
    learner.learn_many(phi, reward, phi_next)
    learner.predict(phi[0])


def main():
    for features, steps in ((20, 100_000), (300, 20_000), (1000, 10_000)):
        data = transitions(features, steps)
        share = seconds(one_shot, *data) / seconds(learn_and_read, *data)
        yield report(
            f"k = {features}",
            f"{steps:,} rows and a read",
            f"{share:.2f} of NumPy's speed",
            "at least 0.2",
            share >= 0.2,
        )
    for features, steps in ((25, 5000), (25, 50_000), (100, 20_000), (300, 20_000)):
        many, one = (seconds(learn_and_read, *transitions(features, steps, rewards)) for rewards in ((24,), ()))
        yield report(
            f"k = {features}",
            f"{steps:,} rows, 24 rewards",
            f"{many / one:.2f} times one",
            "at most 3",
            many <= 3 * one,
        )
    learner, pauses = Learner(features=500, gamma=GAMMA), []
    for _, reward, row in zip(*transitions(500, 20_000), strict=True):
        started = time.thread_time()
        learner.observe(row, reward)
        pauses.append(time.thread_time() - started)
    median, rare, worst = 1000 * np.quantile(pauses, [0.5, 0.999, 1])
    yield report(
        "k = 500",
        "observe: median, 99.9%, worst",
        f"{median:.3f}, {rare:.1f}, {worst:.1f} ms",
        "at most 50 ms",
        worst <= 50,
    )
