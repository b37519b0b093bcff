"""A fused program gives the bits of the TensorFlow ops that it was written from."""

import concurrent.futures

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from op_cases import examples, generators

from keras_qdq.ops import _instructions as ins
from keras_qdq.ops import _library
from keras_qdq.ops._fusion import Fused

pytestmark = pytest.mark.usefixtures("native")
TABLE = np.float64([3, -1, 4, 1, 5])
MAPS = [
    *(tf.add, tf.subtract, tf.multiply, tf.realdiv, tf.math.divide_no_nan, tf.minimum, tf.maximum),
    *(tf.less, tf.less_equal, tf.greater, tf.greater_equal, tf.equal, ins.nearest_product),
    *(ins.rescale_in_float, lambda a, b: tf.where((a > 0) & (b > 0), a, b)),
    lambda a, b: tf.where(a == b, a, -b),
    *(lambda a, b: ins.clip(a + b, -2, 3), lambda a, b: ins.entries_at(TABLE, a + b)),
]
FUNCTIONS = [tf.negative, tf.abs, tf.sign, tf.floor, tf.math.rint, tf.math.is_nan, ins.binade]
FUNCTIONS += [ins.round_up, ins.round_away, ins.round_to_float32]
MAPS += [lambda a, b, function=function: function(a + b) for function in FUNCTIONS]
mapped = Fused(lambda a, b, *, function: ins.as_float64(function(a, b)))


def assert_same_as_unfused(fused, *tensors, reduces=False, **parameters):
    result = fused(*tensors, dtype=tf.float64, reduces=reduces, **parameters)
    assert None not in fused._programs.values()
    expected = fused.unfused(*tensors, dtype=tf.float64, **parameters)
    np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("function", MAPS)
def test_each_instruction_on_ties_and_on_special_values(function):
    values = np.float64([*np.arange(-4, 4.5, 0.5), 0.1, -1e30, 2**24 + 1, np.inf, -np.inf, np.nan])
    assert_same_as_unfused(
        mapped, tf.constant(values[:, None]), tf.constant(values), function=function
    )


@Fused
def with_rows(a, b, *, gain, scale, reduces_too):
    """It has a choice by a parameter, a table, and values for each row and for each column."""
    table = ins.round_up(tf.range(8, dtype=tf.float64) * scale)
    y = tf.where(scale > 1, ins.entries_at(table, a - b), a * b) * gain
    length = ins.as_float64(tf.shape(y)[-1])
    y = y - tf.reduce_max(y, -1, keepdims=True) + ins.sum_in_order(a * 0.1) * length
    return tf.reduce_sum(tf.floor(y), -1, keepdims=True) if reduces_too else y


@examples(60)
@given(
    generators, st.lists(st.sampled_from([1, 2, 3, 17, 600]), min_size=1, max_size=3), st.booleans()
)
def test_any_shapes_that_broadcast(rng, shape, reduces):
    shape = [min(size, 17) for size in shape[:-2]] + shape[-2:]
    other = [size if rng.random() < 0.6 else 1 for size in shape][rng.integers(len(shape)) :]
    a, b = (
        tf.constant(rng.integers(-9, 9, own), rng.choice(["float32", "float64"]))
        for own in (shape, other)
    )
    gain = tf.constant(rng.integers(-3, 3, shape[-1:]), tf.float32)
    for scale in map(tf.constant, (0.5, 2.5, 2.5, 3.5)):  # The kernel keeps its last plan.
        parameters = {"gain": gain, "scale": scale, "reduces_too": reduces}
        assert_same_as_unfused(with_rows, a, b, reduces=reduces, **parameters)


def test_threads_with_other_parameters_share_one_kernel():
    scaled, x = Fused(lambda x, *, factor: x * factor), tf.range(5000.0)

    def is_right(factor):
        return np.array_equal(scaled(x, dtype=tf.float32, factor=tf.constant(factor)), x * factor)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, [1.0, 2.0, 3.0] * 100))


def test_a_function_with_an_unknown_op_runs_as_tensorflow_ops():
    x = tf.constant([0.5, 2.0], tf.float64)
    np.testing.assert_array_equal(Fused(tf.sin)(x, dtype=tf.float64), tf.sin(x))


@pytest.mark.parametrize(
    ("program", "shapes", "message"),
    [
        ("tensor\nMul 0 1", [[2]], "Line 1"),
        ("tensor\nSin 0", [[2]], "Line 1"),
        ("tensor\nconstant", [[2]], "Line 1"),
        ("tensor\ntensor", [[2]], "takes 2 inputs"),
        ("tensor\ntensor\nMul 0 1", [[2], [3]], "do not broadcast"),
        ("tensor\nparameter\nMul 0 1", [[2], [3]], "one entry for each column"),
        ("tensor\nparameter\nMul 0 1", [[2], [1, 2]], "a scalar, or a vector"),
        ("parameter\nSum 0", [[2]], "Only a tensor"),
        ("tensor\nentries_at 0 0", [[2]], "A table"),
    ],
)
def test_the_op_refuses_a_wrong_program(program, shapes, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        _library.load().ops.keras_qdq_program(list(map(tf.ones, shapes)), tf.float32, program)
