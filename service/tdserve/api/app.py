"""The ASGI application: the access check, then the two learning routes, then FastAPI for everything else."""

import asyncio
from contextlib import AsyncExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from tdserve.api import bodies, reading, routes, schema, snapshots
from tdserve.api.access import Gate
from tdserve.api.exchange import UNTIL_SENT
from tdserve.api.metrics import Metrics
from tdserve.api.options import Options
from tdserve.api.transitions import Transitions
from tdserve.sessions.directory import Directory
from tdserve.sessions.holder import as_refusal
from tdserve.wire.encoding import ENCODERS
from tdserve_client.errors import InvalidInput, NotFound, TdserveError, Unavailable

DASHBOARD = Path(__file__).parent / "dashboard"
REVALIDATE = {"cache-control": "no-cache"}  # so that after an upgrade a browser mixes no old files with new
SESSIONS = "/v1/sessions/"


class App:
    def __init__(self, directory: Directory, options: Options) -> None:
        metrics = Metrics(directory)
        self._gate = Gate(options)
        self._transitions = Transitions(directory, options, metrics)
        self._rest = _fastapi(directory, options, metrics)
        self._for_listed_origins = CORSMiddleware(self._route, ["*"], ["*"], ["*"])  # the gate has checked the origin

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            listed = self._gate.check_source(scope)
        except TdserveError as refusal:
            return await _send_refusal(scope, send, refusal)
        await (self._for_listed_origins if listed else self._route)(scope, receive, send)

    def take_directly(self, cycle: RequestResponseCycle) -> bool:
        """Say whether this whole request will be answered without ASGI, as a short POST of transitions may be."""
        scope: Any = cycle.scope
        name, route = _session_and_route(scope["path"])
        if route != "transitions" or scope["method"] != "POST":
            return False
        try:
            self._gate.check_token(scope)
            return not self._gate.check_source(scope) and self._transitions.post_directly(name, cycle)
        except TdserveError:
            return False

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        name, route = _session_and_route(scope["path"])
        try:
            self._gate.check_token(scope)
            if scope["type"] == "websocket":
                if route != "stream":
                    raise NotFound("not_found", "the WebSocket is at /v1/sessions/NAME/stream")
                await self._transitions.stream(name, scope, receive, send)
            elif route == "transitions" and scope["method"] == "POST":
                await self._transitions.post(name, scope, receive, send)
            elif route == "transitions":
                await _refuse(Request(scope), HTTPException(405, headers={"Allow": "POST"}))(scope, receive, send)
            else:
                async with AsyncExitStack() as scope[UNTIL_SENT]:
                    await self._rest(scope, receive, partial(bodies.send_in_slices, send))
        except TdserveError as refusal:
            await _send_refusal(scope, send, refusal)
        except asyncio.CancelledError:  # which only shutdown does, when the time for draining is up
            with suppress(RuntimeError, OSError, TimeoutError):  # the response may have begun, or the peer be stalled
                stopping = Unavailable("unavailable", "the server is stopping; send the request again")
                await asyncio.wait_for(_send_refusal(scope, send, stopping), 0.1)


def _session_and_route(path: str) -> tuple[str, str]:
    name, _, route = path[len(SESSIONS) :].partition("/") if path.startswith(SESSIONS) else ("", "", "")
    return name, route


async def _send_refusal(scope: Scope, send: Send, refusal: TdserveError) -> None:
    await bodies.respond(send, refusal.status, refusal, prefix="websocket." if scope["type"] == "websocket" else "")


class _Files(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(REVALIDATE)
        return response


def _fastapi(directory: Directory, options: Options, metrics: Metrics) -> FastAPI:
    app = FastAPI(title="tdserve", docs_url=None, redoc_url=None)
    app.state.directory, app.state.options = directory, options
    app.openapi = cache(partial(schema.describe, app))  # type: ignore[method-assign]

    async def handle(request: Request, error: Exception) -> Response:
        return _refuse(request, error)

    for kind in (TdserveError, RequestValidationError, HTTPException, MemoryError, Exception):
        app.add_exception_handler(kind, handle)
    for module in (routes, reading, snapshots):
        app.include_router(module.router)
    app.mount("/static/swagger", _Files(packages=[("fastapi_swagger", "resources")]))
    app.mount("/static", _Files(directory=DASHBOARD))

    @app.get("/healthz")
    async def health() -> dict[str, str]:
        """Answers once the server is ready."""
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def read_metrics() -> Response:
        """For Prometheus."""
        return Response(metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        """Every address in it is relative, so that it works behind a proxy's path prefix."""
        return get_swagger_ui_html(
            title="tdserve",
            openapi_url="./openapi.json",
            swagger_js_url="static/swagger/swagger-ui-bundle.js",
            swagger_css_url="static/swagger/swagger-ui.css",
            swagger_favicon_url="static/icon.svg",
            swagger_ui_parameters={"validatorUrl": None},
        )

    @app.get("/", include_in_schema=False)
    async def dashboard() -> Response:
        policy = "default-src 'self'; frame-ancestors 'none'"
        return FileResponse(DASHBOARD / "index.html", headers={"content-security-policy": policy, **REVALIDATE})

    return app


def _refuse(request: Request, error: Exception) -> Response:
    """Every error in the one short form. FastAPI's own would echo the request."""
    headers = None
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        field = str(first["loc"][-1])
        error = InvalidInput("bad_parameter", f"{field} {first['msg'].removeprefix('Input ')}", field)
    elif isinstance(error, HTTPException):
        headers, wrong_method = error.headers, error.status_code == 405
        cause = f"this route does not take {request.method}" if wrong_method else "there is no such route"
        if wrong_method and request.method == "POST" and request.scope["path"].count("/") == 3:
            cause += " (PUT creates a session)"
        error = (
            TdserveError("bad_method", f"{cause}; see /docs")
            if wrong_method
            else NotFound("not_found", f"{cause}; see /docs")
        )
    refusal = error if isinstance(error, TdserveError) else as_refusal(error)
    assert isinstance(refusal, TdserveError)
    binary = bodies.describe_body(request.scope)[0]
    return Response(ENCODERS[binary](refusal), refusal.status, headers, bodies.MEDIA_TYPES[binary].decode())
