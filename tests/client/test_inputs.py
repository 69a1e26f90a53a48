"""The same odd values, by every way in, give the same weights or the same refusal."""

import json
from collections import deque, namedtuple
from datetime import UTC, date, datetime
from decimal import Decimal

import msgspec
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from tdserve import Learner
from tdserve_client import Client, InvalidInput, TdserveError, inputs
from tdserve_client.batch import InputSpec

NAMES = ["speed", "door", "load"]
SETTINGS = {"algorithm": "td", "features": NAMES, "gamma": 0.5, "alpha": 0.5, "theta0": [1, 2, 4]}
STEP = {"phi": [1, 0, 2], "reward": 1, "phi_next": [0, 1, 0]}

# Each spells [1, 0, 2].
ROWS = [
    [1, 0, 2],
    (True, False, Decimal(2)),
    [[1], [0], [2]],
    np.array([1, 0, 2], np.float32),
    np.array([1, 0, 2], object),
    np.array([2.0, 0, 1])[::-1],
    np.ma.array([1, 0, 2]),
    {"load": 2, "speed": 1},
    {"load": 2, "speed": 1, "door": 0},
    {"load": 2, "door": False, "speed": [1]},
    {"indices": [2, 0, 2]},
    {"indices": np.array([0, 2], np.uint8), "values": (1, 2)},
    {"dtype": "float32", "data": np.float32([1, 0, 2]).tobytes()},
    pd.Series({"load": 2, "door": False, "speed": 1.0}),
    pd.Series([1, 0, 2], dtype="Int64"),
    pd.DataFrame({"load": [2.0], "door": [False], "speed": [1]}),
    namedtuple("Row", "load door speed")(2, 0, 1),
    namedtuple("Row", "speed open load")(1, 0, 2),
    sparse.dok_array(np.array([[1, 0, 2]])),
]
BAD_ROWS = [
    (np.ma.masked_values([1, -9999, 2], -9999), "not_finite"),
    (pd.Series([1, None, 2], dtype="Int64"), "not_finite"),
    (pd.Series([True, None, False], dtype="boolean"), "not_finite"),
    ([1, np.inf, 2], "not_finite"),
    ([1, 10**60, 2], "out_of_range"),
    ([1, None, 2], "wrong_type"),
    ([1, "0", 2], "wrong_type"),
    ("102", "wrong_type"),
    (np.array([1, 0, 2j]), "wrong_type"),
    (list(np.array([1, 0, 2j])), "wrong_type"),
    ((1.0, 0, np.complex64(2j)), "wrong_type"),
    ({"speed": 1, "door": 0, "load": np.complex128(2j)}, "wrong_type"),
    ({"indices": [2], "values": [np.complex128(2j)]}, "wrong_type"),
    (sparse.csr_array(np.array([[1, 0, 2j]])), "wrong_type"),
    ([1, 0, np.timedelta64(2, "ns")], "wrong_type"),
    ([np.str_("1"), 0, 2], "wrong_type"),
    ({"indices": [True, False, True]}, "wrong_type"),
    ({"indices": np.array([True, False, True])}, "wrong_type"),
    ({"indices": np.ma.masked_values([0, 2], 2)}, "bad_index"),
    ({"indices": [3]}, "bad_index"),
    ({"indices": [0.5]}, "bad_index"),
    ({"sped": 1}, "unknown_field"),
    (pd.Series({"speed": 1, "door": 0, "weight": 2}), "unknown_field"),
    (pd.DataFrame({"speed": [1], "load": [2]}), "missing_field"),
    (pd.DataFrame([[1, 0, 2]], columns=["speed", "speed", "load"]), "wrong_shape"),
    (namedtuple("Row", "load open speed")(2, 0, 1), "unknown_field"),
    (pd.concat({"now": pd.DataFrame({"load": [2], "door": [0], "speed": [1]})}, axis=1), "unknown_field"),
    (pd.Series({"load": 2, "door": 0, "speed": 1}).to_frame(), "wrong_shape"),
    ([1, 0], "wrong_length"),
    ([[1, 0, 2], [1, 0, 2]], "wrong_shape"),
]
NUMBERS = [0, 1, 0.5, -1, True, np.False_, np.float32(0.25), [1], np.array(1), np.nan, 1e60, "1", "False", [1, 0]]
NUMBERS += [np.ma.masked, pd.NA, {"a": 1}]


def result(learner, learn):
    learner.reset()
    try:
        learn()
    except TdserveError as error:
        return type(error), error.code, error.field, learner.steps
    return learner.weights().to_dense().round(12).tolist()


@pytest.fixture(scope="module")
def ways(server):
    """Gives what each way in makes of one transition. A message can hold only some values."""

    def post(content, content_type):
        answer = server.http.post(
            "/v1/sessions/odd/transitions", content=content, headers={"content-type": content_type}
        )
        if not answer.is_success:
            error = answer.json() if "json" in content_type else msgspec.msgpack.decode(answer.content)
            raise InvalidInput(error["code"], error["detail"], error.get("field"))

    def send(fields):
        stream.send(**fields)
        stream.flush()

    def results(fields):
        found = [result(learner, lambda: learner.learn(**fields))]
        found += [result(session, lambda: session.learn(**fields)), result(session, lambda: send(fields))]
        if is_plain(fields):
            found.append(result(session, lambda: post(json.dumps(fields), "application/json")))
            if "0" * 60 not in json.dumps(fields):  # MessagePack has no such integer
                found.append(result(session, lambda: post(msgspec.msgpack.encode(fields), "application/msgpack")))
        return found

    with Client(server.url) as client:
        learner, session = Learner(**SETTINGS), client.session("odd", **SETTINGS)
        stream = session.stream()
        yield results


def is_plain(value):
    if type(value) in (dict, list):
        return all(map(is_plain, value.values() if type(value) is dict else value))
    return value is None or type(value) in (int, float, str, bool)


@pytest.mark.parametrize("row", ROWS, ids=range(len(ROWS)))
def test_a_row_in_any_spelling(ways, row):
    td_error = 1 + 0.5 * 2 - 9
    assert {tuple(each) for each in ways(STEP | {"phi": row})} == {(1 + td_error / 2, 2, 4 + td_error)}


@pytest.mark.parametrize(("row", "code"), BAD_ROWS, ids=range(len(BAD_ROWS)))
def test_a_bad_row(ways, row, code):
    ((kind, found, field, steps),) = set(ways(STEP | {"phi_next": row}))
    assert (kind, found, steps) == (InvalidInput, code, 0) and field.startswith("phi_next")


@settings(max_examples=60)
@given(
    st.dictionaries(
        st.sampled_from(["phi", "phi_next"]), st.sampled_from(ROWS + [row for row, _ in BAD_ROWS]), max_size=1
    ),
    st.dictionaries(
        st.sampled_from(["reward", "rho", "gamma", "terminated", "truncated"]), st.sampled_from(NUMBERS), max_size=2
    ),
)
def test_odd_values_give_the_same_weights_or_the_same_refusal(ways, rows, numbers):
    first, *others = ways(STEP | rows | numbers)
    assert others == [first] * len(others)


@pytest.mark.parametrize("flag", ["False", 0.5, np.nan, 2, np.ma.masked], ids=repr)
def test_a_flag_is_true_or_false(ways, flag):
    assert {each[2:] for each in ways(STEP | {"terminated": flag})} == {("terminated", 0)}


def test_tables_go_by_name_whatever_their_columns_hold(client, name):
    rows = np.array([[1.5, 0, 1], [2, 1, 0], [0, 1, 3]])
    frame = pd.DataFrame({"load": pd.array([1, 0, 3], "Int64"), "door": rows[:, 1] > 0, "speed": rows[:, 0]})
    tables = [frame, frame.to_dict("records"), frame.to_dict("list"), pd.DataFrame(rows), tuple(map(tuple, rows))]
    tables += [pd.Series(list(rows)), list(np.ma.array(rows))]
    given = SETTINGS | {"features": pd.Index(NAMES)}
    expected = result(learner := Learner(**given), lambda: learner.learn_many(rows, [1, 2, 3], rows[::-1]))
    for to in learner, client.session(name, **given):
        for table in tables:
            to.reset()
            assert to.predict(table).tolist() == (rows @ [1, 2, 4]).tolist()
            assert result(to, lambda: to.learn_many(table, pd.Series([1, 2, 3]), rows[::-1])) == expected  # noqa: B023
        masked = np.ma.masked_values(rows, 3)
        for table in masked, list(masked), deque(masked):
            assert result(to, lambda: to.learn_many(table, [1, 2, 3], rows))[1:] == ("not_finite", "phi[2][2]", 0)  # noqa: B023


def test_rewards_under_the_predictions_names_go_by_name(client, name):
    given = SETTINGS | {"gamma": 0, "theta0": [0, 0, 0], "predictions": [{"name": "near"}, {"name": "far"}]}
    for to in client.session(name, **given), Learner(**given):
        for reward in {"far": 2, "near": 1}, pd.Series({"far": 2, "near": 1}), pd.Series({"x": 1, "y": 2}):
            assert to.learn([0, 0, 0], reward, terminated=True).td_error.tolist() == [1, 2]
        rewards = pd.DataFrame({"far": [0, 2], "near": [0, 1]})
        assert to.learn_many(np.zeros((2, 3)), rewards, terminated=True).td_error.tolist() == [1, 2]


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("names", [["near"], ["near", "far"]])
def test_names_decide_however_many_rows_and_predictions_there_are(client, name, names, count):
    given = SETTINGS | {"gamma": 0, "theta0": [0, 0, 0], "predictions": [{"name": n, "policy": n} for n in names]}
    rows, own = np.eye(3)[:count], dict(reversed([*zip(names, [2, 4], strict=False)]))
    spelled = [{"reward": [row] * count} for row in (own, pd.Series(own), namedtuple("Rewards", own)(**own))]
    spelled += [{"reward": [1] * count, "rho": rho} for rho in (own, pd.Series(own), own | {"near": [2] * count})]
    for to in client.session(name, **given), Learner(**given):
        for fields in spelled:
            to.reset()
            to.learn_many(rows, terminated=True, **fields)
            assert to.predict(rows).tolist() == [[1, 2][: len(names)]] * count


@pytest.mark.parametrize(
    ("reward", "code"),
    [
        (pd.DataFrame({"far": [2, 2], "naer": [1, 1]}), "unknown_prediction"),
        (pd.DataFrame({"far": [2, 2]}), "unknown_prediction"),
        ([pd.Series({"far": 2, "naer": 1})] * 2, "unknown_prediction"),
        ({"far": [2, 2], "near": [1, 1, 1]}, "wrong_length"),
        ({"far": 2, "near": 1}, "wrong_length"),
        ([[1, 2]], "wrong_length"),
    ],
)
def test_rewards_for_the_predictions_are_never_taken_for_those_of_the_rows(reward, code):
    learner = Learner(**SETTINGS, predictions=[{"name": "near"}, {"name": "far"}])
    with pytest.raises(InvalidInput) as refusal:
        learner.learn_many(np.eye(3)[:2], reward, terminated=True)
    assert refusal.value.code == code


def test_a_tuple_is_one_observation_if_the_encoder_can_read_it(client, name):
    for width, shape in (4, ()), (2, (2,)):
        given = {"algorithm": "td", "gamma": 0, "encoder": [{"type": "raw"}], "features": width, "theta0": [1] * width}
        for to in Learner(**given), client.session(f"{name}-{width}", **given):
            values = to.predict(((1, 2), (3, 4)))
            assert (np.shape(values), np.sum(values)) == (shape, 10)
            assert to.learn(obs=(np.ones(width - 1), 3), reward=0, terminated=True).value == width + 2


@pytest.mark.parametrize(
    "time",
    [
        86400,
        "1970-01-02",
        "1970-01-02T01:00:00+01:00",
        "1970-01-02T00:00:00Z",
        date(1970, 1, 2),
        datetime(1970, 1, 2),
        datetime(1970, 1, 2, tzinfo=UTC),
        np.datetime64("1970-01-02", "ns"),
        pd.Timestamp("1970-01-02T09:00+09:00"),
    ],
    ids=repr,
)
def test_times(time):
    spec = InputSpec(1, 0.0, names=("a",), predictions=1, signals=True)
    assert inputs.observation(spec, 1, time=time).times.tolist() == [86400]
    for column in [time, None], pd.Series([time, None]):
        np.testing.assert_array_equal(inputs.observations(spec, [1, None], time=column).times, [86400, np.nan])
    with pytest.raises(InvalidInput, match="only a session of signals"):
        inputs.observation(InputSpec(1, 0.9), 1, time=time)


@pytest.mark.parametrize("time", ["noon", True, 1.8e12, np.inf, [1, 2]], ids=repr)
def test_what_is_no_time(time):
    with pytest.raises(InvalidInput) as refusal:
        inputs.observation(InputSpec(1, 0.0, names=("a",), signals=True), 1, time=time)
    assert refusal.value.field == "time"


@pytest.mark.parametrize(
    "reading", [[None, 7], (pd.NA, 7), {"b": 7}, {"a": None, "b": 7}, np.ma.masked_equal([0, 7], 0)]
)
def test_a_missing_reading(reading):
    learner = Learner(signals=["a", "b"], horizons=[1])
    np.testing.assert_array_equal(learner.observe(reading).value, [np.nan, 7])
    np.testing.assert_array_equal(learner.observe_many([reading] * 2), [[np.nan, 7]] * 2)


def test_a_small_input_is_never_filled_out_to_a_huge_one():
    many = InputSpec(1, tuple(np.linspace(0, 1, 60_000).tolist()), predictions=60_000)
    step = {"phi": 1, "reward": 1, "phi_next": 1}
    assert inputs.listed(many, [step] * 1000).tables["gamma"].shape == (1, 60_000)
    names = tuple(map(str, range(60_000)))
    assert inputs.observations(InputSpec(60_000, 0.9, names=names), [{"7": 1}] * 1000).nbytes < 60_000
    for convert in (
        lambda: inputs.listed(many, [step] * 1000 + [step | {"gamma": 0.5}]),
        lambda: inputs.observations(InputSpec(60_000, 0.0, names=names, signals=True), [{"7": 1}] * 1000),
    ):
        with pytest.raises(InvalidInput) as refusal:
            convert()
        assert refusal.value.code == "too_large"


def test_raw_rows_of_any_length_need_their_count():
    spec, raw = InputSpec(2, 0.9, row_field="obs", longer_rows=True), np.arange(6.0).tobytes()
    assert inputs.observations(spec, raw, 1, count=2).phi.values.tolist() == [0, 1, 3, 4]
    with pytest.raises(InvalidInput, match="give count"):
        inputs.observations(spec, raw, 1)


def test_a_dicts_keys_name_the_features(client, name):
    given = SETTINGS | {"features": dict.fromkeys(NAMES).keys()}
    assert client.session(name, **given).config == Learner(**given).config


@pytest.mark.parametrize(
    "several",
    [{"reward": [1, 2]}, {"phi": np.ones((2, 3))}, {"phi": {"speed": [1, 2]}}],
    ids=["reward", "table", "names"],
)
def test_several_rows_in_a_call_for_one_are_pointed_to_the_call_for_many(several):
    with pytest.raises(InvalidInput, match="learn_many"):
        Learner(**SETTINGS).learn(**STEP | several)
