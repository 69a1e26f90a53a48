import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError
from scipy.sparse import csr_array

from tdserve import Learner
from tdserve.learning.encoders import Block, Encoder
from tdserve_client.errors import TdserveError

BLOCKS = TypeAdapter(list[Block])
CAR = {"low": [-1.2, -0.07], "high": [0.6, 0.07]}
BOX = {"low": [-1, 0, 10], "high": [1, 5, 20]}
BIAS, RAW = {"type": "bias"}, {"type": "raw"}
EVERY_KIND = [
    BIAS,
    {"type": "tiles", **CAR, "tilings": 3, "tiles": [4, 2]},
    RAW,
    {"type": "fourier", **CAR, "order": 2},
    {"type": "rbf", **CAR, "centers": [3, 1]},
    {"type": "rbf", **CAR, "centers": [[0, 0], [-1, 0.05]], "width": 0.3},
]


def make(*blocks, features=None, index_base=0):
    return Encoder(BLOCKS.validate_python(list(blocks)), features, index_base)


def dense(encoder, obs):
    obs = np.array(obs, float)
    rows, _ = encoder.encode(obs)
    if len(rows.indptr) == 0:
        return rows.values.reshape(len(obs), encoder.features)
    matrix = csr_array((rows.values, rows.indices, rows.indptr), shape=(len(obs), encoder.features))
    matrix.check_format()
    return matrix.toarray()


def sample(bounds, count=200):
    """Observations, and the same scaled to [0, 1]."""
    unit = np.random.default_rng(0).random((count, len(bounds["low"])))
    return bounds["low"] + unit * np.subtract(bounds["high"], bounds["low"]), unit


def test_the_layout_that_stored_sessions_depend_on():
    encoder = make(
        BIAS,
        {"type": "one_hot", "size": [2, 3], "inputs": [3, 2]},
        {"type": "tiles", **CAR, "inputs": [0, 1]},
        {"type": "raw", "inputs": [1, 0]},
        {"type": "fourier", "low": 0, "high": [3, 1], "order": 1, "inputs": [2, 3]},
        {"type": "rbf", "low": 0, "high": [2, 1], "centers": 2, "inputs": [2, 3]},
    )
    rows, clipped = encoder.encode(np.array([[-0.5, 0.01, 1, 1]]))
    assert (encoder.features, encoder.active, encoder.inputs, encoder.exact, clipped) == (529, 20, 4, False, 0)
    assert rows.indptr.tolist() == [0, 20]
    assert rows.indices.tolist() == [0, 5, 27, 91, 155, 227, 291, 355, 419, 483, *range(519, 529)]
    bumps = [0.2792884, 0.7748374, 0.2792884, 0.7748374]
    assert rows.values == pytest.approx([1] * 10 + [0.01, -0.5] + [1, -1, 0.5, -0.5] + bumps)


def test_default_tiles_are_eight_shifted_grids_of_eight_by_eight():
    obs, unit = sample(CAR)
    expected = np.zeros((len(obs), 8, 8, 8))
    for tiling in range(8):
        cells = np.floor(7 * unit + [tiling / 8, 3 * tiling % 8 / 8]).astype(int)
        expected[np.arange(len(obs)), tiling, *cells.T] = 1
    assert np.array_equal(dense(make({"type": "tiles", **CAR}), obs), expected.reshape(len(obs), 512))


def test_whole_numbers_on_tile_edges_each_get_their_own_tile():
    encoder = make({"type": "tiles", "low": 0, "high": 49, "tilings": 1, "tiles": 50})
    assert np.array_equal(dense(encoder, np.arange(50)[:, None]), np.eye(50))


def test_fourier_has_every_frequency_up_to_its_order():
    obs, unit = sample(BOX)
    frequencies = np.array(list(itertools.product(range(4), repeat=3)))
    expected = np.cos(np.pi * unit @ frequencies.T)
    assert dense(make({"type": "fourier", **BOX, "order": 3}), obs) == pytest.approx(expected)


@pytest.mark.parametrize(("width", "sigma"), [(None, [0.35, 0.7, 0.175]), (0.1, 0.1), ([1, 2, 0.2], [1, 2, 0.2])])
def test_rbf_grid(width, sigma):
    obs, unit = sample(BOX)
    centers = np.array(list(itertools.product([0, 0.5, 1], [0.5], np.linspace(0, 1, 5))))
    expected = np.exp(-0.5 * (((unit[:, None] - centers) / sigma) ** 2).sum(axis=2))
    assert dense(make({"type": "rbf", **BOX, "centers": [3, 1, 5], "width": width}), obs) == pytest.approx(expected)


def test_rbf_points_that_form_a_grid_equal_that_grid():
    points = [[x, v] for x in (-1.2, -0.3, 0.6) for v in (-0.07, 0, 0.07)]
    listed, grid = (make({"type": "rbf", **CAR, "centers": centers}) for centers in (points, 3))
    assert dense(listed, sample(CAR)[0]) == pytest.approx(dense(grid, sample(CAR)[0]))
    assert listed.names(range(9)) == grid.names(range(9))


def test_blocks_join_in_order_and_rows_do_not_depend_on_their_batch():
    obs, encoder = sample(CAR, 20)[0], make(*EVERY_KIND)
    joined = np.hstack([dense(make(block | {"inputs": [0, 1]}), obs) for block in EVERY_KIND])
    assert dense(encoder, obs) == pytest.approx(joined)
    assert np.vstack([dense(encoder, [row]) for row in obs]) == pytest.approx(joined)
    assert np.flatnonzero(~encoder.unit_scale()).tolist() == [25, 26]
    assert dense(encoder, np.zeros((0, 2))).shape == (0, encoder.features)


@given(st.lists(st.tuples(*[st.floats(allow_nan=False, allow_infinity=False)] * 2), min_size=1))
def test_any_finite_observation_is_encoded_as_the_nearest_one_in_bounds(obs):
    encoder = make(*(block for block in EVERY_KIND if block is not RAW))
    rows = dense(encoder, obs)
    assert np.array_equal(rows, dense(encoder, np.clip(obs, CAR["low"], CAR["high"])))
    assert np.abs(rows).max() <= 1


def test_a_clipped_observation_counts_once_and_float32_bounds_do_not_count():
    obs = np.array([[0, 0], [9, 9], [0, -0.071], np.float32(CAR["low"]), np.float32(CAR["high"])])
    assert make(*EVERY_KIND).encode(obs)[1] == 2


def test_names():
    encoder = make(*EVERY_KIND, {"type": "one_hot", "size": [2, 3]})
    assert len(set(encoder.names(np.arange(encoder.features)))) == encoder.features
    assert encoder.names([0, 11, 26, 32, 37, 40, 46]) == [
        "bias",
        "tiling 1: obs[0] -0.8 to -0.2, obs[1] -0.07 to 0.07",
        "obs[1]",
        "cosine: obs[0] x1, obs[1] x2",
        "rbf: obs[0] near -0.3, obs[1] near 0",
        "rbf: obs[0] near -1, obs[1] near 0.05",
        "obs[0]=1, obs[1]=2",
    ]


def test_index_base_applies_to_inputs_and_one_hot_values():
    encoder = make({"type": "one_hot", "size": 3, "inputs": 2}, {"type": "raw", "inputs": 1}, index_base=1)
    assert dense(encoder, [[7, 1], [8, 3]]).tolist() == [[1, 0, 0, 7], [0, 0, 1, 8]]
    assert encoder.names([0, 3]) == ["obs[2]=1", "obs[1]"]
    with pytest.raises(TdserveError, match="from 1 to 3"):
        encoder.check(np.array([[7.0, 0]]), "obs[{row}]")
    with pytest.raises(TdserveError, match="no input 0"):
        make({"type": "raw", "inputs": [0]}, index_base=1)


@pytest.mark.parametrize("value", [-1, 4, 0.5, 1e50, -1e-300])
def test_one_hot_refuses_what_is_not_in_its_table(value):
    encoder = make({"type": "one_hot", "size": 4})
    encoder.check(np.array([[0.0], [3.0]]), "obs")
    with pytest.raises(TdserveError) as refusal:
        encoder.check(np.array([[0], [value]], float), "columns.obs[{row}]")
    assert (refusal.value.status, refusal.value.field) == (422, "columns.obs[1]")


@pytest.mark.parametrize(
    ("blocks", "features", "inputs", "exact"),
    [
        ([BIAS], None, 1, False),
        ([BIAS, RAW], 5, 4, True),
        ([RAW, {"type": "tiles", **CAR}], None, 2, True),
        ([{"type": "one_hot", "size": 5}], None, 1, True),
        ([{"type": "one_hot", "size": 5}], 125, 3, True),
        ([{"type": "tiles", "low": 0, "high": 1}], 512, 2, True),
        ([{"type": "tiles", "low": 0, "high": [1, 2, 3]}], None, 3, True),
        ([{"type": "rbf", "low": 0, "high": 1, "centers": [[0, 1, 0]]}], None, 3, True),
        ([{"type": "raw", "inputs": [6, 2]}], None, 7, False),
    ],
)
def test_how_many_inputs_are_read(blocks, features, inputs, exact):
    encoder = make(*blocks, features=features)
    assert (encoder.inputs, encoder.exact) == (inputs, exact)


@pytest.mark.parametrize(
    ("blocks", "features", "field", "words"),
    [
        ([], None, "encoder", "at least one"),
        ([BIAS, RAW], None, "encoder[1].inputs", "give it inputs"),
        ([{"type": "tiles", **CAR}], 500, "features", "makes 512"),
        ([BIAS, {"type": "tiles", "low": 0, "high": [1, 1, np.inf]}], None, "encoder[1].high[2]", "obs[2]"),
        ([{"type": "tiles", "low": [0, -3.4028235e38], "high": 1}], None, "encoder[0].low[1]", "obs[1]"),
        ([{"type": "tiles", "low": np.nan, "high": 1, "inputs": 4}], None, "encoder[0].low[0]", "obs[4]"),
        ([{"type": "fourier", "low": [0, 1], "high": 1, "order": 1}], None, "encoder[0].high[0]", "obs[1]"),
        ([{"type": "tiles", "low": [0, 0], "high": [1, 1, 1]}], None, "encoder[0].high", "length 3"),
        ([{"type": "rbf", **CAR, "centers": [[0, 0], [0]]}], None, "encoder[0].centers[1]", "length 1"),
        ([{"type": "tiles", **CAR}, {"type": "raw", "inputs": 2}], None, "encoder[1].inputs[0]", "no input 2"),
        ([{"type": "tiles", "low": [0] * 8, "high": 1}], None, "encoder[0]", "8 inputs (obs[0]"),
        ([{"type": "fourier", "low": [0] * 9999, "high": 1, "order": 1e300}], None, "encoder[0]", "16777216"),
        ([BIAS, {"type": "one_hot", "size": 2**24}], None, "encoder[1]", "16777216"),
        ([{"type": "one_hot", "size": [1] * 65}], None, "encoder[0]", "64 inputs"),
    ],
)
def test_blocks_that_do_not_fit_are_refused(blocks, features, field, words):
    with pytest.raises(TdserveError) as refusal:
        make(*blocks, features=features)
    assert (refusal.value.status, refusal.value.field) == (422, field)
    assert words in refusal.value.detail


def test_nothing_is_allocated_for_each_feature_before_use():
    tracemalloc.start()
    encoders = [make(RAW, features=2**24), make({"type": "rbf", **CAR, "centers": 4096})]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [encoder.features for encoder in encoders] == [2**24] * 2
    assert peak < 1e6


def test_what_matlab_and_r_write_is_the_same_setting():
    plain = {"type": "tiles", "inputs": [3], "low": [0], "high": [1], "tilings": 4, "tiles": 8}
    written = {"type": ["tiles"], "inputs": 3.0, "low": 0, "high": [[1]], "tilings": [4.0], "tiles": [8]}
    assert BLOCKS.dump_python(BLOCKS.validate_python([written])) == [plain]


def test_settings_survive_json():
    blocks = BLOCKS.validate_python(EVERY_KIND)
    assert BLOCKS.validate_json(BLOCKS.dump_json(blocks)) == blocks


@pytest.mark.parametrize(
    "change",
    [
        {"centers": "8"},
        {"centers": True},
        {"centers": 0},
        {"centers": []},
        {"centers": [0.2, 0.7]},
        {"centers": [[0, np.inf]]},
        {"low": "0"},
        {"low": [0, None]},
        {"high": True},
        {"width": 0},
        {"inputs": []},
        {"inputs": [-1]},
        {"order": 3},
        {"type": "gaussian"},
    ],
)
def test_a_bad_value_gets_one_error(change):
    with pytest.raises(ValidationError) as refusal:
        BLOCKS.validate_python([{"type": "rbf", **CAR, "centers": 8} | change])
    assert refusal.value.error_count() == 1


def test_a_bias_alone_learns_the_mean_return():
    learner = Learner(gamma=0.5, encoder=[BIAS])
    learner.learn_many(obs=np.ones((100, 3)), reward=np.ones(100), obs_next=np.ones((100, 3)))
    assert learner.predict([1, 2, 3]) == pytest.approx(2, abs=0.01)


def test_a_learner_with_an_encoder_equals_one_given_its_features():
    obs, rewards = sample(CAR)[0], np.random.default_rng(1).normal(size=199)
    rows = dense(make(*EVERY_KIND), obs)
    settings = {"gamma": 0.9, "algorithm": "td", "alpha": 0.01}
    encoding, plain = Learner(encoder=EVERY_KIND, **settings), Learner(features=rows.shape[1], **settings)
    encoding.learn_many(obs=obs[:-1], reward=rewards, obs_next=obs[1:])
    plain.learn_many(phi=rows[:-1], reward=rewards, phi_next=rows[1:])
    assert encoding.predict(obs) == pytest.approx(plain.predict(rows))
