"""The experiments of the two papers, run on `tdserve.Learner`."""

from collections.abc import Callable

from tdserve.experiments import preconditioning, regularization
from tdserve.experiments.findings import Findings
from tdserve.experiments.runs import Runner

# By the name of each one's picture, and of its rows in the results.
EXPERIMENTS: dict[str, Callable[[Runner], Findings]] = {
    "figure1": regularization.figure1,
    "figure2": regularization.figure2,
    "figure3": regularization.figure3,
    "table1": regularization.table1,
    "figure4": regularization.figure4,
    "preconditioning": preconditioning.comparison,
}
