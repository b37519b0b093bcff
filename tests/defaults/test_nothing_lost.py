"""Nothing of the user's is dropped, overwritten, leaked or misread."""

import threading

import checks
import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
from checks import chain, normal, quantized
from keras import layers as L
from keras import ops

import keras_qdq as qdq

X, Y = normal(32, 4), normal(32, 2)


def mlp():
    return chain((4,), L.Dense(8, "tanh"), L.Dense(2))


# The source's own code


class Own(keras.Model):
    def __init__(self, *args, quantile=0.9, **kwargs):
        super().__init__(*args, **kwargs)
        self.quantile, self.seen = quantile, keras.metrics.Sum(name="seen")

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ops.mean(ops.maximum(self.quantile * (y - y_pred), 0.1 * (y_pred - y)))

    def train_step(self, data):
        self.seen.update_state(ops.shape(data[0])[0])
        return super().train_step(data) | {"seen": self.seen.result()}

    def test_step(self, data):
        return super().test_step(data) | {"marker": ops.ones(())}

    def predict_step(self, data):
        return super().predict_step(data) + 100


def test_the_sources_steps_are_kept_also_in_a_file(tmp_path):
    inputs = keras.Input((4,))
    model = Own(inputs, L.Dense(2)(inputs), quantile=0.7)
    (q := quantized(model, X)).save(tmp_path / "m.keras")
    model.compile(keras.optimizers.SGD(0.0))
    before = q(X)
    loss = model.evaluate(X, Y, verbose=0, return_dict=True)["loss"]
    for own in (q, keras.saving.load_model(tmp_path / "m.keras", {"Own": Own})):
        own.compile(keras.optimizers.SGD(0.0))
        logs = own.evaluate(X, Y, verbose=0, return_dict=True)
        assert (logs["loss"], logs["marker"]) == (pytest.approx(loss, rel=0.03), 1)
        assert own.predict(X, verbose=0).min() > 90
        assert own.fit(X, Y, verbose=0).history["seen"] == [32]
    assert model.seen.result() == 0
    without_class = keras.saving.load_model(tmp_path / "m.keras")
    checks.assert_same_bits(without_class(X), before)
    with pytest.raises(ValueError, match="custom_objects"):
        without_class.predict(X, verbose=0)


def test_a_step_that_cannot_be_carried_over_raises_with_a_cure_that_works():
    class Autoencoder(keras.Model):
        def __init__(self, encoder, decoder):
            super().__init__()
            self.encoder, self.decoder = encoder, decoder

        def call(self, x):
            return self.decoder(self.encoder(x))

        def train_step(self, x):
            with tf.GradientTape() as tape:
                code = self.encoder(x, training=True)
                loss = ops.mean((self.decoder(code, training=True) - x) ** 2) + ops.mean(code**2)
            self.optimizer.apply(
                tape.gradient(loss, self.trainable_weights), self.trainable_weights
            )
            return {"loss": loss}

    parts = chain((4,), L.Dense(2)), chain((2,), L.Dense(4))
    (model := Autoencoder(*parts))(X)
    (q := quantized(model, X, sample_input=X)).compile("sgd")
    with pytest.raises(ValueError, match=r"needs its attribute 'encoder'.*Quantize the networks"):
        q.fit(X, verbose=0)
    (cured := Autoencoder(*map(qdq.quantize_model, parts))).compile("sgd")
    assert np.isfinite(cured.fit(X, verbose=0).history["loss"]).all()


@pytest.mark.filterwarnings("ignore:These layers stay in float")
def test_a_layer_that_is_reached_through_a_closure_is_not_shared():
    dense, inputs = L.Dense(4), keras.Input((4,))
    model = keras.Model(inputs, L.Lambda(lambda x: ops.matmul(x, dense.kernel))(dense(inputs)))
    q = quantized(model, X)
    before = q(X)
    dense.kernel.assign(dense.kernel * 3)
    checks.assert_same_bits(q(X), before)


def test_a_tool_does_not_disturb_predict_in_another_thread():
    q = quantized(mlp(), X)
    expected, results = q.predict_on_batch(X), []
    (thread := threading.Thread(target=qdq.report, args=(q, X))).start()
    while thread.is_alive():
        results.append(np.array_equal(q.predict_on_batch(X), expected))
    assert results and all(results)


# Files


def test_a_saved_model_keeps_foreign_files(tmp_path):
    q, folder = quantized(mlp(), X), tmp_path / "served"
    qdq.export(q, folder, format="saved_model")
    for name in ("labels.txt", "assets/vocabulary.txt"):
        (folder / name).write_text(name)
    qdq.export(q, folder, format="saved_model")
    assert all((folder / n).read_text() == n for n in ("labels.txt", "assets/vocabulary.txt"))


def test_c_source_replaces_only_its_own_files_and_identifiers(tmp_path):
    q = quantized(mlp(), X)
    (tmp_path / "main.h").write_text("// Mine.")
    with pytest.raises(qdq.ExportError, match=r"main\.h' exists and is not an earlier export"):
        qdq.export(q, tmp_path / "main.cc")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["// Mine."]
    for name in ("my-net.cc", "my-net.cc", "猫.cc", "犬.cc"):
        qdq.export(q, tmp_path / name)
    with pytest.raises(qdq.ExportError, match="same C identifiers"):
        qdq.export(q, tmp_path / "my_net.cc")


def test_keras_writes_no_file_that_only_imitates_the_model(tmp_path):
    q = quantized(mlp(), X)
    (tmp_path / "m.h5").write_text("old")
    with pytest.raises(ValueError, match=r"\.keras"):
        q.save(tmp_path / "m.h5")
    assert (tmp_path / "m.h5").read_text() == "old"
    with pytest.raises(Exception, match=r"qdq\.export"):
        q.export(str(tmp_path / "m.tflite"), format="litert", verbose=False)
    with pytest.raises(ValueError, match=r"qdq\.export"):
        tf.lite.TFLiteConverter.from_keras_model(q).convert()


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert qdq.export(quantized(mlp(), X), "~/m.tflite").path == tmp_path / "m.tflite"


# Data


def test_a_list_is_refused_where_its_order_is_in_doubt():
    inputs = {name: keras.Input((4,), name=name) for name in ("speed", "angle")}
    q = qdq.quantize_model(keras.Model(inputs, L.Subtract()(list(inputs.values()))))
    with pytest.raises(ValueError, match=r"speed.*in a dict with those keys"):
        qdq.calibrate(q, [X * 10, X])


@pytest.mark.parametrize("data", [np.abs(X) / 9, np.round(X * 500)], ids=["fractions", "too_large"])
def test_an_integer_input_takes_only_what_its_type_holds(data):
    q = qdq.quantize_model(chain((4,), L.Rescaling(1 / 255), L.Dense(2), dtype="uint8"))
    with pytest.raises(ValueError, match="uint8"):
        qdq.calibrate(q, data)


@pytest.mark.parametrize("to_sparse", [scipy.sparse.csr_matrix, tf.sparse.from_dense])
def test_sparse_data_gives_the_ranges_of_dense_data(to_sparse):
    model, x = mlp(), np.maximum(X, 0)
    checks.assert_same_bits(*(checks.ranges(quantized(model, data)) for data in (x, to_sparse(x))))


def test_ragged_data_is_refused():
    q = qdq.quantize_model(chain((None, 1), L.Dense(2)))
    with pytest.raises(ValueError, match=r"ragged.*Pad"):
        qdq.calibrate(q, tf.ragged.constant([[[1.0]], [[1.0], [2.0]]]))


def test_one_sample_gives_batch_norm_no_statistics():
    q = quantized(chain((4,), L.Dense(3), L.BatchNormalization()), X)
    before = q.get_weights()
    with pytest.raises(ValueError, match="one sample"):
        qdq.reestimate_batch_norm(q, X[:1], verbose=False)
    checks.assert_same_bits(q.get_weights(), before)
