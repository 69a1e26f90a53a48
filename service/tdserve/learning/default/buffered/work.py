"""Long work is written as a generator that yields after each short slice, so that it can be spread over many calls."""

from collections.abc import Generator, Iterator
from itertools import islice
from typing import Generic, TypeVar

import numpy as np

from tdserve.learning.algorithms.one_thread import one_thread

T = TypeVar("T")
Work = Generator[None, None, T]


class Job(Generic[T]):
    _result: T

    def __init__(self, work: Work[T]) -> None:
        self._slices = self._keep_result(work)
        self.is_done = False

    def advance(self, slices: int | None) -> None:
        with one_thread(), np.errstate(all="ignore"):
            for _ in islice(self._slices, slices):
                pass

    def finish(self) -> T:
        self.advance(None)
        return self._result

    def _keep_result(self, work: Work[T]) -> Iterator[None]:
        self._result = yield from work
        self.is_done = True


def parts(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))
