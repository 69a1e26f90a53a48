"""How a server is set up."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    host: str
    port: int
    store: str
    sync_always: bool
    max_memory: int
    max_message: int
    max_json_message: int
    max_features: int
    max_matrix_features: int
    token: str | None
    no_auth: bool
    allow_hosts: list[str]
    allow_origins: list[str]
    log_level: str

    @property
    def max_listed_values(self) -> int:
        """Decoded, a value takes some 40 bytes. In MessagePack it may be sent in one."""
        return max(self.max_json_message, self.max_memory // 40)

    def message_limit(self, binary: bool) -> int:
        return self.max_message if binary else self.max_json_message
