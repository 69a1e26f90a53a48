"""How often the default's prediction lies within 1.96 standard errors of the truth, where the features are exact."""

import numpy as np

from benchmarks.acceptance.common import report
from benchmarks.acceptance.families import STEADY
from benchmarks.acceptance.stories import customers, pressure

SEEDS = 40  # one run's errors move together, so it counts for little more than one trial


def main():
    for title, make in {**STEADY, "pascals": pressure, "300 cities": customers}.items():
        covered = []
        for seed in range(SEEDS):
            for learner, rows, values in make(seed).follow():
                predicted, stderr = learner.predict(rows, stderr=True)
                covered.extend((np.abs(predicted - values) <= 1.96 * stderr)[np.isfinite(stderr)])
        share = np.mean(covered)
        yield report(title, "auto, coverage", f"{share:.3f}", "0.88 to 0.99", 0.88 <= share <= 0.99)
