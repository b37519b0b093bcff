"""`predict` has a lean trace with the general one's results, and training takes its shortcuts."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf
from checks import assert_same_bits, normal, ranges
from keras import layers as L

import keras_qdq as qdq
from keras_qdq._model import inference
from keras_qdq.layers._settled import settled
from keras_qdq.ops._library import stock_ops

needs_native = pytest.mark.skipif(not qdq.build_info()["native"], reason="the twin fuses nothing")
X = normal(8, 6, 8)


def block(target="litert"):
    inputs = keras.Input(X.shape[1:])
    y = L.LayerNormalization()(inputs)
    y = L.Dense(8, "gelu")(inputs + L.MultiHeadAttention(2, 4)(y, y))
    q = qdq.quantize_model(keras.Model(inputs, L.GlobalAveragePooling1D()(y)), target=target)
    q(X, training=True)
    return q


def op_types(function, *args):
    graph = tf.function(function, autograph=False).get_concrete_function(*args).graph.as_graph_def()
    bodies = [graph.node, *(f.node_def for f in graph.library.function)]
    return collections.Counter(node.op for nodes in bodies for node in nodes)


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


@needs_native
@pytest.mark.parametrize("target", ["litert", *map(slow, ["micro", "onnxruntime", "c"])])
def test_the_lean_trace_is_small_and_has_the_portable_bits(target):
    q, x = block(target), np.where(np.arange(8)[:, None, None] == 3, np.nan, X).astype("float32")
    with stock_ops():
        portable = q(x).numpy()
    assert np.isnan(portable[3]).all() and np.isfinite(np.delete(portable, 3, 0)).all()
    np.testing.assert_array_equal(q.predict(x, verbose=0), portable)
    with settled():
        types = op_types(q, tf.constant(x))
    assert not types.keys() & {"MatMul", "BatchMatMulV2", "Einsum", "Floor", "StatelessIf"}
    assert types.total() < 30 * len(q.layers)


def test_predict_follows_a_single_switch():
    q = block()
    rounded = q.predict_on_batch(X)
    q.get_layer(index=-1).output_quantizers[0].enabled.assign(0)
    unrounded = q(X)
    assert not np.array_equal(unrounded, rounded)
    np.testing.assert_allclose(q.predict_on_batch(X), unrounded, atol=1e-6)


def test_the_traced_preparation_gives_what_the_eager_one_does(monkeypatch):
    monkeypatch.setattr(inference, "_EAGER_RUNS", 1)
    layers = keras.Input(X.shape[1:]), L.Conv1D(4, 3), L.BatchNormalization(), L.Dense(3)
    q = qdq.quantize_model(keras.Sequential(layers), target="micro")
    q(X, training=True)
    assert_same_bits([q.predict(X, verbose=0) for _ in range(3)], [q(X)] * 3)


@needs_native
def test_a_wide_layer_trains_on_bytes_with_the_float_gradient():
    x = tf.constant(normal(2, 40, 256))
    q = qdq.quantize_model(keras.Sequential([keras.Input((40, 256)), L.Dense(128)]))
    q(x, training=True)
    qdq.freeze_ranges(q)

    def derivatives(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = q(x, training=True)
            loss = tf.reduce_sum(tf.square(y))
        return y, *tape.gradient(loss, [x, *q.trainable_weights])

    assert op_types(derivatives, x)["KerasQdqMatMul"] == 2
    traced = tf.function(derivatives)
    for is_on in (True, False):
        qdq.set_quantization(q, is_on)
        for ours, wanted in zip(traced(x), derivatives(x), strict=True):
            assert np.linalg.norm(ours - wanted) <= 1e-3 * np.linalg.norm(wanted)


@pytest.mark.slow
def test_under_xla_the_ranges_move_as_they_do_without():
    plain, compiled = block(), block()
    compiled.set_weights(plain.get_weights())
    step = tf.function(lambda x: compiled(x, training=True), jit_compile=True)
    for factor in (1.5, 3.0):
        expected = plain(X * factor, training=True)
        np.testing.assert_allclose(step(X * factor), expected, atol=np.ptp(expected) / 100)
    for ours, wanted in zip(ranges(compiled), ranges(plain), strict=True):
        np.testing.assert_allclose(ours, wanted, rtol=0.02, atol=1e-6)
    assert step.experimental_get_tracing_count() == 1
