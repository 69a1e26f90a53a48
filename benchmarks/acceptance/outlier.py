"""The methods that one wild visit must not harm."""

import numpy as np

from benchmarks.acceptance.accuracy import EXPECTED, PROBLEMS, allowance
from benchmarks.acceptance.common import measure

OUTLIER_PROOF = ("ntd", "fpkf", "td", "td trace_decay=0.9", "etd", "tdrc", "tdc", "gtd2", "gtd")


def main():
    """One visit's features are a million times too large."""

    def glitching(seed):
        problem = PROBLEMS["chain"](seed)
        visit = np.random.default_rng(seed).integers(1, 62_000)
        problem.columns["phi"][visit] *= 1e6
        problem.columns["phi_next"][visit - 1] *= 1e6
        return problem

    limits = {label: allowance("chain", EXPECTED[label][0]) for label in OUTLIER_PROOF}
    yield from measure("chain, outlier", glitching, limits)
