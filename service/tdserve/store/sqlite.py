"""The embedded store: one file, which one server holds."""

import os
import sqlite3
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from tdserve.formats.migrations import format1_tables
from tdserve.store.database import FORMAT, SCHEMA, Cursor, Database, UnusableStoreError, check_format, checksum

APPLICATION_ID = int.from_bytes(b"tdsv")
OLDEST = (3, 24)  # the first SQLite with ON CONFLICT
PAGE_BYTES = 4096  # a short commit writes whole pages, and a long one takes system calls for each
LOG_BYTES = 4 * 2**20  # at which SQLite folds the write-ahead log into the file
_TYPES = {"serial": "INTEGER PRIMARY KEY AUTOINCREMENT", "name": "TEXT", "blob": "BLOB", "key": "INTEGER"}


class Sqlite(Database):
    errors = (sqlite3.Error,)

    def __init__(self, path: Path | None, sync_always: bool) -> None:
        """Without a path, only the sessions' names are kept, in memory."""
        self.durable, self.quick = path is not None, path is None or not sync_always
        self._log: int | None = None
        if sqlite3.sqlite_version_info < OLDEST:
            raise UnusableStoreError(f"this Python has SQLite {sqlite3.sqlite_version}, and the store needs 3.24")
        try:
            found = _inspect(path) if path else None
            self._connection = sqlite3.connect(
                path or ":memory:", timeout=0, isolation_level=None, check_same_thread=False
            )
            for pragma in (
                f"page_size = {PAGE_BYTES}",
                "locking_mode = EXCLUSIVE",
                "journal_mode = WAL",
                f"synchronous = {'FULL' if sync_always else 'NORMAL'}",
                f"wal_autocheckpoint = {LOG_BYTES // PAGE_BYTES}",
                f"journal_size_limit = {LOG_BYTES + LOG_BYTES // 16}",
                "fullfsync = ON",  # for macOS: see _flush
                "secure_delete = OFF",
            ):
                self.execute(f"PRAGMA {pragma}")
            with self.transaction():  # which takes the lock for good
                if found is None:
                    self._create()
                elif found < FORMAT:
                    format1_tables.upgrade(self.execute, _TYPES)
                    self.execute(f"PRAGMA user_version = {FORMAT}")
            if path:
                self._log = os.open(f"{path.resolve()}-wal", os.O_RDWR)  # the lock is on the other file
        except (sqlite3.Error, ValueError) as error:
            raise UnusableStoreError(_refusal(path, error)) from None

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> Cursor:
        return self._connection.execute(sql, parameters)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self._connection.execute("BEGIN IMMEDIATE")
        with self._connection:
            yield

    def sync(self) -> None:
        if self._log is not None:
            _flush(self._log)

    def close(self) -> None:
        self._connection.close()

    def explain(self, error: Exception) -> str:
        return f"{error}; is the disk full?" if "I/O" in str(error) else str(error)

    def _create(self) -> None:
        for statement in SCHEMA:
            self.execute(statement.format(**_TYPES))
        self.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        self.execute(f"PRAGMA user_version = {FORMAT}")


def _flush(descriptor: int) -> None:
    if sys.platform == "darwin":  # whose fsync leaves the data in the drive's cache
        import fcntl

        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fsync(descriptor)


def _inspect(path: Path) -> int | None:
    """The store's format, or None if it is empty. A file that is no whole store is refused, and not written to."""
    if not path.exists():
        return None
    # Opened for writing, a file would take in its log on closing. With no log, `immutable` keeps one from being made.
    mode = "mode=ro" if Path(f"{path.resolve()}-wal").exists() else "immutable=1"
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?{mode}", timeout=0, uri=True)) as connection:
        (application,), (version,) = (
            connection.execute(f"PRAGMA {p}").fetchone() for p in ("application_id", "user_version")
        )
        if not application and not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
            return None
        if application != APPLICATION_ID:
            raise UnusableStoreError(f"{path} is some other program's database; choose another --store")
        check_format(version, str(path))
        pieces = connection.execute("SELECT checksum, key, generation, more, data FROM tdserve_pieces")
        try:
            whole = connection.execute("PRAGMA integrity_check(1)").fetchone() == ("ok",)
            whole = whole and all(stored == checksum(*piece) for stored, *piece in pieces)
        except (TypeError, OverflowError, UnicodeError):
            whole = False
        if not whole:
            raise sqlite3.DatabaseError("its contents fail their checks")
    return int(version)


def _refusal(path: Path | None, error: Exception) -> str:
    name = getattr(error, "sqlite_errorname", "")
    if name.startswith("SQLITE_BUSY"):
        return f"{path} is in use by another server; stop that one, or choose another --store"
    if name.startswith(("SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_IOERR", "SQLITE_FULL")):
        return f"cannot open {path} ({error}); it must be a file in a folder that exists and can be written"
    return f"{path} is damaged, or not a tdserve store ({error}); it was left untouched"
