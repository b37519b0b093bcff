"""`quantize_groups` against the op for one range per channel, and against its portable twin."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_qdq._formats import Format, IntType
from keras_qdq.ops import _layer_ops as ops
from keras_qdq.ops._groups import quantize_groups
from keras_qdq.ops._library import stock_ops

SYMMETRIC = IntType.of_width(4, symmetric=True)


def blank(fmt, x):
    return tf.zeros([2, *fmt.scale_shape(x.shape)])


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("magnitude", [1e-7, 1e-5, 1.0, 1e3])
def test_each_group_is_rounded_to_its_own_range_by_a_scale_that_16_bits_hold(magnitude):
    x = np.float32(np.random.default_rng(0).normal(size=(2, 35, 19)) * magnitude)
    fmt = Format(SYMMETRIC, -1, group_size=32)
    y, bounds, scale, _ = quantize_groups(tf.constant(x), blank(fmt, x), fmt, 1.0, "identity")
    for half in (tf.float16, tf.bfloat16):
        np.testing.assert_array_equal(tf.cast(tf.cast(scale, half), tf.float32), scale)
    for group, rows in enumerate([slice(0, 32), slice(32, 64), slice(64, 70)]):
        part = x.reshape(70, 19)[rows]
        np.testing.assert_array_equal(bounds[:, group], ops.finite_bounds(part, -1))
        exact = ops.grid(bounds[:, group], SYMMETRIC)[0]
        np.testing.assert_allclose(scale[group], exact, rtol=2**-8, atol=2**-24)
        expected = np.clip(np.rint(part / scale[group]), -8, 7) * scale[group]
        np.testing.assert_array_equal(np.reshape(y, (70, 19))[rows], expected)


@pytest.mark.usefixtures("native")
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    rows=st.integers(1, 70),
    columns=st.sampled_from([1, 7, 16, 33, 2100]),
    size=st.sampled_from([2, 5, 32, 128]),
    element=st.builds(
        IntType.of_width,
        st.sampled_from([2, 4, 8]),
        symmetric=st.booleans(),
        narrow_range=st.booleans(),
        power_of_two=st.booleans(),
    ),
    gradient=st.sampled_from(["identity", "mask", "learned"]),
    enabled=st.sampled_from([1.0, 1.0, 0.0]),
)
def test_the_kernel_equals_its_twin(rows, columns, size, element, gradient, enabled):
    rng, fmt = np.random.default_rng(rows), Format(element, -1, size)
    x, dy = (tf.constant(rng.normal(size=(rows, columns)), tf.float32) for _ in range(2))
    x *= np.float32(np.arange(columns) != 3)
    shape = fmt.scale_shape(x.shape)
    ends = rng.uniform(0.5, 2, (2, *shape)) * [[[-1]], [[1]]] * (rng.random(shape) < 0.8)
    bounds = tf.constant(ends, tf.float32)

    def run():
        with tf.GradientTape() as tape:
            tape.watch([x, bounds])
            result = quantize_groups(x, bounds, fmt, enabled, gradient)
        return result, tape.gradient(result.y, [x, bounds], dy, tf.UnconnectedGradients.ZERO)

    ours, (dx, d_bounds) = run()
    with stock_ops():
        theirs, expected = run()
    for a, b in zip([*ours, dx], [*theirs, expected[0]], strict=True):
        np.testing.assert_array_equal(a, b)
    np.testing.assert_allclose(d_bounds, expected[1], rtol=1e-4, atol=1e-4)
