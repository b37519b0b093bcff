"""Random models, with nesting, sharing, masks, pinned modes, frozen parts and state."""

import keras
import numpy as np
from hypothesis import strategies as st
from keras import layers as L
from keras import ops

BATCH, STEPS, WIDTH = 4, 5, 4
# Before 3.16, a Functional model overrides the `training=` of its calls.
HONOURS_PINS = tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 16)


@keras.saving.register_keras_serializable("tests")
class Block(keras.Layer):
    """Has weights, a buffer and a branch of its own."""

    def __init__(self, keeps_mask=False, inner_pin=None, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking, self.inner_pin = keeps_mask, inner_pin
        self.dense, self.norm, self.last = (
            L.Dense(WIDTH),
            L.BatchNormalization(),
            L.BatchNormalization(),
        )

    def build(self, shape):
        self.gain = self.add_weight(shape=(WIDTH,), initializer="ones")
        self.offset = self.add_weight(shape=(WIDTH,), initializer="uniform", trainable=False)
        for layer in (self.dense, self.norm, self.last):
            layer.build(shape)

    def call(self, x, training=None):
        x = self.norm(
            self.dense(x), training=training if self.inner_pin is None else self.inner_pin
        )
        x = self.last(x)
        return (x * 1.25 if training else x) * self.gain + self.offset

    def compute_output_shape(self, shape):
        return shape


@keras.saving.register_keras_serializable("tests")
class Attend(keras.Layer):
    def build(self, shape):
        self.attention, self.rnn = L.MultiHeadAttention(2, 2), L.GRU(WIDTH, return_sequences=True)
        self.add = L.Add()
        self.attention.build(shape, shape)
        self.rnn.build(shape)

    def call(self, x):
        before = self.rnn(x)  # This call still sees the mask that attention is about to clear.
        return self.add([self.attention(x, x), before])

    def compute_output_shape(self, shape):
        return shape


def attention(x, _):
    return L.MultiHeadAttention(2, 2)(x, x)


def pooled(x, _):
    return L.RepeatVector(STEPS)(L.GlobalAveragePooling1D()(x))


def with_lora(x, _):
    y = (dense := L.Dense(WIDTH))(x)
    dense.enable_lora(2, b_initializer="uniform")
    return y


# Layers that a later step may call again.
LAYERS = {
    "dense": lambda: L.Dense(WIDTH, "tanh"),
    "swish": lambda: L.Dense(WIDTH, "swish"),
    "conv": lambda: L.Conv1D(WIDTH, 2, padding="causal"),
    "batch_norm": L.BatchNormalization,
    "layer_norm": L.LayerNormalization,
    "lstm": lambda: L.LSTM(WIDTH, return_sequences=True),
    "by_step": lambda: L.TimeDistributed(L.Dense(WIDTH)),
    "block": Block,
    "masked_block": lambda: Block(keeps_mask=True),
    "pinning_block": lambda: Block(inner_pin=False),
    "attend": Attend,
    "sequential": lambda: keras.Sequential([L.Dense(WIDTH), L.BatchNormalization(), L.ELU()]),
}
# Each takes the last tensor and an earlier one.
JOINS = {
    "attention": attention,
    "cross_attention": lambda x, y: L.MultiHeadAttention(2, 2)(x, y),
    "add": lambda x, y: L.Add()([x, y]),
    "multiply": lambda x, y: L.Multiply()([x, y]),
    "maximum": lambda x, y: L.Maximum()([x, L.Dense(WIDTH)(y)]),
    "concatenate": lambda x, y: L.Dense(WIDTH)(L.Concatenate()([x, y])),
    "plus": lambda x, y: x + y,
    "doubled": lambda x, _: L.Dense(WIDTH)(x) * 2.0,
    "identity": lambda x, _: L.Identity()(x),
    "cast": lambda x, _: ops.cast(x, "float32"),
    "pooled": pooled,
    "stateful": lambda x, _: L.GRU(WIDTH, return_sequences=True, stateful=True)(x),
    "lora": with_lora,
}

_PINS = st.sampled_from([None] * 5 + ([False, False, True] if HONOURS_PINS else []))
_INDEX = st.integers(0, 7)
_STEP = st.one_of(
    st.tuples(st.just("layer"), st.sampled_from(sorted(LAYERS)), _PINS, st.booleans()),
    st.tuples(st.just("join"), st.sampled_from(sorted(JOINS)), _INDEX),
    st.tuples(st.just("again"), _INDEX, _PINS),
)
_NESTED = st.tuples(st.just("model"), st.lists(_STEP, min_size=1, max_size=3), _PINS, st.booleans())
plans = st.lists(st.one_of(_STEP, _STEP, _NESTED), min_size=2, max_size=6)


def _apply(plan, x):
    tensors, reusable = [x], []
    for kind, what, *options in plan:
        if kind == "join":
            tensors.append(JOINS[what](tensors[-1], tensors[options[0] % len(tensors)]))
            continue
        if kind == "again" and not reusable:
            continue
        if kind == "again":
            layer = reusable[what % len(reusable)]
        elif kind == "layer":
            layer = LAYERS[what]()
        else:
            inputs = keras.Input(batch_shape=(BATCH, STEPS, WIDTH))
            layer = keras.Model(inputs, L.Dense(WIDTH)(_apply(what, inputs)))
        tensors.append(
            layer(tensors[-1], **({} if options[0] is None else {"training": options[0]}))
        )
        if kind != "again":
            reusable.append(layer)
            layer.trainable = not options[1]
    return tensors[-1]


def build(plan):
    """A model of padded tokens, and a batch for it."""
    ids = keras.Input(batch_shape=(BATCH, STEPS), dtype="int32")
    y = _apply(plan, L.Embedding(9, WIDTH, "normal", mask_zero=True)(ids))
    model = keras.Model(ids, [L.Dense(2)(y), L.GlobalAveragePooling1D()(y)])
    rng = np.random.default_rng(0)
    model.layers[1].embeddings.assign(rng.normal(size=(9, WIDTH)))
    tokens = rng.integers(1, 9, (BATCH, STEPS), "int32")
    return model, tokens * (np.arange(STEPS) < np.arange(2, 2 + BATCH)[:, None])
