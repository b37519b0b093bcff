"""Resizing images."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from keras_qdq._catalog import registry
from keras_qdq._catalog.parts import CannotExpand, Parts, Primitive, Tensor, require_floats
from keras_qdq._catalog.products import times_matrix
from keras_qdq._catalog.registry import DeviceOp, Usage
from keras_qdq._catalog.rows import Range, Row, is_float
from keras_qdq._catalog.views import dimensions
from keras_qdq._saving import serializable


@serializable
class ToAspectRatio(Primitive):
    """Crops an image to the proportions of `size`, as `Resizing` does. With a `fill`, it pads."""

    fields = ("size", "first_axis")

    def call(self, inputs: tf.Tensor, fill: float | None = None) -> tf.Tensor:
        margins = self._margins(dimensions(inputs), fill)
        if fill is not None:
            return tf.pad(inputs, margins, constant_values=tf.cast(fill, inputs.dtype))
        ends = zip(margins, dimensions(inputs), strict=True)
        keys = [slice(before, size - after) for (before, after), size in ends]
        return inputs[(*[slice(None)] * self.first_axis, *keys[self.first_axis :][:2])]

    def _margins(self, shape: list[Any], fill: float | None) -> list[Any]:
        """Returns how many positions each end of each axis loses or gains."""
        margins, sizes = [[0, 0]] * len(shape), shape[self.first_axis :][:2]
        for n in (0, 1):
            size, fitting = sizes[n], sizes[1 - n] * self.size[n] // self.size[1 - n]
            larger = max if isinstance(size + fitting, int) else tf.maximum
            total = larger(size - larger(fitting, 1) if fill is None else fitting - size, 0)
            margins[self.first_axis + n] = [total // 2, total // 2 + total % 2 * (fill is None)]
        return margins

    def compute_output_spec(self, inputs: Tensor, fill: float | None = None) -> Tensor:
        shape, axes = list(inputs.shape), slice(self.first_axis, self.first_axis + 2)
        if None in shape[axes]:
            shape[axes] = None, None
        else:
            changes = np.sum(self._margins(shape, fill)[axes], 1) * (-1 if fill is None else 1)
            shape[axes] = (changes + shape[axes]).tolist()
        return keras.KerasTensor(shape, inputs.dtype)


@serializable
class ToCentre(ToAspectRatio):
    """Crops an image of a free size to `size`, or only to its aspect ratio if it is too small."""

    def _margins(self, shape: list[Any], fill: float | None) -> list[Any]:
        margins = super()._margins(shape, fill)
        excess = [old - new for old, new in zip(shape[self.first_axis :], self.size, strict=False)]
        is_large = tf.cast(tf.minimum(*excess) >= 0, "int32")
        for axis, total in enumerate(excess, self.first_axis):
            total = is_large * total + (1 - is_large) * sum(margins[axis])
            margins[axis] = [total // 2, total - total // 2]
        return margins


def _resizing(layer: keras.Operation) -> Row:
    return Row(Range.OPERANDS, makes_values=layer.interpolation != "nearest")


registry.add_layers(_resizing, "UpSampling2D Resizing")
registry.add_operations(_resizing, "Resize")
registry.add_classes(Row(Range.OPERANDS, fills=True), ToAspectRatio, ToCentre)


def _changes_aspect(layer: keras.Operation) -> bool:
    return any(getattr(layer, f"{way}_to_aspect_ratio", False) for way in ("crop", "pad"))


def _is_bilinear(layer: keras.Operation) -> bool:
    return layer.interpolation == "bilinear" and not getattr(layer, "antialias", False)


@registry.runs_as("UpSampling2D Resizing Resize")
def _resize_op(usage: Usage) -> DeviceOp | None:
    layer, shape = usage.layer, usage.shapes[0]
    if not _is_bilinear(layer) or _changes_aspect(layer) or len(shape) != 4:
        return None
    is_first = layer.data_format == "channels_first"
    sizes = tuple(layer.compute_output_spec(keras.KerasTensor(shape)).shape[1 + is_first :][:2])
    attrs = {"size": sizes} if None not in sizes else {"factors": tuple(layer.size)}
    return DeviceOp("resize_bilinear", attrs | {"half_pixel": True, "channels_first": is_first})


@registry.expands(layers.UpSampling2D, layers.Resizing, "Resize")
def _resize(parts: Parts, x: Any) -> Tensor:
    """Expands a resize that changes the aspect ratio, or that uses a filter that devices lack.

    The crop or padding becomes a separate layer. The filter becomes one matrix product per axis.
    """
    layer = parts.source
    if not _changes_aspect(layer) and (_is_bilinear(layer) or layer.interpolation == "nearest"):
        raise CannotExpand("it is a single operation already")
    if not isinstance(x, keras.KerasTensor):
        raise CannotExpand("it takes a dict of images and labels")
    require_floats(result := layer.compute_output_spec(x))
    limits = None if is_float(x) else np.iinfo(x.dtype)  # Keras keeps pixels within their type.
    x = x if x.dtype == result.dtype else ops.cast(x, result.dtype)
    first = len(x.shape) - (2 if layer.data_format == "channels_first" else 3)
    size, antialias = tuple(result.shape[first:][:2]), getattr(layer, "antialias", False)
    if _changes_aspect(layer):
        fill = float(layer.fill_value) if layer.pad_to_aspect_ratio else None
        x = parts.make("aspect", ToAspectRatio, x, size=size, first_axis=first)(x, fill=fill)
        return ops.image.resize(
            x, size, layer.interpolation, antialias, data_format=layer.data_format
        )
    if None in x.shape[first:][:2]:
        raise CannotExpand(f"a {layer.interpolation} filter needs an image of a fixed size")
    for axis, new in enumerate(size, first):
        identity = np.eye(old := x.shape[axis], dtype=np.float32)[:, None]
        with tf.init_scope():
            matrix = tf.image.resize(identity, (new, 1), layer.interpolation, antialias=antialias)
        x = times_matrix(x, np.reshape(matrix, (new, old)), axis)
    return x if limits is None else ops.clip(x, limits.min, limits.max)


@registry.expands(layers.CenterCrop, needs_fixed_sizes=True)
def _center_crop(parts: Parts, x: Any) -> Tensor:
    """Expands `CenterCrop` into a crop and a resize, since Keras enlarges too small an image."""
    layer = parts.source
    if not isinstance(x, keras.KerasTensor):
        raise CannotExpand("it takes a dict of images and labels")
    size = layer.height, layer.width
    first = len(x.shape) - (2 if layer.data_format == "channels_first" else 3)
    is_free = None in (old := x.shape[first:][:2])
    if not is_free and np.all(np.subtract(old, size) >= 0):
        raise CannotExpand("it is a single operation already")
    x = ops.cast(x, layer.compute_dtype)
    x = parts.call("crop", ToCentre if is_free else ToAspectRatio, x, size=size, first_axis=first)
    return ops.image.resize(x, size, data_format=layer.data_format)


def _upsample_by_resizing(layer: layers.UpSampling2D) -> None:
    """Makes nearest upsampling one resize op. Keras uses a TILE and two reshapes for each axis."""

    def call(inputs: tf.Tensor) -> tf.Tensor:
        sizes = [n * factor for n, factor in zip(dimensions(inputs)[1:3], layer.size, strict=True)]
        # Only powers of two have exact reciprocals. For other factors, sampling at the pixel
        # centres is safe from the rounding error.
        is_centred = any(factor & (factor - 1) for factor in layer.size)
        resize = tf.raw_ops.ResizeNearestNeighbor
        return resize(images=inputs, size=sizes, half_pixel_centers=is_centred)

    is_plain = layer.interpolation == "nearest" and layer.data_format == "channels_last"
    if is_plain and registry.known_class(layer, [layers.UpSampling2D]):
        layer.call = call


registry.EXPORT_CHANGES[layers.UpSampling2D] = _upsample_by_resizing
