"""With "eta": "auto", the default up to 1,024 features keeps exactly the useful ones."""

from functools import partial

from benchmarks.acceptance.common import SEEDS, SLOW_SEEDS, report
from benchmarks.acceptance.stories import STEPS, Story, tank
from benchmarks.problems import random_chain
from tdserve_client.simulators import Chain

levels = partial(tank, idle=100, mixed=False, at=(STEPS,))


def simulated(simulator, steps):
    return Story(simulator.settings["gamma"], simulator.steps(steps), [(steps, None, None)])


def glitching(seed):
    story = levels(seed)
    story.columns = {name: column.copy() for name, column in story.columns.items()}
    for row, column in ((5000, 2), (15_000, 40)):
        story.columns["phi"][row, column] = story.columns["phi_next"][row - 1, column] = 1e6
    story.columns["reward"][9000] = 1e6
    return story


CASES = {  # how to make it, the useful features, and the seeds
    "chain, 10 noise": (lambda seed: simulated(Chain(seed), 20_000), [0, 1, 2], SEEDS),
    "chain, 1000 noise": (lambda seed: simulated(Chain(seed, 1000), 15_000), [0, 1, 2], SLOW_SEEDS),
    "5 of 305": (
        lambda seed: simulated(random_chain(seed, features=5, noise=300, rhos=(2.2, 1, 0.6, 0.2)), 15_000),
        [0, 1, 2, 3, 4],
        SEEDS,
    ),
    "4 of 105": (levels, [1, 2, 3, 4], SEEDS),
    "offset": (partial(levels, offset=1000), [0, 1, 2, 3, 4], SEEDS),
    "glitches": (glitching, [1, 2, 3, 4], SEEDS),
    "one goes idle": (partial(levels, later=[1, 0, 1, 1]), [1, 3, 4], SEEDS),
    "all flip": (partial(levels, later=-1), [1, 2, 3, 4], SEEDS),
}


def main():
    for title, (make, useful, seeds) in CASES.items():
        learners = (next(make(seed).follow(eta="auto"))[0] for seed in range(seeds))
        exact = sum(sorted(learner.weights().indices) == useful for learner in learners)
        yield report(title, 'auto eta="auto"', f"exact in {exact} of {seeds}", "nine in ten", exact >= 0.9 * seeds)
