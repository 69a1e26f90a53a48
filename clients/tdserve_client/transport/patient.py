"""HTTP that keeps waiting for an answer while the server lives. A read that httpx has timed out cannot be resumed."""

import ssl
from collections.abc import Callable, Iterator
from typing import Any

import httpcore
import httpx

# A proxy may answer health checks from one node while another, which has the request, is stuck.
MOST_TIMEOUTS = 30


class PatientTransport(httpx.BaseTransport):
    """Its errors are httpcore's."""

    def __init__(self, tls: ssl.SSLContext, is_alive: Callable[[], bool]) -> None:
        self._pool = httpcore.ConnectionPool(
            tls,
            max_connections=100,
            max_keepalive_connections=20,
            keepalive_expiry=5,
            network_backend=_Network(is_alive),
        )

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        url = request.url
        target = httpcore.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path)
        content: Any = request.stream
        response = self._pool.handle_request(
            httpcore.Request(request.method, target, headers=request.headers.raw, content=content,
                             extensions=request.extensions)
        )  # fmt: skip
        return httpx.Response(response.status, headers=response.headers, stream=_Body(response))

    def close(self) -> None:
        self._pool.close()


class _Body(httpx.SyncByteStream):
    def __init__(self, response: httpcore.Response) -> None:
        self._response = response

    def __iter__(self) -> Iterator[bytes]:
        return self._response.iter_stream()

    def close(self) -> None:
        self._response.close()


class _Network(httpcore.SyncBackend):
    def __init__(self, is_alive: Callable[[], bool]) -> None:
        self._is_alive = is_alive

    def connect_tcp(self, *arguments: Any, **options: Any) -> httpcore.NetworkStream:
        return _Connection(super().connect_tcp(*arguments, **options), self._is_alive)


class _Connection(httpcore.NetworkStream):
    def __init__(self, inner: httpcore.NetworkStream, is_alive: Callable[[], bool]) -> None:
        self._inner = inner
        self._is_alive = is_alive

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        for _ in range(MOST_TIMEOUTS - 1):
            try:
                return self._inner.read(max_bytes, timeout)
            except httpcore.ReadTimeout:
                if not self._is_alive():
                    return self._inner.read(max_bytes, 0.001)  # it may have answered meanwhile
        return self._inner.read(max_bytes, timeout)

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self._inner.write(buffer, timeout)

    def close(self) -> None:
        self._inner.close()

    def start_tls(self, *arguments: Any, **options: Any) -> httpcore.NetworkStream:
        return _Connection(self._inner.start_tls(*arguments, **options), self._is_alive)

    def get_extra_info(self, info: str) -> Any:
        return self._inner.get_extra_info(info)
