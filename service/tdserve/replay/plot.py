"""Draws the predictions against what came. Needs matplotlib, which is an extra."""

import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO

from tdserve.replay.problems import refusal
from tdserve.replay.scoring import Score, Scorer

FORMATS = ("png", "svg", "pdf")
MOST_DRAWN = 12  # predictions


def plot_format(path: Path) -> str:
    """The format that the name asks for. Refuses a plot that could not be drawn, before any work is done."""
    if find_spec("matplotlib") is None:
        raise refusal("--plot needs matplotlib; install it with: pip install matplotlib")
    name = path.suffix.lower().removeprefix(".")
    if name not in FORMATS:
        raise refusal(f"--plot: the file's name must end in one of {', '.join('.' + name for name in FORMATS)}")
    return name


def draw(scorer: Scorer, scores: list[Score], labels: list[str], file: BinaryIO, file_format: str) -> None:
    """One prediction gets its two views one above the other; of several, each gets them side by side."""
    from matplotlib.figure import Figure

    scores, alone = scores[:MOST_DRAWN], len(scores) == 1
    figure = Figure(figsize=(11, 6.5) if alone else (14, 0.6 + 2.6 * len(scores)), layout="constrained")
    pairs = [figure.subplots(2)] if alone else figure.subplots(len(scores), 2)
    for score, (whole, close) in zip(scores, pairs, strict=True):
        for axes, curve, width in zip((whole, close), scorer.curves(score), (0.7, 1.4), strict=True):
            row, measured, prediction, outcome = curve.T
            axes.plot(row, measured, color="0.8", linewidth=0.7, label="measured")
            axes.plot(row, outcome, color="black", linewidth=width, label="what came (discounted average)")
            axes.plot(row, prediction, color="tab:orange", linewidth=width, label="prediction")
            axes.margins(x=0)
            axes.ticklabel_format(axis="x", style="plain", useOffset=False)
        whole.axvspan(score.scored.start + 1, score.scored.stop, color="tab:blue", alpha=0.07, label="scored rows")
        name = f"{labels[score.target]}, gamma {score.gamma:g}"
        if alone:
            figure.suptitle(f"The discounted future of {name}", parse_math=False)
        whole.set_title("Whole log" if alone else name, loc="left", parse_math=False)
        close.set_title("Last scored rows", loc="left")
    for axes in [close] if alone else [whole, close]:
        axes.set_xlabel("row")
    figure.legend(*whole.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in a script that the font lacks
        figure.savefig(file, format=file_format, dpi=120)
