"""Layers that move or select values, and so keep the range of their input."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from keras_qdq._catalog import registry
from keras_qdq._catalog.parts import CannotExpand, Parts, Primitive, Tensor, along
from keras_qdq._catalog.registry import add_classes, add_layers, add_operations
from keras_qdq._catalog.rows import MOVES, Range, Row
from keras_qdq._catalog.sizes import flags_like
from keras_qdq._saving import serializable


@serializable
class RepeatBatch(Primitive):
    """Repeats a batch of one sample until it has the batch size of `like`."""

    def call(self, inputs: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        return tf.gather(inputs, tf.zeros(tf.shape(like)[:1], tf.int32))

    def compute_output_spec(self, inputs: Tensor, like: Tensor) -> Tensor:
        return keras.KerasTensor((like.shape[0], *inputs.shape[1:]), inputs.dtype)


@serializable
class Rounded(Primitive):
    """Returns its input. Its purpose is to make the rewrite put that input on a grid."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.identity(inputs)


add_layers(
    MOVES,
    """Maximum Minimum Flatten Reshape Permute RepeatVector CenterCrop RandomCrop
    ZeroPadding1D ZeroPadding2D ZeroPadding3D Cropping1D Cropping2D Cropping3D
    UpSampling1D UpSampling3D""",
)
add_layers(Row(Range.OPERANDS, takes_constants=True), "Concatenate")
add_operations(
    MOVES,
    """Reshape Ravel Transpose Moveaxis Swapaxes ExpandDims Squeeze Split Unstack Concatenate Stack
    Hstack Vstack Dstack Append ArraySplit Hsplit Vsplit Dsplit Repeat Tile BroadcastTo Flip Fliplr
    Flipud Rot90 Roll Rearrange Take Tril Triu DepthToSpace SpaceToDepth CropImages PadImages
    ExtractSequences""",
)
add_operations(Row(Range.OPERANDS, slices=True), "GetItem Slice")
add_operations(Row(Range.OPERANDS, fills=True), "Where Pad Maximum Minimum")
add_classes(MOVES, Rounded)
add_classes(Row(Range.OPERANDS, reads_first_only=True, takes_constants=True), RepeatBatch)
registry.MASK_READERS.extend([layers.Maximum, layers.Minimum])


def _skip_choosing_a_crop(layer: layers.RandomCrop) -> None:
    """Stops `RandomCrop` from choosing a crop position, which needs fixed sizes.

    Keras chooses a position even in inference, where it makes no random crop.
    """
    layer.get_random_transformation = lambda *args, **kwargs: None


registry.EXPORT_CHANGES[layers.RandomCrop] = _skip_choosing_a_crop


@registry.expands("ExtractPatches")
def _patches(parts: Parts, x: Tensor) -> Tensor:
    """Expands patch extraction into a transpose if the patches tile the image, else into slices.

    There is one slice for each tap of the window.
    """
    op = parts.source
    size, strides, rates = (
        (keras.tree.flatten(v or op.size) * 2)[:2] for v in (op.size, op.strides, op.dilation_rate)
    )
    if len(x.shape) != 4 or op.data_format != "channels_last" or np.size(op.size) > 2:
        raise CannotExpand("only patches of images with their channels last have an integer form")
    is_known = None not in x.shape[1:]
    if is_known and strides == size and rates == [1, 1] and not np.mod(x.shape[1:3], size).any():
        return _tiles(x, *size)
    if op.padding.lower() == "same" and not is_known:
        raise CannotExpand("it pads an image of unknown size")
    x = parts.call("rounded", Rounded, x)
    for axis in (2, 1):
        stride, rate = strides[axis - 1], rates[axis - 1]
        reach = (size[axis - 1] - 1) * rate + 1
        if op.padding.lower() == "same":
            total = max(reach - 1 - (x.shape[axis] - 1) % stride, 0)
            x = ops.pad(
                x, [(total // 2, total - total // 2) if n == axis else (0, 0) for n in range(4)]
            )
        keys = [np.s_[n : (n + 1 - reach) or None : stride] for n in range(0, reach, rate)]
        x = ops.concatenate([along(x, axis, key) for key in keys], -1)
    return x


def _tiles(x: Tensor, height: int, width: int) -> Tensor:
    rows, columns = x.shape[1] // height, x.shape[2] // width
    x = ops.reshape(x, (-1, rows, height, columns, width * x.shape[3]))
    return ops.reshape(ops.transpose(x, (0, 1, 3, 2, 4)), (-1, rows, columns, height * x.shape[4]))


@registry.expands("ZerosLike", "OnesLike", "FullLike")
def _filled_like(parts: Parts, x: Tensor, fill_value: Any = None) -> Tensor:
    """Expands `zeros_like`, `ones_like` and `full_like` into a `where`.

    Zeros have no range, so they take the grid of `x`. Any other number gets its own grid.
    """
    dtype = keras.backend.standardize_dtype(parts.source.dtype or x.dtype)
    number = {"ZerosLike": 0, "OnesLike": 1}.get(type(parts.source).__name__, fill_value)
    if not isinstance(number, int | float) or not keras.backend.is_float_dtype(dtype):
        raise CannotExpand("its fill value is not a float constant")
    if number == 0 and dtype == x.dtype:
        return ops.where(False, x, 0.0)
    return ops.cast(ops.where(flags_like(x), float(number), 0.0), dtype)


@registry.expands("Fmax", "Fmin")
def _without_nan(parts: Parts, a: Any, b: Any) -> Tensor:
    """Replaces `fmax` and `fmin` by `maximum` and `minimum`, since no code stands for NaN."""
    return (ops.maximum if type(parts.source).__name__ == "Fmax" else ops.minimum)(a, b)
