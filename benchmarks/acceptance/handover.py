"""No cliff where one default learner hands over to the other: the same problem, padded with columns of zeros."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy import sparse

from benchmarks.acceptance.common import report
from benchmarks.acceptance.families import cliff, lake
from benchmarks.acceptance.stories import AFTER, customers, tank
from benchmarks.problems import mountain_car, tiles
from tdserve.learning.algorithms.registry import AUTO_MATRIX_FEATURES

SEEDS, LIMIT = 5, 1.5
STORIES = {
    "tank": tank,
    "one sign flips": partial(tank, later=[1, -1, 1, 1], at=AFTER),
    "lake": partial(lake, greed=0.9),
    "cliff, off-policy": partial(cliff, greed=0.95, acting=0.8),
    "300 cities": customers,
}


def padded(rows, width):
    rows = sparse.csr_array(rows)
    return sparse.csr_array((rows.data, rows.indices, rows.indptr), (rows.shape[0], width))


def story_error(make, seed, width):
    story = make(seed)
    columns = story.columns | {name: padded(story.columns[name], width) for name in ("phi", "phi_next")}
    return replace(story, columns=columns, checks=[(n, padded(rows, width), v) for n, rows, v in story.checks]).error()


def car_error(seed, width):
    problem = mountain_car(seed, 20_000, lambda observations: padded(tiles(observations), width))
    return problem.error(problem.run())


def main():
    for title, error in {
        **{title: partial(story_error, make) for title, make in STORIES.items()},
        "car": car_error,
    }.items():
        below, above = (
            np.median([error(seed, AUTO_MATRIX_FEATURES + more) for seed in range(SEEDS)]) for more in (0, 1)
        )
        met = 1 / LIMIT <= above / below <= LIMIT
        yield report(
            title, "auto, across the hand-over", f"{below:.3g}, then {above:.3g}", f"within {LIMIT} times", met
        )
