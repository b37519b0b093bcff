"""A saved model does not depend on the catalog, and a weight's scales can be stored and held."""

import dataclasses
import json
import zipfile

import archived
import checks
import keras
import numpy as np
import pytest
import tensorflow as tf
import zoo
from checks import normal
from keras import layers as L

import keras_qdq as qdq
from keras_qdq._catalog import registry
from keras_qdq._catalog.rows import MOVES
from keras_qdq.layers import FakeQuant, Quantized
from keras_qdq.layers._control import layers_of

pytestmark = pytest.mark.filterwarnings("ignore:These layers stay in float")


@pytest.fixture(params=["forgotten", "all moving"])
def change_catalog(request, monkeypatch):
    def change():
        for table in (registry._BY_CLASS, registry.OPERATIONS, registry.FUNCTIONS):
            for key in list(table):
                if request.param == "forgotten":
                    monkeypatch.delitem(table, key)
                else:
                    monkeypatch.setitem(table, key, MOVES)

    return change


def structure(q):
    """The plans, and which quantizers share a range."""
    quantizers = checks.fake_quants(q)
    groups = [sorted(map(quantizers.index, x.sharing.group)) for x in quantizers]
    return [wrapper.plan for wrapper in layers_of(q, Quantized)], groups


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["v1_convnet", "v1_language_model", "v1_recurrent", "v2_convnet", "v2_masked"]
)
def test_a_file_opens_alike_whatever_the_catalog_says(name, change_catalog):
    path, x = archived.FOLDER / f"{name}.keras", np.load(archived.FOLDER / f"{name}.npz")["x"]
    before = checks.archived_model(path)
    change_catalog()
    after = checks.archived_model(path)
    assert structure(after) == structure(before)
    for training in (False, True):
        checks.assert_same_bits(after(x, training=training), before(x, training=training))


def test_a_version_1_model_is_saved_again_in_todays_format(change_catalog, tmp_path):
    q, x = checks.archived_model(archived.FOLDER / "v1_convnet.keras"), normal(8, 8, 8, 1)
    change_catalog()
    checks.assert_same_bits(checks.reloaded(q, tmp_path)(x), q(x))
    config = json.loads(zipfile.ZipFile(tmp_path / "model.keras").read("config.json"))
    wrappers = [x["config"] for x in config["config"]["layers"] if x["class_name"] == "Quantized"]
    assert all(w["format_version"] == 3 and w["plan"] for w in wrappers)
    assert [0, 1] in [link["shared"] for w in wrappers for link in w["links"]]


def test_a_registered_layer_loads_without_its_registration(tmp_path, monkeypatch):
    @keras.saving.register_keras_serializable("test_plans")
    class Rows(keras.Layer):
        def build(self, shape):
            self.w = self.add_weight(shape=(3, shape[-1]))

        def call(self, x):
            return tf.matmul(x, self.w, transpose_b=True)

    qdq.register_layer(Rows, weights={"w": 0})
    q = checks.quantized(keras.Sequential([keras.Input((4,)), Rows()]), x := normal(8, 4))
    monkeypatch.delitem(registry._BY_CLASS, Rows)
    checks.assert_same_bits(checks.reloaded(q, tmp_path)(x), q(x))


def test_a_wrapper_that_is_rebuilt_in_another_graph_is_linked_there():
    x, first = keras.Input((4, 2)), Quantized(L.AveragePooling1D(2))
    first(L.Softmax()(x))
    second, quantizer = Quantized.from_config(first.get_config()), FakeQuant()
    second(L.Dropout(0.1)(quantizer(x)))
    assert quantizer.sharing.group == [quantizer, *second.output_quantizers]


def test_a_config_with_an_edited_scheme_is_planned_anew():
    (wrapper := Quantized(L.Dense(3)))(x := normal(2, 4))
    scheme = dataclasses.asdict(qdq.Scheme(qdq.QuantSpec(3)))
    (edited := Quantized.from_config(wrapper.get_config() | {"scheme": scheme}))(x)
    assert edited.weight_quantizers[0].num_bits == 3 and not edited.output_quantizers


@pytest.mark.parametrize("old", ["linear", "relu", "softmax"])
@pytest.mark.parametrize("new", ["linear", "relu", "tanh"])
def test_an_edited_activation_is_obeyed(old, new):
    (wrapper := Quantized(L.Dense(3, old), "weights-int8"))(x := normal(8, 4))
    config = wrapper.get_config()
    config["layer"]["config"]["activation"] = new
    wrapper.layer.activation = keras.activations.get(new)
    for twin in map(Quantized.from_config, (config, wrapper.get_config())):
        twin(x)
        assert checks.snr(twin, twin.layer, x) > 35
        assert twin.layer.activation is wrapper.layer.activation


def test_a_clone_reads_the_scale_of_a_tied_table_from_the_weight_that_it_keeps():
    ids, table = keras.Input((3,), dtype="int32"), L.Embedding(9, 4)
    sides = [keras.Sequential([table, L.Dense(2)], name=name)(ids) for name in "ab"]
    model, x = zoo.randomize(keras.Model(ids, sides)), np.arange(24).reshape(8, 3) % 9
    table.embeddings.assign(table.embeddings * 100)
    q = checks.quantized(model, x, rules=[qdq.Rule("b", "w8a16")])
    (twin := keras.models.clone_model(q)).set_weights(q.get_weights())
    steps = [[w.step() for w in layers_of(m, Quantized) if w.plan.row.linear] for m in (q, twin)]
    checks.assert_same_bits(*([step.input_scale() for step in side] for side in steps))


def test_a_spec_of_numpy_numbers_is_saved(tmp_path):
    q = dense(qdq.Scheme(qdq.QuantSpec(np.int64(4), True), qdq.QuantSpec(np.int64(8))))
    checks.assert_same_bits(checks.reloaded(q, tmp_path)(X), q(X))


# Held scales

X = normal(32, 4)


def dense(scheme="int8"):
    return checks.quantized(keras.Sequential([keras.Input((4,)), L.Dense(3, name="d")]), X, scheme)


def held(scheme="int8"):
    q = dense(scheme)
    quantizer = q.get_layer("d").weight_quantizers[0]
    reach = np.float32([1, 2, 4]) * quantizer.format.element.quant_max / 256
    quantizer.hold([-reach, reach])
    return q


def scales(q):
    return (q.get_layer("d").step().deployed()[0].grid.scale * 256).tolist()


@pytest.mark.parametrize("scheme", ["int8", "w4a8"])
def test_held_scales_outlast_training_and_reach_the_file(scheme, tmp_path):
    q = held(scheme)
    before = q.get_layer("d").layer.kernel.numpy()
    q.compile(keras.optimizers.Adam(0.1), "mse")
    q.fit(X, X[:, :3], epochs=3, verbose=0)
    assert scales(q) == [1, 2, 4] and (q.get_layer("d").layer.kernel.numpy() != before).any()
    assert qdq.export(q, tmp_path / "m.tflite", verify=X).max_error_steps <= 1


def by_keras_file(q, twin, folder):
    return checks.reloaded(q, folder)


def by_weights_file(q, twin, folder):
    q.save_weights(folder / "m.weights.h5")
    twin.load_weights(folder / "m.weights.h5")
    return twin


def by_checkpoint(q, twin, folder):
    path = tf.train.Checkpoint(model=q).write(folder / "m")
    tf.train.Checkpoint(model=twin).read(path)
    return twin


def by_cloning(q, twin, folder):
    (twin := keras.models.clone_model(q)).set_weights(q.get_weights())
    return twin


def by_copy_weights(q, twin, folder):
    qdq.copy_weights(q, twin)
    return twin


WAYS = [by_keras_file, by_weights_file, by_checkpoint, by_cloning, by_copy_weights]


@pytest.mark.parametrize("transfer", WAYS)
def test_held_scales_reach_a_model_that_had_none(transfer, tmp_path):
    q = held()
    twin = transfer(q, dense(), tmp_path)
    assert scales(twin) == [1, 2, 4]
    checks.assert_same_bits(twin(X), q(X))


@pytest.mark.parametrize("transfer", [by_weights_file, by_checkpoint, by_copy_weights])
def test_weights_without_held_scales_let_those_go(transfer, tmp_path):
    q = dense()
    checks.assert_same_bits(transfer(q, held(), tmp_path)(X), q(X))
