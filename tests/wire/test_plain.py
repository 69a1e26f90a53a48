"""The fast path reads a message exactly as the general one does, or leaves it alone."""

import json
import random
from decimal import Decimal

import numpy as np
import pytest

from tdserve.sessions.messages import Lesson
from tdserve.wire import decimals, decoding, forms, plain
from tdserve_client.batch import TERMINATED, InputSpec
from tests.server.common import encode, raw

SPEC = InputSpec(3, 0.9)


def parsed(number):
    taken = decimals.take_rows([f'{{"phi": [{number}]}}'.encode()], 1)
    return taken and taken[1].item()


@pytest.mark.parametrize("form", ["%r", "%.17g", "%.6g", "%.3f", "%.12E", "%d"])
def test_decimals_are_rounded_as_python_rounds_them(form):
    chance = np.random.default_rng(0)
    sizes = (-3, 12) if form[-1] in "fd" else (-50, 14)
    numbers = chance.normal(size=(200, 100)) * 10 ** chance.uniform(*sizes, (200, 100))
    left = 0
    for row in numbers.tolist():
        texts = [form % number for number in row]
        if taken := decimals.take_rows([f"[{', '.join(texts)}]".encode()], len(row)):
            assert taken[1].tolist() == [list(map(float, texts))]
        left += taken is None
    assert left <= 1


def test_decimals_close_to_halfway_between_two_floats():
    chance, read = np.random.default_rng(0), 0
    for number in (chance.uniform(1, 10, 3000) * 10.0 ** chance.integers(-20, 20, 3000)).tolist():
        text = f"{(Decimal(number) + Decimal(np.nextafter(number, np.inf))) / 2:.17e}"
        assert parsed(text) in (None, float(text))
        read += parsed(text) is not None
    assert read > 2000
    assert (parsed(2**53 + 1), parsed("1e23"), parsed("1.5e49")) == (None, None, 1.5e49)  # the first two are ties


@pytest.mark.parametrize(
    "text",
    [
        "01",
        "-",
        "+1",
        ".5",
        "1.",
        "1.e3",
        "1e",
        "1e+",
        "--1",
        "1 2",
        "1,",
        ",1",
        "0x1",
        "NaN",
        "1\0",
        "\f1",
        "[1]",
        "1]]",
    ],
)
def test_what_is_no_json_number_is_never_read_as_one(text):
    assert plain.lessons([f'{{"observe": [{text}], "reward": 1}}'.encode()], False, InputSpec(1, 0.9)) is None


@pytest.mark.parametrize("text", ["1e999", "1e-400", "1" * 19, "0." + "1" * 30, "1e" + "9" * 30])
def test_extreme_numbers_are_left_to_the_general_parser(text):
    assert parsed(text) is None


def message(chance, binary, observed, seq):
    def row():
        numbers = [chance.choice([0, 1, -2.5, 1e-7, chance.gauss()]) for _ in range(3)]
        typed = {"dtype": "float32", "data": raw(numbers, "<f4")}
        return (typed if seq % 60 > 45 else raw(numbers)) if binary else numbers

    fields = {"observe": row()} if observed else {"phi": row(), "phi_next": row()}
    fields |= {"reward": chance.gauss(), "stream": "s[1]", "seq": seq}
    for name, value in (("rho", 0.5), ("gamma", 1), ("terminated", True), ("truncated", 1)):
        if chance.random() < 0.2:
            fields[name] = value
    if "terminated" in fields and chance.random() < 0.5:
        fields.pop("phi_next", None)
    if seq % 4 == 0:
        fields = dict(chance.sample(list(fields.items()), len(fields)))
    body = bytearray(encode(fields, True) if binary else json.dumps(fields, indent=chance.choice([None, 1])).encode())
    if chance.random() < 0.3:
        start = chance.randrange(len(body))
        body[start : start + chance.randrange(2)] = [chance.choice(b'[]{}",:\\\0 -.e019\xc0\x90')]
    return bytes(body)


def contents(lesson):
    batch = lesson.batch
    following = [] if batch.observed else batch.phi_next.values.reshape(-1, 3)[batch.outcomes[:, TERMINATED] == 0]
    return batch.observed, batch.phi.values, np.ravel(following), batch.outcomes.ravel()


@pytest.mark.parametrize("observed", [False, True])
@pytest.mark.parametrize("binary", [False, True])
def test_plain_messages_and_nearly_plain_ones(binary, observed):
    chance, read = random.Random(0), 0
    for seq in range(1500):
        bodies = [message(chance, binary, observed, seq + n) for n in range(1 + seq % 3)]
        lone = len(bodies) == 1 and seq % 2
        if lone and seq % 4 == 1 and not binary:
            bodies[0] += b" " * 2000  # long JSON is read in another way
        lessons = [plain.lone_lesson(bodies[0], binary, SPEC)] if lone else plain.lessons(bodies, binary, SPEC)
        if lessons in (None, [None]):
            continue
        read += 1
        general = [forms.alone(forms.opened(decoding.decode(2**20, body, binary), binary), SPEC) for body in bodies]
        for lesson in lessons:
            own, general = general[: lesson.messages], general[lesson.messages :]
            assert all(isinstance(one, Lesson) and one.stream == lesson.stream for one in own)
            assert [one.seq for one in own] == [lesson.seq + n for n in range(lesson.messages)]
            for found, *expected in zip(contents(lesson), *map(contents, own), strict=True):
                np.testing.assert_array_equal(found, np.hstack(expected))
        assert not general
    assert 600 < read < 1400
