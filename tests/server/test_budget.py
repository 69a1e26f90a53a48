"""Messages, replies and solves share one budget, and heavy sessions hold no light work up."""

import asyncio
import select
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np
import psutil
from hypothesis import given
from hypothesis import strategies as st

from tdserve.learning import kinds
from tdserve.sessions.budget import SMALL, Budget, Stage
from tdserve.sessions.calls import Call
from tdserve.sessions.directory import Directory
from tdserve.sessions.limits import Limits
from tdserve.sessions.pace import Pace
from tdserve.sessions.reads import Reply
from tdserve.store.store import open_store
from tdserve.wire.messages import decode_messages
from tdserve_client.errors import TdserveError
from tests.server.common import (
    MSGPACK,
    PLAIN,
    STEP,
    Session,
    encode,
    metrics,
    one_hot_columns,
    raw,
    start_request,
    wait_until,
)

MIB = 2**20
sizes = st.integers(0, 200).map(lambda n: n * MIB // 2)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.tuples(sizes, sizes, sizes), st.integers(0, 3)), max_size=30))
def test_any_work_ends_within_the_budget_and_one_claim_a_lane(jobs):
    async def run():
        budget, turns, held = Budget(64 * MIB), {name: asyncio.Lock() for name in "abc"}, set()

        async def job(name, needs, pauses):
            async with budget.claim(Stage.MESSAGE, name, needs[0]) as message:
                held.add(message)
                async with budget.claim(Stage.REPLY, name, needs[1]) as reply:
                    held.add(reply)
                    async with turns[name], budget.claim(Stage.WORK, name, needs[2]) as work:
                        held.add(work)
                        largest = {claim.lane: claim.nbytes for claim in sorted(held, key=lambda claim: claim.nbytes)}
                        assert budget.used <= budget.total + sum(largest.values())
                        for _ in range(pauses):
                            await asyncio.sleep(0)

        await asyncio.wait_for(asyncio.gather(*(job(*one) for one in jobs)), 5)
        assert budget.used == budget.waiting == 0

    asyncio.run(run())


def test_a_busy_session_leaves_room_for_others_and_small_work_passes_large():
    async def run():
        budget = Budget(100 * MIB)
        busy = [budget.claim(Stage.MESSAGE, "busy", 10 * MIB) for _ in range(20)]
        others = [budget.claim(Stage.MESSAGE, f"other-{n}", 10 * MIB) for n in range(6)]
        assert [sum(claim.granted.done() for claim in claims) for claims in (busy, others)] == [5, 5]
        assert all(budget.claim(Stage.MESSAGE, "light", size).granted.done() for size in (SMALL, SMALL, MIB))
        others[0].release(), others[1].release()
        assert others[5].granted.done() and not busy[5].granted.done()

    asyncio.run(run())


def test_work_is_quick_only_once_timed_as_such_and_never_in_a_session_that_may_solve_for_long():
    small, solving = Pace(Budget(0), "small", 0, 1000), Pace(Budget(0), "solving", 100 * MIB, 1000)
    assert not small.is_quick(100)
    for pace in [small, solving] * 50:
        pace.time(100, len, "")
    assert small.is_quick(100) and not small.is_quick(10**12) and not solving.is_quick(100)
    small.time(100, sum, range(10**7))
    assert not small.is_quick(100)


def test_identical_reads_are_computed_once_and_abandoned_ones_never():
    made = []

    async def run():
        directory = Directory(open_store("memory", False), Limits(2**30))
        session = directory["name"]
        await session.create(Call(lambda: True), kinds.resolve(PLAIN))

        async def read(key, is_waiting):
            async def prepare(_):
                return Reply(lambda: made.append(key) or key, MIB, MIB)

            async with session.read(key, prepare, lambda: is_waiting) as body:
                return body

        reads = [read(b"a", False), read(b"a", True), read(b"gone", False), read(b"b", True), read(b"a", True)]
        answers = await asyncio.gather(*reads, return_exceptions=True)
        assert isinstance(answers.pop(2), TdserveError) and answers == [b"a", b"a", b"b", b"a"]
        assert await read(b"a", True) == b"a" and directory.budget.used == 0

    asyncio.run(run())
    assert made == [b"a", b"b", b"a"]


def test_the_longest_messages_are_decoded_in_turn_and_shorter_ones_do_not_wait_for_them():
    decoding, may_end = [], threading.Event()

    def decode_slowly(bodies, spec):
        (later,) = decode_messages(MIB, bodies, spec)
        return [lambda: decoding.append(spec) or (may_end.wait(30) and later())]

    async def run():
        directory = Directory(open_store("memory", False), Limits(2**30))
        for name in "abc":
            await directory[name].create(Call(lambda: True), kinds.resolve(PLAIN))

        def learn(name, size, decode):
            return asyncio.create_task(directory[name].learn([(encode([STEP]).ljust(size), False)], decode, None))

        heavy = learn("a", 2 * MIB, decode_slowly), learn("b", 16 * MIB, decode_slowly)
        for steps, size in enumerate((MIB // 8, MIB), 1):
            assert (await learn("c", size, partial(decode_messages, MIB)))[0].steps == steps
        await asyncio.to_thread(wait_until, lambda: decoding)
        assert len(decoding) == 1 and not any(task.done() for task in heavy)
        may_end.set()
        assert [answer.steps for (answer,) in await asyncio.gather(*heavy)] == [1, 1]

    asyncio.run(run())


def test_unread_replies_are_bounded_and_time_out(impatient):
    session = Session(impatient, **PLAIN | {"features": 2**20})
    process = psutil.Process(impatient.process.pid)
    size, before = len(session.snapshot()), process.memory_info().rss
    with ExitStack() as opened:
        for n in range(400 * MIB // size):
            opened.enter_context(start_request(impatient, "GET", f"{session.path}/snapshot?copy={n}", {}))
        wait_until(lambda: metrics(impatient)["tdserve_budget_waiting"])
        assert session.learn({"phi": {"indices": [1]}, "reward": 1, "terminated": True})["steps"] == 1
        waiting = metrics(impatient)["tdserve_budget_waiting"]
        wait_until(lambda: metrics(impatient)["tdserve_budget_waiting"] < waiting)
        assert process.memory_info().rss - before < 250 * MIB
    wait_until(lambda: metrics(impatient)["tdserve_budget_bytes"] == 0)


def test_heavy_sessions_and_their_queues_hold_no_light_work_or_other_upload_up(on_sqlite):
    """The heavy work would take minutes, so any answer at all shows that it was not waited for."""
    slow, work = (
        {"algorithm": "ilstd", "features": 512, "gamma": 0.9, "updates_per_step": 4096},
        one_hot_columns(10**5, 512),
    )
    heavy, idle = [Session(on_sqlite, **slow) for _ in range(20)], Session(on_sqlite, **PLAIN | {"features": 512})
    rows = raw(np.zeros((600, 512)))
    large = encode({"columns": {"phi": rows, "reward": raw(np.ones(600)), "phi_next": rows}}, True)

    def post(session, body):
        return start_request(
            on_sqlite, "POST", f"{session.path}/transitions", MSGPACK | {"content-length": len(body)}, body
        )

    with ExitStack() as opened, ThreadPoolExecutor() as threads:
        try:
            waiting = [opened.enter_context(post(session, encode(work, True))) for session in heavy]
            waiting += map(opened.enter_context, threads.map(post, heavy[:1] * 6, [large] * 6))
            assert idle.learn(large, binary=True)["steps"] == 600
            new = Session(on_sqlite, features=3, gamma=0.9)
            assert new.learn(STEP)["steps"] == new.get("weights")["steps"] == 1
            assert len(on_sqlite.http.get("/v1/sessions").json()["sessions"]) == 22
            assert not select.select(waiting, [], [], 0)[0]
        finally:
            on_sqlite.kill()
            on_sqlite.start()
