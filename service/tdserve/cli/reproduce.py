"""`tdserve reproduce`."""

import tempfile
import textwrap
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tdserve.cli.terminal import interrupt_on_termination, print_table, progress_bar
from tdserve_client.errors import InvalidInput

if TYPE_CHECKING:
    from tdserve.experiments.findings import Findings


def reproduce(
    out: Annotated[
        Path, Option(metavar="DIR", file_okay=False, writable=True, help="The folder for the pictures and tables.")
    ] = Path("reproduced"),
    seeds: Annotated[int, Option(metavar="N", min=1, max=10_000, help="How many runs each mean is over.")] = 30,
) -> None:
    """Run the two papers' experiments, and say which claims hold."""
    if find_spec("matplotlib") is None:
        raise InvalidInput("missing_extra", "reproduce needs matplotlib; install it with: pip install matplotlib")
    interrupt_on_termination()
    out.mkdir(parents=True, exist_ok=True)
    # Earlier results are replaced only once all the new ones are whole.
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=out) as folder:
        _write_results(Path(folder), seeds)
        for draft in list(Path(folder).iterdir()):
            draft.replace(out / draft.name)
    print(f"The pictures, results.md and results.csv are in {out}")


def _write_results(folder: Path, seeds: int) -> None:
    from tdserve.experiments import EXPERIMENTS, pictures, report
    from tdserve.learning.kernels.jit import compile_all

    with progress_bar() as progress:
        progress.add_task("Compiling", total=None, note="")
        compile_all()  # now, so that no learner's time includes it
    results = {}
    for name in EXPERIMENTS:
        findings = results[name] = _run(name, seeds)
        _print(findings)
        if findings.panels:
            pictures.draw(findings, seeds, folder / f"{name}.png")
    report.write_markdown(results, seeds, folder / "results.md")
    report.write_csv(results, folder / "results.csv")


def _run(name: str, seeds: int) -> "Findings":
    from tdserve.experiments import EXPERIMENTS
    from tdserve.experiments.runs import Runner

    with progress_bar() as progress:
        place = f"{list(EXPERIMENTS).index(name) + 1} of {len(EXPERIMENTS)}"
        task = progress.add_task(f"{name} ({place})", total=seeds, note="")
        return EXPERIMENTS[name](Runner(seeds, lambda title, done: progress.update(task, completed=done, note=title)))


def _print(findings: "Findings") -> None:
    from tdserve.experiments.report import table_of_means

    print(findings.title, textwrap.fill(findings.setup, 100), "", sep="\n")
    print_table(table_of_means(findings))
    print()
    for claim in findings.claims:
        print(f"{claim.verdict:<15}{claim.statement}\n{'':<17}{claim.evidence}")
    print(flush=True)
