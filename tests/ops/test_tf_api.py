"""If one of these fails, something private has moved in TensorFlow or Keras: fix tf_api.py."""

import inspect

import keras
import tensorflow as tf

from keras_qdq._internals import tf_api


def test_in_xla():
    def hook():
        return tf.constant(tf_api.in_xla())

    assert not hook()
    assert not tf.function(hook)()
    assert tf.function(lambda: tf.function(hook)(), jit_compile=True)()


def test_in_export(tmp_path):
    def hook(x):
        return x + float(tf_api.in_export())

    module = tf.Module()
    module.serve = tf.function(hook, input_signature=[tf.TensorSpec([1, 1])])
    assert module.serve([[0.0]]) == 0
    tf.saved_model.save(module, tmp_path / "tensorflow")
    model = keras.Sequential([keras.Input([1]), keras.layers.Lambda(hook)])
    model.export(tmp_path / "keras", verbose=False)
    for route in ("tensorflow", "keras"):
        assert tf.saved_model.load(tmp_path / route).serve([[0.0]]) == 1


def test_needs_gradient():
    answers = []

    @tf.RegisterGradient("KerasQdqTestProbe")
    def hook(op, dy):
        answers.extend([tf_api.needs_gradient(op, 0), tf_api.needs_gradient(op, 1)])
        return dy, dy

    watched, unwatched, output = tf.constant(1.0), tf.constant(2.0), tf.constant(3.0)
    with tf.GradientTape() as tape:
        tape.watch(watched)
        tf.__internal__.record_gradient("KerasQdqTestProbe", [watched, unwatched], (), [output])
    tape.gradient(output, watched)
    assert answers == [True, False]


def test_without_autograph():
    def is_converted():
        return tf.constant(inspect.currentframe().f_code.co_name != "is_converted")

    assert tf.function(lambda: is_converted())()
    tf_api.without_autograph(is_converted)
    assert not tf.function(lambda: is_converted())()
