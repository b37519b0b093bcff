"""The public ops: their values, and every way that TensorFlow can transform them."""

import doctest

import numpy as np
import pytest
import tensorflow as tf
from op_cases import DTYPES, MODES, assert_close, assert_equal, gradients

from keras_qdq import ops
from keras_qdq.ops import _functions
from keras_qdq.ops._layer_ops import Affine, IntType, quantize, snap

pytestmark = pytest.mark.usefixtures("kernels")
Invalid = tf.errors.InvalidArgumentError


def test_the_docstring_examples():
    result = doctest.testmod(_functions)
    assert (result.attempted, result.failed) == (2, 0)


@pytest.mark.parametrize("axis", [-3, -2, -1, 0, 1, 2])
def test_axes_count_as_in_numpy(axis):
    x = tf.random.stateless_normal([3, 4, 5], [0, 0])
    expected = tf.raw_ops.QuantizeAndDequantizeV2(input=x, input_min=0, input_max=0, axis=axis % 3)
    assert_equal(ops.quantize_and_dequantize(x, axis=axis), expected)
    any_rank = tf.function(
        lambda x: ops.quantize_and_dequantize(x, axis=axis), input_signature=[tf.TensorSpec(None)]
    )
    assert_equal(any_rank(x), expected)


@pytest.mark.parametrize("mode", MODES)
def test_num_bits_may_be_a_tensor(mode):
    @MODES[mode]
    def run(x, bits):
        def op(x):
            return ops.quantize_and_dequantize(x, -4, 3, num_bits=bits, round_mode="HALF_UP")

        return op(x), gradients(op, x)[0]

    assert_equal(run(tf.constant([0.5, -1.5, 8]), tf.constant(3)), [[1, -1, 3], [1, 1, 0]])


def test_half_a_range_is_refused():
    with pytest.raises(ValueError, match="both input_min and input_max"):
        ops.quantize_and_dequantize([1.0], input_min=0.0)


@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize("dtype", DTYPES)
def test_fake_quantize_follows_its_formula(dtype, axis):
    rng = np.random.default_rng(0)
    real = np.float64 if dtype == tf.float64 else np.float32
    x = tf.cast(rng.normal(size=(19, 19)) * 3, dtype)
    shape = () if axis is None else (19,)
    scale, zero_point = rng.uniform(0.1, 0.5, shape).astype(real), rng.integers(0, 15, shape)
    y = ops.fake_quantize(x, scale, zero_point, quant_min=0, quant_max=15, axis=axis)
    s, z = (v.astype(real)[:, None] if axis == 0 else v.astype(real) for v in (scale, zero_point))
    assert_equal(
        y, tf.cast((np.clip(np.rint(x.numpy().astype(real) / s) + z, 0, 15) - z) * s, dtype)
    )


def test_fake_quantize_equals_tensorflows_fake_quant():
    x = tf.random.stateless_normal([1000], [0, 0]) * 20
    expected = tf.quantization.fake_quant_with_min_max_args(x, -100 * 0.25, 155 * 0.25)
    assert_equal(ops.fake_quantize(x, 0.25, 100, quant_min=0, quant_max=255), expected)


def test_fake_quantize_has_the_gradients_of_lsq():
    dx, d_scale, d_zero_point = gradients(
        lambda *inputs: ops.fake_quantize(*inputs, quant_min=0, quant_max=7, axis=0),
        tf.constant([-9.0, 0.6, 9.0, 3.0]),
        tf.fill([4], 0.5),
        tf.fill([4], 1.2),
    )
    assert_equal(dx, [0, 1, 0, 1])
    assert_close(d_scale, [-1, 1 - 1.2, 6, 0])
    assert_equal(d_zero_point, [-0.5, 0, -0.5, 0])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("bad", [0.0, -1.0, np.nan, np.inf])
def test_a_bad_scale_names_its_channel_or_under_xla_gives_nan(mode, bad):
    run = MODES[mode](
        lambda s: ops.fake_quantize([1.0, 1.0], s, 0, quant_min=0, quant_max=7, axis=0)
    )
    if mode == "xla":
        assert_equal(run(tf.constant([1, bad])), [1, np.nan])
    else:
        with pytest.raises(Invalid, match="channel 1 "):
            run(tf.constant([1, bad]))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("scale", [np.float32(0.1), np.float32(3 / 255), np.float32(7.3)])
def test_every_half_step_goes_to_the_same_integer(mode, scale):
    """A constant scale tempts Grappler and XLA to multiply by its inverse."""
    ties = (np.arange(-128, 127, dtype=np.float32) + np.float32(0.5)) * scale
    x = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    run = MODES[mode](lambda x: ops.fake_quantize(x, scale, 0, quant_min=-128, quant_max=127))
    assert_equal(run(tf.constant(x)), np.rint(x / scale) * scale)


# Each rounds to the integers from -4 to 3, and masks the gradient outside them.
QUANTIZERS = {
    "quantize_and_dequantize": lambda x: ops.quantize_and_dequantize(x, -4, 3, num_bits=3),
    "fake_quantize": lambda x: ops.fake_quantize(x, 1, 0, quant_min=-4, quant_max=3),
    "snap": lambda x: snap(x, [1, 1, 1], [0, 0, 0], IntType(-4, 3, False), axis=-1),
    "quantize": lambda x: (
        quantize(
            x,
            [-4, 3],
            IntType(-4, 3, False),
            observe=1,
            clamp=(-6, 6),
            affine=Affine(tf.zeros(3), tf.ones(3)),
            gradient="learned",
        ).y
    ),
}
X = np.float32([[-7, -1.2, 3], [0.4, 2.6, 5]])
Y = np.float32([[-4, -1, 3], [0, 3, 3]])
MASK = np.float32([[0, 1, 1], [1, 1, 0]])


@pytest.mark.parametrize("op", QUANTIZERS.values(), ids=QUANTIZERS)
class TestTransformations:
    def test_persistent_tape_that_watches_no_variables(self, op):
        x = tf.Variable(X)
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(x)
            y = op(x)
            doubled = 2 * y
        assert_equal(tape.gradient(y, x), MASK)
        assert_equal(tape.gradient(doubled, x), 2 * MASK)

    @pytest.mark.parametrize("mode", MODES)
    def test_nested_tapes(self, op, mode):
        second = MODES[mode](lambda x: gradients(lambda x: gradients(lambda x: op(x) ** 3, x), x))
        assert_equal(second(tf.constant(X))[0], 6 * Y * MASK)

    @pytest.mark.parametrize("mode", ["eager", "graph"])
    def test_forward_accumulator(self, op, mode):
        @MODES[mode]
        def run(x):
            with tf.autodiff.ForwardAccumulator(x, x) as accumulator:
                y = op(x)
            return accumulator.jvp(y)

        assert_equal(run(tf.constant(X)), X * MASK)

    def test_jacobian(self, op):
        x = tf.constant(X)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = op(x)
        assert_equal(tf.reshape(tape.jacobian(y, x), [6, 6]), np.diag(MASK.ravel()))

    def test_vectorized_map(self, op):
        x = tf.constant(X)
        assert_equal(tf.vectorized_map(op, x), Y)
        assert_equal(tf.vectorized_map(lambda row: gradients(op, row)[0], x), MASK)
        assert_equal(gradients(lambda x: tf.vectorized_map(op, x), x)[0], MASK)

    @pytest.mark.parametrize("shape", [None, [None, None], [None, 3]], ids=str)
    def test_unknown_shapes(self, op, shape):
        traced = tf.function(op).get_concrete_function(tf.TensorSpec(shape))
        assert traced.output_shapes.is_subtype_of(tf.TensorShape(shape))
        assert_equal(traced(tf.constant(X)), Y)
        assert_equal(gradients(traced, tf.constant(X))[0], MASK)
        assert traced(tf.zeros([0, 3])).shape == [0, 3]
