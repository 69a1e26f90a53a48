"""The `tdserve` command. Each subcommand has its own module, which imports heavy things only when it runs."""

import sys
from typing import Annotated, NoReturn

import typer

from tdserve.cli.demo import demo
from tdserve.cli.observe import observe
from tdserve.cli.replay import replay
from tdserve.cli.reproduce import reproduce
from tdserve.cli.serve import serve
from tdserve.cli.sessions import delete, export, import_, reset, sessions, weights
from tdserve.cli.simulate import simulate
from tdserve_client.errors import TdserveError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(serve)
app.command()(demo)
app.command()(simulate)
app.command()(observe)
app.command()(sessions)
app.command()(weights)
app.command()(reset)
app.command()(delete)
app.command()(export)
app.command("import")(import_)
app.command()(replay)
app.command()(reproduce)


@app.callback(invoke_without_command=True)
def tdserve(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False
) -> None:
    """Learn value functions online, by linear temporal-difference methods."""
    if version:
        from importlib import metadata

        print(f"tdserve {metadata.version('tdserve')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def main() -> NoReturn:
    """Run the command line. A mistake is one line on stderr and a non-zero exit."""
    try:
        sys.exit(app(prog_name="tdserve", standalone_mode=False))
    except typer.TyperException as error:
        fail(error.format_message().replace(": Value error, ", ": ", 1), error.exit_code)  # pydantic's prefix
    except TdserveError as error:
        fail(str(error))
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))


def fail(cause: str, exit_code: int = 1) -> NoReturn:
    one_line = " ".join("".join(char if char.isprintable() else " " for char in cause).split())
    print(f"tdserve: {one_line}", file=sys.stderr)
    sys.exit(exit_code)
