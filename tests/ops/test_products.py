"""The native products, against NumPy's integers and TensorFlow's own products."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from op_cases import examples, generators

from keras_qdq._formats import IntType
from keras_qdq.ops import _library
from keras_qdq.ops._products import Coding, pack, product

pytestmark = pytest.mark.usefixtures("native")
elements = st.builds(IntType.of_width, st.sampled_from([2, 8, 9, 16]), signed=st.booleans())
sizes = st.sampled_from([0, 1, 3, 4, 17, 33, 130])


def coded(rng, shape, element, scale=0.37):
    """Returns random floats on a grid, that grid, and their codes less the zero point."""
    zero_point = rng.integers(element.quant_min, element.quant_max + 1) * (np.ndim(scale) == 0)
    steps = rng.integers(element.quant_min, element.quant_max + 1, shape) - zero_point
    scale = np.float32(scale)
    coding = Coding(element, tf.constant(scale), tf.constant(zero_point + 0 * scale, tf.float32))
    return tf.constant(np.float32(steps) * scale), coding, steps


@examples(80)
@given(generators, elements, elements, st.tuples(sizes, sizes, sizes), st.integers(0, 3))
def test_matrices_of_any_size_and_width(rng, left, right, sizes, case):
    (rows, depth, columns), batches = (
        sizes,
        [((), ()), ((2,), ()), ((2, 1), (3,)), ((), (2,))][case],
    )
    a, a_coding, a_steps = coded(rng, (*batches[0], rows, depth), left)
    b, b_coding, b_steps = coded(rng, (*batches[1], depth, columns), right)
    sums = product(a, a_coding, pack(b, b_coding), right)
    np.testing.assert_array_equal(sums, a_steps @ b_steps)


@pytest.mark.parametrize("bits", [8, 16])
def test_the_largest_products_neither_saturate_nor_overflow(bits):
    element, depth = IntType.of_width(bits), 140_001
    coding = Coding(element, tf.constant(1.0), tf.constant(0.0))
    ends = np.tile([[element.quant_min], [element.quant_max]], depth)
    sums = product(
        tf.constant(ends, tf.float32),
        coding,
        pack(tf.constant(ends.T, tf.float32), coding),
        element,
    )
    np.testing.assert_array_equal(sums, ends @ ends.T)


@examples(40)
@given(generators, st.integers(1, 2), st.sampled_from(["SAME", "VALID"]), elements)
def test_a_convolution_equals_tensorflows(rng, rank, padding, element):
    window, rates = rng.integers(1, 4, (2, rank)).tolist()
    strides, dilations = (rates, [1] * rank) if rng.integers(2) else ([1] * rank, rates)
    x, coding, steps = coded(rng, (2, *rng.integers(7, 10, rank), 3), element)
    weights = IntType.of_width(8, symmetric=True)
    kernel, kernel_coding, kernel_steps = coded(rng, (*window, 3, 5), weights, rng.random(5) + 0.1)
    packed = pack(tf.reshape(kernel, [-1, 5]), kernel_coding)
    geometry = {"window": window, "strides": strides, "dilations": dilations, "padding": padding}
    expected = tf.nn.convolution(
        *map(np.float64, (steps, kernel_steps)), strides, padding, None, dilations
    )
    np.testing.assert_array_equal(product(x, coding, packed, weights, **geometry), expected)


def test_a_nan_spoils_its_row_or_its_column():
    a, b = np.ones((5, 9), "float32"), np.ones((9, 20), "float32")
    a[1, 8] = b[2, 17] = np.nan
    coding = Coding(element := IntType.of_width(8), tf.constant(1.0), tf.constant(0.0))
    np.testing.assert_array_equal(
        product(tf.constant(a), coding, pack(tf.constant(b), coding), element), a @ b
    )


def test_a_side_that_was_packed_for_longer_rows_is_refused():
    coding = Coding(element := IntType.of_width(8), tf.constant(1.0), tf.constant(0.0))
    with pytest.raises(tf.errors.InvalidArgumentError, match="not packed for sums of 3"):
        product(tf.ones([2, 3]), coding, pack(tf.ones([300, 2]), coding), element)


@examples(40)
@given(
    generators,
    st.tuples(sizes, sizes, st.sampled_from([0, 5, 16, 300])),
    st.booleans(),
    st.booleans(),
)
def test_the_float_product_and_its_gradients_equal_tensorflows(rng, sizes, flips_a, flips_b):
    def derivatives(multiply):
        with tf.GradientTape() as tape:
            tape.watch([a, b])
            y = multiply(transpose_a=flips_a, transpose_b=flips_b)
        return y, *tape.gradient(y, [a, b], dy)

    shapes = sizes[:2][:: -1 if flips_a else 1], sizes[1:][:: -1 if flips_b else 1], sizes[::2]
    a, b, dy = (tf.constant(rng.integers(-9, 9, shape), tf.float32) for shape in shapes)
    ours = derivatives(lambda **flips: _library.load().ops.keras_qdq_mat_mul(a, b, [], **flips))
    for found, expected in zip(
        ours, derivatives(lambda **flips: tf.matmul(a, b, **flips)), strict=True
    ):
        np.testing.assert_array_equal(found, expected)
