"""`tdserve sessions`, `weights`, `reset`, `delete`, `export` and `import`: thin views of a server's sessions."""

import zipfile
from pathlib import Path
from typing import Annotated, Any

import typer

from tdserve.cli.terminal import AsJson, Name, Url, cell, connect, print_json, print_table
from tdserve_client.errors import TdserveError

File = Annotated[Path, typer.Argument(help="The snapshot, an .npz file.")]


def sessions(url: Url = None, as_json: AsJson = False) -> None:
    """List the sessions."""
    with connect(url) as client:
        found = client.sessions()
    if as_json:
        print_json({"sessions": found, "next": None})
    elif found:
        header = ["name", "algorithm", "status", "steps", "episodes", "nonzero", "start value"]
        print_table([header, *map(_listed, found)], text_columns=3)
    else:
        print(f"No sessions at {client.url}. Try: tdserve simulate chain")


def weights(
    name: Name,
    top: Annotated[int | None, typer.Option(min=1, help="Only this many, the largest in size first.")] = None,
    min_abs: Annotated[float, typer.Option(min=0, help="Only those at least this large in size.")] = 0,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Show a session's non-zero weights."""
    with connect(url) as client:
        session = client.session(name)
        found, status = session.weights(top, min_abs), session.status
    indices, values = found.indices.tolist(), found.values.tolist()
    if as_json:
        fields = vars(found) | {"indices": indices, "values": values, "index_base": found.index_base or None}
        print_json({key: value for key, value in fields.items() if value is not None})
        return
    print(f"{name}: {status}, {found.steps:,} steps, {found.nonzero:,} of {found.features:,} weights non-zero")
    names = [] if found.names is None else [["feature", *found.names]]
    columns = [["index", *map(str, indices)], *names, ["weight", *values]]
    if values:
        print_table(list(zip(*columns, strict=True)), text_columns=len(columns) - 1)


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
    counts = session["steps"], session["episodes"], session["nonzero"]
    start_value = session["diagnostics"]["start_value"]
    return [session["name"], session["config"]["algorithm"], session["status"], *counts, start_value]
