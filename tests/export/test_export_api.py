"""What `export` promises in every format, tried on LiteRT."""

import functools
import types
from importlib import import_module

import checks
import keras
import numpy as np
import pytest
import tensorflow as tf
import zoo
from export_cases import damage
from keras import layers as L
from keras import ops
from target_cases import run_file

import keras_qdq as qdq
from keras_qdq._export import litert
from keras_qdq._graph import shapes
from keras_qdq.layers._control import layers_of

X = np.random.default_rng(0).normal(size=(40, 8, 8, 1)).astype("float32")


@pytest.fixture
def q():
    return checks.quantized(zoo.randomize(zoo.convnet()), X)


@pytest.mark.parametrize("scheme", ["int8", "w8a16", "weights-int8", "dynamic-int8"])
def test_verify_names_the_first_layer_that_differs(scheme, tmp_path, monkeypatch):
    damage(monkeypatch, "pointwise", np.flip)
    q = checks.quantized(zoo.randomize(zoo.convnet(activation=None)), X, scheme)
    message = "first layer that differs is 'pointwise'"
    if checks.fake_quants(q):  # Integer kernels have to be exact.
        with pytest.raises(qdq.ExportError, match=message):
            qdq.export(q, tmp_path / "model.tflite", verify=X)
        return
    with pytest.warns(UserWarning, match=message):
        report = qdq.export(q, tmp_path / "model.tflite", verify=X, max_error=np.inf)
    assert report.first_mismatch == "pointwise" and "pointwise" in str(report)
    assert report.max_error_steps > 1 and report.mismatch_fraction > 0.1


FORMATS = {"litert": "m.tflite", "onnx": "m.onnx", "saved_model": "m"}


@pytest.mark.filterwarnings("ignore:These layers stay in float")
@pytest.mark.parametrize("scheme", ["int8", "weights-int8"])
@pytest.mark.parametrize("format", FORMATS)
def test_verify_sees_a_fault_behind_the_last_quantizer(format, scheme, tmp_path, monkeypatch):
    factor = [1.0]
    last = L.Lambda(lambda x: x * factor[0], name="last")
    model = keras.Sequential([keras.Input((8, 8, 1)), L.Flatten(), L.Dense(4), last])
    q, backend = checks.quantized(model, X, scheme), import_module(f"keras_qdq._export.{format}")

    def write(*args, original=backend.write):
        factor[0] = 1.2
        trained = original(*args)
        factor[0] = 1.0
        return trained

    monkeypatch.setattr(backend, "write", write)
    with pytest.warns(UserWarning, match="first layer that differs is 'last'"):
        qdq.export(q, tmp_path / FORMATS[format], format=format, verify=X, allow_float=True)


def test_dynamic_activations_that_litert_would_run_at_another_width_are_refused(tmp_path):
    model, x = zoo.single("dense")
    scheme = qdq.Scheme(
        qdq.QuantSpec(symmetric=True, narrow_range=True), qdq.QuantSpec(4, observer="dynamic")
    )
    q = qdq.quantize_model(keras.Sequential([model, L.Dense(3)]), scheme)
    with pytest.raises(qdq.ExportError, match=r"/dense' has dynamic activations.*ONNX"):
        qdq.export(q, tmp_path / "m.tflite")
    assert qdq.export(q, tmp_path / "m.onnx", verify=x).first_mismatch is None


@pytest.mark.parametrize(("activation", "agreement"), [("sigmoid", 0.0), (None, None)])
def test_a_single_unit_agrees_by_its_threshold_or_not_at_all(
    activation, agreement, tmp_path, monkeypatch
):
    model = keras.Sequential([keras.Input((8, 8, 1)), L.Flatten(), L.Dense(1, activation)])
    q, load = checks.quantized(model, X, "weights-int8"), litert.load
    x = X[np.abs(q(X)[:, 0] - 0.5) > 0.01]
    monkeypatch.setattr(litert, "load", lambda draft, **_: lambda x: [1 - load(draft)(x)[0]])
    with pytest.warns(UserWarning, match="steps off"):
        report = qdq.export(q, tmp_path / "m.tflite", verify=x, max_error=np.inf)
    assert report.top1_agreement == agreement and ("answers" in str(report)) == bool(activation)


@pytest.mark.parametrize("scheme", ["int8", "w8a16", "weights-int8"])
@pytest.mark.parametrize("name", ["m.tflite", "m.onnx"])
def test_argmax_and_argmin_export(name, scheme, tmp_path):
    inputs = keras.Input((8, 8, 1))
    y = L.Conv2D(5, 3)(inputs)
    model = keras.Model(inputs, [ops.argmax(y, -1), ops.argmin(y, 1, keepdims=True)])
    report = qdq.export(checks.quantized(model, X, scheme), tmp_path / name, verify=X)
    assert report.top1_agreement > 0.999 and (scheme == "weights-int8" or not report.float_ops)


@pytest.mark.parametrize("format", FORMATS)
def test_a_batch_norm_pinned_to_training_is_refused_until_it_is_frozen(format, tmp_path):
    inputs = keras.Input((8, 8, 1))
    y = L.BatchNormalization(name="pinned")(L.Conv2D(4, 3)(inputs), training=True)
    q, path = checks.quantized(keras.Model(inputs, y), X), tmp_path / FORMATS[format]
    with pytest.raises(qdq.ExportError, match=r"'pinned'.*freeze_batch_norm"):
        qdq.export(q, path, format=format)
    qdq.freeze_batch_norm(q)
    qdq.calibrate(q, X, verbose=False)
    assert qdq.export(q, path, format=format, verify=X).max_error_steps <= 1


@pytest.mark.parametrize(
    "apply",
    [
        lambda x: L.ConvLSTM1D(2, 1, stateful=True, name="odd")(L.Reshape((8, 4, 1))(x)),
        lambda x: L.Dropout(0.5, name="odd")(x, training=True),
    ],
)
def test_state_that_a_file_would_lose_is_refused_and_a_saved_model_keeps_it(apply, tmp_path):
    inputs, x = keras.Input(batch_shape=(2, 8, 8)), X[..., 0]
    q = checks.quantized(keras.Model(inputs, apply(L.Dense(4)(inputs))), x, "weights-int8")
    for name in ("m.tflite", "m.onnx"):
        with pytest.raises(qdq.ExportError, match="'odd' keeps state"):
            qdq.export(q, tmp_path / name, allow_float=True)
    assert qdq.export(q, tmp_path / "m", format="saved_model", verify=x).max_error_steps <= 1


@pytest.mark.filterwarnings("ignore:These layers stay in float")
@pytest.mark.parametrize(
    ("apply", "layer"),
    [
        (lambda x: ops.bitwise_and(ops.cast(x, "int32"), 3), "bitwise_and"),
        (lambda x: L.Lambda(lambda x: tf.math.digamma(x), (None, 8), name="odd")(x), "odd"),
    ],
)
def test_an_error_names_the_keras_layer(apply, layer, tmp_path):
    inputs = keras.Input((None, 8))
    q = checks.quantized(keras.Model(inputs, apply(L.Dense(8)(inputs))), X[..., 0])
    with pytest.raises(qdq.ExportError, match=f"Layer '{layer}'") as caught:
        qdq.export(q, tmp_path / "m.tflite", allow_float=True)
    assert "batch_size" not in str(caught.value)


def test_a_file_that_does_not_load_leaves_the_earlier_one_in_place(q, tmp_path, monkeypatch):
    def with_dilation_0(name, node, arguments=litert.writing.arguments):
        inputs, options = arguments(name, node)
        if node.origin.layer == "stem" and name == "CONV_2D":
            options.dilationWFactor = 0
        return inputs, options

    monkeypatch.setattr(litert.writing, "arguments", with_dilation_0)
    (path := tmp_path / "model.tflite").write_bytes(b"earlier")
    with pytest.raises(qdq.ExportError, match="Layer 'stem' does not run in LiteRT"):
        qdq.export(q, path)
    assert path.read_bytes() == b"earlier" and list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
def test_exports_in_threads_leave_the_process_its_output_logging_and_warnings(tmp_path):
    code = """
        import concurrent.futures, logging, os, sys, time, warnings
        import keras, keras_qdq as qdq, onnxruntime

        q = qdq.quantize_model(keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)]))
        qdq.calibrate(q, x := keras.ops.ones((4, 4)), verbose=False)
        state = lambda: [*logging.root.handlers, *warnings.filters, sys.stdout, sys.stderr]
        before, rounds = state(), 0
        os.dup2(1, 2)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            names = ["a.tflite", "b.onnx", "c.tflite"]
            exports = [pool.submit(qdq.export, q, name, verify=x) for name in names]
            while not all(export.done() for export in exports):
                rounds += 1
                print("out", flush=True), os.write(2, b"err\\n"), time.sleep(0.02)
                logging.getLogger("mine").warning("log"), warnings.warn(f"warning {rounds}")
        assert all(export.result().max_error_steps == 0 for export in exports)
        assert state() == before and os.path.sameopenfile(1, 2)
        print(rounds)
    """
    *lines, rounds = checks.run_python(code, cwd=tmp_path).splitlines()
    for word in ("out", "err", "log", "UserWarning"):
        assert sum(word in line for line in lines) == int(rounds) > 0
    assert len(lines) == 4 * int(rounds)


def test_export_is_quiet_and_changes_nothing(q, tmp_path, capfd):
    before, config = q.get_weights(), q.get_config()
    capfd.readouterr()
    report = qdq.export(q, tmp_path / "new" / "model.tflite", verify=(X, np.zeros(len(X))))
    assert capfd.readouterr() == ("", "")
    assert report.samples == len(X)
    checks.assert_same_bits(q.get_weights(), before)
    assert q.get_config() == config


def test_what_was_not_trained_is_refused_by_name(q, tmp_path):
    path = tmp_path / "model.tflite"
    with pytest.raises(qdq.ExportError, match="no quantizers"):
        qdq.export(zoo.convnet(), path)
    with pytest.raises(qdq.ExportError, match=r"'image_quantizer' has no range.*calibrate"):
        qdq.export(qdq.quantize_model(zoo.convnet()), path)
    with checks.switched_off(q), pytest.raises(qdq.ExportError, match="switched off"):
        qdq.export(q, path)
    q.get_layer("head").layer.bias.assign(np.full(10, np.nan))
    with pytest.raises(qdq.ExportError, match="'head' has NaN"):
        qdq.export(q, path)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("model.bin", {}, r"\.tflite, \.onnx or \.cc"),
        ("model", {"format": "savedmodel"}, "Did you mean 'saved_model'"),
        ("model.tflite", {"batch_size": 0}, "positive"),
        ("model.tflite", {"int8_weights": True}, "ONNX"),
        ("model.tflite", {"verify": X[:, :4]}, "shape"),
        ("notes", {"format": "saved_model"}, "not replaced"),
    ],
)
def test_bad_arguments_are_refused_and_nothing_is_lost(name, options, message, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "mine.txt").write_text("mine")
    q = qdq.quantize_model(zoo.convnet(), "weights-int8")
    with pytest.raises(ValueError, match=message):
        qdq.export(q, tmp_path / name, **options)
    assert [path.name for path in tmp_path.rglob("*")] == ["notes", "mine.txt"]


@pytest.mark.filterwarnings("ignore:These layers stay in float")
def test_verify_blames_a_random_draw_and_no_other_layer(tmp_path):
    noise = L.Lambda(lambda x: x + tf.random.normal(tf.shape(x)), name="sampling")
    q = checks.quantized(keras.Sequential([keras.Input((8, 8, 1)), noise, L.Dense(2)]), X)
    with pytest.warns(UserWarning, match="'sampling' draws random numbers"):
        assert qdq.export(q, tmp_path / "m.onnx", verify=X, allow_float=True).first_mismatch is None


@pytest.mark.filterwarnings("ignore:These layers stay in float")
def test_a_lookup_table_is_named(tmp_path):
    layers = [L.IntegerLookup(vocabulary=[3], name="odd"), L.Embedding(2, 2)]
    q = qdq.quantize_model(keras.Sequential([keras.Input((1,), dtype="int64"), *layers]))
    with pytest.raises(qdq.ExportError, match=r"'odd' has a lookup table.*saved_model"):
        qdq.export(q, tmp_path / "m.tflite")


def settings_and_state(model):
    parts = [*layers_of(model, keras.Layer), *getattr(model, "operations", [])]
    names = ("dtype_policy", "unroll", "dropout", "call")
    states = [rnn.states for rnn in layers_of(model, L.RNN) if rnn.stateful]
    with tf.init_scope():
        values = [v.numpy().tolist() for v in keras.tree.flatten([model.variables, states])]
    return [repr(getattr(x, name, None)) for x in parts for name in names], values


@pytest.mark.filterwarnings("ignore:These layers stay in float")
@pytest.mark.parametrize("format", FORMATS)
def test_the_model_is_as_it_was_at_every_moment_of_an_export(format, tmp_path):
    seen = []

    def look(x):
        seen.extend(settings_and_state(model) for model in watched.models)
        return x * 2

    watched = types.SimpleNamespace(models=[])  # Export's copy of `look` still sees the original.
    inputs, x = keras.Input((3, 4), batch_size=2), checks.normal(4, 3, 4)
    y = L.Dense(4, dtype="mixed_bfloat16")(inputs)
    y = L.GRU(3, dropout=0.1, stateful=format == "saved_model")(y)
    model = keras.Model(inputs, ops.argmax(L.Lambda(look, output_shape=(3,))(y), -1))
    watched.models.append(q := qdq.quantize_model(model, "weights-int8"))
    before = settings_and_state(q)

    def batches():
        for batch in (x[:2], x[2:]):
            yield batch
            seen.append(settings_and_state(q))

    qdq.export(q, tmp_path / FORMATS[format], format=format, verify=batches(), allow_float=True)
    assert len(seen) > 3 and all(moment == before for moment in seen)


class Indirect(keras.Model):
    """Reaches its layers in ways that Keras does not track."""

    def __init__(self, stateful):
        super().__init__()
        self.first = qdq.layers.FakeQuant()
        self.dense = qdq.layers.Quantized(L.Dense(4, dtype="mixed_float16"))
        self.rnn = qdq.layers.Quantized(L.LSTM(4, stateful=stateful))
        self.residual, self.gains = {self.dense}, {self.dense: 2.0}
        self.block = lambda x, layer=self.dense: tf.cast(layer(self.first(x)), "float32")
        self.last = functools.partial(self.recur, self.rnn)

    def recur(self, rnn, x):
        return rnn(x)

    def call(self, x, training=None):
        y = self.block(x) * self.gains[self.dense]
        return self.last(y + x if self.dense in self.residual else y)


@pytest.mark.parametrize("format", FORMATS)
def test_layers_are_found_in_sets_keys_closures_and_partials(format, tmp_path):
    model, x = Indirect(stateful=format == "saved_model"), checks.normal(8, 3, 4)
    model(x, training=True)
    before, path = settings_and_state(model), tmp_path / FORMATS[format]
    report = qdq.export(model, path, format=format, verify=x, allow_float=True, batch_size=8)
    assert settings_and_state(model) == before and report.first_mismatch is None
    if format == "saved_model":
        y = tf.saved_model.load(str(path)).signatures["serving_default"](tf.constant(x))["output_0"]
    else:
        (y,) = run_file(report, [x])
    assert np.abs(y - model(x)).max() < 3 * float(model.rnn.output_quantizers[0].scale)


def test_a_file_that_loads_and_does_not_run_is_refused_without_verify(tmp_path, monkeypatch):
    """ONNX Runtime's own "same" padding fails on a dilated window, and only when it runs."""
    model = checks.chain((None, 2), L.Conv1D(2, 3, padding="same", dilation_rate=2, name="odd"))
    q = checks.quantized(model, checks.normal(4, 9, 2), "weights-int8")
    monkeypatch.setattr(shapes, "same_padding", lambda node: None)
    with pytest.raises(qdq.ExportError, match="'odd' does not run"):
        qdq.export(q, tmp_path / "m.onnx")


def test_verify_finds_a_fault_at_a_size_that_its_data_does_not_have(tmp_path, monkeypatch):
    model, x = (
        checks.chain((None, 2), L.Conv1D(2, 3, 2, "same", name="odd")),
        checks.normal(4, 9, 2),
    )
    q = checks.quantized(model, x, target="onnxruntime")
    monkeypatch.setattr(shapes, "same_padding", lambda node: ((0, 0), (1, 1)))
    with pytest.raises(qdq.ExportError, match="first layer that differs is 'odd'"):
        qdq.export(q, tmp_path / "m.onnx", verify=x)


def test_verify_tries_only_sizes_that_the_model_takes(tmp_path):
    inputs, x = keras.Input((None, 2)), checks.normal(4, 8, 2)
    model = keras.Model(inputs, L.UpSampling1D(4)(L.Conv1D(2, 4, 4)(inputs)) + inputs)
    report = qdq.export(checks.quantized(model, x), tmp_path / "m.tflite", verify=x)
    assert (report.samples, report.mismatch_fraction) == (4, 0)
