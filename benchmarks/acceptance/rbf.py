"""MountainCar with radial basis functions."""

from benchmarks.acceptance.accuracy import allowance
from benchmarks.acceptance.common import measure
from benchmarks.problems import mountain_car, rbfs

ON_RBFS = {"lstd": 0.25, "ntd": 0.25, "fpkf": 0.25, "td": 0.29, "tdrc": 0.32}


def main():
    limits = {label: allowance("car", figure) for label, figure in ON_RBFS.items()}
    yield from measure("car, RBFs", lambda seed: mountain_car(seed, 50_000, rbfs), limits)
