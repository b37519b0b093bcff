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


def assert_has_slots(q, stem):
    """Each weight that was trained has its values, and Adam's two slots for them."""

    def triples(state):
        count = len(state) // 3  # Behind the weights come the step count and the learning rate.
        found = zip(state[:count], state[count + 2 :: 2], state[count + 3 :: 2], strict=True)
        return {tuple(array.tobytes() for array in triple) for triple in found}

    recorded = np.load(archived.FOLDER / f"{stem}.npz")
    old = triples([recorded[name] for name in recorded if name.startswith("arr_")])
    assert old <= triples(archived.state(q))
    assert q.optimizer.iterations == 3


SAME_GRAPH = ["v1_shared", "v2_convnet", "v2_free_length", "v2_integer_cells"]
OTHER_RANGES = ["v1_custom", "v1_masked", "v1_float_ids", "v2_masked", "v2_tabular"]
INTEGER_SINCE = ["v1_recurrent", "v1_grouped_query", "v2_float_cells", "v2_float_layers"]


@pytest.mark.filterwarnings("ignore:These weights have no ranges", "ignore:Rounding ruins")
@pytest.mark.parametrize("restore", [from_weights_file, from_checkpoint])
@pytest.mark.parametrize("stem", SAME_GRAPH + OTHER_RANGES + INTEGER_SINCE)
@pytest.mark.slow
def test_weights_ranges_and_optimizer_fit_a_newly_quantized_model(stem, restore):
    old = checks.archived_model(archived.FOLDER / f"{stem}.keras")
    for _ in range(9):  # Keras's automatic names are not those of the file.
        L.Dense(1), L.Add(), L.MultiHeadAttention(1, 1)
    q, x = archived.compiled(getattr(archived, stem[3:]))
    restore(q, stem)
    assert_has_slots(q, stem)
    if stem != "v1_masked":  # Version 1 let its mask go too far.
        with checks.switched_off(old):
            checks.assert_same_function(q, old, x)
    assert bool(qdq.report(q).unranged) == (stem in INTEGER_SINCE)
    if stem in SAME_GRAPH:
        assert_predicts_as_recorded(q, stem)
    elif stem in INTEGER_SINCE:
        stored = {own: own.bounds.numpy() for own in checks.fake_quants(q) if own.has_range()}
        qdq.calibrate(q, x, verbose=False)
        checks.assert_same_bits([own.bounds for own in stored], list(stored.values()))
        assert stored and not qdq.report(q).unranged


def test_old_weights_reach_a_quantized_model_inside_another(tmp_path):
    def outer(q):
        return keras.Sequential([keras.Input((3,)), q, L.Dense(1)])

    old = outer(checks.archived_model(archived.FOLDER / "v2_tabular.keras"))
    old.save_weights(tmp_path / "m.weights.h5")
    q, x = archived.compiled(archived.tabular)
    (new := outer(q)).load_weights(tmp_path / "m.weights.h5")
    with checks.switched_off(old):
        checks.assert_same_function(new, old, x)


def test_an_old_model_with_float_recurrences_names_the_way_to_a_target():
    old = checks.archived_model(archived.FOLDER / "v2_float_cells.keras")
    with pytest.raises(ValueError, match=r"'lstm' computes in float.*copy_weights"):
        qdq.set_target(old, "micro")
    model, scheme, x = archived.float_cells()
    qdq.copy_weights(old, q := qdq.quantize_model(model, scheme, target="litert"))
    qdq.calibrate(q, x, verbose=False)
    qdq.set_quantization(old, False)
    assert checks.snr(q, old, x) > 25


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
