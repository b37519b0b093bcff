import checks
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_qdq as qdq
from keras_qdq.layers import FakeQuant
from keras_qdq.ops._library import stock_ops


def uniform(low, high, shape=(512,), seed=0):
    return np.random.default_rng(seed).uniform(low, high, shape).astype("float32")


def seen(*batches, **options):
    layer = FakeQuant(**options)
    for batch in batches:
        layer(np.asarray(batch, "float32"), training=True)
    return layer


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.integers(2, 16), st.booleans(), st.floats(-50, -0.01), st.floats(0.01, 50))
def test_an_asymmetric_layer_equals_tensorflows_fake_quant(bits, narrow, low, high):
    layer = FakeQuant(bits, narrow_range=narrow, initial_range=(low, high))
    x = uniform(2 * low, 2 * high)
    theirs = tf.quantization.fake_quant_with_min_max_vars(x, *layer.range, bits, narrow)
    steps = np.abs(layer(x) - theirs) / layer.scale
    assert steps.numpy().max() < 1.01 and np.mean(steps > 0.1) < 0.01  # They differ at ties.


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("narrow", [True, False])
@pytest.mark.parametrize("round_mode", ["HALF_TO_EVEN", "HALF_UP"])
def test_a_symmetric_layer_equals_v4_on_its_range(signed, narrow, round_mode):
    x, options = uniform(-3, 2), {"narrow_range": narrow, "round_mode": round_mode}
    layer = seen(x / 2, num_bits=5, symmetric=True, signed=signed, **options)
    theirs = tf.quantization.quantize_and_dequantize_v2(
        x, *layer.range, signed_input=signed, num_bits=5, range_given=True, **options
    )
    np.testing.assert_array_equal(layer(x), theirs)
    assert layer.zero_point == 0


@pytest.mark.parametrize("size", [0.01, 100])
def test_the_range_starts_from_the_data(size):
    layer = seen(*(uniform(-size, size, seed=seed) for seed in range(3)))
    np.testing.assert_allclose(layer.range, (-size, size), rtol=0.02)


def test_it_passes_input_through_until_it_has_seen_data():
    layer, x = FakeQuant(2), uniform(-1, 1)
    np.testing.assert_array_equal(layer(x), x)
    assert layer.scale == 0
    assert len(np.unique(layer(x, training=True))) == 4


def test_the_observers_follow_their_formulas():
    batches = [0, 10], [0, 20], [0, 5]
    assert float(seen(*batches, momentum=0.75).range[1]) == pytest.approx(0.75 * 12.5 + 0.25 * 5)
    assert float(seen(*batches, observer="minmax").range[1]) == pytest.approx(20)


def test_a_one_sided_range_holds_zero():
    layer = seen(uniform(1, 3))
    y = layer(np.float32([0, 3])).numpy()
    assert y[0] == 0 and y[1] == pytest.approx(3, abs=0.02)


def test_nan_and_inf_show_in_the_output_and_stay_out_of_the_range():
    layer = seen([-1, 1])
    y = layer(np.float32([np.nan, np.inf, -1, 1]), training=True)
    assert np.isnan(y[0]) and np.isfinite(y[1:]).all()
    for batch in ([np.nan], [], [-1, 1]):
        layer(np.float32(batch), training=True)
    np.testing.assert_allclose(layer.range, (-1, 1), atol=0.01)


def test_a_dead_channel_has_a_positive_scale_and_comes_back_at_once():
    layer = seen([[0, 1]], axis=-1)
    assert np.all(layer.scale > 0)
    layer(np.float32([[1e-3, 1]]), training=True)
    np.testing.assert_allclose(layer.range[1], [1e-3, 1], rtol=1e-5)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_each_channel_has_its_own_range(axis):
    sizes = np.float32([1e-3, 1, 1e3])
    x = np.moveaxis(uniform(-1, 1, (40, 40, 3)) * sizes, -1, axis)
    np.testing.assert_allclose(seen(x, axis=axis).range[1], sizes, rtol=0.01)


def test_the_range_moves_only_in_training_and_only_until_frozen():
    layer = seen([0, 1])
    step = tf.function(lambda x: layer(x, training=True))
    step(tf.constant([0.0, 2.0]))
    before, weights = np.asarray(layer.range), len(layer.weights)
    layer(np.float32([0, 9]))
    layer.freeze()
    step(tf.constant([0.0, 9.0]))
    assert layer.frozen and len(layer.weights) == weights
    layer.unfreeze()
    layer.trainable = False
    layer(np.float32([0, 9]), training=True)
    checks.assert_same_bits(np.asarray(layer.range), before)
    layer.trainable = True
    step(tf.constant([0.0, 9.0]))
    assert not layer.frozen and layer.range[1] > before[1]
    assert step.experimental_get_tracing_count() == 1


def test_every_path_rounds_every_half_step_alike():
    layer = FakeQuant(initial_range=(-1.3, 2.9))
    halves = (np.arange(-80, 175, dtype="float32") + 0.5) * layer.scale.numpy()
    x = tf.constant(np.concatenate([halves, np.nextafter(halves, 9), np.nextafter(halves, -9)]))
    with stock_ops():
        portable = layer(x)
    for y in (portable, tf.function(layer)(x), tf.function(layer, jit_compile=True)(x)):
        np.testing.assert_array_equal(np.rint(y / layer.scale), np.rint(layer(x) / layer.scale))


@pytest.mark.parametrize("axis", [None, 0])
def test_the_gradient_is_the_mask_in_every_mode(axis):
    layer = FakeQuant(initial_range=(-1, 1), axis=axis)
    x, mask = tf.constant([-2.0, -0.5, 0.9, 3.0]), np.float32([0, 1, 1, 0])
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            y = layer(x)
            squares = y * y
        slope = tape.gradient(squares, x)
    np.testing.assert_array_equal(tape.jacobian(y, x), np.diag(mask))
    np.testing.assert_array_equal(outer.gradient(slope, x), 2 * mask)
    with tf.autodiff.ForwardAccumulator(x, tf.ones(4)) as forward:
        y = layer(x)
    np.testing.assert_array_equal(forward.jvp(y), mask)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_the_dtype_is_kept_and_the_range_stays_float32(dtype):
    layer = FakeQuant()
    assert layer(tf.cast(uniform(0, 1e-3), dtype), training=True).dtype == dtype
    assert layer.scale.dtype == tf.float32
    assert float(layer.range[1]) == pytest.approx(1e-3, rel=0.01)


def test_it_passes_a_mask_on():
    model = keras.Sequential(
        [keras.layers.Embedding(5, 2, mask_zero=True), FakeQuant(), keras.layers.GRU(2)]
    )
    np.testing.assert_array_equal(model(np.int32([[1, 2, 0, 0]])), model(np.int32([[1, 2]])))


def test_the_config_holds_every_argument():
    options = {
        "num_bits": 5,
        "symmetric": True,
        "signed": False,
        "narrow_range": True,
        "axis": 1,
        "round_mode": "HALF_UP",
        "observer": "minmax",
        "momentum": 0.5,
        "learn_range": True,
        "initial_range": [[0.0, 0.0], [1.0, 2.0]],
    }
    config = FakeQuant.from_config(FakeQuant(**options).get_config()).get_config()
    assert {key: config[key] for key in options} == options


def test_a_config_from_a_newer_release_is_refused():
    with pytest.raises(ValueError, match="Upgrade keras_qdq"):
        FakeQuant.from_config({**FakeQuant().get_config(), "format_version": 99})


@pytest.mark.parametrize(
    "options",
    [
        {"num_bits": 1},
        {"num_bits": 17},
        {"num_bits": 8.0},
        {"symmetric": "yes"},
        {"axis": 1.5},
        {"round_mode": "UP"},
        {"observer": "mean"},
        {"momentum": 1},
        {"initial_range": (1, -1)},
        {"initial_range": (0, np.inf)},
        {"initial_range": 6},
        {"initial_range": ([0, 0], [1, 1])},
    ],
)
def test_the_constructor_checks_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        FakeQuant(**options)


@pytest.mark.parametrize("axis", [0, 2, -3])
def test_an_axis_must_exist_and_have_a_size(axis):
    with pytest.raises(ValueError, match="known size"):
        FakeQuant(axis=axis)(keras.Input((3,)))


def test_the_plain_functions_reach_a_lone_layer():
    layer, x = seen([0, 1], num_bits=2), uniform(0, 1)
    qdq.set_quantization(layer, False)
    np.testing.assert_array_equal(layer(x), x)
