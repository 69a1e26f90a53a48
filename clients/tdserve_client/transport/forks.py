"""A forked child inherits sockets, held locks and unsent messages that are its parent's, and must use none of them."""

import os
from typing import Protocol
from weakref import WeakSet


class Inherited(Protocol):
    def start_afresh(self) -> None:
        """Let go of what is the parent's. It runs in the child before anything else, and must not wait for a lock."""


_watched: WeakSet[Inherited] = WeakSet()
watch = _watched.add


def _in_child() -> None:
    for inherited in list(_watched):
        inherited.start_afresh()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_in_child)
