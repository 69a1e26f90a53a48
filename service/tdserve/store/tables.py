"""The store's logic, as SQL that both databases run. Every call here blocks.

Between nodes, a session belongs to whichever raised its epoch last. Every write is conditional on the epoch, so
nothing depends on requests reaching the right node. A session's id is never used again, so a session that was deleted
and made anew is not mistaken for its earlier self.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tdserve.store.database import Database, StoreError, checksum

SIDE = 2**31  # keys to a side of a session
Statement = tuple[str, Sequence[Any]]


class StaleError(Exception):
    """Another node has taken or deleted the session."""


@dataclass(slots=True)
class Lease:
    """This node's hold on a stored session."""

    id: int
    epoch: int
    side: int | None
    memory: int
    position: int = 0  # of the next piece
    tidy: bool = False  # whether pieces of records that were never finished are known to be gone

    def key(self, side: int, position: int = 0) -> int:
        return (2 * self.id + side) * SIDE + position


@dataclass(slots=True)
class Write:
    """Statements that stand or fall together."""

    lease: Lease
    statements: list[Statement]
    size: int  # about how many bytes they move
    progress: bytes | None = None  # for other nodes' listings


def insert_piece(key: int, more: int, data: bytes | memoryview) -> Statement:
    return "INSERT INTO tdserve_pieces VALUES (?, ?, ?, ?)", (key, more, checksum(key, more, data), data)


def delete_pieces(start: int, stop: int) -> Statement:
    return "DELETE FROM tdserve_pieces WHERE key >= ? AND key < ?", (start, stop)


def delete_side(lease: Lease, side: int) -> Statement:
    return delete_pieces(lease.key(side), lease.key(side + 1))


def switch_side(lease: Lease, side: int, memory: int, config: bytes | None) -> Statement:
    return "UPDATE tdserve_sessions SET side = ?, memory = ?, config = ? WHERE id = ?", (side, memory, config, lease.id)


def delete_session(lease: Lease) -> list[Statement]:
    return [delete_pieces(lease.key(0), lease.key(2)), ("DELETE FROM tdserve_sessions WHERE id = ?", (lease.id,))]


def commit(database: Database, writes: list[Write]) -> list[Write]:
    """Apply the writes in one transaction, and return those that were left out because their lease is stale."""
    if not database.shared and len(writes) == 1 and len(writes[0].statements) == 1:
        database.execute(*writes[0].statements[0])
        return []
    stale = []
    with database.transaction():
        for write in sorted(writes, key=lambda write: write.lease.id):  # one order of locks, so no deadlock
            if database.shared and not _fence(database, write):
                stale.append(write)
                continue
            for statement in write.statements:
                database.execute(*statement)
    return stale


def _fence(database: Database, write: Write) -> bool:
    """Lock the session's row until the commit, if it is still this node's."""
    sql = "UPDATE tdserve_sessions SET progress = COALESCE(?, progress) WHERE id = ? AND epoch = ? RETURNING 1"
    return bool(list(database.execute(sql, (write.progress, write.lease.id, write.lease.epoch))))


def look(database: Database, name: str) -> Lease | None:
    sql = "SELECT id, epoch, side, memory FROM tdserve_sessions WHERE name = ? AND side IS NOT NULL"
    return _lease(database.execute(sql, (name,)))


def take(database: Database, name: str) -> Lease | None:
    """Take a session over. A file has no other node to shut out, and must stay readable when the disk is full."""
    if not database.shared:
        return look(database, name)
    sql = """UPDATE tdserve_sessions SET epoch = epoch + 1 WHERE name = ? AND side IS NOT NULL
        RETURNING id, epoch, side, memory"""
    return _lease(database.execute(sql, (name,)))


def _lease(rows: Iterable[Any]) -> Lease | None:
    leases = [Lease(*row) for row in rows]
    return leases[0] if leases else None


def reserve(database: Database, name: str) -> Lease:
    """Claim a free name. The session exists once its first checkpoint is whole."""
    sql = """INSERT INTO tdserve_sessions (name, epoch) VALUES (?, 0) ON CONFLICT (name)
        DO UPDATE SET epoch = tdserve_sessions.epoch + 1 WHERE tdserve_sessions.side IS NULL
        RETURNING id, epoch, side, memory"""
    with database.transaction():
        lease = _lease(database.execute(sql, (name,)))
    if lease is None:
        raise StaleError
    return lease


def verify(database: Database, lease: Lease) -> None:
    if not list(database.execute("SELECT 1 FROM tdserve_sessions WHERE id = ? AND epoch = ?", (lease.id, lease.epoch))):
        raise StaleError


def read(database: Database, lease: Lease) -> list[bytearray]:
    """The session's whole records, the checkpoint first. The lease moves to where the next one goes."""
    assert lease.side is not None
    start = lease.key(lease.side)
    sql = "SELECT key, more, checksum, data FROM tdserve_pieces WHERE key >= ? AND key < ? ORDER BY key"
    records, record, whole = [], bytearray(), True
    for position, (key, more, stored, data) in enumerate(database.execute(sql, (start, start + SIDE))):
        whole &= key == start + position and stored == checksum(key, more, data)
        record += data
        if not more:
            records.append(record)
            record, lease.position = bytearray(), position + 1
    if not (whole and records):
        verify(database, lease)  # another node's checkpoint may have cleared this side
        raise StoreError("the stored session is damaged; delete it, or import a snapshot over it")
    return records


def page(database: Database, after: str, limit: int) -> list[tuple[str, bytes | None, bytes | None]]:
    """Names in order, each with the config and progress that its node last wrote."""
    sql = (
        "SELECT name, config, progress FROM tdserve_sessions WHERE name > ? AND side IS NOT NULL ORDER BY name LIMIT ?"
    )
    return list(database.execute(sql, (after, limit)))


def census(database: Database) -> dict[str, Lease]:
    """Every session as it stands, without taking any."""
    rows = database.execute("SELECT name, id, epoch, side, memory FROM tdserve_sessions WHERE side IS NOT NULL")
    return {name: Lease(*lease) for name, *lease in rows}
