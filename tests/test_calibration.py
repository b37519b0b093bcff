import sys
import tracemalloc

import keras
import numpy as np
import pytest
import tensorflow as tf
import zoo
from keras import layers as L

import keras_qdq as qdq
from keras_qdq._tuning.histogram import Histogram
from keras_qdq.layers import FakeQuant, Quantized
from keras_qdq.layers._control import layers_of

METHODS = ["minmax", "percentile", "mse", "entropy"]
RNG = np.random.default_rng(0)
IMAGES = RNG.normal(size=(70, 8, 8, 1)).astype("float32")
HEAVY_TAILS = RNG.standard_t(4, (2000, 100)).astype("float32")


def calibrated(data, method="minmax", percentile=99.99, **options):
    layer = FakeQuant(**options)
    qdq.calibrate(layer, data, method=method, percentile=percentile, batch_size=500, verbose=False)
    return layer


def bounds(model):
    return np.array([layer.bounds.numpy() for layer in layers_of(model, FakeQuant)])


def state(model, *, but=()):
    return [weight.numpy() for weight in model.weights if weight.name not in but]


def test_minmax_finds_the_float_models_extremes():
    model = zoo.randomize(keras.Sequential([keras.Input((5,)), L.Dense(7, activation="relu")]))
    x = RNG.uniform(1, 3, (100, 5)).astype("float32")
    q = qdq.quantize_model(model, qdq.Scheme(activations=qdq.QuantSpec(2)))
    qdq.calibrate(q, x)
    np.testing.assert_allclose(bounds(q), [[0, x.max()], [0, np.max(model(x))]], rtol=1e-6)


@pytest.mark.parametrize("percentile", [90, 99, 99.9, 100])
def test_percentile_matches_numpy(percentile):
    layer = calibrated(HEAVY_TAILS, "percentile", percentile)
    expected = np.percentile(HEAVY_TAILS, [100 - percentile, percentile])
    np.testing.assert_allclose(layer.bounds, expected, rtol=0.008)


@pytest.mark.parametrize(
    ("options", "floor"),
    [
        ({"num_bits": 2}, 0),
        ({"num_bits": 4}, -1),
        ({"num_bits": 4, "symmetric": True}, None),
        ({"num_bits": 8}, None),
    ],
)
def test_mse_is_as_good_as_a_search_on_the_data_itself(options, floor):
    x = np.clip(HEAVY_TAILS[:200], floor, np.inf)
    layer = calibrated(x, "mse", **options)

    def error():
        return np.mean(np.square(layer(x) - x))

    found, tried = error(), []
    for low in np.geomspace(0.05, 1, 10 if floor != 0 else 1):
        for high in np.geomspace(0.05, 1, 20):
            layer.bounds.assign([x.min() * low, x.max() * high])
            tried.append(error())
    assert found <= 1.02 * min(tried)


@pytest.mark.parametrize("symmetric", [False, True])
def test_entropy_drops_an_outlier_and_keeps_the_bulk(symmetric):
    x = np.random.default_rng(1).normal(size=(1000, 200)).astype("float32")
    x[0, 0] = 40
    low, high = calibrated(x, "entropy", symmetric=symmetric).range
    assert -8 < low < -2.5
    assert 2.5 < high < 8


@pytest.mark.parametrize("method", ["mse", "entropy"])
@pytest.mark.parametrize("num_bits", [8, 16])
def test_pixels_are_not_clipped(method, num_bits):
    pixels = np.maximum(RNG.integers(-255, 256, (500, 100)), 0).astype("uint8")
    layer = calibrated(pixels, method, num_bits=num_bits)
    np.testing.assert_allclose(layer.bounds, [0, 255])


@pytest.mark.parametrize("method", METHODS)
def test_order_and_batching_change_nothing(method):
    x = HEAVY_TAILS * np.geomspace(1e-9, 1, len(HEAVY_TAILS), dtype="float32")[:, None]
    expected = calibrated(x, method, num_bits=4).bounds.numpy()
    for batches in ([x], np.array_split(x[::-1], 37)):
        np.testing.assert_array_equal(
            calibrated(iter(batches), method, num_bits=4).bounds, expected
        )


def test_histogram_counts_every_value_in_its_bin():
    x, histogram = np.append(HEAVY_TAILS, np.zeros(9, "float32")), Histogram()
    for part in np.array_split(x[np.argsort(np.abs(x))], 5):
        histogram.add(part)
    edges, counts = histogram.bins()
    assert counts.sum() == x.size
    inner = (edges[1:] > 0) & (edges[1:] < x.max())
    np.testing.assert_array_equal(
        np.cumsum(counts)[inner], np.searchsorted(np.sort(x), edges[1:][inner])
    )


def test_every_form_of_data_gives_a_model_the_same_ranges():
    q, labels = qdq.quantize_model(zoo.convnet()), np.zeros(70)
    qdq.calibrate(q, IMAGES, method="percentile")
    expected = bounds(q)
    dataset = tf.data.Dataset.from_tensor_slices(({"image": IMAGES}, labels)).batch(9)
    for data in (IMAGES.astype("float64")[..., 0], dataset):
        qdq.calibrate(q, data, method="percentile")
        np.testing.assert_allclose(bounds(q), expected, rtol=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_awkward_channels_each_get_a_usable_range(method):
    x = np.random.default_rng(2).uniform(1, 3, (500, 7, 2)).astype("float32")
    x *= np.float32([1, -1, 1e-12, 1e30, 0, 0, 0])[:, None]
    x[:, 5], x[0, 6, 0] = 2.5, 7
    x[1:4, 0, 0] = np.nan, np.inf, -np.inf
    layer = calibrated(x, method, percentile=99.5, axis=1)
    y = layer(x[[0, 9, 10]]).numpy()
    np.testing.assert_allclose(y, x[[0, 9, 10]], rtol=0.05)
    assert np.all(layer.scale > 0)


def test_only_ranges_change_and_all_of_them_do():
    q = qdq.quantize_model(zoo.randomize(zoo.convnet()), "w4a4")
    qdq.calibrate(q, IMAGES * 100)
    qdq.freeze_ranges(q)
    qdq.set_quantization(q, False)
    stem = q.get_layer("stem")
    stem.layer.kernel.assign(stem.layer.kernel * 0.5)
    weight_bounds = stem.weight_quantizers[0].bounds.numpy()
    before, old = state(q, but=["bounds", "history"]), bounds(q)
    qdq.calibrate(q, IMAGES, method="mse")
    np.testing.assert_equal(state(q, but=["bounds", "history"]), before)
    observes = [layer.sharing.observes for layer in layers_of(q, FakeQuant)]
    assert list((bounds(q) != old).any(axis=1)) == observes
    np.testing.assert_allclose(stem.weight_quantizers[0].bounds, weight_bounds * 0.5)


def test_a_failure_changes_nothing():
    q = qdq.quantize_model(zoo.convnet(), "w4a4")
    kernel = q.get_layer("stem").layer.kernel
    kernel.assign(kernel * 2)
    before = state(q)
    with pytest.raises(ValueError, match="wrong shape"):
        qdq.calibrate(q, iter([IMAGES, IMAGES[:, :3]]))
    with pytest.raises(ValueError, match=r"image_quantizer.*only NaN"):
        qdq.calibrate(q, IMAGES * np.nan)
    np.testing.assert_equal(state(q), before)


def test_a_subclassed_model_that_is_not_built_yet():
    class Network(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.dense = FakeQuant(axis=-1), Quantized(L.Dense(3), "w4a4")

        def call(self, x):
            return self.dense(self.first(x))

    model, x = Network(), HEAVY_TAILS[:50, :4]
    qdq.calibrate(model, x)
    np.testing.assert_array_equal(model.first.bounds, [x.min(axis=0), x.max(axis=0)])
    assert model.dense.output_quantizers[0].scale > 0
    assert np.all(model.dense.weight_quantizers[0].bounds.numpy().any(axis=0))


def test_one_trace_serves_a_short_last_batch():
    traces = []

    class Counter(L.Layer):
        def call(self, x):
            traces.append(x.shape)
            return x

    model = keras.Sequential([keras.Input((8, 8, 1)), Counter(), FakeQuant()])
    traces.clear()
    qdq.calibrate(model, IMAGES)
    assert len(traces) == 1


def test_progress_bar(capsys):
    qdq.calibrate(FakeQuant(), IMAGES, verbose=False)
    assert capsys.readouterr().out == ""
    qdq.calibrate(FakeQuant(), iter([IMAGES] * 4))
    assert capsys.readouterr().out.startswith("Calibrating:\n4/4")


def test_bad_arguments():
    with pytest.raises(ValueError, match="Did you mean 'percentile'"):
        qdq.calibrate(FakeQuant(), IMAGES, method="percentil")
    with pytest.raises(ValueError, match=r"such as 99\.99"):
        qdq.calibrate(FakeQuant(), IMAGES, percentile=0.999)
    with pytest.raises(ValueError, match="has no quantizers"):
        qdq.calibrate(zoo.convnet(), IMAGES)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_memory_is_flat_on_ten_times_the_data(method):
    """Activations reach the observers as NumPy arrays, which tracemalloc sees.

    While a histogram is at its peak, one more batch of inputs may be alive, so those are small.
    """
    shape = 32, 32, 3 if method == "minmax" else 1
    q = qdq.quantize_model(zoo.convnet(shape, width=16))

    def peak(count):
        def batches():
            for n in range(count):
                if n == 1:  # Tracing is over.
                    tracemalloc.start()
                yield RNG.normal(size=(32, *shape))

        try:
            qdq.calibrate(q, batches(), method=method, verbose=False)
            return tracemalloc.get_traced_memory()[1] / 1e6
        finally:
            tracemalloc.stop()

    small, large = peak(20), peak(200)
    print(f"{method}: {small:.2f} MB for 640 images, {large:.2f} MB for 6,400")
    assert large < 1.1 * small


def norms(model):
    return layers_of(model, L.BatchNormalization)


def test_reestimation_pools_uneven_batches_exactly_with_dropout_off():
    model = keras.Sequential(
        [keras.Input((4,)), L.Dropout(0.5), L.Dense(3), L.BatchNormalization()]
    )
    q = qdq.quantize_model(zoo.randomize(model), qdq.Scheme(activations=qdq.QuantSpec(16)))
    x = np.sort(HEAVY_TAILS[:70, :4], axis=0) + 5
    qdq.reestimate_batch_norm(q, x, batch_size=32)
    z = model.layers[1](x).numpy()
    np.testing.assert_allclose(norms(q)[0].moving_mean, z.mean(axis=0), rtol=1e-5)
    np.testing.assert_allclose(norms(q)[0].moving_variance, z.var(axis=0), rtol=1e-5)


def test_after_reestimation_inference_equals_training_and_nothing_else_has_changed():
    q = qdq.quantize_model(zoo.randomize(zoo.convnet()), "weights-int4")
    others = {"but": ["moving_mean", "moving_variance"]}
    before = state(q, **others)
    qdq.reestimate_batch_norm(q, IMAGES)
    np.testing.assert_equal(state(q, **others), before)
    np.testing.assert_allclose(q(IMAGES), q(IMAGES, training=True), atol=1e-5)


def test_reestimation_leaves_ranges_and_untrainable_norms_alone():
    model = zoo.convnet()
    norms(model)[0].trainable = False
    q = qdq.quantize_model(model)
    qdq.calibrate(q, IMAGES)
    before = bounds(q)
    qdq.reestimate_batch_norm(q, IMAGES * 3)
    np.testing.assert_array_equal(bounds(q), before)
    assert [bool(np.any(norm.moving_mean)) for norm in norms(q)] == [False, True, True, True, True]


def test_reestimation_skips_masked_steps():
    model = keras.Sequential([keras.Input((3, 1)), L.Masking(), L.BatchNormalization()])
    q = qdq.quantize_model(model)
    qdq.reestimate_batch_norm(q, np.float32([[[1], [5], [0]]]))
    assert (norms(q)[0].moving_mean[0], norms(q)[0].moving_variance[0]) == (3, 4)


def test_reestimation_refuses_what_it_cannot_do():
    q = qdq.quantize_model(zoo.convnet())
    before = state(q)
    with pytest.raises(ValueError, match="NaN"):
        qdq.reestimate_batch_norm(q, IMAGES * np.nan)
    np.testing.assert_equal(state(q), before)
    with pytest.raises(ValueError, match="no trainable batch norm"):
        qdq.reestimate_batch_norm(qdq.quantize_model(zoo.single("dense")[0]), IMAGES)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_only_a_terminal_gets_escape_codes(is_terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    qdq.calibrate(qdq.layers.FakeQuant(), np.ones((64, 2), "float32"))
    text = capsys.readouterr().out
    assert "2/2" in text and bool({"\x1b", "\b", "\r"} & set(text)) == is_terminal


def test_a_large_model_gets_a_brief_check_that_names_its_coarsest_tensor(monkeypatch):
    monkeypatch.setattr("keras_qdq._tuning.ranges._VALUES_OF_A_LARGE_MODEL", 10)
    wide, head = keras.layers.Dense(16, name="wide"), keras.layers.Dense(8)
    model = keras.Sequential([keras.Input((16,)), wide, head])
    wide.bias.assign([2000] + [0] * 15)
    head.kernel.assign(head.kernel * np.float32([0] + [1] * 15)[:, None])
    q, x = qdq.quantize_model(model), np.random.default_rng(0).normal(size=(32, 16))
    with pytest.warns(
        UserWarning, match=r"few quantization steps, in 'wide' .* `report\(model, data\)`"
    ):
        qdq.calibrate(q, x, verbose=False)
