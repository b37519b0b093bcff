"""Small models, one for each kind of layer and each kind of structure."""

import keras
import numpy as np
from keras import layers as L
from keras import ops

SEQUENCE, IMAGE, VOLUME, VECTOR = (12, 6), (8, 8, 4), (4, 4, 4, 2), (10,)


def two(merge):
    """A merge of two branches whose ranges differ."""
    return lambda x: merge([L.Dense(6)(x), L.Dense(6, activation="relu")(x * 3.0)])


def chain(*steps):
    def apply(x):
        for step in steps:
            x = step(x)
        return x

    return apply


def self_attention(x, **kwargs):
    return L.MultiHeadAttention(2, 4)(x, x, **kwargs)


ACTIVATIONS = [
    "relu",
    "relu6",
    "sigmoid",
    "tanh",
    "softmax",
    "swish",
    "hard_swish",
    "hard_sigmoid",
    "gelu",
    "leaky_relu",
    "elu",
    "selu",
    "mish",
    "softplus",
    "softsign",
]

# name: (input shape, a function that makes the layer)
KINDS = {
    "dense": (VECTOR, lambda: L.Dense(5)),
    "dense_relu_no_bias": (VECTOR, lambda: L.Dense(5, activation="relu", use_bias=False)),
    "dense_rank3": (SEQUENCE, lambda: L.Dense(5)),
    "dense_rank4": (IMAGE, lambda: L.Dense(5, activation="relu6")),
    "dense_swish": (VECTOR, lambda: L.Dense(5, activation="swish")),
    "dense_softmax": (VECTOR, lambda: L.Dense(5, activation="softmax")),
    "dense_batch_norm": (VECTOR, lambda: chain(L.Dense(5), L.BatchNormalization(), L.ReLU())),
    "einsum": (SEQUENCE, lambda: L.EinsumDense("abc,cde->abde", (12, 2, 3), bias_axes="de")),
    "einsum_transposed": (SEQUENCE, lambda: L.EinsumDense("abc,db->adc", (5, 6), bias_axes="d")),
    "einsum_ellipsis": (SEQUENCE, lambda: L.EinsumDense("...c,cd->...d", 5, bias_axes="d")),
    "conv1d": (SEQUENCE, lambda: L.Conv1D(5, 3, strides=2, padding="same", activation="relu")),
    "conv1d_causal": (SEQUENCE, lambda: L.Conv1D(5, 3, padding="causal", dilation_rate=2)),
    "conv2d": (IMAGE, lambda: L.Conv2D(5, 3)),
    "conv2d_dilated": (IMAGE, lambda: L.Conv2D(5, 3, padding="same", dilation_rate=2)),
    "conv2d_groups": (IMAGE, lambda: L.Conv2D(6, 3, groups=2)),
    "conv2d_channels_first": (IMAGE, lambda: L.Conv2D(5, 3, data_format="channels_first")),
    "conv2d_batch_norm": (IMAGE, lambda: chain(L.Conv2D(5, 3), L.BatchNormalization(), L.ReLU(6))),
    "conv3d": (VOLUME, lambda: L.Conv3D(3, (3, 2, 2), strides=(2, 1, 1), padding="same")),
    "depthwise1d": (SEQUENCE, lambda: L.DepthwiseConv1D(3, strides=2, depth_multiplier=2)),
    "depthwise2d": (IMAGE, lambda: L.DepthwiseConv2D(3, depth_multiplier=2, padding="same")),
    "depthwise2d_dilated": (IMAGE, lambda: L.DepthwiseConv2D(3, dilation_rate=2)),
    "separable1d": (SEQUENCE, lambda: L.SeparableConv1D(5, 3)),
    "separable2d": (IMAGE, lambda: L.SeparableConv2D(5, 3, activation="relu")),
    "transposed1d": (SEQUENCE, lambda: L.Conv1DTranspose(5, 3, strides=2)),
    "transposed2d": (IMAGE, lambda: L.Conv2DTranspose(5, 3, 2, "same", activation="relu")),
    "transposed3d": (VOLUME, lambda: L.Conv3DTranspose(3, 2)),
    "batch_norm": (IMAGE, L.BatchNormalization),
    "batch_norm_axis1": (SEQUENCE, lambda: L.BatchNormalization(axis=1, scale=False)),
    "layer_norm": (SEQUENCE, L.LayerNormalization),
    "layer_norm_axis1": (SEQUENCE, lambda: L.LayerNormalization(axis=1, center=False)),
    "layer_norm_two_axes": (IMAGE, lambda: L.LayerNormalization(axis=(2, 3))),
    "rms_norm": (SEQUENCE, L.RMSNormalization),
    "rescaling": (IMAGE, lambda: L.Rescaling(1 / 127.5, -0.01)),
    "normalization": (IMAGE, lambda: L.Normalization(mean=[1, 0, 2, 1], variance=[1, 4, 9, 2])),
    "attention": (SEQUENCE, lambda: self_attention),
    "attention_causal": (SEQUENCE, lambda: lambda x: self_attention(x, use_causal_mask=True)),
    "attention_over_image": (IMAGE, lambda: self_attention),
    "max_pool1d": (SEQUENCE, L.MaxPooling1D),
    "max_pool2d": (IMAGE, lambda: L.MaxPooling2D(3, 2, "same")),
    "average_pool1d": (SEQUENCE, lambda: L.AveragePooling1D(2)),
    "average_pool2d": (IMAGE, lambda: L.AveragePooling2D(2)),
    "global_max_pool": (IMAGE, L.GlobalMaxPooling2D),
    "global_average_pool1d": (SEQUENCE, L.GlobalAveragePooling1D),
    "global_average_pool2d": (IMAGE, lambda: L.GlobalAveragePooling2D(keepdims=True)),
    "padding": (IMAGE, L.ZeroPadding2D),
    "cropping": (IMAGE, lambda: L.Cropping2D(1)),
    "upsampling1d": (SEQUENCE, L.UpSampling1D),
    "upsampling2d": (IMAGE, L.UpSampling2D),
    "upsampling_bilinear": (IMAGE, lambda: L.UpSampling2D(interpolation="bilinear")),
    "reshaping": (IMAGE, lambda: chain(L.Permute((2, 3, 1)), L.Reshape((8, -1)), L.Flatten())),
    "repeat_vector": (VECTOR, lambda: L.RepeatVector(3)),
    "add": (VECTOR, lambda: two(L.Add())),
    "add_relu": (VECTOR, lambda: chain(two(L.Add()), L.ReLU())),
    "add_three": (VECTOR, lambda: lambda x: L.Add()([x, L.Dense(10)(x), L.Dense(10)(x)])),
    "subtract": (VECTOR, lambda: two(L.Subtract())),
    "multiply": (VECTOR, lambda: two(L.Multiply())),
    "average": (VECTOR, lambda: two(L.Average())),
    "maximum": (VECTOR, lambda: two(L.Maximum())),
    "concatenate": (VECTOR, lambda: two(L.Concatenate())),
    "concatenate_fixed": (VECTOR, lambda: lambda x: L.Concatenate()([x, ops.sigmoid(x)])),
    "dot": (VECTOR, lambda: two(L.Dot(1))),
    "prelu": (VECTOR, L.PReLU),
    "leaky_relu_layer": (VECTOR, lambda: L.LeakyReLU(0.3)),
    "relu_with_ceiling": (VECTOR, lambda: L.ReLU(1.5)),
    "softmax_axis1": (SEQUENCE, lambda: L.Softmax(axis=1)),
    "dropout": (VECTOR, lambda: chain(L.Dropout(0.5), L.Dense(3))),
    "time_distributed": ((3, *IMAGE), lambda: L.TimeDistributed(L.Conv2D(3, 3))),
    "operators": (VECTOR, lambda: lambda x: (2 - x) / 3 + x * np.float32(np.arange(10) / 9)),
    "matmul": (SEQUENCE, lambda: lambda x: ops.matmul(x, ops.transpose(x, (0, 2, 1)))),
    "einsum_op": (SEQUENCE, lambda: lambda x: ops.einsum("bic,bjc->bij", x, x)),
    "reductions": (SEQUENCE, lambda: lambda x: ops.sum(x, axis=1) + ops.max(x, axis=1)),
    "slicing": (SEQUENCE, lambda: lambda x: ops.stack(ops.split(x[:, 2:], 2, axis=2), axis=1)),
    "patches": (IMAGE, lambda: lambda x: ops.image.extract_patches(x, 4)),
    **{name: (VECTOR, lambda name=name: L.Activation(name)) for name in ACTIVATIONS},
}

RECURRENT = {
    "lstm": (SEQUENCE, lambda: L.LSTM(5, return_sequences=True, dropout=0.1)),
    "gru": (SEQUENCE, lambda: L.GRU(5)),
    "bidirectional": (SEQUENCE, lambda: L.Bidirectional(L.LSTM(3))),
}

# name: (input shape, its type, a function that makes the layer)
WITH_INTEGERS = {
    "embedding": ((6,), "int32", lambda: chain(L.Embedding(256, 8), L.Dense(3))),
    "masked_attention": (
        (6,),
        "int32",
        lambda: chain(L.Embedding(256, 8, mask_zero=True), self_attention),
    ),
    "argmax": (VECTOR, "float32", lambda: chain(L.Dense(7), lambda x: ops.argmax(x, -1))),
    "pixels": (IMAGE, "uint8", lambda: chain(L.Rescaling(1 / 255), L.Conv2D(5, 3, padding="same"))),
    "centred_pixels": (IMAGE, "uint8", lambda: chain(L.Rescaling(1 / 127.5, -1), L.Conv2D(5, 3))),
    "samples": (SEQUENCE, "int16", lambda: chain(L.Rescaling(2**-15), L.Conv1D(5, 3))),
}


def randomize(model, seed=0):
    """Gives biases and normalization weights values that matter, some gammas negative."""
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        if weight.name == "moving_variance":
            weight.assign(rng.uniform(0.5, 2, weight.shape))
        elif weight.name in ("bias", "beta", "gamma", "scale", "alpha", "moving_mean"):
            weight.assign(rng.normal(0.2, 0.5, weight.shape))
    return model


def single(kind, samples=64):
    """A model of one kind of layer, and data for it."""
    shape, *dtype, make = {**KINDS, **RECURRENT, **WITH_INTEGERS}[kind]
    inputs, rng = (
        keras.Input(shape, dtype=dtype[0] if dtype else None, name="x"),
        np.random.default_rng(1),
    )
    model, size = randomize(keras.Model(inputs, make()(inputs))), (samples, *shape)
    if inputs.dtype == "float32":
        return model, np.float32(rng.normal(0.3, 1, size))
    return model, (rng.integers(0, 256, size) * (rng.random(size) < 0.8)).astype(inputs.dtype)


def side_by_side(kinds, samples=64):
    """One model with an input and an output for each kind, which converts far sooner than many."""
    inputs, outputs, data = [], {}, []
    for kind in kinds:
        model, x = single(kind, samples)
        model.name = f"kind_{kind}"
        inputs.append(keras.Input(x.shape[1:], dtype=x.dtype.name, name=f"{kind}_x"))
        outputs[kind] = model(inputs[-1])
        data.append(x)
    return keras.Model(inputs, outputs), data


def conv_bn(x, layer, activation=True):
    x = L.BatchNormalization(momentum=0.9)(layer(x))
    return L.ReLU(6.0)(x) if activation else x


def convnet(shape=(8, 8, 1), width=8, classes=10, activation="softmax"):
    """Convolution, depthwise, a residual and a concatenation."""
    inputs = keras.Input(shape, name="image")
    x = conv_bn(inputs, L.Conv2D(width, 3, strides=2, padding="same", use_bias=False, name="stem"))
    y = conv_bn(x, L.DepthwiseConv2D(3, padding="same", use_bias=False, name="depthwise"))
    y = conv_bn(y, L.Conv2D(width, 1, name="pointwise"), activation=False)
    x = L.MaxPooling2D()(L.ReLU()(L.Add()([x, y])))
    branches = [conv_bn(x, L.Conv2D(width, size, padding="same")) for size in (1, 3)]
    x = L.Flatten()(L.AveragePooling2D(2)(L.Concatenate()(branches)))
    return keras.Model(inputs, L.Dense(classes, activation=activation, name="head")(x))
