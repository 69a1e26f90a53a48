"""The routes that manage and read sessions."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from os import SEEK_END
from tempfile import SpooledTemporaryFile
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.responses import StreamingResponse
from msgspec import UNSET

from tdserve.api import bodies, schema
from tdserve.formats import snapshot
from tdserve.learning import kinds
from tdserve.learning.algorithms.registry import catalogue
from tdserve.learning.model import queries
from tdserve.learning.model.model import AnyModel
from tdserve.learning.settings.fields import parse_changes
from tdserve.sessions import workers
from tdserve.sessions.directory import NAME_PATTERN, Directory
from tdserve.sessions.session import Session
from tdserve.wire import decoding, messages
from tdserve_client.errors import TdserveError, Unavailable

T = TypeVar("T")
router = APIRouter(prefix="/v1", responses=schema.REFUSALS)
Name = Annotated[str, Path(json_schema_extra={"pattern": f"^{NAME_PATTERN}$"}, openapi_examples=schema.NAME_EXAMPLES)]
ENCODING_WORK = 1000  # of writing or reading a number as text, in multiply-adds
UNTIL_SENT = "tdserve.until_sent"  # in a request's scope: an exit stack that closes when the response is gone
_FILE_CHUNK = 2**20


@router.get("/algorithms")
async def list_algorithms() -> Response:
    """Each algorithm with its settings and their defaults, its cost and its citation."""
    return _reply({"algorithms": catalogue()})


@router.get("/sessions")
async def list_sessions(
    request: Request,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
    after: Annotated[str, Query(pattern=f"^({NAME_PATTERN})?$", description="The last page's `next`.")] = "",
) -> Response:
    """Sessions in name order. `next` is null on the last page."""
    directory: Directory = request.app.state.directory
    return _reply(await directory.page(after, limit))


@router.put("/sessions/{name}", status_code=201, openapi_extra=schema.SETTINGS, responses=schema.JOINED)
async def create_session(request: Request, name: Name) -> Response:
    """Create a session. With the settings that it was created with, join it (200); with others, 409."""
    session, (plan, binary) = _session(request, name), await _settings(request, kinds.resolve)
    created, description = await session.create(plan)
    return _reply(description, binary, 201 if created else 200)


@router.get("/sessions/{name}")
async def describe_session(request: Request, name: Name) -> Response:
    """Its resolved settings, progress, status and diagnostics."""
    return _reply(await _session(request, name).describe())


@router.patch("/sessions/{name}", openapi_extra=schema.CHANGES)
async def change_session(request: Request, name: Name) -> Response:
    """Change `alpha`, `beta` or `eta` from the next transition on."""
    session, (changes, binary) = _session(request, name), await _settings(request, parse_changes)
    return _reply(await session.change(changes), binary)


@router.delete("/sessions/{name}", status_code=204, tags=["clean up"])  # /docs then shows it last
async def delete_session(request: Request, name: Name) -> Response:
    """Delete it, and close its sockets."""
    await _session(request, name).delete()
    return Response(status_code=204)


@router.post("/sessions/{name}/reset")
async def reset_session(request: Request, name: Name) -> Response:
    """Forget what was learned. Streams keep their sequence numbers."""
    return _reply(await _session(request, name).reset())


@router.get("/sessions/{name}/weights")
async def read_weights(
    request: Request,
    name: Name,
    top: Annotated[int | None, Query(ge=0, description="Only so many, the largest in size first.")] = None,
    min_abs: Annotated[float, Query(ge=0, allow_inf_nan=False, description="Only those of at least this size.")] = 0,
    dense: Annotated[bool, Query(description="`theta`, in place of `indices` and `values`.")] = False,
) -> Response:
    """The non-zero weights, in index order."""

    def view(model: AnyModel) -> dict[str, Any]:
        weights = queries.weights(model, top, min_abs)
        shown: dict[str, Any] = {"steps": weights.steps, "features": weights.features, "nonzero": weights.nonzero}
        shown |= {"theta": weights.to_dense()} if dense else {"indices": weights.indices, "values": weights.values}
        if weights.names is not None:
            shown["names"] = model.settings.names(range(weights.features)) if dense else weights.names
        return shown | ({"index_base": 1} if weights.index_base else {})

    return await _read(
        request,
        name,
        view,
        lambda model: model.settings.workspace_bytes * 100 + ENCODING_WORK * model.settings.features,
    )


@router.get("/sessions/{name}/state")
async def read_state(request: Request, name: Name) -> Response:
    """`theta` and the algorithm's own arrays, in the papers' names and signs."""
    return await _read(
        request, name, queries.state, lambda m: m.settings.workspace_bytes * 100 + ENCODING_WORK * m.state_bytes / 8
    )


@router.get("/sessions/{name}/history")
async def read_history(request: Request, name: Name) -> Response:
    """The learning curve, in at most 128 points."""
    return await _read(request, name, queries.history, lambda _: 0)


@router.post("/sessions/{name}/predict", openapi_extra=schema.QUERY)
async def predict(
    request: Request,
    name: Name,
    fresh: Annotated[bool, Query(description="If false, use the last rebuild's weights and never solve.")] = True,
) -> Response:
    """The value of one row, or the values of several."""
    async with _body(request) as (body, binary):
        most = request.app.state.options.max_listed_values
        query = await workers.decode(len(body) > workers.LONG_BODY, decoding.decode_query, most, body, binary)
        most_rows = 1 if query.columns is UNSET else len(body) / 2

        def work(model: AnyModel) -> float:
            return 100 * (fresh * model.settings.workspace_bytes + len(body) + 100 * most_rows)

        return await _read(request, name, partial(_predictions, query, fresh), work, binary)


def _predictions(query: decoding.Query[Any], fresh: bool, model: AnyModel) -> dict[str, Any]:
    layout = model.settings.spec
    if query.columns is UNSET:
        rows = messages.from_state(query, layout, several=False)
        return {"value": queries.predict(model, rows, False, layout.row_field, fresh, False)[0]}
    rows = messages.from_state(query.columns, layout, several=True, prefix="columns.")
    return {"values": queries.predict(model, rows, True, f"columns.{layout.row_field}[{{row}}]", fresh, False)[0]}


@router.get("/sessions/{name}/snapshot", response_class=Response, responses=schema.SNAPSHOT_OUT)
async def export_snapshot(request: Request, name: Name) -> Response:
    """The whole session as an .npz file."""
    file = SpooledTemporaryFile(2**22)  # noqa: SIM115  It goes with the response, however that ends.

    def write(model: AnyModel) -> None:
        with _using_scratch_file():
            snapshot.write(model, file)

    await _session(request, name).read(write, lambda model: 20 * model.nbytes)
    headers = {
        "content-length": str(file.seek(0, SEEK_END)),
        "content-disposition": f'attachment; filename="{name}.npz"',
    }
    file.seek(0)
    pieces = iter(partial(file.read, _FILE_CHUNK), b"")
    return StreamingResponse(pieces, headers=headers, media_type="application/octet-stream")


@router.put("/sessions/{name}/snapshot", status_code=201, openapi_extra=schema.SNAPSHOT_IN)
async def import_snapshot(request: Request, name: Name, replace: bool = False) -> Response:
    """Create a session from a snapshot; over an existing one only with `replace`."""
    session, limit = _session(request, name), request.app.state.options.max_memory
    too_large = TdserveError("out_of_memory", "the snapshot is larger than --max-memory")
    if (bodies.describe_body(request.scope)[1] or 0) > limit:
        raise too_large
    with _using_scratch_file(), SpooledTemporaryFile(2**22) as file:
        async for chunk in bodies.chunks(request.receive, limit, too_large):
            file.write(chunk)
        opened = await workers.decode(True, snapshot.Snapshot, file, limit)
        return _reply(await session.restore(opened.settings, opened.nbytes, opened.load, replace), status=201)


@contextmanager
def _using_scratch_file() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unavailable("unavailable", f"a large snapshot needs a temporary file: {error.strerror}") from None


def _session(request: Request, name: str) -> Session:
    directory: Directory = request.app.state.directory
    return directory[name]


@asynccontextmanager
async def _body(request: Request) -> AsyncIterator[tuple[bytes, bool]]:
    """The body, and whether it is MessagePack."""
    state = request.app.state
    upload = bodies.Upload(
        request.scope, request.receive, state.options, state.directory.budget, request.path_params["name"]
    )
    async with upload as body:
        yield body, upload.binary


async def _settings(request: Request, parse: Callable[[Any], T]) -> tuple[T, bool]:
    async with _body(request) as (body, binary):
        is_long, most = len(body) > workers.LONG_SETTINGS, request.app.state.options.max_listed_values
        return await workers.decode(is_long, lambda: parse(decoding.decode_settings(most, body, binary))), binary


async def _read(
    request: Request,
    name: str,
    view: Callable[[AnyModel], Any],
    work: Callable[[AnyModel], float],
    binary: bool = False,
) -> Response:
    return await _session(request, name).read(lambda model: _reply(view(model), binary), work)


def _reply(content: Any, binary: bool = False, status: int = 200) -> Response:
    return Response(bodies.ENCODERS[binary](content), status, media_type=bodies.MEDIA_TYPES[binary].decode())
