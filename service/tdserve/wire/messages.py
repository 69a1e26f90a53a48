"""The forms in which transitions arrive, and their conversion to a Batch.

The server decodes bytes into these structures; the in-process learner fills them with its caller's own objects.
"""

import struct
from collections.abc import Sequence
from typing import Any, Generic, Literal, TypeVar

import numpy as np
from msgspec import UNSET, Struct, UnsetType

from tdserve.wire import spellings
from tdserve_client.batch import GAMMA, OUTCOME_FIELDS, REWARD, RHO, TERMINATED, TRUNCATED, Batch, InputSpec, Rows
from tdserve_client.errors import InvalidInput, TdserveError

Raw = TypeVar("Raw")  # memoryview in MessagePack, where numbers may come as raw bytes; JSON has nothing more than float
Numbers = float | list[float | list[float]]
Flags = bool | float | list[bool | float | list[bool | float]]

ONE, SEVERAL, COLUMNS = "{field}", "transitions[{row}].{field}", "columns.{field}[{row}]"  # see Batch.naming
_pack_outcome = struct.Struct(f"{len(OUTCOME_FIELDS)}d").pack


class Sparse(Struct, Generic[Raw], forbid_unknown_fields=True, gc=False):
    """A sparse row; with `indptr`, a column of sparse rows as CSR. Without `values`, they are ones."""

    indices: Numbers | Raw
    values: Numbers | Raw | UnsetType = UNSET
    indptr: Numbers | Raw | UnsetType = UNSET


class Transition(Struct, Generic[Raw], forbid_unknown_fields=True, gc=False):
    """One step of experience. A session with an encoder takes `obs` and `obs_next` for `phi` and `phi_next`."""

    reward: Numbers
    phi: Numbers | Sparse[Raw] | Raw | UnsetType = UNSET
    phi_next: Numbers | Sparse[Raw] | Raw | UnsetType = UNSET
    rho: Numbers | UnsetType = UNSET
    terminated: Flags | UnsetType = UNSET
    truncated: Flags | UnsetType = UNSET
    gamma: Numbers | UnsetType = UNSET
    obs: Numbers | Raw | UnsetType = UNSET
    obs_next: Numbers | Raw | UnsetType = UNSET


class Question(Struct, Generic[Raw], forbid_unknown_fields=True, gc=False):
    """One row to predict for. If `fresh` is false, nothing is solved for it."""

    phi: Numbers | Sparse[Raw] | Raw | UnsetType = UNSET
    obs: Numbers | Raw | UnsetType = UNSET
    fresh: bool | Literal[0, 1] = True


class States(Struct, Generic[Raw], forbid_unknown_fields=True, gc=False):
    """Several rows."""

    phi: list[Numbers | Sparse[Raw]] | float | Sparse[Raw] | Raw | UnsetType = UNSET
    obs: Numbers | Raw | UnsetType = UNSET


class Columns(States[Raw], Generic[Raw]):
    """Several transitions, one array for each field."""

    reward: Numbers | Raw | UnsetType = UNSET
    phi_next: list[Numbers | Sparse[Raw]] | float | Sparse[Raw] | Raw | UnsetType = UNSET
    rho: Numbers | Raw | UnsetType = UNSET
    terminated: Flags | Raw | UnsetType = UNSET
    truncated: Flags | Raw | UnsetType = UNSET
    gamma: Numbers | Raw | UnsetType = UNSET
    obs_next: Numbers | Raw | UnsetType = UNSET


def from_transitions(transitions: Sequence[Transition[Any]], layout: InputSpec, naming: str) -> Batch:
    outcomes: list[bytes] = []
    rows: list[spellings.Row] = []
    next_rows: list[spellings.Row] = []
    field, next_field = layout.row_field, f"{layout.row_field}_next"
    try:
        for transition in transitions:
            phi, phi_next = _rows_of(transition, layout)
            outcome, terminated = _outcome(transition, layout)
            rows.append(spellings.row(phi, layout, field))
            next_rows.append(None if terminated else spellings.row(phi_next, layout, next_field))
            outcomes.append(outcome)
    except TdserveError as error:
        error.field = naming.format(row=len(outcomes), field=error.field)
        raise
    dense = tuple not in map(type, rows) and tuple not in map(type, next_rows)
    table = np.ndarray((len(outcomes), len(OUTCOME_FIELDS)), np.float64, b"".join(outcomes))
    return Batch(spellings.join(rows, layout, dense), spellings.join(next_rows, layout, dense), table, naming)


def from_columns(columns: Columns[Any], layout: InputSpec, naming: str = COLUMNS) -> Batch:
    try:
        phi, phi_next = _rows_of(columns, layout)
        rewards = spellings.vector(columns.reward, "reward")
        count = len(rewards)
        outcomes = np.empty((len(OUTCOME_FIELDS), count))
        outcomes[REWARD] = rewards
        for place, default in ((RHO, 1.0), (GAMMA, layout.gamma), (TERMINATED, 0.0), (TRUNCATED, 0.0)):
            field = OUTCOME_FIELDS[place]
            given = getattr(columns, field)
            outcomes[place] = default if given is UNSET else spellings.column(given, field, count)
        terminated = outcomes[TERMINATED]
        rows = spellings.rows(phi, layout, layout.row_field, count)
        next_rows = spellings.rows(phi_next, layout, f"{layout.row_field}_next", count, ignored=terminated)
    except TdserveError as error:
        error.field = naming.partition("{")[0] + str(error.field)
        raise
    if rows.is_sparse != next_rows.is_sparse:
        rows, next_rows = rows.as_sparse(layout.width), next_rows.as_sparse(layout.width)
    return Batch(rows, next_rows, outcomes.T, naming, borrowed=True)


def from_state(holder: Any, layout: InputSpec, *, several: bool, prefix: str = "") -> Rows:
    """The row or rows to predict for, from the `phi` or `obs` of `holder`. `prefix` is where the sender put that."""
    field = layout.row_field
    other = "obs" if field == "phi" else "phi"
    try:
        if getattr(holder, other) is not UNSET:
            raise _wrong_kind_of_row(layout, other)
        if several:
            return spellings.rows(getattr(holder, field), layout, field, None)
        row = spellings.row(getattr(holder, field), layout, field)
    except TdserveError as error:
        error.field = f"{prefix}{error.field}"
        raise
    return spellings.join([row], layout, type(row) is bytes)


def _rows_of(holder: Transition[Any] | Columns[Any], layout: InputSpec) -> tuple[Any, Any]:
    if layout.row_field == "phi":
        if holder.obs is UNSET and holder.obs_next is UNSET:
            return holder.phi, holder.phi_next
        raise _wrong_kind_of_row(layout, "obs_next" if holder.obs is UNSET else "obs")
    if holder.phi is UNSET and holder.phi_next is UNSET:
        return holder.obs, holder.obs_next
    raise _wrong_kind_of_row(layout, "phi_next" if holder.phi is UNSET else "phi")


def _wrong_kind_of_row(layout: InputSpec, field: str) -> TdserveError:
    has, wanted = "no" if layout.row_field == "phi" else "an", layout.row_field
    return InvalidInput("unknown_field", f"the session has {has} encoder: send {wanted} and {wanted}_next", field)


def _outcome(transition: Transition[Any], layout: InputSpec) -> tuple[bytes, bool]:
    rho, gamma, terminated, truncated = transition.rho, transition.gamma, transition.terminated, transition.truncated
    values = (
        transition.reward,
        1.0 if rho is UNSET else rho,
        layout.gamma if gamma is UNSET else gamma,
        0.0 if terminated is UNSET else terminated,
        0.0 if truncated is UNSET else truncated,
    )
    if type(rho) is not float and rho is not UNSET:
        spellings.vector(rho, "rho")  # which refuses true and false
    try:
        return _pack_outcome(*values), bool(values[TERMINATED])
    except struct.error:
        numbers = [spellings.number(value, field) for value, field in zip(values, OUTCOME_FIELDS, strict=True)]
        return _pack_outcome(*numbers), bool(numbers[TERMINATED])
