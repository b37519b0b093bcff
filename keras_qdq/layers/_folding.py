"""A linear layer with its batch norm and ReLU, as trained and as deployed.

Training multiplies by the rounded kernel and then applies batch norm. Inference folds batch norm
into kernel and bias first. A gain per channel only stretches that channel's scale, so both round
to the same integers.
"""

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import tensorflow as tf

from keras_qdq._internals import keras_api
from keras_qdq._schemes import INT8_WEIGHTS, spec_format
from keras_qdq.layers._fake_quant import epilogue
from keras_qdq.layers._linear import ConvTranspose, Dense, Linear
from keras_qdq.layers._probe import current_probe
from keras_qdq.ops import _layer_ops as ops

if TYPE_CHECKING:
    from keras_qdq.layers._quantized import Quantized

_INT32_MAX = 2**31 - 1
_BIAS_LIMIT = 2.0**30  # Leaves half of an int32 accumulator for the products.
_SMALLEST_SCALE = 1e-20  # Keeps `input_scale * weight_scale` a normal float.
_SMALLEST_GAIN = 1e-12


class Deployed(NamedTuple):
    """The numbers that the device gets, as floats that lie on their grids."""

    kernel: tf.Tensor
    bias: tf.Tensor | None
    format: ops.IntType | None = None
    """None if the kernel stays float."""
    scale: tf.Tensor | None = None
    zero_point: tf.Tensor | None = None


@dataclasses.dataclass(frozen=True)
class FoldedLinear:
    owner: "Quantized"
    view: Linear

    def prepare(self, x: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        prepared = self.view.prepare(tf.cast(x, self.view.layer.compute_dtype))
        if mask is not keras_api.get_mask(prepared):
            keras_api.set_mask(prepared := tf.identity(prepared), mask)
        return prepared

    def multiply(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return self.view.multiply(self._round_dynamically(x), tf.cast(kernel, x.dtype))

    def infer(self, x: tf.Tensor, site: int) -> tf.Tensor:
        """Inference on a prepared input, up to the output quantizer."""
        z, affine = self.product(x, site, False, bool(self.owner.placement.training))
        return epilogue(z, self.owner.clamp(), affine)

    def product(
        self, x: tf.Tensor, site: int, training: bool | None, live_statistics: bool
    ) -> tuple[tf.Tensor, ops.Affine | None]:
        """The product with the rounded kernel, and the bias or batch norm that remains."""
        if training or (live_statistics and self.owner.norm() is not None):
            mask = keras_api.get_mask(x) if self.owner.layer.supports_masking else None
            return self._train(x, site, live_statistics, mask)
        deployed = self.deployed(site)
        affine = None if deployed.bias is None else ops.Affine(deployed.bias)
        return self.multiply(x, deployed.kernel), affine

    def deployed(self, site: int) -> Deployed:
        """Kernel and bias with batch norm folded in, rounded as on the device."""
        owner = self.owner
        gain, bias = self._fold()
        kernel = self.view.kernel()
        if kernel is None:
            assert gain is not None
            if not owner.output_quantizers:
                return Deployed(gain, bias)
            # A channel has one weight, which 8 bits hold exactly whatever the scheme.
            kernel, fmt = gain, spec_format(INT8_WEIGHTS)
            on = tf.cast(owner.output_quantizers[0].enabled, gain.dtype)
            scale, zero_point = tf.abs(gain) * (on / fmt.quant_max), tf.zeros_like(gain)
        elif not owner.weight_quantizers:
            return Deployed(kernel if gain is None else kernel * gain, bias)
        else:
            quantizer = owner.weight_quantizers[0]
            fmt, on = quantizer.format, tf.cast(quantizer.enabled, kernel.dtype)
            grid = quantizer.apply(self.kernel_to_round())
            scale, zero_point = (tf.cast(v, kernel.dtype) for v in (grid.scale, grid.zero_point))
            if gain is not None:
                kernel *= gain
                scale *= 1 if quantizer.axis is None else tf.abs(gain)
        scale = tf.maximum(tf.stop_gradient(scale), _SMALLEST_SCALE * on)
        input_scale = owner.input_scale(site)
        if bias is not None and input_scale is not None:
            input_scale = tf.cast(input_scale, bias.dtype)
            needed = tf.math.divide_no_nan(tf.abs(bias), input_scale * _BIAS_LIMIT) * on
            needed = tf.stop_gradient(needed if scale.shape.rank else tf.reduce_max(needed))
            scale = tf.maximum(scale, needed)
            bias = _round_bias(bias, input_scale * scale)
        kernel = _snap(kernel, scale, zero_point, fmt.quant_min, fmt.quant_max)
        return Deployed(kernel, bias, fmt, scale, zero_point)

    def kernel_to_round(self) -> tf.Tensor:
        """The kernel, with as much of the fold in it as changes its integers."""
        kernel, factor = self.view.kernel(), self._rounding_factor()
        return kernel if factor is None else kernel * factor

    def _train(
        self, x: tf.Tensor, site: int, live_statistics: bool, mask: tf.Tensor | None
    ) -> tuple[tf.Tensor, ops.Affine | None]:
        owner, scale = self.owner, None
        kernel, factor = self.view.kernel(), self._rounding_factor()
        if kernel is not None and owner.weight_quantizers:
            kernel = kernel if factor is None else kernel * factor
            kernel, _, scale, _ = owner.weight_quantizers[0].apply(kernel, training=True)
            if factor is not None:
                kernel, scale = kernel / factor, tf.cast(scale, kernel.dtype) / tf.abs(factor)
        z = x if kernel is None else self.multiply(x, kernel)
        norm = owner.norm()
        if norm is not None and live_statistics and norm.trainable:
            affine, live = self._normalize(z, mask)
        else:
            gain, bias = self._fold()
            if bias is None:
                return (z if gain is None else z * tf.cast(gain, z.dtype)), None
            affine, live = ops.Affine(bias, gain), None
        input_scale = owner.input_scale(site)
        if scale is None or input_scale is None:
            return z, affine
        dtype = affine.offset.dtype
        # A bias that comes from batch statistics is not the deployed one, and a step of 0 skips it.
        step = tf.cast(scale, dtype) * tf.cast(input_scale, dtype)
        step *= 1 if live is None else tf.cast(1 - live, dtype)
        step *= 1 if affine.gain is None else tf.abs(affine.gain)
        return z, affine._replace(offset=_round_bias(affine.offset, tf.stop_gradient(step)))

    def rounded_kernel(self) -> tf.Tensor | None:
        """The kernel with its deployed integers, and with no batch norm folded in."""
        if not self.owner.weight_quantizers:
            return self.view.kernel()
        kernel = self.owner.weight_quantizers[0].apply(self.kernel_to_round()).y
        return kernel if (factor := self._rounding_factor()) is None else kernel / factor

    def unnormalized(self, x: tf.Tensor) -> tf.Tensor:
        """What batch norm gets to see in training, for a prepared input."""
        kernel = self.rounded_kernel()
        z, bias = x if kernel is None else self.multiply(x, kernel), self.view.bias()
        return z if bias is None else z + tf.cast(bias, z.dtype)

    def _normalize(self, z: tf.Tensor, mask: tf.Tensor | None) -> tuple[ops.Affine, tf.Tensor]:
        """Batch norm on this batch's statistics, or on the moving ones once frozen."""
        norm = self.owner.norm()
        live = tf.convert_to_tensor(self.owner.statistics_live)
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
        """The gain and the bias that follow the product, in inference."""
        if (norm := self.owner.norm()) is not None:
            inverse_deviation = tf.math.rsqrt(norm.moving_variance + norm.epsilon)
            return self._fold_norm(tf.convert_to_tensor(norm.moving_mean), inverse_deviation)
        gain, bias, factor = self.view.gain(), self.view.bias(), self.owner.placement.gain
        if factor != 1:
            gain = tf.constant(factor, self.view.layer.variable_dtype) * (
                1 if gain is None else gain
            )
            bias = None if bias is None else bias * factor
        return self._per_channel(gain), self._per_channel(bias)

    def _fold_norm(
        self, mean: tf.Tensor, inverse_deviation: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        norm, bias = self.owner.norm(), self.view.bias()
        gain = inverse_deviation * norm.gamma if norm.scale else inverse_deviation
        shift = (mean if bias is None else mean - bias) * gain
        return gain, norm.beta - shift if norm.center else -shift

    def _per_channel(self, value: tf.Tensor | None) -> tf.Tensor | None:
        if value is None or value.shape == [self.owner.channels]:
            return value
        return tf.broadcast_to(value, [self.owner.channels])

    def _rounding_factor(self) -> tf.Tensor | None:
        """Per tensor, the whole gain changes the integers. On a lopsided grid, its sign does."""
        if not self.owner.weight_quantizers:
            return None
        quantizer = self.owner.weight_quantizers[0]
        fmt, per_channel = quantizer.format, quantizer.axis is not None
        if per_channel and fmt.symmetric and fmt.quant_min == -fmt.quant_max:
            return None
        if (gain := self._fold()[0]) is None:
            return None
        gain = tf.stop_gradient(tf.where(tf.abs(gain) < _SMALLEST_GAIN, _SMALLEST_GAIN, gain))
        return tf.sign(gain) if per_channel else gain

    def dynamic_format(self) -> ops.IntType | None:
        """The format to which the input is rounded at run time, if it is."""
        spec = self.owner.scheme.activations
        if spec is None or spec.observer != "dynamic" or not self.owner.weight_quantizers:
            return None
        # A transposed convolution runs in float, on dequantized weights.
        return None if isinstance(self.view, ConvTranspose) else spec_format(spec)

    def _round_dynamically(self, x: tf.Tensor) -> tf.Tensor:
        """Under a dynamic scheme, rounds each row, or each image, to its own range."""
        probe = current_probe()
        if (fmt := self.dynamic_format()) is None or (probe and not probe.rounds):
            return x
        shape = tf.shape(x)
        size = shape[-1] if isinstance(self.view, Dense) else tf.reduce_prod(shape[1:])
        rows = tf.reshape(x, [-1, size])
        rounded = ops.quantize(
            rows,
            tf.zeros([2, tf.shape(rows)[0]]),
            fmt,
            axis=0,
            enabled=self.owner.weight_quantizers[0].enabled,
            observe=1.0,
            gradient="identity",
        )
        return tf.ensure_shape(tf.reshape(rounded.y, shape), x.shape)


def _round_bias(bias: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
    return _snap(bias, step, tf.constant(0, step.dtype, step.shape), -_INT32_MAX, _INT32_MAX)


def _snap(x: tf.Tensor, scale: tf.Tensor, zero_point: tf.Tensor, low: int, high: int) -> tf.Tensor:
    axis = -1 if scale.shape.rank else None
    return ops.snap(
        x, scale, zero_point, quant_min=low, quant_max=high, axis=axis, gradient="identity"
    )
