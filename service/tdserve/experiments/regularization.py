"""Meyer, Shen, Diepold, "l1 Regularized Gradient Temporal-Difference Learning": Figures 1 to 4 and Table 1."""

from dataclasses import replace
from functools import partial
from itertools import product

from tdserve.experiments.findings import Claim, Findings, Panel, Row, figure, finals, lower, reduce_error
from tdserve.experiments.runs import Course, Runner, Settings
from tdserve_client.simulators import Chain, Star

ORIGINALS = "GTD", "GTD2", "TDC"
IST = "GTD-IST", "GTD2-IST", "TDC-IST"
IST_AND_ORIGINAL = list(zip(IST, ORIGINALS, strict=True))
ONLINE = "L1TD", *IST
PENALISED = *ONLINE, "LARS-TD"

CHAIN = Course(Chain, "episodes", range(0, 2001, 20))
STAR_MARKS = range(0, 20_001, 200)
ALPHA, BETA, ETA = 0.01, 0.1, 0.001
TUNING_ALPHAS, TUNING_BETAS = (0.1, 0.03, 0.01, 0.003, 0.001), (0.1, 0.01, 0.001)


def figure1(runner: Runner) -> Findings:
    panels, table, claims = [], {}, []
    for beta in BETA, 0.01:
        title = f"beta {beta}"
        curves = runner.run(title, CHAIN, _methods(ORIGINALS + IST, beta=beta))
        panels.append(Panel(title, "RMSPBE", curves))
        errors = table[f"final RMSPBE, {title}"] = finals(curves, "RMSPBE")
        table[f"non-zero noise weights, {title}"] = finals(curves, "non-zero noise weights")
        claims.append(lower(f"Each IST method beats its original, at {title}", errors, IST_AND_ORIGINAL))
    claims.append(_is_sparse(table[f"non-zero noise weights, beta {BETA}"]))
    setup = f"The chain with 10 noise features, alpha {ALPHA}, eta {ETA}."
    return Findings("Figure 1: soft thresholding (IST) against the original methods", setup, panels, table, claims)


def figure2(runner: Runner) -> Findings:
    alpha, beta, early = 0.1, 0.01, 200
    chain = Chain()
    start = {"theta0": [0] * chain.real + [1] * chain.noise}
    penalised = {f"GTD-IST, eta {eta}": _settings("GTD-IST", alpha, beta, eta) | start for eta in (0.001, 0.01)}
    curves = runner.run("bad start", CHAIN, {"GTD": _settings("GTD", alpha, beta) | start} | penalised)

    noise = {method: each.at("norm of noise weights", early) for method, each in curves.items()}
    early_error = {method: each.mean_until("RMSPBE", early) for method, each in curves.items()}
    panels = [
        Panel("The noise", "norm of noise weights", curves, last_mark=2 * early),
        Panel("Distance from the TD solution", "RMSPBE", curves, last_mark=2 * early),
        Panel("Distance from the true values", "RMSVE", curves),
    ]
    table = {
        f"norm of noise weights, episode {early}": noise,
        f"mean RMSPBE to episode {early}": early_error,
        "final RMSVE": finals(curves, "RMSVE"),
    }
    claims = []
    for method in penalised:
        claims.append(lower(f"{method} sheds the noise sooner than GTD", noise, [(method, "GTD")]))
        claims.append(_keeps_signal(method, table["final RMSVE"], chain))
    setup = f"The chain with 10 noise features, whose weights start at 1; alpha {alpha}, beta {beta}."
    return Findings("Figure 2: recovering from a bad start", setup, panels, table, claims)


def figure3(runner: Runner) -> Findings:
    fixed = f"alpha {ALPHA}, beta {BETA}"
    trials = {fixed: runner.run(fixed, CHAIN, _methods(PENALISED))}
    chosen_steps = []
    for title, course in ("tuned", CHAIN), ("tuned, no noise", replace(CHAIN, problem=partial(Chain, noise=0))):
        tuned = _tune(runner, course)
        trials[title] = runner.run(title, course, _methods(PENALISED) | tuned)
        chosen_steps.append(f"{title.capitalize()}: {', '.join(_steps_text(*each) for each in tuned.items())}.")

    panels, table, claims = [], {}, []
    for title, curves in trials.items():
        panels.append(Panel(title, "RMSPBE", curves))
        errors = table[f"final RMSPBE, {title}"] = finals(curves, "RMSPBE")
        claims.append(lower(f"The IST methods beat L1TD ({title})", errors, product(IST, ["L1TD"])))
        claims.append(lower(f"LARS-TD is best ({title})", errors, product(["LARS-TD"], ONLINE)))
    setup = f"The chain, eta {ETA}. Each method's best steps follow, as alpha/beta. {' '.join(chosen_steps)}"
    return Findings("Figure 3: the IST methods against L1TD and LARS-TD", setup, panels, table, claims)


def table1(runner: Runner) -> Findings:
    curves = runner.run("timing", CHAIN, _methods(PENALISED))
    milliseconds = {method: 1000 * each.seconds for method, each in curves.items()}
    claim = lower("Every online method is faster than LARS-TD", milliseconds, product(ONLINE, ["LARS-TD"]))
    setup = "Processor time for 2000 episodes of the chain, with the weights read (so LARS-TD solved) every 20."
    return Findings("Table 1: running time", setup, [], {"milliseconds": milliseconds}, [claim])


def figure4(runner: Runner) -> Findings:
    eta = 1.0
    panels, table, claims = [], {}, []
    for title, star in ("no reward", Star), ("with rewards", partial(Star, reward=True)):
        curves = runner.run(title, Course(star, "steps", STAR_MARKS), _methods(ORIGINALS + IST, eta=eta))
        panels.append(Panel(f"Dotted target, {title}", "RMSVE", curves, log_y=False))
        errors = table[f"final RMSVE, {title}"] = finals(curves, "RMSVE")
        claims.append(lower(f"GTD-IST and GTD2-IST beat their originals, {title}", errors, IST_AND_ORIGINAL[:2]))

    bairds = Course(partial(Star, target="solid"), "steps", STAR_MARKS)
    for alpha, beta in (ALPHA, BETA), (0.001, 0.01):
        title = f"solid target, alpha {alpha}, beta {beta}"
        curves = runner.run(title, bairds, _methods(ORIGINALS, alpha, beta))
        panels.append(Panel(title.capitalize(), "RMSPBE", curves))
        table[f"final RMSPBE, solid, alpha {alpha}"] = finals(curves, "RMSPBE")
        claims.append(reduce_error(f"The originals reduce their error, {title}", curves, "RMSPBE"))
    setup = f"The star with 20 noise features. Unless stated: dotted target, alpha {ALPHA}, beta {BETA}, eta {eta:g}."
    return Findings("Figure 4: off-policy learning on the star", setup, panels, table, claims)


def _settings(method: str, alpha: float = ALPHA, beta: float = BETA, eta: float = ETA) -> Settings:
    """Those of the three settings that the method takes."""
    return {
        "algorithm": method.lower(),
        **({"alpha": alpha} if method != "LARS-TD" else {}),
        **({"beta": beta} if method in ORIGINALS + IST else {}),
        **({"eta": eta} if method in PENALISED else {}),
    }


def _methods(
    methods: tuple[str, ...], alpha: float = ALPHA, beta: float = BETA, eta: float = ETA
) -> dict[str, Settings]:
    return {method: _settings(method, alpha, beta, eta) for method in methods}


def _tune(runner: Runner, course: Course) -> dict[str, Settings]:
    """For each online method, the steps of the grid with the lowest mean final RMSPBE."""
    grid = {
        (method, alpha, beta): _settings(method, alpha, beta)
        for method in ONLINE
        for alpha, beta in product(TUNING_ALPHAS, TUNING_BETAS if method in IST else [BETA])
    }
    curves = runner.run("tuning", replace(course, marks=course.marks[-1:]), grid)
    best_first = sorted(grid, key=lambda key: curves[key].final("RMSPBE").mean())
    return {method: next(grid[key] for key in best_first if key[0] == method) for method in ONLINE}


def _steps_text(method: str, settings: Settings) -> str:
    return f"{method} " + "/".join(str(settings[step]) for step in ("alpha", "beta") if step in settings)


def _is_sparse(kept: Row) -> Claim:
    noise, sparsest = Chain().noise, min(IST, key=lambda method: kept[method].mean())
    count = float(kept[sparsest].mean())
    evidence = f"the sparsest, {sparsest}, leaves {figure(count)} of {noise} non-zero"
    return Claim(f"An IST method sets most noise weights to zero, at beta {BETA}", count < noise / 2, evidence)


def _keeps_signal(method: str, rmsve: Row, chain: Chain) -> Claim:
    """Whether the method's error is nearer to the TD solution's than to that of weights that are all zero."""
    error, solved, erased = float(rmsve[method].mean()), chain.rmsve(chain.td_solution), chain.rmsve(0 * chain.theta0)
    evidence = f"RMSVE {figure(error)}; the TD solution has {figure(solved)}, and zero weights {figure(erased)}"
    return Claim(f"{method} keeps the real features", error < (solved + erased) / 2, evidence)
