"""A batch of raw observations as one of features. Each function also counts the observations that were clipped."""

import numpy as np
from msgspec.structs import replace

from tdserve.learning.encoders import Encoder
from tdserve.learning.values.checks import raw_rows
from tdserve_client.batch import TERMINATED, Batch, Rows


def encode(batch: Batch, encoder: Encoder) -> tuple[Batch, int]:
    return _of_observations(batch, encoder) if batch.observed else _of_transitions(batch, encoder)


def _of_transitions(batch: Batch, encoder: Encoder) -> tuple[Batch, int]:
    raw, next_raw = raw_rows(batch, encoder)
    (phi, clipped), (phi_next, next_clipped) = encoder.encode(raw), encoder.encode(next_raw)
    if clipped:  # those that stood in for an ignored obs_next were counted twice
        clipped -= encoder.encode(raw[batch.outcomes[:, TERMINATED] != 0])[1]
    return replace(batch, phi=phi, phi_next=phi_next), clipped + next_clipped


def _of_observations(batch: Batch, encoder: Encoder) -> tuple[Batch, int]:
    """A blank observation has no features."""
    raw = batch.phi.values.reshape(-1, encoder.inputs)
    rows, clipped = encoder.encode(raw if batch.blank is None else raw[~batch.blank])
    if batch.blank is not None and rows.is_sparse:
        rows = rows._replace(indptr=rows.indptr[np.append(0, np.cumsum(~batch.blank))])
    elif batch.blank is not None:
        table = np.zeros((len(raw), encoder.features))
        table[~batch.blank] = rows.values.reshape(-1, encoder.features)
        rows = Rows(table.ravel())
    return replace(batch, phi=rows), clipped
