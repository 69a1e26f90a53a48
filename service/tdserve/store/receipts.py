"""How each sender's last call on a name ended, so that a repeat or an earlier call is recognised on any node."""

import time
from typing import NamedTuple

from tdserve.store.database import Database

KEPT = 100_000  # receipts, of which the oldest go first


class Receipt(NamedTuple):
    name: str
    sender: str
    number: int
    digest: int  # of the request
    outcome: bytes


def find(database: Database, name: str, sender: str) -> Receipt | None:
    sql = "SELECT name, sender, number, digest, outcome FROM tdserve_receipts WHERE name = ? AND sender = ?"
    return next(map(Receipt._make, list(database.execute(sql, (name, sender)))), None)


def put(database: Database, receipt: Receipt) -> bool:
    """Within a transaction. False if this call, or a later one of its sender's, has a receipt already."""
    sql = """INSERT INTO tdserve_receipts VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (name, sender) DO UPDATE
        SET number = excluded.number, digest = excluded.digest, outcome = excluded.outcome, made = excluded.made
        WHERE tdserve_receipts.number < excluded.number"""
    return database.execute(sql, (*receipt, time.time_ns())).rowcount > 0


def put_alone(database: Database, receipt: Receipt) -> bool:
    with database.transaction():
        return put(database, receipt)


def prune(database: Database) -> None:
    sql = """DELETE FROM tdserve_receipts
        WHERE made <= (SELECT made FROM tdserve_receipts ORDER BY made DESC LIMIT 1 OFFSET ?)"""
    with database.transaction():
        database.execute(sql, (KEPT,))
