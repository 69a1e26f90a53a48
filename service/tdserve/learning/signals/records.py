"""Named numbers for kernels. State is stored as plain floats, and viewed as records to work on."""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from tdserve.learning.kernels.jit import inlined

Records = NDArray[np.void]
Record = Any  # one of them, whose fields a kernel reads and writes as attributes
TINY = 1e-100


def record(*fields: str) -> np.dtype[np.void]:
    return np.dtype([(name, np.float64) for name in fields], align=True)


def floats_in(dtype: np.dtype[np.void]) -> int:
    return dtype.itemsize // 8


def array_of(dtype: Any, axes: int) -> Any:
    """The type of a kernel's argument."""
    return numba.types.Array(numba.from_dtype(np.dtype(dtype)), axes, "C")


@inlined
def flushed(value: float) -> float:
    """What decays for ever must end at 0, as subnormal numbers are slow."""
    return value if abs(value) > TINY else 0.0
