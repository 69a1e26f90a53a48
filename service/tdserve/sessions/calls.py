"""Calls that change a session, and what keeps one from taking effect twice or late.

A call with a key leaves a receipt, in the same commit as its change. Any call is dropped if its caller has gone by the
time that this node holds the session; if the caller goes after that, its repeat on another node shuts this one out.
"""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from tdserve.store.receipts import Receipt
from tdserve_client.errors import Conflict, InvalidInput, TdserveError, from_dict

IsWaiting = Callable[[], bool]  # whether a caller is still there to be answered


@dataclass(frozen=True)
class Call:
    is_waiting: IsWaiting
    sender: str | None = None  # with `number`, its key
    number: int = 0
    digest: int = 0  # of the request

    def check_waiting(self) -> None:
        if not self.is_waiting():
            raise abandoned()

    def receipt(self, name: str, outcome: bool | TdserveError) -> Receipt | None:
        """`outcome` is whether the call changed the session, or its refusal."""
        if self.sender is None:
            return None
        plain = outcome.to_dict() if isinstance(outcome, TdserveError) else outcome
        return Receipt(name, self.sender, self.number, self.digest, msgspec.json.encode(plain))

    def earlier_outcome(self, last: Receipt | None) -> bool | None:
        """None for a new call. For a repeat, whether it changed the session; or its refusal is raised again."""
        if last is None or last.number < self.number:
            return None
        if last.number > self.number:
            raise Conflict(
                "superseded", f"this sender's call {last.number} came first, so call {self.number} is dropped"
            )
        if last.digest != self.digest:
            raise InvalidInput("key_reused", "this Idempotency-Key was used for another request", "Idempotency-Key")
        outcome = msgspec.json.decode(last.outcome)
        if isinstance(outcome, dict):
            raise from_dict(outcome)
        return bool(outcome)


def abandoned() -> TdserveError:
    return TdserveError("incomplete", "the connection closed before the request's turn, so it was dropped")
