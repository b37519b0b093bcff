"""Layers and ops that have no integer form, and code that only a converter can translate."""

import keras
import numpy as np
import tensorflow as tf
import zoo
from keras import layers as L
from keras import ops
from zoo import IMAGE, SEQUENCE, VECTOR, VOLUME, chain, two

ANY_LENGTH, ANY_IMAGE, VIDEO = (None, 6), (None, None, 4), (3, 5, 5, 2)
_FUNCTIONS = """celu exponential glu hard_shrink hard_tanh log_sigmoid log_softmax soft_shrink
    sparse_plus sparse_sigmoid squareplus tanh_shrink"""


def masked(layer):
    return lambda x: layer(x, mask=x[..., 0] > 0)


# name: (input shape, a function that makes the layer)
STOCK = {
    "group_norm": (IMAGE, lambda: L.GroupNormalization(2)),
    "group_norm_any_size": (ANY_IMAGE, lambda: L.GroupNormalization(2)),
    "unit_norm": (VECTOR, L.UnitNormalization),
    "spectral_norm": (VECTOR, lambda: L.SpectralNormalization(L.Dense(3))),
    "cosine": (VECTOR, lambda: two(L.Dot(1, normalize=True))),
    "dot_of_sequences": (SEQUENCE, lambda: lambda x: L.Dot((1, 1))([x, x * x])),
    "add_of_two_ranks": (SEQUENCE, lambda: lambda x: L.Add()([x, L.GlobalMaxPooling1D()(x)])),
    "luong": (SEQUENCE, lambda: lambda x: L.Attention(use_scale=True)([x, x])),
    "causal_luong": (SEQUENCE, lambda: lambda x: L.Attention()([x, x], use_causal_mask=True)),
    "bahdanau": (SEQUENCE, lambda: lambda x: L.AdditiveAttention()([x, x])),
    "grouped_query": (ANY_LENGTH, lambda: lambda x: L.GroupQueryAttention(4, 4, 2)(x, x)),
    "attention_on_rows": (
        IMAGE,
        lambda: lambda x: L.MultiHeadAttention(2, 4, attention_axes=1)(x, x),
    ),
    "softmax_two_axes": (IMAGE, lambda: L.Softmax((1, 2))),
    "masked_softmax": (SEQUENCE, lambda: lambda x: L.Softmax()(x, mask=x > 0)),
    "masked_average": (SEQUENCE, lambda: masked(L.GlobalAveragePooling1D())),
    "masking": (SEQUENCE, lambda: chain(L.Masking(-1), L.GlobalAveragePooling1D())),
    "max_pool3d": (VOLUME, L.MaxPooling3D),
    "average_pool3d": (VOLUME, lambda: L.AveragePooling3D(2)),
    "pool_channels_first": (IMAGE, lambda: L.AveragePooling2D(2, data_format="channels_first")),
    "pool_any_size": (
        ANY_IMAGE,
        lambda: chain(L.MaxPooling2D(2, 2, "same"), L.Conv2D(2, 2, 2, "same")),
    ),
    "adaptive_average": (IMAGE, lambda: L.AdaptiveAveragePooling2D(3)),
    "adaptive_max": (SEQUENCE, lambda: L.AdaptiveMaxPooling1D(5)),
    "conv3d_any_size": ((None, None, None, 2), lambda: L.Conv3D(3, 2, padding="same")),
    "conv1d_any_length": (ANY_LENGTH, lambda: L.Conv1D(3, 3, 2, "same")),
    "transposed_any_size": (ANY_IMAGE, lambda: L.Conv2DTranspose(3, 3, 2, "same")),
    "transposed_dilated": (IMAGE, lambda: L.Conv2DTranspose(3, 3, dilation_rate=2)),
    "conv_lstm": (VIDEO, lambda: L.ConvLSTM2D(2, 2, padding="same")),
    "lstm_any_length": (ANY_LENGTH, lambda: L.LSTM(4, return_sequences=True)),
    "masked_gru_any_length": (ANY_LENGTH, lambda: masked(L.GRU(4, go_backwards=True))),
    "masked_lstm": (SEQUENCE, lambda: masked(L.LSTM(4, return_sequences=True))),
    "both_ways_any_length": (
        ANY_LENGTH,
        lambda: masked(L.Bidirectional(L.SimpleRNN(3, return_sequences=True))),
    ),
    "each_frame": ((None, 5, 5, 2), lambda: L.TimeDistributed(L.Dense(2))),
    "einsum_with_any_bias": (
        SEQUENCE,
        lambda: L.EinsumDense("abc,cd->abd", (12, 3), bias_axes="bd"),
    ),
    "einsum_per_step": (SEQUENCE, lambda: L.EinsumDense("abc,bcd->abd", (12, 3))),
    "upsampling_any_size": (ANY_IMAGE, lambda: L.UpSampling2D((2, 3))),
    "bilinear_any_size": (ANY_IMAGE, lambda: L.UpSampling2D(interpolation="bilinear")),
    "upsampling3d": (VOLUME, L.UpSampling3D),
    "cropping3d": (VOLUME, L.Cropping3D),
    "center_crop": (IMAGE, lambda: L.CenterCrop(5, 4)),
    "random_crop": (IMAGE, lambda: L.RandomCrop(5, 4)),
    "resizing_any_size": (ANY_IMAGE, lambda: L.Resizing(5, 9)),
    "resizing_nearest": (IMAGE, lambda: L.Resizing(5, 11, "nearest")),
    "resizing_cropped": (IMAGE, lambda: L.Resizing(4, 6, crop_to_aspect_ratio=True)),
    "resizing_padded": (IMAGE, lambda: L.Resizing(4, 6, pad_to_aspect_ratio=True)),
    "resizing_bicubic": (IMAGE, lambda: L.Resizing(16, 16, "bicubic")),
    "auto_contrast": (IMAGE, L.AutoContrast),
    "solarization": (IMAGE, L.Solarization),
    "discretization": (VECTOR, lambda: L.Discretization([-1.0, 0.0, 0.5])),
    "one_hot": (
        VECTOR,
        lambda: chain(lambda x: ops.argmax(x, -1), L.CategoryEncoding(10, "one_hot")),
    ),
    "multi_hot": (SEQUENCE, lambda: chain(lambda x: ops.argmax(x, -1), L.CategoryEncoding(6))),
    "spectrogram": ((64, 1), lambda: L.STFTSpectrogram("log", 16, 8)),
    "leaky_relu_with_ceiling": (VECTOR, lambda: L.ReLU(1.5, 0.1, 0.2)),
    "reflected": (IMAGE, lambda: lambda x: ops.pad(x, [(0, 0), (1, 2), (2, 1), (0, 0)], "reflect")),
    "flipped": (ANY_LENGTH, lambda: lambda x: ops.flip(x, 1)[:, None, 1:, ::2]),
    "taken": (SEQUENCE, lambda: lambda x: ops.take(x, ops.argmax(x[0], -1) - 3, axis=2)),
    "comparisons": (VECTOR, lambda: lambda x: ops.where((x > 0) | (x <= -1), x, ops.floor(x))),
    "statistics": (SEQUENCE, lambda: lambda x: ops.std(x, 1) + ops.logsumexp(x, 1)),
    "running_sum": (SEQUENCE, lambda: lambda x: ops.cumsum(x, 1) ** 3 / (1 + x * x)),
    "tensordot": (
        SEQUENCE,
        lambda: lambda x: ops.tensordot(x, np.ones((6, 12), "f"), ((1, 2), (1, 0))),
    ),
    "compared_from_the_left": (VECTOR, lambda: lambda x: ops.where(ops.less(0.5, x), x, 0.0)),
    "stacked_flags": (VECTOR, lambda: lambda x: ops.any(ops.stack([x > 0, x < -1]), 0)),
    "squared_index": (VECTOR, lambda: lambda x: ops.square(ops.argmax(x, -1))),
    "rolled": (SEQUENCE, lambda: lambda x: ops.roll(x, (2, -7), (-1, 1))),
    "empty_part": (SEQUENCE, lambda: lambda x: ops.concatenate([x[:, :0], x], 1)),
    "empty_slice": (SEQUENCE, lambda: lambda x: x[:, -2:0]),
    "conv3d_groups": ((4, 4, 4, 4), lambda: L.Conv3D(4, 2, groups=2)),
    "skipping_any_size": (ANY_IMAGE, lambda: L.AveragePooling2D(2, 7, "same")),
    **{name: (VECTOR, lambda name=name: L.Activation(name)) for name in _FUNCTIONS.split()},
}


def _branch(x):
    return tf.cond(tf.reduce_sum(x) > 0, lambda: tf.sin(x), lambda: x * 2)


def _repeat(x):
    return tf.while_loop(lambda n, _: n < 3, lambda n, y: (n + 1, tf.tanh(y) + x), (0, x))[1]


def _spectrum(x):
    return tf.abs(tf.signal.rfft(tf.pad(x, [(0, 0), (0, 6)])))


class Recurring(L.Layer):
    """Reads its weight inside a loop of its own."""

    def build(self, shape):
        self.w = self.add_weight(shape=(shape[-1],))

    def call(self, x):
        step = lambda n, y: (n + 1, y * self.w + x)  # noqa: E731
        return tf.while_loop(lambda n, _: n < 2, step, (0, x))[1]


def _lambda(function, size=10):
    return VECTOR, lambda: L.Lambda(function, (size,))


FOREIGN = {
    "branch": _lambda(_branch),
    "loop": _lambda(_repeat),
    "weight_in_a_loop": (VECTOR, Recurring),
    "spectrum": _lambda(_spectrum, 9),
    "largest": _lambda(lambda x: tf.nn.gelu(tf.math.top_k(x * 2, 3).values), 3),
    "own_gelu": _lambda(lambda x: x * 0.5 * (tf.math.erf(x * 0.7071067811865476) + 1)),
    "in_float64": _lambda(lambda x: tf.cast(tf.cast(x, "float64"), "float32")),
    "scattered": _lambda(lambda x: tf.tensor_scatter_nd_add(x, [[0, 1]], [1.0])),
    "huge_bound": _lambda(lambda x: x[:, tf.constant(1, "int64") : tf.constant(2**62, "int64")], 9),
    "island_without_inputs": _lambda(lambda x: x + tf.random.uniform([10], 1, 1 + 1e-6)),
    "unknown_rank": _lambda(lambda x: tf.squeeze(x[:, None])),
    "dilated": (
        IMAGE,
        lambda: L.Lambda(lambda x: tf.nn.atrous_conv2d(x, np.ones((2, 2, 4, 3), "f"), 2, "SAME")),
    ),
    "fused_norm": (
        IMAGE,
        lambda: L.Lambda(
            lambda x: tf.compat.v1.nn.fused_batch_norm(
                x, *[np.arange(1, 5, dtype="f")] * 4, is_training=False
            )[0]
        ),
    ),
}


def behind_a_dense_layer(kind, samples=8):
    """A model that has a weight to round, and data for it. An axis of a free size gets 7."""
    shape, make = {**zoo.KINDS, **zoo.RECURRENT, **STOCK, **FOREIGN}[kind]
    inputs = keras.Input(shape, name="x")
    model = zoo.randomize(keras.Model(inputs, make()(L.Dense(shape[-1], name="first")(inputs))))
    size = (samples, *(n or 7 for n in shape))
    return model, np.float32(np.random.default_rng(1).normal(0.3, 1, size))
