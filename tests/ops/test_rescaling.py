"""`rescale` against the formulas of the runtimes, in Python's integers."""

import numpy as np
import pytest
import tensorflow as tf

from keras_qdq.ops._fusion import Fused
from keras_qdq.ops._rescaling import Multiplier, rescale

pytestmark = pytest.mark.usefixtures("kernels")
rescaled = Fused(lambda sums, *, multiplier: rescale(sums, multiplier))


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
    multiplier = Multiplier(rounding, tf.constant(fractions / 2**31), tf.constant(2.0**-bits))
    result = rescaled(tf.constant(sums, dtype), dtype=tf.float64, multiplier=multiplier)
    operands = (array.astype(object) for array in (sums, fractions, bits))
    np.testing.assert_array_equal(result, np.vectorize(on_device, [float])(rounding, *operands))


def test_a_product_just_below_a_tie_rounds_down():
    """It differs from the tie in its 61st bit, which a float64 does not have."""
    fraction = 2**31 - 1
    total = pow(fraction, -1, 2**31) * (2**30 - 1) % 2**31
    multiplier = Multiplier("twice_up", tf.constant(fraction / 2**31, tf.float64))
    result = rescaled(tf.constant([total], tf.float64), dtype=tf.float64, multiplier=multiplier)
    assert result == [on_device("twice_up", total, fraction, 0)] == [total * fraction >> 31]


def test_a_nan_stays_and_an_empty_tensor_passes():
    options = {"dtype": tf.float32, "multiplier": Multiplier("twice_away", 0.5)}
    np.testing.assert_array_equal(rescaled(tf.constant([np.nan, 3]), **options), [np.nan, 2])
    assert rescaled(tf.zeros([0, 3]), **options).shape == (0, 3)
