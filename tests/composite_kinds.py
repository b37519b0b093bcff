"""Layers and operations that are written out in other integer steps, by family."""

import keras
import numpy as np
import zoo
from checks import normal
from keras import layers as L
from keras import ops
from zoo import IMAGE, SEQUENCE, VECTOR, VOLUME

ROWS, VIDEO = (3, 6, 2), (3, 5, 5, 2)
ANY_LENGTH, ANY_IMAGE, ANY_VOLUME = (None, 6), (None, None, 4), (None, None, None, 2)


@keras.saving.register_keras_serializable("tests")
class WithWeights(L.Layer):
    """Applies a function of `keras.ops` to its input and to two weights, or one."""

    def __init__(self, function, first, second=None, **kwargs):
        super().__init__(**kwargs)
        self.function = function
        self.first = self.add_weight(first, "random_normal", name="first")
        self.second = second and self.add_weight(second, "random_normal", name="second")

    def call(self, x):
        weights = [self.first] if self.second is None else [self.first, self.second]
        return getattr(ops, self.function)(x, *weights)


def other(x):
    return L.Dense(x.shape[-1])(x)


def is_valid(x):
    """A mask that rounding does not change: each sample has 7 steps and 5 of padding."""
    return ops.logical_and(ops.logical_or(x[..., 0] > 0, x[..., 0] <= 0), np.arange(12) < 7)


def layer(make, *args, **kwargs):
    return lambda x: make(*args, **kwargs)(x)


def of_unit_range(name):
    return lambda x: getattr(ops, name)(ops.tanh(x * 0.4))


# name: (the shape of its input, a function of that input)
NORMALIZING = {
    "group_norm": (IMAGE, layer(L.GroupNormalization, 2)),
    "instance_norm": (IMAGE, layer(L.GroupNormalization, -1, center=False)),
    "group_norm_axis1": (IMAGE, layer(L.GroupNormalization, 4, axis=1)),
    "group_norm_of_a_vector": (VECTOR, layer(L.GroupNormalization, 2)),
    "unit_norm": (VECTOR, layer(L.UnitNormalization)),
    "unit_norm_two_axes": (IMAGE, layer(L.UnitNormalization, [1, 2])),
    "cosine": (SEQUENCE, lambda x: L.Dot((2, 2), normalize=True)([x, other(x)])),
    "spectral_norm": (IMAGE, lambda x: L.SpectralNormalization(L.Conv2D(3, 3), 2)(x)),
    "layer_norm_op": (SEQUENCE, lambda x: ops.layer_normalization(x, normal(12), normal(12), 1)),
    "layer_norm_middle_axes": (IMAGE, layer(L.LayerNormalization, (1, 2))),
    "rms_norm_op": (SEQUENCE, layer(WithWeights, "rms_normalization", (6,))),
    "batch_norm_op": (
        VECTOR,
        lambda x: ops.batch_normalization(x, normal(10), np.ones(10, "f"), -1),
    ),
    "normalize_order_1": (SEQUENCE, lambda x: ops.normalize(x, order=1)),
    "norm": (SEQUENCE, lambda x: ops.norm(x, axis=(1, 2))),
    "norm_order_1": (SEQUENCE, lambda x: ops.norm(x, 1, axis=1, keepdims=True)),
    "var": (SEQUENCE, lambda x: ops.var(x, 1)),
    "std": (IMAGE, lambda x: ops.std(x, (1, 2), keepdims=True)),
    "moments": (SEQUENCE, lambda x: ops.concatenate(ops.moments(x, [1]), -1)),
}
POOLING = {
    "max_pool3d": (VOLUME, layer(L.MaxPooling3D, (1, 2, 2))),
    "average_pool3d": (VOLUME, layer(L.AveragePooling3D, (3, 2, 3), 2, "same")),
    "adaptive_average": (IMAGE, layer(L.AdaptiveAveragePooling2D, (3, 4))),
    "adaptive_average3d": (VOLUME, layer(L.AdaptiveAveragePooling3D, 1)),
    "adaptive_max": (SEQUENCE, layer(L.AdaptiveMaxPooling1D, 5)),
    "adaptive_max_op": (IMAGE, lambda x: ops.adaptive_max_pool(x, (3, 2), "channels_first")),
    "masked_average": (SEQUENCE, lambda x: L.GlobalAveragePooling1D()(x, mask=is_valid(x))),
    "weighted_average": (SEQUENCE, lambda x: ops.average(x, 1, np.arange(12, dtype="f"))),
    "spread": (SEQUENCE, lambda x: ops.ptp(x, 1)),
}
ATTENTION = {
    "luong": (SEQUENCE, lambda x: L.Attention(use_scale=True)([x, other(x)])),
    "luong_masked": (
        SEQUENCE,
        lambda x: L.Attention()([x, other(x)], mask=[is_valid(x)] * 2, use_causal_mask=True),
    ),
    "luong_concat": (SEQUENCE, lambda x: L.Attention(True, "concat")([x, x, other(x)])),
    "bahdanau": (SEQUENCE, lambda x: L.AdditiveAttention()([x, other(x)])),
    "attention_on_rows": (IMAGE, lambda x: L.MultiHeadAttention(2, 4, attention_axes=1)(x, x)),
    "softmax_two_axes": (IMAGE, layer(L.Softmax, (1, 2))),
    "log_softmax": (VECTOR, layer(L.Dense, 7, "log_softmax")),
    "logsumexp": (IMAGE, lambda x: ops.logsumexp(x, (1, 2), keepdims=True)),
    "glu": (SEQUENCE, ops.glu),
}
RECURRENT = {
    "conv_lstm1d": (ROWS, layer(L.ConvLSTM1D, 3, 2, 2, dropout=0.1, go_backwards=True)),
    "conv_lstm2d": (VIDEO, layer(L.ConvLSTM2D, 2, 3, padding="same", return_sequences=True)),
}
LINEAR = {
    "dense_on_one_feature": ((5, 1), layer(L.Dense, 4)),
    "any_bias": (SEQUENCE, layer(L.EinsumDense, "abc,cd->abd", (12, 3), "relu", "bd")),
    "kernel_per_step": (SEQUENCE, layer(L.EinsumDense, "abc,bcd->abd", (12, 3), bias_axes="d")),
    "dot": (SEQUENCE, layer(WithWeights, "dot", (6, 3))),
    "inner": (SEQUENCE, lambda x: ops.inner(x, normal(6))),
    "outer_product": (VECTOR, lambda x: ops.einsum("bi,bj->bij", x, other(x))),
    "three_operands": (VECTOR, lambda x: ops.einsum("bi,ij,bk->bj", x, normal(10, 3), x + 1)),
    "conv": (IMAGE, lambda x: ops.conv(x, normal(3, 3, 4, 2), 2, "same")),
    "separable_conv": (SEQUENCE, layer(WithWeights, "separable_conv", (3, 6, 1), (1, 6, 2))),
    "conv_transpose": (IMAGE, layer(WithWeights, "conv_transpose", (3, 3, 2, 4))),
    "transposed3d": (VOLUME, layer(L.Conv3DTranspose, 2, 3, (2, 1, 2), "same", activation="relu")),
    "grayscale": (IMAGE, lambda x: ops.image.rgb_to_grayscale(x[..., :3])),
    "cumsum": (SEQUENCE, lambda x: ops.cumsum(x, 1)),
}
SELECTING = {
    "top_k": (SEQUENCE, lambda x: ops.top_k(x, 3)[0]),
    "top_k_indices": (VECTOR, lambda x: ops.top_k(x, 3, sorted=True)[1] % 4),
    "sort": (VECTOR, ops.sort),
    "threshold": (VECTOR, lambda x: ops.sigmoid(x) > 0.5),
    "thresholds": (VECTOR, lambda x: x * ops.cast(ops.less_equal(normal(10), x), "float32")),
    "comparison": (VECTOR, lambda x: ops.where(x > other(x), 2.0, -1.0)),
    "peaks": (IMAGE, lambda x: ops.where(ops.equal(x, L.MaxPooling2D(2, 1, "same")(x)), x, 0.0)),
    "select": (VECTOR, lambda x: ops.select([x > 1, x < -1], [x, other(x)], 0.0)),
    "take_along_axis": (SEQUENCE, lambda x: ops.take_along_axis(x, ops.argmax(x, 1, True) - 12, 1)),
    "one_hot": (VECTOR, lambda x: other(ops.one_hot(ops.argmax(x, -1), 10))),
    "multi_hot": (SEQUENCE, lambda x: other(L.CategoryEncoding(6)(ops.argmax(x, -1)))),
    "counts": (SEQUENCE, lambda x: L.CategoryEncoding(6, "count")(ops.argmax(x, -1))),
    "indices_as_floats": (
        VECTOR,
        lambda x: x[:, :3] + ops.cast(ops.top_k(x, 3)[1] // 3, "float32"),
    ),
}
MOVING = {
    "roll": (SEQUENCE, lambda x: ops.roll(x, (2, -7), (-1, 1))),
    "diff": (SEQUENCE, lambda x: ops.diff(x, 2, 1)),
    "zeros_like": (VECTOR, lambda x: ops.concatenate([x, ops.zeros_like(x)], 1)),
    "ones_like": (VECTOR, lambda x: ops.ones_like(x) - x),
    "cropping3d": (VOLUME, layer(L.Cropping3D)),
    "tril": (SEQUENCE, ops.tril),
    "rot90": (IMAGE, lambda x: ops.rot90(x, 1, (1, 2))),
    "symmetric_padding": (SEQUENCE, lambda x: ops.pad(x, [(0, 0), (2, 1), (0, 0)], "symmetric")),
    "patches": (IMAGE, lambda x: ops.image.extract_patches(x, (2, 3), (3, 1), padding="same")),
    "resizing_cropped": (IMAGE, layer(L.Resizing, 4, 6, crop_to_aspect_ratio=True)),
    "resizing_padded": (IMAGE, layer(L.Resizing, 4, 6, pad_to_aspect_ratio=True, fill_value=0.5)),
    "resizing_bicubic": (IMAGE, layer(L.Resizing, 11, 5, "bicubic", antialias=True)),
    "crop_of_a_small_image": (IMAGE, layer(L.CenterCrop, 12, 10)),
}
FUNCTIONS = {
    "cube": (VECTOR, lambda x: x**3),
    "root": (VECTOR, lambda x: ops.abs(x) ** 0.7),
    "power_of_two": (VECTOR, lambda x: 2**x),
    "log2": (VECTOR, lambda x: ops.log2(ops.abs(x) + 1)),
    "logaddexp": (VECTOR, lambda x: ops.logaddexp(x, other(x))),
    **{name: (VECTOR, getattr(ops, name)) for name in ("arctan", "sinh", "erfc", "floor", "sign")},
    **{name: (VECTOR, of_unit_range(name)) for name in ("tan", "arcsin", "arctanh")},
}
FAMILIES = {
    "Normalizing": NORMALIZING,
    "Pooling": POOLING,
    "Attention": ATTENTION,
    "Recurrent": RECURRENT,
    "Linear": LINEAR,
    "Selecting": SELECTING,
    "Moving": MOVING,
    "Functions": FUNCTIONS,
}
JUMPING = {*SELECTING, "floor", "sign"} - {"top_k", "sort"}
"""Where a value near a threshold or a tie is rounded, these kinds give quite another result."""

AT_FREE_SIZES = {
    "group_norm": (ANY_IMAGE, layer(L.GroupNormalization, 2)),
    "norm": (ANY_LENGTH, lambda x: ops.norm(x, axis=1)),
    "average_pool3d": (ANY_VOLUME, layer(L.AveragePooling3D, 2, padding="same")),
    "adaptive_average": (ANY_IMAGE, layer(L.AdaptiveAveragePooling2D, (2, 3))),
    "adaptive_max": (ANY_LENGTH, layer(L.AdaptiveMaxPooling1D, 3)),
    "masked_average": (ANY_LENGTH, lambda x: L.GlobalAveragePooling1D()(x, mask=x[..., 0] > -1)),
    "bahdanau": (
        ANY_LENGTH,
        lambda x: L.AdditiveAttention(False, 0.1)([x, x], use_causal_mask=True),
    ),
    "attention_over_image": (ANY_IMAGE, lambda x: L.MultiHeadAttention(2, 4)(x, x)),
    "softmax_two_axes": (ANY_IMAGE, layer(L.Softmax, (1, 2))),
    "each_frame": (ANY_VOLUME, lambda x: L.TimeDistributed(L.Conv2D(2, 3, padding="same"))(x)),
    "conv3d": (ANY_VOLUME, layer(L.Conv3D, 2, 3, 2, "same")),
    "transposed3d": (ANY_VOLUME, layer(L.Conv3DTranspose, 2, 3, 2)),
    "skipping": (ANY_LENGTH, layer(L.Conv1D, 3, 3, 5, "same")),
    "skipping_pool": (ANY_IMAGE, layer(L.AveragePooling2D, 3, (5, 2), "same")),
    "dilated": (ANY_LENGTH, layer(L.Conv1D, 3, 3, padding="same", dilation_rate=2)),
    "take_along_axis": (ANY_LENGTH, lambda x: ops.take_along_axis(x, ops.argmax(x, 1, True), 1)),
    "center_crop": (ANY_IMAGE, layer(L.CenterCrop, 6, 7)),
    "roll": (ANY_LENGTH, lambda x: ops.roll(x, -3, 1)),
    "full_like": (ANY_LENGTH, lambda x: x * ops.full_like(x, 2.5)),
    "bilinear": (ANY_IMAGE, layer(L.UpSampling2D, 2, interpolation="bilinear")),
    "bilinear_odd": (ANY_IMAGE, layer(L.UpSampling2D, (3, 2), interpolation="bilinear")),
    "resizing_cropped": (ANY_IMAGE, layer(L.Resizing, 4, 6, crop_to_aspect_ratio=True)),
    "resizing_padded": (ANY_IMAGE, layer(L.Resizing, 7, 4, "nearest", pad_to_aspect_ratio=True)),
}


def side_by_side(kinds):
    """Returns a model with an output for each kind. Each input passes a dense layer first."""
    inputs = {shape: keras.Input(shape) for shape, _ in kinds.values()}
    features = {shape: other(x) for shape, x in inputs.items()}
    outputs = {name: apply(features[shape]) for name, (shape, apply) in kinds.items()}
    return zoo.randomize(keras.Model(list(inputs.values()), outputs))


def data_for(model, samples, free_size=7):
    """The free axes of an input get sizes from `free_size` up."""
    rng = np.random.default_rng(free_size)
    shapes = [[n or free_size + axis for axis, n in enumerate(x.shape[1:])] for x in model.inputs]
    return [np.float32(rng.normal(0.3, 1, (samples, *shape))) for shape in shapes]
