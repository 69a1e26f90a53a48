"""Products with a block's rows: by BLAS where all are full, and otherwise entry by entry."""

import numpy as np

from tdserve.learning.default.blended import blas
from tdserve.learning.default.blended.blocks import BLOCK, Block
from tdserve.learning.kernels.jit import MATRIX, OUT_MATRIX, Floats, Ints, inlined, kernel


@inlined
def _all_full(block: Block, k: int) -> bool:
    return bool(block.starts[-1] == (len(block.starts) - 1) * k)


@inlined
def set_dots(out: Floats, vectors: Floats, block: Block, values: Floats) -> None:
    """out[i, t] = vectors[i] . row t, where `values` is the block's z or its d."""
    rows, k = len(block.starts) - 1, vectors.shape[1]
    if _all_full(block, k):
        blas.multiply(out, vectors, values[: rows * k].reshape(rows, k))
        return
    for i in range(len(vectors)):
        for t in range(rows):
            total = 0.0
            for entry in range(block.starts[t], block.starts[t + 1]):
                total += values[entry] * vectors[i, block.columns[entry]]
            out[i, t] = total


@inlined
def add_traces(out: Floats, factors: Floats, block: Block, first: int, last: int) -> None:
    """out[i] += factors[t, i] z[t], over these rows."""
    k = out.shape[1]
    if _all_full(block, k):
        blas.add_product(out, factors[first:last], block.z[first * k : last * k].reshape(last - first, k))
        return
    for i in range(len(out)):
        for t in range(first, last):
            for entry in range(block.starts[t], block.starts[t + 1]):
                out[i, block.columns[entry]] += factors[t, i] * block.z[entry]


@inlined
def add_outers(out: Floats, block: Block) -> None:
    """out += d z^T, over all rows."""
    rows, k = len(block.starts) - 1, len(out)
    if _all_full(block, k):
        blas.add_product(out, block.d[: rows * k].reshape(rows, k), block.z[: rows * k].reshape(rows, k))
        return
    for t in range(rows):
        for one in range(block.starts[t], block.starts[t + 1]):
            if block.d[one] != 0.0:
                for other in range(block.starts[t], block.starts[t + 1]):
                    out[block.columns[one], block.columns[other]] += block.d[one] * block.z[other]


def td_errors(block: Block, rewards: Floats, theta: Floats) -> Floats:
    """Of one vector of weights, for each reward."""
    differences = np.empty((1, len(rewards)))
    _differences(*block, theta[None], differences)
    return rewards - differences.T


@kernel(*BLOCK, MATRIX, OUT_MATRIX)
def _differences(z: Floats, d: Floats, columns: Ints, starts: Ints, theta: Floats, out: Floats) -> None:
    set_dots(out, theta, Block(z, d, columns, starts), d)
