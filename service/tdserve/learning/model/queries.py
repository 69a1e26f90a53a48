"""What can be asked of a model, in the form in which it is answered. None of it changes what is learned."""

import math
from typing import Any

import numpy as np

from tdserve.learning.algorithms.base import TD_ERROR, VALUE
from tdserve.learning.kernels.jit import Floats
from tdserve.learning.model.model import AnyModel
from tdserve_client.batch import Rows
from tdserve_client.errors import InvalidInput
from tdserve_client.results import Reply, Weights

WORST_FIRST = ("diverged", "new", "learning", "converged")
ORDERS = ("size", "effect")


def reply(model: AnyModel, applied: int, steps: int, predictions: Floats, each: bool = False) -> Reply:
    """The answer to a message, from its rows of `Learned.predictions`. Lists are arrays, with NaN for null."""
    listed = model.settings.predictions is not None
    values = (predictions[:, VALUE::2] if listed else predictions[:, VALUE]).copy() if each else None
    if not len(predictions):
        return Reply(applied, steps, values=values)
    if listed:
        value, error = predictions[-1, VALUE::2].copy(), predictions[-1, TD_ERROR::2].copy()
        return Reply(applied, steps, value, None if np.isnan(error).all() else error, False, values)
    last_error = predictions.item(-1)
    return Reply(applied, steps, predictions.item(-2), None if math.isnan(last_error) else last_error, False, values)


def predict(model: AnyModel, rows: Rows, several: bool, name: str, fresh: bool, stderr: bool) -> tuple[Any, Any]:
    """Values, and standard errors or None. Each has an axis for rows if `several`, and one for listed predictions."""

    def shaped(table: Floats) -> Any:
        if model.settings.predictions is None:
            return table[:, 0] if several else table.item()
        return table if several else table[0]

    values, errors = model.predict(rows, name, fresh, stderr)
    return shaped(values), None if errors is None else shaped(errors)


def weights(
    model: AnyModel, top: int | None = None, min_abs: float = 0.0, prediction: str | None = None, order: str = "size"
) -> Weights:
    """The non-zero weights of at least `min_abs` in size: in index order, or the `top` largest, largest first.

    In the order "effect" the largest always come first, by the weight's size times its feature's spread.
    """
    if top is not None and top < 0:
        raise InvalidInput("out_of_range", "top must be at least 0", "top")
    if order not in ORDERS:
        raise InvalidInput("bad_parameter", f"order must be {' or '.join(ORDERS)}", "order")
    settings = model.settings
    theta = model.theta(settings.position(prediction))
    indices = np.flatnonzero(theta)
    nonzero = len(indices)
    indices = indices[np.abs(theta[indices]) >= min_abs]
    effects = None
    if top is not None or order == "effect":
        sizes = np.abs(theta[indices])
        ranks = sizes * model.spreads()[indices] if order == "effect" else sizes
        chosen = _largest(ranks, sizes, top)
        indices, effects = indices[chosen], ranks[chosen] if order == "effect" else None
    base, names = settings.spec.index_base, settings.names(indices)
    return Weights(model.steps, settings.features, nonzero, indices + base, theta[indices], names, base, effects)


def _largest(ranks: Floats, sizes: Floats, top: int | None) -> Any:
    """The positions of the highest ranks, highest first. Ties go by size, then by position."""
    least = np.partition(ranks, -top)[-top] if top and top < len(ranks) else 0.0
    among = np.flatnonzero(ranks >= least)
    return among[np.lexsort((-sizes[among], -ranks[among]))[:top]]


def state(model: AnyModel, prediction: str | None = None) -> dict[str, Any]:
    position = model.settings.position(prediction)
    with np.errstate(all="ignore"):
        return {"steps": model.steps, "theta": model.theta(position), **model.expose(position)}


def history(model: AnyModel, prediction: str | None = None) -> dict[str, Any]:
    return {"steps": model.steps, **model.history(model.settings.position(prediction))}


def status(model: AnyModel) -> str:
    return min(set(model.statuses()), key=WORST_FIRST.index)


def progress(model: AnyModel, nonzero: int, brief: bool = False) -> dict[str, Any]:
    """All of a session's description but its name and `config`. A brief one leaves out the list of predictions."""
    settings, shared = model.settings, model.counts()
    described: dict[str, Any] = {"steps": model.steps, "episodes": shared.pop("episodes"), "nonzero": nonzero}
    shared["forgotten_streams"] = model.streams.forgotten
    own = model.diagnostics(0) if settings.predictions is None else {}
    described |= {"status": status(model), "diagnostics": shared | own}
    if settings.spec.row_field == "obs" and not settings.spec.signals:
        described |= {"inputs": settings.spec.width, "longer_rows": settings.spec.longer_rows}
    if settings.predictions is not None and not brief:
        described["predictions"] = [
            {"name": name, "status": its_status, "diagnostics": shared | model.diagnostics(position)}
            for position, (name, its_status) in enumerate(zip(settings.predictions, model.statuses(), strict=True))
        ]
    return described
