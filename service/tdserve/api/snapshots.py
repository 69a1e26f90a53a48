"""The routes that export and import a whole session."""

from io import BytesIO
from tempfile import SpooledTemporaryFile

from fastapi import APIRouter, Request, Response

from tdserve.api import bodies, schema
from tdserve.api.exchange import Exchange, Name
from tdserve.formats import snapshot
from tdserve.learning.model.model import AnyModel
from tdserve.sessions import workers
from tdserve.sessions.budget import Stage
from tdserve.sessions.reads import Reply
from tdserve_client.errors import TdserveError, Unavailable

router = APIRouter(prefix="/v1/sessions/{name}", responses=schema.REFUSALS)
SPOOLED_BYTES = 2**22  # of a snapshot on its way in, past which it goes to a temporary file


@router.get("/snapshot", response_class=Response, responses=schema.SNAPSHOT_OUT)
async def export_snapshot(request: Request, name: Name) -> Response:
    """The whole session as an .npz file."""

    async def prepare(model: AnyModel) -> Reply:
        def make() -> bytes:
            file = BytesIO()  # and not on a disk, which may be full
            snapshot.write(model, file)
            return file.getvalue()

        settings = model.settings
        weights = 8 * settings.features * len(settings.predictions or [None])
        size = model.state_bytes + model.streams.nbytes + settings.settings_bytes + weights
        return Reply(make, size, settings.workspace_bytes + weights)

    body = await Exchange(request, name).read(prepare)
    headers = {"content-disposition": f'attachment; filename="{name}.npz"'}
    return Response(body, headers=headers, media_type="application/octet-stream")


@router.put("/snapshot", status_code=201, openapi_extra=schema.SNAPSHOT_IN)
async def import_snapshot(request: Request, name: Name, replace: bool = False) -> Response:
    """Create a session from a snapshot; over an existing one only with `replace`."""
    exchange = Exchange(request, name)
    limit, (_, length, compression) = exchange.options.max_memory, bodies.describe_body(request.scope)
    too_large = TdserveError("out_of_memory", "the snapshot is larger than --max-memory")
    if compression:
        raise bodies.compressed(compression)
    if (length or 0) > limit:
        raise too_large
    async with exchange.budget.claim(Stage.MESSAGE, name, min(length or limit, SPOOLED_BYTES)):
        with SpooledTemporaryFile(SPOOLED_BYTES) as file:
            try:
                async for chunk in bodies.chunks(request.receive, limit, too_large):
                    exchange.note(chunk)
                    file.write(chunk)
                file.flush()
            except OSError as error:
                raise Unavailable("unavailable", f"a large snapshot needs a temporary file: {error.strerror}") from None
            size = max(file.tell(), workers.LONG_BODY)  # a short file may be compressed
            opened = await workers.decode(size, snapshot.Snapshot, file, limit)
            summary = await exchange.session.restore(
                exchange.call(), opened.settings, opened.nbytes, opened.load, replace
            )
    return await exchange.describe(summary, 201)
