"""How large sessions may be, one by one and together."""

from dataclasses import dataclass, field

from tdserve.learning.settings.fields import MAX_FEATURES, MAX_MATRIX_FEATURES
from tdserve_client.errors import TdserveError

LEAST_BUDGET = 2**27  # two of the largest messages, by default


@dataclass
class Limits:
    max_memory: int
    max_features: int = MAX_FEATURES
    max_matrix_features: int = MAX_MATRIX_FEATURES
    used: int = 0
    _shares: dict[str, int] = field(default_factory=dict)

    @property
    def budget_bytes(self) -> int:
        """For messages, replies and working space, beside the sessions' own memory."""
        return max(self.max_memory // 2, LEAST_BUDGET)

    def share(self, name: str) -> int:
        return self._shares.get(name, 0)

    def claim(self, name: str, nbytes: int) -> None:
        """Set a session's share of the memory, unless it grows past what is left."""
        extra = nbytes - self.share(name)
        if extra > 0 and self.used + extra > self.max_memory:
            detail = (
                f"this needs {_size(extra)} more memory, and sessions hold {_size(self.used)} of the"
                f" {_size(self.max_memory)} that --max-memory allows; delete some, or raise it"
            )
            raise TdserveError("out_of_memory", detail)
        self.settle(name, nbytes)

    def settle(self, name: str, nbytes: int) -> None:
        """Record what a session does hold."""
        self.used += nbytes - self._shares.pop(name, 0)
        if nbytes:
            self._shares[name] = nbytes


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB" if nbytes >= 2**20 else f"{nbytes / 2**10:.0f} KiB"
