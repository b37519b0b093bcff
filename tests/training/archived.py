"""The models behind the files in `saved/`.

Run with a release installed, this writes that release's files:
`PYTHONPATH=.. python archived.py v2 convnet masked`.
Neither the files nor these models may change afterwards.
"""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import zoo
from decoder_models import decoder, token_ids
from keras import layers as L
from keras import ops

import keras_qdq as qdq

FOLDER = Path(__file__).parent / "saved"


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def tokens():
    return np.random.default_rng(0).integers(1, 9, (16, 5), "int32") * (np.arange(5) < 4)


def recurrent():
    ids = keras.Input((5,), dtype="int32")
    x = L.LSTM(3, return_sequences=True)(L.Embedding(9, 4, mask_zero=True)(ids))
    x = L.Bidirectional(L.GRU(2, return_sequences=True))(x)
    return keras.Model(ids, L.Dense(2, "softmax")(L.SimpleRNN(3)(x))), "w4a8", tokens()


def grouped_query():
    frames = keras.Input((5, 4))
    x = L.Add()([frames, L.GroupQueryAttention(2, 4, 2)(frames, frames)])
    return keras.Model(frames, L.Dense(2)(L.RMSNormalization()(x))), "int8", normal(16, 5, 4)


class Gated(keras.Layer):
    def build(self, shape):
        self.gate, self.norm = L.Dense(shape[-1], "sigmoid"), L.BatchNormalization()
        self.gate.build(shape)
        self.norm.build(shape)
        self.mix = self.add_weight(shape=(shape[-1], 3), name="mix")

    def call(self, x, training=None):
        x = self.norm(x * self.gate(x), training=training)
        return ops.matmul(x * 1.5 if training else x, self.mix) + 1.0


def custom():
    layers = [keras.Input((4,)), L.Dense(4, "swish"), Gated(), Gated()]
    return keras.Sequential(layers), "w4a4", normal(16, 4)


def shared():
    encoder, x = keras.Sequential([keras.Input((4,)), L.Dense(3)]), keras.Input((4,))
    frozen = L.Dense(2, trainable=False)
    y = frozen(encoder(x) - encoder(x * 2, training=False))
    return keras.Model(x, y), "w4a8", normal(16, 4)


# Version 1 built other graphs for the models below: it let masks go too far, and rounded ids and
# divisors.


def masked():
    ids = keras.Input((5,), dtype="int32")
    x = L.Embedding(9, 4, mask_zero=True)(ids)
    for _ in range(2):
        x = L.Add()([x, L.MultiHeadAttention(2, 2)(x, x)])
    return keras.Model(ids, L.Dense(2)(L.GlobalAveragePooling1D()(x))), "int8", tokens()


def float_ids():
    ids = keras.Input((5,))
    x = L.Dense(4)(L.Embedding(20, 4)(ids + np.float32([0, 0, 0, 10, 10]))) + 1.0
    y = x / ops.sqrt(ops.sum(ops.square(x), -1, keepdims=True) + 1e-6)
    return keras.Model(ids, L.Dense(4)(y)), "int8", tokens().astype("float32")


def convnet():
    return zoo.convnet(width=4), "w4a8", normal(16, 8, 8, 1)


def integer_cells():
    frames = keras.Input((5, 3))
    x = L.LSTM(2, return_sequences=True, dropout=0.1)(L.Masking()(frames))
    x = L.Bidirectional(L.GRU(2, reset_after=False))(x)
    return keras.Model(frames, L.Dense(2)(x)), "w4a8", normal(16, 5, 3)


def free_length():
    return decoder(), "weights-int4-g32", token_ids(5, 16)


# Version 2 built other graphs for the models below: it rounded raw features, gave the operands of a
# concatenation one range, and without a target kept recurrences in float.


def tabular():
    features = keras.Input((3,))
    x = L.Normalization(mean=[1, 0, -1], variance=[4, 1, 2])(features)
    small = L.Dense(2)(x)
    y = L.Concatenate()([small, L.Dense(2, "relu")(small)])
    return keras.Model(features, L.Dense(2)(y)), "w4a8", normal(16, 3)


def float_cells():
    frames = keras.Input((5, 3))
    x = L.Conv1D(3, 1)(frames)
    y = L.GRU(2)(L.LSTM(2, return_sequences=True)(x))
    return keras.Model(frames, L.Dense(2)(y)), "int8", normal(16, 5, 3)


def float_layers():
    """Version 2 kept each of these in float."""
    video = keras.Input((3, 4, 2))
    x = L.GroupNormalization(2)(L.ConvLSTM1D(4, 2)(video))
    x = L.SpectralNormalization(L.Dense(4))(L.AdditiveAttention()([x, x]))
    x = L.EinsumDense("abc,cd->abd", (3, 4), bias_axes="bd")(L.Attention(True)([x, x]))
    x = L.UnitNormalization()(L.Flatten()(x))
    return keras.Model(video, L.Dense(3, "log_softmax")(x**3)), "int8", normal(16, 3, 4, 2)


SAME_GRAPH = [recurrent, grouped_query, custom, shared]
TARGETS = {integer_cells: "micro", free_length: "litert"}


def compiled(make):
    model, scheme, x = make()
    q = qdq.quantize_model(model, scheme, target=TARGETS.get(make))
    q.compile(keras.optimizers.Adam(0.01), "mse")
    q.optimizer.build(q.trainable_variables)
    return q, x


def state(model):
    """The trainable weights, and the optimizer's slots for them."""
    return [v.numpy() for v in (*model.trainable_weights, *model.optimizer.variables)]


if __name__ == "__main__":
    for make in (globals()[name] for name in sys.argv[2:]):
        keras.utils.set_random_seed(1)
        (q, x), stem = compiled(make), f"{FOLDER}/{sys.argv[1]}_{make.__name__}"
        q.fit(x, normal(*q(x).shape), epochs=3, verbose=0)
        q.save(f"{stem}.keras")
        q.save_weights(f"{stem}.weights.h5")
        tf.train.Checkpoint(model=q).write(f"{stem}.ckpt")
        np.savez(f"{stem}.npz", *state(q), x=x, y=q(x))
