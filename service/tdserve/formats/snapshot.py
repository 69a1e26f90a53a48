"""A whole session as an .npz file with no pickles: a `format` number, a JSON `header`, and the arrays that it lists.

`theta` holds the weights, for use without tdserve: a vector, or a row for each prediction if the session lists them.
"""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from tokenize import TokenError
from typing import IO, Any

import msgspec
import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from tdserve.formats import serialization
from tdserve.formats.migrations import format1
from tdserve.learning.model.model import AnyModel
from tdserve_client.errors import Diverged, InvalidInput, TdserveError

FORMAT = 2
_CHUNK = 2**20


def write(model: AnyModel, file: IO[bytes], with_theta: bool = True) -> None:
    header, arrays = serialization.take(model)
    text = np.frombuffer(msgspec.json.encode(header), np.uint8)
    if with_theta:
        arrays["theta"] = _theta(model)
    np.savez(file, allow_pickle=False, format=np.array(FORMAT, np.int64), header=text, **arrays)


def _theta(model: AnyModel) -> NDArray[np.float64]:
    """NaN where a solve overflows, so that such a session can still be saved."""
    names = model.settings.predictions
    theta = np.full((len(names or [None]), model.settings.features), np.nan)
    with suppress(Diverged):
        for position in range(len(theta)):
            theta[position] = model.theta(position)
    return theta if names else theta[0]


class Snapshot:
    """An opened snapshot. Its `settings` and `nbytes` are known before `load` allocates anything large."""

    def __init__(self, file: IO[bytes], max_bytes: float = math.inf) -> None:
        with _refusing():
            self._archive = zipfile.ZipFile(file)
            compressions = {member.compress_type for member in self._archive.infolist()}
            if compressions - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
                raise ValueError("it is compressed in a way that NumPy does not use")
            self._unread = set(self._archive.namelist()) - {"header.npy", "theta.npy"}
            version = np.zeros((), np.int64)
            self._read("format", version)
            if not 1 <= version <= FORMAT:
                detail = f"the snapshot has format {version}, and this tdserve reads up to format {FORMAT}: upgrade it"
                raise InvalidInput("newer_format", detail)
            header_bytes = self._archive.getinfo("header.npy").file_size
            if header_bytes > max_bytes / 2:
                raise TdserveError("out_of_memory", "the snapshot's settings do not fit within --max-memory")
            with self._archive.open("header.npy") as member:
                _read_description(member)
                text = member.read(header_bytes)
            self._header = msgspec.json.decode(text, type=format1.Header if version == 1 else serialization.Header)
            if isinstance(self._header, format1.Header):
                self.settings = format1.settings_of(self._header)
                self.nbytes = format1.memory_needed(self._header, self.settings)
            else:
                self.settings = serialization.settings_of(self._header)
                self.nbytes = serialization.memory_needed(self._header, self.settings)

    def load(self) -> AnyModel:
        with _refusing():
            if isinstance(self._header, format1.Header):
                model = format1.rebuild(self._header, self.settings, self._read)
            else:
                model = serialization.rebuild(self._header, self.settings, self._read)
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
