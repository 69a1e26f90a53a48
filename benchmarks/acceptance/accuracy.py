"""Every method's error on the standard problems."""

import numpy as np

from benchmarks.acceptance.common import DIVERGES, measure
from benchmarks.problems import TILES, mountain_car, simulated, tiles
from tdserve_client.simulators import Boyan, Chain, Star

SLOW_ON_TILES = ("td-ist", "ntd", "lspe", "ilstd", "fpkf")
SCALES = 10.0 ** np.array([-3, 3, 0, -3, -2, -1, 0, 1, 2, 3, -3, -2, -1])

PROBLEMS = {
    "chain": lambda seed: simulated(Chain(seed), 62_000),
    "scaled chain": lambda seed: simulated(Chain(seed), 62_000, SCALES),
    "Boyan": lambda seed: simulated(Boyan(seed), 16_000),
    "Baird": lambda seed: simulated(Star(seed, target="solid"), 50_000),
    "reward star": lambda seed: simulated(Star(seed, target="solid", reward=True), 50_000),
    "car": lambda seed: mountain_car(seed, 50_000, tiles),
    "car, encoder": lambda seed: mountain_car(seed, 50_000, encoder=TILES),
}
EXPECTED = {
    "auto": (0.508, 0.508, 0.0046, 0.0001, 0.0003, 0.223, 0.223),
    "td-ist": (0.508, 0.508, 0.0048, 0, 0.0001, 0.223, 0.223),
    "ntd": (0.509, 0.509, 0.0064, 0.0095, 0.0070, 0.227, 0.227),
    "lspe": (0.508, 0.508, 0.0046, DIVERGES, DIVERGES, 0.224, 0.224),
    "ilstd": (0.508, 1.4, 0.0046, DIVERGES, DIVERGES, 0.256, 0.256),
    "fpkf": (0.541, 0.541, 0.046, 0.40, 0.62, 0.673, 0.673),
    "td": (0.538, 0.538, 0.048, 0.20, 0.33, 0.246, 0.246),
    "td trace_decay=0.9": (0.528, 0.528, 0.041, 13, 20, 0.172, 0.172),
    "etd": (0.561, 0.561, 0.047, 0.16, 0.26, 0.252, 0.252),
    "tdrc": (0.535, 0.535, 0.050, 0.93, 1.0, 0.319, 0.319),
    "tdc": (0.556, 0.556, 0.041, 0.37, 0.48, 1.94, 1.94),
    "gtd2": (0.531, 0.531, 0.025, 0.49, 0.37, 1.97, 1.97),
    "gtd": (0.528, 0.528, 0.012, 0.51, 0.36, 2.16, 2.16),
}


def allowance(title, figure):
    if figure is DIVERGES:
        return figure
    return 1.15 * figure if "chain" in title or "car" in title else max(3 * figure, 0.001)


def main():
    for column, (title, make) in enumerate(PROBLEMS.items()):
        limits = {label: allowance(title, figures[column]) for label, figures in EXPECTED.items()}
        yield from measure(title, make, limits, SLOW_ON_TILES if "car" in title else ())
