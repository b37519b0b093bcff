"""A linear layer as its target computes it: integer sums, and the target's own rescaling."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from keras_qdq._formats import IntType
from keras_qdq._targets.floats import as_float64, ratio, round_to_float32
from keras_qdq._targets.kernels import LiveGrid, Weights
from keras_qdq.layers._activation_quantizer import Pending
from keras_qdq.layers._linear_step import Folded, LinearStep
from keras_qdq.layers._links import Source
from keras_qdq.layers._steps import prepared
from keras_qdq.ops import _devices
from keras_qdq.ops._layer_ops import quantize
from keras_qdq.ops._rescaling import rescale
from keras_qdq.ops._types import Affine

_ANY_STEPS = IntType(-(2**16), 2**16, symmetric=True)
_FLOAT32_WHOLE_NUMBERS = 2**24
"""Up to here float32 has every integer, and so adds them without error in any order."""


def exact_linear(step: LinearStep, x: tf.Tensor) -> tf.Tensor:
    """The result on the output's grid, but not saturated. Its gradient is the simulation's."""
    assert step.link.source is not None
    folded, source, output = step.folded(), step.link.source.grid(), Source(step.outputs[0]).grid()
    is_on = tf.reduce_min(folded.scale) > 0
    is_on &= tf.minimum(source.scale, output.scale) > 0

    integers = integer_weights(step, folded)

    def simulate(x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        rounded = folded._replace(kernel=kernel).rounded_kernel()
        return Pending(step.multiply(x, rounded), Affine(bias), step.plan.clamp).value()

    @tf.custom_gradient
    def compute(x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        def backward(upstream: tf.Tensor) -> list[tf.Tensor]:
            # In a loop's gradient, the tape can't follow a tensor of the forward pass.
            operands = [tf.identity(operand) for operand in (x, kernel, bias)]
            with tf.GradientTape() as tape:
                tape.watch(operands)
                y = simulate(*operands)
            return tape.gradient(y, operands, upstream)

        in_integers = _as_function(step, folded, integers, source, output)
        return tf.cond(is_on, lambda: in_integers(x), lambda: simulate(x, kernel, bias)), backward

    bias = tf.zeros(step.channels) if folded.bias is None else folded.bias
    return compute(x, folded.kernel, bias)


def exact_scaling(step: LinearStep, x: tf.Tensor) -> Pending:
    """A float product and a float sum, each rounded by itself as the file's two ops do it."""
    gain, bias = step.folded()[:2]
    if x.dtype != tf.float32 or bias is None:
        return step.run(x, training=False)
    y = round_to_float32(as_float64(x) * as_float64(gain)) + as_float64(bias)
    return Pending(tf.cast(y, x.dtype), clamp=step.plan.clamp)


def _steps(x: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
    """Of values that lie on a grid."""
    zeros = tf.zeros(x.shape[-1])
    in_steps = Affine(zeros, zeros + tf.cast(ratio(1, scale), tf.float32))
    return quantize(x, [_ANY_STEPS.quant_min, _ANY_STEPS.quant_max], _ANY_STEPS, affine=in_steps).y


class IntegerWeights(NamedTuple):
    """The kernel and the bias in steps, and what their sums fit into for any input."""

    kernel: tf.Tensor
    bias: tf.Tensor
    fit_float32: tf.Tensor | bool
    fit_int32: tf.Tensor | None
    """None unless the inputs have 16 bits and the target has a kernel with such sums."""


def integer_weights(step: LinearStep, folded: Folded) -> IntegerWeights:
    """For a layer that is exact on its target."""
    if (known := prepared((step.link, IntegerWeights))) is not None:
        return known
    assert step.link.source is not None and folded.format is not None
    source, scale = step.link.source.grid(), as_float64(folded.scale)
    kernel, unit = _steps(tf.stop_gradient(folded.rounded_kernel()), scale), source.scale * scale
    bias = 0.0 if folded.bias is None else tf.stop_gradient(folded.bias)
    bias = tf.math.rint(ratio(bias, round_to_float32(unit)))
    fit_int32 = None
    if _may_narrow_sums(step, source):
        fit_int32 = _sums_fit_int32(kernel, bias, unit, Source(step.outputs[0]).grid())
    fit_float32 = _sums_fit_float32(kernel, folded.format.element, source)
    kernel = as_float64(kernel) if fit_float32 is False else kernel
    return IntegerWeights(kernel, bias, fit_float32, fit_int32)


def has_narrow_sums(step: LinearStep) -> bool:
    """Whether the file of such a layer sums 16-bit inputs in 32 bits."""
    assert step.link.source is not None
    may = _may_narrow_sums(step, step.link.source.grid())
    return may and bool(integer_weights(step, step.folded()).fit_int32)


def _may_narrow_sums(step: LinearStep, source: LiveGrid) -> bool:
    assert step.target is not None
    has_kernel = step.view.product in step.target.narrow_sum_products
    return source.is_wide and has_kernel and getattr(step.layer, "groups", 1) == 1


def _sums_fit_int32(
    kernel: tf.Tensor, bias: tf.Tensor, unit: tf.Tensor, output: LiveGrid
) -> tf.Tensor:
    """For any input. A kernel that scaled them up would shift them out of those bits."""
    taps = list(range(len(kernel.shape) - 1))
    largest = tf.reduce_sum(as_float64(tf.abs(kernel)), taps) * 2**15 + tf.abs(bias)
    return tf.reduce_all((largest < 2**31) & (unit < output.scale / 2))


def _as_function(
    step: LinearStep, folded: Folded, integers: IntegerWeights, source: LiveGrid, output: LiveGrid
) -> Callable[[tf.Tensor], tf.Tensor]:
    """The layer as a function of its input. All else is worked out here, and so before a loop."""
    target, product = step.target, step.device_product()
    assert target and target.kernels and folded.format
    element, scale = folded.format.element, as_float64(folded.scale)
    kernel, bias, fits, is_narrow = integers
    is_packed = target.packs(product, kernel.shape, element, source.element)
    weights = Weights(product, scale, is_packed, getattr(step.layer, "groups", 1) > 1)
    multiplier = target.kernels.linear(source, weights, output)
    if is_narrow is not None:
        if_narrow = target.kernels.linear(source, weights._replace(has_narrow_sums=True), output)
    clamp = output.limits(step.plan.clamp)

    def multiply(steps: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        sums = step.view.multiply(tf.cast(steps, dtype), tf.cast(kernel, dtype))
        if dtype == tf.float64:  # A GPU may convolve by way of a transform.
            sums = tf.math.rint(sums)
        times = functools.partial(rescale, sums, offset=bias, clamp=clamp, unit=output.scale)
        if is_narrow is not None:
            y = tf.cond(is_narrow, lambda: times(if_narrow), lambda: times(multiplier))
        else:
            y = times(multiplier)
        return tf.cast(y, steps.dtype)

    def in_integers(x: tf.Tensor) -> tf.Tensor:
        sum_in = functools.partial(multiply, _steps(x, source.scale))
        if isinstance(fits, bool):
            return sum_in(tf.float32 if fits else tf.float64)
        return tf.cond(fits, lambda: sum_in(tf.float32), lambda: sum_in(tf.float64))

    return in_integers


def _sums_fit_float32(kernel: tf.Tensor, element: IntType, source: LiveGrid) -> tf.Tensor | bool:
    if source.is_wide or _devices.may_be_on_gpu(kernel):  # There float32 may mean TF32.
        return False
    reach = element.quant_max - element.quant_min * (not element.symmetric) + 1
    if 255 * reach * math.prod(kernel.shape[:-1]) <= _FLOAT32_WHOLE_NUMBERS:
        return True
    # No sum is larger than that of all positive weights, or of all negative ones.
    taps = list(range(len(kernel.shape) - 1))
    largest = tf.reduce_sum(tf.abs(kernel), taps) + tf.abs(tf.reduce_sum(kernel, taps))
    return tf.reduce_max(largest) * (256 / 2) <= _FLOAT32_WHOLE_NUMBERS
