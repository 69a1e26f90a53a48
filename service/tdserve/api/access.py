"""Who may use the server: the token, and the checks that keep web pages on other sites away from it."""

import hmac
import ipaddress
from functools import lru_cache

from starlette.types import Scope

from tdserve.api.options import Options
from tdserve_client.errors import TdserveError

OPEN_PATHS = frozenset({"/", "/healthz", "/docs", "/openapi.json"})  # with /static/, these hold no session's data
BEARER = "bearer"  # the subprotocol beside which a browser's WebSocket offers the token


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rstrip(".") == "localhost"


def _host_name(authority: str) -> str:
    """Without the port, and without the brackets of an IPv6 address."""
    if authority.startswith("["):
        return authority[1:].partition("]")[0].lower()
    return (authority.partition(":")[0] if authority.count(":") == 1 else authority).lower()


class Gate:
    def __init__(self, options: Options) -> None:
        self._token = options.token.encode() if options.token else None
        self._hosts = {_host_name(host) for host in options.allow_hosts}
        self._origins = [origin.lower().rstrip("/") for origin in options.allow_origins]
        self._answers_to = lru_cache(maxsize=64)(self._is_allowed_host)

    def check_source(self, scope: Scope) -> bool:
        """Refuse a foreign Host or Origin. Say whether the request comes from a page of a listed origin."""
        host = origin = None
        for name, value in scope["headers"]:
            if name == b"host":
                host = value
            elif name == b"origin":
                origin = value.decode("latin-1").lower()
        # Without a token, a page could reach the server by pointing its own name at it. A browser always sends Host.
        if self._token is None and host is not None and not self._answers_to(host):
            raise TdserveError("forbidden", "the server does not answer to this Host name; see --allow-host")
        listed = origin is not None and (origin in self._origins or "*" in self._origins)
        if origin is not None and not listed and origin.partition("://")[2] != (host or b" ").decode("latin-1").lower():
            raise TdserveError("forbidden", "requests from pages of this Origin are refused; see --allow-origin")
        return listed

    def check_token(self, scope: Scope) -> None:
        if self._token is None:
            return
        authorization = dict(scope["headers"]).get(b"authorization", b"")
        if not self._is_authorized(scope, authorization):
            detail = "the token is wrong" if authorization else "send the server's token as Authorization: Bearer TOKEN"
            raise TdserveError("unauthorized", detail)

    def _is_allowed_host(self, host: bytes) -> bool:
        name = _host_name(host.decode("latin-1"))
        return is_loopback(name) or name in self._hosts or "*" in self._hosts

    def _is_authorized(self, scope: Scope, authorization: bytes) -> bool:
        assert self._token is not None
        scheme, _, token = authorization.partition(b" ")
        if scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._token):
            return True
        if scope["type"] == "websocket":
            offered = scope["subprotocols"]
            return BEARER in offered and any(
                hmac.compare_digest(o.encode(errors="replace"), self._token) for o in offered
            )
        return scope["path"] in OPEN_PATHS or scope["path"].startswith("/static/")
