"""The sessions that a format's samples hold, and the messages that they learn."""

import json

import numpy as np

SCHEDULE = {"initial": 0.05, "offset": 50, "power": 0.7}
THETA0 = [1, 0, -1, 0.5]
ALPHA, STEPS = {"alpha": 0.02}, {"alpha": 0.02, "beta": 0.05}
TRACE, LITERAL = {"trace_decay": 0.6}, {"safeguard": False}
PREDICTIONS = [
    {"name": "near"},
    {"name": "near too"},
    {"name": "far", "gamma": 0.99},
    *({"name": f"{name} {n}", "algorithm": name, **TRACE} for name in ("td", "lstd") for n in range(3)),
]


def named(algorithm, **settings):
    return {"features": 4, "gamma": 0.9, "algorithm": algorithm, **settings}


def tiled(tilings, tiles, **settings):
    block = {"type": "tiles", "low": [-2, -2], "high": [2, 2], "tilings": tilings, "tiles": tiles}
    return {"gamma": 0.9, "encoder": [block], **settings}


SETTINGS = {
    **{name: named(name, **TRACE) for name in ("td", "etd", "gtd2", "tdc", "tdrc", "lstd", "lspe")},
    **{name: named(name) for name in ("gtd", "l1td", "gtd-ist", "gtd2-ist", "tdc-ist", "tdc-rda")},
    **{name: named(name) for name in ("ntd", "fpkf", "ilstd", "td-ist", "lars-td")},
    **{f"{name}.given": named(name, **ALPHA, **TRACE, theta0=THETA0) for name in ("td", "etd", "true-online-td")},
    **{f"{name}.given": named(name, **STEPS, **TRACE) for name in ("gtd2", "tdc", "tdrc")},
    **{f"{name}.given": named(name, **STEPS, eta=0.01) for name in ("gtd-ist", "gtd2-ist", "tdc-ist", "tdc-rda")},
    "gtd.given": named("gtd", alpha=SCHEDULE, beta=SCHEDULE),
    "l1td.given": named("l1td", **ALPHA, eta=0.01, index_base=1),
    **{f"{name}.given-eta": named(name, eta=0.01) for name in ("tdc-ist", "tdc-rda", "td-ist", "lars-td")},
    **{f"{name}.given-steps": named(name, **STEPS) for name in ("tdc-ist", "tdc-rda")},
    "tdrc.guarded": named("tdrc", w_decay="auto", theta0=THETA0),
    "tdc-rda.guarded": named("tdc-rda", w_decay="auto", theta0=THETA0),
    "ntd.given": named("ntd", **ALPHA, theta0=THETA0),
    "ntd.literal": named("ntd", **LITERAL, alpha=0.01, beta=0.005, ridge=2),
    "fpkf.given": named("fpkf", alpha=SCHEDULE),
    "fpkf.literal": named("fpkf", **LITERAL, alpha=0.01, ridge=2),
    "lspe.literal": named("lspe", **LITERAL, **TRACE, alpha=0.5, ridge=2),
    "lstd.given": named("lstd", **TRACE, ridge=2, theta0=THETA0),
    "ilstd.given": named("ilstd", alpha=0.001, updates_per_step=2),
    "td-ist.msbe": named("td-ist", objective="msbe", eta=0.01, refit=False),
    "td-ist.neu": named("td-ist", objective="neu", eta=0.01, ridge=0.5),
    "td.to-auto": named("td", **ALPHA, **TRACE),
    "tdc-ist.to-auto": named("tdc-ist", **STEPS, eta=0.01),
    "tdc-rda.to-given": named("tdc-rda"),
    "tdrc.to-schedule": named("tdrc", **STEPS),
    "ntd.to-given": named("ntd"),
    "td-ist.to-auto": named("td-ist", eta=0.05),
    "auto": {"features": ["a", "b", "c", "d"], "gamma": 0.9, **TRACE},
    "auto.ridge": {"features": 4, "gamma": 0.9, "ridge": 0.5},
    "auto.eta": named("auto", eta="auto"),
    "auto.eta.given": named("auto", eta=0.01),
    "auto.1025": named("auto", features=1025, **TRACE),
    "auto.1025.eta": named("auto", features=1025, eta="auto"),
    "auto.1025.given": named("auto", features=1025, **ALPHA),
    "auto.tiled": tiled(2, 2, **TRACE),
    "auto.tiled.1152.eta": tiled(8, 12, eta="auto"),
    "buffered-lstd": named("buffered-lstd", buffer_mib=1, theta0=THETA0),
    "many": {**named("auto"), "predictions": PREDICTIONS},
    "many.wide": {**named("auto", features=1025), "predictions": PREDICTIONS[:3]},
    "many.observed": {**tiled(2, 2), "predictions": PREDICTIONS},
    "auto.observed": named("auto"),
    "td.observed": named("td", features=1025, **TRACE),
    "signals": {"signals": ["x", "y", "z"], "targets": ["x", "y"], "horizons": [1, 10]},
}
# These take megabytes each, so they are only in the SQLite store, as a short journal of batches.
LARGE = {
    "auto.1024": named("auto", features=1024),
}
CHANGES = {
    "td.to-auto": {"alpha": "auto"},
    "tdc-ist.to-auto": {"alpha": "auto", "eta": "auto"},
    "tdc-rda.to-given": {**STEPS, "eta": 0.02},
    "tdrc.to-schedule": {"alpha": SCHEDULE},
    "ntd.to-given": ALPHA,
    "td-ist.to-auto": {"eta": "auto"},
    "many": {**ALPHA, "prediction": "td 2"},
}


def message(name, stream, seq, count):
    settings, rng = (SETTINGS | LARGE)[name], np.random.default_rng([seq, ord(stream)])
    columns = readings(rng, seq, count) if "signals" in settings else transitions(rng, settings, stream, count)
    if name.endswith(".observed"):
        field = "obs" if "encoder" in settings else "phi"
        columns["observe"] = columns.pop(f"{field}_next")
        del columns[field]
    return json.dumps({"stream": stream, "seq": seq, "columns": columns})


def readings(rng, seq, count):
    """With missing values, and a hole in time before each message."""
    steps = np.arange(count)
    values = (np.sin(steps[:, None] / [3, 5, 7]) + rng.normal(0, 0.1, (count, 3))).round(2)
    rows = np.where(rng.random(values.shape) < 0.05, None, values)
    return {"observe": rows.tolist(), "time": (1.8e9 + 10_000 * seq + steps).tolist()}


def transitions(rng, settings, stream, count):
    """Off-policy transitions with both kinds of episode end, of which the last leaves its episode open.

    Stream "b" sends sparse rows, as does every stream of a wide session.
    """
    encoded, features = "encoder" in settings, settings.get("features")
    width = 2 if encoded else len(features) if isinstance(features, list) else features
    states = rng.normal(size=(count + 1, min(width, 4))).round(2)
    rows = states.tolist()
    if width > 4 or (stream == "b" and not encoded):
        active = np.linspace(0, width - 1, min(width, 12)).astype(int) + settings.get("index_base", 0)
        rows = [{"indices": [*active[:1].tolist(), int(rng.choice(active))], "values": row[:2]} for row in rows]
    field, steps = "obs" if encoded else "phi", np.arange(count)[::-1]
    rewards = 3 * states[:-1, 0]
    if "predictions" in settings:
        rewards = rewards[:, None] + np.arange(len(settings["predictions"]))
    if count > 100:  # a glitch, for the methods that set those aside
        rewards[count - 5] += 1e4
    return {
        field: rows[:-1],
        f"{field}_next": rows[1:],
        "reward": rewards.round(2).tolist(),
        "rho": rng.choice([0.5, 1, 1.5], count).tolist(),
        "terminated": (steps % 17 == 9).tolist(),
        "truncated": (steps % 17 == 14).tolist(),
    }
