"""Which failures are worth another try, and for how long."""

import random
import time
from typing import Any

import msgspec

from tdserve_client.errors import TdserveError, Unavailable, from_dict

FIRST_PATIENCE, LONGEST_PATIENCE = 2.0, 3600.0  # seconds of silence after which a connection is given up
CONNECT_TIMEOUT = 3.0
FIRST_PAUSE, LONGEST_PAUSE = 0.02, 0.5
# The server's advice for these is about headers and queries, which the client's caller never writes.
OWN_DETAILS = {
    "unauthorized": "the token is missing or wrong; give the server's in TDSERVE_TOKEN, or as Client(token=...)",
    "exists": "a session of that name exists; pass replace=True to overwrite it",
}


class Outage(Exception):
    """The server is away, or cannot store just now. Sending the same bytes again may work."""


class Absent(Outage):
    """No connection could be made."""

    def __str__(self) -> str:
        return f"{super().__str__()}; check the URL, or start a server with `tdserve serve`"


class Silent(Outage):
    """A server that showed signs of life gave no answer in time. It may be busy with long work, or it may be gone."""


class Retry:
    """The clock of one outage. Time that a living server spends working does not count."""

    def __init__(self, url: str, retry_for: float) -> None:
        self._url = url
        self._retry_for = retry_for
        self.reset()

    def reset(self) -> None:
        """The server has answered."""
        self.patience = FIRST_PATIENCE
        self._pause = FIRST_PAUSE
        self._deadline: float | None = None

    def pause_after(self, failure: Outage) -> None:
        """Wait until it is time for the next try, or raise if there is to be none."""
        now = time.monotonic()
        if self._deadline is None or isinstance(failure, Silent):
            self._deadline = now + self._retry_for
        if isinstance(failure, Silent):
            self.patience = min(2 * self.patience, LONGEST_PATIENCE)  # so that long work gets its time in the end
        elif now >= self._deadline:
            raise Unavailable("unavailable", f"the server at {self._url} is unavailable: {failure}") from None
        else:
            time.sleep(min(self._pause * random.uniform(0.5, 1), self._deadline - now))
            self._pause = min(2 * self._pause, LONGEST_PAUSE)


def refusal(fields: dict[str, Any]) -> TdserveError:
    """The error that a reply holds. One that asks for a resend is raised as `Outage` instead."""
    if fields["status"] in (502, 503, 504):
        raise Outage(fields["detail"])
    detail = OWN_DETAILS.get(fields["code"], fields["detail"])
    return from_dict({**fields, "detail": detail})


def http_refusal(status: int, content_type: str, body: bytes) -> TdserveError:
    """As `refusal`, for an HTTP response, which may be a proxy's own page."""
    try:
        return refusal(decode(content_type, body))
    except (msgspec.DecodeError, KeyError, TypeError):
        return refusal({"status": status, "code": "http_error", "detail": f"HTTP {status}, not from tdserve"})


def decode(content_type: str, body: bytes) -> Any:
    return msgspec.msgpack.decode(body) if "msgpack" in content_type else msgspec.json.decode(body)
