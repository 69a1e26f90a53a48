"""One replay: read, predict, score and write."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from tdserve.learning.algorithms.one_thread import one_thread
from tdserve.replay.forecaster import Forecaster
from tdserve.replay.log import Log
from tdserve.replay.output import PREDICTIONS_HEADER, check_distinct, prediction_lines
from tdserve.replay.plot import draw, plot_format
from tdserve.replay.problems import refusal
from tdserve.replay.scoring import Score, Scorer
from tdserve_client.files import whole_file


def replay_log(
    log: Log,
    gamma: float,
    out: Path | None = None,
    plot: Path | None = None,
    on_progress: Callable[[int], None] = lambda bytes_read: None,
) -> Score:
    if not 0 <= gamma < 1:
        raise refusal(f"--gamma must be at least 0 and below 1, not {gamma:g}; 0.95 looks about 20 rows ahead")
    check_distinct({"the log": log.table.path, "--out": out, "--plot": plot})
    picture_format = plot_format(plot) if plot else ""
    label = log.layout.label(log.layout.target)

    with one_thread(), ExitStack() as files:
        predictions = files.enter_context(whole_file(out)) if out else None
        picture = files.enter_context(whole_file(plot)) if plot else None
        forecaster, scorer = Forecaster(gamma), Scorer(gamma, files.enter_context(TemporaryFile()))
        if predictions:
            predictions.write(PREDICTIONS_HEADER)
        measured = False
        for chunk in log.chunks():
            forecasts = forecaster.advance(chunk)
            if predictions:
                predictions.write(prediction_lines(scorer.rows + 1, chunk.target, forecasts.prediction))
            scorer.add(chunk.target, forecasts)
            measured = measured or not np.isnan(chunk.target).all()
            on_progress(log.table.bytes_read)
        if not measured:
            raise refusal(f"{label} holds no numbers; give --target a numeric column")
        score = scorer.finish()
        if picture:
            draw(score, label, gamma, picture, picture_format)
    return score
