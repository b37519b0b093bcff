"""A ruined model is not exported, and no figure makes a model look better than it is."""

import re

import checks
import keras
import numpy as np
import pytest
import tensorflow as tf
from checks import chain, normal, quantized
from keras import layers as L

import keras_qdq as qdq

pytestmark = pytest.mark.filterwarnings("ignore:Rounding ruins")
X = normal(128, 16)


def mlp():
    return chain((16,), L.Dense(32, "relu"), L.Dense(8))


def error(ours, theirs):
    return np.linalg.norm(np.float64(ours) - theirs) / np.linalg.norm(theirs)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.tflite"


def test_export_refuses_a_model_that_the_verify_data_shows_to_be_ruined(path):
    q = quantized(mlp(), X / 255)
    with pytest.raises(qdq.ExportError, match=r"(?s)ruined.*`verify` data.*Calibrate on data like"):
        qdq.export(q, path, verify=X)
    assert not path.exists()
    assert qdq.export(q, path, verify=X, max_error=float("inf")).float_error > 0.9


@pytest.mark.parametrize("measured_by", ["calibrate", "optimize_weights", "fit"])
def test_a_drowned_output_is_refused_without_data_and_the_named_rules_cure_it(measured_by, path):
    head = L.Dense(1, bias_initializer=keras.initializers.Constant(1013), name="hpa")
    model = chain((16,), L.Dense(16), head)
    q = qdq.quantize_model(model)
    if measured_by == "fit":
        q.compile(keras.optimizers.SGD(0.0), "mse")
        q.fit(X, model(X), verbose=0)
    else:
        getattr(qdq, measured_by)(q, X, verbose=False)
    with pytest.raises(qdq.ExportError, match=r"'hpa'.*Subtract their mean") as caught:
        qdq.export(checks.reloaded(q, path.parent), path)
    rules = eval(re.findall(r"`rules=(.*?)`", str(caught.value))[0], {"Rule": qdq.Rule})
    assert qdq.export(quantized(model, X, rules=rules), path, verify=X).float_error < 1e-4


def test_a_target_that_varies_little_beside_another_is_drowned(path):
    model = chain((2,), L.Dense(2))
    model.set_weights([np.diag([0.2, 25]), np.array([7, 60])])
    with pytest.raises(qdq.ExportError, match=r"\[0\].* too small for the"):
        qdq.export(quantized(model, X[:, :2]), path, verify=X[:, :2])


def test_a_checkpoint_from_the_middle_of_fit_has_its_verdict(path):
    model = chain((16,), L.Dense(1, bias_initializer=keras.initializers.Constant(1013)))
    (q := qdq.quantize_model(model)).compile(keras.optimizers.SGD(1e-4), "mse")
    best = keras.callbacks.ModelCheckpoint(path.with_suffix(".keras"))
    q.fit(X, model(X), epochs=2, callbacks=[best], verbose=0)
    with pytest.raises(qdq.ExportError, match="ruined"):
        qdq.export(keras.saving.load_model(best.filepath), path)


def test_max_error_moves_the_limit(path):
    q = quantized(mlp(), X, "w4a8")
    for data in (X, None):
        with pytest.raises(qdq.ExportError, match=r"(?s)`max_error` is 0.02.*worst layers"):
            qdq.export(q, path, verify=data, max_error=0.02)
    assert 0.02 < qdq.export(q, path, max_error=0.3).float_error < 0.3
    q(X * 2, training=True)
    with pytest.raises(qdq.ExportError, match="needs data"):
        qdq.export(q, path, max_error=0.3)
    with pytest.raises(ValueError, match="a share such as"):
        qdq.export(q, path, max_error="5%")


@pytest.mark.slow
def test_a_model_that_has_trained_at_2_bits_is_not_ruined(path):
    spec = qdq.QuantSpec(2, symmetric=True, narrow_range=True, per_channel=True, learn_range=True)
    q = qdq.quantize_model(mlp(), qdq.Scheme(spec, qdq.QuantSpec(2, learn_range=True)))
    x = normal(2048, 16)
    y = np.float32(x[:, :8] > 0)
    q.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, 20 * 64)), "mse")
    q.fit(x, y, epochs=20, verbose=0)
    assert q.evaluate(x, y, verbose=0) < 0.2 * y.var()
    for data in (x, None):
        assert qdq.export(q, path.parent / "m", format="saved_model", verify=data).float_error > 0.3


def test_the_report_keeps_predict_and_float_apart_and_scores_both(path):
    model = mlp()
    q, labels = quantized(model, X, "w4a8", target="litert"), np.argmax(model(X), 1)
    report = qdq.export(q, path, verify=(X, labels))
    assert (report.identical_fraction, report.float_accuracy) == (1, 1)
    assert report.accuracy == report.float_agreement == np.mean(np.argmax(q(X), 1) == labels) < 1
    assert report.float_error == pytest.approx(error(q(X), model(X)), rel=1e-3)
    assert re.search(
        r"against predict: +all.*\n +against float: +round.*\n +accuracy:", str(report)
    )


def test_the_report_says_that_float_activations_are_not_exact(path):
    report = qdq.export(qdq.quantize_model(mlp(), "dynamic-int8"), path, verify=X)
    assert "not exact, since its activations are float" in str(report)


@pytest.mark.parametrize("scheme", ["weights-int4", "w4a8"])
def test_float_means_the_weights_from_before_optimize_weights(scheme, path):
    model = chain((16,), L.Dense(32), L.BatchNormalization(), L.ReLU(), L.Dense(8))
    q, x = qdq.quantize_model(model, scheme), X.cumsum(axis=1) + 3
    qdq.optimize_weights(q, x, verbose=False)
    assert qdq.export(q, path).float_error == pytest.approx(error(q(x), model(x)), rel=0.5)
    q, expected = checks.reloaded(q, path.parent), pytest.approx(error(q(x), model(x)), rel=0.01)
    assert qdq.report(q, x).output_error == expected
    assert qdq.export(q, path, verify=x).float_error == expected


def test_predict_and_evaluate_need_ranges_while_rounding_is_on():
    model = mlp()
    (q := qdq.quantize_model(model)).compile(loss="mse")
    y = np.asarray(q(X))
    for method in (q.predict, q.predict_on_batch):
        with pytest.raises(ValueError, match="calibrate"):
            method(X)
    for method in (q.evaluate, q.test_on_batch):
        with pytest.raises(ValueError, match="calibrate"):
            method(X, y)
    qdq.set_quantization(q, False)
    np.testing.assert_allclose(q.predict(X, verbose=0), model(X), atol=1e-5)


@pytest.mark.parametrize("wrap", [lambda step: step, tf.function])
def test_a_training_loop_without_the_training_flag_raises_until_there_are_ranges(wrap):
    q = qdq.quantize_model(mlp())

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(q(X))
        return tape.gradient(loss, q.trainable_weights)

    with pytest.raises(ValueError, match="training=True"):
        wrap(step)()
    qdq.calibrate(q, X, verbose=False)
    assert all(np.any(gradient) for gradient in wrap(step)())


def test_validation_is_rounded_before_training_is():
    model = mlp()
    q, y = qdq.quantize_model(model, "w4a8"), np.asarray(model(X))
    q.compile(keras.optimizers.SGD(0.0), "mse")
    callbacks = [qdq.callbacks.EnableQuantization(after_epochs=1)]
    logs = q.fit(X, y, validation_data=(X, y), epochs=2, callbacks=callbacks, verbose=0).history
    assert logs["loss"][0] < 1e-10
    assert logs["val_loss"][0] == pytest.approx(logs["val_loss"][1], rel=0.05)
    assert logs["val_loss"][0] > 1e-3
