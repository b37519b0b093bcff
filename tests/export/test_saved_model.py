"""Export as a SavedModel, ours and Keras's own."""

import subprocess
import sys

import export_cases as cases
import keras
import numpy as np
import pytest
import tensorflow as tf
import zoo
from export_cases import quantized
from keras import layers as L

import keras_qdq as qdq
from keras_qdq._schemes import NAMED_SCHEMES
from keras_qdq.layers import FakeQuant


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def check(q, path, x, **options):
    report = qdq.export(q, path, format="saved_model", verify=x, **options)
    assert report.max_error_steps <= 1
    assert report.mismatch_fraction < 0.01
    return report


def signature(path):
    return tf.saved_model.load(str(path)).signatures["serving_default"]


@pytest.mark.parametrize(
    "scheme",
    [
        s if s in ("int8", "w4a4") else pytest.param(s, marks=pytest.mark.slow)
        for s in NAMED_SCHEMES
    ],
)
def test_every_scheme(scheme, path):
    layers = L.Conv2D(4, 3), L.BatchNormalization(), L.ReLU(6), L.AveragePooling2D(2), L.Dense(3)
    model, x = cases.stack((6, 6, 2), *layers)
    q = quantized(model, x, scheme)
    report = qdq.export(q, path, format="saved_model", verify=x)
    assert report.max_error_steps <= 1
    assert report.top1_agreement == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:These layers")
@pytest.mark.parametrize(
    "kind", ["einsum_transposed", "conv2d_channels_first", "transposed2d", "prelu", "lstm"]
)
def test_kinds_with_weights_of_their_own(kind, path):
    model, x = zoo.single(kind)
    check(quantized(model, x, "w4a4"), path, x)


@pytest.mark.slow
def test_transformer(path):
    model, tokens = cases.transformer()
    check(quantized(model, tokens), path, tokens)


def test_formats_that_no_integer_runtime_has(path):
    odd = FakeQuant(3, axis=1, signed=False, round_mode="HALF_UP")
    model, x = cases.stack((5, 4), odd, L.Dense(2))
    model(x, training=True)
    check(model, path, x)


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "float64"])
def test_other_dtype_policies(policy, path):
    model, x = cases.stack((4,), L.Dense(3, dtype=policy), L.Dense(2, dtype=policy))
    check(quantized(model, x), path, x)


@pytest.mark.filterwarnings("ignore:These layers")
def test_lookup_table(path):
    ids, x = keras.Input((3,), dtype="int64", name="ids"), np.int64([[10, 30, 7], [20, 20, 10]])
    y = L.Dense(2)(L.Embedding(4, 3)(L.IntegerLookup(vocabulary=[10, 20, 30])(ids)))
    check(quantized(keras.Model(ids, y), x), path, x)


def test_signature_has_the_keras_names(path):
    model, x = cases.two_heads()
    check(quantized(model, x), path, x, batch_size=4)
    serve = signature(path)
    inputs = {name: spec.shape for name, spec in serve.structured_input_signature[1].items()}
    assert inputs == {"left": (4, 4), "right": (4, 4)}
    assert serve.structured_outputs.keys() == {"sum", "score"}


def test_weights_are_folded_and_stored_as_integers(path):
    ids, x = keras.Input((), dtype="int32", name="ids"), np.arange(8, dtype="int32")
    y = L.BatchNormalization()(L.Dense(512, name="wide")(L.Embedding(512, 512)(ids)))
    model = zoo.randomize(keras.Model(ids, y))
    report = check(quantized(model, x), path, x)
    assert report.size_bytes < 1.25 * model.count_params()
    assert [op for op in report.float_ops if "wide" in op] == ["wide: MatMul", "wide: AddV2"]


def test_python_function_is_refused(path):
    def outside(x):
        return tf.ensure_shape(tf.numpy_function(np.sin, [x], tf.float32), x.shape)

    model, x = cases.stack((4,), FakeQuant(), L.Lambda(outside, (4,)))
    model(x, training=True)
    with pytest.raises(qdq.ExportError, match="only in this process"):
        qdq.export(model, path, format="saved_model")


def test_export_is_quiet_and_replaces_an_earlier_one(path, capfd):
    model, x = zoo.single("dense_batch_norm")
    q = quantized(model, x)
    before = q.get_weights()
    capfd.readouterr()
    check(q, path, x, batch_size=2)
    check(q, path, x)
    assert capfd.readouterr() == ("", "")
    assert signature(path).inputs[0].shape[0] is None
    for old, new in zip(before, q.get_weights(), strict=True):
        np.testing.assert_array_equal(old, new)


@pytest.mark.slow
def test_every_way_of_saving_serves_without_keras_qdq(tmp_path):
    model, x = cases.stack((4,), L.Dense(8), L.BatchNormalization(), L.ReLU(), L.Dense(2))
    q = quantized(model, x)
    expected = q.predict(x, verbose=0)  # Leaves a traced function, with native ops if they exist.
    qdq.export(q, tmp_path / "ours", format="saved_model")
    q.export(tmp_path / "keras", verbose=False)
    tf.saved_model.save(q, tmp_path / "tensorflow")
    names = ["ours", "keras", "tensorflow"]
    np.save(tmp_path / "x.npy", x)
    code = """
import sys, numpy, tensorflow as tf
for name in sys.argv[1:]:
    loaded = tf.saved_model.load(name)
    (y,) = loaded.signatures["serving_default"](tf.constant(numpy.load("x.npy"))).values()
    numpy.save(name, y)
assert "keras_qdq" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code, *names], cwd=tmp_path, check=True, timeout=300)
    for name in names:
        assert b"KerasQdq" not in (tmp_path / name / "saved_model.pb").read_bytes()
        np.testing.assert_allclose(np.load(tmp_path / f"{name}.npy"), expected, atol=1e-6)
