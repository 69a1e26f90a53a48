"""A call that changes a session takes effect once, and not after its caller has gone."""

import asyncio

import pytest

from tdserve.store import receipts
from tdserve.store.store import open_store
from tests.server.common import PLAIN, STEP, Session, assert_refused, encode


def keyed(session, key, method, route="", body=None):
    path, content = f"{session.path}/{route}".rstrip("/"), None if body is None else encode(body)
    return session.server.http.request(method, path, content=content, headers={"idempotency-key": key})


def test_a_repeat_changes_nothing_and_gets_the_first_outcome(durable):
    session = Session(durable)
    assert [keyed(session, "me:1", "PUT", body=PLAIN).status_code for _ in range(2)] == [201, 201]
    snapshot = session.snapshot()
    for key, *call in (
        ("me:2", "POST", "reset"),
        ("me:3", "PATCH", "", {"alpha": 0.01}),
        ("me:4", "PUT", "snapshot?replace=true", snapshot),
        ("me:5", "DELETE"),
    ):
        status = keyed(session, key, *call).raise_for_status().status_code
        session.ok("PUT", body=PLAIN)
        session.ok("PATCH", body={"alpha": 0.02})
        session.learn(STEP)
        before = session.get()
        assert keyed(session, key, *call).status_code == status
        assert session.get() == before


def test_a_refusal_is_repeated_though_its_cause_has_gone(durable):
    session = Session(durable)
    assert_refused(keyed(session, "early", "DELETE"), 404)
    session.ok("PUT", body=PLAIN)
    assert_refused(keyed(session, "early", "DELETE"), 404)
    assert session.get()["steps"] == 0


def test_a_later_call_shuts_out_its_senders_earlier_ones_and_no_one_elses(durable):
    session = Session(durable, **PLAIN)
    keyed(session, "me:10", "PATCH", body={"alpha": 0.01}).raise_for_status()
    assert_refused(keyed(session, "me:9", "PATCH", body={"alpha": 0.5}), 409, "superseded")
    assert_refused(keyed(session, "me:10", "PATCH", body={"alpha": 0.5}), 422, "key_reused")
    assert session.get()["config"]["alpha"] == 0.01
    assert keyed(session, "you:9", "PATCH", body={"alpha": 0.5}).json()["config"]["alpha"] == 0.5


@pytest.mark.parametrize("key", ["", "k" * 300, "caf\xe9".encode("latin-1")])
def test_a_bad_key_is_refused(server, key):
    assert_refused(keyed(Session(server, **PLAIN), key, "POST", "reset"), 422, field="Idempotency-Key")


def test_receipts_outlast_the_server_and_only_the_newest_are_kept(tmp_path, monkeypatch):
    async def run():
        store = open_store(str(tmp_path / "tdserve.db"), False)
        for sender in "abcd":
            await store.put_receipt(receipts.Receipt("name", sender, 0, 0, b"true"))
        await store.close()
        store = open_store(str(tmp_path / "tdserve.db"), False)
        await store.prune_receipts()
        return [sender for sender in "abcd" if await store.find_receipt("name", sender)]

    monkeypatch.setattr(receipts, "KEPT", 2)
    assert asyncio.run(run()) == ["c", "d"]
