import checks
import keras
import numpy as np
import pytest
import tensorflow as tf
import zoo
from keras import layers as L

import keras_qdq as qdq
from keras_qdq.layers import FakeQuant, Quantized


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def test_a_dense_layer_computes_the_integer_arithmetic():
    dense = L.Dense(5, activation="relu", bias_initializer="random_normal")
    first, wrapper = FakeQuant(), Quantized(dense)
    model, x = (
        keras.Sequential([keras.Input((1, 7)), first, L.Flatten(), wrapper]),
        normal(64, 1, 7),
    )
    model(x, training=True)
    last = wrapper.output_quantizers[0]

    def integers(values, layer):
        zero = int(layer.zero_point)
        return np.clip(np.rint(values / layer.scale.numpy()) + zero, -128, 127) - zero

    kernel_scale = np.abs(dense.kernel.numpy()).max(axis=0) / 127
    step = first.scale.numpy() * kernel_scale
    sums = integers(x[:, 0], first) @ np.rint(dense.kernel.numpy() / kernel_scale)
    sums += np.rint(dense.bias.numpy() / step)
    expected = integers(np.maximum(sums, 0) * step, last)
    np.testing.assert_array_equal(integers(model(x).numpy(), last), expected)


@pytest.mark.parametrize(
    ("make", "shape", "axis"),
    [
        (lambda: L.Dense(4), (3,), -1),
        (lambda: L.Conv1D(4, 2), (5, 3), -1),
        (lambda: L.Conv2D(4, 2, groups=2), (4, 4, 2), -1),
        (lambda: L.DepthwiseConv2D(2), (4, 4, 4), -2),
        (lambda: L.Conv2DTranspose(4, 2), (4, 4, 3), -2),
        (lambda: L.EinsumDense("ab,cb->ac", 4), (3,), 0),
        (lambda: L.TimeDistributed(L.Dense(4)), (2, 3), -1),
    ],
)
def test_one_huge_output_channel_leaves_the_others_their_precision(make, shape, axis):
    layer, x = make(), normal(16, *shape)
    layer(x)
    kernel = np.moveaxis(layer.weights[0].numpy(), axis, 0)
    kernel[0] *= 1000
    layer.weights[0].assign(np.moveaxis(kernel, 0, axis))
    y, expected = Quantized(layer, "weights-int8")(x)[..., 1:], layer(x)[..., 1:]
    assert 0 < np.abs(y - expected).max() < 0.02 * np.abs(expected).max()


@pytest.mark.parametrize("fault", ["zero column", "zero gamma", "tiny weights", "dead input"])
def test_degenerate_weights_give_a_sound_model_and_file(fault, tmp_path):
    dense, norm = L.Dense(3, bias_initializer="ones"), L.BatchNormalization()
    model = keras.Sequential([keras.Input((4,)), dense, norm, L.Dense(2)])
    kept, x = np.float32([0, 1, 1]), normal(32, 4) * (fault != "dead input")
    norm.gamma.assign(kept if fault == "zero gamma" else norm.gamma)
    dense.kernel.assign(dense.kernel * {"zero column": kept, "tiny weights": 1e-12}.get(fault, 1))
    q = checks.quantized(model, x)
    assert checks.snr(q, model, x) > 30
    assert qdq.export(q, tmp_path / "m.tflite", verify=x).max_error_steps <= 1
    if fault.startswith("zero"):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(q(x, training=True) * x[:, :2])
        weight = q.trainable_weights[0 if fault == "zero column" else 2]
        assert np.abs(tape.gradient(loss, weight)[..., 0]).max() > 0


def test_it_wraps_layers_with_several_inputs_and_outputs(tmp_path):
    inputs = keras.Input((5, 4))
    x = FakeQuant()(inputs)
    x = Quantized(L.MultiHeadAttention(2, 2))(query=x, value=x, use_causal_mask=True)
    sequence, state = Quantized(L.GRU(3, return_sequences=True, return_state=True), "w4a4")(x)
    joined = Quantized(L.Concatenate())([Quantized(L.Dense(2, activation="tanh"))(sequence), x])
    model, data = keras.Model(inputs, [joined, state]), normal(16, 5, 4)
    assert len(np.unique(model(data, training=True)[1])) <= 16
    assert [len(layer.weight_quantizers) for layer in model.layers[2:4]] == [4, 2]
    checks.assert_same_bits(checks.reloaded(model, tmp_path)(data), model(data))


@keras.saving.register_keras_serializable("tests")
class HandBuilt(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.first = FakeQuant()
        self.dense = Quantized(L.Dense(3, activation="softmax"))

    def call(self, x, training=None):
        return self.dense(self.first(x))


def test_it_works_in_a_subclassed_model(tmp_path):
    model, x = HandBuilt(), normal(32, 4)
    model.compile(optimizer="adam", loss="sparse_categorical_crossentropy")
    model.fit(x, np.arange(32) % 3, verbose=0)
    checks.assert_same_bits(checks.reloaded(model, tmp_path)(x), model(x))
    assert qdq.export(model, tmp_path / "m.tflite", verify=x).max_error_steps <= 1


def test_the_float_weights_are_what_is_saved(tmp_path):
    model = zoo.randomize(keras.Sequential([keras.Input((4,)), Quantized(L.Dense(3), "w4a8")]))
    checks.assert_same_bits(checks.reloaded(model, tmp_path).get_weights(), model.get_weights())
    assert len(np.unique(model.layers[0].layer.kernel)) == 12


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: Quantized(L.Dense), TypeError),
        (lambda: Quantized(FakeQuant()), ValueError),
        (lambda: Quantized(L.Dense(1), "int7"), ValueError),
    ],
)
def test_the_constructor_checks_at_once(make, error):
    with pytest.raises(error):
        make()
