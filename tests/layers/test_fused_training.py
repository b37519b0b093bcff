"""In a graph, training takes shortcuts. Eagerly it takes none, and that is the reference."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from checks import normal
from keras import layers as L

import keras_qdq as qdq

needs_native = pytest.mark.skipif(not qdq.build_info()["native"], reason="the twin fuses nothing")


def settled(model, x, scheme="int8"):
    q = qdq.quantize_model(model, scheme)
    q(x, training=True)
    return q


def derivatives(q, x):
    """The output, its gradients, and those of a gradient penalty."""
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = q(x, training=True)
            loss = tf.reduce_sum(y * np.linspace(-1, 2, y.shape[-1], dtype="float32"))
        first = inner.gradient(loss, [x, q.trainable_weights])
        penalty = tf.reduce_sum(tf.square(tf.nest.flatten(first)[0]))
    second = outer.gradient(penalty, [w.value for w in q.trainable_weights], None, "zero")
    return tf.nest.flatten([y, first, second])


def assert_graph_equals_eager(q, x, signature=None):
    """Returns the kinds of op that the graph has."""
    x, state = keras.tree.map_structure(tf.constant, x), q.get_weights()
    eager, moved = derivatives(q, x), q.get_weights()
    q.set_weights(state)
    traced = tf.function(lambda x: derivatives(q, x)).get_concrete_function(signature or x)
    for ours, wanted in zip([*traced(x), *q.get_weights()], [*eager, *moved], strict=True):
        # A rare value on a tie may round the other way.
        assert np.linalg.norm(ours - wanted) <= 1e-3 * np.linalg.norm(wanted) + 1e-4
    graph = traced.graph.as_graph_def()
    return {
        n.op for nodes in (graph.node, *(f.node_def for f in graph.library.function)) for n in nodes
    }


def with_function(name):
    return keras.Sequential([keras.Input((32, 8)), L.Dense(64, name), L.Dense(3)])


@needs_native
@pytest.mark.parametrize("name", ["gelu", "hard_silu", "silu", "tanh"])
def test_a_function_comes_from_a_table_of_the_grid_that_its_input_is_on(name):
    x = normal(4, 32, 8)
    q = settled(with_function(name), x / 3)  # So the step moves each range after using it.
    assert "KerasQdqLookUp" in assert_graph_equals_eager(q, x)


def test_with_rounding_off_the_function_itself_runs():
    q = settled(with_function("gelu"), x := normal(4, 32, 8))
    qdq.set_quantization(q, False)
    assert_graph_equals_eager(q, x)


def test_a_table_passes_on_a_nan():
    q = settled(with_function("gelu"), x := normal(4, 32, 8))
    x[0, 0, 0] = np.nan
    y = tf.function(lambda x: q(x, training=True))(x)
    np.testing.assert_array_equal(np.argwhere(np.isnan(y).any(-1)), [[0, 0]])


def test_a_loss_still_gets_the_logits_of_a_large_sigmoid():
    model = keras.Sequential([keras.Input((64, 8)), L.Dense(64, "sigmoid")])
    q = settled(model, x := normal(4, 64, 8) * 40)
    qdq.freeze_ranges(q)

    def loss(x):
        return keras.losses.BinaryCrossentropy()(tf.zeros([4, 64, 64]), q(x, training=True))

    np.testing.assert_allclose(tf.function(loss)(x), loss(x), rtol=1e-5)


@pytest.mark.parametrize("scheme", ["int8", "w4a4"])
@pytest.mark.slow
def test_a_transformer_block(scheme):
    tokens = keras.Input((None, 32))
    y = L.LayerNormalization()(tokens)
    model = keras.Model(tokens, L.RMSNormalization()(tokens + L.MultiHeadAttention(1, 32)(y, y)))
    x = normal(2, 5, 32)
    assert_graph_equals_eager(settled(model, x, scheme), x, tf.TensorSpec([None, None, 32]))


@pytest.mark.parametrize(("rows", "numbers"), [(1, 5), (5, 1), (5, 5)])
def test_either_operand_may_broadcast_along_a_free_axis(rows, numbers):
    a, b = keras.Input((None, 32)), keras.Input((None, 1))
    q = settled(
        keras.Model([a, b], (b * a - b) * (b - a)),
        x := [normal(2, rows, 32), normal(2, numbers, 1)],
    )
    assert_graph_equals_eager(q, x, [tf.TensorSpec([None, None, n]) for n in (32, 1)])


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_a_pointwise_convolution_trains_as_its_source(data_format):
    conv = L.Conv2D(5, 1, data_format=data_format, dilation_rate=2)
    q, x = qdq.quantize_model(keras.Sequential([keras.Input((4, 4, 4)), conv])), normal(2, 4, 4, 4)
    qdq.set_quantization(q, False)
    axis = 1 if data_format == "channels_first" else -1
    wanted = np.moveaxis(np.moveaxis(x, axis, -1) @ conv.kernel.numpy()[0, 0], -1, axis)
    np.testing.assert_allclose(q(x, training=True), wanted, atol=1e-5)


def test_a_table_trains_inside_a_loop():
    q = settled(with_function("gelu"), x := normal(4, 32, 8))
    qdq.freeze_ranges(q)

    def gradients(x):
        with tf.GradientTape() as tape:
            total = tf.zeros([])
            for step in tf.range(2.0):
                total += tf.reduce_sum(q(x + step, training=True) ** 2)
        return tape.gradient(total, q.trainable_weights[0])

    np.testing.assert_allclose(tf.function(gradients)(x), gradients(x), rtol=1e-3, atol=1e-2)
