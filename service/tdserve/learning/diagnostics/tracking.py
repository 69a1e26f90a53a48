"""The diagnostics' state, and the kernel that takes learned transitions into it, a stretch of rows at a time."""

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.algorithms.base import Algorithm, Task
from tdserve.learning.diagnostics import curves, errors, foresight, inputs, settling, sketch
from tdserve.learning.diagnostics import places as at
from tdserve.learning.diagnostics.stretch import BLOCK, LONGEST, Stretch
from tdserve.learning.kernels.jit import (
    INT,
    MATRIX,
    OUT_MATRICES,
    OUT_MATRIX,
    SINGLE_MATRIX,
    STRIDED_MATRIX,
    VECTOR,
    Floats,
    Ints,
    kernel,
)
from tdserve.learning.kernels.outcomes import BATCH
from tdserve.learning.model.arrays import ArraySpec, State
from tdserve_client.batch import Batch, Rows

PART_WEIGHTS = 2**15  # are remembered at a time, so that no copy of them all is made on the way
SINGLE_LARGEST = float(np.finfo(np.float32).max)


def arrays(features: int, rewards: int, with_spreads: bool) -> dict[str, ArraySpec]:
    weights = ArraySpec((features, rewards), np.float32, grows=True, reward_axis=1, append_only=True)
    sketched = sketch.shape(features)
    return {
        "stats": ArraySpec((rewards, at.STATS), reward_axis=0),
        "history": ArraySpec((curves.POINTS, rewards, len(at.CURVES)), grows=True, reward_axis=1, has_gaps=True),
        "earlier": weights,  # at the power of two before last
        "recent": weights,  # and at the last one
        "moments": ArraySpec((features if with_spreads else 0, 2)),  # each feature's sum and sum of squares
        "sketch": ArraySpec(sketched),
        "slopes": ArraySpec((rewards, foresight.SLOPES, sketched[1]), reward_axis=0),
        "tests": ArraySpec((rewards, foresight.TESTS, foresight.SUMS), reward_axis=0),
        "scratch": ArraySpec((2, rewards), reward_axis=1, has_gaps=True),  # a row's values by remembered weights
    }


def stream_array(rewards: int) -> ArraySpec:
    return ArraySpec((rewards, at.STREAM_SCALARS))


def start(state: State) -> None:
    _extend_history(state, 0)


def track(state: State, batch: Batch, predictions: Floats, steps: int, stream: Floats, task: Task) -> None:
    """Take in a learned batch that crosses no pause, with each row's values and TD errors."""
    _track(
        *batch.phi, *batch.phi_next, batch.outcomes, batch.tables["reward"] if batch.tables else batch.outcomes,
        predictions, steps, task.features, stream, state["stats"], state["history"], state["earlier"], state["recent"],
        state["moments"], state["sketch"], state["slopes"], state["tests"], state["scratch"], task.theta0,
    )  # fmt: skip


def next_pause(steps: int) -> int:
    """The next step count at which `pause` is due."""
    return max(2 * curves.FIRST_STRIDE, 1 << steps.bit_length())


def pause(state: State, steps: int, algorithm: Algorithm, learned: State) -> None:
    _extend_history(state, steps)
    if steps >= BLOCK:
        recent = np.empty((algorithm.features, algorithm.task.rewards), np.float32)
        most = PART_WEIGHTS // algorithm.task.rewards + 1
        for start in range(0, len(recent), most):
            features = np.arange(start, min(start + most, len(recent)), dtype=np.int32)
            narrow(algorithm.weights(learned, features).T, recent[start : start + most])
        state["earlier"], state["recent"] = state["recent"], recent


def narrow(weights: Floats, out: NDArray[np.float32]) -> None:
    """Remembered weights take half the space."""
    np.clip(weights, -SINGLE_LARGEST, SINGLE_LARGEST, out=out)


def count_clipped(state: State, observations: int) -> None:
    state["stats"][:, at.CLIPPED] += observations


def is_in_episode(stream: Floats) -> bool:
    return bool(stream.item(at.IN_EPISODE))


def check(state: State, steps: int) -> None:
    """Of an imported state."""
    if len(state["history"]) < _history_length(steps):
        raise ValueError("the history is too short")


def _history_length(steps: int) -> int:
    return min(next_pause(steps) // curves.FIRST_STRIDE, curves.POINTS)


def _extend_history(state: State, steps: int) -> None:
    history = state["history"]
    if (missing := _history_length(steps) - len(history)) > 0:
        state["history"] = np.concatenate([history, np.zeros((missing, *history.shape[1:]))])


@kernel(
    *BATCH, STRIDED_MATRIX, MATRIX, INT, INT, OUT_MATRIX, OUT_MATRIX, OUT_MATRICES, SINGLE_MATRIX, SINGLE_MATRIX,
    OUT_MATRIX, OUT_MATRIX, OUT_MATRICES, OUT_MATRICES, OUT_MATRIX, VECTOR,
)  # fmt: skip
def _track(
    values: Floats, indptr: Ints, indices: Ints, next_values: Floats, next_indptr: Ints, next_indices: Ints,
    outcomes: Floats, rewards: Floats, predictions: Floats, steps: int, width: int, stream: Floats, stats: Floats,
    history: Floats, earlier: Floats, recent: Floats, moments: Floats, sketched: Floats, slopes: Floats, tests: Floats,
    scratch: Floats, theta0: Floats,
) -> None:  # fmt: skip
    phi, phi_next = Rows(values, indptr, indices), Rows(next_values, next_indptr, next_indices)
    start = 0
    while start < len(outcomes):
        stride = curves.stride_at(steps + start)
        length = min(stride, LONGEST)
        stop = min(len(outcomes), start + length - ((steps + start) & (length - 1)))
        rows = Stretch(phi, phi_next, width, outcomes, rewards, predictions, steps, start, stop)
        was_off_policy = stats[0, at.OFF_POLICY] != 0
        broken = inputs.take_in(rows, stats, stream, moments)
        foresight.regress_on_sketch(rows, stats, tests, slopes, sketched, recent, scratch, was_off_policy)
        settling.compare_with_earlier(rows, stats, earlier, theta0, scratch[0])
        for reward in range(len(stats)):
            errors.take_in(rows, reward, broken, stats[reward], stream[reward], theta0)
            foresight.test_values(rows, reward, stats[reward], tests[reward])
            foresight.test_columns(rows, reward, slopes[reward])
        if (steps + stop) % LONGEST == 0:
            foresight.fade(stats, tests, slopes, sketched, steps + stop)
        for reward in range(len(stats) if (steps + stop) % length == 0 else 0):
            if (steps + stop) % BLOCK == 0:
                settling.judge(stats[reward], steps + stop)
            if (steps + stop) & (stride - 1) == 0:
                curves.add_point(stats[reward], history, reward, steps + stop, stride)
        start = stop
