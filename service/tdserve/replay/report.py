"""What replay prints."""

from tdserve.replay.problems import listed
from tdserve.replay.reading.log import Log
from tdserve.replay.scoring import Errors, Score

NOTABLE = 0.03  # a smaller difference in error is called a tie


def report_lines(log: Log, rows: int, scores: list[Score]) -> list[str]:
    lines = [*_what_was_read(log, rows), *log.notes.sentences()]
    for score in scores:
        if len(scores) > 1:
            lines += ["", f"{log.signals[log.targets[score.target]].label}, gamma {score.gamma:g}"]
        lines += _how_it_did(score)
    return lines


def _how_it_did(score: Score) -> list[str]:
    if score.errors is None:
        return ["Verdict: none, as the second half of the log has too few numbers to score."]
    lines, gamma = [], score.gamma
    if score.near_cuts:
        lines.append("Few rows are far from a jump or hole, so each was scored on its future up to the next one.")
    if score.too_short:
        lines.append(f"The log is short for gamma {gamma:g}, which looks about {1 / (1 - gamma):,.0f} rows ahead.")
    baselines = _baselines(score.errors)
    table = {"tdserve": score.errors.prediction, **baselines}
    heading = f"Rows {score.scored.start + 1:,} to {score.scored.stop:,}"
    width = max(map(len, [heading, *table]))
    lines += ["", f"{heading:{width}}  {'RMSE':>10}  share of persistence's"]
    for name, error in table.items():
        share = f"{error / score.errors.persistence:.3f}" if score.errors.persistence else "-"
        lines.append(f"{name:{width}}  {error:10.5g}  {share:>22}")
    return [*lines, "", f"Verdict: {_verdict(score.errors.prediction, baselines)}."]


def _what_was_read(log: Log, rows: int) -> list[str]:
    layout = log.layout
    time = (" and " if len(log.clock.columns) < 3 else ", ").join(map(layout.label, log.clock.columns)) or "none"
    used = {*log.columns, *log.clock.columns, *log.key}
    # A separator at the end of each line makes a column with no name and nothing in it.
    real = [at for at, name in enumerate(layout.names) if name or any(layout.first_row.cells[at : at + 1])]
    targets = ("Target: " if len(log.targets) == 1 else "Targets: ") + listed(
        [log.signals[at].label for at in log.targets]
    )
    inputs = listed([signal.label for signal in log.signals if not signal.is_target])
    ignored = listed([layout.label(at) for at in real if at not in used])
    lines = [
        f"Rows: {rows:,}, from line {layout.first_row.line}. {targets}. Time: {time}.",
        f"Inputs: {inputs or 'none'}. Ignored: {ignored or 'none'}.",
    ]
    if log.key:
        key = " and ".join(map(layout.label, log.key))
        lines.append(f"The file has a row for each {key} and time, so it was pivoted into a column for each.")
    return lines


def _baselines(errors: Errors) -> dict[str, float]:
    decay, error = min(errors.moving_averages.items(), key=lambda item: item[1])
    return {
        "persistence": errors.persistence,
        f"best moving average (decay {decay:g})": error,
        "running mean": errors.running_mean,
    }


def _verdict(error: float, baselines: dict[str, float]) -> str:
    name, best = min(baselines.items(), key=lambda item: item[1])
    rival = f"the best baseline, {name.removeprefix('best ')}"
    if not best:
        return "the target does not change in the scored rows, so there is nothing to predict"
    if error < (1 - NOTABLE) * best:
        return f"learning helps: {1 - error / best:.0%} less error than {rival}"
    if error > (1 + NOTABLE) * best:
        return f"learning does not help: {error / best - 1:.0%} more error than {rival}"
    return f"learning adds little: about the same error as {rival}"
