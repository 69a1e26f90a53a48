"""Format 1's records of a journal. Today's have other tags, so they may follow these."""

import numpy as np
from msgspec import Struct

from tdserve.formats.migrations import format1
from tdserve.formats.serialization import reader_of
from tdserve.learning.model.model import AnyModel
from tdserve_client.batch import OUTCOME_FIELDS, Batch, Rows


class Checkpoint(Struct, array_like=True, tag=0):
    header: format1.Header
    arrays: dict[str, memoryview]

    def load(self) -> AnyModel:
        return format1.rebuild(self.header, format1.settings_of(self.header), reader_of(self.arrays))


class Batches(Struct, array_like=True, tag=1):
    """Each one's stream, digests, two sets of rows and outcomes."""

    batches: list[tuple[str, list[int], list[memoryview], list[memoryview], bytes]]

    def apply(self, model: AnyModel) -> None:
        for stream, digests, phi, phi_next, outcomes in self.batches:
            table = np.frombuffer(outcomes).reshape(-1, len(OUTCOME_FIELDS))
            model.learn(Batch(_rows(*phi), _rows(*phi_next), table, borrowed=True), stream, digests)


class Outcome(Struct, array_like=True, tag=2):
    """The state that some batches led to, and each one's stream, digests, scalars and trace."""

    steps: int
    state: dict[str, memoryview]
    streams: list[tuple[str, list[int], list[memoryview]]]

    def apply(self, model: AnyModel) -> None:
        model.restore(format1.read_states(model.settings, reader_of(self.state)), self.steps)
        for stream, digests, (scalars, indices, values) in self.streams:
            carried = np.frombuffer(scalars), np.frombuffer(indices, np.int32), np.frombuffer(values)
            model.streams.advance(stream, format1.stream_state(model.settings, *carried), digests)


def _rows(values: memoryview, indptr: memoryview, indices: memoryview) -> Rows:
    return Rows(np.frombuffer(values), np.frombuffer(indptr, np.int32), np.frombuffer(indices, np.int32))
