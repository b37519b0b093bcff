"""The memory plan of plain C: small, and never at the cost of a bit."""

import checks
import keras
import numpy as np
import pytest
import zoo
from c_cases import assert_exact, exported, low_bits, wake_word_network
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from keras import layers as L

import keras_qdq as qdq
from keras_qdq._formats import pack_codes, unpack_codes


@pytest.mark.parametrize("bits", range(2, 8))
def test_codes_are_packed_without_gaps(bits):
    codes = np.random.default_rng(0).integers(-(2 ** (bits - 1)), 2 ** (bits - 1), 37, np.int8)
    number = sum(int(code) % 2**bits << bits * n for n, code in enumerate(codes))
    assert pack_codes(codes, bits) == number.to_bytes(-(-37 * bits // 8), "little")
    packed = np.frombuffer(pack_codes(codes, bits), np.uint8)
    np.testing.assert_array_equal(unpack_codes(packed, bits, 37), codes)


@pytest.mark.parametrize("bits", [2, 3, 7])
def test_weights_and_activations_take_just_their_bits(bits, tmp_path):
    model = checks.chain((8,), L.Dense(2048, name="wide"), L.Dense(2048 // 64, name="narrow"))
    q, report = exported(model, checks.normal(4, 8), tmp_path, low_bits(bits))
    narrow = next(layer for layer in report.layers if layer.name == "narrow")
    assert 0 < narrow.flash_bytes - 2048 * 32 * bits / 8 < 520
    assert report.size_bytes == report.flash_bytes > sum(own.flash_bytes for own in report.layers)
    assert qdq.report(q).rows[-1].size_bytes == 2048 * 32 * bits / 8 + 32 * 8
    wide = next(layer for layer in report.layers if layer.name == "wide")
    assert 0 < wide.arena_bytes - 2048 * bits / 8 < 400


def test_elementwise_layers_work_in_place(tmp_path):
    steps = [L.Activation("tanh"), L.Activation("gelu"), L.Activation("sigmoid"), L.Softmax(1)]
    model, x = checks.chain((2, 2000), *steps), checks.normal(4, 2, 2000)
    q, report = exported(model, x, tmp_path)
    assert report.arena_bytes == 4000
    assert_exact(q, report, x)


def test_convolutions_take_the_place_of_their_inputs(tmp_path):
    """The softmax needs the last feature map whole, and hardly any more memory is taken."""
    layers, x = [L.Conv2D(16, 3, padding="same") for _ in range(3)], checks.normal(2, 32, 32, 16)
    model = checks.chain((32, 32, 16), *layers, L.Softmax(axis=1))
    q, report = exported(model, x, tmp_path)
    assert report.arena_bytes < 1.25 * x[0].size
    assert max(layer.arena_bytes for layer in report.layers) <= report.arena_bytes
    assert_exact(q, report, x)


@pytest.mark.parametrize(
    ("shape", "layers"),
    [
        ((4000, 1), lambda: [L.Conv1D(32, 9), L.GlobalAveragePooling1D(), L.Dense(2)]),
        ((4000, 1), lambda: [L.Conv1D(30, 9), L.GlobalMaxPooling1D(), L.Dense(2)]),
        ((96, 96, 1), lambda: [L.Conv2D(8, 3), L.Conv2D(5, 1, activation="softmax")]),
    ],
    ids=["average", "maximum", "softmax"],
)
def test_a_head_takes_its_feature_map_in_strips(shape, layers, tmp_path):
    x = checks.normal(2, *shape)
    q, report = exported(zoo.randomize(checks.chain(shape, *layers())), x, tmp_path)
    assert report.arena_bytes < 4000
    assert_exact(q, report, x)


@pytest.mark.slow
def test_the_wake_word_network_and_its_input_take_under_40_percent_of_micros_arena(tmp_path):
    model, x = wake_word_network(), checks.normal(2, 96, 96, 3)
    q, report = exported(model, x, tmp_path)
    assert_exact(q, report, x)
    qdq.set_target(q, "micro")
    micro = qdq.export(q, tmp_path / "net.tflite", max_error=np.inf).board_arena_bytes["cmsis-nn"]
    assert report.arena_bytes + x[0].size <= 0.4 * micro


def _residual(x, n):
    return L.ReLU()(x + L.Conv2D(x.shape[-1], 3, padding="same")(L.Conv2D(n, 1)(x)))


def _two_branches(x, n):
    return L.Conv2D(n, 3, 2, "same")(x) + L.Conv2D(n, 1)(L.MaxPooling2D(2, padding="same")(x))


BLOCKS = {
    "conv": lambda x, n: L.Conv2D(n, (3, 2), padding="same", activation="relu")(x),
    "strided": lambda x, n: L.Conv2D(n, 1 + n % 4, 2, "same")(x),
    "dilated": lambda x, n: L.DepthwiseConv2D(3, padding="same", dilation_rate=1 + n % 2)(x),
    "depthwise": lambda x, n: L.DepthwiseConv2D(2 + n % 4, 1 + n % 2, "same")(x),
    "dense": lambda x, n: L.Dense(n, "hard_swish")(x),
    "pool": lambda x, n: L.AveragePooling2D(3, 1 + n % 2, "same")(x),
    "residual": _residual,
    "branches": _two_branches,
    "gate": lambda x, n: (
        x * L.Dense(x.shape[-1], "sigmoid")(L.GlobalMaxPooling2D(keepdims=True)(x))
    ),
    "mean": lambda x, n: x - L.GlobalAveragePooling2D(keepdims=True)(x),
    "softmax": lambda x, n: L.Softmax()(x),
    "upsampled": lambda x, n: L.UpSampling2D((1, 2), interpolation=["nearest", "bilinear"][n % 2])(
        x
    ),
    "joined": lambda x, n: L.Concatenate()([x, L.Conv2D(n, 1)(x)]),
    "reshaped": lambda x, n: L.Reshape((x.shape[2], x.shape[1], -1))(x),
    "enlarged": lambda x, n: L.Conv2DTranspose(n, 3, (2, 1), "same")(x),
}
WIDTHS = ["int8", "w4a8", "w8a16", "w4a4", low_bits(2), low_bits(3), low_bits(7, 5)]
BLOCK = st.tuples(st.sampled_from(list(BLOCKS)), st.integers(1, 40), st.sampled_from(WIDTHS))


def random_network(shape, blocks):
    """Returns a model with a rule for each block. A block with 13 channels is an output too."""
    y = x = keras.Input(shape)
    outputs, rules = [], []
    for number, (kind, channels, scheme) in enumerate(blocks):
        inner = keras.Input(y.shape[1:])
        y = keras.Model(inner, BLOCKS[kind](inner, channels), name=f"block{number}")(y)
        rules.append(qdq.Rule(f"block{number}", scheme))
        outputs += [y] * (channels == 13 or number == len(blocks) - 1)
    return zoo.randomize(keras.Model(x, outputs)), rules


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*[rR]ule")
@settings(max_examples=10, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.tuples(*[st.integers(9, 30)] * 2, st.integers(1, 9)), st.lists(BLOCK, min_size=3, max_size=7)
)
def test_random_networks_are_exact_in_their_plans(tmp_path, shape, blocks):
    (model, rules), x = random_network(shape, blocks), checks.normal(2, *shape)
    assert_exact(*exported(model, x, tmp_path, rules=rules), x)
