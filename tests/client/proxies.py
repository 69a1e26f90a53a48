"""Loopback proxies that lose or refuse things on their way between a client and a real server."""

import select
import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress

import msgspec
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect
from websockets.sync.server import serve

GATEWAY_PAGE = b"HTTP/1.1 %d Unavailable\r\nContent-Type: text/html\r\nContent-Length: 13\r\n\r\n<html></html>"


class Proxy(socketserver.ThreadingTCPServer):
    """Relays bytes. It hangs up in place of passing on the next `losses` answers that contain `marker`,
    and calls `on_loss`. Other such answers wait for `delay` seconds.

    While `statuses` has any, each new connection gets one of them as an HTML page. While `swallowing`, nothing
    comes back but HTTP responses.
    """

    daemon_threads = True

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), Relay)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.upstream = ("127.0.0.1", server.port)
        self.marker, self.losses, self.statuses, self.swallowing = b"applied", 0, [], False
        self.on_loss, self.delay, self.requests = lambda: None, 0, []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, client = self.server, self.request
        if proxy.statuses:
            client.recv(65536)
            client.sendall(GATEWAY_PAGE % proxy.statuses.pop())
            return
        with suppress(OSError), socket.create_connection(proxy.upstream) as server:
            while True:
                source = select.select([client, server], [], [])[0][-1]
                data = source.recv(65536)
                if not data:
                    return
                if source is client:
                    proxy.requests.append(data[:200])
                    server.sendall(data)
                elif proxy.losses and proxy.marker in data:
                    proxy.losses -= 1
                    proxy.on_loss()
                    return
                elif not proxy.swallowing or data.startswith(b"HTTP/"):
                    time.sleep(proxy.delay if proxy.marker in data else 0)
                    client.sendall(data)


@contextmanager
def message_proxy(server, name, intercept):
    """Relays one session's WebSocket messages, unless `intercept(socket, message)` gives a reply of its own.

    It yields a URL. Plain requests are answered with the session's description, which lets a client join.
    """

    def describe(connection, request):
        if not request.path.endswith("/stream"):
            response = connection.respond(200, server.http.get(f"/v1/sessions/{name}").text)
            response.headers["Connection"] = "close"
            return response

    def relay(client):
        with suppress(ConnectionClosed), connect(server.socket_url(name), proxy=None) as upstream:
            for message in client:
                if reply := intercept(client, msgspec.msgpack.decode(message)):
                    client.send(msgspec.msgpack.encode(reply))
                else:
                    upstream.send(message)
                    client.send(upstream.recv())

    with serve(relay, "127.0.0.1", 0, process_request=describe, close_timeout=0.1) as proxy:
        threading.Thread(target=proxy.serve_forever).start()
        yield f"http://127.0.0.1:{proxy.socket.getsockname()[1]}"
