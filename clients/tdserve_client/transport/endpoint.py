"""One server's address and token, and HTTP requests to it."""

import itertools
import secrets
import ssl
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import httpcore
import httpx
import msgspec

from tdserve_client.errors import Conflict, InvalidInput, TdserveError
from tdserve_client.transport import forks
from tdserve_client.transport.patient import PatientTransport
from tdserve_client.transport.retry import CONNECT_TIMEOUT, Absent, Outage, Retry, Silent, decode, http_refusal

Result = TypeVar("Result")

HEALTH_TIMEOUT = 1.5
JSON = {"Content-Type": "application/json"}
MSGPACK = {"Content-Type": "application/msgpack"}


class Endpoint:
    def __init__(self, url: str, token: str | None, retry_for: float) -> None:
        self.url = url.strip().rstrip("/")
        self.address = _parse(self.url)
        if token and not (token.isascii() and token.isprintable()):
            raise InvalidInput("bad_token", "the token must be printable ASCII")
        self.headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
        self.retry_for = retry_for
        self.tls = ssl.create_default_context()
        self._closed = False
        self.start_afresh()
        forks.watch(self)

    def start_afresh(self) -> None:
        transport = PatientTransport(self.tls, self._is_alive)
        # The WebSocket connects directly, so requests ignore the environment's proxies too.
        self._http = httpx.Client(base_url=self.url, headers=self.headers, transport=transport, trust_env=False)
        self._sender, self._changes = secrets.token_hex(12), itertools.count()
        self._lock = threading.Lock()
        self._turns: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()

    def close(self) -> None:
        self._closed = True
        self._http.close()

    def check_open(self) -> None:
        if self._closed:
            raise Conflict("closed", "the client is closed")

    def request(self, method: str, path: str, **options: Any) -> Any:
        """The decoded answer to a request that is safe to repeat."""
        return self.persist(lambda patience: self.try_once(method, path, patience, **options))

    def change(self, name: str, method: str, path: str, headers: dict[str, str] | None = None, **options: Any) -> Any:
        """As `request`, for one that changes the session `name`."""
        with self.changing(name) as key:
            return self.request(method, path, headers=key | (headers or {}), **options)

    @contextmanager
    def changing(self, name: str) -> Iterator[dict[str, str]]:
        """The header by which the server applies a change once, and never after a later one. So changes take turns."""
        with self._lock:
            turn = self._turns.setdefault(name, threading.Lock())
        with turn:
            yield {"Idempotency-Key": f"{self._sender}:{next(self._changes)}"}

    def persist(self, attempt: Callable[[float], Result]) -> Result:
        """Call `attempt`, with the seconds of silence to put up with, until the server is available."""
        retry = Retry(self.url, self.retry_for)
        while True:
            try:
                return attempt(retry.patience)
            except Outage as failure:
                retry.pause_after(failure)

    def try_once(self, method: str, path: str, patience: float | None, **options: Any) -> Any:
        with self.response(method, path, patience, **options) as response:
            body = response.read()
        try:
            return decode(response.headers.get("Content-Type", ""), body) if body else None
        except msgspec.DecodeError:
            raise TdserveError("http_error", f"{self.url} does not answer like a tdserve server") from None

    @contextmanager
    def response(self, method: str, path: str, patience: float | None, **options: Any) -> Iterator[httpx.Response]:
        """A successful response whose body is still to be read."""
        self.check_open()
        timeout = httpx.Timeout(patience, connect=CONNECT_TIMEOUT, pool=None)
        try:
            with self._http.stream(method, path, timeout=timeout, **options) as response:
                if not response.is_success:
                    raise http_refusal(response.status_code, response.headers.get("Content-Type", ""), response.read())
                yield response
        except (httpcore.ReadTimeout, httpcore.WriteTimeout):
            raise self.explain_silence() from None
        except (httpcore.ConnectError, httpcore.ConnectTimeout) as error:
            raise Absent(str(error)) from None
        except (httpcore.NetworkError, httpcore.ProtocolError, httpx.RequestError) as error:
            raise Outage(str(error) or "the connection was lost") from None

    def explain_silence(self) -> Outage:
        return (Silent if self._is_alive() else Outage)("no answer")

    def _is_alive(self) -> bool:
        """A request waits its turn behind a session's long work, but a health check does not."""
        options: dict[str, Any] = {"headers": self.headers, "verify": self.tls, "trust_env": False}
        with suppress(httpx.RequestError):
            return httpx.get(f"{self.url}/healthz", timeout=HEALTH_TIMEOUT, **options).is_success
        return False


def _parse(url: str) -> httpx.URL:
    try:
        address = httpx.URL(url)
        address.raw_host.decode().encode("idna")  # as the resolver will
        plain = not (address.userinfo or address.query or address.fragment)
        if address.scheme in ("http", "https") and address.host and 0 <= (address.port or 0) < 2**16 and plain:
            return address
    except (httpx.InvalidURL, UnicodeError):
        pass
    raise InvalidInput("bad_url", "the server's URL must look like http://127.0.0.1:8000")
