"""A journal record of a state replays to the streams that the live session had."""

from tdserve.learning.model.model import Model
from tdserve.learning.model.streams import FRESH, MAX_STREAMS
from tdserve.learning.settings.resolved import ResolvedSettings
from tdserve.store import records
from tdserve.wire import messages


def test_a_stream_that_is_forgotten_and_begun_again_within_one_commit():
    model = Model(ResolvedSettings({"algorithm": "td", "features": 2, "gamma": 0.9, "alpha": 0.1, "trace_decay": 0.5}))
    for number in range(MAX_STREAMS):
        model.streams.advance(f"old-{number}", FRESH, [1, 2, 3])
    checkpoint = records.checkpoint(model)
    batch = messages.from_transitions([messages.Transition(1.0, [1, 0], [0, 1])], model.plan.layout, messages.ONE)
    lessons = [records.LearnedBatch(stream, [7], batch) for stream in ("new", "old-0", "new")]
    for lesson in lessons:
        model.learn(lesson.batch, lesson.stream, lesson.digests)
    replayed = records.replay([checkpoint, records.outcome(model, lessons)])
    assert replayed.streams.get("old-0").next_seq == 1
    assert records.checkpoint(replayed) == records.checkpoint(model)
