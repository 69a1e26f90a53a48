"""What a penalty costs the weights that it keeps."""

from benchmarks.acceptance.common import measure
from benchmarks.problems import random_chain, simulated


def main():
    """Five useful features among 305."""
    limits = {"td-ist": 0.04, "lars-td": 0.5, "tdc-rda": 0.2, "tdc-rda w_decay=auto": 0.2}
    yield from measure("5 of 305", lambda seed: simulated(random_chain(seed, features=5, noise=300), 20_000), limits)
