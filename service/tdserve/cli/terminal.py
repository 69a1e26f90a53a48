"""What the client commands share: options, tables, progress, and stopping cleanly."""

import json
import signal
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from rich.progress import Progress

    from tdserve_client import Client

Name = Annotated[str, typer.Argument(help="The session's name.")]
Url = Annotated[str | None, typer.Option(help="The server.  [default: TDSERVE_URL, or http://127.0.0.1:8000]")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


def connect(url: str | None) -> "Client":
    """A client that soon gives up, as someone is waiting."""
    from tdserve_client import Client

    return Client(url, retry_for=1)


def print_json(value: Any) -> None:
    print(json.dumps(value))


def print_table(*sections: Sequence[Sequence[Any]], text_columns: int = 1) -> None:
    """Sections in shared columns, with a blank line between them. After `text_columns`, cells align right."""
    from rich.cells import cell_len

    tables = [[[cell(value) for value in row] for row in section] for section in sections]
    widths = [max(map(cell_len, column)) for column in zip(*(row for table in tables for row in table), strict=True)]

    def line(row: list[str]) -> str:
        gaps = [" " * (width - cell_len(text)) for text, width in zip(row, widths, strict=True)]
        return "  ".join(text + gaps[n] if n < text_columns else gaps[n] + text for n, text in enumerate(row)).rstrip()

    print("\n\n".join("\n".join(map(line, table)) for table in tables))


def cell(value: Any) -> str:
    """Text that a terminal shows and does not obey."""
    if isinstance(value, float):
        return f"{value:.5g}"
    if isinstance(value, int):
        return f"{value:,}"
    text = "-" if value is None else str(value)
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def progress_bar() -> "Progress":
    """Shown only on a terminal, and gone when it ends."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    console = Console(stderr=True, markup=False, highlight=False)
    description, note = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[note]}", markup=False)
    return Progress(description, BarColumn(), note, console=console, transient=True, disable=not console.is_terminal)


def interrupt_on_termination() -> None:
    """Make `kill`, `docker stop` and a closed terminal unwind the command, as Ctrl-C does."""
    for number in signal.Signals:
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
