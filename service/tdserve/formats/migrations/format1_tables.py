"""A format 1 store's tables, made those of format 2. A session's records are migrated when it is loaded."""

import math
import struct
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from tdserve.formats.summary import brief_config

_STATEMENTS = (
    "ALTER TABLE tdserve_sessions ADD COLUMN predictions {blob}",
    "ALTER TABLE tdserve_sessions ADD COLUMN brief_config {blob}",
    """CREATE TABLE tdserve_receipts (
        name {name}, sender {name}, number BIGINT NOT NULL, digest BIGINT NOT NULL, outcome {blob} NOT NULL,
        made BIGINT NOT NULL, PRIMARY KEY (name, sender))""",
)
# Format 1's vector of statistics, in order.
_STATS = """episodes truncated clipped rho_sum rho_max off_policy starts start_value max_reward max_discount max_initial
    impossible td_square td_sum change size initial_size settled scored error_square return_mean return_variance"""


def upgrade(execute: Callable[..., Iterable[Any]], column_types: dict[str, str]) -> None:
    """Call it within a transaction. Raises ValueError if a session's row is damaged."""
    for statement in _STATEMENTS:
        execute(statement.format(**column_types))
    for (session,) in list(execute("SELECT id FROM tdserve_sessions WHERE generation IS NOT NULL")):
        ((progress, config),) = execute("SELECT progress, config FROM tdserve_sessions WHERE id = ?", (session,))
        try:
            shown = _progress(*msgspec.msgpack.decode(progress)), brief_config(msgspec.json.decode(config))
        except (msgspec.DecodeError, struct.error, TypeError, OverflowError) as error:
            raise ValueError(f"a session's row cannot be read: {error}") from None
        sql = "UPDATE tdserve_sessions SET progress = ?, brief_config = ? WHERE id = ?"
        execute(sql, (*map(msgspec.json.encode, shown), session))


def _progress(steps: int, nonzero: int, packed: bytes) -> dict[str, Any]:
    stats = dict(zip(_STATS.split(), struct.unpack("<22d", packed), strict=True))
    is_scored = stats["scored"] > 0 and not stats["off_policy"]
    status = "diverged" if stats["impossible"] > 0.5 else "converged" if stats["settled"] else "learning"
    diagnostics = {
        "td_rmse": math.sqrt(max(stats["td_square"], 0)) if steps else None,
        "return_rmse": math.sqrt(max(stats["error_square"], 0)) if is_scored else None,
        "baseline_rmse": math.sqrt(max(stats["return_variance"], 0)) if is_scored else None,
        "start_value": stats["start_value"] if stats["starts"] else None,
        "rho_mean": stats["rho_sum"] / steps if steps else None,
        "rho_max": stats["rho_max"] if steps else None,
        "truncated": int(stats["truncated"]),
        "clipped": int(stats["clipped"]),
    }
    counts = {"steps": steps, "episodes": int(stats["episodes"]), "nonzero": nonzero}
    return {**counts, "status": status if steps else "new", "diagnostics": diagnostics}
