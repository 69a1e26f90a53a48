"""Replies to bytes. In an array, NaN and infinity are written as null."""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from tdserve_client.errors import TdserveError

_CHUNK = 2**16  # as Python numbers all at once, a longer array would take four times its memory


def _for_json(value: Any) -> Any:
    if isinstance(value, TdserveError):
        return value.to_dict()
    if not isinstance(value, np.ndarray):
        raise NotImplementedError(type(value))
    if value.size <= _CHUNK:
        return value.tolist()
    rows = _CHUNK * len(value) // value.size
    if not rows:
        return list(value)
    chunks = (value[start : start + rows].tolist() for start in range(0, len(value), rows))
    return msgspec.Raw(b"[%b]" % b",".join(msgspec.json.encode(chunk)[1:-1] for chunk in chunks))


def _for_msgpack(value: Any) -> Any:
    if isinstance(value, TdserveError):
        return value.to_dict()
    if not isinstance(value, np.ndarray):
        raise NotImplementedError(type(value))
    if value.ndim > 1 and value.size > _CHUNK:
        return list(value)
    finite = np.isfinite(value)
    return value.tolist() if finite.all() else np.where(finite, value, None).tolist()  # type: ignore[call-overload]


# Indexed by whether the form is MessagePack.
ENCODERS: tuple[Callable[[Any], bytes], ...] = (
    msgspec.json.Encoder(enc_hook=_for_json).encode,
    msgspec.msgpack.Encoder(enc_hook=_for_msgpack).encode,
)
