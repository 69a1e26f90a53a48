"""Yao, Bhatnagar, Szepesvari, "Temporal Difference Learning by Direct Preconditioning": the methods of its Table 1."""

from functools import partial
from itertools import product

import numpy as np

from tdserve.experiments.findings import Findings, Panel, Row, finals, lower, reduce_error
from tdserve.experiments.runs import Course, Runner, Settings
from tdserve_client.simulators import Boyan, Chain, Star

ON_RESIDUAL = "LSTD", "iLSTD", "LSPE"
ON_UPDATE = "NTD", "TD", "FPKF"
NTD_FORMS: dict[str, Settings] = {"NTD": {"algorithm": "ntd"}, "literal NTD": {"algorithm": "ntd", "safeguard": False}}
MARKS = [round(mark) for mark in np.geomspace(10, 10_000, 31)]
TABULATED_MARKS = 100, 1000, 10_000
STAR_STEPS = 50_000


def comparison(runner: Runner) -> Findings:
    methods = {method: {"algorithm": method.lower()} for method in ON_RESIDUAL + ON_UPDATE} | NTD_FORMS
    table: dict[str, Row] = {}
    panels, claims = [], []
    for title, problem, measure in ("Boyan's chain", Boyan, "RMSVE"), ("noisy chain", Chain, "RMSPBE"):
        curves = runner.run(title, Course(problem, "steps", MARKS), methods)
        panels.append(Panel(title, measure, curves, log_x=True))
        for mark in TABULATED_MARKS:
            table[f"{measure}, {title}, {mark:,} steps"] = {
                name: each.at(measure, mark) for name, each in curves.items()
            }
        errors = finals(curves, measure)
        claims += [
            lower(f"NTD beats TD and FPKF ({title})", errors, product(["NTD"], ["TD", "FPKF"])),
            lower(
                f"Preconditioning the residual beats preconditioning the update ({title})",
                errors,
                product(ON_RESIDUAL, ON_UPDATE),
            ),
        ]

    bairds = Course(partial(Star, target="solid"), "steps", [0, STAR_STEPS])
    curves = runner.run("solid star", bairds, NTD_FORMS)
    table[f"RMSVE, solid star, {STAR_STEPS:,} steps"] = finals(curves, "RMSVE")
    for form in NTD_FORMS:
        claims.append(reduce_error(f"Off-policy, {form} reduces its error", {form: curves[form]}, "RMSVE"))
    setup = "Default settings; literal NTD has no safeguard. The paper has no results, so these claims are not its own."
    return Findings("Six ways to precondition TD", setup, panels, table, claims)
