"""The OpenAPI description of what FastAPI cannot see: bodies that the routes decode themselves, and errors.

The examples work in the order that /docs shows them.
"""

from importlib import metadata
from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.models import Example
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from tdserve.learning.settings.fields import Changes, Settings
from tdserve.learning.signals.settings import Signals
from tdserve.wire.schema import Message, Query, Transition
from tdserve_client.results import Reply

_REFERENCE = "#/components/schemas/{name}"
DESCRIPTION = """Named linear temporal-difference learners. Create a session, send it data, read its predictions.

`/v1/sessions/{name}/stream` is a WebSocket that takes the same messages as `transitions`: JSON in text frames,
MessagePack in binary ones. Each gets one reply, in order, and a client may send ahead."""


class Error(msgspec.Struct):
    """A refusal. Nothing was changed."""

    status: int
    code: str
    detail: str
    field: str | msgspec.UnsetType = msgspec.UNSET
    expected: int | msgspec.UnsetType = msgspec.UNSET


(_MESSAGE, _QUERY, _REPLY, _ERROR), _COMPONENTS = msgspec.json.schema_components(
    [Message | list[Transition], Query, Reply, Error], ref_template=_REFERENCE
)


def _json(schema: dict[str, Any], **examples: Any) -> dict[str, Any]:
    shown = {name: {"summary": name.replace("_", " "), "value": value} for name, value in examples.items()}
    return {"content": {"application/json": {"schema": schema, **({"examples": shown} if shown else {})}}}


def _request(schema: dict[str, Any], **examples: Any) -> dict[str, Any]:
    return {"requestBody": {"required": True, **_json(schema, **examples)}}


_FILE = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}
_Responses = dict[int | str, dict[str, Any]]

NAME_EXAMPLES = {"example": Example(value="example")}
REFUSALS: _Responses = {status: {"description": "Refused.", **_json(_ERROR)} for status in ("4XX", "5XX")}
JOINED: _Responses = {200: {"description": "The session exists with these settings."}}
SNAPSHOT_OUT: _Responses = {200: _FILE}
_KEY = """Makes the call safe to repeat: a repeat changes nothing, and gets the first one's outcome. As `SENDER:NUMBER`,
with a number that grows, it also shuts out that sender's earlier calls on this name."""
KEYED = {"parameters": [{"name": "Idempotency-Key", "in": "header", "description": _KEY, "schema": {"type": "string"}}]}
SNAPSHOT_IN = KEYED | {"requestBody": {"required": True, **_FILE}}
SETTINGS = KEYED | _request(
    {"anyOf": [{"$ref": _REFERENCE.format(name=name)} for name in ("Settings", "Signals")]},
    a_paper_method={"algorithm": "tdc-ist", "features": 2, "gamma": 0.9, "alpha": 0.1, "eta": 0.001},
    no_tuning={"features": 2, "gamma": 0.9},
    many_predictions={"features": 2, "gamma": 0.9, "predictions": [{"name": "near"}, {"name": "far", "gamma": 0.99}]},
    signals={"signals": ["temp", "supply"], "targets": ["temp"], "horizons": [1, 10, 100]},
)
CHANGES = KEYED | _request({"$ref": _REFERENCE.format(name="Changes")}, a_smaller_step={"alpha": 0.01})
QUERY = _request(_QUERY, one_row={"phi": [1, 0]}, several={"columns": {"phi": [[1, 0], [0, 1]]}})
_TRANSITIONS = _request(
    _MESSAGE,
    one={"phi": [1, 0], "reward": 0, "phi_next": [0, 1]},
    an_observation={"observe": [1, 0], "reward": 0},
    sparse_and_terminal={"phi": {"indices": [1]}, "reward": 1, "terminated": True},
    several=[{"phi": [1, 0], "reward": 0, "phi_next": [0, 1]}, {"phi": [0, 1], "reward": 1, "terminated": True}],
    columns={"columns": {"phi": [[1, 0], [0, 1]], "reward": [0, 1], "phi_next": [[0, 1], []], "terminated": [0, 1]}},
)


def describe(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(
        title="tdserve", version=metadata.version("tdserve"), description=DESCRIPTION, routes=app.routes
    )
    _, settings = models_json_schema(
        [(model, "validation") for model in (Settings, Signals, Changes)],
        ref_template=_REFERENCE.format(name="{model}"),
    )
    components = document.setdefault("components", {})
    components["schemas"] = {**components.get("schemas", {}), **_COMPONENTS, **settings["$defs"]}
    if app.state.options.token:
        components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
    paths = list(document["paths"].items())
    place = list(document["paths"]).index("/v1/sessions/{name}")
    transitions = {
        "summary": "Learn",
        "description": "Learn from a message, whole or not at all. A reply means that it is stored.",
        "operationId": "learn",
        "parameters": paths[place][1]["get"]["parameters"],
        "responses": {"200": {"description": "Learned and stored.", **_json(_REPLY)}, **REFUSALS},
        **_TRANSITIONS,
    }
    paths.insert(place + 1, ("/v1/sessions/{name}/transitions", {"post": transitions}))
    return {
        **document,
        "servers": [{"url": "."}],
        "paths": dict(paths),
    }  # relative to this document, as behind a prefix
