"""A journal replays to what the live session had."""

import asyncio
from contextlib import nullcontext

import numpy as np
import pytest
from msgspec.structs import replace

from tdserve.learning import kinds
from tdserve.learning.model.arrays import zeros
from tdserve.learning.model.streams import MAX_STREAMS
from tdserve.sessions.calls import Call
from tdserve.sessions.directory import Directory
from tdserve.sessions.limits import Limits
from tdserve.sessions.stored import Stored
from tdserve.store import records
from tdserve.store.store import open_store
from tdserve_client import InvalidInput, inputs

SETTINGS = {"algorithm": "lstd", "features": 300, "gamma": 0.9}


def test_a_stream_that_is_forgotten_and_begun_again_within_one_commit():
    model = kinds.build(
        kinds.resolve({"algorithm": "td", "features": 2, "gamma": 0.9, "alpha": 0.1, "trace_decay": 0.5})
    )
    for number in range(MAX_STREAMS):
        model.streams.advance(f"old-{number}", zeros(model.settings.stream_arrays), [1, 2, 3])
    checkpoint = records.checkpoint(model)
    batch = inputs.transition(model.settings.spec, [1, 0], 1.0, [0, 1])
    lessons = [records.LearnedBatch(stream, [7], batch) for stream in ("new", "old-0", "new")]
    for lesson in lessons:
        model.learn(lesson.batch, lesson.stream, lesson.digests)
    replayed = records.replay([checkpoint, records.outcome(model, lessons)])
    assert replayed.streams.get("old-0").next_seq == 1
    assert records.checkpoint(replayed) == records.checkpoint(model)


def test_a_next_row_that_is_the_following_row_is_stored_once():
    model, rows = kinds.build(kinds.resolve(SETTINGS)), np.random.default_rng(0).normal(size=(201, 300))
    following = rows[1:].copy()
    following[[0, 77, 199], 5] = -0.0
    batch = inputs.transitions(model.settings.spec, rows[:-1], np.ones(200), following)
    checkpoint, record = records.checkpoint(model), records.batches([records.LearnedBatch("one", [], batch)])
    model.learn(batch, "one")
    assert len(record) < 0.55 * batch.nbytes
    assert records.checkpoint(records.replay([checkpoint, record])) == records.checkpoint(model)


def test_batches_that_are_written_while_they_are_learned_count_only_once_committed(tmp_path):
    settings, rows = kinds.resolve(SETTINGS), np.random.default_rng(0).normal(size=(101, 300))
    good = inputs.transitions(settings.spec, rows[:-1], np.ones(100), rows[1:])
    short, bad = good.part(0, 1, 300), replace(good, outcomes=np.full_like(good.outcomes, np.nan))

    async def run():
        directory = Directory(open_store(str(tmp_path / "tdserve.db"), False), Limits(2**30))
        session = directory["name"]
        await session.create(Call(lambda: True), settings)

        async def reloaded():
            return (await Stored.load(directory.node, "name", await directory.store.look("name"))).model

        for group in ([good], [good, good, short], [bad], [good, bad, good], [good, bad], [short, good], [short]):
            steps = session.stored.steps
            for batch in group:
                with pytest.raises(InvalidInput) if batch is bad else nullcontext():
                    await session.stored.learn(batch, "one", [], False, 0)
            assert (await reloaded()).steps == steps
            await session.stored.commit(lambda: None)
            assert records.checkpoint(await reloaded()) == records.checkpoint(session.stored.model)
        await directory.store.close()

    asyncio.run(run())


def test_a_listing_shows_the_journals_steps_of_a_session_that_is_being_loaded(tmp_path):
    settings = kinds.resolve(SETTINGS)

    async def run():
        store = open_store(str(tmp_path / "tdserve.db"), False)
        session = Directory(store, Limits(2**30))["name"]
        await session.create(Call(lambda: True), settings)
        batch = inputs.transition(settings.spec, np.ones(300), 1.0, np.ones(300))
        await session.stored.learn(batch, "one", [], False, 0)
        await session.stored.commit(lambda: None)
        restarted = Directory(store, Limits(2**30))
        loading = asyncio.create_task(restarted["name"].check_exists())
        await asyncio.sleep(0)
        assert restarted["name"].is_busy and not restarted["name"].stored
        assert (await restarted.page("", 10, False))["sessions"][0]["steps"] == 1
        await loading
        await store.close()

    asyncio.run(run())
