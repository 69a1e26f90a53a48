"""`tdserve replay`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option

SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


def replay(
    file: Annotated[Path, Argument(help="A CSV log, oldest row first.")],
    target: Annotated[str, Option(metavar="COLUMN", help="The column to predict: its name, or its position from 1.")],
    gamma: Annotated[float, Option(help="The discount: predictions look about 1 / (1 - gamma) rows ahead.")],
    out: Annotated[Path | None, Option(help="Write each row's prediction to this CSV file.")] = None,
    plot: Annotated[Path | None, Option(help="Draw predictions against what came (.png, .svg or .pdf).")] = None,
    inputs: Annotated[
        list[str] | None,
        Option("--input", metavar="COLUMN", help="Learn from this column; may be repeated. Default: all."),
    ] = None,
    time: Annotated[
        str | None, Option(metavar="COLUMN", help="The column of timestamps, or 'none'. Default: found in the file.")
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
    encoding: Annotated[str, Option(help="The file's text encoding.")] = "utf-8",
) -> None:
    """Learn, row by row, to predict the future of a column of a log."""
    from rich.console import Console
    from rich.progress import Progress

    from tdserve.replay.log import Log
    from tdserve.replay.report import report_lines
    from tdserve.replay.run import replay_log
    from tdserve.replay.table import Spelling

    if separator is not None:
        separator = SEPARATOR_NAMES.get(separator, separator)
        if len(separator) != 1 or separator in '"\r\n':
            raise BadParameter("give one character other than a quote, 'tab' or 'space'", param_hint="--separator")
    log = Log(file, target, Spelling(encoding, separator, decimal, dates), time, inputs or ())
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Replaying", total=file.stat().st_size)
        score = replay_log(log, gamma, out, plot, lambda bytes_read: progress.update(task, completed=bytes_read))
    report = "\n".join(report_lines(log, score, gamma))
    # A column's name may be beyond what the terminal can show.
    print(report.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
