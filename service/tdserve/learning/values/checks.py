"""Refusing a batch for a session of value functions, by field and row."""

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.encoders import Encoder
from tdserve.learning.kernels.jit import Floats
from tdserve.learning.kernels.outcomes import is_sound
from tdserve.learning.model.arrays import State
from tdserve.learning.values.observations import steps_of
from tdserve.learning.values.settings import ValueSettings
from tdserve_client import inputs
from tdserve_client.batch import TERMINATED, Batch
from tdserve_client.errors import InvalidInput


def check_transitions(batch: Batch, settings: ValueSettings) -> None:
    if batch.tables or not is_sound(batch, settings.spec.width):
        inputs.check(batch, settings.spec)
        _check_sharing(batch, settings, None)
    if encoder := settings.encoder:
        for field, observations in zip(("obs", "obs_next"), raw_rows(batch, encoder), strict=True):
            encoder.check(observations, batch.naming.replace("{field}", field))


def check_observations(batch: Batch, stream: State, settings: ValueSettings) -> None:
    """The outcome of a row that begins an episode is ignored, whatever it holds."""
    if batch.tables or not is_sound(batch, settings.spec.width):
        steps = steps_of(batch, stream) != 0
        inputs.check(batch, settings.spec, steps)
        _check_sharing(batch, settings, steps)
    if encoder := settings.encoder:
        rows, name = batch.phi.values.reshape(-1, encoder.inputs), batch.naming.replace("{field}", "observe")
        if batch.blank is None:
            encoder.check(rows, name)
        elif not batch.blank.all():
            encoder.check(np.where(batch.blank[:, None], rows[batch.blank.argmin()], rows), name)


def raw_rows(batch: Batch, encoder: Encoder) -> tuple[Floats, Floats]:
    """obs and obs_next as tables. Where obs_next is ignored, obs stands in for it."""
    observations, following = (rows.values.reshape(-1, encoder.inputs) for rows in (batch.phi, batch.phi_next))
    terminated = batch.outcomes[:, TERMINATED, None]
    return observations, np.where(terminated, observations, following) if terminated.any() else following


def _check_sharing(batch: Batch, settings: ValueSettings, steps: NDArray[np.bool_] | None) -> None:
    for field, table in (batch.tables or {}).items():
        if field == "reward" or table is settings.spec.gammas:
            continue
        unequal = table != table.take(settings.leaders, 1)
        if unequal.any() and (unequal := unequal if steps is None else unequal & steps[:, None]).any():
            row, column = np.argwhere(unequal)[0]
            first, second = ((settings.predictions or [])[n][:40] for n in (settings.leaders[column], column))
            detail = (
                f"{first!r} and {second!r} have equal settings and share their trace, so they must get the same"
                f' {field}; to part them, give them different "policy" labels'
            )
            raise InvalidInput("shared_trace", detail, f"{batch.naming.format(row=row, field=field)}[{column}]")
