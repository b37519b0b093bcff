"""A model with a target trains in half precision, and predicts the integers of its file."""

import checks
import keras
import numpy as np
import pytest
import tensorflow as tf
from export_cases import stack, transformer
from keras import layers as L
from keras import ops
from target_cases import assert_exact

import keras_qdq as qdq

pytestmark = pytest.mark.filterwarnings("ignore:Rounding ruins")


@pytest.fixture
def policy():
    yield keras.config.set_dtype_policy
    keras.config.set_dtype_policy("float32")


def cnn():
    layers = L.Conv2D(4, 3), L.BatchNormalization(), L.ReLU(), L.MaxPooling2D(), L.Flatten()
    return stack((8, 8, 2), *layers, L.Dropout(0.1), L.Dense(3))


def gru():
    return stack((5, 3), L.GRU(4), L.Dense(3))


class Casting(L.Layer):
    def call(self, x):
        return ops.cast(ops.tanh(ops.cast(x, "float32")), self.compute_dtype) * x


def with_casts():
    return stack((6,), L.Dense(5), Casting(), L.Dense(3))


def trained(make, target, jit_compile=False):
    model, x = make()
    q = qdq.quantize_model(model, target=target)
    q.compile("adam", "mse", jit_compile=jit_compile)
    before = q.trainable_weights[0].numpy()
    q.fit(x, np.ones(model(x).shape), epochs=6, verbose=0)
    assert not np.array_equal(q.trainable_weights[0], before)
    return q, x


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("make", "name", "target", "jit_compile"),
    [
        (cnn, "mixed_float16", "litert", False),
        slow(cnn, "mixed_bfloat16", "onnxruntime", True),
        slow(transformer, "mixed_float16", "onnxruntime", True),
        slow(transformer, "mixed_bfloat16", "litert", False),
        slow(gru, "mixed_float16", "micro", False),
        slow(gru, "mixed_bfloat16", "litert", True),
        slow(with_casts, "mixed_bfloat16", "litert", False),
    ],
)
def test_it_trains_in_half_precision_and_equals_its_file(
    make, name, target, jit_compile, policy, tmp_path
):
    policy(name)
    q, x = trained(make, target, jit_compile)
    assert isinstance(q.optimizer, keras.optimizers.LossScaleOptimizer) == (name == "mixed_float16")
    assert q(x, training=True).dtype == name.removeprefix("mixed_") and q(x).dtype == tf.float32
    assert_exact(q, x, target, tmp_path)
    policy("float32")
    loaded = checks.reloaded(q, tmp_path)
    checks.assert_same_bits(loaded.predict(x, verbose=0), q.predict(x, verbose=0))
    assert loaded(x, training=True).dtype == name.removeprefix("mixed_")
    qdq.set_target(q, None)
    assert q(x).dtype == name.removeprefix("mixed_")


@pytest.mark.parametrize("make", [cnn, slow(gru), slow(transformer)])
def test_a_float32_model_stays_so_under_a_global_mixed_policy(make, policy, tmp_path):
    model, x = make()
    policy("mixed_float16")
    q = qdq.quantize_model(model, target="litert")
    assert (
        q(x, training=True).dtype == tf.float32
        and keras.config.dtype_policy().name == "mixed_float16"
    )
    assert {layer.dtype_policy.name for layer in q._flatten_layers()} == {"float32"}
    assert_exact(checks.reloaded(q, tmp_path), x, "litert", tmp_path)


def test_a_model_that_was_built_by_hand_is_exact_after_loading(policy, tmp_path):
    policy("mixed_bfloat16")
    dense = qdq.layers.Quantized(L.Dense(4))
    q, x = stack((2, 3), L.Flatten(), qdq.layers.FakeQuant(), dense, L.Reshape((2, 2)))
    qdq.set_target(q, "litert")
    q(x, training=True)
    assert_exact(loaded := checks.reloaded(q, tmp_path), x, "litert", tmp_path, predict=q)
    checks.assert_same_bits(checks.reloaded(loaded, tmp_path)(x), q(x))
