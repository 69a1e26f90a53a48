"""Linear temporal-difference learning, as a service and in-process."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tdserve.learner import Learner
    from tdserve_client.errors import Conflict, Diverged, InvalidInput, NotFound, TdserveError, Unavailable

__all__ = ["Conflict", "Diverged", "InvalidInput", "Learner", "NotFound", "TdserveError", "Unavailable"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `tdserve --help` does not wait for numba."""
    if name not in __all__:
        raise AttributeError(f"module 'tdserve' has no attribute {name!r}")
    return getattr(import_module("tdserve.learner" if name == "Learner" else "tdserve_client.errors"), name)
