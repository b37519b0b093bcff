"""Grids and integer tensors, against the ops that training rounds with."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_qdq._formats import Format, Grid, IntType, QuantizedTensor
from keras_qdq.ops import _layer_ops as ops


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.integers(2, 16),
    st.fixed_dictionaries(dict.fromkeys(["symmetric", "narrow_range", "signed"], st.booleans())),
    st.sampled_from([None, 0, 1, -1]),
    st.integers(0, 99),
)
def test_the_codes_are_those_of_the_op_and_survive_a_transposition(bits, flags, axis, seed):
    x = np.random.default_rng(seed).normal(0.3, 1, (3, 4, 5)).astype("float32")
    fmt = Format(IntType.of_width(bits, **flags), axis)
    y, _, scale, zero_point = ops.quantize(
        x, ops.finite_bounds(x, axis) * 0.7, fmt.element, axis=axis
    )
    tensor = Grid.of(fmt, scale, zero_point).quantize(x)
    np.testing.assert_array_equal(tensor.dequantize(), y)
    assert tensor.codes.dtype == (np.int8 if bits <= 8 else np.int16)
    assert fmt.element.num_bits == tensor.grid.element.num_bits == bits
    turned = tensor.grid.along(2 - (axis or 0) % 3).from_steps(tensor.steps().T)
    np.testing.assert_array_equal(turned.dequantize(), np.transpose(y))


def test_a_32_bit_code_keeps_all_of_its_digits():
    grid = Grid.of(Format(IntType.of_width(32, symmetric=True)), 3 * 2.0**-31)
    assert grid.quantize(np.float32([1])).codes == round(2**31 / 3)
    assert grid.holds(np.float32([-2.9, 2.9])) and not grid.holds(np.float32([0, 3.1]))


@pytest.mark.parametrize(("axis", "scale"), [(0, [1, 1, 1]), (1, 1), (None, [1, 1])])
def test_scales_must_fit_the_codes(axis, scale):
    with pytest.raises(ValueError, match="need scales"):
        QuantizedTensor(np.zeros((2, 3), "int8"), Grid.of(Format(IntType.of_width(8), axis), scale))
