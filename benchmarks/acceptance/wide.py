"""The default above 1,024 features. Errors are medians over seeds, as shares of the best constant's."""

import gc
import time
from functools import partial

import numpy as np

from benchmarks.acceptance import wide_problems as problems
from benchmarks.acceptance.common import SLOW_SEEDS, report
from tdserve import Learner

SIZES = (10_000, 50_000, 200_000)
SLACK = 1.25
WARM_UP = 1000  # steps, in which the kernels load
TABLE = {  # the problem, and its errors at each of SIZES
    "car": (problems.car, (0.14, 0.054, 0.029)),
    "car, off-policy": (partial(problems.car, randomness=0.5), (0.62, 0.24, 0.15)),
    "pole": (problems.pole, (0.45, 0.35, 0.23)),
    "grid": (problems.grid, (0.78, 0.23, 0.076)),
    "grid, off-policy": (partial(problems.grid, off_policy=True), (0.96, 0.60, 0.16)),
    "zipf": (problems.zipf, (0.86, 0.75, 0.65)),
    "zipf, changed": (partial(problems.zipf, change=100_000), (None, None, 0.79)),
    "car, sign changed": (partial(problems.car, change=190_000), (None, None, 0.2)),
    "Baird": (problems.baird, (0.001, 0.001, 0.001)),
    "two theta": (problems.two_theta, (0.001, 0.001, 0.001)),
    "unstable": (problems.unstable, (0.020, 0.021, 0.008)),
    "one unstable": (partial(problems.unstable, copies=1), (0.004, 0.002, 0.001)),  # those of LSTD at its best
    "Taxi": (problems.taxi, (None, None, 0.002)),
    "dense 2,048": (problems.dense, (0.40, 0.21, 0.14)),
    "dense 8,192": (partial(problems.dense, k=8192), (0.42, 0.24, 0.18)),
}
INTERLEAVED = ("car", "pole", "grid")
AGAINST_LSTD = {  # the problem, and when to compare
    "maze": (problems.maze, (5000, 20_000, 100_000)),
    "Pendulum": (problems.pendulum, (2000, 10_000, 50_000)),
    "car, 2,304 tiles": (partial(problems.car, tiles=12), (2000, 10_000, 50_000)),
    "dense 1,025": (partial(problems.dense, k=1025), (2000, 10_000, 50_000)),
}
SELECTION = {  # how the problem differs, and the features to keep
    "5 useful": ({}, range(5)),
    "alike noise": ({"likeness": 2.0}, range(5)),
    "a glitch": ({"glitch": True}, range(5)),
    "a change": ({"change": 9000}, range(2, 7)),
}


def main():
    for name in TABLE:
        yield from table_row(name)
    for name in INTERLEAVED:
        yield from table_row(name, interleaved=True)
    for name in AGAINST_LSTD:
        yield from no_harm(name)
    for name in SELECTION:
        yield selection(name)
    yield pauses()


def errors(make, sizes, seeds=SLOW_SEEDS, interleaved=False, **settings):
    runs = []
    for seed in range(seeds):
        problem = make(seed, sizes[-1])
        learner, teach = (
            Learner(**problem.settings, **settings),
            problem.teach_interleaved if interleaved else problem.teach,
        )
        runs.append([])
        for start, stop in zip((0, *sizes), sizes, strict=False):
            teach(learner, start, stop)
            runs[-1].append(problem.error(learner))
    return np.median(runs, axis=0)


def table_row(name, interleaved=False, **how):
    make, figures = TABLE[name]
    for size, error, figure in zip(SIZES, errors(make, SIZES, interleaved=interleaved, **how), figures, strict=True):
        if figure:
            label = f"{size:,} steps" + (", ten streams" if interleaved else "")
            yield report(name, label, f"{error:.3g}", f"at most {SLACK * figure:.3g}", error <= SLACK * figure)


def no_harm(name):
    make, sizes = AGAINST_LSTD[name]
    for size, error, peer in zip(sizes, errors(make, sizes), errors(make, sizes, algorithm="lstd"), strict=True):
        measured = f"{error:.3g}; lstd {peer:.3g}"
        yield report(name, f"{size:,} steps", measured, "at most 1.05 times", error <= 1.05 * peer)


def selection(name, steps=15_000):
    """Of 3,005 dense features, whose rows overflow the buffer. The count of wrong ones is the worst seed's."""
    (how, useful), runs = SELECTION[name], []
    for seed in range(SLOW_SEEDS):
        problem = problems.few_useful(seed, steps, **how)
        learner = Learner(**problem.settings)
        problem.teach(learner, 0, steps)
        runs.append((problem.error(learner), len(set(np.flatnonzero(learner.weights().to_dense())) ^ set(useful))))
    error, wrong = np.median(runs, axis=0)[0], np.max(runs, axis=0)[1]
    measured, met = f"{error:.3g}, {wrong:.0f} wrong", error <= SLACK * 0.06 and not wrong
    return report(name, 'eta="auto"', measured, f"at most {SLACK * 0.06:.3g}, none", met)


def pauses(steps=200_000, k=100_000):
    """Of `observe`, with 20 features active, in the processor's time."""
    random, learner = np.random.default_rng(0), Learner(features=k, gamma=0.9)
    indices, ones, seconds = random.integers(k, size=(steps + 1, 20)), np.ones(20), np.empty(steps + 1)
    rewards = (np.roll(indices[:, 0], 1) % 7 + random.normal(size=steps + 1)).tolist()
    for step in range(steps + 1):
        if step == WARM_UP:
            gc.collect()  # or Python would soon, once, over all that loading the kernels left
        row, started = {"indices": indices[step], "values": ones}, time.thread_time()
        learner.observe(row, rewards[step])
        seconds[step] = time.thread_time() - started
    median, rare, worst = np.percentile(seconds[WARM_UP + 1 :], [50, 99.9, 100]) * 1e3
    measured = f"{median:.3f}, {rare:.1f}, {worst:.0f} ms; {1 / seconds[WARM_UP + 1 :].mean():,.0f}/s"
    return report(f"{k:,} sparse", "median, 99.9%, worst; rate", measured, "worst under 50 ms", worst < 50)
