"""`tdserve replay`."""

import gc
import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option

SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


def replay(
    file: Annotated[Path, Argument(help="A CSV log, oldest row first.")],
    targets: Annotated[
        list[str],
        Option("--target", metavar="COLUMN", help="A column to predict: its name, or its position from 1. Repeatable."),
    ],
    gammas: Annotated[
        list[float],
        Option("--gamma", help="The discount: predictions look about 1 / (1 - gamma) rows ahead. Repeatable."),
    ],
    out: Annotated[Path | None, Option(help="Write each row's prediction to this CSV file.")] = None,
    plot: Annotated[Path | None, Option(help="Draw predictions against what came (.png, .svg or .pdf).")] = None,
    save: Annotated[Path | None, Option(help="Write the session's snapshot, which `tdserve import` takes.")] = None,
    inputs: Annotated[
        list[str] | None,
        Option("--input", metavar="COLUMN", help="Learn from this column; may be repeated. Default: all."),
    ] = None,
    time: Annotated[
        str | None, Option(metavar="COLUMN", help="The column of timestamps, or 'none'. Default: found in the file.")
    ] = None,
    key: Annotated[
        str | None,
        Option(
            metavar="COLUMN", help="The column that names each row's sensor, or 'none'. Default: found in the file."
        ),
    ] = None,
    separator: Annotated[
        str | None, Option(help="One character, 'tab' or 'space'. Default: found in the file.")
    ] = None,
    decimal: Annotated[
        Literal["point", "comma"] | None, Option(help="The decimal mark, where 1,234 or 1.234 leaves it open.")
    ] = None,
    dates: Annotated[
        Literal["day-first", "month-first"] | None, Option(help="The order, where 01/02/2024 leaves it open.")
    ] = None,
    encoding: Annotated[str | None, Option(help="The file's text encoding, unless it is UTF-8 or UTF-16.")] = None,
) -> None:
    """Learn, row by row, to predict the future of a log's columns."""
    from rich.console import Console
    from rich.progress import Progress

    from tdserve.replay.reading.log import Choices, open_log
    from tdserve.replay.reading.table import Spelling
    from tdserve.replay.report import report_lines
    from tdserve.replay.run import Files, check_request, replay_log

    if separator is not None:
        separator = SEPARATOR_NAMES.get(separator, separator)
        if len(separator) != 1 or separator in '"\r\n':
            raise BadParameter("give one character other than a quote, 'tab' or 'space'", param_hint="--separator")
    gc.freeze()  # or the collector, which each chunk of rows sets off, would walk all that was imported every time
    files = Files(out, plot, save)
    check_request(file, gammas, files)
    log = open_log(file, Choices(targets, inputs or (), time, key), Spelling(encoding, separator, decimal, dates))
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Replaying", total=file.stat().st_size)
        rows, scores = replay_log(log, gammas, files, lambda read: progress.update(task, completed=read))
    report = "\n".join(report_lines(log, rows, scores))
    # A column's name may be beyond what the terminal can show.
    print(report.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
