"""Long work is written as a generator that yields after each short slice, so that it can be spread over many calls."""

import sys
from collections.abc import Generator, Iterator
from itertools import islice
from typing import Generic, TypeVar

import numpy as np

from tdserve.learning.algorithms.one_thread import one_thread

T = TypeVar("T")
Work = Generator[None, None, T]


class Job(Generic[T]):
    def __init__(self, work: Work[T]) -> None:
        self._results: list[T] = []
        self._slices, self._done = _keeping_result(work, self._results), 0

    def advance_to(self, slices: int) -> None:
        """Until so many are done in all, or all that there are."""
        if slices > self._done and not self._results:
            with one_thread(), np.errstate(all="ignore"):
                self._done += sum(1 for _ in islice(self._slices, slices - self._done))

    def finish(self) -> T:
        self.advance_to(sys.maxsize)
        return self._results[0]


def _keeping_result(work: Work[T], results: list[T]) -> Iterator[None]:
    results.append((yield from work))


def parts(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))
