"""The Python client of tdserve."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tdserve_client.client import Client
    from tdserve_client.errors import Conflict, Diverged, InvalidInput, NotFound, TdserveError, Unavailable
    from tdserve_client.results import Reply, Weights
    from tdserve_client.session import Session
    from tdserve_client.stream import Stream

__all__ = [
    "Client", "Conflict", "Diverged", "InvalidInput", "NotFound", "Reply", "Session", "Stream", "TdserveError",
    "Unavailable", "Weights",
]  # fmt: skip

_MODULES = {"Client": "client", "Reply": "results", "Session": "session", "Stream": "stream", "Weights": "results"}


def __getattr__(name: str) -> Any:
    """Import on first use: the server and `tdserve --help` need the error type, but not httpx."""
    if name not in __all__:
        raise AttributeError(f"module 'tdserve_client' has no attribute {name!r}")
    return getattr(import_module(f"tdserve_client.{_MODULES.get(name, 'errors')}"), name)
