"""What a session and an in-process learner give back."""

from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import DTypeLike, NDArray


class Reply(msgspec.Struct, omit_defaults=True, gc=False):
    """The answer to a message. Where a session lists its predictions, `value` and `td_error` have one for each.

    Of transitions, they are the last one's, before its update. Of observations, `value` is the last row's, after
    learning. `values` has every row's, if the message asked for each.
    """

    applied: int
    steps: int
    value: Any = None
    td_error: Any = None
    duplicate: bool = False
    values: Any = None
    stderr: Any = None


@dataclass(frozen=True, eq=False)
class Weights:
    """The non-zero weights. `indices` count from `index_base`; `names` is None where features have none."""

    steps: int
    features: int
    nonzero: int
    indices: NDArray[np.int64]
    values: NDArray[np.float64]
    names: list[str] | None = None
    index_base: int = 0
    effects: NDArray[np.float64] | None = None  # each weight's size times its feature's spread, if ranked by that

    def to_dense(self) -> NDArray[np.float64]:
        """One weight for each feature."""
        theta = np.zeros(self.features)
        theta[self.indices - self.index_base] = self.values
        return theta

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        """NumPy sees the dense weights, as in `phi @ weights`."""
        if copy is False:
            raise ValueError("weights are kept sparse, so an array of them is always a copy")
        return np.asarray(self.to_dense(), dtype)
