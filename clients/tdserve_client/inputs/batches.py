"""Each form of message as a batch. With an encoder, observations may stand in the place of `phi` and `phi_next`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tdserve_client.batch import NO_ROWS, OUTCOME_FIELDS, TERMINATED, Batch, InputSpec, Rows
from tdserve_client.errors import InvalidInput, TdserveError
from tdserve_client.inputs import features, outcomes, times
from tdserve_client.inputs.arrays import FLOAT64, NUMBER_TYPES, is_raw, is_scalar, left_out, numbers, vector
from tdserve_client.inputs.features import row as one_row
from tdserve_client.inputs.outcomes import of_one

ONE, COLUMNS = "{field}", "{field}[{row}]"
SHIFTED = "shifted"  # as `phi_next`: `phi` has one more row, and each row is followed by the next
_ONE_OUTCOME = (1, len(OUTCOME_FIELDS))


def transition(
    spec: InputSpec, phi: Any, reward: Any, phi_next: Any, rho: Any = 1.0, terminated: Any = False,
    truncated: Any = False, gamma: Any = None, obs: Any = None, obs_next: Any = None, naming: str = ONE,
) -> Batch:  # fmt: skip
    try:
        if obs is not None or obs_next is not None or spec.signals:
            phi, phi_next = either(spec, phi, phi_next, obs, obs_next)
        outcome, tables = of_one(spec, reward, rho, gamma, terminated, truncated)
        row = one_row(phi, spec, spec.row_field)
        if terminated is not False and outcomes.is_terminated(outcome):
            next_row = features.zeros(1, spec, row.is_sparse)
        else:
            next_row = one_row(phi_next, spec, spec.next_field)
    except TdserveError as error:
        raise _located(error, naming) from None
    if row.indptr is not next_row.indptr:  # dense rows share theirs
        row, next_row = _alike(row, next_row, spec)
    return Batch(row, next_row, np.ndarray(_ONE_OUTCOME, FLOAT64, outcome), naming, True, tables)


def transitions(
    spec: InputSpec, phi: Any, reward: Any, phi_next: Any, rho: Any = None, terminated: Any = None,
    truncated: Any = None, gamma: Any = None, obs: Any = None, obs_next: Any = None, naming: str = COLUMNS,
    count: int | None = None,
) -> Batch:  # fmt: skip
    """A column for each field. If `count` is given, every column must agree with it."""
    try:
        phi, phi_next = either(spec, phi, phi_next, obs, obs_next)
        if count is None and not spec.predictions:
            reward = vector(reward, "reward")
            count = len(reward)
        shifted = isinstance(phi_next, str) and phi_next == SHIFTED
        _require_count(spec, phi, count, spec.row_field)
        rows = features.column(phi, spec, spec.row_field, None if count is None else count + shifted)
        count = max(rows.length(spec.width) - shifted, 0) if count is None else count
        table, tables = outcomes.of_many(spec, (reward, rho, gamma, terminated, truncated), count)
        ended = table[:, TERMINATED] != 0
        if shifted and rows.length(spec.width):
            rows, next_rows = rows.part(0, count, spec.width), rows.part(1, count + 1, spec.width)
        elif ended.all() and features.is_empty(phi_next):
            next_rows = features.zeros(count, spec, rows.is_sparse)
        else:
            next_rows = features.column(phi_next, spec, spec.next_field, count, skipped=ended)
    except TdserveError as error:
        raise _located(error, naming) from None
    return Batch(*_alike(rows, next_rows, spec), table, naming, True, tables)


def listed(spec: InputSpec, sent: Sequence[Mapping[str, Any]], naming: str = "transitions[{row}].{field}") -> Batch:
    """Decoded transitions. Unknown fields are the decoder's to refuse."""
    packed: list[bytes] = []
    tables: list[outcomes.Tables] = []
    parts: list[features.Packed] = []
    next_parts: list[features.Packed] = []
    try:
        for fields in sent:
            phi, phi_next = sent_rows(spec, fields)
            get = fields.get
            terminated = get("terminated", False)
            outcome, table = of_one(
                spec, get("reward"), get("rho", 1.0), get("gamma"), terminated, get("truncated", False)
            )
            parts.append(features.packed(phi, spec, spec.row_field))
            ended = terminated is not False and outcomes.is_terminated(outcome)
            next_parts.append(None if ended else features.packed(phi_next, spec, spec.next_field))
            packed.append(outcome)
            tables.append(table)
    except TdserveError as error:
        error.field = naming.format(row=len(packed), field=error.field)
        raise
    return joined(spec, packed, tables, parts, next_parts, naming)


def joined(
    spec: InputSpec, packed: Sequence[bytes], tables: Sequence[outcomes.Tables], parts: Sequence[features.Packed],
    next_parts: Sequence[features.Packed], naming: str = COLUMNS,
) -> Batch:  # fmt: skip
    """Transitions that were converted one at a time."""
    table = np.frombuffer(b"".join(packed)).reshape(-1, len(OUTCOME_FIELDS))
    rows = features.stacked(parts, spec, spec.row_field)
    next_rows = features.stacked(next_parts, spec, spec.next_field, beside=rows)
    return Batch(*_alike(rows, next_rows, spec), table, naming, False, outcomes.stacked_tables(tables, table))


def observation(
    spec: InputSpec, row: Any, reward: Any = None, rho: Any = 1.0, terminated: Any = False, truncated: Any = False,
    gamma: Any = None, time: Any = None, naming: str = ONE,
) -> Batch:  # fmt: skip
    blank = seconds = None
    try:
        if spec.signals or time is not None:
            reward, gamma, seconds = _as_readings(spec, reward, rho, gamma, time, 1)
        outcome, tables = of_one(spec, np.nan if reward is None else reward, rho, gamma, terminated, truncated, True)
        if terminated is not False and outcomes.is_terminated(outcome) and features.is_empty(row):
            rows, blank = features.zeros(1, spec, spec.takes_sparse), np.ones(1, bool)
        else:
            rows = one_row(row, spec, "observe")
    except TdserveError as error:
        raise _located(error, naming) from None
    return Batch(rows, NO_ROWS, np.ndarray(_ONE_OUTCOME, FLOAT64, outcome), naming, True, tables, True, blank, seconds)


def observations(
    spec: InputSpec, rows: Any, reward: Any = None, rho: Any = None, terminated: Any = None, truncated: Any = None,
    gamma: Any = None, time: Any = None, naming: str = COLUMNS, count: int | None = None,
) -> Batch:  # fmt: skip
    """A column for each field. If `count` is given, every column must agree with it."""
    try:
        if count is None and not (spec.predictions or left_out(reward) or is_scalar(reward)):
            reward = vector(reward, "reward", gaps=True)
            count = len(reward)
        _require_count(spec, rows, count, "observe")
        blank = _blank(rows, terminated)
        column = features.column(rows, spec, "observe", count, skipped=blank)
        count = column.length(spec.width)
        reward, gamma, seconds = _as_readings(spec, reward, rho, gamma, time, count)
        table, tables = outcomes.of_many(spec, (reward, rho, gamma, terminated, truncated), count, observed=True)
    except TdserveError as error:
        raise _located(error, naming) from None
    return Batch(column, NO_ROWS, table, naming, True, tables, True, blank, seconds)


def rows(
    spec: InputSpec, phi: Any, obs: Any = None, several: bool | None = None, prefix: str = "", count: int | None = None
) -> tuple[Rows, bool]:
    """The row or rows to predict for, and whether they are several. Unless `several` says so, their shape does."""
    try:
        given = phi if obs is None else either(spec, phi, None, obs, None)[0]
        if features.is_several(given, spec) if several is None else several:
            return features.column(given, spec, spec.row_field, count), True
        return one_row(given, spec, spec.row_field), False
    except TdserveError as error:
        raise _located(error, prefix) from None


def sent_rows(spec: InputSpec, fields: Mapping[str, Any], prefix: str = "") -> tuple[Any, Any]:
    """The row and next row among decoded fields, which must call them what the session does and hold no null."""
    for field, value in fields.items():
        if value is None:
            hint = "; NaN and infinity are often written so"
            if field.endswith("_next"):
                hint = "; a terminated transition may leave it out"
            raise InvalidInput("wrong_type", f"{field} cannot be null{hint}", prefix + field)
    if spec.signals:
        raise _only_readings(prefix + "phi")
    for field in ("obs", "obs_next") if spec.row_field == "phi" else ("phi", "phi_next"):
        if field in fields:
            raise _wrong_kind_of_row(spec, prefix + field)
    return fields.get(spec.row_field), fields.get(spec.next_field)


def _only_readings(field: str) -> TdserveError:
    return InvalidInput("unknown_field", "a session of signals takes only readings: send observe", field)


def either(spec: InputSpec, phi: Any, phi_next: Any, obs: Any, obs_next: Any) -> tuple[Any, Any]:
    """The row and next row, under whichever names the caller gave them."""
    if spec.signals:
        raise _only_readings("phi")
    for field, named, placed in (("obs", obs, phi), ("obs_next", obs_next, phi_next)):
        if not left_out(named) and spec.row_field == "phi":
            raise _wrong_kind_of_row(spec, field)
        if not (left_out(named) or left_out(placed)):
            raise InvalidInput("unknown_field", f"{field} cannot be given together with phi", field)
    return phi if left_out(obs) else obs, phi_next if left_out(obs_next) else obs_next


def _wrong_kind_of_row(spec: InputSpec, field: str) -> TdserveError:
    has = "no" if spec.row_field == "phi" else "an"
    detail = f"the session has {has} encoder: send {spec.row_field} and {spec.next_field}"
    return InvalidInput("unknown_field", detail, field)


def _require_count(spec: InputSpec, rows: Any, count: int | None, field: str) -> None:
    if count is None and spec.longer_rows and is_raw(rows):
        detail = "this encoder takes rows of any length, so raw bytes do not show how many they are: give count"
        raise InvalidInput("missing_field", detail, field)


def _alike(rows: Rows, next_rows: Rows, spec: InputSpec) -> tuple[Rows, Rows]:
    if rows.is_sparse == next_rows.is_sparse:
        return rows, next_rows
    return rows.as_sparse(spec.width), next_rows.as_sparse(spec.width)


def _as_readings(spec: InputSpec, reward: Any, rho: Any, gamma: Any, time: Any, count: int) -> tuple[Any, Any, Any]:
    """The reward, discount and times of observations. Only signals have times, and they bring their own rewards."""
    if not spec.signals:
        if not left_out(time):
            raise InvalidInput("unknown_field", "only a session of signals takes time", "time")
        return reward, gamma, None
    usual_rho = type(rho) in NUMBER_TYPES and rho == 1
    for field, given in (("reward", reward), ("rho", None if usual_rho else rho), ("gamma", gamma)):
        if not left_out(given):
            raise InvalidInput(
                "unknown_field", f"a session of signals predicts its readings: it takes no {field}", field
            )
    return 0.0, 0.0, None if left_out(time) else times.seconds(time, count)


def _blank(rows: Any, terminated: Any) -> Any:
    """Marks the listed rows that are terminated and left empty; None if there are none."""
    if not isinstance(rows, list | tuple) or left_out(terminated):
        return None
    ended = numbers(terminated, "terminated", gaps=True).reshape(-1)
    if len(ended) not in (1, len(rows)):
        return None
    blank = np.fromiter(map(features.is_empty, rows), bool, len(rows)) & (ended == 1)
    return blank if blank.any() else None


def _located(error: TdserveError, naming: str) -> TdserveError:
    error.field = naming.partition("{")[0] + str(error.field)
    return error
