"""Check that the defaults give the right values with no tuning. Exits with 1 if any figure is missed.

    python -m benchmarks.acceptance [accuracy] [rbf] [outlier] [sparsity] [hard] [shrinkage]

A figure is the median over the seeds of the RMSVE, as a share of the best constant prediction's.
"""

import math
import sys
import time

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.problems import (
    TILES,
    grid,
    mountain_car,
    random_chain,
    rbfs,
    simulated,
    theta_to_2theta,
    tiles,
    unstable_chain,
)
from tdserve import Learner, TdserveError
from tdserve_client.simulators import Boyan, Chain, Star

SEEDS, SLOW_SEEDS = 10, 3
SLOW_ON_TILES = ("td-ist", "ntd", "lspe", "ilstd", "fpkf")
DIVERGES = None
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
ON_RBFS = {"lstd": 0.25, "ntd": 0.25, "fpkf": 0.25, "td": 0.29, "tdrc": 0.32}
OUTLIER_PROOF = ("ntd", "fpkf", "td", "td trace_decay=0.9", "etd", "tdrc", "tdc", "gtd2", "gtd")
SPARSITY = {  # noise weights kept and the plain RMSVE, among 10 and among 1,000 noise features
    "td-ist": ((0, 0.101), (0, 0.101)),
    "lars-td": ((0, 0.100), (0, 0.100)),
    "tdc-rda w_decay=auto": ((0, 0.104), (0, 0.100)),
    "tdc-rda": ((0, 0.106), (0, 0.152)),
    "tdc-ist": ((10, 0.106), (1000, 0.140)),
    "tdc-rda alpha=0.01 eta=0.001": ((0, 0.102), (0, 0.103)),
}
HARD = {
    "theta to 2 theta": (lambda seed: theta_to_2theta(seed, 50_000), 0.001),
    "Baird": (PROBLEMS["Baird"], 0.4),
    "reward star": (PROBLEMS["reward star"], 0.7),
    "unstable chains": (lambda seed: simulated(unstable_chain(seed), 50_000), 5),
    "off-policy grid": (lambda seed: simulated(grid(seed), 50_000), 0.55),
    "off-policy car": (lambda seed: mountain_car(seed, 50_000, tiles, randomness=0.5), 0.37),
}


def settings(label):
    """A label such as "td trace_decay=0.9", as keyword arguments."""
    algorithm, *others = label.split()
    pairs = (other.split("=") for other in others)
    return {"algorithm": algorithm, **{name: text if text == "auto" else float(text) for name, text in pairs}}


def error(problem, label):
    """Infinite for a run that was refused, or ends as diverged."""
    try:
        learner = problem.run(**settings(label))
    except TdserveError as refusal:
        if refusal.code != "diverged":
            raise
        return math.inf
    return math.inf if learner.status == "diverged" else problem.error(learner)


def measure(title, make, limits, slow=()):
    """Yield whether each method's median is within its limit."""
    problems = [make(seed) for seed in range(SEEDS)]
    for label, limit in limits.items():
        median = np.median([error(problem, label) for problem in problems[: SLOW_SEEDS if label in slow else SEEDS]])
        wanted = "diverges" if limit is DIVERGES else f"at most {limit:.3g}" if limit < math.inf else ""
        yield report(
            title,
            label,
            f"{median:.3g}" if median < math.inf else "diverges",
            wanted,
            median > 100 if limit is DIVERGES else median <= limit,
        )


def report(title, label, measured, wanted, met):
    print(f"{title:18}{label:30}{measured:34}{wanted:24}{'' if met else 'MISSED'}".rstrip(), flush=True)
    return met


def allowance(title, figure):
    if figure is DIVERGES:
        return figure
    return 1.15 * figure if "chain" in title or "car" in title else max(3 * figure, 0.001)


def accuracy():
    for column, (title, make) in enumerate(PROBLEMS.items()):
        limits = {label: allowance(title, figures[column]) for label, figures in EXPECTED.items()}
        yield from measure(title, make, limits, SLOW_ON_TILES if "car" in title else ())


def rbf():
    limits = {label: allowance("car", figure) for label, figure in ON_RBFS.items()}
    yield from measure("car, RBFs", lambda seed: mountain_car(seed, 50_000, rbfs), limits)


def outlier():
    """One visit's features are a million times too large."""

    def glitching(seed):
        problem = PROBLEMS["chain"](seed)
        visit = np.random.default_rng(seed).integers(1, 62_000)
        problem.columns["phi"][visit] *= 1e6
        problem.columns["phi_next"][visit - 1] *= 1e6
        return problem

    limits = {label: allowance("chain", EXPECTED[label][0]) for label in OUTLIER_PROOF}
    yield from measure("chain, outlier", glitching, limits)


def sparsity():
    """2,000 episodes of the chain. The counts are those of the worst seed, and the time is the processor's."""
    for column, (noise, seeds) in enumerate([(10, SEEDS), (1000, SLOW_SEEDS)]):
        runs = [_sparse_runs(Chain(seed, noise)) for seed in range(seeds)]
        for label, figures in SPARSITY.items():
            kept, lost, rmsve, seconds = np.array([run[label] for run in runs]).T
            most_kept, figure = figures[column]
            limit = 1.15 * figure if most_kept or figure > 0.11 else 0.11
            measured = (
                f"{kept.max():.0f} kept, {lost.max():.0f} lost, {np.median(rmsve):.3f}, {np.median(seconds):.1f} s"
            )
            met = kept.max() <= most_kept and not lost.any() and np.median(rmsve) <= limit
            yield report(f"chain, {noise} noise", label, measured, f"{most_kept} kept, at most {limit:.3f}", met)


def _sparse_runs(chain):
    chunks, results = list(chain.chunks(episodes=2000)), {}
    for label in SPARSITY:
        learner, started = Learner(**chain.settings, **settings(label)), time.process_time()
        for columns in chunks:
            learner.learn_many(**columns)
        theta = learner.weights().to_dense()
        kept, lost = np.count_nonzero(theta[chain.real :]), np.sum(theta[: chain.real] == 0)
        results[label] = kept, lost, chain.rmsve(theta), time.process_time() - started
    return results


def hard():
    """What "auto" picks for many features, held to a limit, beside the methods that it has to beat."""
    for title, (make, limit) in HARD.items():
        others = dict.fromkeys(("lstd", "tdrc", "tdc", "gtd2"), math.inf)
        yield from measure(title, make, {**others, "tdrc w_decay=auto": limit})


def shrinkage():
    """Five useful features among 305."""
    limits = {"td-ist": 0.04, "lars-td": 0.5, "tdc-rda": 0.2, "tdc-rda w_decay=auto": 0.2}
    yield from measure("5 of 305", lambda seed: simulated(random_chain(seed, features=5, noise=300), 20_000), limits)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, rbf, outlier, sparsity, hard, shrinkage)}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(f"the parts are {', '.join(parts)}")
    threadpool_limits(1)
    missed = sum(not met for name in sys.argv[1:] or parts for met in parts[name]())
    sys.exit(f"{missed} missed" if missed else 0)
