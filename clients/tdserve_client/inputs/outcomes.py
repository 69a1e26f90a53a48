"""The reward, ratio, discount and flags of one step or of many, and the tables of those that differ by prediction."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from tdserve_client.batch import GAMMA, OUTCOME_FIELDS, REWARD, RHO, TERMINATED, Floats, InputSpec
from tdserve_client.errors import InvalidInput
from tdserve_client.inputs.arrays import (
    NUMBER_TYPES,
    SCALAR_TYPES,
    WHERE_SEVERAL_GO,
    Array,
    is_raw,
    left_out,
    numbers,
    require_room,
    vector,
)
from tdserve_client.inputs.named import by_prediction

Tables = dict[str, Floats] | None

pack = struct.Struct(f"{len(OUTCOME_FIELDS)}d").pack
unpack = struct.Struct(f"{len(OUTCOME_FIELDS)}d").unpack


def of_one(
    spec: InputSpec, reward: Any, rho: Any, gamma: Any, terminated: Any, truncated: Any, observed: bool = False
) -> tuple[bytes, Tables]:
    """A row of `Batch.outcomes`, packed."""
    if gamma is None:
        gamma = spec.gamma
    if (
        type(reward) in SCALAR_TYPES
        and type(rho) in NUMBER_TYPES
        and type(gamma) in NUMBER_TYPES
        and type(terminated) in SCALAR_TYPES
        and type(truncated) in SCALAR_TYPES
    ):
        try:
            return pack(reward, rho, gamma, terminated, truncated), None
        except (struct.error, OverflowError):
            pass
    outcome: list[float] = []
    tables = {}
    for place, given in enumerate((reward, rho, None if gamma is spec.gamma else gamma, terminated, truncated)):
        field = OUTCOME_FIELDS[place]
        if type(given) is float or (type(given) is bool and place != RHO):
            outcome.append(given)
            continue
        if place == GAMMA and left_out(given) and isinstance(spec.gamma, tuple):
            tables[field] = spec.gammas
            outcome.append(0.0)
            continue
        values = vector(_or_default(given, place, spec, observed), field, observed)
        if len(values) != 1 and not (place <= GAMMA and len(values) == spec.predictions):
            wanted = f"a transition takes one, and several go in {WHERE_SEVERAL_GO}"
            if spec.predictions and place <= GAMMA:
                wanted = f"it takes one, or one for each of the {spec.predictions} predictions"
            raise InvalidInput("wrong_length", f"{field} has {len(values)} values; {wanted}", field)
        if len(values) > 1:
            tables[field] = values.astype(np.float64)[None]
        outcome.append(float(values[0]) if len(values) == 1 else 0.0)
    return pack(*outcome), tables or None


def is_terminated(outcome: bytes) -> bool:
    return bool(unpack(outcome)[TERMINATED])


def of_many(spec: InputSpec, given: Sequence[Any], count: int, observed: bool = False) -> tuple[Floats, Tables]:
    """`given` is in the order of OUTCOME_FIELDS. A bare number stands for all rows, but for transitions' rewards."""
    outcomes, tables = np.zeros((len(OUTCOME_FIELDS), count)), {}
    for place, field in enumerate(OUTCOME_FIELDS):
        values = numbers(_or_default(given[place], place, spec, observed), field, observed)
        width = (spec.predictions or 1) if place <= GAMMA else 1
        flat_table = values.ndim == 1 and values.size == count * width and (count == 1 or is_raw(given[place]))
        for_all = place != REWARD or observed
        is_one_row = values.shape == (1, spec.predictions) and place <= GAMMA  # even if there are as many rows
        if width > 1 and (flat_table or values.shape == (count, width) or (for_all and is_one_row)):
            tables[field] = np.ascontiguousarray(values, np.float64).reshape(-1, width)
        elif for_all and (not values.ndim or is_one_row):
            outcomes[place] = values.item()
        elif values.size == count and (count <= 1 or (count in values.shape and not is_one_row)):
            outcomes[place] = vector(values, field)
        else:
            wanted = f"{count}, one for each row" + (f", or a table of {count} x {width}" if width > 1 else "")
            found = " x ".join(map(str, values.shape or (1,)))
            raise InvalidInput("wrong_length", f"{field} has {found} values; it must have {wanted}", field)
    return outcomes.T, tables or None


def stacked_tables(tables: Sequence[Tables], outcomes: Floats) -> Tables:
    """The tables of single steps as those of all of them. Where a step has none, its one number fills the row."""
    if not any(tables):
        return None
    stacked = {}
    for place, field in enumerate(OUTCOME_FIELDS[: GAMMA + 1]):
        rows = {row: each[field] for row, each in enumerate(tables) if each and field in each}
        if not rows:
            continue
        distinct = list({id(table): table for table in rows.values()}.values())
        if len(rows) == len(tables) and len(distinct) == 1:  # the session's own discounts, say
            stacked[field] = distinct[0]
            continue
        width = distinct[0].size
        require_room(len(tables) * width, len(distinct) * width, field)
        stacked[field] = table = np.repeat(outcomes[:, place : place + 1], width, axis=1)
        for row, values in rows.items():
            table[row] = values
    return stacked


def refuse_flags(rho: Array) -> None:
    """`rho` comes fourth, where many callers expect to put `done`."""
    if rho.dtype.kind == "b":
        detail = "rho is a ratio, not true or false; an episode's end goes in terminated, as in terminated=done"
        raise InvalidInput("wrong_type", detail, "rho")


def _or_default(given: Any, place: int, spec: InputSpec, observed: bool) -> Array | float | None:
    if not left_out(given):
        field = OUTCOME_FIELDS[place]
        values = numbers(by_prediction(given, spec, field) if place <= GAMMA else given, field, observed)
        if place == RHO:
            refuse_flags(values)
        return values
    if place == REWARD:
        return np.nan if observed else None
    if place == GAMMA:
        return spec.gammas if isinstance(spec.gamma, tuple) else spec.gamma
    return 1.0 if place == RHO else 0.0
