"""Creating, listing, changing and deleting sessions."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tdserve import Learner
from tests.server.common import (
    PLAIN,
    STEP,
    TRACED,
    Session,
    assert_agrees,
    assert_close,
    assert_refused,
    encode,
    read_frame,
    send_frame,
    teach,
    walk,
)

ROUTES = ["GET ", "PATCH ", "DELETE ", "POST transitions", "POST predict", "POST reset"]
ROUTES += ["GET weights", "GET state", "GET history", "GET snapshot"]


def test_creating_replies_with_the_session_and_what_auto_resolved_to(server):
    session = Session(server)
    created = session.call("PUT", body={"features": 4, "gamma": 0.5})
    described = session.get()
    assert (created.status_code, created.json()) == (201, described)
    assert described.keys() == {"name", "config", "steps", "episodes", "nonzero", "status", "diagnostics"}
    assert [described[key] for key in ("name", "steps", "episodes", "nonzero", "status")] == [
        session.name,
        0,
        0,
        0,
        "new",
    ]
    assert described["config"].items() >= {"algorithm": "blended-lstd", "features": 4, "gamma": 0.5}.items()


def test_the_first_settings_join_and_keep_the_learning_and_a_patch(server):
    session = Session(server, **PLAIN)
    session.learn(STEP)
    patched = session.ok("PATCH", body={"alpha": 0.01})
    for spelling in (PLAIN, PLAIN | {"algorithm": "TD", "index_base": 0, "trace_decay": 0}):
        joined = session.call("PUT", body=spelling)
        assert (joined.status_code, joined.json()) == (200, patched)
    assert (patched["steps"], patched["config"]["alpha"]) == (1, 0.01)


def test_other_settings_conflict_and_are_named(server):
    session = Session(server, **PLAIN)
    before = session.everything()
    error = assert_refused(session.call("PUT", body=PLAIN | {"gamma": 0.5, "features": 4}), 409, "conflict")
    assert "gamma" in error["detail"] and "features" in error["detail"] and "alpha" not in error["detail"]
    assert session.everything() == before


def test_of_many_creating_at_once_one_creates_and_the_rest_join(server):
    session = Session(server)
    with ThreadPoolExecutor(8) as pool:
        statuses = pool.map(lambda _: session.call("PUT", body=PLAIN | {"features": 2**18}).status_code, range(8))
    assert sorted(statuses) == [200] * 7 + [201]
    session.call("DELETE")


def test_settings_as_other_languages_write_them(server):
    boxed = {"algorithm": ["TDC_IST"], "features": [2.0], "gamma": [0.9], "alpha": [0.1], "theta0": [[1], [2]]}
    plain = {"algorithm": "tdc-ist", "features": 2, "gamma": 0.9, "alpha": 0.1, "theta0": [1, 2]}
    expected = Session(server, **plain).get()["config"]
    assert Session(server).ok("PUT", body=b"\xef\xbb\xbf" + encode(boxed))["config"] == expected
    assert Session(server).ok("PUT", body=plain, binary=True)["config"] == expected


@pytest.mark.parametrize(
    ("settings", "field", "hint"),
    [
        ({"features": 3}, "gamma", "required"),
        ({"gamma": 0.9}, "features", "required"),
        (PLAIN | {"gamma": 1.01}, "gamma", ""),
        (PLAIN | {"gamma": "0.9"}, "gamma", ""),
        (PLAIN | {"features": 0}, "features", ""),
        (PLAIN | {"features": 2.5}, "features", ""),
        (PLAIN | {"features": True}, "features", ""),
        (PLAIN | {"features": ["a", "b", "a"]}, "features[2]", ""),
        (PLAIN | {"alpha": -0.1}, "alpha", ""),
        (PLAIN | {"alpha": "fast"}, "alpha", "auto"),
        (PLAIN | {"alpha": {"initial": 0.1, "offset": 10}}, "alpha.power", "required"),
        (PLAIN | {"alpha": {"initial": 0.1, "ofset": 10, "power": 1}}, "alpha.ofset", "offset"),
        (PLAIN | {"trace_decay": 2}, "trace_decay", ""),
        (PLAIN | {"index_base": 2}, "index_base", ""),
        (PLAIN | {"theta0": [1, 2]}, "theta0", "3 features"),
        (PLAIN | {"theta0": [1, 2, 1e60]}, "theta0[2]", "1e50"),
        (PLAIN | {"algorithm": "tdc-its"}, "algorithm", "tdc-ist"),
        (PLAIN | {"gama": 0.9}, "gama", "gamma"),
        (PLAIN | {"lambda": 0.9}, "lambda", "trace_decay"),
        (PLAIN | {"eta": 0.1}, "eta", "l1td"),
        (PLAIN | {"algorithm": "lstd"}, "alpha", "ridge"),
        (PLAIN | {"algorithm": "gtd", "trace_decay": 0.5}, "trace_decay", "gtd2"),
        ([PLAIN], None, "object"),
        (b"features=3&gamma=0.9", None, "URL-encoded"),
    ],
)
def test_bad_settings_are_refused_and_create_nothing(server, settings, field, hint):
    session = Session(server)
    assert_refused(session.call("PUT", body=settings), 422, field=field, hint=hint)
    assert_refused(session.call("GET"), 404)


def test_names(server):
    for name in ("a", "0", "A.b_c-9", "n" * 128, "stream", "transitions"):
        session = Session(server, name, **PLAIN)
        assert session.learn(STEP)["steps"] == 1
        assert session.call("DELETE").status_code == 204
    for name in ("-a", ".a", "_a", "n" * 129, "a%20b", "%C3%A9", "a%00", "a%0A", "%FF"):
        assert_refused(Session(server, name).call("PUT", body=PLAIN), 422, field="name")
        assert_refused(Session(server, name).call("POST", "transitions", STEP), 422, field="name")


def test_pages_cover_every_session_once_in_name_order(durable):
    names = ["0", "A", "B-1", "B.1", "B_1", "a", "a0"]
    described = {name: Session(durable, name, **PLAIN) for name in reversed(names)}
    described["a"].learn(STEP)
    listing = durable.http.get("/v1/sessions").json()
    assert listing == {"sessions": [described[name].get() for name in names], "next": None}
    for limit in (1, 3, 7):
        pages = [durable.http.get("/v1/sessions", params={"limit": limit}).json()]
        while pages[-1]["next"]:
            pages.append(durable.http.get("/v1/sessions", params={"limit": limit, "after": pages[-1]["next"]}).json())
        assert [page["sessions"] for page in pages] == [listing["sessions"][n : n + limit] for n in range(0, 7, limit)]
    for field, value in (("limit", 0), ("limit", "many"), ("limit", 10**30), ("after", "\0")):
        assert_refused(durable.http.get("/v1/sessions", params={field: value}), 422, field=field)


def test_a_patch_holds_from_the_next_transition_on(server):
    session = Session(server, algorithm="td", features=1, gamma=0, alpha=0.5)
    step = {"phi": 1, "reward": 1, "terminated": True}
    session.learn(step)
    assert session.ok("PATCH", body={"alpha": 0.1}) == session.get()
    assert session.get("state")["theta"] == [0.5]
    session.learn(step)
    assert_close(session.get("state")["theta"], [0.55])


def test_a_new_eta_is_not_charged_for_earlier_steps(server):
    session = Session(server, algorithm="l1td", features=2, gamma=0, alpha=0.5, eta=0.1, theta0=[0, 1])
    steps = [{"phi": {"indices": [0]}, "reward": 0, "terminated": True}] * 2
    session.learn(steps)
    session.ok("PATCH", body={"eta": 0.2})
    session.learn(steps)
    assert_close(session.get("state")["theta"], [0, 1 - 2 * 0.05 - 2 * 0.1])


@pytest.mark.parametrize(
    ("changes", "field"),
    [({"gamma": 0.5}, "gamma"), ({"alpha": 0}, "alpha"), ({"eta": 0.1}, "eta"), ({"alhpa": 1}, "alhpa"), ([], None)],
)
def test_a_bad_patch_changes_nothing(server, changes, field):
    session = Session(server, **TRACED)
    session.learn(STEP)
    before = session.everything()
    assert_refused(session.call("PATCH", body=changes and {"beta": 0.01} | changes), 422, field=field)
    assert session.everything() == before


def test_a_reset_forgets_weights_traces_and_the_schedule_but_not_sequence_numbers(server):
    settings = TRACED | {"alpha": {"initial": 0.1, "offset": 5, "power": 1}, "theta0": [1, 2, 3]}
    session, learner = Session(server, **settings), Learner(**settings)
    new, transitions = session.everything(), walk(np.random.default_rng(0), 30)
    session.learn({"transitions": [*transitions, STEP], "seq": 0})
    assert session.ok("POST", "reset") == new[""]
    assert session.everything() == new
    assert session.learn({"transitions": [*transitions, STEP], "seq": 0})["duplicate"]
    session.learn({"transitions": transitions, "seq": 1})
    teach(learner, transitions)
    assert_agrees(session, learner)


def test_a_deleted_session_is_gone_from_every_route_and_its_name_starts_afresh(durable):
    session = Session(durable, **PLAIN)
    session.learn(STEP | {"seq": 0})
    deleted = session.call("DELETE")
    assert (deleted.status_code, deleted.content) == (204, b"")
    for method, route in (line.split(" ") for line in ROUTES):
        body = {"transitions": STEP, "predict": {"phi": [1, 0, 0]}}.get(route, {} if method == "PATCH" else None)
        assert_refused(session.call(method, route, body), 404, "not_found")
    with pytest.raises(InvalidStatus) as refusal:
        session.connect()
    assert refusal.value.response.status_code == 404 and b'"not_found"' in refusal.value.response.body
    again = Session(durable, session.name, **PLAIN | {"features": 1})
    assert again.learn({"phi": 1, "reward": 1, "phi_next": 1, "seq": 0})["steps"] == 1


def test_deleting_closes_that_sessions_sockets_with_a_reason(durable):
    session, other = Session(durable, **PLAIN), Session(durable, **PLAIN)
    with session.connect() as used, session.connect() as idle, other.connect() as bystander:
        send_frame(used, STEP)
        read_frame(used)
        session.call("DELETE")
        for connection in (used, idle):
            with pytest.raises(ConnectionClosed) as closed:
                read_frame(connection)
            assert closed.value.rcvd.code == 4404 and "deleted" in closed.value.rcvd.reason
        send_frame(bystander, STEP)
        assert read_frame(bystander)["steps"] == 1


def test_wrong_routes_and_methods_get_the_short_error(server):
    session = Session(server, **PLAIN)
    assert_refused(server.http.get("/v2/sessions"), 404)
    assert_refused(session.call("GET", "wieghts"), 404)
    assert_refused(server.http.get("/static/%2e%2e/app.py"), 404)
    for method, route in (("GET", "transitions"), ("POST", "weights"), ("POST", "")):
        assert_refused(session.call(method, route), 405)
