"""The results as tables: for the terminal, as a Markdown page, and as CSV."""

import csv
from pathlib import Path

from tdserve.experiments.findings import BAND_PERCENTILES, Findings, figure, summary


def table_of_means(findings: Findings) -> list[list[str]]:
    """A header, then a row for each measurement."""
    methods = list(dict.fromkeys(method for row in findings.table.values() for method in row))
    rows = [
        [name, *(figure(row[method].mean()) if method in row else "-" for method in methods)]
        for name, row in findings.table.items()
    ]
    return [["", *methods], *rows]


def write_markdown(results: dict[str, Findings], seeds: int, path: Path) -> None:
    blocks = [
        "# Results of `tdserve reproduce`",
        f"Means over seeds (n = {seeds}). A claim about several pairs gives the least favourable as evidence.",
    ]
    for name, findings in results.items():
        verdicts = [[claim.statement, claim.verdict, claim.evidence] for claim in findings.claims]
        blocks += [f"## {findings.title}", findings.setup]
        if findings.panels:
            blocks.append(f"![{findings.title}]({name}.png)")
        blocks += [_markdown(table_of_means(findings)), _markdown([["claim", "verdict", "evidence"], *verdicts])]
    path.write_text("\n\n".join(blocks) + "\n", encoding="utf-8")


def write_csv(results: dict[str, Findings], path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["experiment", "measurement", "method", "mean", *(f"p{each}" for each in BAND_PERCENTILES)])
        for name, findings in results.items():
            for measurement, row in findings.table.items():
                writer.writerows([name, measurement, method, *summary(values)] for method, values in row.items())


def _markdown(table: list[list[str]]) -> str:
    header, *rows = table
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
