"""A language model in the style of keras-hub's, with all that used to stop the tracer."""

import keras
import numpy as np
from keras import layers as L
from keras import ops

VOCABULARY, WIDTH = 50, 32


class Positions(keras.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape=(40, shape[-1]), name="table")

    def call(self, x):
        shape = ops.shape(x)
        return ops.broadcast_to(ops.slice(self.table, (0, 0), shape[1:]), shape)


class Rotary(keras.Layer):
    def call(self, x, start=0):
        half = x.shape[-1] // 2
        positions = ops.arange(ops.shape(x)[1], dtype="float32") + start
        angles = ops.outer(positions, 100.0 ** -(ops.arange(half, dtype="float32") / half))
        cos, sin = (f(angles)[None, :, None] for f in (ops.cos, ops.sin))
        a, b = ops.split(x, 2, axis=-1)
        return ops.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


class CachedAttention(L.MultiHeadAttention):
    def call(self, query, value, key=None, attention_mask=None, cache=None, training=None):
        q, k, v = self._query_dense(query), self._key_dense(value), self._value_dense(value)
        y, _ = self._compute_attention(q, k, v, attention_mask, training=training)
        return self._output_dense(y), cache

    def compute_output_spec(self, *args, **kwargs):
        raise NotImplementedError


class RotaryAttention(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.rotary = Rotary(name="rotary")
        self.query, self.shared = L.Dense(WIDTH, name="query"), L.Dense(WIDTH // 2, name="shared")

    def call(self, x, mask_of_keys):
        batch, length = ops.shape(x)[:2]
        q, k = (ops.reshape(f(x), (batch, length, -1, 8)) for f in (self.query, self.shared))
        y = ops.dot_product_attention(
            self.rotary(q), self.rotary(k), k, mask=mask_of_keys[:, None, None], is_causal=True
        )
        return ops.reshape(y, (batch, length, WIDTH))


class Block(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.cached = CachedAttention(2, 16, dropout=0.1, name="cached")
        self.rotary, self.norm = RotaryAttention(name="rotary"), L.LayerNormalization(name="norm")

    def call(self, x, valid, cache=None):
        batch, length = ops.shape(x)[:2]
        causal = ops.arange(length)[:, None] >= ops.arange(length)[None]
        mask = ops.logical_and(ops.broadcast_to(causal, (batch, length, length)), valid[:, None])
        y, cache = self.cached(x, x, attention_mask=mask, cache=cache)
        return self.norm(x + y + self.rotary(x, valid))

    def get_config(self):
        raise AttributeError("as some of keras-hub's do")


def decoder(length=None, **table_options):
    ids = keras.Input((length,), dtype="int32", name="ids")
    table = L.ReversibleEmbedding(VOCABULARY, WIDTH, name="table", **table_options)
    x = table(ids) * 10
    x = Block(name="block")(x + Positions(name="positions")(x), ops.not_equal(ids, 0))
    return keras.Model(ids, table(x, reverse=True))


def token_ids(length, count=4):
    rng = np.random.default_rng(length)
    ids = rng.integers(1, VOCABULARY, (count, length), "int32")
    return ids * (np.arange(length) < rng.integers(2, length + 1, (count, 1)))
