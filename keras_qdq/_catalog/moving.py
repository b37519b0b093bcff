"""Layers that move or select values, and so keep the range of their input."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from keras_qdq._catalog.parts import CannotOpen, Parts, Primitive, Tensor
from keras_qdq._catalog.registry import (
    EXPORT_CHANGES,
    MASK_READERS,
    MICROCONTROLLER_CALLS,
    Usage,
    add_classes,
    add_layers,
    add_operations,
    expands,
    runs_as,
)
from keras_qdq._catalog.rows import MOVES, Range, Row
from keras_qdq._saving import serializable
from keras_qdq._targets.arithmetic.kernels import Kernel


@serializable
class RepeatBatch(Primitive):
    """Repeats a batch of one until it is as long as the batch `like`."""

    def call(self, inputs: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        return tf.gather(inputs, tf.zeros(tf.shape(like)[:1], tf.int32))

    def compute_output_spec(
        self, inputs: keras.KerasTensor, like: keras.KerasTensor
    ) -> keras.KerasTensor:
        return keras.KerasTensor((like.shape[0], *inputs.shape[1:]), inputs.dtype)


def _resizing(layer: keras.Operation) -> Row:
    return Row(Range.OPERANDS, makes_values=layer.interpolation != "nearest")


add_layers(
    MOVES,
    """Maximum Minimum Flatten Reshape Permute RepeatVector CenterCrop RandomCrop
    ZeroPadding1D ZeroPadding2D ZeroPadding3D Cropping1D Cropping2D Cropping3D
    UpSampling1D UpSampling3D""",
)
add_layers(Row(Range.OPERANDS, takes_constants=True), "Concatenate")
add_layers(_resizing, "UpSampling2D Resizing")
add_operations(
    MOVES,
    """Reshape Ravel Transpose Moveaxis Swapaxes ExpandDims Squeeze Split Unstack Concatenate Stack
    Hstack Vstack Repeat Tile BroadcastTo Flip Roll Take TakeAlongAxis DepthToSpace SpaceToDepth""",
)
add_operations(Row(Range.OPERANDS, slices=True), "GetItem Slice")
add_operations(Row(Range.OPERANDS, fills=True), "Where Pad Maximum Minimum")
add_operations(_resizing, "Resize")
add_classes(Row(Range.OPERANDS, reads_first_only=True, takes_constants=True), RepeatBatch)
MASK_READERS.extend([layers.Maximum, layers.Minimum])


@runs_as("UpSampling2D Resizing Resize")
def _resize_kernel(usage: Usage) -> Kernel | None:
    extras = "antialias", "crop_to_aspect_ratio", "pad_to_aspect_ratio"
    is_plain = not any(getattr(usage.layer, name, False) for name in extras)
    has_size = None not in resized_axes(usage.layer, usage.shapes[0]).values()
    is_known = usage.layer.interpolation == "bilinear" and is_plain and has_size
    return Kernel.BILINEAR if is_known else None


def resized_axes(layer: keras.Operation, shape: tuple[int | None, ...]) -> dict[int, Any]:
    """The new sizes by axis; None where the old one is unknown."""
    first = len(shape) - (2 if layer.data_format == "channels_first" else 3)
    sizes = layer.compute_output_spec(keras.KerasTensor(shape)).shape
    return {axis: shape[axis] and sizes[axis] for axis in (first, first + 1)}


def _upsample(layer: layers.UpSampling2D, call: Callable[..., Any], x: tf.Tensor) -> tf.Tensor:
    """Keras's own repeats with TILE."""
    if layer.interpolation != "nearest" or layer.data_format != "channels_last":
        return call(x)
    return tf.raw_ops.ResizeNearestNeighbor(images=x, size=np.multiply(x.shape[1:3], layer.size))


MICROCONTROLLER_CALLS[layers.UpSampling2D] = _upsample


def _get_item(x: tf.Tensor, key: Any) -> tf.Tensor:
    """With new axes apart. LiteRT's converter takes those in a slice only if it knows all sizes."""
    keys = list(key) if isinstance(key, tuple | list) else [key]
    if None not in x.shape or not any(k is None for k in keys):
        return x[tuple(keys)]
    whole = [slice(None)] * (len(x.shape) - sum(k is not None and k is not ... for k in keys))
    keys = [own for k in keys for own in (whole if k is ... else [k])]
    if any(k not in (None, slice(None)) for k in keys):
        x = x[tuple(k for k in keys if k is not None)]
    for axis, k in enumerate(k for k in keys if not isinstance(k, int)):
        x = tf.expand_dims(x, axis) if k is None else x
    return x


EXPORT_CHANGES["GetItem"] = lambda operation: setattr(operation, "call", _get_item)


@expands("ExtractPatches")
def _patches(parts: Parts, x: Tensor) -> Tensor:
    op = parts.source
    size, strides = ((keras.tree.flatten(v or op.size) * 2)[:2] for v in (op.size, op.strides))
    is_image = len(x.shape) == 4 and None not in x.shape[1:] and op.data_format == "channels_last"
    is_dense = strides == size and np.max(op.dilation_rate) == 1 and np.size(op.size) < 3
    if not (is_image and is_dense) or np.mod(x.shape[1:3], size).any():
        raise CannotOpen("only patches that tile an image of known size have an integer form")
    rows, columns = x.shape[1] // size[0], x.shape[2] // size[1]
    x = ops.reshape(x, (-1, rows, size[0], columns, size[1] * x.shape[3]))
    return ops.reshape(ops.transpose(x, (0, 1, 3, 2, 4)), (-1, rows, columns, size[0] * x.shape[4]))
