"""`tdserve simulate`: feed a session from a bundled simulator."""

import json
import math
import time
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from tdserve.cli.terminal import AsJson, Url, interrupt_on_termination, print_json, progress_bar
from tdserve_client.errors import TdserveError

if TYPE_CHECKING:
    from tdserve_client import Client, Session
    from tdserve_client.simulators import Simulator

Problem = Literal["chain", "star", "boyan"]
Target = Literal["dotted", "solid"]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="A setting, such as alpha=0.01. Repeatable.")
]

DEFAULT_STEPS = {"chain": 62_000, "star": 50_000, "boyan": 16_000}
ENDLESS_RATE = 1000  # transitions a second
MOST_ROUNDS, LOG_EVERY = 100, 10  # a run is cut into rounds; a log gets a line every so many seconds


def simulate(
    problem: Annotated[Problem, typer.Argument(help="The simulator.")],
    url: Url = None,
    session: Annotated[str | None, typer.Option(help="The session.  [default: the simulator's name]")] = None,
    algorithm: Annotated[str | None, typer.Option(help="The algorithm.  [default: auto]")] = None,
    assignments: Assignments = None,
    steps: Annotated[int | None, typer.Option(min=0, help="How many transitions; 0 runs until stopped.")] = None,
    rate: Annotated[
        int | None, typer.Option(min=1, help=f"Transitions a second.  [default: no limit; {ENDLESS_RATE} if endless]")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same transitions.")] = 0,
    noise: Annotated[int | None, typer.Option(min=0, max=2**20, help="How many noise features.")] = None,
    target: Annotated[Target | None, typer.Option(help="The star's target policy.  [default: dotted]")] = None,
    reward: Annotated[bool, typer.Option("--reward", help="Reward the star, so that state s is worth s.")] = False,
    transport: Annotated[Literal["ws", "http"], typer.Option(help="A WebSocket, or POST requests.")] = "ws",
    retry_for: Annotated[
        int | None, typer.Option(min=0, help="Seconds to wait for the server.  [default: 30; no limit if endless]")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Feed a session from a simulator, and show its error against the true values."""
    from tdserve_client import Client, simulators

    if problem != "star" and (target or reward):
        raise typer.BadParameter("only the star has it", param_hint="--target" if target else "--reward")
    settings = dict(map(parse_assignment, assignments or [])) | ({"algorithm": algorithm} if algorithm else {})
    given: dict[str, Any] = {"noise": noise, "target": target, "reward": reward or None}
    problems = {"chain": simulators.Chain, "star": simulators.Star, "boyan": simulators.Boyan}
    simulator = problems[problem](seed, **{name: value for name, value in given.items() if value is not None})
    if fixed := settings.keys() & {"features", "gamma", "encoder", "predictions", "signals"}:
        raise typer.BadParameter(f"{min(fixed)} is the simulator's to choose", param_hint="--set")
    steps = DEFAULT_STEPS[problem] if steps is None else steps
    patience = retry_for if retry_for is not None else 30 if steps else math.inf

    interrupt_on_termination()
    with Client(url, retry_for=patience, transport=transport) as client:
        with progress_bar() as progress:
            progress.add_task(f"Waiting for {client.url}", total=None, note="")
            joined = _create_or_join(client, session or problem, simulator, settings)
        try:
            feed(simulator, joined, steps, rate or (None if steps else ENDLESS_RATE))
        except KeyboardInterrupt:
            if steps:
                raise
            return  # the only way for an endless run to end
        _report(simulator, joined, as_json)


def feed(simulator: "Simulator", session: "Session", steps: int, rate: int | None = None) -> None:
    """Send `steps` transitions, or with 0 never stop, while showing the progress and the error."""
    from tdserve.cli.comparison import errors

    round_steps = math.ceil(rate / 10) if rate else max(steps // MOST_ROUNDS, 1000)
    with progress_bar() as progress:
        task = progress.add_task(session.name, total=steps or None, note="")
        done, due = 0, time.monotonic()
        next_note = due + 0.2
        while not steps or done < steps:
            for columns in simulator.chunks(min(round_steps, steps - done) if steps else round_steps):
                done += session.learn_many(**columns).applied
                progress.update(task, completed=done)
            now = time.monotonic()
            if now >= next_note and (progress.console.is_terminal or not steps):
                rmsve = errors(simulator, session.weights().to_dense())["rmsve"]
                note = f"{done:,} steps, RMSVE {rmsve:.4g}, {session.status}"
                progress.update(task, note=note)
                if not progress.console.is_terminal:
                    progress.console.print(f"{session.name}: {note}")
                # Reading the weights may take a solve, which should not crowd out the learning.
                next_note = now + max(0.2 if progress.console.is_terminal else LOG_EVERY, 10 * (time.monotonic() - now))
            if rate:
                due = max(due + round_steps / rate, now)
                time.sleep(due - now)


def parse_assignment(assignment: str) -> tuple[str, Any]:
    name, equals, text = (part.strip() for part in assignment.partition("="))
    if not (name and equals and text):
        raise typer.BadParameter(f"{assignment[:40]!r} is not of the form NAME=VALUE", param_hint="--set")
    for parse in json.loads, float:  # JSON has no ".01"
        try:
            return name, parse(text)
        except (ValueError, RecursionError):
            continue
    return name, text


def _create_or_join(client: "Client", name: str, simulator: "Simulator", settings: dict[str, Any]) -> "Session":
    """Without settings of its own, a run may feed any session that has its features and discount."""
    try:
        return client.session(name, **(simulator.settings | settings))
    except TdserveError as error:
        if error.status != 409:
            raise
        existing = client.session(name)
        if not (settings or existing.config.keys() & {"predictions", "signals", "encoder"}):
            shape = existing.weights(top=1).features, existing.config["gamma"]
            if shape == (len(simulator.feature_names), simulator.gamma):
                return existing
        error.detail += " (--session)"
        raise


def _report(simulator: "Simulator", session: "Session", as_json: bool) -> None:
    from tdserve.cli.comparison import errors, print_comparison

    described = session.describe()
    if as_json:
        measured = errors(simulator, session.weights().to_dense())
        print_json(described | {name: value if math.isfinite(value) else None for name, value in measured.items()})
    else:
        print(f"{session.name}: {described['steps']:,} steps\n")
        print_comparison(simulator, {described["config"]["algorithm"]: session})
