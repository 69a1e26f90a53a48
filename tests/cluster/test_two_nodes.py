"""With no proxy to keep a session on one node, the database alone must keep it right."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tdserve import Learner
from tdserve_client import Client
from tests.cluster.work import AUTHORIZATION, SETTINGS, TOKEN, assert_holds, learned_in_process, transitions

VECTOR, TRACE, MATRIX = SETTINGS


def create(node, name, settings):
    assert node.http.put(f"/v1/sessions/{name}", json=settings).status_code == 201


def send(node, name, transition, **numbering):
    return node.http.post(f"/v1/sessions/{name}/transitions", json=transition | numbering)


def send_all(node, name, sent):
    for seq, transition in enumerate(sent):
        assert send(node, name, transition, seq=seq).json()["applied"] == 1


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: settings["algorithm"])
def test_nodes_taking_turns_give_an_unbroken_runs_weights(nodes, name, settings):
    create(nodes[0], name, settings)
    sent = transitions(40)
    for seq, transition in enumerate(sent):
        assert send(nodes[seq % 2], name, transition, seq=seq).json()["steps"] == seq + 1
    for node in nodes:
        assert_holds(node, name, learned_in_process(settings, sent))


def read(node, name, route):
    path = f"/v1/sessions/{name}{route}"
    response = node.http.post(path, json={"phi": [1] * 6}) if route == "/predict" else node.http.get(path)
    return response.raise_for_status()


@pytest.mark.parametrize("route", ["", "/weights", "/state", "/history", "/predict"])
def test_no_read_is_stale(nodes, name, route):
    reader, writer = nodes
    create(reader, name, TRACE)
    for transition in transitions(3):
        before = read(reader, name, route).json()
        send(writer, name, transition).raise_for_status()
        after = read(reader, name, route).json()
        assert before != after == read(writer, name, route).json()


def test_a_snapshot_is_not_stale(nodes, name, tmp_path):
    create(nodes[0], name, TRACE)
    send_all(nodes[1], name, transitions(3))
    (tmp_path / "session.npz").write_bytes(read(nodes[0], name, "/snapshot").content)
    assert Learner.load(tmp_path / "session.npz").steps == 3


def test_a_patch_and_a_reset_reach_the_other_node(nodes, name):
    first, second = nodes
    create(first, name, TRACE)
    learner = Learner(**TRACE)
    before, after = transitions(2)
    send(first, name, before).raise_for_status()
    learner.learn(**before)
    second.http.patch(f"/v1/sessions/{name}", json={"alpha": 0.2}).raise_for_status()
    learner.update(alpha=0.2)
    send(first, name, after).raise_for_status()
    learner.learn(**after)
    assert_holds(second, name, learner)

    first.http.post(f"/v1/sessions/{name}/reset").raise_for_status()
    learner.reset()
    assert_holds(second, name, learner)


def test_a_resend_to_the_other_node_is_a_duplicate(nodes, name):
    create(nodes[0], name, TRACE)
    sent = transitions(6)
    for seq, transition in enumerate(sent):
        assert send(nodes[seq % 2], name, transition, seq=seq).json()["applied"] == 1
        resent = send(nodes[1 - seq % 2], name, transition, seq=seq).json()
        assert resent == {"applied": 0, "duplicate": True, "steps": seq + 1}
    assert_holds(nodes[1], name, learned_in_process(TRACE, sent))


def test_a_stale_node_answers_by_the_stored_sequence(nodes, name):
    stale, current = nodes
    create(stale, name, TRACE)
    sent = transitions(4)
    send_all(stale, name, sent[:1])
    send(current, name, sent[1], seq=1).raise_for_status()
    assert send(stale, name, sent[0], seq=0).json() == {"applied": 0, "duplicate": True, "steps": 2}
    send(current, name, sent[2], seq=2).raise_for_status()
    refusal = send(stale, name, sent[3], seq=9).json()
    assert (refusal["code"], refusal["expected"]) == ("sequence", 3)


def test_an_open_socket_carries_on_after_the_other_node_wrote(nodes, name):
    create(nodes[0], name, TRACE)
    sent = transitions(10)
    with connect(nodes[0].socket_url(name), additional_headers=AUTHORIZATION) as socket:
        for seq in range(0, len(sent), 2):
            socket.send(json.dumps(sent[seq] | {"seq": seq}))
            assert json.loads(socket.recv(30))["steps"] == seq + 1
            send(nodes[1], name, sent[seq + 1], seq=seq + 1).raise_for_status()
    assert_holds(nodes[0], name, learned_in_process(TRACE, sent))


def test_with_both_nodes_written_at_once_exactly_the_answered_messages_are_stored(nodes, name):
    create(nodes[0], name, TRACE)

    def write(seed):
        responses = [(send(nodes[seed % 2], name, transition), transition) for transition in transitions(40, seed)]
        assert {response.status_code for response, _ in responses} <= {200, 503}
        return [(response.json()["steps"], transition) for response, transition in responses if response.is_success]

    with ThreadPoolExecutor(4) as threads:
        by_writer = list(threads.map(write, range(4)))
    assert all(by_writer)
    answered = [answer for answers in by_writer for answer in answers]
    order, sent = zip(*sorted(answered, key=lambda answer: answer[0]), strict=True)
    assert order == tuple(range(1, len(answered) + 1))
    for node in nodes:
        assert_holds(node, name, learned_in_process(TRACE, sent))


def test_clients_streaming_to_both_nodes_at_once_lose_and_repeat_nothing(nodes, name):
    settings = MATRIX | {"trace_decay": 0}  # sums, so the order does not matter
    create(nodes[0], name, settings)
    parts = [transitions(400, seed) for seed in range(2)]

    def stream_to(node, sent):
        with Client(node.url, TOKEN, message_size=512) as client, client.session(name).stream() as stream:
            for transition in sent:
                stream.send(**transition)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(stream_to, nodes, parts))
    assert_holds(nodes[0], name, learned_in_process(settings, parts[0] + parts[1]))


def test_of_two_nodes_creating_one_name_at_once_one_wins(nodes, name):
    def put(node, settings, path):
        return node.http.put(path, json=settings).status_code

    with ThreadPoolExecutor(2) as threads:
        for attempt in range(10):
            assert sorted(threads.map(put, nodes, SETTINGS, [f"/v1/sessions/{name}-{attempt}"] * 2)) == [201, 409]


def test_a_session_deleted_on_one_node_is_gone_on_the_other(nodes, name):
    holder, other = nodes
    path = f"/v1/sessions/{name}"
    for request in [
        lambda: holder.http.get(path),
        lambda: holder.http.delete(path),
        lambda: send(holder, name, *transitions(1)),
    ]:
        create(holder, name, TRACE)
        assert other.http.delete(path).status_code == 204
        assert request().status_code == 404


def replace_behind_the_back_of(holder, other, name, settings):
    """Leave `holder` with a copy of the earlier session, whose epoch a naive count would give to the new one too."""
    create(holder, name, TRACE)
    send_all(holder, name, transitions(3))
    assert other.http.delete(f"/v1/sessions/{name}").status_code == 204
    create(other, name, settings)


@pytest.mark.parametrize("settings", [TRACE, MATRIX], ids=["same settings", "other settings"])
class TestASessionMadeAgain:
    def test_is_read_as_new(self, nodes, name, settings):
        replace_behind_the_back_of(*nodes, name, settings)
        assert_holds(nodes[0], name, Learner(**settings))

    def test_is_joined_by_its_new_settings(self, nodes, name, settings):
        replace_behind_the_back_of(*nodes, name, settings)
        joined = nodes[0].http.put(f"/v1/sessions/{name}", json=settings)
        assert (joined.status_code, joined.json()["steps"]) == (200, 0)

    def test_has_no_duplicates_from_its_earlier_self(self, nodes, name, settings):
        replace_behind_the_back_of(*nodes, name, settings)
        sent = transitions(3)[:2]
        send_all(nodes[0], name, sent)
        assert_holds(nodes[1], name, learned_in_process(settings, sent))

    def test_does_not_continue_its_earlier_streams(self, nodes, name, settings):
        replace_behind_the_back_of(*nodes, name, settings)
        refusal = send(nodes[0], name, *transitions(1), seq=3).json()
        assert (refusal["code"], refusal["expected"]) == ("sequence", 0)


def test_a_session_made_again_is_checked_against_its_new_size(nodes, name):
    replace_behind_the_back_of(*nodes, name, TRACE | {"features": 2})
    assert send(nodes[0], name, {"phi": [1, 0], "reward": 1, "terminated": True}).json()["steps"] == 1


def test_a_socket_to_a_deleted_session_does_not_feed_its_successor(nodes, name):
    holder, other = nodes
    create(holder, name, TRACE)
    with connect(holder.socket_url(name), additional_headers=AUTHORIZATION) as socket:
        other.http.delete(f"/v1/sessions/{name}").raise_for_status()
        create(other, name, TRACE)
        with pytest.raises(ConnectionClosed) as closed:
            for transition in transitions(2):  # a refusal may come before the close
                socket.send(json.dumps(transition))
                assert "applied" not in json.loads(socket.recv(30))
    assert closed.value.rcvd.code == 4404
    assert_holds(other, name, Learner(**TRACE))


def test_every_node_lists_every_session(nodes, name):
    steps = {f"{name}-{count}": count for count in range(5)}
    for member, count in steps.items():
        create(nodes[count % 2], member, VECTOR)
        send_all(nodes[count % 2], member, transitions(count))
    nodes[0].http.delete(f"/v1/sessions/{name}-3").raise_for_status()
    del steps[f"{name}-3"]
    for node in nodes:
        with Client(node.url, TOKEN) as client:
            listed = client.sessions(page_size=3)
        assert {found["name"]: found["steps"] for found in listed if found["name"].startswith(name)} == steps
