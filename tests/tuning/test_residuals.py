"""`optimize_weights` on transformers in which a few tokens reach huge values."""

import checks
import keras
import numpy as np
import pytest
from keras import layers as L

import keras_qdq as qdq

pytestmark = pytest.mark.filterwarnings("ignore:Rounding ruins")
WIDTH = 128
X = checks.normal(128, 16, 8)
X[:, :, 0] = np.arange(16) == 3  # This feature marks the token that becomes huge.


def with_a_sink(norm=L.LayerNormalization, returns_stream=False):
    """The first layer writes 2,000 into one channel of one token, and the norms have gains."""
    inputs = keras.Input(X.shape[1:])
    x = L.Dense(WIDTH, name="stem")(inputs)
    x = L.Add()([x, L.Dense(WIDTH, name="sink")(inputs)])
    for _ in range(2):
        x = L.Add()([x, L.Dense(WIDTH)(L.Dense(32, "relu")(norm()(x)))])
    y = norm()(x)
    model = keras.Model(inputs, y if returns_stream else L.Dense(4)(L.GlobalAveragePooling1D()(y)))
    kernel = np.array(model.get_layer("sink").kernel)
    kernel[0, 5] = 2000
    model.get_layer("sink").kernel.assign(kernel * np.where(kernel > 1000, 1, 0.01))
    rng = np.random.default_rng(0)
    for weight in (w for layer in model.layers if isinstance(layer, norm) for w in layer.weights):
        weight.assign(weight + rng.uniform(-0.5, 0.5, weight.shape))
    return model


def optimized(model, capsys):
    q = qdq.quantize_model(model, target="litert")
    qdq.optimize_weights(q, X)
    return q, capsys.readouterr().out


@pytest.mark.parametrize(
    "norm", [L.LayerNormalization, pytest.param(L.RMSNormalization, marks=pytest.mark.slow)]
)
def test_a_rotation_saves_a_model_that_calibration_ruins(norm, capsys, tmp_path):
    model = with_a_sink(norm)
    assert checks.snr(checks.quantized(model, X, target="litert"), model, X) < 6
    q, printed = optimized(model, capsys)
    assert "Rotated and saturated" in printed
    assert checks.snr(q, model, X) > 20
    assert not qdq.export(q, tmp_path / "m.tflite", verify=X[:8]).float_ops

    copy = keras.models.clone_model(model)  # The rotated weights suit the float model too.
    qdq.copy_weights(q, copy)
    assert checks.snr(copy, model, X) > 20


@pytest.mark.slow
def test_training_keeps_the_saturation(capsys):
    q, _ = optimized(model := with_a_sink(), capsys)
    q.compile(keras.optimizers.SGD(0.0), "mse")
    q.fit(X, model(X), verbose=0)
    assert checks.snr(q, model, X) > 18


@pytest.mark.slow
def test_a_stream_that_reaches_the_output_is_not_rotated(capsys):
    q, printed = optimized(model := with_a_sink(returns_stream=True), capsys)
    assert "Saturated" in printed
    qdq.copy_weights(q, copy := keras.models.clone_model(model))
    checks.assert_same_bits(copy.layers[-1].get_weights(), model.layers[-1].get_weights())


@pytest.mark.slow
def test_pruned_weights_are_not_rotated(capsys):
    kernel = (model := with_a_sink()).get_layer("stem").kernel
    kernel.assign(kernel * (np.arange(WIDTH) % 2))
    q, printed = optimized(model, capsys)
    assert "Rotated" not in printed
    assert not np.any(q.get_layer("stem").layer.kernel[:, ::2])
