"""What all of a server's sessions share."""

from tdserve.sessions.budget import Budget
from tdserve.sessions.limits import Limits
from tdserve.store.store import Store


class Node:
    def __init__(self, store: Store, limits: Limits) -> None:
        self.store, self.limits, self.budget = store, limits, Budget(limits.budget_bytes)
        self.transitions = 0  # learned since the server started
