"""What an experiment finds: curves to draw, a table, and a verdict on each claim."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product

import numpy as np

from tdserve.experiments.runs import Curves
from tdserve.learning.kernels.jit import Floats

BAND_PERCENTILES = 10, 90

Row = Mapping[str, Floats]  # by method, one number for each seed


@dataclass(frozen=True)
class Panel:
    title: str
    measure: str
    curves: Mapping[str, Curves]
    log_x: bool = False
    log_y: bool = True
    last_mark: int | None = None  # where the picture ends, if before the curves do


@dataclass(frozen=True)
class Claim:
    statement: str
    holds: bool
    evidence: str

    @property
    def verdict(self) -> str:
        return "holds" if self.holds else "does not hold"


@dataclass(frozen=True)
class Findings:
    title: str
    setup: str
    panels: list[Panel]
    table: Mapping[str, Row]
    claims: list[Claim]


def finals(curves: Mapping[str, Curves], measure: str) -> Row:
    return {method: each.final(measure) for method, each in curves.items()}


def lower(statement: str, row: Row, pairs: Iterable[tuple[str, str]]) -> Claim:
    """The claim that in every pair the first method has the lower mean. Its evidence is the least favourable pair."""
    means = {method: float(values.mean()) for method, values in row.items()}
    pairs = list(pairs)
    failures = [(first, second) for first, second in pairs if not means[first] < means[second]]
    with np.errstate(all="ignore"):  # a mean may be zero or infinite
        first, second = max(failures or pairs, key=lambda pair: np.divide(means[pair[0]], means[pair[1]]))
    wins = np.count_nonzero(row[first] < row[second])
    evidence = (
        f"{figure(means[first])} for {first} against {figure(means[second])} for {second}; "
        f"lower in {wins} of {len(row[first])} seeds"
    )
    return Claim(statement, not failures, evidence)


def reduce_error(statement: str, curves: Mapping[str, Curves], measure: str) -> Claim:
    """The claim that every method ends below the error that they all start from."""
    start = next(iter(curves.values())).at(measure, 0)
    return lower(statement, {**finals(curves, measure), "the start": start}, product(curves, ["the start"]))


def summary(by_seed: Floats) -> tuple[Floats, Floats, Floats]:
    """The mean over seeds, and the two ends of the band around it."""
    low, high = np.percentile(by_seed, BAND_PERCENTILES, axis=0, method="nearest")  # infinities cannot be interpolated
    return by_seed.mean(axis=0), low, high


def figure(value: float) -> str:
    return f"{value:.3g}" if np.isfinite(value) else "overflow"
