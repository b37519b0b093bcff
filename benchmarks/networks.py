"""Untrained networks to time, each with its batch size. They take Keras 3, or Keras 2 for tfmot."""

import functools
from types import ModuleType
from typing import Any

import numpy as np


def settled_mobilenet(keras: ModuleType, images: np.ndarray) -> Any:
    """An untrained MobileNetV2. With fresh batch-norm statistics its signal would die out."""
    model = keras.applications.MobileNetV2(weights=None)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(images, training=True)
    return model


def mobilenet(keras: ModuleType) -> tuple[Any, int]:
    return keras.applications.MobileNetV2((96, 96, 3), weights=None, classes=10), 32


def mobilenet_v3(keras: ModuleType) -> tuple[Any, int]:
    return keras.applications.MobileNetV3Small((96, 96, 3), weights=None, classes=10), 32


def _encoder(keras: ModuleType, x: Any, blocks: int, heads: int) -> Any:
    """Blocks that normalize first, and a classifier of the mean token."""
    layers, width = keras.layers, x.shape[-1]
    for _ in range(blocks):
        y = layers.LayerNormalization()(x)
        x = layers.Add()([x, layers.MultiHeadAttention(heads, width // heads)(y, y)])
        y = layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x))
        x = layers.Add()([x, layers.Dense(width)(y)])
    x = layers.GlobalAveragePooling1D()(layers.LayerNormalization()(x))
    return layers.Dense(10, "softmax")(x)


def transformer(keras: ModuleType, blocks: int = 4, tokens: int = 64) -> tuple[Any, int]:
    """Blocks of width 128 with four heads."""
    inputs = keras.Input((tokens, 48))
    return keras.Model(inputs, _encoder(keras, keras.layers.Dense(128)(inputs), blocks, 4)), 32


def attention(keras: ModuleType) -> tuple[Any, int]:
    """One layer of attention, and a classifier of the mean token."""
    layers, tokens = keras.layers, keras.Input((64, 48))
    mean = layers.GlobalAveragePooling1D()(layers.MultiHeadAttention(4, 32)(tokens, tokens))
    return keras.Model(tokens, layers.Dense(10, "softmax")(mean)), 32


def vit_base(keras: ModuleType) -> tuple[Any, int]:
    """The sizes of ViT-B/16. As in the trained one, a few huge channels ruin it at 8 bits."""
    image, embed = keras.Input((224, 224, 3)), keras.layers.Conv2D(768, 16, 16)
    patches = keras.layers.Reshape((196, 768))(embed(image))
    embed.bias.assign(np.where(np.arange(768) % 256, 0, 1000))
    return keras.Model(image, _encoder(keras, patches, 12, 12)), 6


def resnet(keras: ModuleType) -> tuple[Any, int]:
    """ResNet-8, as in MLPerf Tiny."""
    layers = keras.layers

    def normalized(x: Any, width: int, stride: int = 1) -> Any:
        x = layers.Conv2D(width, 3, stride, "same", use_bias=False)(x)
        return layers.BatchNormalization()(x)

    image = keras.Input((32, 32, 3))
    x = layers.ReLU()(normalized(image, 16))
    for width, stride in ((16, 1), (32, 2), (64, 2)):
        y = normalized(layers.ReLU()(normalized(x, width, stride)), width)
        x = x if stride == 1 else layers.Conv2D(width, 1, stride)(x)
        x = layers.ReLU()(layers.Add()([x, y]))
    x = layers.GlobalAveragePooling2D()(x)
    return keras.Model(image, layers.Dense(10, "softmax")(x)), 64


def mlp(keras: ModuleType) -> tuple[Any, int]:
    x = inputs = keras.Input((784,))
    for _ in range(3):
        x = keras.layers.Dense(512, "relu")(x)
    return keras.Model(inputs, keras.layers.Dense(10, "softmax")(x)), 256


NETWORKS = {
    "MobileNetV2": mobilenet,
    "MobileNetV3Small": mobilenet_v3,
    "Attention": attention,
    "Transformer": transformer,
    "Deep transformer": functools.partial(transformer, blocks=12),
    "Long transformer": functools.partial(transformer, blocks=2, tokens=640),
    "ViT-base": vit_base,
    "ResNet-8": resnet,
    "MLP": mlp,
}
