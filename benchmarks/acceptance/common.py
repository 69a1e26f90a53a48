"""How figures are measured and shown. An error is the RMSVE, as a share of the best constant prediction's."""

import math

import numpy as np

from tdserve import TdserveError

SEEDS, SLOW_SEEDS = 10, 3
DIVERGES = None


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
