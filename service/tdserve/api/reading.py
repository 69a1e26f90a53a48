"""The routes that read a session's model. Each says how long its reply may be before it is made."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response

from tdserve.api import schema
from tdserve.api.exchange import Exchange, Name, Prediction, respond
from tdserve.learning.model import queries
from tdserve.learning.model.model import AnyModel
from tdserve.sessions import messages, workers
from tdserve.sessions.reads import Reply
from tdserve.wire import decoding, forms
from tdserve.wire.encoding import ENCODERS
from tdserve_client.batch import InputSpec
from tdserve_client.errors import InvalidInput
from tdserve_client.results import Weights

router = APIRouter(prefix="/v1/sessions/{name}", responses=schema.REFUSALS)
NUMBER_BYTES, WEIGHT_BYTES = 24, 64  # in JSON: a number; a weight with its index and a short name
_to_json = ENCODERS[False]


@router.get("/weights")
async def read_weights(
    request: Request,
    name: Name,
    top: Annotated[int | None, Query(ge=0, description="Only so many, the largest first.")] = None,
    min_abs: Annotated[float, Query(ge=0, allow_inf_nan=False, description="Only those of at least this size.")] = 0,
    dense: Annotated[bool, Query(description="`theta`, in place of `indices` and `values`.")] = False,
    order: Annotated[
        Literal["size", "effect"],
        Query(description="`effect` ranks by size times the feature's spread, largest first, and adds `effects`."),
    ] = "size",
    prediction: Prediction = None,
) -> Response:
    """The non-zero weights, in index order."""

    async def prepare(model: AnyModel) -> Reply:
        def make() -> bytes:
            return _to_json(_shown(model, queries.weights(model, top, min_abs, prediction, order), dense))

        features = model.settings.features
        count = features if dense or top is None else min(top, features)
        return Reply(make, WEIGHT_BYTES * count, model.settings.workspace_bytes + WEIGHT_BYTES * features)

    return respond(await Exchange(request, name).read(prepare))


def _shown(model: AnyModel, weights: Weights, dense: bool) -> dict[str, Any]:
    shown: dict[str, Any] = {"steps": weights.steps, "features": weights.features, "nonzero": weights.nonzero}
    shown |= {"theta": weights.to_dense()} if dense else {"indices": weights.indices, "values": weights.values}
    if weights.effects is not None and not dense:
        shown["effects"] = weights.effects
    if weights.names is not None:
        shown["names"] = model.settings.names(range(weights.features)) if dense else weights.names
    return shown | ({"index_base": 1} if weights.index_base else {})


@router.get("/state")
async def read_state(request: Request, name: Name, prediction: Prediction = None) -> Response:
    """`theta` and the algorithm's own arrays, in the papers' names and signs."""

    async def prepare(model: AnyModel) -> Reply:
        size = model.state_bytes
        make = lambda: _to_json(queries.state(model, prediction))  # noqa: E731
        return Reply(make, NUMBER_BYTES * size // 8, model.settings.workspace_bytes + 2 * size)

    return respond(await Exchange(request, name).read(prepare))


@router.get("/history")
async def read_history(request: Request, name: Name, prediction: Prediction = None) -> Response:
    """The learning curve, in at most 128 points."""

    async def prepare(model: AnyModel) -> Reply:
        return Reply(lambda: _to_json(queries.history(model, prediction)), 0, 0)

    return respond(await Exchange(request, name).read(prepare))


@router.post("/predict", openapi_extra=schema.QUERY)
async def predict(
    request: Request,
    name: Name,
    fresh: Annotated[bool, Query(description="If false, use the last solve's weights and never solve.")] = True,
    stderr: Annotated[bool, Query(description="Add `stderr`: each value's standard error, or null.")] = False,
) -> Response:
    """The value of one row, or the values of several. With `predictions`, a value is a list in their order."""
    exchange = Exchange(request, name)

    def decode(spec: InputSpec) -> messages.Question:
        query = decoding.decode(exchange.options.max_listed_values, body, exchange.binary)
        return forms.query(query, exchange.binary, spec, fresh, stderr)

    async def prepare(model: AnyModel) -> Reply:
        def make() -> bytes:
            values, errors = messages.predict(model, question)
            shown = {"values" if question.several else "value": values} | ({"stderr": errors} if stderr else {})
            return ENCODERS[exchange.binary](shown)

        spec = model.settings.spec
        question = await workers.decode(len(body), decode, spec)
        numbers = question.rows.length(spec.width) * (spec.predictions or 1) * (1 + stderr)
        if numbers > exchange.options.max_listed_values:
            raise InvalidInput(
                "too_large", f"a reply of {numbers:,} numbers is too long for --max-memory; split the rows"
            )
        solving = model.settings.workspace_bytes if fresh or stderr else 0
        return Reply(make, NUMBER_BYTES * numbers, solving + 2 * NUMBER_BYTES * numbers)

    async with exchange.body() as body:
        return respond(await exchange.read(prepare), exchange.binary)
