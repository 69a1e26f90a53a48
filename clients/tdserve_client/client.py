"""The way in: a server's sessions."""

import os
import re
from collections.abc import Callable
from typing import Any, Literal, Self

from tdserve_client.errors import InvalidInput
from tdserve_client.pool import Pool
from tdserve_client.session import Session
from tdserve_client.settings import settings_json
from tdserve_client.transport.endpoint import JSON, Endpoint
from tdserve_client.transport.links import HttpLink, Link, WebSocketLink

DEFAULT_URL = "http://127.0.0.1:8000"
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
LINKS: dict[str, Callable[[Endpoint, str], Link]] = {"ws": WebSocketLink, "http": HttpLink}


class Client:
    """A connection to a tdserve server, safe to share between threads and with forked children.

    `url` and `token` default to TDSERVE_URL and TDSERVE_TOKEN. While the server is away, calls reconnect and resend
    for up to `retry_for` seconds. Transitions travel by `transport`, in messages of about `message_size` bytes.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        retry_for: float = 30,
        *,
        transport: Literal["ws", "http"] = "ws",
        message_size: int = 512 * 1024,
    ) -> None:
        if transport not in LINKS:
            raise ValueError(f"transport must be 'ws' or 'http', not {transport!r}")
        url = url or os.environ.get("TDSERVE_URL") or DEFAULT_URL
        self._endpoint = Endpoint(url, os.environ.get("TDSERVE_TOKEN") if token is None else token, retry_for)
        self._pool = Pool(self._endpoint, LINKS[transport], message_size)
        self.url = self._endpoint.url

    def session(self, name: str, /, **settings: Any) -> Session:
        """Create a session, or join the one made with these settings. With no settings, join whatever it has."""
        if not settings:
            return Session(self._pool, self._endpoint.request("GET", _path(name)))
        created = self._endpoint.change(name, "PUT", _path(name), content=settings_json(settings), headers=JSON)
        return Session(self._pool, created)

    def sessions(self, page_size: int = 1000) -> list[dict[str, Any]]:
        """Every session, as `Session.describe` gives it."""
        found: list[dict[str, Any]] = []
        query = {"limit": page_size}
        while True:
            page = self._endpoint.request("GET", "/v1/sessions", params=query)
            found += page["sessions"]
            if page["next"] is None:
                return found
            query["after"] = page["next"]

    def algorithms(self) -> list[dict[str, Any]]:
        """Each algorithm, with its settings, defaults, cost and citation."""
        return list(self._endpoint.request("GET", "/v1/algorithms")["algorithms"])

    def load(self, name: str, path: str | os.PathLike[str], replace: bool = False) -> Session:
        """Make a session from a snapshot file. One of that name is overwritten only with `replace`."""
        route = f"{_path(name)}/snapshot"

        with self._endpoint.changing(name) as key:
            headers = {"Content-Type": "application/octet-stream", **key}

            def attempt(_: float) -> Any:  # no time limit: an impatient second upload would find the first in its way
                with open(path, "rb") as file:
                    query = {"replace": replace}
                    return self._endpoint.try_once("PUT", route, None, content=file, params=query, headers=headers)

            return Session(self._pool, self._endpoint.persist(attempt))

    def close(self) -> None:
        """Flush the streams that are still open, and close every connection."""
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _path(name: str) -> str:
    """Checked here, since a name such as ".." or "a/b" would reach another route."""
    if not NAME.fullmatch(name):
        detail = "a session's name is 1 to 128 letters, digits, dots, dashes and underscores, led by a letter or digit"
        raise InvalidInput("bad_name", detail, "name")
    return f"/v1/sessions/{name}"
