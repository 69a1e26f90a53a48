"""Linear temporal-difference learning, as a service and in-process."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tdserve.learner import Learner
    from tdserve_client.errors import TdserveError

__all__ = ["Learner", "TdserveError"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `tdserve --help` does not wait for numba."""
    if name not in __all__:
        raise AttributeError(f"module 'tdserve' has no attribute {name!r}")
    from tdserve import learner

    return getattr(learner, name)
