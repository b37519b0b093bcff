import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import zoo
from keras import layers as L

import keras_qdq as qdq
from keras_qdq._report import measure
from keras_qdq.layers import FakeQuant, Quantized
from keras_qdq.ops import _layer_ops

RNG = np.random.default_rng(0)
X = RNG.normal(size=(128, 16)).astype("float32")


def mlp(depth=4):
    layers = [L.Dense(16, activation="relu", name=f"dense{n}") for n in range(depth)]
    return keras.Sequential([keras.Input((16,), name="x"), *layers, L.Dense(4, name="head")])


def calibrated(model, *args, data=X, **kwargs):
    q = qdq.quantize_model(model, *args, **kwargs)
    qdq.calibrate(q, data, verbose=False)
    return q


def by_name(report):
    return {row.name: row for row in report.rows}


def decibels(exact, rounded):
    return 10 * np.log10(np.sum(np.square(exact)) / np.sum(np.square(rounded - exact)))


@pytest.mark.parametrize("culprit", [0, 1, 3])
def test_a_planted_outlier_channel_ranks_first(culprit):
    model = mlp()
    expected = model(X)
    layer, reader = model.layers[culprit : culprit + 2]
    factors = np.ones(16, "float32")
    sizes = np.mean(keras.Model(model.inputs[0], layer.output)(X), axis=0)
    factors[np.argsort(sizes)[8]] = 1000  # A typical channel; the next layer makes up for it.
    layer.kernel.assign(layer.kernel * factors)
    reader.kernel.assign(reader.kernel / factors[:, None])
    np.testing.assert_allclose(model(X), expected, atol=1e-5)
    rows = qdq.report(calibrated(model), X).rows
    assert rows[0].name == layer.name
    assert [row.harm for row in rows] == sorted((row.harm for row in rows), reverse=True)


def test_the_figures_are_the_ones_worked_by_hand():
    model = mlp(depth=0)
    q = calibrated(model, data=X / 2)
    report = qdq.report(q, X)
    first, head = by_name(report)["x_quantizer"], by_name(report)["head"]
    quantizer, kernel = q.get_layer("x_quantizer"), model.layers[0].kernel.numpy()
    rounded, exact = quantizer(X).numpy(), X @ kernel
    step = np.abs(kernel).max(axis=0) / 127

    assert (first.format, first.size_bytes) == ("a8", 0)
    assert first.range == pytest.approx((X.min() / 2, X.max() / 2), abs=float(quantizer.scale))
    assert first.snr_db == pytest.approx(decibels(X, rounded), abs=1e-3)
    assert first.clipped == np.mean(np.abs(rounded - X) > quantizer.scale / 2) > 0
    assert -20 * np.log10(first.harm) == pytest.approx(decibels(exact, rounded @ kernel), abs=1e-3)
    assert (head.kind, head.format, head.size_bytes) == ("Dense", "w8a8", 64 + 4 * 4 + 4 * 4)
    assert head.weight_snr_db == pytest.approx(decibels(kernel, np.rint(kernel / step) * step))
    assert -20 * np.log10(report.output_error) == pytest.approx(decibels(exact, q(X)), abs=1e-3)


@pytest.mark.parametrize(
    ("scheme", "format", "size"),
    [("w4a4", "w4a4", 64), ("weights-int8", "w8", 96), ("dynamic-int8", "w8a8 dynamic", 96)],
)
def test_formats_and_sizes(scheme, format, size):
    head = by_name(qdq.report(qdq.quantize_model(mlp(depth=0), scheme), X))["head"]
    assert (head.format, head.size_bytes, head.range) == (format, size, None)
    assert head.harm > 0


def test_without_data_rows_are_in_order_and_missing_ranges_are_named():
    report = qdq.report(qdq.quantize_model(mlp(depth=1)))
    assert [row.name for row in report.rows] == report.unranged == ["x_quantizer", "dense0", "head"]
    assert "calibrate or train first" in str(report)
    assert "Harm" not in str(report)


@pytest.mark.parametrize("kind", ["attention_causal", "dense_swish", "lstm", "batch_norm"])
def test_kinds_of_layers_lose_little_at_8_bits(kind):
    model, x = zoo.single(kind)
    report = qdq.report(calibrated(model, data=x), x)
    assert 0 < report.rows[0].harm < 0.05
    assert min(row.snr_db for row in report.rows if row.snr_db is not None) > 25
    assert not report.unranged


@keras.saving.register_keras_serializable("tests")
class Cumulative(L.Layer):
    def call(self, x):
        return tf.cumsum(x, axis=-1)

    def compute_output_shape(self, shape):
        return shape


def test_float_layers_are_named_with_their_reasons_also_after_loading(tmp_path):
    inner = keras.Sequential([L.Dense(8, name="kept"), Cumulative(name="odd")], name="block")
    model = keras.Sequential([keras.Input((16,)), inner, L.Dense(2)])
    with pytest.warns(UserWarning, match="stay in float"):
        q = qdq.quantize_model(model, rules=[qdq.Rule("kept", None)])
    q.save(tmp_path / "q.keras")
    for report in (qdq.report(q, X), qdq.report(keras.saving.load_model(tmp_path / "q.keras"))):
        assert list(report.float_layers) == ["block/kept", "block/odd"]
        assert "block/kept stays in float: a rule says so" in str(report)
        kept = by_name(report)["block/kept"]
        assert (kept.format, kept.size_bytes) == ("float", 4 * (16 * 8 + 8))


def test_the_model_is_measured_with_rounding_on_and_left_as_it_was():
    images = RNG.normal(size=(16, 8, 8, 1))
    q = calibrated(zoo.convnet(), "w4a4", data=images)
    qdq.set_quantization(q, False)
    before = q.get_weights()
    assert qdq.report(q, images).output_error > 0
    np.testing.assert_equal(q.get_weights(), before)


def test_traces_do_not_grow_with_depth_and_only_the_first_samples_are_read():
    traces = []

    class Counter(L.Layer):
        def call(self, x):
            traces.append(x.shape)
            return x

    layers = [FakeQuant(initial_range=(-3, 3)) for _ in range(30)]
    model = keras.Sequential([keras.Input((16,)), Counter(), *layers])
    traces.clear()
    report = qdq.report(model, tf.data.Dataset.from_tensor_slices(X).batch(24).repeat(), samples=50)
    assert (len(traces), len(report.rows), report.samples) == (2, 30, 50)


def test_names_are_escaped_in_html_and_plots():
    name = "<img src=x onerror=alert(1)>&$_^$"
    model = keras.Sequential([keras.Input((16,)), Quantized(L.Dense(2), name=name)], name="<b>")
    report = qdq.report(model)
    page = report._repr_html_()
    assert "&lt;img src=x onerror=alert(1)&gt;&amp;" in page
    assert "<img" not in page
    assert "<b>" not in page
    pytest.importorskip("matplotlib")
    report.plot().draw_without_rendering()


def test_the_plot_shows_the_worst_layers():
    pytest.importorskip("matplotlib")
    report = qdq.report(calibrated(mlp()), X)
    harm = report.plot(top=3).axes[0]
    names = [f"{row.name} ({row.format})" for row in report.rows[:3]]
    assert [label.get_text() for label in harm.get_yticklabels()] == names
    assert harm.figure.get_suptitle().endswith(f"the 3 most harmful of {len(report.rows)} layers")
    assert [bar.get_width() for bar in harm.patches] == [100 * row.harm for row in report.rows[:3]]


def test_a_plot_without_matplotlib_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        qdq.report(FakeQuant()).plot()


def test_a_float_model_is_refused():
    with pytest.raises(ValueError, match="has no quantizers"):
        qdq.report(mlp())


def test_tools_unite_a_shared_range_once_and_not_for_each_member(monkeypatch, tmp_path):
    def unions(count):
        inputs = keras.Input((4,))
        x = keras.layers.Concatenate()([keras.layers.Dense(2)(inputs) for _ in range(count)])
        q, data = qdq.quantize_model(keras.Model(inputs, x)), np.eye(4, dtype="float32")
        calls.clear()
        qdq.calibrate(q, data, verbose=False)
        qdq.report(q, data)
        qdq.export(q, tmp_path / "m.tflite")
        return len(calls)

    calls, widest = [], _layer_ops.widest
    monkeypatch.setattr(_layer_ops, "widest", lambda x: calls.append(x) or widest(x))
    assert unions(6) == unions(2) > 0


@pytest.mark.parametrize("samples", [1, 128])
def test_a_quick_estimate_is_near_each_measured_harm(samples):
    q = calibrated(mlp(), rules=[qdq.Rule("dense2", "w4a4")])
    before = q.predict_on_batch(X)
    quick, exact = (qdq.report(q, X, samples=samples, quick=flag) for flag in (True, False))
    assert quick.rows[0].name == exact.rows[0].name == "dense2"
    assert quick.output_error == exact.output_error
    for name, row in by_name(quick).items():
        assert row.is_estimate and not by_name(exact)[name].is_estimate
        assert 1 / 2 < row.harm / by_name(exact)[name].harm < 2
    assert "~" in str(quick) and "~" not in str(exact)
    np.testing.assert_array_equal(q.predict_on_batch(X), before)


def test_a_large_model_gets_passes_for_its_worst_layers_only(monkeypatch):
    monkeypatch.setattr(measure, "_MOST_VALUES", 0)
    monkeypatch.setattr(measure, "_PASSES_BESIDE_AN_ESTIMATE", 2)
    q = calibrated(mlp(), rules=[qdq.Rule("dense[13]", "w4a4")])
    measured = {row.name: row.harm for row in qdq.report(q, X).rows if not row.is_estimate}
    assert measured == {row.name: row.harm for row in qdq.report(q, X, quick=False).rows[:2]}


@pytest.mark.parametrize("target", [None, "litert"])
@pytest.mark.slow
def test_an_estimate_reaches_through_attention_loops_and_classes(target):
    ids = keras.Input((6,), dtype="int32")
    x = L.Embedding(20, 8, mask_zero=True, name="table")(ids)
    x = L.GRU(8)(L.MultiHeadAttention(2, 4)(x, x))
    model, data = keras.Model(ids, keras.ops.argmax(L.Dense(4)(x), -1)), RNG.integers(0, 20, (8, 6))
    report = qdq.report(calibrated(model, data=data, target=target), data, quick=True)
    assert all(np.isfinite(row.harm) for row in report.rows) and by_name(report)["table"].harm > 0


@pytest.mark.parametrize("function", [tf.stop_gradient, tf.sqrt])
@pytest.mark.filterwarnings("ignore:These layers stay in float")
def test_a_layer_with_no_useful_gradient_is_measured(function):
    layers = L.Dense(8, "relu", name="first"), L.Lambda(function), L.Dense(3)
    q = calibrated(keras.Sequential([keras.Input((16,)), *layers]))
    quick, exact = (by_name(qdq.report(q, X, quick=flag))["first"] for flag in (True, False))
    assert quick == exact and quick.harm > 0


@pytest.mark.parametrize("function", ["softmax", "sigmoid", "tanh"])
def test_a_probability_of_one_is_not_reported_as_clipped(function):
    layers = [L.Rescaling(100.0), L.Activation(function, name="sure")]
    model = keras.Sequential([keras.Input((16,)), *layers])
    assert model(X).numpy().max() > 0.9999
    assert by_name(qdq.report(calibrated(model), X))["sure"].clipped == 0
