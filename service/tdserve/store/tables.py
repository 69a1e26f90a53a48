"""The store's logic, as SQL that both databases run. Every call here blocks.

Between nodes, a session belongs to whichever raised its epoch last. Every write is conditional on the epoch, so
nothing depends on requests reaching the right node. A session's id is never used again, so a session that was deleted
and made anew is not mistaken for its earlier self.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from tdserve.store import receipts
from tdserve.store.database import Database, checksum
from tdserve.store.receipts import Receipt

POSITIONS = 2**31  # keys to a generation
# A piece's `more`: nothing that it needs follows; its record goes on; or it ends one that counts only with the next.
DONE, WITHIN_RECORD, WITHIN_COMMIT = range(3)
READ_PIECES, READ_BYTES = 4096, 2**22  # at most, in one call, so that other sessions' commits fit between
Statement = tuple[str, Sequence[Any]]


class StaleError(Exception):
    """Another node has taken or deleted the session."""


@dataclass(slots=True)
class Lease:
    """This node's hold on a stored session."""

    id: int
    epoch: int
    generation: int | None
    memory: int
    position: int = 0  # of the next piece
    tidy: bool = False  # whether pieces of records that were never finished are known to be gone

    def key(self, generation: int, position: int = 0) -> int:
        return (2 * self.id + generation % 2) * POSITIONS + position


class Summary(NamedTuple):
    """What listings show of a session, in JSON. A part that is None stays as it is stored."""

    progress: bytes | None = None
    predictions: bytes | None = None
    config: bytes | None = None
    brief_config: bytes | None = None


UNCHANGED = Summary()


@dataclass(slots=True)
class Write:
    """Statements that stand or fall together."""

    lease: Lease
    statements: list[Statement]
    size: int  # about how many bytes they move
    summary: Summary = UNCHANGED
    receipt: Receipt | None = None


_PUT_PIECE = """INSERT INTO tdserve_pieces VALUES (?, ?, ?, ?, ?) ON CONFLICT (key) DO UPDATE
    SET generation = excluded.generation, more = excluded.more, checksum = excluded.checksum, data = excluded.data"""


def put_piece(lease: Lease, generation: int, position: int, more: int, data: bytes | memoryview) -> Statement:
    """sqlite3 binds a bytearray without looking for an adapter, which is worth a copy of short data."""
    key = lease.key(generation, position)
    return _PUT_PIECE, (
        key,
        generation,
        more,
        checksum(key, generation, more, data),
        bytearray(data) if len(data) < 2**14 else data,
    )


def clear_from(lease: Lease, generation: int, position: int = 0) -> Statement:
    start = lease.key(generation)
    return "DELETE FROM tdserve_pieces WHERE key >= ? AND key < ?", (start + position, start + POSITIONS)


def switch_to(lease: Lease, generation: int, memory: int, summary: Summary) -> Statement:
    sql = """UPDATE tdserve_sessions SET generation = ?, memory = ?, progress = ?, predictions = ?, config = ?,
        brief_config = ? WHERE id = ?"""
    return sql, (generation, memory, *summary, lease.id)


def delete_session(lease: Lease) -> list[Statement]:
    return [clear_from(lease, 0), clear_from(lease, 1), ("DELETE FROM tdserve_sessions WHERE id = ?", (lease.id,))]


def commit(database: Database, writes: list[Write]) -> list[Write]:
    """Apply the writes in one transaction, and return those that were left out because another node came first."""
    stale = []
    with database.transaction():
        for write in sorted(writes, key=lambda write: write.lease.id):  # one order of locks, so no deadlock
            is_current = not database.shared or _fence(database, write)
            if not is_current or (write.receipt and not receipts.put(database, write.receipt)):
                stale.append(write)
                continue
            for statement in write.statements:
                database.execute(*statement)
    return stale


def _fence(database: Database, write: Write) -> bool:
    """Lock the session's row until the commit, if it is still this node's."""
    sql = """UPDATE tdserve_sessions SET progress = COALESCE(?, progress), predictions = COALESCE(?, predictions)
        WHERE id = ? AND epoch = ?"""
    return database.execute(sql, (*write.summary[:2], write.lease.id, write.lease.epoch)).rowcount > 0


def look(database: Database, name: str) -> Lease | None:
    sql = "SELECT id, epoch, generation, memory FROM tdserve_sessions WHERE name = ? AND generation IS NOT NULL"
    return _lease(database.execute(sql, (name,)))


def take(database: Database, name: str) -> Lease | None:
    """Take a session over. A file has no other node to shut out, and must stay readable when the disk is full."""
    if not database.shared:
        return look(database, name)
    sql = """UPDATE tdserve_sessions SET epoch = epoch + 1 WHERE name = ? AND generation IS NOT NULL
        RETURNING id, epoch, generation, memory"""
    with database.transaction():
        return _lease(database.execute(sql, (name,)))


def _lease(rows: Iterable[Any]) -> Lease | None:
    leases = [Lease(*row) for row in rows]
    return leases[0] if leases else None


def reserve(database: Database, name: str) -> Lease:
    """Claim a free name. The session exists once its first checkpoint is whole."""
    sql = """INSERT INTO tdserve_sessions (name, epoch) VALUES (?, 0) ON CONFLICT (name)
        DO UPDATE SET epoch = tdserve_sessions.epoch + 1 WHERE tdserve_sessions.generation IS NULL"""
    with database.transaction():
        if database.execute(sql, (name,)).rowcount < 1:
            raise StaleError
        (row,) = database.execute("SELECT id, epoch, generation, memory FROM tdserve_sessions WHERE name = ?", (name,))
    return Lease(*row)


def verify(database: Database, lease: Lease) -> None:
    if not list(database.execute("SELECT 1 FROM tdserve_sessions WHERE id = ? AND epoch = ?", (lease.id, lease.epoch))):
        raise StaleError


def read_pieces(database: Database, lease: Lease, position: int) -> list[tuple[int, bytes] | None]:
    """The next few pieces: each one's `more` and data. None stands for a damaged one."""
    assert lease.generation is not None
    start, end = lease.key(lease.generation, position), lease.key(lease.generation) + POSITIONS
    where = "FROM tdserve_pieces WHERE key >= ? AND key < ? AND generation = ? ORDER BY key"
    sizes = database.execute(f"SELECT LENGTH(data) {where} LIMIT {READ_PIECES}", (start, end, lease.generation))
    count = sum(total <= READ_BYTES for total in accumulate(size for (size,) in sizes))
    rows = database.execute(
        f"SELECT key, more, checksum, data {where} LIMIT ?", (start, end, lease.generation, count or 1)
    )
    return [
        (more, data) if key == start + offset and stored == checksum(key, lease.generation, more, data) else None
        for offset, (key, more, stored, data) in enumerate(rows)
    ]


def _page(brief: bool) -> str:
    shown = "NULL AS predictions, NULL AS config, brief_config" if brief else "predictions, config, brief_config"
    return f"""SELECT name, progress, {shown} FROM tdserve_sessions WHERE name > ? AND generation IS NOT NULL
        ORDER BY name LIMIT ?"""


def page(database: Database, after: str, limit: int, brief: bool) -> list[tuple[str, Summary]]:
    """Names in order, each as of its last checkpoint; on a shared database, its last commit."""
    return [(name, Summary(*parts)) for name, *parts in database.execute(_page(brief), (after, limit))]


def page_bytes(database: Database, after: str, limit: int, brief: bool) -> int:
    size = "LENGTH(brief_config)" if brief else "COALESCE(LENGTH(predictions), 0) + LENGTH(config)"
    ((total,),) = database.execute(
        f"SELECT SUM(LENGTH(progress) + {size}) FROM ({_page(brief)}) AS page", (after, limit)
    )
    return int(total or 0)


def clear_unborn(database: Database) -> None:
    """Delete what was written for sessions whose first checkpoint was cut short."""
    rows = database.execute("SELECT id, epoch, generation, memory FROM tdserve_sessions WHERE generation IS NULL")
    for lease in [Lease(*row) for row in rows]:
        commit(database, [Write(lease, delete_session(lease), 0)])


def census(database: Database) -> dict[str, Lease]:
    """Every session as it stands, without taking any."""
    rows = database.execute(
        "SELECT name, id, epoch, generation, memory FROM tdserve_sessions WHERE generation IS NOT NULL"
    )
    return {name: Lease(*lease) for name, *lease in rows}
