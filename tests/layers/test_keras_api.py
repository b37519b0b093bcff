"""These fail when Keras moves the private API that `_internals.keras_api` relies on."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers as L

from keras_qdq._internals import keras_api, model_copies


def test_a_symbolic_tensor_knows_its_call():
    inputs, dense = keras.Input((2,), name="x"), L.Dense(3, name="dense")
    y = dense(inputs)
    call = keras_api.producer(y)
    assert call.operation is dense and call.inputs[0] is inputs and call.outputs[0] is y
    assert keras_api.producer(inputs) is None
    assert keras_api.producer_name(y) == "dense" and keras_api.input_layer(inputs).name == "x"
    assert keras_api.is_functional(keras.Model(inputs, y))


def test_calls_can_be_forgotten():
    dense = L.Dense(3)
    with keras_api.forgetting_calls([dense]):
        dense(keras.Input((2,)))
    y = dense(keras.Input((2,)))
    assert dense.output is y


def test_a_weight_can_be_replaced():
    dense, kernel = L.Dense(1, use_bias=False), keras.Variable([[3.0]])
    dense.build((None, 1))
    keras_api.replace_weight(dense, dense.kernel, kernel)
    assert dense.weights[0] is kernel and dense(np.float32([[2]])) == 6


def test_an_explicit_training_flag_can_be_contained():
    class Outer(keras.Layer):
        def __init__(self):
            super().__init__()
            self.pinned, self.free = L.Dropout(0.5), L.Dropout(0.5)

        def call(self, x):
            with keras_api.keeping_training_flag():
                x = self.pinned(x, training=False)
            return self.free(x)

    assert set(np.unique(Outer()(np.ones((1, 99)), training=True))) == {0, 2}


def test_softmax_keeps_its_logits():
    logits = keras.ops.ones((1, 2))
    target = keras.ops.zeros((1, 2))
    keras_api.carry_logits(keras.activations.softmax(logits), target)
    assert keras.losses.categorical_crossentropy([[1.0, 0.0]], target) == np.float32(np.log(2))


def test_calls_come_in_the_order_in_which_they_run():
    order = []

    class Noting(keras.Layer):
        def call(self, x):
            order.append(self)
            return x + 0

    inputs = keras.Input((2,))
    short, long = Noting()(inputs), Noting()(Noting()(inputs))
    model = keras.Model(inputs, [short, long])
    order.clear()
    model(np.ones((1, 2)))
    assert [call.operation for call in keras_api.calls_of(model)] == order
    assert keras_api.serial_number(keras_api.producer(short)) < keras_api.serial_number(
        keras_api.producer(long)
    )


def test_a_substitution_lets_other_updates_through():
    read, written = keras.Variable(1.0), keras.Variable(2.0)
    with keras_api.Substituting([(read, 5.0)]):
        written.assign(read + written)
    assert (float(read), float(written)) == (1, 7)


def test_a_twin_runs_its_own_layers_on_the_shared_weights():
    inputs, dense = keras.Input((1,)), L.Dense(1, "relu", False, "ones", name="dense")
    model = keras.Model(inputs, keras.Sequential([dense], name="inner")(inputs) * 2)
    twin = model_copies.copy_sharing_weights(model, [])
    twin.get_layer("inner").get_layer("dense").activation = keras.activations.linear
    dense.kernel.assign([[3]])
    assert [float(m(np.float32([[-1]]))[0, 0]) for m in (model, twin)] == [0, -6]


def test_reads_and_writes_can_be_redirected():
    variable, stand_in = keras.Variable(1.0), tf.Variable(2.0)
    with keras_api.Redirecting({id(variable): stand_in}):
        variable.assign(variable + 1)
        assert (variable.numpy(), keras_api.stored_value(variable)) == (3, 1)
    assert (variable.numpy(), stand_in.numpy()) == (1, 3)


def test_a_layer_finds_the_outermost_one_and_the_file_that_it_loads_from(tmp_path):
    class Looking(keras.Layer):
        def call(self, x):
            seen.append((keras_api.outermost_layer(), keras_api.is_first_in_this_call()))
            return x

        def load_own_variables(self, store):
            seen.append([holder for holder, _ in keras_api.weights_being_loaded().holders])

    seen, layers = [], [Looking(), Looking()]
    model = keras.Sequential([keras.Input((1,)), *layers])
    model.save_weights(tmp_path / "m.weights.h5")
    seen.clear()
    model(tf.ones((1, 1)))
    model.load_weights(tmp_path / "m.weights.h5")
    assert seen == [(model, True), (model, False), *([layer, model] for layer in layers)]
