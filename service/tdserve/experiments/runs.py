"""Feeds several learners the same transitions, seed by seed, and measures them along the way."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np

from tdserve.learner import Learner
from tdserve.learning.kernels.jit import Floats
from tdserve_client.errors import TdserveError
from tdserve_client.simulators import Columns, Simulator

Settings = dict[str, Any]
Key = TypeVar("Key")

MEASURES: dict[str, Callable[[Simulator, Floats], float]] = {
    "RMSPBE": Simulator.rmspbe,
    "RMSVE": Simulator.rmsve,
    "norm of noise weights": lambda problem, theta: float(np.linalg.norm(theta[problem.real :])),
    "non-zero noise weights": lambda problem, theta: int(np.count_nonzero(theta[problem.real :])),
}


@dataclass(frozen=True)
class Course:
    """A problem, made from a seed, and the counts of steps or episodes at which a learner is measured on it."""

    problem: Callable[[int], Simulator]
    unit: Literal["steps", "episodes"]
    marks: Sequence[int]


@dataclass(frozen=True)
class Curves:
    """One learner's runs. Each measure is indexed by (seed, mark), and is infinite once the learner has overflowed."""

    course: Course
    measures: dict[str, Floats]
    seconds: Floats  # by seed: the processor time spent learning and reading weights

    def at(self, measure: str, mark: int) -> Floats:
        return self.measures[measure][:, self.course.marks.index(mark)]

    def final(self, measure: str) -> Floats:
        return self.measures[measure][:, -1]

    def mean_until(self, measure: str, last_mark: int) -> Floats:
        """Each seed's mean over the marks after the start."""
        marks = np.array(self.course.marks)
        return np.asarray(self.measures[measure][:, (marks > 0) & (marks <= last_mark)].mean(axis=1))


@dataclass(frozen=True)
class Runner:
    seeds: int
    on_progress: Callable[[str, int], object] = lambda _title, _seeds_done: None

    def run(self, title: str, course: Course, methods: Mapping[Key, Settings]) -> dict[Key, Curves]:
        shape = self.seeds, len(course.marks)
        curves = {
            key: Curves(course, {name: np.full(shape, np.inf) for name in MEASURES}, np.zeros(self.seeds))
            for key in methods
        }
        for seed in range(self.seeds):
            self.on_progress(title, seed)
            problem = course.problem(seed)
            advance = problem.steps if course.unit == "steps" else problem.episodes
            stretches = [advance(int(length)) for length in np.diff(course.marks, prepend=0)]
            for key, settings in methods.items():
                learner = Learner(**problem.settings | settings)
                started = time.thread_time()
                thetas = _weights_after_each(stretches, learner)
                curves[key].seconds[seed] = time.thread_time() - started
                with np.errstate(over="ignore"):  # the square of a diverging weight
                    for name, measure in MEASURES.items():
                        curves[key].measures[name][seed, : len(thetas)] = [measure(problem, theta) for theta in thetas]
        return curves


def _weights_after_each(stretches: list[Columns], learner: Learner) -> list[Floats]:
    """The list is cut short where the learner refuses to overflow."""
    thetas = []
    try:
        for stretch in stretches:
            learner.learn_many(**stretch)
            thetas.append(learner.weights().to_dense())
    except TdserveError as error:
        if error.code != "diverged":
            raise
    return thetas
