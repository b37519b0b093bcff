"""A linear layer as its target computes it: integer sums, and the target's own rescaling."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from keras_qdq._formats import IntType
from keras_qdq._targets.floats import as_float64, ratio, round_to_float32
from keras_qdq._targets.kernels import Kernels, LiveGrid, Weights
from keras_qdq.layers._activation_quantizer import Pending
from keras_qdq.layers._linear_step import Folded, LinearStep
from keras_qdq.layers._links import Source
from keras_qdq.layers._settled import Exact, are_rounding, is_settled
from keras_qdq.layers._steps import prepared
from keras_qdq.ops import _devices, _library, _products
from keras_qdq.ops._fusion import Fused
from keras_qdq.ops._instructions import clip, nearest_product
from keras_qdq.ops._layer_ops import quantize
from keras_qdq.ops._products import Coding
from keras_qdq.ops._rescaling import rescale
from keras_qdq.ops._types import Affine, Clamp

_ANY_STEPS = IntType(-(2**16), 2**16, symmetric=True)


class IntegerWeights(NamedTuple):
    """What a layer needs of its weights, whatever its input."""

    kernel: tf.Tensor
    """The kernel as bytes for the native product, or else as floats of `code - zero_point`."""
    scale: tf.Tensor
    bias: tf.Tensor | None
    """The bias, as real numbers on the accumulator's grid."""
    fit_float32: tf.Tensor | bool
    """For a kernel that is not packed into bytes: whether float32 holds all sums exactly."""
    fit_int32: tf.Tensor | None
    """Whether int32 holds all sums, if the inputs have 16 bits and the target can sum in int32.

    Otherwise it is None.
    """


def exact_linear(step: LinearStep, x: tf.Tensor) -> Pending:
    """Computes a linear layer in its target's integers, with the gradient of the simulation."""
    assert step.link.source is not None
    codings = step.link.source.coding(), Source(step.outputs[0]).coding()
    integers = prepared((step.link, IntegerWeights))
    if is_settled():
        integers = integers or integer_weights(step, step.folded(), can_pack(x))
        y = _in_integers(step, integers, *codings, x, saturates=True)
        return Pending(y, exact=Exact(y, codings))
    folded = step.folded()
    integers = integers or integer_weights(step, folded, can_pack(x))
    is_on = are_rounding(*codings) & (tf.reduce_min(folded.scale) > 0)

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

        # The output's quantizer saturates, so that it sees where to stop the gradient.
        exact = functools.partial(_in_integers, step, integers, *codings, x, saturates=False)
        y = tf.cond(is_on, exact, lambda: simulate(x, kernel, bias))
        # TensorFlow's graph optimizer can't infer this shape, and would log an error at a softmax.
        return tf.ensure_shape(y, y.shape), backward

    bias = tf.zeros(step.channels) if folded.bias is None else folded.bias
    return Pending(compute(x, folded.kernel, bias))


def exact_scaling(step: LinearStep, x: tf.Tensor) -> Pending:
    """Computes `x * gain + bias` with two float32 roundings, as the file's two ops do."""
    gain, bias = step.folded()[:2]
    if x.dtype != tf.float32 or bias is None:
        return step.run(x, training=False)
    y = round_to_float32(as_float64(x) * as_float64(gain)) + as_float64(bias)
    return Pending(tf.cast(y, x.dtype), clamp=step.plan.clamp)


def can_pack(x: tf.Tensor) -> bool:
    """Whether the native product can take `x` here."""
    return _library.cpu_ops(x) is not None


def integer_weights(step: LinearStep, folded: Folded, packs: bool) -> IntegerWeights:
    """Prepares the weights of a layer that is exact on its target."""
    assert step.link.source is not None and folded.format is not None
    element, source = folded.format.element, step.link.source.format.element
    rounded, scale, bias = folded.rounded_kernel(), folded.scale, folded.bias
    fit_int32 = _sums_fit_int32(step, folded) if _may_narrow_sums(step) else None
    if packs and step.view.matrix_geometry() is not None:
        matrix = rounded if len(rounded.shape) == 2 else tf.reshape(rounded, [-1, step.channels])
        packed = _products.pack(matrix, Coding(element, scale, folded.zero_point))
        return IntegerWeights(packed, scale, bias, False, fit_int32)
    if not step.view.has_kernel():
        return IntegerWeights(rounded, scale, bias, False, fit_int32)
    kernel = _steps(tf.stop_gradient(rounded), scale)
    fit_float32 = _sums_fit_float32(kernel, element, source)
    kernel = as_float64(kernel) if fit_float32 is False else kernel
    return IntegerWeights(kernel, scale, bias, fit_float32, fit_int32)


def has_narrow_sums(step: LinearStep) -> bool:
    """Whether the exported file sums this layer's 16-bit inputs in 32 bits."""
    return _may_narrow_sums(step) and bool(_sums_fit_int32(step, step.folded()))


def _may_narrow_sums(step: LinearStep) -> bool:
    assert step.target and step.link.source
    has_kernel = step.view.product in step.target.narrow_sum_products
    is_wide = step.link.source.format.element.num_bits > 8
    return is_wide and has_kernel and getattr(step.layer, "groups", 1) == 1


def _sums_fit_int32(step: LinearStep, folded: Folded) -> tf.Tensor:
    """Returns whether the layer's sums fit int32 for any input.

    The rescaling must also scale the sums down, or the runtime kernel would shift them out of
    int32.
    """
    assert step.link.source is not None
    kernel = _steps(tf.stop_gradient(folded.rounded_kernel()), folded.scale)
    sizes = tf.reduce_sum(as_float64(tf.abs(kernel)), list(range(len(kernel.shape) - 1)))
    scales = step.link.source.coding().scale, folded.scale, Source(step.outputs[0]).coding().scale
    fits = _channels_fit_int32(sizes, dtype=tf.float32, bias=folded.bias, scales=scales)
    return tf.reduce_min(fits) > 0


@Fused
def _channels_fit_int32(sizes: tf.Tensor, *, bias: Any, scales: Any) -> tf.Tensor:
    unit, output_scale = scales[0] * scales[1], scales[2]
    largest = sizes * 2**15 + tf.abs(_bias_steps(bias, unit))
    return as_float64((largest < 2**31) & (unit < output_scale / 2))


def _bias_steps(bias: tf.Tensor | None, unit: tf.Tensor) -> tf.Tensor:
    return tf.math.rint(ratio(0.0 if bias is None else bias, round_to_float32(unit)))


def _sums_fit_float32(kernel: tf.Tensor, element: IntType, source: IntType) -> tf.Tensor | bool:
    if source.num_bits > 8 or _devices.may_be_on_gpu(kernel):  # There float32 may mean TF32.
        return False
    if _products.sums_fit_float32(math.prod(kernel.shape[:-1]), element, source):
        return True
    # No sum is larger than that of all positive weights, or of all negative ones.
    taps = list(range(len(kernel.shape) - 1))
    largest = tf.reduce_sum(tf.abs(kernel), taps) + tf.abs(tf.reduce_sum(kernel, taps))
    return tf.reduce_max(largest) * (256 / 2) <= _products.FLOAT32_WHOLE_NUMBERS


def _steps(x: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
    """Returns `code - zero_point` for values that lie on a grid."""
    zeros = tf.zeros(x.shape[-1])
    in_steps = Affine(zeros, zeros + tf.cast(ratio(1, scale), tf.float32))
    return quantize(x, [_ANY_STEPS.quant_min, _ANY_STEPS.quant_max], _ANY_STEPS, affine=in_steps).y


def _in_integers(
    step: LinearStep,
    integers: IntegerWeights,
    source: Coding,
    output: Coding,
    x: tf.Tensor,
    saturates: bool,
) -> tf.Tensor:
    fmt = step.kernel_format()
    assert step.target and fmt
    kernel, scale, bias, fits, is_narrow = integers
    product = step.device_product()
    shape = step.weights[0].weight_shape if step.weights else kernel.shape
    is_packed = step.target.packs(product, shape, fmt.element, source.element.signed())
    finish = functools.partial(
        _rescaled,
        dtype=x.dtype,
        kernels=step.target.kernels,
        weights=Weights(product, scale, is_packed, getattr(step.layer, "groups", 1) > 1),
        bias=bias,
        is_narrow=is_narrow,
        codings=(source, output),
        clamp=step.plan.clamp,
        saturates=saturates,
    )
    if not step.view.has_kernel():
        return finish(x, gain=kernel)
    if kernel.dtype == tf.int8:
        geometry = step.view.matrix_geometry() or {}
        return finish(_products.product(x, source, kernel, fmt.element, **geometry))
    steps = _steps(x, source.scale)

    def sum_in(dtype: tf.DType) -> tf.Tensor:
        sums = step.view.multiply(tf.cast(steps, dtype), tf.cast(kernel, dtype))
        if _devices.may_be_on_gpu(sums):  # A GPU may convolve by way of a transform.
            sums = tf.math.rint(sums)
        return finish(sums)

    if isinstance(fits, bool):
        return sum_in(tf.float32 if fits else tf.float64)
    return tf.cond(fits, lambda: sum_in(tf.float32), lambda: sum_in(tf.float64))


@Fused
def _rescaled(
    sums: tf.Tensor,
    *,
    kernels: Kernels,
    weights: Weights,
    bias: tf.Tensor | None,
    is_narrow: tf.Tensor | None,
    codings: tuple[Coding, Coding],
    clamp: Clamp,
    saturates: bool,
    gain: tf.Tensor | None = None,
) -> tf.Tensor:
    """Adds the bias to the integer sums, and rescales them to the output's grid.

    With a `gain`, the layer has one weight for each channel, and `sums` is its input.
    """
    x, y = (LiveGrid.of(*coding) for coding in codings)
    if gain is not None:
        sums = x.read(sums).steps * nearest_product(gain, ratio(1, weights.scale))
    if bias is not None:
        sums += _bias_steps(bias, x.scale * weights.scale)
    steps = rescale(sums, kernels.linear(x, weights, y))
    if is_narrow is not None:
        if_narrow = kernels.linear(x, weights._replace(has_narrow_sums=True), y)
        steps = tf.where(is_narrow > 0, rescale(sums, if_narrow), steps)
    return y.saturated_reals(steps, clamp) if saturates else clip(steps, *y.limits(clamp)) * y.scale
