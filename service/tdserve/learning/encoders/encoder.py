"""Blocks joined in order into one row of features."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.encoders.binding import bind_blocks, reads_all
from tdserve.learning.encoders.blocks import BaseBlock
from tdserve.learning.encoders.parts import Output, Raw
from tdserve.learning.kernels.jit import Floats
from tdserve_client.batch import Rows


class Encoder:
    """Makes `features` features from the first `inputs` values of an observation, `active` of them in each row.

    An observation may be longer than `inputs` unless `exact`. Making an encoder allocates nothing for each feature.
    """

    def __init__(self, blocks: Sequence[BaseBlock], features: int | None, index_base: int) -> None:
        self.inputs, self._parts = bind_blocks(blocks, features, index_base)
        self.exact = any(reads_all(block) for block in blocks)
        *self._firsts, self.features = accumulate((part.features for part in self._parts), initial=0)
        *columns, self.active = accumulate((part.active for part in self._parts), initial=0)
        self._places = list(zip(self._parts, columns, self._firsts, strict=True))
        self._sparse = any(part.sparse for part in self._parts)

    def unit_scale(self) -> NDArray[np.bool_]:
        """Which features are known to lie in [-1, 1]."""
        return np.repeat([not isinstance(part, Raw) for part in self._parts], [part.features for part in self._parts])

    def names(self, indices: Iterable[int]) -> list[str]:
        """Readable names for features, counted from 0."""
        owners = ((bisect_right(self._firsts, index) - 1, index) for index in map(int, indices))
        return [self._parts[owner].name(index - self._firsts[owner]) for owner, index in owners]

    def check(self, obs: Floats, name: str) -> None:
        """Refuse the first observation that a block cannot encode. `name` is a row's, and may hold "{row}"."""
        self._require_shape(obs)
        for part in self._parts:
            part.check(obs, name)

    def encode(self, obs: Floats) -> tuple[Rows, int]:
        """The rows for finite, checked observations, and how many of the observations were clipped."""
        self._require_shape(obs)
        count = len(obs)
        shape = (count, self.active)
        out = Output(np.empty(shape), np.empty(shape if self._sparse else (0, 0), np.int32), np.zeros(count, np.int32))
        out.values.fill(1.0)
        for part, column, first in self._places:
            part.write(obs, out, column, first)
            if self._sparse and not part.sparse:
                out.indices[:, column : column + part.active] = np.arange(first, first + part.active, dtype=np.int32)
        clipped = int(np.count_nonzero(out.clipped))
        if not self._sparse:
            return Rows(out.values.ravel()), clipped
        indptr = np.arange(0, count * self.active + 1, self.active, dtype=np.int32)
        return Rows(out.values.ravel(), indptr, out.indices.ravel()), clipped

    def _require_shape(self, obs: Floats) -> None:
        if obs.shape[1] != self.inputs:  # the kernels check no bounds
            raise ValueError(f"the encoder reads {self.inputs} values, not {obs.shape[1]}")
