"""What the methods that keep a k x k matrix share: their arrays, the start of each step, and when they rebuild."""

import math
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.algorithms.base import TD_ERROR, VALUE, Carry, NotFiniteError, Task
from tdserve.learning.algorithms.stepping import Periodic
from tdserve.learning.algorithms.sums import sum_shape
from tdserve.learning.kernels.jit import (
    INT,
    OUT_INDICES,
    OUT_MATRICES,
    OUT_MATRIX,
    OUT_VECTOR,
    VECTOR,
    Floats,
    Ints,
    inlined,
)
from tdserve.learning.kernels.outcomes import BATCH, discount
from tdserve.learning.kernels.rows import dot, fill, unpack_row
from tdserve.learning.model.arrays import ArraySpec, State
from tdserve_client.batch import REWARD, TERMINATED, Batch, Rows
from tdserve_client.errors import InvalidInput

THETA = 0  # the first row of state["vectors"]; a family names the others
PHI, NEXT, D, TRACE, U, V = range(6)  # the rows of a kernel's scratch space; D is phi - g phi_next
# After the batch: steps, tuning, theta0, vectors, sums, inverse, totals, carry, scratch, places, predictions.
KERNEL_TYPES = (
    *BATCH, INT, VECTOR, VECTOR, OUT_MATRIX, OUT_MATRICES, OUT_MATRIX, OUT_VECTOR, OUT_VECTOR, OUT_MATRIX, OUT_INDICES,
    OUT_MATRIX,
)  # fmt: skip

REBUILDS = [10]  # the step counts at which a solution or preconditioner is rebuilt: after each tenth more
while REBUILDS[-1] < 2**62:
    REBUILDS.append(REBUILDS[-1] + max(10, REBUILDS[-1] // 10))
DOUBLINGS, NEVER = [10 * 2**n for n in range(60)], [2**62]


class MatrixMethod(Periodic):
    def __init__(
        self, task: Task, run: Callable[..., bool], tuning: tuple[Any, ...], *, vectors: int, sums: int, inverse: bool,
        rebuilds: bool,
    ) -> None:  # fmt: skip
        super().__init__(task)
        self._run = run
        self._tuning = np.array(tuning, np.float64)
        self._rebuilds = REBUILDS if rebuilds else NEVER
        k = task.features
        shapes = {
            "vectors": (vectors, k),
            "sums": (sums, *sum_shape(k)),
            "inverse": (k, k) if inverse else (0, 0),
            "totals": (3,),
        }
        self.arrays = {name: ArraySpec(shape) for name, shape in shapes.items()}
        self.workspace_bytes = 8 * (2 + 3 * sums) * k * k if rebuilds else 0

    def start(self, state: State) -> None:
        if len(self.task.theta0):
            state["vectors"][THETA] = self.task.theta0

    def learn(self, state: State, batch: Batch, steps: int, carry: Carry, predictions: Floats) -> Carry:
        scratch = np.zeros((V + 1, self.features))
        if len(carry.trace_indices):
            scratch[TRACE, carry.trace_indices] = carry.trace_values
        if not self._run(
            *batch.arrays(), steps, self._tuning, self.task.theta0, state["vectors"], state["sums"], state["inverse"],
            state["totals"], carry.scalars, scratch, np.empty(self.features, np.int32), predictions,
        ):  # fmt: skip
            raise NotFiniteError
        if not self.task.settings.trace_decay:
            return carry
        kept = scratch[TRACE].nonzero()[0]
        return Carry(carry.scalars, kept.astype(np.int32), scratch[TRACE, kept])

    def next_upkeep(self, steps: int) -> int:
        return self._rebuilds[bisect_right(self._rebuilds, steps)]

    def theta(self, state: State, indices: Ints | None = None) -> Floats:
        theta: Floats = state["vectors"][THETA]
        return theta.copy() if indices is None else theta[indices]


def finite(result: NDArray[Any]) -> Floats:
    if not np.isfinite(result).all():
        raise NotFiniteError
    return result


def solve(matrix: Floats, right: Floats) -> Floats:
    """matrix^-1 right; where the matrix is exactly singular, the shortest least-squares answer."""
    try:
        return finite(np.linalg.solve(finite(matrix), right))
    except np.linalg.LinAlgError:
        return finite(np.linalg.lstsq(matrix, right)[0])


def plus_diagonal(matrix: Floats, diagonal: Floats | float) -> Floats:
    """Add in place."""
    matrix[np.diag_indices_from(matrix)] += diagonal
    return matrix


def initial_ridge(task: Task) -> float:
    """The ridge that starts a recursion on an inverse."""
    ridge = task.settings.ridge
    if isinstance(ridge, float) and ridge < 1e-50:
        raise InvalidInput("bad_setting", "ridge must be above 0: the recursion starts from its inverse", "ridge")
    return ridge if isinstance(ridge, float) else 1.0


def refuse_under_safeguard(task: Task, *names: str) -> None:
    for name in names:
        if getattr(task.settings, name) not in (None, "auto"):
            detail = f"{name} belongs to the paper's literal recursion: leave it out, or set safeguard to false"
            raise InvalidInput("unused_setting", detail, name)


@inlined
def begin_step(
    phi: Rows, phi_next: Rows, outcomes: Floats, row: int, theta: Floats, scratch: Floats, predictions: Floats
) -> bool:
    """Unpack a transition into PHI, NEXT and D, write its prediction, and say whether that is finite."""
    unpack_row(phi, row, scratch[PHI])
    if outcomes[row, TERMINATED]:
        fill(scratch[NEXT], 0.0)
    else:
        unpack_row(phi_next, row, scratch[NEXT])
    predictions[row, VALUE] = dot(theta, scratch[PHI])
    predictions[row, TD_ERROR] = td_error(outcomes, row, theta, scratch)
    return math.isfinite(predictions[row, VALUE] + predictions[row, TD_ERROR])


@inlined
def td_error(outcomes: Floats, row: int, theta: Floats, scratch: Floats) -> float:
    """Set D from PHI and NEXT, and return r - theta.d."""
    g = discount(outcomes, row)
    for j in range(len(theta)):
        scratch[D, j] = scratch[PHI, j] - g * scratch[NEXT, j]
    return float(outcomes[row, REWARD] - dot(theta, scratch[D]))
