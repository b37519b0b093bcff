"""raw_ops equals TensorFlow's own ops where those are sound, and is sound where they are not."""

import inspect

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from op_cases import (
    DTYPES,
    MODES,
    assert_equal,
    examples,
    generators,
    gradients,
    round_modes,
    shapes,
    spoil,
)

from keras_qdq import raw_ops

pytestmark = pytest.mark.usefixtures("kernels")
Invalid = tf.errors.InvalidArgumentError
V2, V3, V4 = (getattr(raw_ops, f"QuantizeAndDequantizeV{version}") for version in (2, 3, 4))


@st.composite
def cases(draw, per_axis=True):
    """Arguments for V2 on which TensorFlow's result is sound."""
    rng, shape = draw(generators), draw(shapes)
    dtype = draw(st.sampled_from([np.float32, np.float64]))
    axis = draw(st.integers(-1, len(shape) - 1)) if per_axis else -1
    signed, given_range = draw(st.booleans()), draw(st.booleans())
    bits = draw(st.integers(1 + signed, 8) | st.integers(9, 62 - signed))
    size = 10.0 ** draw(st.integers(-6, 6))
    # Multiples of a power of two, with a range that makes many of them ties.
    if draw(st.booleans()):
        x, ends = rng.integers(-600, 600, shape) / 4, rng.choice([-128.0, 0, 127, 255], (2, 40))
    else:
        x, ends = rng.normal(size=shape) * size, rng.normal(size=(2, 40)) * size
    low, high = np.sort(ends[:, 0] if axis == -1 else ends[:, : shape[axis]], axis=0)
    return {
        "input": (x if signed or given_range else abs(x)).astype(dtype),
        "input_min": low.astype(dtype),
        "input_max": high.astype(dtype),
        "signed_input": signed,
        "num_bits": bits,
        "range_given": given_range,
        "round_mode": draw(round_modes),
        "narrow_range": draw(st.booleans()),
        "axis": axis,
    }


def tensorflow_v2(case):
    """TensorFlow's V2, called once per channel where it refuses an axis."""
    axis = case["axis"]
    if axis == -1 or not case["range_given"]:
        return tf.raw_ops.QuantizeAndDequantizeV2(**case)
    channels = zip(
        np.moveaxis(case["input"], axis, 0), case["input_min"], case["input_max"], strict=True
    )
    outputs = [
        tensorflow_v2({**case, "input": x, "input_min": low, "input_max": high, "axis": -1})
        for x, low, high in channels
    ]
    return np.stack(outputs, axis)


def without(case, *names):
    return {name: value for name, value in case.items() if name not in names}


@pytest.mark.parametrize("name", raw_ops.__all__)
def test_keywords_and_defaults_are_tensorflows(name):
    def defaults(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert defaults(getattr(raw_ops, name)) == defaults(getattr(tf.raw_ops, name))


@examples(250)
@given(cases())
def test_v2_and_v4_equal_tensorflow(case):
    expected = tensorflow_v2(case)
    assert_equal(V2(**case), expected)
    assert_equal(V4(**case), expected)


@examples(120)
@given(cases())
def test_v3_equals_tensorflow(case):
    case = without(case, "round_mode")
    assert_equal(V3(**case), tf.raw_ops.QuantizeAndDequantizeV3(**case))


@examples(60)
@given(cases(per_axis=False))
def test_v1_equals_tensorflows_v2(case):
    case = without(case, "round_mode", "narrow_range", "axis")
    ends = {name: float(np.float32(case[name])) for name in ("input_min", "input_max")}
    typed = {name: case["input"].dtype.type(value) for name, value in ends.items()}
    expected = tf.raw_ops.QuantizeAndDequantizeV2(**case | typed)
    assert_equal(raw_ops.QuantizeAndDequantize(**case | ends), expected)


@examples(80)
@given(cases(), generators)
def test_v4_grad_equals_tensorflow(case, rng):
    case = {name: case[name] for name in ("input", "input_min", "input_max", "axis")}
    x = case["input"] = spoil(rng, case["input"]).astype(case["input"].dtype)
    case["gradients"] = rng.normal(size=x.shape).astype(x.dtype)
    actual = raw_ops.QuantizeAndDequantizeV4Grad(**case)
    expected = tf.raw_ops.QuantizeAndDequantizeV4Grad(**case)
    for field in expected._fields:
        assert_equal(getattr(actual, field), getattr(expected, field))


@pytest.mark.parametrize("name", ["V2", "V3", "V4"])
def test_gradients_equal_tensorflows(name):
    inputs = tf.constant([-3.0, -1, 0.2, 2, 2.5]), tf.constant(-1.0), tf.constant(2.0)

    def gradients_of(module):
        op = getattr(module, f"QuantizeAndDequantize{name}")
        found = gradients(
            lambda x, a, b: op(input=x, input_min=a, input_max=b, num_bits=8, range_given=True),
            *inputs,
            upstream=tf.range(1.0, 6.0),
        )
        return [None if value is None else value.numpy().tolist() for value in found]

    assert gradients_of(raw_ops) == gradients_of(tf.raw_ops)


def test_the_gradient_of_v1_is_the_identity():
    (dx,) = gradients(
        lambda x: raw_ops.QuantizeAndDequantize(input=x, range_given=True, input_max=1),
        tf.constant([-5.0, 0.5, np.inf]),
    )
    assert_equal(dx, [1, 1, 1])


# Below: each way in which TensorFlow 2.22 goes wrong.


def found(x, **options):
    return V4(input=x, input_min=0, input_max=0, **options)


def clipped(x):
    return V4(input=x, input_min=-128, input_max=127, range_given=True)


@pytest.mark.parametrize("op", [V2, V4])
def test_a_given_range_may_be_per_axis(op):
    x = [[0.6, 0.6], [500.0, 500.0]]
    y = op(input=x, input_min=[-128, -64], input_max=[127, 63.5], range_given=True, axis=1)
    assert_equal(y, [[1, 0.5], [127, 63.5]])


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize(
    "change",
    [
        {"axis": -2},
        {"axis": 2},
        {"axis": 0},
        {"axis": -1},
        {"input_min": [[-1.0] * 3]},
        {"input_max": 1.0},
        {"num_bits": 0},
        {"num_bits": 62},
        {"num_bits": [8]},
    ],
    ids=str,
)
def test_a_bad_axis_rank_or_size_is_an_error(mode, change):
    good = {"input_min": [-1.0] * 3, "input_max": [1.0] * 3, "num_bits": 8, "axis": 1}
    with pytest.raises(Invalid, match=r"axis|shape|num_bits"):
        MODES[mode](lambda x: V3(input=x, **good | change))(tf.ones([2, 3]))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("bad", [2.0, np.nan, -np.inf])
def test_a_bad_range_names_its_channel_or_under_xla_gives_nan(mode, bad):
    @MODES[mode]
    def run(low):
        return V4(input=tf.ones([2, 3]), input_min=low, input_max=[1] * 3, range_given=True, axis=1)

    if mode == "xla":
        assert_equal(run(tf.constant([-1, bad, -1])), [[1, np.nan, 1]] * 2)
    else:
        with pytest.raises(Invalid, match="channel 1 "):
            run(tf.constant([-1, bad, -1]))


def test_a_found_range_ignores_nan_and_inf():
    y = found([np.nan, np.inf, -np.inf, 127.0, 3.4])
    assert_equal(y, [np.nan, 127, -128, 127, 3])


def test_unsigned_clamps_negative_data_to_zero():
    assert_equal(found([-7.0, 3.4, 255.0], signed_input=False), [0, 3, 255])
    assert_equal(found([-7.0, -1.0], signed_input=False), [0, 0])


def test_signed_one_bit_is_an_error_only_without_a_grid():
    assert_equal(found([-2.0, -0.4], num_bits=1), [-2, 0])
    for x, narrow in [([1.0, 2.0], False), ([-1.0, 2.0], True)]:
        with pytest.raises(Invalid, match="1-bit"):
            found(x, num_bits=1, narrow_range=narrow)


def test_tiny_data_stays_finite():
    x = np.float32([1e-37, -1e-37, 0])
    np.testing.assert_allclose(found(x), x, atol=1.1e-37, equal_nan=False)


def test_the_gradient_passes_when_no_range_is_given():
    assert_equal(gradients(found, tf.constant([-2.0, 3.0]))[0], [1, 1])


def test_an_infinite_gradient_at_a_clipped_value_becomes_zero():
    (dx,) = gradients(clipped, tf.constant([500.0, 1.0]), upstream=tf.constant([np.inf, 2]))
    assert_equal(dx, [0, 2])


def test_v4_has_second_order_and_forward_gradients():
    x = tf.constant([500.0, 3.2])
    (second,) = gradients(lambda x: gradients(lambda x: clipped(x) ** 2, x)[0], x)
    assert_equal(second, [0, 2])
    with tf.autodiff.ForwardAccumulator(x, tf.constant([5.0, 7.0])) as accumulator:
        y = clipped(x)
    assert_equal(accumulator.jvp(y), [0, 7])


def test_v4_grad_works_under_xla():
    @MODES["xla"]
    def run(x):
        direct = raw_ops.QuantizeAndDequantizeV4Grad(gradients=x, input=x, input_min=0, input_max=9)
        return direct[0], gradients(clipped, x)[0]

    assert_equal(run(tf.constant([500.0, 3.0])), [[0, 3], [0, 1]])


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("range_given", [False, True])
def test_half_types_are_computed_in_float32(dtype, range_given):
    x = tf.cast(np.random.default_rng(0).normal(size=(70, 33)), dtype)
    options = {"input_min": [-1.5] * 33, "input_max": [2.0] * 33, "num_bits": 6, "axis": 1}
    options["range_given"] = range_given
    y = V3(input=x, **options)
    expected = tf.raw_ops.QuantizeAndDequantizeV3(input=tf.cast(x, tf.float32), **options)
    assert y.dtype == dtype
    assert_equal(y, tf.cast(expected, dtype))


def test_v3_takes_a_scalar():
    assert_equal(V3(input=2.6, input_min=-128, input_max=127, num_bits=8), 3)
