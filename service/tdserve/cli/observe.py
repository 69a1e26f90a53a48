"""`tdserve observe`: send observations or readings, and print the predictions for each."""

import json
import math
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tdserve.cli.simulate import Assignments, parse_assignment
from tdserve.cli.terminal import AsJson, Name, Url, print_json
from tdserve_client.errors import InvalidInput, TdserveError

if TYPE_CHECKING:
    from tdserve_client import Session

FIELDS = ("observe", "reward", "rho", "gamma", "terminated", "truncated", "time")


def observe(
    name: Name,
    observation: Annotated[
        str | None,
        typer.Argument(help='A row, or {"observe": row, "reward": 1}, as JSON.  [default: one a line from stdin]'),
    ] = None,
    assignments: Assignments = None,
    stream: Annotated[str, typer.Option(help="The stream, which remembers its last row between runs.")] = "default",
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Send observations or readings, and print the predictions for each. With --set, create the session."""
    from tdserve_client import Client

    settings = dict(map(parse_assignment, assignments or []))
    with Client(url) as client:
        session = client.session(name, **settings).on_stream(stream)
        names = [each["name"] for each in session.describe().get("predictions", ())]
        for number, line in enumerate(sys.stdin.buffer if observation is None else [observation], start=1):
            if observation is None and not line.strip():
                continue
            try:
                _answer(session, _fields(line), names, as_json)
            except TdserveError as error:
                if observation is None:
                    error.detail, error.field = f"line {number:,}: {error}", None
                raise


def _fields(line: Any) -> dict[str, Any]:
    try:
        given = json.loads(line)
    except (ValueError, RecursionError):
        raise InvalidInput("malformed", 'an observation must be JSON, such as [1, 0] or {"temp": 21.5}') from None
    fields = given if isinstance(given, dict) and "observe" in given else {"observe": given}
    if unknown := fields.keys() - FIELDS:
        raise InvalidInput("unknown_field", f"unknown field {min(unknown)[:40]!r}; the fields are {', '.join(FIELDS)}")
    return fields


def _answer(session: "Session", fields: dict[str, Any], names: list[str], as_json: bool) -> None:
    reply = session.observe(fields.pop("observe"), **fields)
    values = [None if math.isnan(value) else value for value in (reply.value.tolist() if names else [reply.value])]
    if as_json:
        print_json({"applied": reply.applied, "steps": reply.steps, "value": values if names else values[0]})
    else:
        print_json(dict(zip(names, values, strict=True)) if names else values[0])
    sys.stdout.flush()
