"""Draws the predictions against what came. Needs matplotlib, which is an extra."""

import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO

from tdserve.replay.problems import refusal
from tdserve.replay.scoring import Score

FORMATS = ("png", "svg", "pdf")


def plot_format(path: Path) -> str:
    """The format that the name asks for. Refuses a plot that could not be drawn, before any work is done."""
    if find_spec("matplotlib") is None:
        raise refusal("--plot needs matplotlib; install it with: pip install matplotlib")
    name = path.suffix.lower().removeprefix(".")
    if name not in FORMATS:
        raise refusal(f"--plot: the file's name must end in one of {', '.join('.' + name for name in FORMATS)}")
    return name


def draw(score: Score, label: str, gamma: float, file: BinaryIO, file_format: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 6.5), layout="constrained")
    figure.suptitle(f"The discounted future of {label}, gamma {gamma:g}", parse_math=False)
    whole, close = figure.subplots(2)
    for axes, curve, width in ((whole, score.overview, 0.7), (close, score.close_up, 1.4)):
        row, measured, prediction, outcome = curve.T
        axes.plot(row, measured, color="0.8", linewidth=0.7, label="measured")
        axes.plot(row, outcome, color="black", linewidth=width, label="what came (discounted average)")
        axes.plot(row, prediction, color="tab:orange", linewidth=width, label="prediction")
        axes.margins(x=0)
        axes.ticklabel_format(axis="x", style="plain", useOffset=False)
    whole.axvspan(score.scored.start + 1, score.scored.stop, color="tab:blue", alpha=0.07, label="scored rows")
    whole.set_title("Whole log", loc="left")
    close.set_title("Last scored rows", loc="left")
    close.set_xlabel("row")
    figure.legend(*whole.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in a script that the font lacks
        figure.savefig(file, format=file_format, dpi=120)
