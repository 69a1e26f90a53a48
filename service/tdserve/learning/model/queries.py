"""What can be asked of a model. None of it changes what is learned."""

from contextlib import suppress
from typing import Any

import numpy as np

from tdserve.learning import diagnostics
from tdserve.learning.kernels.jit import Floats, Ints
from tdserve.learning.kernels.outcomes import check_rows
from tdserve.learning.model.model import PIECE_ENTRIES, Model, check_observations, diverged
from tdserve_client.batch import Rows
from tdserve_client.errors import InvalidInput, TdserveError
from tdserve_client.results import Weights

YOUNG_STEPS, SMALL_FEATURES = 10, 64


def theta(model: Model, fresh: bool = True, indices: Ints | None = None) -> Floats:
    solved = model.fresh_theta() if fresh else None
    if solved is None:
        return model.plan.algorithm.weights(model.state, indices)[0]
    return solved.copy() if indices is None else solved[indices]


def weights(model: Model, top: int | None = None, min_abs: float = 0.0) -> Weights:
    """The non-zero weights of at least `min_abs` in size: in index order, or the `top` largest, largest first."""
    if top is not None and top < 0:
        raise InvalidInput("out_of_range", "top must be at least 0", "top")
    plan, values = model.plan, theta(model)
    indices = np.flatnonzero(values)
    nonzero = len(indices)
    sizes = np.abs(values[indices])
    if top is not None and 0 < top < nonzero:
        min_abs = max(min_abs, np.partition(sizes, -top)[-top])
    indices = indices[sizes >= min_abs]
    if top is not None:
        indices = indices[np.argsort(-np.abs(values[indices]), kind="stable")[:top]]
    base = plan.layout.index_base
    return Weights(model.steps, plan.features, nonzero, indices + base, values[indices], plan.names(indices), base)


def state(model: Model) -> dict[str, Any]:
    with np.errstate(all="ignore"):
        return {"steps": model.steps, "theta": theta(model), **model.plan.algorithm.expose(model.state, model.steps, 0)}


def nonzero(model: Model) -> int:
    """Counted on the weights that replies use. Only a small, young model solves for it, as those lag most then."""
    if model.steps < YOUNG_STEPS and model.plan.features <= SMALL_FEATURES:
        with suppress(TdserveError):
            return int(np.count_nonzero(theta(model)))
    return int(np.count_nonzero(theta(model, fresh=False)))


def history(model: Model) -> dict[str, Any]:
    return {"steps": model.steps, "points": diagnostics.history(model.state, model.steps)}


def predict(model: Model, rows: Rows, name: str, fresh: bool) -> Floats:
    """The value of each row. `name` is what the sender calls one, and may hold "{row}"."""
    plan, encoder = model.plan, model.plan.encoder
    check_rows(rows, plan.layout, name)
    if encoder is None:
        return _values(model, rows, fresh)
    observations = rows.values.reshape(-1, encoder.inputs)
    check_observations(encoder, observations, name)
    most = PIECE_ENTRIES // encoder.active + 1
    pieces = (observations[start : start + most] for start in range(0, len(observations), most))
    return np.concatenate([np.zeros(0), *(_values(model, encoder.encode(piece)[0], fresh) for piece in pieces)])


def predicting_work(model: Model, rows: float, entries: float, fresh: bool) -> float:
    """About how many multiply-adds `predict` would take."""
    encoded = rows * model.plan.encoder.active if model.plan.encoder else 0
    return fresh * model.solve_work() + 100 * (entries + encoded)


def _values(model: Model, rows: Rows, fresh: bool) -> Floats:
    with np.errstate(all="ignore"):
        if rows.is_sparse:
            count = len(rows.indptr) - 1
            terms = rows.values * theta(model, fresh, rows.indices)
            values = np.bincount(np.arange(count).repeat(np.diff(rows.indptr)), terms, count).astype(np.float64)
        else:
            values = rows.values.reshape(-1, model.plan.features) @ theta(model, fresh)
    if not np.isfinite(values).all():
        raise diverged()
    return values
