"""What the store needs of a database, and the tables that it keeps there."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import xxhash

FORMAT = 2

# Each checkpoint starts a generation of a session's records; the session's is null until its first is whole. Records
# are cut into pieces, keyed by the session's id, the generation's parity and a position. So a generation overwrites
# the one before last, which costs half as much as deleting and inserting.
SCHEMA = (
    """CREATE TABLE tdserve_sessions (
        id {serial}, name {name} NOT NULL UNIQUE, epoch BIGINT NOT NULL, generation BIGINT,
        memory BIGINT NOT NULL DEFAULT 0, progress {blob}, config {blob}, predictions {blob}, brief_config {blob})""",
    """CREATE TABLE tdserve_pieces (
        key {key} PRIMARY KEY, generation BIGINT NOT NULL, more INTEGER NOT NULL, checksum BIGINT NOT NULL,
        data {blob} NOT NULL)""",
    """CREATE TABLE tdserve_receipts (
        name {name}, sender {name}, number BIGINT NOT NULL, digest BIGINT NOT NULL, outcome {blob} NOT NULL,
        made BIGINT NOT NULL, PRIMARY KEY (name, sender))""",
)


class StoreError(Exception):
    """The store cannot be used just now. The message is fit to show to a client."""


class UnusableStoreError(Exception):
    """The store cannot be opened, and has not been changed."""


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...

    def __iter__(self) -> Iterator[Any]: ...


class Database(ABC):
    """One connection, used by one thread at a time. Statements mark parameters with `?`."""

    shared = False  # whether other nodes use it too
    quick = False  # whether a small commit takes microseconds, and so belongs on the event loop
    durable = True
    errors: tuple[type[Exception], ...] = ()

    @abstractmethod
    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> Cursor:
        """Run a statement. Outside `transaction`, a shared database is only read: its own isolation level applies."""

    @abstractmethod
    def transaction(self) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def explain(self, error: Exception) -> str:
        """The cause of one of `errors`, without anything that a client should not see."""

    def sync(self) -> None:  # noqa: B027
        """Put what was committed beyond a power cut. Safe to call from another thread."""


def checksum(key: int, generation: int, more: int, data: bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(data, (2 * key + more) ^ (generation << 20)) >> 1


def check_format(found: int, where: str) -> None:
    if not 1 <= found <= FORMAT:
        raise UnusableStoreError(f"{where} has format {found}, and this tdserve reads up to {FORMAT}: upgrade it")
