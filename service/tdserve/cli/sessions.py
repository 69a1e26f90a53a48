"""`tdserve sessions`, `weights`, `reset`, `delete`, `export` and `import`: thin views of a server's sessions."""

import zipfile
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from tdserve.cli.terminal import AsJson, Name, Url, cell, connect, print_json, print_table
from tdserve_client.errors import TdserveError

File = Annotated[Path, typer.Argument(help="The snapshot, an .npz file.")]
FIGURES = ("start_value", "td_rmse", "return_rmse")


def sessions(
    name: Annotated[str | None, typer.Argument(help="Show this session alone, with its predictions.")] = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """List the sessions, or one session's predictions."""
    with connect(url) as client:
        found = client.sessions() if name is None else [client.session(name).describe()]
    if as_json:
        print_json({"sessions": found, "next": None} if name is None else found[0])
    elif found:
        header = ["name", "algorithm", "status", "steps", "episodes", "nonzero", "start value", "predictions"]
        print_table([header, *map(_listed, found)], text_columns=3)
        if name is not None and "predictions" in found[0]:
            print()
            _print_predictions(found[0])
    else:
        print(f"No sessions at {client.url}. Try: tdserve simulate chain")


def weights(
    name: Name,
    top: Annotated[int | None, typer.Option(min=1, help="Only this many, the largest first.")] = None,
    min_abs: Annotated[float, typer.Option(min=0, help="Only those at least this large in size.")] = 0,
    order: Annotated[
        Literal["size", "effect"], typer.Option(help="What is large: the weight, or it times its feature's spread.")
    ] = "size",
    prediction: Annotated[str | None, typer.Option(help="Which prediction, where the session has several.")] = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Show a session's non-zero weights."""
    with connect(url) as client:
        session = client.session(name)
        try:
            found = session.weights(top, min_abs, order=order, prediction=prediction)
        except TdserveError as error:
            if error.field == "prediction":
                error.field = "--prediction"
            raise
        described = session.describe()
    indices, values = found.indices.tolist(), found.values.tolist()
    effects = None if found.effects is None else found.effects.tolist()
    if as_json:
        lists = {"indices": indices, "values": values, "effects": effects, "index_base": found.index_base or None}
        print_json({key: value for key, value in (vars(found) | lists).items() if value is not None})
        return
    own = next((each for each in described.get("predictions", ()) if each["name"] == prediction), described)
    title = name if prediction is None else f"{name}, {cell(prediction)}"
    print(f"{title}: {own['status']}, {found.steps:,} steps, {found.nonzero:,} of {found.features:,} weights non-zero")
    labels = [["index", *map(str, indices)], *([] if found.names is None else [["feature", *found.names]])]
    numbers = [["weight", *values], *([] if effects is None else [["effect", *effects]])]
    if values:
        print_table(list(zip(*labels, *numbers, strict=True)), text_columns=len(labels))


def reset(name: Name, url: Url = None, as_json: AsJson = False) -> None:
    """Make a session forget what it learned."""
    with connect(url) as client:
        session = client.session(name).reset()
    if as_json:
        print_json(session)
    else:
        print(f"Reset {name}")


def delete(name: Name, url: Url = None, as_json: AsJson = False) -> None:
    """Remove a session."""
    with connect(url) as client:
        client.session(name).delete()
    if as_json:
        print_json({"name": name})
    else:
        print(f"Deleted {name}")


def export(name: Name, file: File, url: Url = None, as_json: AsJson = False) -> None:
    """Save a session to a snapshot file."""
    if file.is_file() and file.stat().st_size and not _is_snapshot(file):
        raise FileExistsError(f"{file} exists and is not a snapshot; choose another name, or remove it first")
    with connect(url) as client:
        client.session(name).save(file)
    size = file.stat().st_size
    if as_json:
        print_json({"name": name, "file": str(file), "bytes": size})
    else:
        print(f"Saved {name} to {cell(file)} ({size:,} bytes)")


def import_(
    name: Name,
    file: File,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite a session of that name.")] = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Make a session from a snapshot file."""
    with connect(url) as client:
        try:
            session = client.load(name, file, replace).describe()
        except TdserveError as error:
            if error.code == "exists":
                error.detail = f"a session named {name} exists; --replace overwrites it"
            raise
    if as_json:
        print_json(session)
    else:
        print(f"Loaded {name} from {cell(file)} ({session['steps']:,} steps)")


def _is_snapshot(file: Path) -> bool:
    """Spreadsheets and other people's arrays are zip files too."""
    try:
        with zipfile.ZipFile(file) as archive:
            return {"format.npy", "header.npy"} <= set(archive.namelist())
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return False


def _listed(session: dict[str, Any]) -> list[Any]:
    config, counts = session["config"], (session["steps"], session["episodes"], session["nonzero"])
    algorithm = "signals" if "signals" in config else config.get("algorithm", "several")
    predictions = len(session.get("predictions", ())) or 1
    return [
        session["name"],
        algorithm,
        session["status"],
        *counts,
        session["diagnostics"].get("start_value"),
        predictions,
    ]


def _print_predictions(session: dict[str, Any]) -> None:
    """With each figure that some prediction has."""
    listed = session["predictions"]
    figures = [figure for figure in FIGURES if any(each["diagnostics"].get(figure) is not None for each in listed)]
    rows = [[each["name"], each["status"], *map(each["diagnostics"].get, figures)] for each in listed]
    print_table([["prediction", "status", *figures], *rows], text_columns=2)
