"""The shared store: a PostgreSQL database that any number of nodes use."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from tdserve.formats.migrations import format1_tables
from tdserve.store.database import FORMAT, SCHEMA, Cursor, Database, UnusableStoreError, check_format

_TYPES = {
    "serial": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
    "name": 'TEXT COLLATE "C"',
    "blob": "BYTEA",
    "key": "BIGINT",
}
_SETUP_LOCK = int.from_bytes(b"tdsv")
# A database that has gone silent is noticed within seconds, unless the URL says otherwise.
_PATIENCE = {"connect_timeout": 3, "tcp_user_timeout": 5000, "keepalives_idle": 3, "keepalives_interval": 1}
# A pooler may give each transaction another backend, so nothing is set for longer than one. The time-outs keep a node
# that is paused within a transaction from keeping its sessions locked.
_BEGIN = """BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL idle_in_transaction_session_timeout = '3s'; SET LOCAL lock_timeout = '5s'"""


class Postgres(Database):
    shared = True
    errors = (psycopg.Error,)

    def __init__(self, url: str) -> None:
        try:
            self._parameters: dict[str, Any] = {**_PATIENCE, **psycopg.conninfo.conninfo_to_dict(url)}
        except psycopg.Error:  # whose message may quote the password
            raise UnusableStoreError("--store is not a valid PostgreSQL URL") from None
        self._parameters["client_encoding"] = "UTF8"  # else a SQL_ASCII database gives text as bytes
        try:
            self._connection = self._connect()
            with self.transaction():
                self._set_up()
        except (psycopg.Error, ValueError) as error:
            raise UnusableStoreError(f"cannot use the PostgreSQL store: {str(error).splitlines()[0]}") from None

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> Cursor:
        return self._live().execute(sql.replace("?", "%s"), parameters, binary=True)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        connection = self._live()
        try:
            connection.execute(_BEGIN)
            yield
            connection.commit()
        except BaseException:
            with suppress(psycopg.Error):
                connection.rollback()
            raise

    def close(self) -> None:
        self._connection.close()

    def explain(self, error: Exception) -> str:
        primary = error.diag.message_primary if isinstance(error, psycopg.Error) else None
        return primary or "the database cannot be reached"

    def _connect(self) -> psycopg.Connection[Any]:
        """Without prepared statements, which a pooler would mix up."""
        return psycopg.connect(**self._parameters, autocommit=True, prepare_threshold=None)

    def _live(self) -> psycopg.Connection[Any]:
        """Between transactions, replace a connection that has ended."""
        connection = self._connection
        if connection.closed or (
            connection.info.transaction_status == TransactionStatus.IDLE and _has_ended(connection)
        ):
            connection.close()
            self._connection = self._connect()
        return self._connection

    def _set_up(self) -> None:
        self.execute("SELECT pg_advisory_xact_lock(?)", (_SETUP_LOCK,))
        self.execute("CREATE TABLE IF NOT EXISTS tdserve_format (version INTEGER NOT NULL)")
        for (version,) in self.execute("SELECT version FROM tdserve_format"):
            check_format(version, "the PostgreSQL store")
            if version < FORMAT:
                format1_tables.upgrade(self.execute, _TYPES)
                self.execute("UPDATE tdserve_format SET version = ?", (FORMAT,))
            return
        for statement in SCHEMA:
            self.execute(statement.format(**_TYPES))
        self.execute("ALTER TABLE tdserve_pieces ALTER data SET STORAGE EXTERNAL")  # floats do not compress
        self.execute("INSERT INTO tdserve_format VALUES (?)", (FORMAT,))


def _has_ended(connection: psycopg.Connection[Any]) -> bool:
    """Reads without waiting: first the database's last words, if any, and then the end."""
    try:
        connection.pgconn.consume_input()
        connection.pgconn.consume_input()
    except psycopg.OperationalError:
        return True
    return False
