"""A whole session as an .npz file with no pickles: a JSON `header`, a `format` number, and the model's arrays."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from tokenize import TokenError
from typing import IO, Any

import msgspec
import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from tdserve.formats import serialization
from tdserve.learning.model.model import Model, reserved_bytes
from tdserve_client.errors import InvalidInput, TdserveError

FORMAT = 1
_CHUNK = 2**20


def write(model: Model, file: IO[bytes]) -> None:
    header, arrays = serialization.take(model)
    text = np.frombuffer(msgspec.json.encode(header), np.uint8)
    np.savez(file, allow_pickle=False, format=np.array(FORMAT, np.int64), header=text, **arrays)


class Snapshot:
    """An opened snapshot. Its `plan` and `nbytes` are known before `load` allocates anything large."""

    def __init__(self, file: IO[bytes], max_bytes: float = math.inf) -> None:
        with _refusing():
            self._archive = zipfile.ZipFile(file)
            if {member.compress_type for member in self._archive.infolist()} - {
                zipfile.ZIP_STORED,
                zipfile.ZIP_DEFLATED,
            }:
                raise ValueError("it is compressed in a way that NumPy does not use")
            self._unread = set(self._archive.namelist()) - {"header.npy"}
            version = np.zeros((), np.int64)
            self._read("format", version)
            if version != FORMAT:
                detail = f"the snapshot has format {version}, and this tdserve reads format {FORMAT}: upgrade it"
                raise InvalidInput("newer_format", detail)
            header_bytes = self._archive.getinfo("header.npy").file_size
            if header_bytes > max_bytes / 2:
                raise TdserveError("out_of_memory", "the snapshot's settings do not fit within --max-memory")
            with self._archive.open("header.npy") as member:
                _read_description(member)
                self._header = msgspec.json.decode(member.read(header_bytes), type=serialization.Header)
            self.plan = serialization.plan_of(self._header)
        self.nbytes = reserved_bytes(self.plan) + self._header.stream_bytes

    def load(self) -> Model:
        with _refusing():
            model = serialization.rebuild(self._header, self.plan, self._read)
            if self._unread:
                raise ValueError(f"{min(self._unread)} does not belong in it")
        return model

    def _read(self, name: str, target: NDArray[Any]) -> None:
        """np.load would allocate whatever size the file claims."""
        self._unread.discard(f"{name}.npy")
        with self._archive.open(f"{name}.npy") as member:
            if _read_description(member) != (target.shape, False, target.dtype):
                raise ValueError(f"{name} has the wrong shape or type for its settings")
            space = target.reshape(-1).view(np.uint8)
            for start in range(0, len(space), _CHUNK):
                chunk = space[start : start + _CHUNK]
                if member.readinto(chunk) != len(chunk):  # type: ignore[attr-defined]
                    raise ValueError(f"{name} is cut short")
            if member.read(1):  # reaching the end also checks the CRC
                raise ValueError(f"{name} is too long")
        if name != "history" and target.size and not (np.isfinite(target.min()) and np.isfinite(target.max())):
            raise ValueError(f"{name} holds a number that is not finite")  # the history's gaps are NaN


def _read_description(member: IO[bytes]) -> tuple[Any, ...]:
    if npy.read_magic(member) != (1, 0):
        raise ValueError("an array is not in version 1.0 of the .npy format")
    return npy.read_array_header_1_0(member)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (
        ValueError, KeyError, EOFError, OSError, OverflowError, RuntimeError, SyntaxError, TypeError, TokenError,
        zipfile.BadZipFile, zlib.error, msgspec.DecodeError,
    ) as error:  # fmt: skip
        cause = str(error.args[0] if error.args else error)[:120]
        raise InvalidInput("bad_snapshot", f"this is not a whole tdserve snapshot: {cause}") from None
