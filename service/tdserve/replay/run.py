"""One replay: read, predict, score and write."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np

from tdserve.formats import snapshot
from tdserve.learning.algorithms.base import VALUE
from tdserve.learning.algorithms.one_thread import one_thread
from tdserve.learning.model.streams import DEFAULT_STREAM
from tdserve.learning.signals.model import Screened, SignalModel
from tdserve.learning.signals.screening.records import CODE
from tdserve.learning.signals.settings import MAX_HORIZONS, SignalSettings, horizon_name
from tdserve.learning.signals.stages import AFTER_HOLE
from tdserve.replay.findings import Findings, mark_opening_glitches
from tdserve.replay.output import check_distinct, prediction_lines, predictions_header
from tdserve.replay.plot import draw, plot_format
from tdserve.replay.problems import refusal
from tdserve.replay.reading.log import Log
from tdserve.replay.scoring import Score, Scorer
from tdserve_client import inputs
from tdserve_client.files import whole_file


class Files(NamedTuple):
    """Those to write. Each appears only if the whole replay succeeds."""

    out: Path | None = None
    plot: Path | None = None
    save: Path | None = None


def check_request(log: Path, gammas: Sequence[float], files: Files) -> None:
    """Refuse what can be refused before the log is read."""
    _horizons(gammas)
    check_distinct({"the log": log, **{f"--{role}": path for role, path in files._asdict().items()}})
    if files.plot:
        plot_format(files.plot)


def replay_log(
    log: Log, gammas: Sequence[float], files: Files, on_progress: Callable[[int], None] = lambda bytes_read: None
) -> tuple[int, list[Score]]:
    """The number of rows, and a score for each target and gamma."""
    horizons = _horizons(gammas)
    targets = [log.signals[at] for at in log.targets]
    names = {"signals": [signal.name for signal in log.signals], "targets": [target.name for target in targets]}
    model = SignalModel(SignalSettings(names | {"horizons": list(horizons)}))

    with one_thread(), ExitStack() as stack:
        out, picture, saved = (stack.enter_context(whole_file(path)) if path else None for path in files)
        scorer = Scorer(len(targets), list(horizons.values()), stack.enter_context(TemporaryFile()))
        findings, measured = Findings(log), np.zeros(len(targets), dtype=bool)
        if out:
            out.write(predictions_header(names["targets"], model.settings.predictions or []))
        for chunk in log.chunks():
            readings = inputs.observations(model.settings.spec, chunk.values, time=chunk.seconds)
            screened = model.learn(readings, DEFAULT_STREAM, each=True)
            assert isinstance(screened, Screened)
            if not scorer.rows:
                mark_opening_glitches(chunk.values, screened.statuses)
            findings.add(chunk, screened)
            statuses, predictions = screened.statuses[:, log.targets], screened.predictions[:, VALUE::2]
            values = np.where(statuses == CODE, np.nan, chunk.values[:, log.targets])
            if out:
                out.write(prediction_lines(scorer.rows + 1, values, predictions))
            scorer.add(values, statuses, screened.links == AFTER_HOLE, predictions.reshape(*values.shape, -1))
            measured |= ~np.isnan(values).all(axis=0)
            on_progress(log.table.bytes_read)
        if not measured.all() and not (log.key and measured.any()):
            label = targets[measured.argmin()].label
            raise refusal(f"{label} holds no numbers, other than codes for none; give --target a numeric column")
        findings.finish()
        scores = scorer.finish()
        if picture and files.plot:
            draw(scorer, scores, [target.label for target in targets], picture, plot_format(files.plot))
        if saved:
            model.shift_times(log.clock.zone)
            snapshot.write(model, saved)
    return scorer.rows, scores


def _horizons(gammas: Sequence[float]) -> dict[float, float]:
    """Each one's gamma. They are rounded, so that gamma 0.9 is the horizon 10 and not a hair more."""
    for gamma in gammas:
        if not 0 <= gamma < 1:
            raise refusal(f"--gamma must be at least 0 and below 1, not {gamma:g}; 0.95 looks about 20 rows ahead")
    horizons = {float(horizon_name(1 / (1 - gamma))): gamma for gamma in gammas}
    if len(horizons) > MAX_HORIZONS:
        raise refusal(f"--gamma: give at most {MAX_HORIZONS} discounts")
    return horizons
