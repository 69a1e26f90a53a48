"""Rows of features, dense or sparse, in the one form that kernels read."""

from typing import NamedTuple

import numpy as np

from tdserve.learning.jit import INDICES, VECTOR, Floats, Ints

NO_INDICES: Ints = np.zeros(0, np.int32)
ROWS = (VECTOR, INDICES, INDICES)  # the kernel types of `*rows`


class Rows(NamedTuple):
    """Dense rows lie one after another in `values`, and `indptr` is empty. Sparse rows are CSR.

    Sparse indices count from 0, come in any order and may repeat; repeats add up.
    """

    values: Floats
    indptr: Ints = NO_INDICES
    indices: Ints = NO_INDICES
