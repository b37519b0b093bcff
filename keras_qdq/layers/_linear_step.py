"""One call of a linear layer with its batch norm and ReLU, as trained and as deployed.

With `gain = gamma / sqrt(variance + epsilon)` and `offset = beta + (bias - mean) * gain`:

    training:   (x @ round(kernel)) * gain + offset
    inference:  x @ round(kernel * gain) + round(offset)

A gain per channel only stretches that channel's scale, so both round to the same integers. The
offset is rounded to multiples of `input scale * kernel scale` (Jacob et al., 2018).
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._catalog.views import View
from keras_qdq._formats import Format, Grid, QuantizedTensor
from keras_qdq._internals import keras_api
from keras_qdq._targets import DEFAULT
from keras_qdq.layers._activation_quantizer import Pending
from keras_qdq.layers._steps import Step, prepared
from keras_qdq.layers._weight_quantizer import WeightQuantizer
from keras_qdq.ops import _layer_ops as ops
from keras_qdq.ops._arithmetic import multiply, next_power_of_two

_SMALLEST_SCALE = 1e-20  # Keeps `input_scale * weight_scale` a normal float.
_SMALLEST_GAIN = 1e-12


class Folded(NamedTuple):
    """The kernel with batch norm folded in, the grid that it is rounded to, and the final bias."""

    kernel: tf.Tensor
    bias: tf.Tensor | None
    format: Format | None = None
    """The kernel's format, or None if the kernel stays float."""
    scale: tf.Tensor | None = None
    zero_point: tf.Tensor | None = None
    rounded: tf.Tensor | None = None
    """The kernel rounded to its grid, if that has been computed already."""

    def rounded_kernel(self) -> tf.Tensor:
        if self.format is None or self.rounded is not None:
            return self.kernel if self.rounded is None else self.rounded
        return _snap(self.kernel, self.format, self.scale, self.zero_point)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearStep(Step):
    """One call of a linear layer, up to its output quantizer. Channels come last."""

    view: View
    channels: int
    norm: Any
    """The batch norm that follows the layer, the layer itself if it is a batch norm, or None."""
    statistics_live: keras.Variable | None
    dynamic: Format | None
    """The format to which the input is rounded at run time, with a range per row or image.

    It is None unless the activations are dynamic.
    """

    @property
    def always_trains(self) -> bool:
        """Whether the source model pins its batch norm to `training=True`."""
        return bool(self.placement.training) and self.norm is not None

    def device_product(self) -> str:
        """Returns the view's kind of product, or "dense" if the target runs the layer as one."""
        if not (self.view.is_pointwise() and self.weights):
            return self.view.product
        (weights,), x = self.weights, self.outputs[0].format.element if self.outputs else None
        target, form = self.target or DEFAULT, (weights.weight_shape, weights.format.element)
        # With a dynamic input, XNNPACK gives each pixel a range in either form.
        is_dense = self.dynamic or (x and target.multiplies_pointwise(*form, x))
        return "dense" if is_dense else self.view.product

    def kernel_format(self) -> Format | None:
        """Returns the format of the deployed kernel, or None if that stays float."""
        if self.view.has_kernel():
            return self.weights[0].format if self.weights else None
        return Format(DEFAULT.gain, axis=-1) if self.outputs else None

    def input_scale(self) -> tf.Tensor | None:
        """Returns the input's scale, for rounding the bias, or None if the bias stays float.

        With grouped weights the sums have no single scale, so the result is None.
        """
        has_groups = any(quantizer.format.group_size for quantizer in self.weights)
        return None if has_groups else super().input_scale()

    def prepare(self, x: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        prepared = self.view.prepare(tf.cast(x, self.layer.compute_dtype))
        if mask is not keras_api.get_mask(prepared):
            keras_api.set_mask(prepared := tf.identity(prepared), mask)
        return prepared

    def mask_of(self, x: tf.Tensor) -> tf.Tensor | None:
        """Returns the mask that batch norm gets."""
        return keras_api.get_mask(x) if self.layer.supports_masking else None

    def multiply(self, x: tf.Tensor, kernel: tf.Tensor, training: bool = False) -> tf.Tensor:
        product = self.view.multiply_in_training if training else self.view.multiply
        return product(self._round_dynamically(x), tf.cast(kernel, x.dtype))

    def run(self, x: tf.Tensor, training: bool) -> Pending:
        """Multiplies a prepared input by the rounded kernel, and leaves the epilogue pending."""
        if training or self.always_trains:
            live_statistics = self.placement.training is not False
            return Pending(*self._train(x, live_statistics), self.plan.clamp)
        folded = self.folded()
        affine = None if folded.bias is None else ops.Affine(folded.bias)
        return Pending(self.multiply(x, folded.rounded_kernel()), affine, self.plan.clamp)

    def deployed(self) -> tuple[QuantizedTensor | np.ndarray, np.ndarray | None]:
        """Returns the device's kernel, and the bias in float, as a float runtime kernel adds it."""
        is_plain = self.placement.input_gain == 1 and all(own is None for own in self._fold())
        if self.view.is_table and self.weights and is_plain:
            table = np.asarray(tf.convert_to_tensor(self.view.stored_kernel()))
            return self.weights[0].deployed(table.T), None
        kernel, bias, fmt, scale, zero_point = self.folded()[:5]
        grid = None if fmt is None else Grid.of(fmt, scale, zero_point)
        kernel = np.asarray(kernel) if grid is None else grid.quantize(kernel)
        return kernel, None if bias is None else np.asarray(bias)

    def folded(self) -> Folded:
        """Returns the kernel, bias and grid that inference uses. Gradients flow through them."""
        if (known := prepared(self.link)) is not None:
            return known
        gain, bias = self._fold()
        kernel = self.view.kernel()
        if kernel is None:
            assert gain is not None
            if not self.outputs:
                return Folded(gain, bias)
            kernel, fmt = gain, Format(DEFAULT.gain, axis=-1)
            on = tf.cast(self.outputs[0].enabled, gain.dtype)
            scale, zero_point = tf.abs(gain) * (on / fmt.element.quant_max), tf.zeros_like(gain)
        elif not self.weights:
            return Folded(kernel if gain is None else kernel * gain, bias)
        elif (fmt := self.weights[0].format).group_size:  # No scale changes after rounding.
            kernel = kernel if gain is None else kernel * gain
            rounded, _, scale, zero_point = self.weights[0].apply(kernel)
            return Folded(kernel, bias, fmt, scale, zero_point, rounded)
        else:
            (quantizer,), factor = self.weights, self.rounding_factor()
            unrounded = kernel if factor is None else kernel * factor
            fmt, on = quantizer.format, tf.cast(quantizer.enabled, kernel.dtype)
            scale, zero_point = (tf.cast(v, kernel.dtype) for v in quantizer.apply(unrounded)[2:])
            if gain is not None:
                kernel *= gain
                scale *= tf.abs(gain) if _stretches(fmt) else 1
            kernel, scale = self._with_input_gain(kernel, scale)
        weights = self.plan.scheme.weights
        coarsen = next_power_of_two if weights and weights.power_of_two else lambda scale: scale
        scale = coarsen(tf.maximum(tf.stop_gradient(scale), _SMALLEST_SCALE * on))
        if bias is not None and (input_scale := self.input_scale()) is not None:
            # Tiny weights get a coarser scale, until the bias fits the accumulator.
            input_scale = tf.cast(input_scale, bias.dtype)
            reach = input_scale * DEFAULT.largest_bias
            needed = tf.stop_gradient(tf.math.divide_no_nan(tf.abs(bias), reach) * on)
            scale = coarsen(tf.maximum(scale, needed if fmt.per_channel else tf.reduce_max(needed)))
            bias = self._round_bias(bias, input_scale * scale)
        return Folded(kernel, bias, fmt, scale, zero_point)

    def weights_to_round(self) -> list[tuple[WeightQuantizer, tf.Tensor]]:
        """Returns the kernel's quantizer, and the kernel times `rounding_factor`."""
        kernel, factor = self.view.kernel(), self.rounding_factor()
        return [(q, kernel if factor is None else kernel * factor) for q in self.weights]

    def rounded_kernel(self, training: bool = False) -> tuple[tf.Tensor | None, tf.Tensor | None]:
        """Returns the kernel, rounded as deployed but with no batch norm in it, and its scale."""
        kernel, factor = self.view.kernel(), self.rounding_factor()
        if kernel is None or not self.weights:
            return kernel, None
        unrounded = kernel if factor is None else kernel * factor
        kernel, _, scale, _ = self.weights[0].apply(unrounded, training)
        if factor is None:
            return kernel, scale
        return kernel / factor, tf.cast(scale, kernel.dtype) / tf.abs(factor)

    def unnormalized(self, x: tf.Tensor) -> tf.Tensor:
        """Returns the tensor that batch norm sees in training, for a prepared input."""
        kernel, _ = self._with_input_gain(*self.rounded_kernel())
        z, bias = x if kernel is None else self.multiply(x, kernel), self.view.bias()
        return z if bias is None else z + tf.cast(bias, z.dtype)

    def _with_input_gain(self, kernel: Any, scale: Any) -> tuple[Any, Any]:
        gain = self.placement.input_gain
        return (kernel, scale) if gain == 1 else (multiply(gain, kernel), multiply(gain, scale))

    def _train(self, x: tf.Tensor, live_statistics: bool) -> tuple[tf.Tensor, ops.Affine | None]:
        kernel, scale = self._with_input_gain(*self.rounded_kernel(training=True))
        z = x if kernel is None else self.multiply(x, kernel, training=True)
        if self.norm is not None and live_statistics and self.norm.trainable:
            affine, live = self._normalize(z, self.mask_of(x))
        else:
            gain, bias = self._fold()
            if bias is None:
                return (z if gain is None else z * tf.cast(gain, z.dtype)), None
            affine, live = ops.Affine(bias, gain), None
        if scale is None or (input_scale := self.input_scale()) is None:
            return z, affine
        dtype = affine.offset.dtype
        # A bias that comes from batch statistics is not the deployed one, so it is not rounded.
        # A quantization step of 0 skips the rounding.
        step = tf.cast(scale, dtype) * tf.cast(input_scale, dtype)
        step *= 1 if live is None else tf.cast(1 - live, dtype)
        step *= 1 if affine.gain is None else tf.abs(affine.gain)
        return z, affine._replace(offset=self._round_bias(affine.offset, tf.stop_gradient(step)))

    def _normalize(self, z: tf.Tensor, mask: tf.Tensor | None) -> tuple[ops.Affine, tf.Tensor]:
        """Returns batch norm as an affine map, and the flag that is 0 once it is frozen.

        The map uses this batch's statistics, or the moving statistics once frozen.
        """
        norm = self.norm
        live = tf.convert_to_tensor(self.statistics_live)
        moving = [tf.convert_to_tensor(v) for v in (norm.moving_mean, norm.moving_variance)]
        is_fused = mask is None and not norm.synchronized
        if is_fused:
            z_mean, variance = ops.channel_moments(z, live)
        else:
            whole = self.view.restore(tf.cast(z, norm.variable_dtype))
            z_mean, variance = keras_api.batch_moments(norm, whole, mask)
        bias, is_live = self.view.bias(), live > 0
        mean = tf.where(is_live, z_mean if bias is None else z_mean + bias, moving[0])
        variance = tf.where(is_live, variance, moving[1])
        norm.moving_mean.assign(moving[0] + (mean - moving[0]) * (1 - norm.momentum))
        norm.moving_variance.assign(moving[1] + (variance - moving[1]) * (1 - norm.momentum))
        inverse_deviation = tf.math.rsqrt(variance + norm.epsilon)
        gain, offset = self._fold_norm(mean, inverse_deviation)
        if not is_fused:
            return ops.Affine(offset, gain), live
        return ops.Affine(offset, gain, z_mean, tf.square(inverse_deviation), live), live

    def _fold(self) -> tuple[tf.Tensor | None, tf.Tensor | None]:
        """Returns the gain and the bias that follow the product in inference."""
        if (norm := self.norm) is not None:
            # In float32 the last bit depends on the CPU and on the graph's optimizers.
            mean = tf.cast(norm.moving_mean, "float64")
            variance = tf.cast(norm.moving_variance, "float64")
            gain, bias = self._fold_norm(mean, tf.math.rsqrt(variance + norm.epsilon))
            return tf.cast(gain, norm.variable_dtype), tf.cast(bias, norm.variable_dtype)
        gain, bias, factor = self.view.gain(), self.view.bias(), self.placement.gain
        if factor != 1:
            gain = multiply(
                factor, tf.ones([], self.layer.variable_dtype) if gain is None else gain
            )
            bias = None if bias is None else multiply(factor, bias)
        return self._per_channel(gain), self._per_channel(bias)

    def _fold_norm(
        self, mean: tf.Tensor, inverse_deviation: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns batch norm's gain and offset, in the dtype of `mean`."""
        norm, bias = self.norm, self.view.bias()
        read = functools.partial(tf.cast, dtype=mean.dtype)
        gain = inverse_deviation * read(norm.gamma) if norm.scale else inverse_deviation
        shift = (mean if bias is None else mean - read(bias)) * gain
        return gain, read(norm.beta) - shift if norm.center else -shift

    def _per_channel(self, value: tf.Tensor | None) -> tf.Tensor | None:
        if value is None or value.shape == [self.channels]:
            return value
        return tf.broadcast_to(value, [self.channels])

    def rounding_factor(self) -> tf.Tensor | None:
        """Returns the part of the gain that changes which integers the kernel rounds to.

        If the scales absorb the gain's magnitude, only its sign matters. If the grid also has as
        many points below 0 as above, the sign does not matter either, and the result is None.
        """
        if not self.weights:
            return None
        fmt = self.weights[0].format
        if (_stretches(fmt) and fmt.element.is_balanced) or (gain := self._fold()[0]) is None:
            return None
        gain = tf.stop_gradient(tf.where(tf.abs(gain) < _SMALLEST_GAIN, _SMALLEST_GAIN, gain))
        return tf.sign(gain) if _stretches(fmt) else gain

    def _round_bias(self, bias: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
        fmt = Format(DEFAULT.bias, -1 if step.shape.rank else None)
        return _snap(bias, fmt, step, tf.constant(0, step.dtype, step.shape))

    def by_ranges(self, x: tf.Tensor, function: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        """Applies `function` to a dynamic input as a matrix, with one row for each range.

        For a dense layer, a row is an input vector or a group within one. For other layers, it is a
        whole image.
        """
        assert self.dynamic is not None
        padded, group, width = x, self.dynamic.group_size, x.shape[-1]
        if group and width % group:
            padded = tf.pad(x, [(0, 0)] * (len(x.shape) - 1) + [(0, -width % group)])
        shape = tf.shape(padded)
        size = (group or width) if self.device_product() == "dense" else tf.reduce_prod(shape[1:])
        y = tf.reshape(function(tf.reshape(padded, [-1, size])), shape)
        return tf.ensure_shape(y if padded is x else y[..., :width], x.shape)

    def _round_dynamically(self, x: tf.Tensor) -> tf.Tensor:
        if self.dynamic is None or not self.weights:
            return x
        element, enabled = self.dynamic.element, self.weights[0].enabled

        return self.by_ranges(
            x, lambda rows: ops.quantize_to_own_range(rows, element, 0, enabled).y
        )


def _stretches(fmt: Format) -> bool:
    """Whether a gain per channel can go into the scales."""
    return fmt.per_channel and not (fmt.element.power_of_two or fmt.group_size)


def _snap(x: tf.Tensor, fmt: Format, scale: Any, zero_point: Any) -> tf.Tensor:
    return ops.snap(x, scale, zero_point, fmt.element, axis=fmt.axis, gradient="identity")
