"""`rescale` against the formulas of the runtimes, in Python's integers."""

import numpy as np
import pytest
import tensorflow as tf

from keras_qdq.ops._rescaling import Multiplier, rescale

pytestmark = pytest.mark.usefixtures("kernels")


def on_device(rounding, total, fraction, bits):
    if rounding == "float":
        return np.rint(np.float32(total) * np.float32(fraction / 2**31))
    high, half = (total * fraction + 2**30) >> 31, 2**bits // 2
    return (
        -((half - high) >> bits) if rounding == "twice_away" and high < 0 else (high + half) >> bits
    )


@pytest.mark.parametrize("rounding", ["float", "twice_away", "twice_up"])
@pytest.mark.parametrize(("dtype", "reach"), [("float32", 2**24), ("float64", 2**31)])
def test_it_equals_integer_arithmetic(rounding, dtype, reach):
    rng = np.random.default_rng(0)
    sums = rng.integers(-reach, reach, (300, 7)) >> rng.integers(0, 24, (300, 7))
    fractions, bits = np.append(rng.integers(2**30, 2**31, 5), [2**30] * 2), np.arange(7)
    multiplier = Multiplier(rounding, fractions / 2**31, 2.0**-bits)
    result = rescale(tf.constant(sums, dtype), multiplier, offset=bits, clamp=(-(2**23), np.inf))
    operands = (array.astype(object) for array in (sums + bits, fractions, bits))
    expected = np.vectorize(on_device, [float])(rounding, *operands)
    np.testing.assert_array_equal(result, np.maximum(expected, -(2**23)))


def test_a_nan_stays_and_an_empty_tensor_passes():
    multiplier = Multiplier("twice_away", 0.5)
    np.testing.assert_array_equal(rescale(tf.constant([np.nan, 3]), multiplier), [np.nan, 2])
    assert rescale(tf.zeros([0, 3]), multiplier).shape == (0, 3)
