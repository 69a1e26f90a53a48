"""Observations become transitions: a stream keeps its last row, and each new one completes a step from it."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.kernels.jit import INDICES, INT, OUT_INDICES, STRIDED_MATRIX, Floats, Ints, kernel
from tdserve.learning.kernels.outcomes import ends_episode
from tdserve.learning.model.arrays import State
from tdserve_client.batch import NO_INDICES, NO_VALUES, Batch, Rows


def has_row(stream: State) -> bool:
    return bool(stream["row.length"].item())


def last_row(stream: State) -> Rows:
    values, indices = stream["row.values"], stream["row.indices"]
    if len(indices) == len(values):
        return Rows(values, np.array([0, len(values)], np.int32), indices)
    return Rows(values)


def remember(stream: State, row: Rows) -> None:
    stream["row.values"], stream["row.indices"] = row.values.copy(), row.indices.copy()
    stream["row.length"][0] = len(row.values) + 1


def forget(stream: State) -> None:
    stream["row.values"], stream["row.indices"] = NO_VALUES, NO_INDICES
    stream["row.length"][0] = 0


def check_row(stream: State, features: int) -> None:
    """Of an imported stream."""
    values, indices = stream["row.values"], stream["row.indices"]
    is_dense = len(values) == features and not len(indices)
    if not (is_dense or (len(indices) == len(values) and (indices.view(np.uint32) < features).all())):
        raise ValueError("a stream's last row does not fit the features")


def steps_of(batch: Batch, stream: State) -> NDArray[np.int32]:
    """1 for each row that completes a step, and 0 for each that begins an episode."""
    stepped = np.empty(len(batch.outcomes), np.int32)
    blank = NO_INDICES if batch.blank is None else batch.blank.astype(np.int32)
    _mark_steps(batch.outcomes, blank, stream["row.length"].item(), stepped)
    return stepped


def runs(stepped: NDArray[np.int32]) -> Iterator[tuple[int, int]]:
    """Where each episode's rows start and stop. The first may go on from an earlier batch."""
    starts = [0, *((stepped[1:] == 0).nonzero()[0] + 1).tolist()] if len(stepped) > 1 else [0]
    return zip(starts, [*starts[1:], len(stepped)], strict=True)


def pair_up(last: Rows, following: Rows, count: int, width: int) -> tuple[Rows, Rows]:
    """phi and phi_next of the steps from `last` through `count` following rows."""
    if last.is_sparse != following.is_sparse:
        last, following = last.as_sparse(width), following.as_sparse(width)
    if count == 1:
        return last, following
    rest = following.part(0, count - 1, width)
    values = np.concatenate([last.values, rest.values])
    if not rest.is_sparse:
        return Rows(values), following
    indptr = np.concatenate([last.indptr[:1], rest.indptr + last.indptr[1]])
    return Rows(values, indptr, np.concatenate([last.indices, rest.indices])), following


@kernel(STRIDED_MATRIX, INDICES, INT, OUT_INDICES)
def _mark_steps(outcomes: Floats, blank: Ints, has_row: int, stepped: Ints) -> None:
    going = has_row != 0
    for row in range(len(outcomes)):
        stepped[row] = going
        going = not ends_episode(outcomes, row) if going else not (len(blank) and blank[row])
