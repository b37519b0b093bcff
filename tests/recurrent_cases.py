"""Recurrent and causal models, by name."""

import checks
import keras
import numpy as np
import onnxruntime
import zoo
from ai_edge_litert.interpreter import Interpreter
from keras import layers as L
from keras import ops
from tflite_micro.python.tflite_micro import runtime

FEATURES = 5


@keras.saving.register_keras_serializable("tests")
class MinimalCell(L.Layer):
    """A gated cell with weights of its own, and a learned initial state."""

    def __init__(self, units, **kwargs):
        super().__init__(**kwargs)
        self.state_size = self.units = units

    def build(self, shape):
        self.kernel = self.add_weight(shape=(shape[-1], 2 * self.units), name="kernel")
        self.feedback = self.add_weight(shape=(self.units, 2 * self.units), name="feedback")
        self.bias = self.add_weight(shape=(2 * self.units,), name="bias")
        self.start = self.add_weight(shape=(1, self.units), name="start", initializer="normal")

    def get_initial_state(self, batch_size=None):
        return [ops.tile(self.start, (batch_size, 1))]

    def call(self, x, states):
        z = ops.matmul(x, self.kernel) + ops.matmul(states[0], self.feedback) + self.bias
        gate = ops.sigmoid(z[:, : self.units])
        h = gate * states[0] + (1 - gate) * ops.tanh(z[:, self.units :])
        return h, [h]

    def get_config(self):
        return {**super().get_config(), "units": self.units}


@keras.saving.register_keras_serializable("tests")
class ProjectedCell(L.Layer):
    """A built-in cell and other layers inside a custom one."""

    state_size, output_size = (6, 6), 3

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.inner, self.norm, self.out = L.LSTMCell(6), L.LayerNormalization(), L.Dense(3, "relu")

    def build(self, shape):
        self.inner.build(shape)
        self.norm.build((None, 6))
        self.out.build((None, 6))

    def call(self, x, states, training=False):
        h, states = self.inner(x, states, training=training)
        return self.out(self.norm(h)), states


class SizedByTheBatch(L.Layer):
    """Makes its own padding and initial state, as subclassed models do."""

    def __init__(self, start, **kwargs):
        super().__init__(**kwargs)
        self.start, self.conv, self.rnn = start, L.Conv1D(3, 2), L.SimpleRNN(4)

    def build(self, shape):
        self.conv.build(shape)
        self.rnn.build((*shape[:2], 3))

    def call(self, x):
        batch = ops.shape(x)[0]
        x = self.conv(ops.concatenate([ops.zeros((batch, 1, FEATURES)), x], axis=1))
        return self.rnn(x, initial_state=self.start(self.rnn, batch))

    def compute_output_shape(self, shape):
        return shape[0], 4


def with_given_state(x):
    h, c = (keras.Input((6,), name=name) for name in "hc")
    return [h, c], L.LSTM(6, return_sequences=True, return_state=True)(x, initial_state=[h, c])


def with_given_mask(x):
    mask = keras.Input(x.shape[1:2], dtype="bool", name="mask")
    cell = L.GRUCell(6)
    return [mask], L.RNN(cell, return_sequences=True, zero_output_for_mask=True)(x, mask=mask)


def with_conditioning(x):
    speaker = keras.Input((3,), name="speaker")
    x = L.Concatenate()([x, L.RepeatVector(x.shape[1])(L.Dense(2)(speaker))])
    return [speaker], L.GRU(6)(x)


def temporal_network(x):
    x = L.Conv1D(8, 1)(x)
    for rate in (1, 2, 4):
        y = L.Conv1D(8, 3, padding="causal", dilation_rate=rate)(x)
        y = L.ZeroPadding1D((2 * rate, 0))(L.ReLU()(L.BatchNormalization()(y)))
        x = x + L.DepthwiseConv1D(3, dilation_rate=rate)(y)
    return L.Dense(3, "softmax")(x)


def spectrogram_network(x):
    x = L.ZeroPadding2D(((2, 0), (1, 1)))(L.Reshape((-1, FEATURES, 1))(x))
    x = L.Reshape((-1, 4 * FEATURES))(L.Conv2D(4, 3, activation="relu")(x))
    return L.Dense(2)(L.LayerNormalization()(x)[:, -1])


def dual_path(x):
    """One recurrence runs over the bands of each frame, and one over the time of each band."""
    length = x.shape[1]
    x = ops.reshape(x, (-1, FEATURES, 1))
    x = L.SimpleRNN(2, return_sequences=True, go_backwards=True)(x)
    x = ops.transpose(ops.reshape(x, (-1, length, FEATURES, 2)), (0, 2, 1, 3))
    x = L.Conv1D(2, 2, padding="causal")(ops.reshape(x, (-1, length, 2)))
    return ops.reshape(L.SimpleRNN(3)(x), (-1, 3 * FEATURES))


def token_model():
    ids = keras.Input((None,), dtype="int32", name="ids")
    x = L.Embedding(20, 4, mask_zero=True)(ids)
    return keras.Model(ids, [L.LSTM(4)(x), L.Conv1D(3, 2, padding="causal")(x)])


def sequences(layer, **options):
    return lambda x: layer(6, return_sequences=True, **options)(x)


STREAMING = {
    "lstm": sequences(L.LSTM),
    "lstm_last_and_states": lambda x: L.LSTM(16, return_state=True, use_bias=False)(x),
    "lstm_dropout": sequences(L.LSTM, dropout=0.2, recurrent_dropout=0.2),
    "lstm_other_functions": sequences(
        L.LSTM, activation="relu", recurrent_activation="hard_sigmoid"
    ),
    "gru": sequences(L.GRU, dropout=0.1),
    "gru_reset_before": sequences(L.GRU, reset_after=False),
    "gru_dropout": sequences(L.GRU, recurrent_dropout=0.2, reset_after=False),
    "simple": sequences(L.SimpleRNN, recurrent_dropout=0.1),
    "stacked_cells": lambda x: L.RNN([L.GRUCell(4), L.LSTMCell(3), L.SimpleRNNCell(2)])(x),
    "custom_cell": lambda x: L.RNN(MinimalCell(6), return_sequences=True)(x),
    "composite_cell": lambda x: L.RNN(ProjectedCell(), return_sequences=True)(x),
    "two_layers": zoo.chain(sequences(L.LSTM), lambda x: L.Dense(3, "softmax")(L.GRU(4)(x))),
    "given_state": with_given_state,
    "convolutions": temporal_network,
    "spectrogram": spectrogram_network,
    "distributed": lambda x: L.TimeDistributed(L.Dense(3))(sequences(L.GRU)(x)),
    "given_mask": with_given_mask,
    "masking": lambda x: sequences(L.LSTM)(L.Masking()(x)),
    "dual_path": dual_path,
    "conditioning": with_conditioning,
}
WHOLE_ONLY = {
    "backwards": sequences(L.GRU, go_backwards=True),
    "bidirectional": lambda x: L.Bidirectional(L.LSTM(3, return_sequences=True))(x),
    "bidirectional_states": lambda x: L.Bidirectional(L.GRU(3, return_state=True), "ave")(x),
    "bidirectional_masked": lambda x: L.Bidirectional(L.SimpleRNN(3, return_sequences=True), "mul")(
        L.Masking()(x)
    ),
    "shared": lambda x: (rnn := L.SimpleRNN(4))(x) - rnn(2 * x[:, 1:]),
    "encoder_decoder": lambda x: L.GRU(4)(x, initial_state=L.GRU(4)(x)),
}
KINDS = STREAMING | WHOLE_ONLY


def single(kind, length=9, samples=8, batch_size=None):
    """A model and data for it, in which some frames are all zeros."""
    x = keras.Input((length, FEATURES), batch_size=batch_size, name="x")
    made = (KINDS.get(kind, kind))(x)
    others, y = made if isinstance(made, tuple) and isinstance(made[0], list) else ([], made)
    model = zoo.randomize(keras.Model([x, *others] if others else x, y))
    is_valid = np.random.default_rng(0).random((samples, length or 9)) < 0.8
    data = [checks.normal(*is_valid.shape, FEATURES) * is_valid[..., None]]
    data += [
        is_valid if v.dtype == "bool" else checks.normal(samples, *v.shape[1:]) for v in others
    ]
    return model, data if others else data[0]


def _step_function(report):
    """From a list of inputs to a list of outputs, in the file's own types."""
    names = [port.name for port in report.inputs]
    if report.path.suffix == ".onnx":
        session = onnxruntime.InferenceSession(report.path)
        return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))
    if report.arena_bytes is None:
        run = Interpreter(str(report.path)).get_signature_runner()
        return lambda inputs: list(
            map(run(**dict(zip(names, inputs, strict=True))).get, (y.name for y in report.outputs))
        )
    micro = runtime.Interpreter.from_file(report.path, arena_size=report.arena_bytes)

    def step(inputs):
        for number, x in enumerate(inputs):
            micro.set_input(x.copy(), number)
        micro.invoke()
        return [micro.get_output(number) for number in range(len(report.outputs))]

    return step


def streamed(report, data):
    """The outputs of each step, as `[sample, time, ...]`. States go round as they are."""
    step, count, runs = _step_function(report), len(report.outputs) - len(report.states), []
    ports = {port.name: port for port in report.inputs}
    for sample in range(len(first := next(iter(data.values())))):
        given = {name: ports[name].encode(x[sample : sample + 1]) for name, x in data.items()}
        states = [given.pop(state.input, state.initial) for state in report.states]
        timed = [name for name in given if ports[name].shape[1] == 1]
        for time in range(first.shape[1]):
            frames = [x[:, time, None] if name in timed else x for name, x in given.items()]
            outputs = step(frames + states)
            runs.append([y[0] for y in outputs[:count]])
            states = outputs[count:]
    return [
        port.decode(np.stack(values)).reshape(*first.shape[:2], -1)
        for port, values in zip(report.outputs, zip(*runs, strict=True), strict=False)
    ]


def assert_streams_exactly(q, x, report, expected=None):
    data = dict(zip((v.name for v in q.inputs), keras.tree.flatten(x), strict=True))
    expected = keras.tree.flatten(q.predict_on_batch(x) if expected is None else expected)
    for ours, steps in zip(expected, streamed(report, data), strict=True):
        steps = steps if ours.ndim >= 3 else steps[:, -1]
        np.testing.assert_array_equal(steps.reshape(ours.shape), ours)
