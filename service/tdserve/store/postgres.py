"""The shared store: a PostgreSQL database that any number of nodes use."""

import select
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from tdserve.store.database import FORMAT, SCHEMA, Database, UnusableStoreError, check_format

_TYPES = {
    "serial": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
    "name": 'TEXT COLLATE "C"',
    "blob": "BYTEA",
    "key": "BIGINT",
}
_SETUP_LOCK = int.from_bytes(b"tdsv")
# A database that has gone silent is noticed within seconds, unless the URL says otherwise.
_PATIENCE = {"connect_timeout": 3, "tcp_user_timeout": 5000, "keepalives_idle": 3, "keepalives_interval": 1}
# A node that is paused within a transaction must not keep its sessions locked.
_TIMEOUTS = "SET idle_in_transaction_session_timeout = '3s'; SET lock_timeout = '5s'"


class Postgres(Database):
    shared = True
    errors = (psycopg.Error,)

    def __init__(self, url: str) -> None:
        try:
            self._parameters: dict[str, Any] = {**_PATIENCE, **psycopg.conninfo.conninfo_to_dict(url)}
        except psycopg.Error:  # whose message may quote the password
            raise UnusableStoreError("--store is not a valid PostgreSQL URL") from None
        try:
            self._connection = self._connect()
            with self.transaction():
                self._set_up()
        except psycopg.Error as error:
            raise UnusableStoreError(f"cannot use the PostgreSQL store: {str(error).splitlines()[0]}") from None

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> Iterable[Any]:
        return self._live().execute(sql.replace("?", "%s"), parameters, binary=True)

    def transaction(self) -> AbstractContextManager[Any]:
        return self._live().transaction()

    def close(self) -> None:
        self._connection.close()

    def explain(self, error: Exception) -> str:
        primary = error.diag.message_primary if isinstance(error, psycopg.Error) else None
        return primary or "the database cannot be reached"

    def _connect(self) -> psycopg.Connection[Any]:
        connection = psycopg.connect(**self._parameters, autocommit=True)
        connection.execute(_TIMEOUTS)
        return connection

    def _live(self) -> psycopg.Connection[Any]:
        """Between transactions, replace a connection that has ended. An idle one has something to read only then."""
        connection = self._connection
        if connection.closed or (
            connection.info.transaction_status == TransactionStatus.IDLE and _readable(connection)
        ):
            connection.close()
            self._connection = self._connect()
        return self._connection

    def _set_up(self) -> None:
        self.execute("SELECT pg_advisory_xact_lock(?)", (_SETUP_LOCK,))
        self.execute("CREATE TABLE IF NOT EXISTS tdserve_format (version INTEGER NOT NULL)")
        for (version,) in self.execute("SELECT version FROM tdserve_format"):
            check_format(version, "the PostgreSQL store")
            return
        for statement in SCHEMA:
            self.execute(statement.format(**_TYPES))
        self.execute("ALTER TABLE tdserve_pieces ALTER data SET STORAGE EXTERNAL")  # floats do not compress
        self.execute("INSERT INTO tdserve_format VALUES (?)", (FORMAT,))


def _readable(connection: psycopg.Connection[Any]) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(0))
