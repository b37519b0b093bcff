"""What each format version stored opens whole, and predicts as it did."""

import functools

import archived
import checks
import keras
import numpy as np
import pytest
import tensorflow as tf
import zoo
from keras import layers as L

import keras_qdq as qdq
from keras_qdq.layers import _quantized

pytestmark = pytest.mark.filterwarnings("ignore:These layers stay in float")


def assert_predicts_as_recorded(q, stem):
    """Another CPU may sum in another order, which moves a rare value by one step."""
    recorded = np.load(archived.FOLDER / f"{stem}.npz")
    if not checks.fake_quants(q):
        np.testing.assert_allclose(q(recorded["x"]), recorded["y"], atol=1e-5)
        return recorded
    errors, step = np.abs(q(recorded["x"]) - recorded["y"]), checks.output_step(q)
    last_bits = 4 * np.spacing(np.abs(recorded["y"]).max())  # Those of an output in float.
    assert errors.max() < step + last_bits and np.mean(errors > last_bits) < 0.01
    return recorded


@pytest.mark.parametrize("path", sorted(archived.FOLDER.glob("*.keras")), ids=lambda p: p.stem)
def test_a_saved_model_predicts_as_it_did_and_trains_on(path):
    q = checks.archived_model(path)
    recorded = assert_predicts_as_recorded(q, path.stem)
    q.compile(optimizer="adam", loss="mse", run_eagerly=True)
    assert np.isfinite(q.train_on_batch(recorded["x"], recorded["y"]))


def test_weights_without_an_optimizer_fit_a_newly_quantized_model():
    q = qdq.quantize_model(zoo.convnet(width=4), "w4a8")
    q.load_weights(archived.FOLDER / "v1_convnet.weights.h5")
    assert_predicts_as_recorded(q, "v1_convnet")


def from_weights_file(q, stem):
    q.load_weights(archived.FOLDER / f"{stem}.weights.h5")


def from_checkpoint(q, stem):
    status = tf.train.Checkpoint(model=q).read(f"{archived.FOLDER}/{stem}.ckpt")
    status.expect_partial().assert_existing_objects_matched()


@pytest.mark.parametrize("restore", [from_weights_file, from_checkpoint])
@pytest.mark.parametrize("make", archived.SAME_GRAPH + archived.CORRECTED, ids=lambda f: f.__name__)
def test_weights_ranges_and_optimizer_fit_a_newly_quantized_model(make, restore):
    for _ in range(9):  # Keras's automatic names are not those of the file.
        L.Dense(1), L.Add(), L.MultiHeadAttention(1, 1)
    (q, _), stem = archived.compiled(make), f"v1_{make.__name__}"
    restore(q, stem)
    recorded = np.load(archived.FOLDER / f"{stem}.npz")
    state = [recorded[name] for name in recorded if name.startswith("arr_")]
    checks.assert_same_bits(archived.state(q), state)
    assert not qdq.report(q).unranged
    if make in archived.SAME_GRAPH:
        assert_predicts_as_recorded(q, stem)
        return
    old = keras.saving.load_model(archived.FOLDER / f"{stem}.keras")
    ranges = [quantizer.bounds.numpy().tolist() for quantizer in checks.fake_quants(old)]
    kept = [quantizer.bounds.numpy().tolist() for quantizer in checks.fake_quants(q)]
    assert len(kept) < len(ranges) and all(bounds in ranges for bounds in kept)


@pytest.mark.parametrize("restore", [from_weights_file, from_checkpoint])
@pytest.mark.parametrize(
    "make",
    [
        archived.convnet,
        archived.masked,
        pytest.param(archived.integer_cells, marks=pytest.mark.slow),
        pytest.param(archived.free_length, marks=pytest.mark.slow),
    ],
    ids=lambda f: f.__name__,
)
def test_weights_of_version_2_fit_a_newly_quantized_model(make, restore):
    q, _ = archived.compiled(make)
    restore(q, stem := f"v2_{make.__name__}")
    assert_predicts_as_recorded(q, stem)


def test_the_weights_of_another_model_are_still_refused():
    q, _ = archived.compiled(archived.float_ids)
    with pytest.raises(ValueError, match="could not be loaded"):
        from_weights_file(q, "v1_masked")


def test_weights_still_load_by_position_if_only_names_differ(tmp_path):
    def build(input_name, add_name):
        x = keras.Input((4,), name=input_name)
        return qdq.quantize_model(keras.Model(x, L.Add(name=add_name)([x, L.Dense(4)(x)])))

    saved, x = build("x", "sum"), checks.normal(8, 4)
    qdq.calibrate(saved, x, verbose=False)
    saved.save_weights(tmp_path / "m.weights.h5")
    teacher = keras.Model(inputs := keras.Input((4,)), L.Dense(4)(inputs))
    path = tf.train.Checkpoint(a=teacher, model=saved).write(tmp_path / "m")
    first, second = (build("features", "total") for _ in range(2))
    first.load_weights(tmp_path / "m.weights.h5")
    tf.train.Checkpoint(a=teacher, model=second).read(path).assert_consumed()
    for twin in (first, second):
        checks.assert_same_bits(twin.get_weights(), saved.get_weights())


def test_an_old_model_that_hands_on_a_wrong_grid_gets_no_target(monkeypatch):
    monkeypatch.setattr(_quantized, "Link", functools.partial(_quantized.Link, keeps_grid=True))
    layers = [L.Dense(4), L.AveragePooling1D(2, name="pool"), L.Dense(2)]
    model = keras.Sequential([keras.Input((4, 3)), *layers])
    q = qdq.quantize_model(model, rules=[qdq.Rule("pool", None)])
    with pytest.raises(ValueError, match="'pool' makes floats, and no quantizer follows"):
        qdq.set_target(q, "litert")
