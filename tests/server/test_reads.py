"""Weights, state, predictions, history, and the pages that describe the server."""

import numpy as np
import pytest

from tdserve import Learner
from tests.server.common import (
    PLAIN,
    STEP,
    TILED,
    Session,
    as_columns,
    assert_agrees,
    assert_close,
    assert_refused,
    connect,
    metrics,
    raw,
    read_frame,
    send_frame,
    teach,
    walk,
)

THETA = [0.5, 0.0, -3.0, 0.0, 2.0]
KNOWN = PLAIN | {"features": 5, "theta0": THETA}
ALGORITHMS = "td gtd gtd2 tdc gtd-ist gtd2-ist tdc-ist ntd l1td lars-td td-ist lstd lspe ilstd fpkf tdc-rda tdrc etd"
ALGORITHMS = [*ALGORITHMS.split(), "true-online-td", "auto"]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({}, {"indices": [0, 2, 4], "values": [0.5, -3, 2]}),
        ({"top": 2}, {"indices": [2, 4], "values": [-3, 2]}),
        ({"top": 99}, {"indices": [2, 4, 0], "values": [-3, 2, 0.5]}),
        ({"top": 0}, {"indices": [], "values": []}),
        ({"min_abs": 2}, {"indices": [2, 4], "values": [-3, 2]}),
        ({"min_abs": 2.5, "top": 2}, {"indices": [2], "values": [-3]}),
        ({"dense": "true"}, {"theta": THETA}),
    ],
)
def test_weights(server, query, expected):
    assert Session(server, **KNOWN).get("weights", **query) == {"steps": 0, "features": 5, "nonzero": 3, **expected}


def test_weights_carry_their_names(server):
    session = Session(server, **KNOWN | {"features": ["bias", "b", "<température>", "d", "e"]})
    assert session.get("weights")["names"] == ["bias", "<température>", "e"]
    assert session.get("weights", top=2)["names"] == ["<température>", "e"]


@pytest.mark.parametrize("query", [{"top": -1}, {"top": "x"}, {"min_abs": -1}, {"min_abs": "nan"}, {"dense": "maybe"}])
def test_bad_options_are_named(server, query):
    assert_refused(Session(server, **KNOWN).call("GET", "weights", **query), 422, field=next(iter(query)))


def test_predict(server):
    session = Session(server, **KNOWN)
    before, rows = session.everything(), [[1, 0, 1, 0, 0], [0, 0, 0, 9, 2], [0] * 5]
    for row in (rows[0], [rows[0]], [[x] for x in rows[0]], {"indices": [2, 0]}):
        assert session.ok("POST", "predict", {"phi": row}) == {"value": -2.5}
    csr = {"indptr": [0, 2, 4, 4], "indices": [0, 2, 3, 4], "values": [1, 1, 9, 2]}
    for table in (rows, csr, [{"indices": [0, 2]}, rows[1], {"indices": []}], raw(rows)):
        answer = session.ok("POST", "predict", {"columns": {"phi": table}}, binary=isinstance(table, bytes))
        assert answer == {"values": [-2.5, 4, 0]}
    assert session.ok("POST", "predict", {"columns": {"phi": rows[0]}}) == {"values": [-2.5]}
    assert session.ok("POST", "predict", {"columns": {"phi": []}}) == {"values": []}
    assert session.everything() == before


@pytest.mark.parametrize(
    ("query", "field"),
    [
        ({}, "phi"),
        ({"phi": [1, 2]}, "phi"),
        ({"phi": {"indices": [5]}}, "phi.indices[0]"),
        ({"phi": [0, 0, 1e60, 0, 0]}, "phi[2]"),
        ({"obs": [1]}, "obs"),
        ({"phi": THETA, "reward": 1}, "reward"),
        ({"columns": {"phi": [THETA, [1]]}}, "columns.phi[1]"),
        ({"columns": {"phi": {"indptr": [0, 1, 2], "indices": [0, -1]}}}, "columns.phi[1].indices[0]"),
    ],
)
def test_a_bad_query_is_refused_by_field(server, query, field):
    assert_refused(Session(server, **KNOWN).call("POST", "predict", query), 422, field=field)


def test_with_index_base_1_indices_are_taken_and_given_from_1(server):
    session = Session(server, **PLAIN, index_base=1)
    session.learn({"phi": {"indices": [3, 1], "values": [2, 1]}, "reward": 1, "terminated": True})
    session.learn({"columns": {"phi": {"indptr": [0, 1], "indices": [2]}, "reward": [0], "terminated": [1]}})
    weights = session.get("weights")
    assert (weights["indices"], weights["values"], weights["index_base"]) == ([1, 3], [0.1, 0.2], 1)
    assert session.ok("POST", "predict", {"phi": {"indices": [3]}}) == {"value": 0.2}
    assert_refused(session.call("POST", "predict", {"phi": {"indices": [0]}}), 422, hint="index_base")


@pytest.mark.parametrize(
    ("algorithm", "own"), [("td", set()), ("gtd", {"u"}), ("gtd2", {"w"}), ("tdc", {"w"}), ("ntd", {"a_inverse"})]
)
def test_state_has_the_papers_names(server, algorithm, own):
    session = Session(server, algorithm=algorithm, features=3, gamma=0.9)
    session.learn(STEP)
    assert session.get("state").keys() == {"steps", "theta", *own}


def test_ntds_matrix_has_the_papers_sign(server):
    session = Session(server, **PLAIN | {"algorithm": "ntd", "beta": 0.1, "ridge": 2, "safeguard": False})
    session.learn(STEP)
    phi, phi_next = np.array(STEP["phi"]), np.array(STEP["phi_next"])
    matrix = 0.9 * -2 * np.eye(3) - 0.1 * np.outer(phi, phi - 0.9 * phi_next)
    assert_close(session.get("state")["a_inverse"], np.linalg.inv(matrix))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_splitting_transport_and_reads_in_between_change_nothing(server, algorithm):
    settings = {"algorithm": algorithm, "features": 3, "gamma": 0.9}
    settings |= {"alpha": 0.05} if algorithm == "true-online-td" else {}
    session, learner = Session(server, **settings), Learner(**settings)
    transitions = walk(np.random.default_rng(1), 200)
    session.send(transitions[:40], "socket msgpack")
    for start in range(40, 200, 40):
        session.get("weights")
        session.ok("POST", "predict", {"phi": [1, 1, 1]})
        session.learn({"columns": as_columns(transitions[start : start + 40])})
    learner.learn_many(**as_columns(transitions))
    assert_agrees(session, learner)


def test_an_encoders_session_takes_observations_and_counts_clipping(server):
    session, learner = Session(server, **TILED), Learner(**TILED)
    transitions = [*walk(np.random.default_rng(2), 30, 1, "obs"), {"obs": 7, "reward": 1, "terminated": True}]
    session.learn(transitions)
    teach(learner, transitions)
    assert_agrees(session, learner)
    assert session.get()["diagnostics"]["clipped"] == 1
    assert_close(session.ok("POST", "predict", {"obs": [0.3]}), {"value": learner.predict([0.3])})
    assert session.get("weights")["names"] == learner.weights().names
    assert_refused(session.call("POST", "transitions", STEP), 422, field="phi", hint="obs")


def test_history_stays_bounded_and_covers_the_whole_run(server):
    session, random = Session(server, **PLAIN), np.random.default_rng(3)
    rows = random.random((100_001, 3))
    session.learn({"columns": {"phi": raw(rows[:-1]), "reward": raw(rows[1:, 0]), "phi_next": raw(rows[1:])}}, True)
    steps = [point["steps"] for point in session.get("history")["points"]]
    assert 32 <= len(steps) <= 128 and steps == sorted(set(steps))
    assert steps[0] < 10_000 and 90_000 < steps[-1] <= 100_000


def test_every_algorithm_is_listed_with_defaults_that_it_takes(server):
    listed = server.http.get("/v1/algorithms").json()["algorithms"]
    assert {entry["name"] for entry in listed} >= set(ALGORITHMS)
    for entry in listed:
        assert entry["summary"] and entry["cost"] and entry["citation"]
        required = {"alpha": 0.1} if entry["name"] == "true-online-td" else {}
        Session(server, algorithm=entry["name"], features=2, gamma=0.9, **entry["settings"] | required)


def as_shown(document):
    """The operations in the order of the docs page, which groups them by tag."""
    groups = {tag["name"]: [] for tag in document.get("tags", ())}
    for template, operations in document["paths"].items():
        for method, operation in operations.items():
            groups.setdefault(operation.get("tags", ["default"])[0], []).append((template, method, operation))
    return [shown for group in groups.values() for shown in group]


def test_the_examples_of_the_docs_page_work_from_top_to_bottom(on_sqlite):
    assert "/openapi.json" in on_sqlite.http.get("/docs").text
    tried, snapshot = set(), None
    for template, method, operation in as_shown(on_sqlite.http.get("/openapi.json").json()):
        named = {p["name"]: p["examples"] for p in operation.get("parameters", ()) if p["in"] == "path"}
        path = template.format(**{name: next(iter(shown.values()))["value"] for name, shown in named.items()})
        if method == "put" and path.endswith("/snapshot"):
            on_sqlite.http.put(path, content=snapshot, params={"replace": True}).raise_for_status()
            continue
        form = operation.get("requestBody", {}).get("content", {}).get("application/json")
        for number, example in enumerate(form["examples"].values() if form else [{"value": None}]):
            other = f"-{number}" if method == "put" and number else ""  # other settings need another name
            response = on_sqlite.http.request(method, path + other, json=example["value"])
            assert response.is_success, (method, path, response.text)
            snapshot = response.content
        tried.add(path.rpartition("/")[2])
    assert tried >= {"transitions", "predict", "weights", "state", "history", "reset", "snapshot", "algorithms"}


def test_metrics_count_what_happened(small):
    session, before = Session(small, **PLAIN), metrics(small)
    session.send([{"transitions": [STEP] * 3, "seq": 0}] * 2 + [STEP | {"phi": [1]}], "socket json")
    after = metrics(small)
    grown = {"transitions_total": 3, "messages_total": 3, "duplicates_total": 1}
    for series, growth in (grown | {'refusals_total{code="wrong_length"}': 1}).items():
        assert after[f"tdserve_{series}"] - before.get(f"tdserve_{series}", 0) == growth


def test_metrics_have_a_bounded_number_of_series(small):
    counts = []
    for _ in range(2):
        for _ in range(30):
            session = Session(small, **PLAIN)
            session.send([STEP | {"stream": session.name}, {session.name: 1}])
            session.call("GET", session.name)
        counts.append(len(metrics(small)))
    assert counts[0] == counts[1] < 100


@pytest.mark.parametrize("binary", [False, True])
def test_a_question_on_the_socket_is_answered_in_its_turn(server, binary):
    session = Session(server, algorithm="td", features=2, gamma=0.9, alpha=0.5)
    step, question = {"phi": [1, 0], "reward": 1, "terminated": True}, {"predict": {"phi": [2, 0]}}
    faulty = [
        {"predict": {"phi": [1]}},
        {"predict": {"phi": {"indices": [-1]}}},
        question | {"seq": 0},
        question | step,
    ]
    sent = [question, step | {"seq": 0}, question, *faulty, step | {"seq": 1}, question]
    with connect(server.socket_url(session.name)) as connection:
        for message in sent:
            send_frame(connection, message, binary)
        answers = [read_frame(connection, binary) for _ in sent]
    assert [answers[n] for n in (0, 2, -1)] == [
        {"applied": 0, "steps": steps, "value": value} for steps, value in enumerate((0, 1, 1.5))
    ]
    assert [answer["field"] for answer in answers[3:7]] == ["predict.phi", "predict.phi.indices[0]", "seq", "phi"]
