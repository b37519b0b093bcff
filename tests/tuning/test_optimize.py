"""`optimize_weights`, against the float model and against LiteRT."""

import itertools

import checks
import custom_models
import decoder_models
import keras
import numpy as np
import pytest
import recurrent_cases
import tensorflow as tf
import zoo
from checks import snr
from keras import layers as L
from keras import ops

import keras_qdq as qdq
from keras_qdq._diagnosis.tap import Tap
from keras_qdq._tuning import compensation, optimize, ranges, rounding, sweep
from keras_qdq._tuning.channels import passages
from keras_qdq._tuning.compensation import Examples, Lattice
from keras_qdq._tuning.equalization import equalize
from keras_qdq._tuning.histogram import Histogram
from keras_qdq._tuning.patches import Patches, as_groups
from keras_qdq.layers import FakeQuant, Quantized
from keras_qdq.layers._control import layers_of


def correlated(samples, *shape, seed=0):
    """As in real data, a few directions have most of the power."""
    size, rng = np.prod(shape), np.random.default_rng(seed)
    mixing = np.random.default_rng(size).normal(size=(3, size))
    x = rng.normal(size=(samples, 3)) @ mixing + rng.normal(0.3, 0.1, (samples, size))
    return np.float32(x.reshape(samples, *shape))


def sequential(shape, *layers):
    return zoo.randomize(keras.Sequential([keras.Input(shape), *layers]))


def functional(shape, function):
    x = keras.Input(shape)
    return zoo.randomize(keras.Model(x, function(x)))


def perceptron():
    return sequential((32,), L.Dense(32, "relu"), L.Dense(8))


def gain_in_db(model, scheme, x, **options):
    """Over calibration alone, on samples that neither has seen."""
    seen, unseen = x[len(x) // 4 :], x[: len(x) // 4]
    q = qdq.quantize_model(model, scheme, **options)
    qdq.calibrate(q, seen, verbose=False)
    before = snr(q, model, unseen)
    qdq.optimize_weights(q, seen, verbose=False)
    return snr(q, model, unseen) - before, q


# The solver


def random_problem(inputs, outputs=4, rows=400):
    rng = np.random.default_rng(inputs)
    weights = np.float32(rng.normal(size=(1, inputs, outputs)))
    ones = np.ones_like(weights)
    x = correlated(2 * rows, inputs)[None]
    examples = [Examples(own, own @ weights) for own in (x[:, :rows], x[:, rows:])]
    return weights, Lattice(ones * 0.5, ones * -7, ones * 7), *examples


def test_with_float_targets_it_is_gptq():
    """As the paper has it: round a row, update the rest by the inverse Hessian, and eliminate."""
    weights, lattice, (x, _), _ = random_problem(150)
    gram = np.float64(x[0].T) @ x[0] + 10 * np.eye(150)
    inverse, expected = np.linalg.inv(gram), np.float64(weights[0])
    for n in reversed(range(150)):
        error = expected[n] - lattice.of_inputs(n).nearest(expected[n])[0]
        expected -= np.outer(inverse[:, n] / inverse[n, n], error)
        inverse -= np.outer(inverse[:, n], inverse[n]) / inverse[n, n]
    lower, pull = np.linalg.cholesky(gram)[None], np.zeros(weights.shape)
    change = compensation._nearest_plane(np.float64(weights), lattice, lower, pull)
    np.testing.assert_allclose((weights + change)[0], expected, atol=1e-9)


@pytest.mark.parametrize("widest", [6144, 16])
def test_compensation_beats_the_nearest_values_also_in_parts(widest, monkeypatch):
    monkeypatch.setattr(compensation, "_WIDEST_PROBLEM", widest)
    weights, lattice, fitted, held_out = random_problem(40)
    rounded = compensation.compensated(weights, lattice, fitted, held_out)
    np.testing.assert_array_equal(rounded, lattice.nearest(rounded))
    assert held_out.error(rounded) < held_out.error(lattice.nearest(weights)) / 10


LINEAR = {
    "dense": ((5, 6), lambda: L.Dense(4)),
    "einsum": ((3, 2, 4), lambda: L.EinsumDense("abcd,dec->abe", (3, 5))),
    "causal": ((9, 4), lambda: L.Conv1D(3, 3, padding="causal", dilation_rate=2)),
    "strided": ((7, 8, 3), lambda: L.Conv2D(4, (3, 2), 2, "same")),
    "channels_first": ((3, 6, 6), lambda: L.Conv2D(4, 3, data_format="channels_first")),
    "grouped": ((6, 6, 4), lambda: L.Conv2D(6, 3, groups=2)),
    "depthwise": ((7, 7, 3), lambda: L.DepthwiseConv2D(3, 2, "same", depth_multiplier=2)),
    "depthwise1d": ((9, 3), lambda: L.DepthwiseConv1D(3, dilation_rate=2)),
    "volume": ((4, 4, 4, 2), lambda: L.Conv3D(3, 2, padding="same")),
    "transposed": ((4, 4, 3), lambda: L.Conv2DTranspose(2, 3, 2, "same")),
    "dilated_transposed": ((5, 3), lambda: L.Conv1DTranspose(2, 3, dilation_rate=2)),
}


@pytest.mark.parametrize("kind", LINEAR)
def test_patches_times_the_kernel_are_the_product_of_the_layer(kind):
    shape, make = LINEAR[kind]
    step = sequential(shape, Quantized(make())).layers[0].step()
    x, kernel = step.prepare(checks.normal(2, *shape), None), step.view.kernel()
    patches = Patches(step, 1).draw([np.asarray(x)], 0)
    ours = (patches @ as_groups(np.asarray(kernel), len(patches))).swapaxes(0, 1)
    np.testing.assert_allclose(np.ravel(ours), np.ravel(step.multiply(x, kernel)), atol=1e-5)


# Whole models


def spec(bits=4, **options):
    return qdq.QuantSpec(bits, **{"symmetric": True, "per_channel": True, **options})


@pytest.mark.parametrize(
    "scheme",
    [
        "w4a8",
        "dynamic-int4-g32",
        qdq.Scheme(spec()),
        qdq.Scheme(spec(symmetric=False, per_channel=False)),
        qdq.Scheme(spec(power_of_two=True)),
        qdq.Scheme(spec(group_size=10)),
    ],
    ids=["learned", "groups", "found", "per_tensor", "power_of_two", "found_groups"],
)
def test_each_format_gains_and_its_quantizer_keeps_the_chosen_integers(scheme):
    """Under "w4a8" the gain ends at the noise of the activations."""
    model = sequential((32,), L.Dense(32, use_bias=False), L.BatchNormalization(), L.Dense(8))
    gain, q = gain_in_db(model, scheme, correlated(512, 32))
    assert gain > (5 if scheme == "w4a8" else 8)
    for wrapper in layers_of(q, Quantized):
        step = wrapper.step()
        np.testing.assert_allclose(step.rounded_kernel()[0], step.view.kernel(), rtol=1e-5)
    assert len(q.weights) == len(qdq.quantize_model(model, scheme).weights)


@pytest.mark.slow
def test_the_result_is_exported_exactly_survives_calibration_and_trains(tmp_path):
    model, x = zoo.randomize(zoo.convnet(activation=None)), correlated(256, 8, 8, 1)
    source = model.get_weights()
    gain, q = gain_in_db(model, "w4a8", x, target="litert")
    assert gain > 6
    checks.assert_same_bits(model.get_weights(), source)
    assert qdq.export(q, tmp_path / "model.tflite", verify=x).mismatch_fraction == 0
    checks.assert_same_bits(checks.reloaded(q, tmp_path)(x), q(x))

    optimized = snr(q, model, x)
    qdq.calibrate(q, x, verbose=False)
    assert snr(q, model, x) > optimized - 1
    qdq.freeze_batch_norm(q)
    q.compile(keras.optimizers.Adam(1e-4), "mse")
    q.fit(x, model.predict(x, verbose=0), verbose=0)
    assert snr(q, model, x) > optimized - 1.5


def shared_layer(x):
    layer = L.Dense(16, "tanh")
    return L.Dense(4)(layer(L.Dense(16)(layer(x))))


def with_lora(x):
    y = (layer := L.Dense(16))(x)
    layer.enable_lora(2)
    layer.lora_kernel_b.assign(checks.normal(2, 16))
    return y


class Unopened(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.first, self.second = L.Dense(16), L.Dense(4)

    def build(self, shape):
        self.first.build(shape)
        self.second.build((None, 16))

    def call(self, x):
        return self.second(tf.sin(self.first(x) / 4))


STRUCTURES = {
    "shared": ((16,), shared_layer),
    "lora": ((16,), with_lora),
    "block": ((16,), lambda x: Unopened()(x)),
    "attention": ((4, 16), lambda x: custom_models.encoder_block(x, 16)),
    "recurrence": ((4, 16), lambda x: L.GRU(8)(x)),
    "input_gain": ((16,), lambda x: L.Dense(8, use_bias=False)(L.Rescaling(0.01)(x))),
}


@pytest.mark.slow
@pytest.mark.filterwarnings(
    "ignore:These layers stay", "ignore:`predict` may differ", "ignore:These layers would"
)
@pytest.mark.parametrize("kind", STRUCTURES)
def test_each_structure_gains(kind):
    shape, function = STRUCTURES[kind]
    model, x = functional(shape, function), correlated(256, *shape)
    assert gain_in_db(model, "w4a8", x, target="litert")[0] > 4


def test_a_tied_table_is_left_alone_and_lengths_may_vary():
    model = decoder_models.decoder()
    batches = [decoder_models.token_ids(length, 32) for length in (5, 9, 7)]
    q = qdq.quantize_model(model, "weights-int4-g32")
    table, before = q.get_layer("table_lookup").get_weights(), snr(q, model, batches[1])
    qdq.optimize_weights(q, batches, verbose=False)
    assert snr(q, model, batches[1]) > before + 1
    checks.assert_same_bits(q.get_layer("table_lookup").get_weights(), table)


def test_a_stateful_model_keeps_its_state():
    model, x = recurrent_cases.single(L.GRU(4, stateful=True), samples=32, batch_size=4)
    q = qdq.quantize_model(model, "w4a8", target="litert")
    qdq.optimize_weights(q, x, verbose=False)
    assert not np.any(q.layers[-1].states[0])
    assert snr(q, model, x[:4]) > 15


def test_a_subclassed_model_of_wrappers_gains():
    class Network(keras.Model):
        def __init__(self):
            super().__init__()
            self.entry, self.head = FakeQuant(), Quantized(L.Dense(8), "w4a8")

        def call(self, x):
            return self.head(self.entry(x))

    q, x = Network(), correlated(256, 32)
    qdq.calibrate(q, x, verbose=False)
    expected = q.head.layer(x)
    before = np.std(q(x) - expected)
    qdq.optimize_weights(q, x, verbose=False)
    assert np.std(q(x) - expected) < before / 2


def test_pruned_weights_stay_zero():
    model = perceptron()
    kernel = model.layers[0].kernel
    is_pruned = np.abs(kernel) < np.median(np.abs(kernel))
    kernel.assign(kernel * ~is_pruned)
    gain, q = gain_in_db(model, "w4a8", correlated(512, 32))
    assert gain > 4
    assert not np.asarray(layers_of(q, L.Dense)[0].kernel)[is_pruned].any()


def test_files_stand_in_for_memory_and_are_removed(tmp_path, monkeypatch):
    model, x, results = custom_models.language_model(), custom_models.padded_tokens(64), []
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for budget in (2**30, 0):
        monkeypatch.setattr(sweep, "_BYTES_IN_MEMORY", budget)
        q = qdq.quantize_model(model, "weights-int4")
        qdq.optimize_weights(q, x, verbose=False)
        results.append(q.get_weights())
    checks.assert_same_bits(*results)
    assert not list(tmp_path.glob("keras_qdq*"))


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_failure_changes_nothing(error, monkeypatch):
    q, calls, original = qdq.quantize_model(perceptron(), "w4a8"), [], rounding.compensated

    def fail_later(*args):
        if calls:
            raise error
        calls.append(args)
        return original(*args)

    monkeypatch.setattr(rounding, "compensated", fail_later)
    qdq.set_quantization(q, False)
    before = q.get_weights()
    with pytest.raises(error):
        qdq.optimize_weights(q, correlated(64, 32), verbose=False)
    checks.assert_same_bits(q.get_weights(), before)


def test_a_step_that_raises_the_error_is_undone(monkeypatch, capsys):
    def spoil(model, *_):
        layers_of(model, L.Dense)[0].bias.assign_add(np.ones(32))

    monkeypatch.setattr(optimize, "round_kernels", spoil)
    model, x = perceptron(), correlated(64, 32)
    q = qdq.quantize_model(model)
    qdq.optimize_weights(q, x)
    assert "so undone" in capsys.readouterr().out
    checks.assert_same_function(q, model, x)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_it_takes_endless_data_one_sample_and_nan():
    model, x = perceptron(), correlated(128, 32)
    with pytest.warns(UserWarning, match="too few"):
        qdq.optimize_weights(qdq.quantize_model(model, "w4a8"), x[:1], verbose=False)
    spoiled = np.where(np.arange(128)[:, None] % 9, x, np.nan)
    for data in (itertools.cycle([(x, x)]), spoiled):
        q = qdq.quantize_model(model, "w4a8")
        qdq.optimize_weights(q, data, samples=128, verbose=False)
        assert snr(q, model, x) > 25


def test_bad_arguments_are_named():
    q, x = qdq.quantize_model(perceptron()), correlated(8, 32)
    with pytest.raises(ValueError, match="has no quantizers"):
        qdq.optimize_weights(perceptron(), x)
    with pytest.raises(TypeError, match="`model` must be"):
        qdq.optimize_weights(x, q)
    with pytest.raises(ValueError, match="`samples` must be"):
        qdq.optimize_weights(q, x, samples=0)
    with pytest.raises(ValueError, match="wrong shape"):
        qdq.optimize_weights(q, x[:, 1:])


# Equalization


def gated(x):
    return L.Dense(4)(L.Dense(8, name="writer")(x) * L.Dense(8, "sigmoid")(x))


def residual(x):
    return L.Dense(4)(L.Add()([L.Dense(6, name="writer")(x), x]))


def also_an_output(x):
    return [y := L.Dense(6, name="writer")(x), L.Dense(4)(y)]


def after(*layers, **options):
    return zoo.chain(L.Conv2D(8, 3, name="writer", **options), *layers)


PASSAGES = {
    "relu": (True, lambda: after(L.Conv2D(4, 3), activation="relu")),
    "leaky": (True, lambda: after(L.Conv2D(4, 3, groups=2), activation="leaky_relu")),
    "norm": (True, lambda: after(L.BatchNormalization(), L.ReLU(), L.DepthwiseConv2D(3))),
    "flat": (True, lambda: after(L.MaxPooling2D(), L.Dropout(0.1), L.Flatten(), L.Dense(4))),
    "mean": (True, lambda: after(L.GlobalAveragePooling2D(), L.Dense(4))),
    "gate": (True, lambda: gated),
    "relu6": (False, lambda: after(L.ReLU(6), L.Conv2D(4, 3))),
    "late_relu6": (False, lambda: after(L.MaxPooling2D(), L.ReLU(6), L.Conv2D(4, 1))),
    "gelu": (False, lambda: after(L.Conv2D(4, 3), activation="gelu")),
    "offset": (False, lambda: after(lambda x: x + 0.1, L.Conv2D(4, 3))),
    "turned": (False, lambda: after(L.Permute((1, 3, 2)), L.Dense(4))),
    "mixed": (False, lambda: after(lambda x: ops.max(x, -1), L.Dense(4))),
    "residual": (False, lambda: residual),
    "output": (False, lambda: also_an_output),
}


@pytest.mark.parametrize("kind", PASSAGES)
def test_channels_are_equalized_only_where_the_function_stays(kind):
    passes, make = PASSAGES[kind]
    model, x = functional((6, 6, 6), make()), checks.normal(32, 6, 6, 6)
    writer = model.get_layer("writer")
    for weight in writer.weights:
        weight.assign(weight * np.geomspace(0.01, 10, weight.shape[-1]))
    for reader in layers_of(model, L.Layer)[-1:] if passes and kind != "norm" else ():
        rows = reader.kernel.shape[-2]
        reader.kernel.assign(reader.kernel / np.resize(np.geomspace(0.01, 10, 8), rows)[:, None])
    q = qdq.quantize_model(model, "int8-per-tensor")
    with checks.switched_off(q):
        assert ("writer" in [p.writer.path for p in passages(q, x)]) == passes
    assert equalize(q, [x]) >= (passes and kind not in ("norm", "leaky"))
    checks.assert_same_function(q, model, x)


class OwnNorm(keras.Layer):
    def build(self, shape):
        self.scale = self.add_weight(shape[-1:], "ones")

    def call(self, x):
        return x * ops.rsqrt(ops.mean(ops.square(x), -1, keepdims=True) + 1e-6) * self.scale


@pytest.mark.filterwarnings("ignore:Rounding ruins")
@pytest.mark.parametrize("scheme", ["int8", "int8-per-tensor", "dynamic-int8"])
@pytest.mark.parametrize("kind", [L.LayerNormalization, OwnNorm])
@pytest.mark.slow
def test_outliers_of_a_norm_move_into_its_projections(kind, scheme):
    norm, attention = kind(), L.MultiHeadAttention(2, 8)
    model = functional((6, 16), lambda x: attention(y := norm(x), y))
    factors = np.float32([200, 0.2] + [1] * 14)
    for weight in norm.weights:
        weight.assign(weight * factors)
    for projection in (attention.query_dense, attention.key_dense, attention.value_dense):
        projection.kernel.assign(projection.kernel / factors[:, None, None])
    assert gain_in_db(model, scheme, checks.normal(256, 6, 16))[0] > 15


def test_minmax_clips_nothing_though_the_other_methods_need_a_histogram():
    x, q = checks.normal(4096, 8), qdq.quantize_model(checks.chain((8,), keras.layers.Dense(1)))
    ranges.set_ranges(q, ranges.observe(q, Tap(q), [x], Histogram), "minmax")
    np.testing.assert_array_equal(checks.fake_quants(q)[0].bounds, [x.min(), x.max()])
