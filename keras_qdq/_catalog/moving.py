"""Layers that move or select values, and so keep the range of their input."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from keras_qdq._catalog import registry
from keras_qdq._catalog.parts import CannotOpen, Parts, Primitive, Tensor
from keras_qdq._catalog.registry import DeviceOp, Usage, add_classes, add_layers, add_operations
from keras_qdq._catalog.rows import MOVES, Range, Row
from keras_qdq._catalog.views import dimensions
from keras_qdq._saving import serializable


@serializable
class RepeatBatch(Primitive):
    """Repeats a batch of one until it is as long as the batch `like`."""

    def call(self, inputs: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        return tf.gather(inputs, tf.zeros(tf.shape(like)[:1], tf.int32))

    def compute_output_spec(self, inputs: Tensor, like: Tensor) -> Tensor:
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
registry.MASK_READERS.extend([layers.Maximum, layers.Minimum])


@registry.runs_as("UpSampling2D Resizing Resize")
def _resize_op(usage: Usage) -> DeviceOp | None:
    layer, shape = usage.layer, usage.shapes[0]
    is_first = layer.data_format == "channels_first"
    extras = "antialias", "crop_to_aspect_ratio", "pad_to_aspect_ratio"
    is_plain = layer.interpolation == "bilinear" and not any(getattr(layer, n, 0) for n in extras)
    if not is_plain or len(shape) != 4 or None in shape[1 + is_first :][:2]:
        return None
    sizes = tuple(layer.compute_output_spec(keras.KerasTensor(shape)).shape[1 + is_first :][:2])
    return DeviceOp("resize_bilinear", {"half_pixel": True, "channels_first": is_first}, (sizes,))


def _upsample_by_resizing(layer: layers.UpSampling2D) -> None:
    """Keras's own repeats each axis with a TILE and two reshapes."""

    def call(inputs: tf.Tensor) -> tf.Tensor:
        sizes = [n * factor for n, factor in zip(dimensions(inputs)[1:3], layer.size, strict=True)]
        # Only powers of two have exact reciprocals. For others, the centres are the safe places.
        is_centred = any(factor & (factor - 1) for factor in layer.size)
        resize = tf.raw_ops.ResizeNearestNeighbor
        return resize(images=inputs, size=sizes, half_pixel_centers=is_centred)

    is_plain = layer.interpolation == "nearest" and layer.data_format == "channels_last"
    if is_plain and registry.known_class(layer, [layers.UpSampling2D]):
        layer.call = call


registry.EXPORT_CHANGES[layers.UpSampling2D] = _upsample_by_resizing


@registry.expands("ExtractPatches")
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
