"""Models as users write them: subclassed, nested, with weights and branches of their own."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers as L
from keras import ops


class Residual(keras.Layer):
    def __init__(self, width):
        super().__init__()
        self.body = keras.Sequential(
            [L.Conv2D(width, 3, padding="same"), L.BatchNormalization(), L.ReLU()], name="body"
        )
        self.project = L.Conv2D(width, 1, name="project")

    def call(self, x, training=None):
        return ops.relu(self.body(x, training=training) + self.project(x))


class ResidualNetwork(keras.Model):
    def __init__(self):
        super().__init__()
        self.blocks = [Residual(4), Residual(8)]
        self.dropout = L.Dropout(0.5)
        self.head = L.Dense(10, name="head")

    def call(self, x, training=False):
        for block in self.blocks:
            x = block(x, training=training)
        x = ops.mean(x, axis=(1, 2))
        if training:
            x = self.dropout(x, training=True)
        return self.head(x)


class Tokens(keras.Layer):
    """Patches, a class token and positions, all of it in terms of the batch size."""

    def __init__(self, patch, width):
        super().__init__()
        self.patch, self.width = patch, width
        self.project = L.Dense(width)

    def build(self, shape):
        self.count = (shape[1] // self.patch) * (shape[2] // self.patch)
        self.token = self.add_weight(shape=(1, 1, self.width), name="token")
        self.positions = L.Embedding(self.count + 1, self.width)
        self.positions.build(None)

    def call(self, images):
        batch = ops.shape(images)[0]
        patches = ops.image.extract_patches(images, self.patch)
        x = self.project(ops.reshape(patches, (batch, self.count, patches.shape[-1])))
        x = ops.concatenate([ops.broadcast_to(self.token, (batch, 1, self.width)), x], axis=1)
        return x + self.positions(ops.arange(self.count + 1))


def encoder_block(x, width, heads=2):
    y = L.LayerNormalization()(x)
    x = L.Add()([x, L.MultiHeadAttention(heads, width // heads)(y, y)])
    y = L.Dense(2 * width, activation="gelu")(L.LayerNormalization()(x))
    return L.Add()([x, L.Dense(width)(y)])


def vision_transformer(shape=(28, 28, 1), patch=7, width=32, depth=2):
    images = keras.Input(shape, name="image")
    x = Tokens(patch, width)(images)
    for _ in range(depth):
        x = encoder_block(x, width)
    return keras.Model(images, L.Dense(10)(L.LayerNormalization()(x)[:, 0]))


def keyword_spotter():
    frames = keras.Input((49, 10), name="frames")
    x = L.Normalization(mean=np.full(10, 0.5), variance=np.full(10, 2.0))(frames)
    x = L.Conv1D(16, 3, padding="causal", activation="relu")(x)
    for dilation in (1, 2, 4):
        y = L.SeparableConv1D(16, 5, dilation_rate=dilation, padding="same", use_bias=False)(x)
        x = L.Add()([x, L.SpatialDropout1D(0.1)(L.ReLU()(L.BatchNormalization()(y)))])
    x = L.GlobalAveragePooling1D()(L.AveragePooling1D(2)(x))
    return keras.Model(frames, L.Dense(12, activation="softmax")(x))


def unet(shape=(None, None, 3)):
    images = keras.Input(shape, name="image")
    top = L.Conv2D(4, 3, padding="same", activation="relu")(images)
    middle = L.Conv2D(8, 3, padding="same", activation="relu")(L.MaxPooling2D()(top))
    bottom = L.Conv2D(8, 3, padding="same", activation="relu")(L.MaxPooling2D()(middle))
    x = L.Concatenate()([L.Conv2DTranspose(8, 2, strides=2)(bottom), middle])
    x = L.Conv2D(4, 3, padding="same", activation="relu")(x)
    x = L.Concatenate()([L.UpSampling2D()(x), top])
    return keras.Model(images, L.Conv2D(1, 1, activation="sigmoid")(x))


class TiedHead(keras.Layer):
    def __init__(self, embedding):
        super().__init__()
        self.embedding = embedding

    def call(self, x):
        return ops.matmul(x, ops.transpose(self.embedding.embeddings))


def language_model(length=6):
    """Masked tokens in, and logits out through the embedding's own table."""
    tokens = keras.Input((length,), dtype="int32", name="tokens")
    embedding = L.Embedding(20, 8, mask_zero=True)
    x = embedding(tokens)
    x = L.Add()([x, L.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)])
    return keras.Model(tokens, TiedHead(embedding)(L.LayerNormalization()(x)))


def padded_tokens(samples=32, length=6):
    rng = np.random.default_rng(0)
    tokens = rng.integers(1, 20, (samples, length)).astype("int32")
    return tokens * (np.arange(length) < rng.integers(2, length + 1, (samples, 1)))


@keras.saving.register_keras_serializable("tests")
class RawTensorFlow(keras.Layer):
    def build(self, shape):
        self.w = self.add_weight(shape=(shape[-1], 6), name="w")

    def call(self, x):
        return tf.sin(tf.matmul(x, self.w))
