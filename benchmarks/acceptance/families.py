"""The default up to 1,024 features, as a multiple of lstd's error: no worse when steady, and far better otherwise."""

from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.acceptance.common import SLOW_SEEDS, report
from benchmarks.acceptance.stories import AFTER, CLIFF, LAKE, STEPS, customers, loop, pressure, table, tank
from benchmarks.problems import simulated
from tdserve_client.simulators import Star

SEEDS = 20  # a median of fewer is too unsteady where rewards are rare
cliff, lake = partial(table, name=CLIFF, gamma=0.95), partial(table, name=LAKE, gamma=0.98)
STEADY = {
    "tank": tank,
    "tank, 60 idle": partial(tank, idle=60),
    "lake": partial(lake, greed=0.9),
    "lake, off-policy": partial(lake, greed=0.9, acting=0.6),
    "lake, prize": partial(lake, greed=0.7, prize=1000),
    "cliff": partial(cliff, greed=0.95),
    "cliff, off-policy": partial(cliff, greed=0.95, acting=0.8),
}
MULTIPLES = {  # each is allowed 15% more
    "one sign flips": (partial(tank, later=[1, -1, 1, 1], at=AFTER), 0.40),
    "fading": (partial(tank, fade=0.7, at=AFTER), 0.42),
    "cliff's policy": (partial(cliff, greed=0.6, later=0.95, at=AFTER), 0.09),
    "lake's policy": (partial(lake, greed=0.6, later=0.98, at=AFTER), 0.71),
    "offset": (partial(tank, offset=2000), 0.15),
    "offset, flips": (partial(tank, offset=10_000, later=[1, 1, -1, 1], at=AFTER), 0.19),
    "tank, few rows": (partial(tank, idle=60, at=(150, 400)), 0.88),
    "cliff, few rows": (partial(cliff, gamma=0.99, greed=0.9, at=(100, 400)), 0.99),
    "400 rare cities": (partial(customers, cities=400), 0.004),
}
ERRORS = {
    "the reward flips": (partial(tank, later=-1, at=(STEPS,)), 0.13),
    "pascals": (pressure, 0.04),
    "300 cities": (partial(customers, steps=100_000), 0.11),
    "noiseless loop": (loop, 1e-6),
    "noiseless, 200": (partial(loop, states=200, laps=3), 1e-6),
}


def main():
    limits = {title: (make, 1.05) for title, make in STEADY.items()}
    limits |= {title: (make, 1.15 * figure) for title, (make, figure) in MULTIPLES.items()}
    for title, (make, limit) in limits.items():
        stories = [make(seed) for seed in range(SEEDS)]
        ours, plain = (np.median([story.error(algorithm=name) for story in stories]) for name in ("auto", "lstd"))
        measured = f"{ours:.3g}, {ours / plain:.3g} of lstd's"
        yield report(title, "auto", measured, f"at most {limit:.3g}", ours <= limit * plain)
    for title, (make, limit) in ERRORS.items():
        error = np.median([make(seed).error() for seed in range(SEEDS)])
        yield report(title, "auto", f"{error:.3g}", f"at most {limit:.3g}", error <= limit)
    for title, reward in (("Baird", False), ("reward star", True)):
        problems = [simulated(Star(seed, target="solid", reward=reward), 3000) for seed in range(SEEDS)]
        error = np.median([problem.error(problem.run()) for problem in problems])
        yield report(title, "auto", f"{error:.3g}", "at most 1e-06", error <= 1e-6)
    yield from _interleaved({title: make for title, (make, _) in limits.items()})


def _interleaved(makers):
    """Ten streams that take turns, beside the same rows sent as one stream."""
    for title in ("tank", "lake", "one sign flips", "cliff's policy", "offset", "400 rare cities"):
        stories = [makers[title](seed, 10) for seed in range(SLOW_SEEDS)]
        errors = [
            (story.error(), replace(story, streams=1).error(), story.error(algorithm="lstd")) for story in stories
        ]
        ours, single, plain = np.median(errors, axis=0)
        measured = f"{ours:.3g}, {ours / plain:.3g} of lstd's"
        yield report(title, "auto, ten streams", measured, f"at most {1.01 * single:.3g}", ours <= 1.01 * single)
