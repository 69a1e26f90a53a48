"""A journal record of a state replays to the streams that the live session had."""

from tdserve.learning import kinds
from tdserve.learning.model.arrays import zeros
from tdserve.learning.model.streams import MAX_STREAMS
from tdserve.store import records
from tdserve_client import inputs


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
