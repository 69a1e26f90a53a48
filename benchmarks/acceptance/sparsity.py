"""Which features the penalised methods keep."""

import time

import numpy as np

from benchmarks.acceptance.common import SEEDS, SLOW_SEEDS, report, settings
from tdserve import Learner
from tdserve_client.simulators import Chain

SPARSITY = {  # noise weights kept and the plain RMSVE, among 10 and among 1,000 noise features
    "td-ist": ((0, 0.101), (0, 0.101)),
    "lars-td": ((0, 0.100), (0, 0.100)),
    "tdc-rda w_decay=auto": ((0, 0.104), (0, 0.100)),
    "tdc-rda": ((0, 0.106), (0, 0.152)),
    "tdc-ist": ((10, 0.106), (1000, 0.140)),
    "tdc-rda alpha=0.01 eta=0.001": ((0, 0.102), (0, 0.103)),
}


def main():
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
