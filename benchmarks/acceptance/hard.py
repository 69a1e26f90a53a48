"""Off-policy problems on which gradient methods are unstable or slow."""

import math

from benchmarks.acceptance.accuracy import PROBLEMS
from benchmarks.acceptance.common import measure
from benchmarks.problems import (
    grid,
    mountain_car,
    simulated,
    theta_to_2theta,
    tiles,
    unstable_chain,
)

HARD = {
    "theta to 2 theta": (lambda seed: theta_to_2theta(seed, 50_000), 0.001),
    "Baird": (PROBLEMS["Baird"], 0.4),
    "reward star": (PROBLEMS["reward star"], 0.7),
    "unstable chains": (lambda seed: simulated(unstable_chain(seed), 50_000), 5),
    "off-policy grid": (lambda seed: simulated(grid(seed), 50_000), 0.55),
    "off-policy car": (lambda seed: mountain_car(seed, 50_000, tiles, randomness=0.5), 0.37),
}


def main():
    """tdrc with an automatic w_decay, held to a limit, beside the methods that it has to beat."""
    for title, (make, limit) in HARD.items():
        others = dict.fromkeys(("lstd", "tdrc", "tdc", "gtd2"), math.inf)
        yield from measure(title, make, {**others, "tdrc w_decay=auto": limit})
