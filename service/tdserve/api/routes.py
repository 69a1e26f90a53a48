"""The routes that list, describe and change sessions."""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response

from tdserve.api import schema
from tdserve.api.exchange import Exchange, Name, Prediction, respond, until_sent
from tdserve.learning import kinds
from tdserve.learning.algorithms.registry import catalogue
from tdserve.learning.settings.fields import parse_changes
from tdserve.sessions.budget import Stage
from tdserve.sessions.directory import NAME_PATTERN, Directory

router = APIRouter(prefix="/v1", responses=schema.REFUSALS)


@router.get("/algorithms")
async def list_algorithms() -> Response:
    """Each algorithm with its settings and their defaults, its cost and its citation."""
    return respond(msgspec.json.encode({"algorithms": catalogue()}))


@router.get("/sessions")
async def list_sessions(
    request: Request,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
    after: Annotated[str, Query(pattern=f"^({NAME_PATTERN})?$", description="The last page's `next`.")] = "",
    brief: Annotated[bool, Query(description="No `predictions`, and in `config` a count for each long list.")] = False,
) -> Response:
    """Sessions in name order. `next` is null on the last page."""
    directory: Directory = request.app.state.directory
    size = await directory.page_bytes(after, limit, brief)
    await until_sent(request).enter_async_context(directory.budget.claim(Stage.REPLY, "", size))
    return respond(msgspec.json.encode(await directory.page(after, limit, brief)))


@router.put("/sessions/{name}", status_code=201, openapi_extra=schema.SETTINGS, responses=schema.JOINED)
async def create_session(request: Request, name: Name) -> Response:
    """Create a session. With the settings that it was created with, join it (200); with others, 409."""
    exchange = Exchange(request, name)
    settings = await exchange.settings(kinds.resolve)
    created, summary = await exchange.session.create(exchange.call(), settings)
    return await exchange.describe(summary, 201 if created else 200)


@router.get("/sessions/{name}")
async def describe_session(request: Request, name: Name) -> Response:
    """Its resolved settings, progress, status and diagnostics, and those of each of its `predictions`."""
    exchange = Exchange(request, name)
    return await exchange.describe(await exchange.session.describe())


@router.patch("/sessions/{name}", openapi_extra=schema.CHANGES)
async def change_session(request: Request, name: Name, prediction: Prediction = None) -> Response:
    """Change `alpha`, `beta` or `eta` from the next transition on, for all its predictions or for one."""
    exchange = Exchange(request, name)
    changes = await exchange.settings(parse_changes)
    return await exchange.describe(await exchange.session.change(exchange.call(), changes, prediction))


@router.delete("/sessions/{name}", status_code=204, openapi_extra=schema.KEYED, tags=["clean up"])  # shown last
async def delete_session(request: Request, name: Name) -> Response:
    """Delete it, and close its sockets."""
    exchange = Exchange(request, name)
    await exchange.session.delete(exchange.call())
    return Response(status_code=204)


@router.post("/sessions/{name}/reset", openapi_extra=schema.KEYED)
async def reset_session(request: Request, name: Name) -> Response:
    """Forget what was learned. Streams keep their sequence numbers."""
    exchange = Exchange(request, name)
    return await exchange.describe(await exchange.session.reset(exchange.call()))
