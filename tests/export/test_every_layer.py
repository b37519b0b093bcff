"""Every layer of Keras is integer, or stays in float for a reason that the docs give."""

import re

import checks
import keras
import numpy as np
import pytest
import tensorflow as tf
import zoo
from ai_edge_litert.interpreter import Interpreter
from keras import layers as L
from keras import ops
from target_cases import assert_exact, differences, run_file, targeted

import keras_qdq as qdq
from keras_qdq._catalog import registry
from keras_qdq._catalog.in_float import IN_FLOAT

BASES = L.Layer, L.InputLayer, L.Wrapper
CLASSES = {own for own in vars(L).values() if isinstance(own, type) and issubclass(own, L.Layer)}
CLASSES = sorted(CLASSES.difference(BASES), key=lambda cls: cls.__name__)
SHAPES = {"1D": (4, 3), "2D": (4, 4, 3), "3D": (4, 4, 4, 3)}
# By a part of the class name: its arguments, and how it is called. The first match holds.
USES = {
    "ConvLSTM": lambda cls, x: cls(2, 2)(ops.stack([x, x], 1)),
    "DepthwiseConv|Cropping|ZeroPadding|UpSampling|^(Max|Average)Pool": lambda cls, x: cls(1)(x),
    "Conv|Crop$|Resizing": lambda cls, x: cls(2, 2)(x),
    "StackedRNN|^RNN": lambda _, x: L.RNN([L.SimpleRNNCell(2)])(x[:, 0]),
    "Cell": lambda cls, x: L.RNN(cls(2))(x[:, 0]),
    "LSTM|GRU|SimpleRNN": lambda cls, x: cls(2)(x[:, 0]),
    "Bidirectional": lambda cls, x: cls(L.SimpleRNN(2))(x[:, 0]),
    "TimeDistributed|SpectralNorm": lambda cls, x: cls(L.Dense(2))(x),
    "Pipeline": lambda cls, x: cls([L.Rescaling(2), L.RandomFlip()])(x),
    "MultiHead": lambda cls, x: cls(2, 2)(x, x),
    "Query": lambda cls, x: cls(2, 2, 1)(x[:, 0], x[:, 1]),
    "Attention|^Add$|Subtract|Multiply|^Average$|imum|Concat": lambda cls, x: cls()([x, x * 2]),
    "Dot": lambda cls, x: cls(1)([x[:, 0], x[:, 1]]),
    "Embedding": lambda cls, x: cls(3, 2)(ops.argmax(x, -1)),
    "CategoryEncoding": lambda cls, x: cls(3)(ops.argmax(x[:, 0], -1)),
    "EinsumDense": lambda cls, x: cls("...c,cd->...d", 2)(x),
    "^Dense|GroupNorm|Rescaling|Adaptive": lambda cls, x: cls(3)(x),
    "RepeatVector": lambda cls, x: cls(2)(x[:, 0, 0]),
    "Reshape": lambda cls, x: cls((-1,))(x),
    "Permute": lambda cls, x: cls((2, 1, 3))(x),
    "^Activation$": lambda cls, x: cls("tanh")(x),
    "RandomPosterization": lambda cls, x: cls(4)(x),
    "Translation": lambda cls, x: cls(0.1, 0.1)(x),
    "Dropout|Noise|Random(Bright|Contrast|Hue|Rot|Sat|Sharp|Zoom|ColorDeg)": lambda cls, x: cls(
        0.1
    )(x),
    "": lambda cls, x: cls()(x),
}


def model_with(cls):
    shape = next((shape for rank, shape in SHAPES.items() if rank in cls.__name__), SHAPES["2D"])
    use = next(use for pattern, use in USES.items() if re.search(pattern, cls.__name__))
    inputs = keras.Input(shape)
    return keras.Model(inputs, use(cls, L.Dense(3)(inputs))), checks.normal(4, *shape)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*(in float|may differ)")
@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
def test_a_layer_is_integer_or_on_the_short_list(cls):
    if cls.__name__ in IN_FLOAT:
        assert cls not in registry.EXPANSIONS and cls.__name__ not in registry.LAYERS
        return
    model, x = model_with(cls)
    q = qdq.quantize_model(model, target="litert")  # It would warn of any float op.
    with checks.switched_off(q):
        ours, theirs = (own(x, training=False) for own in (q, model))
    np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())


def test_the_warning_gives_the_reason_for_which_a_layer_stays_in_float():
    model = checks.chain((64, 1), L.Dense(1), L.STFTSpectrogram("log", 16, 8, name="odd"))
    with pytest.warns(UserWarning, match=f"odd: {IN_FLOAT['STFTSpectrogram']}"):
        qdq.quantize_model(model)


@pytest.mark.parametrize("target", ["micro", "litert"])
def test_slices_and_argmax_straight_on_an_input_take_integers(target, tmp_path):
    inputs, x = keras.Input((6,)), checks.normal(16, 6)
    for output in (inputs[:, 2:], ops.argmax(inputs[:, 1:], -1)):
        q = targeted(keras.Model(inputs, output), x, target)
        report = assert_exact(q, x, target, tmp_path)
        assert (report.inputs[0].dtype, report.float_ops) == ("int8", [])


def test_a_column_of_ids_stays_whole_beside_a_slice():
    inputs, x = keras.Input((3,)), np.float32(np.random.default_rng(0).integers(0, 999, (16, 3)))
    model = keras.Model(inputs, [L.Embedding(999, 2)(inputs[:, 0]), inputs[:, 1]])
    np.testing.assert_array_equal(targeted(model, x, None)(x)[1], x[:, 1])


WITH_A_LEAST_SIZE = {
    "reflection": lambda x: ops.pad(x, [(0, 0), (2, 2), (3, 0), (0, 0)], "reflect"),
    "index": lambda x: x[:, -3],
    "take": lambda x: ops.take(x, [3, 1], 1),
    "top_k": lambda x: ops.top_k(x[..., 0], 3)[0],
    "random_crop": lambda x: L.GlobalMaxPooling2D()(L.RandomCrop(3, 3)(x, training=False)),
}


@pytest.mark.parametrize("kind", WITH_A_LEAST_SIZE)
def test_a_file_with_free_sizes_is_stored_with_sizes_that_it_takes(kind, tmp_path):
    inputs, x = keras.Input((None, None, 1)), checks.normal(4, 5, 6, 1)
    model = keras.Model(inputs, WITH_A_LEAST_SIZE[kind](L.Dense(2)(inputs)))
    q = targeted(model, x, "litert")
    report = qdq.export(q, tmp_path / "m.tflite")
    interpreter = Interpreter(str(report.path))
    interpreter.allocate_tensors()
    interpreter.invoke()
    assert interpreter.get_input_details()[0]["shape"][1] > 3 or kind == "random_crop"
    assert differences(q, report, x, predict=q) == {}


@pytest.mark.filterwarnings("ignore:.*(in float|may differ)")
@pytest.mark.parametrize("sizes", [(None, None), (12, 5)])
def test_bicubic_resizing_in_onnx_shrinks_and_enlarges(sizes, tmp_path):
    model = checks.chain((*sizes, 1), L.Dense(2), L.Resizing(6, 6, "bicubic"))
    q = qdq.quantize_model(model, "weights-int8")
    report = qdq.export(q, tmp_path / "m.onnx")
    x = checks.normal(2, 12, 5, 1)
    np.testing.assert_allclose(run_file(report, [x])[0], q(x), atol=0.01)


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
@pytest.mark.parametrize(
    "masked",
    [
        lambda y, valid: ops.where(valid, y, -1e9),
        lambda y, valid: ops.log_softmax(ops.where(valid, y, -1e9)),
        lambda y, valid: L.Activation("log_softmax")(y + (1 - ops.cast(valid, "float32")) * -1e9),
    ],
)
def test_masked_scores_in_an_output_stay_far_below_the_others(masked, tmp_path):
    inputs, x = [keras.Input((6,)), keras.Input((6,), dtype="bool")], checks.normal(64, 6)
    model = keras.Model(inputs, masked(L.Dense(6)(inputs[0]), inputs[1]))
    data = [x, valid := (x[::-1] > 0) | (np.arange(6) == 0)]
    q = checks.quantized(model, data)
    ours, theirs = np.array(q(data)), np.array(model(data))
    np.testing.assert_allclose(ours[valid], theirs[valid], atol=0.2)
    assert ours[~valid].max() < -10
    report = qdq.export(q, tmp_path / "m.tflite", verify=data)
    assert (report.float_ops, report.identical_fraction) == ([], 1) and report.float_error < 0.05


def test_whole_numbers_stay_whole():
    inputs, x = keras.Input((4,)), 5 * checks.normal(64, 4)
    y = L.Dense(4)(inputs)
    model = keras.Model(inputs, [ops.round(y), ops.where(y > 0, 7.0, -3.0)])
    for output in checks.outputs(checks.quantized(model, x), x):
        assert np.array_equal(output, np.round(output)) and np.ptp(output) >= 10


def test_a_value_that_is_rounded_out_of_a_domain_gives_no_nan():
    inputs, x = keras.Input((4,)), 9 * checks.normal(64, 4)
    y = ops.clip(L.Dense(4)(inputs), -1, 1)
    model = keras.Model(inputs, [ops.arccos(y), ops.arctanh(y * 0.999), ops.arccosh(y + 2)])
    assert all(np.isfinite(own).all() for own in checks.outputs(checks.quantized(model, x), x))


def test_a_vector_of_zeros_does_not_ruin_the_range_of_a_unit_norm():
    model, x = checks.chain((16,), L.UnitNormalization()), checks.normal(64, 16)
    x[::4] = 0
    assert checks.snr(checks.quantized(model, x), model, x) > 30


def test_spectral_normalization_goes_on_normalizing_as_it_trains():
    model, x = checks.chain((4,), L.SpectralNormalization(L.Dense(3))), checks.normal(8, 4)
    q = qdq.quantize_model(zoo.randomize(model))
    for network in (model, q):
        for _ in range(3):
            network(x, training=True)
    expected = model.get_weights()
    qdq.copy_weights(q, model)
    for ours, theirs in zip(model.get_weights(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
    assert np.linalg.norm(model.layers[0].kernel, 2) == pytest.approx(1, abs=0.05)


def test_a_rule_names_an_operation_whose_results_are_named_outputs(tmp_path):
    inputs, x = keras.Input((8,)), checks.normal(32, 8)
    real, imaginary = ops.rfft(L.Dense(8)(inputs))
    model = keras.Model(inputs, {"a": real, "b": imaginary})
    q = checks.quantized(model, x, rules=[qdq.Rule("rfft*", None)])
    report = qdq.export(q, tmp_path / "m.tflite")
    assert report.float_ops and all(op.startswith("rfft") for op in report.float_ops)


class Dither(keras.Layer):
    def __init__(self, draw, seed=None, **kwargs):
        super().__init__(**kwargs)
        self.draw, self.seed = draw, seed or keras.random.SeedGenerator(0)

    def call(self, x):
        return x + getattr(keras.random, self.draw)(ops.shape(x), seed=self.seed)


@pytest.mark.filterwarnings("ignore:These layers stay in float")
@pytest.mark.parametrize("name", ["m.tflite", "m.onnx"])
@pytest.mark.parametrize(("draw", "deviation"), [("uniform", 12**-0.5), ("normal", 1)])
def test_a_draw_from_keras_random_exports_as_noise(draw, deviation, name, tmp_path):
    model, x = checks.chain((4,), L.Dense(4), Dither(draw, name="odd")), np.zeros((999, 4), "f")
    q = checks.quantized(model, checks.normal(64, 4))
    report = qdq.export(q, tmp_path / name, allow_float=True)
    assert {op.partition(":")[0] for op in report.float_ops} == {"odd"}
    assert run_file(report, [x])[0].std() == pytest.approx(deviation, rel=0.05)


@pytest.mark.filterwarnings("ignore:These layers stay in float")
@pytest.mark.parametrize("name", ["m.tflite", "m.onnx"])
def test_a_draw_from_a_fixed_seed_is_a_constant(name, tmp_path):
    model, x = checks.chain((4,), L.Dense(4), Dither("normal", 3, name="odd")), checks.normal(2, 4)
    q = checks.quantized(model, x)
    with pytest.raises(qdq.ExportError, match=r"'odd' draws.*SeedGenerator.*batch_size"):
        qdq.export(q, tmp_path / name, allow_float=True)
    report = qdq.export(q, tmp_path / name, allow_float=True, batch_size=2)
    np.testing.assert_array_equal(run_file(report, [x])[0], q(x))


@pytest.mark.parametrize("make", [L.LayerNormalization, lambda: L.GroupNormalization(-1)])
def test_a_blank_sample_does_not_ruin_the_range_of_a_norm(make):
    model, x = checks.chain((8, 8, 16), make()), 50 * checks.normal(64, 8, 8, 16)
    x[0] = 0
    assert checks.snr(checks.quantized(model, x), model, x) > 30


@pytest.mark.parametrize("shape", [(None, None, 2), (180, 180, 2)])
def test_a_sum_of_squares_does_not_overflow_float16(shape):
    model = checks.chain(shape, L.GroupNormalization(-1, dtype="mixed_float16"))
    q, x = qdq.quantize_model(model), 3 * checks.normal(1, 180, 180, 2)
    qdq.set_quantization(q, False)
    assert q(x).dtype == "float16"
    np.testing.assert_allclose(np.float32(q(x)), np.float32(model(x)), atol=0.02)


@pytest.mark.slow
def test_verify_accepts_a_recurrence_at_other_lengths(tmp_path):
    model = checks.chain(
        (None,), L.Embedding(12, 6), L.GRU(6, return_sequences=True), dtype="int32"
    )
    x = np.random.default_rng(0).integers(0, 12, (32, 6), "int32")
    assert (
        qdq.export(targeted(model, x, "litert"), tmp_path / "m.tflite", verify=x).identical_fraction
        == 1
    )


def test_a_bias_for_each_position_needs_no_integer_activations(tmp_path):
    model = checks.chain((9, 4), L.EinsumDense("abc,cd->abd", (9, 6), bias_axes="bd"))
    q = qdq.quantize_model(zoo.randomize(model), "weights-int8")
    report = qdq.export(q, tmp_path / "m.tflite", verify=checks.normal(4, 9, 4))
    assert report.first_mismatch is None and report.float_error < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("length", [8, None])
def test_windows_that_skip_positions_of_a_volume_lie_where_xla_has_them(length, tmp_path):
    """TensorFlow's own kernels shift them on a CPU without oneDNN."""
    inputs, x = keras.Input((length, 7, 4, 2)), checks.normal(8, 8, 7, 4, 2)
    y, geometry = L.Dense(2)(inputs), {"strides": (4, 4, 3), "padding": "same"}
    layers = [L.Conv3D(2, (2, 1, 1), **geometry), L.MaxPooling3D(2, **geometry)]
    layers += [L.AveragePooling3D(2, **geometry), lambda y: ops.max_pool(y, 1, **geometry)]
    model = keras.Model(inputs, [layer(y) for layer in layers])
    q, expected = checks.quantized(model, x), tf.function(model, jit_compile=True)(x)
    with checks.switched_off(q):
        for ours, theirs in zip(q(x), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)
    q = checks.reloaded(q, tmp_path)
    for target in ["litert", "onnxruntime", "micro"][: 3 if length else 2]:
        qdq.set_target(q, target)
        for batch in [x] if length else [x, x[:, :5], x[:, :3]]:
            assert assert_exact(q, batch, target, tmp_path, predict=q).float_ops == []
