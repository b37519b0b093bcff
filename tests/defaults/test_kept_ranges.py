"""Under the plain calls, no range ruins the model, and no sum wraps."""

import itertools

import checks
import keras
import numpy as np
import pytest
from checks import chain, normal, quantized, snr
from keras import layers as L
from keras import ops
from sklearn import datasets, model_selection

import keras_qdq as qdq
from keras_qdq.layers import FakeQuant, Quantized

pytestmark = pytest.mark.filterwarnings("error:Rounding ruins")
UNEVEN = normal(128, 3) * np.float32([2e4, 1, 0.01]) + np.float32([1e5, 0, 0])


# The observer


@pytest.mark.parametrize("has_rare_values", [False, True])
def test_training_keeps_a_rare_large_value(has_rare_values):
    x = normal(200, 32, 4)
    layer = FakeQuant(initial_range=None if has_rare_values else (-4, 50))
    x[3, 0, 0] += 50 * has_rare_values
    for batch in x:
        layer(batch, training=True)
    assert layer.range[1] > 45


def test_a_range_starts_anew_once_the_model_has_shrunk():
    layers = FakeQuant(), FakeQuant(observer="minmax")
    for size, batch in zip(
        np.geomspace(1e3, 1, 40).tolist() + [1] * 80, normal(120, 64), strict=True
    ):
        for layer in layers:
            layer(batch * size, training=True)
    assert 3 < layers[0].range[1] < 5 and layers[1].range[1] > 1000


def test_training_clips_as_much_as_calibration_did():
    model, x = chain((64,), FakeQuant()), normal(256, 64) ** 3
    qdq.calibrate(model, x, method="percentile", percentile=99, verbose=False)
    before = checks.ranges(model)
    model(x, training=True)
    np.testing.assert_allclose(checks.ranges(model), before, rtol=1e-5)


def rare_positives():
    x, y = normal(8000, 8), np.arange(8000) % 100 == 0
    x[y, :2] += 8
    return x, y.astype(int)


@pytest.mark.slow
@pytest.mark.parametrize(
    "load",
    [
        lambda: datasets.load_wine(return_X_y=True),
        lambda: datasets.load_breast_cancer(return_X_y=True),
        rare_positives,
    ],
    ids=["wine", "breast_cancer", "rare_positives"],
)
def test_the_readmes_recipe_stays_within_a_point_of_float(load, tmp_path):
    x, y = load()
    x, x_test, y, y_test = model_selection.train_test_split(x, y, stratify=y, random_state=0)
    (norm := L.Normalization()).adapt(x)
    model = chain(x.shape[1:], norm, L.Dense(32, "relu"), L.Dense(y.max() + 1, "softmax"))
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(x, y, epochs=min(60, 40_000 // len(x)), verbose=0)
    q = qdq.quantize_model(model, target="micro")
    q.compile(keras.optimizers.Adam(1e-4), "sparse_categorical_crossentropy")
    q.fit(x, y, epochs=3, callbacks=[qdq.callbacks.FreezeRanges(after_epochs=1)], verbose=0)
    report = qdq.export(q, tmp_path / "m.tflite", verify=(x_test, y_test))
    assert report.identical_fraction == 1 and report.accuracy >= report.float_accuracy - 0.01
    for label in np.unique(y):
        ours, theirs = (
            np.mean(np.argmax(m(x_test[y_test == label]), 1) == label) for m in (q, model)
        )
        assert ours >= theirs - 0.01 and theirs > 0.8


# What a tensor's readers need


@pytest.mark.parametrize("name", ["m.tflite", "m.onnx", "m.cc"])
def test_features_are_rounded_only_after_a_leading_normalization(name, tmp_path):
    (norm := L.Normalization()).adapt(UNEVEN)
    model = chain((3,), L.Flatten(), norm, L.Dense(4))
    q = quantized(model, UNEVEN)
    report = qdq.export(q, tmp_path / name, verify=UNEVEN)
    assert snr(q, model, UNEVEN) > 35
    assert (report.identical_fraction, report.float_ops) == (1, [])


@pytest.mark.filterwarnings("ignore:These layers stay in float")
def test_values_are_not_rounded_for_being_moved_to_a_float_layer():
    x, log = np.exp(3 * normal(64, 2, 4)), L.Lambda(ops.log)
    model = chain((2, 4), L.Permute((2, 1)), L.Flatten(), log, L.Dense(4))
    assert snr(quantized(model, x), model, x) > 30


@pytest.mark.parametrize("join", [L.Concatenate(), lambda parts: ops.stack(parts, 1)])
def test_joining_tensors_does_not_coarsen_them_for_other_readers(join):
    inputs, x = keras.Input((8,)), normal(64, 8)
    small, large = L.Dense(4)(inputs), L.Dense(4)(inputs) * 500.0
    model = keras.Model(inputs, [L.Dense(2)(small), L.Dense(2)(join([small, large]))])
    assert snr(quantized(model, x), model, x) > 30


def counter(**options):
    """An LSTM that forgets nothing, so that its cell state adds up its inputs."""
    lstm = L.LSTM(1, **options)
    lstm.build((None, None, 1))
    lstm.set_weights([np.float32([[0, 0, 0.1, 0]]), np.zeros((1, 4)), np.float32([4, 6, 0, 4])])
    return lstm


def test_a_cell_state_keeps_16_bits_beside_an_8_bit_state():
    frames, x = keras.Input((100, 1)), normal(8, 100, 1) + np.linspace(-1, 1, 8)[:, None, None]
    model = keras.Model(frames, L.Concatenate()(counter(return_state=True)(frames)[1:]))
    np.testing.assert_allclose(quantized(model, x)(x)[:, 0], model(x)[:, 0], atol=0.02)


def test_a_cell_state_has_room_for_longer_sequences():
    model = chain((None, 1), counter(return_sequences=True))
    q = quantized(model, np.linspace(-1, 1, 32)[:, None, None].repeat(20, 1))
    assert snr(q, model, np.float32([1] * 100 + [-1] * 100)[None, :, None]) > 14


MASKS = {
    "added": lambda s, m: s + (1 - ops.cast(m, "float32")) * -1e9,
    "subtracted": lambda s, m: s - 1e4 * ops.cast(ops.logical_not(m), "float32"),
    "weak": lambda s, m: s - 1e4 * (1 - ops.cast(m, "float32")),
    "shifted": lambda s, m: (ops.cast(m, "float32") - 1) * 1e9 + s,
    "logarithm": lambda s, m: s + ops.log(ops.cast(m, "float32") + 1e-30),
    "selected_bias": lambda s, m: s + ops.where(m, 0.0, -np.inf),
    "selected_then_scaled": lambda s, m: ops.where(m, s, -1e9) * 0.35,
    "added_then_scaled": lambda s, m: (s + ops.where(m, 0.0, -1e9)) / 3.0,
    "blended": lambda s, m: s * ops.cast(m, "float32") + (1 - ops.cast(m, "float32")) * -1e9,
    "minimum": lambda s, m: ops.minimum(s, (2 * ops.cast(m, "float32") - 1) * 1e9),
}


@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        *((form, "bool") for form in MASKS),
        *itertools.product(["weak", "logarithm", "minimum"], ["int32", "float32"]),
    ],
)
def test_a_mask_in_any_form_stays_out_of_the_range(form, dtype):
    x, keep = keras.Input((12, 4)), keras.Input((12,), dtype=dtype)
    scores = MASKS[form](ops.einsum("btd,bsd->bts", x, x), ops.expand_dims(keep, 1))
    model = keras.Model([x, keep], ops.matmul(ops.softmax(scores), x))
    data = [normal(16, 12, 4), (np.arange(12) < 4 + np.arange(16)[:, None] % 8).astype(dtype)]
    assert snr(quantized(model, data), model, data) > 22


@pytest.mark.parametrize("is_hand_built", [False, True])
def test_a_loss_gets_unrounded_probabilities_in_a_model_that_is_not_ours(is_hand_built):
    x, y = normal(64, 4) * 9, np.eye(3, dtype="float32")[np.arange(64) % 3]
    dense = L.Dense(3, "softmax")
    inner = [FakeQuant(), Quantized(L.Dense(3)), Quantized(L.Softmax())]
    model = chain((4,), *(inner if is_hand_built else [qdq.quantize_model(chain((4,), dense))]))
    qdq.calibrate(model, x, verbose=False)
    model.compile("sgd", "categorical_focal_crossentropy")
    rounded = model.evaluate(x, y, verbose=0)
    with checks.switched_off(model):
        assert rounded == pytest.approx(model.evaluate(x, y, verbose=0), rel=0.03)
    assert np.isfinite(model.train_on_batch(x, y))


# Sums


@pytest.mark.parametrize("name", ["m.tflite", "m.onnx"])
def test_a_product_that_could_wrap_is_refused_and_16_bits_cure_it(name, tmp_path):
    model = chain((70_000,), L.Dense(1, kernel_initializer=keras.initializers.Constant(1e-5)))
    x = np.linspace(0, 1, 4, dtype="float32")[:, None].repeat(70_000, 1)
    with pytest.raises(qdq.ExportError, match=r"^Layer 'dense' adds up 70,000 products.*w8a16"):
        qdq.export(quantized(model, x), tmp_path / name)
    assert qdq.export(quantized(model, x, "w8a16"), tmp_path / name, verify=x).float_error < 0.01


def test_a_mean_over_a_free_size_does_not_wrap(tmp_path):
    small, large = (np.abs(normal(1, n, n, 2)).clip(0.5, 1) for n in (32, 420))
    q = quantized(chain((None, None, 2), L.GlobalAveragePooling2D()), small, "w8a16")
    assert qdq.export(q, tmp_path / "m.tflite", verify=large).float_error < 0.02


def test_a_product_over_a_free_size_is_refused_at_8_bits(tmp_path):
    x = keras.Input((None, 2))
    q = quantized(keras.Model(x, ops.einsum("bti,btj->bij", x, x)), normal(4, 9, 2))
    with pytest.raises(qdq.ExportError, match="product over a free size"):
        qdq.export(q, tmp_path / "m.tflite")
