"""Draws an experiment's curves. Needs matplotlib, which is an extra."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from tdserve.experiments.findings import BAND_PERCENTILES, Findings, Panel, summary

# Okabe and Ito's colours, which the colour-blind can tell apart.
BLUE, ORANGE, GREEN, RED, PURPLE, BLACK = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#000000"
LINES = {
    "GTD": (BLUE, "--"),
    "GTD2": (ORANGE, "--"),
    "TDC": (GREEN, "--"),
    "GTD-IST": (BLUE, "-"),
    "GTD2-IST": (ORANGE, "-"),
    "TDC-IST": (GREEN, "-"),
    "GTD-IST, eta 0.001": (BLUE, "-"),
    "GTD-IST, eta 0.01": (RED, "-"),
    "L1TD": (PURPLE, "-"),
    "LARS-TD": (BLACK, "-"),
    "LSTD": (BLACK, "-"),
    "iLSTD": (ORANGE, "--"),
    "LSPE": (GREEN, ":"),
    "NTD": (RED, "-"),
    "literal NTD": (RED, "--"),
    "TD": (BLUE, "-"),
    "FPKF": (PURPLE, "-"),
}


def draw(findings: Findings, seeds: int, path: Path) -> None:
    rows = 1 if len(findings.panels) <= 3 else 2
    figure = Figure(figsize=(11, 1 + 3.2 * rows), layout="constrained")
    low, high = BAND_PERCENTILES
    figure.suptitle(f"{findings.title}\nmean over seeds (n = {seeds}), with a band from percentile {low} to {high}")
    has_one_measure = len({panel.measure for panel in findings.panels}) == 1
    grid = figure.subplots(rows, len(findings.panels) // rows, sharey=has_one_measure)
    for axes, panel in zip(grid.flat, findings.panels, strict=True):
        _draw_panel(axes, panel)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=7, frameon=False)
    figure.savefig(path, dpi=85)


def _draw_panel(axes: Axes, panel: Panel) -> None:
    axes.set(title=panel.title, ylabel=panel.measure)
    axes.set(xscale="log" if panel.log_x else "linear", yscale="log" if panel.log_y else "linear")
    for method, curves in panel.curves.items():
        colour, dashes = LINES[method]
        mean, low, high = summary(curves.measures[panel.measure])
        axes.fill_between(curves.course.marks, low, high, color=colour, alpha=0.15, linewidth=0)
        axes.plot(curves.course.marks, mean, color=colour, linestyle=dashes, label=method)
        axes.set_xlabel(curves.course.unit)
    axes.margins(x=0)
    axes.set_xlim(right=panel.last_mark)
    if panel.log_y:
        _label_plainly(axes)
    axes.grid(color="0.92")
    axes.set_axisbelow(True)


def _label_plainly(axes: Axes) -> None:
    """Write a logarithmic axis as 0.01, 0.02, 0.05, and only its powers of ten if it spans many."""
    bottom, top = axes.get_ylim()
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if top < 1000 * bottom else (1,)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
