"""Pooling and reductions."""

import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from keras_qdq._catalog import registry
from keras_qdq._catalog.moving import Rounded
from keras_qdq._catalog.parts import CannotExpand, Parts, Primitive, Tensor, along
from keras_qdq._catalog.registry import DeviceOp, Usage
from keras_qdq._catalog.rows import COMPUTES, MOVES, Range, Row
from keras_qdq._catalog.views import dimensions, up_to_last_window
from keras_qdq._saving import serializable


@serializable
class MaskedMean(Primitive):
    """Divides the sum along `axis` by the number of `valid` time steps. Other steps must be 0."""

    fields = ("axis", "keepdims")

    def call(self, inputs: tf.Tensor, valid: tf.Tensor) -> tf.Tensor:
        total = functools.partial(tf.reduce_sum, axis=self.axis, keepdims=self.keepdims)
        return total(inputs) / tf.maximum(total(tf.cast(valid, inputs.dtype)), 1)

    def compute_output_spec(self, inputs: Tensor, valid: Tensor) -> Tensor:
        like = ops.sum(keras.KerasTensor(inputs.shape), self.axis, self.keepdims)
        return keras.KerasTensor(like.shape, inputs.dtype)


def _span(size: Any, number: int, count: int) -> slice:
    """Returns the positions that one of `count` adaptive windows covers."""
    return slice(number * size // count, ((number + 1) * size + count - 1) // count)


@serializable
class AdaptiveWindow(Primitive):
    """Cuts one of `count` windows out of an axis whose size is free."""

    fields = ("axis", "number", "count")

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        size = dimensions(inputs)[self.axis]
        return along(inputs, self.axis, _span(size, self.number, self.count))

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return tuple(None if axis == self.axis else size for axis, size in enumerate(input_shape))


@serializable
class SkippingMaxPool(Primitive):
    """Pools a volume with "same" padding, and with strides that leave gaps between the windows."""

    fields = ("pool_size", "strides", "data_format")
    padding, pool = "same", staticmethod(ops.max_pool)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        first_axis = 1 + (self.data_format == "channels_first")
        return self._pooled(up_to_last_window(inputs, self.pool_size, self.strides, first_axis))

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self._pooled(keras.KerasTensor(input_shape)).shape

    def _pooled(self, x: Any) -> Any:
        return self.pool(x, tuple(self.pool_size), tuple(self.strides), "same", self.data_format)


@serializable
class SkippingAveragePool(SkippingMaxPool):
    pool = staticmethod(ops.average_pool)


_ADAPTIVE = [getattr(layers, name) for name in dir(layers) if name.startswith("Adaptive")]
_AVERAGES = Row(Range.OPERANDS, makes_values=True, has_ties=True)

registry.add_layers(_AVERAGES, "AveragePooling1D AveragePooling2D AveragePooling3D")
registry.add_layers(COMPUTES, "GlobalAveragePooling1D GlobalAveragePooling2D")
registry.add_layers(COMPUTES, "GlobalAveragePooling3D")
registry.add_layers(MOVES, "MaxPooling1D MaxPooling2D MaxPooling3D")
registry.add_layers(MOVES, "GlobalMaxPooling1D GlobalMaxPooling2D GlobalMaxPooling3D")
registry.add_operations(_AVERAGES, "AveragePool")
registry.add_operations(COMPUTES, "Mean Sum")
registry.add_operations(MOVES, "MaxPool Max Amax Min Amin")
registry.add_classes(COMPUTES, MaskedMean)
registry.add_classes(MOVES, AdaptiveWindow, SkippingMaxPool)
registry.add_classes(_AVERAGES, SkippingAveragePool)


@registry.runs_as("AveragePooling1D AveragePooling2D AveragePooling3D AveragePool")
@registry.runs_as("SkippingAveragePool")
def _average_op(usage: Usage) -> DeviceOp:
    layer, rank = usage.layer, len(usage.shapes[0]) - 2
    sizes = layer.pool_size, layer.strides or layer.pool_size
    window, strides = (tuple(np.broadcast_to(own, rank).tolist()) for own in sizes)
    padding = "same" if layer.padding.lower() == "same" else ((0, 0),) * rank
    attrs = {"window": window, "strides": strides, "padding": padding}
    attrs["channels_first"] = layer.data_format == "channels_first"
    return DeviceOp("average_pool", attrs)


@registry.runs_as("GlobalAveragePooling1D GlobalAveragePooling2D GlobalAveragePooling3D Mean Sum")
def _reduction_op(usage: Usage) -> DeviceOp | None:
    layer, rank = usage.layer, len(usage.shapes[0])
    if usage.is_masked and isinstance(layer, keras.layers.GlobalAveragePooling1D):
        return None
    if registry.is_layer(layer):
        axes = range(1, rank - 1) if layer.data_format == "channels_last" else range(2, rank)
    else:
        axes = range(rank) if layer.axis is None else keras.tree.flatten(layer.axis)
    attrs = {"axes": tuple(sorted(axis % rank for axis in axes)), "keepdims": layer.keepdims}
    return DeviceOp("sum" if registry.operation_name(layer) == "Sum" else "mean", attrs)


@registry.runs_as("MaskedMean")
def _masked_mean_op(usage: Usage) -> DeviceOp:
    return DeviceOp("masked_mean", {"axes": (usage.layer.axis,), "keepdims": usage.layer.keepdims})


@registry.expands(layers.GlobalAveragePooling1D)
def _masked_average(parts: Parts, x: Tensor, mask: Tensor | None = None) -> Tensor:
    if mask is None:
        raise CannotExpand("it is a single operation already")
    axis = 1 if parts.source.data_format == "channels_last" else 2
    valid = ops.expand_dims(mask if mask.dtype == "bool" else ops.cast(mask, "bool"), 3 - axis)
    mean = parts.make("mean", MaskedMean, x, axis=axis, keepdims=parts.source.keepdims)
    return mean(ops.where(valid, x, 0.0), valid)


@registry.expands(layers.MaxPooling3D, layers.AveragePooling3D, in_any_scheme=True)
@registry.expands("MaxPool", "AveragePool", in_any_scheme=True)
def _skipping_pooling(parts: Parts, x: Tensor) -> Tensor:
    layer = parts.source
    if len(x.shape) != 5 or layer.padding.lower() != "same":
        raise CannotExpand("it is a single operation already")
    sizes = layer.pool_size, layer.strides or layer.pool_size
    window, strides = (np.broadcast_to(own, 3).tolist() for own in sizes)
    if max(np.subtract(strides, window)) < 2:
        raise CannotExpand("it is a single operation already")
    is_max = isinstance(layer, layers.MaxPooling3D) or registry.operation_name(layer) == "MaxPool"
    cls = SkippingMaxPool if is_max else SkippingAveragePool
    order = layer.data_format or keras.config.image_data_format()
    return parts.call("pool", cls, x, pool_size=window, strides=strides, data_format=order)


@registry.expands(*_ADAPTIVE, "AdaptiveAveragePool", "AdaptiveMaxPool", needs_fixed_sizes=True)
def _adaptive_pooling(parts: Parts, x: Tensor) -> Tensor:
    """Expands into plain pooling where windows tile the input, else one reduction per window."""
    layer, rank = parts.source, len(x.shape) - 2
    is_max, first = "Max" in type(layer).__name__, 1 + (layer.data_format == "channels_first")
    sizes, counts = x.shape[first:][:rank], np.broadcast_to(layer.output_size, rank).tolist()
    reduce = functools.partial(ops.max if is_max else ops.mean, keepdims=True)
    if set(counts) == {1}:
        return reduce(x, list(range(first, first + rank)))

    def window(x: Tensor, axis: int, number: int, count: int) -> Tensor:
        if x.shape[axis]:
            return along(x, axis, _span(x.shape[axis], number, count))
        place = {"axis": axis, "number": number, "count": count}
        return parts.call(f"window_{axis}_{number}", AdaptiveWindow, x, **place)

    x, tiles = parts.call("rounded", Rounded, x), []
    for axis, (size, count) in enumerate(zip(sizes, counts, strict=True), first):
        is_tiled = None not in sizes and size % count == 0
        tiles.append(size // count if is_tiled else 1)
        if not is_tiled:
            windows = (window(x, axis, number, count) for number in range(count))
            x = ops.concatenate([reduce(own, axis) for own in windows], axis)
    pool = ops.max_pool if is_max else ops.average_pool
    return pool(x, tiles, tiles, data_format=layer.data_format) if max(tiles) > 1 else x
