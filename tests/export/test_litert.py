import collections

import checks
import custom_models
import keras
import numpy as np
import pytest
import tensorflow as tf
import zoo
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from keras import layers as L
from keras import ops

import keras_qdq as qdq
from keras_qdq._export.litert.flatbuffer import File
from keras_qdq.layers import FakeQuant, Quantized

X = np.random.default_rng(0).normal(size=(64, 8, 8, 1)).astype("float32")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tflite"


@pytest.fixture(scope="module")
def convnet():
    keras.utils.set_random_seed(0)
    return zoo.randomize(zoo.convnet())


def kinds(path):
    file = File.read(path)
    return collections.Counter(map(file.kind, file.graph.operators))


def tensors(path):
    return Interpreter(str(path)).get_tensor_details()


def exact(q, path, x, **options):
    report = qdq.export(q, path, verify=x, **options)
    assert report.float_ops == []
    assert report.max_error_steps <= 1 and report.mismatch_fraction <= 0.01
    return report


def test_the_file_runs_by_its_signature_and_gives_the_trained_integers(convnet, path):
    q = checks.quantized(convnet, X)
    report = qdq.export(q, str(path))
    assert (report.path, report.size_bytes) == (path, path.stat().st_size)
    assert report.top1_agreement is None
    assert all(tensor["dtype"] != np.float32 for tensor in tensors(path))
    assert not {"QUANTIZE", "DEQUANTIZE"} & kinds(path).keys()

    run = Interpreter(str(path)).get_signature_runner()
    scale, zero = run.get_input_details()["image"]["quantization"]
    first = checks.fake_quants(q)[0]
    assert (scale, zero) == (first.scale, first.zero_point)
    integers = np.clip(np.rint(X / np.float32(scale)) + zero, -128, 127).astype("int8")
    steps = np.abs(run(image=integers)["head"] + 128.0 - 256 * q.predict(X, verbose=0))
    assert steps.max() <= 1 and np.mean(steps > 0) <= 0.01


def test_float_inputs_and_a_fixed_batch_are_options(convnet, path):
    report = exact(checks.quantized(convnet, X), path, X[:10], integer_io=False, batch_size=4)
    (details,) = Interpreter(str(path)).get_input_details()
    assert details["dtype"] == np.float32 and details["shape_signature"][0] == 4
    assert report.samples == 10 and report.identical_fraction == 1


def test_several_inputs_and_outputs_keep_their_names(path):
    words, size = keras.Input((3,), dtype="int32", name="Words"), keras.Input((2,), name="size")
    x = L.Concatenate()([L.Flatten()(L.Embedding(9, 2)(words)), size])
    model = keras.Model([words, size], [L.Dense(2, name="z")(x), L.Dense(3, name="a")(x)])
    data = [np.arange(24).reshape(8, 3) % 9, X[:8, 0, :2, 0]]
    assert qdq.export(checks.quantized(model, data), path, verify=data).max_error_steps <= 1
    signature = Interpreter(str(path)).get_signature_list()["serving_default"]
    assert sorted(signature["inputs"]) == ["Words", "size"]
    assert sorted(signature["outputs"]) == ["a", "z"]


def test_a_masked_transformer_with_a_tied_head_is_all_integer(path):
    x = custom_models.padded_tokens()
    report = qdq.export(checks.quantized(custom_models.language_model(), x), path, verify=x)
    assert report.float_ops == [] and report.first_mismatch is None
    assert all(tensor["dtype"] != np.float32 for tensor in tensors(path))


@pytest.mark.parametrize(
    ("scheme", "weights", "activations"),
    [
        ("int8", "INT8", "INT8"),
        ("w4a8", "INT4", "INT8"),
        ("w8a16", "INT8", "INT16"),
        ("weights-int8", "INT8", "FLOAT32"),
        ("weights-int4", "INT4", "FLOAT32"),
        ("dynamic-int8", "INT8", "FLOAT32"),
    ],
)
def test_each_scheme_is_stored_at_its_width(scheme, weights, activations, path):
    model, x = keras.Sequential([keras.Input((64,)), L.Dense(999)]), X.reshape(64, 64)
    assert qdq.export(checks.quantized(model, x, scheme), path, verify=x).max_error_steps <= 1
    file = File.read(path)
    (kernel,) = [t for t in file.tensors if list(t.shape) == [999, 64] and t.buffer]
    assert kernel.type == getattr(schema.TensorType, weights)
    assert len(file.model.buffers[kernel.buffer].data) == 999 * 64 * int(weights[-1]) // 8
    assert file.tensors[file.graph.outputs[0]].type == getattr(schema.TensorType, activations)


def test_rules_mix_widths_and_float_with_one_conversion_at_each_border(path):
    names = ["a", "b", "c", "d", "e"]
    model = keras.Sequential([keras.Input((8,)), *(L.Dense(8, name=name) for name in names)])
    rules = [qdq.Rule("b", "w8a16"), qdq.Rule("c", "w4a8"), qdq.Rule("d", None)]
    q = checks.quantized(model, X[:, 0, :, 0], rules=rules)
    report = qdq.export(q, path, verify=X[:, 0, :, 0])
    assert report.float_ops == ["d: FULLY_CONNECTED"] and report.first_mismatch is None
    exact_rounding = {"DIV": 1, "ROUND": 1, "MUL": 1}  # Of the float input.
    assert kinds(path) == {"FULLY_CONNECTED": 5, "QUANTIZE": 4, "DEQUANTIZE": 2, **exact_rounding}


def test_op_versions_are_at_least_those_of_the_converters_own_int8_file(convnet, path):
    converter = tf.lite.TFLiteConverter.from_keras_model(convnet)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: [[X[:1]]]
    theirs = File.read(converter.convert())
    qdq.export(checks.quantized(convnet, X), path, integer_io=False)
    ours = File.read(path)
    least = {theirs.kind(op): theirs.version(op) for op in theirs.graph.operators}
    common = [op for op in ours.graph.operators if ours.kind(op) in least]
    assert len(common) > 12
    assert all(ours.version(op) >= least[ours.kind(op)] for op in common)


def test_weights_are_aligned_for_microcontrollers(convnet, path):
    qdq.export(checks.quantized(convnet, X), path)
    content = np.frombuffer(path.read_bytes(), np.uint8)
    model = schema.Model.GetRootAs(content.data, 0)
    buffers = [model.Buffers(n).DataAsNumpy() for n in range(1, model.BuffersLength())]
    assert {(buffer.ctypes.data - content.ctypes.data) % 16 for buffer in buffers} == {0}


# The converter's own quantization gets each of the following wrong. `test_litert_kinds.py` has the
# rest of them: dilation, rank-3 Dense, Conv1D, depthwise, attention, layer norm and activations.


def test_learned_weight_scales_are_kept_and_not_derived_from_the_weights(path):
    model, x = zoo.single("dense")
    q = checks.quantized(model, x, "w4a8")
    quantizer = q.layers[-1].weight_quantizers[0]
    quantizer.bounds.assign(quantizer.bounds * 1.7)
    exact(q, path, x)
    (kernel,) = [tensor for tensor in tensors(path) if tensor["name"].endswith(":kernel")]
    expected = np.abs(quantizer.bounds.numpy()).max(axis=0) / 7
    np.testing.assert_array_equal(kernel["quantization_parameters"]["scales"], expected)


@pytest.mark.parametrize("per_channel", [True, False])
def test_batch_norm_folds_with_a_zero_gamma_and_per_tensor(per_channel, path):
    model, x = zoo.single("conv2d_batch_norm")
    model.layers[2].gamma.assign([0, 1, -2, 0.5, 1])
    weights = qdq.QuantSpec(symmetric=True, narrow_range=True, per_channel=per_channel)
    exact(checks.quantized(model, x, qdq.Scheme(weights, qdq.QuantSpec())), path, x)
    assert kinds(path) == {"CONV_2D": 1}


def test_two_quantizers_in_a_row_both_count(path):
    layers = [keras.Input((8,)), FakeQuant(), FakeQuant(initial_range=(-0.3, 0.5), trainable=False)]
    model, x = keras.Sequential([*layers, Quantized(L.Dense(4))]), X[:, 0, :, 0]
    model(x, training=True)
    assert qdq.export(model, path, verify=x, max_error=np.inf).first_mismatch is None
    assert kinds(path) == {"QUANTIZE": 1, "FULLY_CONNECTED": 1}


@pytest.mark.parametrize("signed", [True, False])
def test_a_hand_built_model_exports_with_bare_layers_that_move_values(signed, path):
    inputs = keras.Input((8, 8, 1))
    x = FakeQuant(signed=signed)(L.ZeroPadding2D()(inputs))
    branches = [Quantized(L.Conv2D(3, 3, activation=f))(x) for f in ("relu", "tanh")]
    x = L.MaxPooling2D()(branches[0]), L.MaxPooling2D()(Quantized(L.Conv2D(2, 1))(branches[1]))
    x = L.Flatten()(Quantized(L.Concatenate())(list(x)))
    model = zoo.randomize(keras.Model(inputs, Quantized(L.Dense(4, activation="softmax"))(x)))
    model(X, training=True)
    exact(model, path, X)
    assert "QUANTIZE" not in kinds(path)


def test_a_bare_concatenation_of_unequal_scales_is_not_merged_in_silence(path):
    inputs = keras.Input((8,))
    x = L.Concatenate(name="join")([FakeQuant()(inputs), FakeQuant(initial_range=(0, 99))(inputs)])
    model = keras.Model(inputs, x)
    model(X[:, 0, :, 0], training=True)
    with pytest.raises(qdq.ExportError, match="'join': CONCATENATION"):
        qdq.export(model, path)


@pytest.mark.filterwarnings("ignore:These layers stay in float")
@pytest.mark.parametrize(
    "make",
    [
        lambda: L.TernaryDense(2, name="odd"),
        lambda: L.Lambda(lambda x: ops.tanh(x), name="odd"),
        lambda: custom_models.RawTensorFlow(name="odd"),
    ],
)
def test_a_float_op_is_refused_by_name_unless_it_is_allowed(make, path):
    model, x = keras.Sequential([keras.Input((2, 4)), make(), L.Dense(2)]), X[:, :2, :4, 0]
    q = checks.quantized(model, x)
    with pytest.raises(qdq.ExportError, match=r"(?s)'odd'.*allow_float=True"):
        qdq.export(q, path)
    assert not path.exists()
    report = qdq.export(q, path, verify=x, allow_float=True)
    assert {op.partition(":")[0] for op in report.float_ops} == {"odd"}
    assert report.max_error_steps <= 1
    qdq.export(checks.quantized(model, x, rules=[qdq.Rule("odd", None)]), path)


def test_a_bare_dense_layer_in_a_hand_built_model_is_named(path):
    model = keras.Sequential([keras.Input((8,)), FakeQuant(), L.Dense(2, name="bare"), FakeQuant()])
    model(X[:, 0, :, 0], training=True)
    with pytest.raises(qdq.ExportError, match="'bare': FULLY_CONNECTED"):
        qdq.export(model, path)


@pytest.mark.parametrize(
    ("weights", "activations", "message"),
    [
        ({"symmetric": True}, {"num_bits": 4}, "4-bit activations"),
        ({"symmetric": True}, {"narrow_range": True}, "narrow-range"),
        ({"symmetric": True}, {"per_channel": True}, "per-channel activations"),
        ({"symmetric": True}, {"num_bits": 16}, "zero point"),
        ({"symmetric": True, "num_bits": 12}, {}, "12-bit weights"),
        ({}, {}, "weights with a zero point"),
    ],
)
def test_a_format_that_litert_lacks_is_refused(weights, activations, message, path):
    model, x = zoo.single("dense")
    scheme = qdq.Scheme(qdq.QuantSpec(**weights), qdq.QuantSpec(**activations))
    with pytest.raises(qdq.ExportError, match=message):
        qdq.export(checks.quantized(model, x, scheme), path)


def test_augmentation_leaves_nothing_in_the_file(path):
    noise = [L.RandomFlip(), L.RandomRotation(0.1), L.RandomContrast(0.1), L.Dropout(0.5)]
    model = keras.Sequential([keras.Input((8, 8, 1)), *noise, L.Conv2D(2, 3)])
    exact(checks.quantized(model, X), path, X)
    assert kinds(path) == {"CONV_2D": 1}


@pytest.mark.filterwarnings("ignore:Rounding ruins")
def test_a_rescaling_of_256_or_more_loads_and_saturates_as_trained(path):
    x = X[:, 0, :2, 0] * np.float32([1, 1e6])
    model = keras.Sequential([keras.Input((2,)), L.Dense(2)])
    model.set_weights([np.diag([1, 1e-6]), np.zeros(2)])
    x[:8, 0] = np.linspace(-1e5, 1e5, 8)
    assert exact(checks.quantized(model, x[8:]), path, x, max_error=np.inf).max_error_steps == 0


def test_weights_of_minus_128_are_refused_with_the_cure(path):
    model, x = zoo.single("dense")
    scheme = qdq.Scheme(qdq.QuantSpec(symmetric=True, per_channel=True), qdq.QuantSpec())
    with pytest.raises(qdq.ExportError, match=r"'dense' has weights of -128.*narrow_range=True"):
        qdq.export(checks.quantized(model, x, scheme), path)


def test_an_uneven_split_of_int16_has_the_first_version(path):
    inputs, x = keras.Input((8,)), X[:, 0, :, 0]
    model = keras.Model(inputs, ops.split(L.Dense(8)(inputs), [3], axis=1))
    exact(checks.quantized(model, x, "w8a16"), path, x)
    file = File.read(path)
    assert [file.version(op) for op in file.graph.operators if file.kind(op) == "SPLIT_V"] == [1]


def test_the_file_names_the_oldest_runtime_that_has_its_ops(path):
    model, x = (
        keras.Sequential([keras.Input((3, 3, 32)), L.Conv2D(16, 3)]),
        checks.normal(8, 3, 3, 32),
    )
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: [[x[:1]]]
    versions = []
    for scheme in ("int8", "w4a8"):
        qdq.export(checks.quantized(model, x, scheme), path)
        versions.append(File.read(path).runtime_version())
    assert versions == [File.read(converter.convert()).runtime_version(), "2.12.0"]


@pytest.mark.parametrize(
    ("kind", "scheme", "release", "unused"),
    [
        ("dense", "int8", "2.13.0", []),
        ("dense", "w4a8", "2.19.0", []),
        ("reductions", "w8a16", "2.20.0", []),
        ("dense", "weights-int4-g32", "2.20.0", [("DYNAMIC_UPDATE_SLICE", 4)]),
        ("repeat_vector", "w8a16", "2.22.0", []),
        ("pixels", "w8a16", "2.22.0", []),
        ("matmul", "int8", "2.22.0", [("UNPACK", 5)]),
        ("matmul", "int8-symmetric", "2.3.0", []),
    ],
)
def test_the_oldest_runtime_is_the_first_that_ran_the_file(kind, scheme, release, unused, path):
    """An unused op code keeps out the releases that loaded such a file and computed it wrongly."""
    qdq.export(checks.quantized(*zoo.single(kind), scheme), path)
    file = File.read(path)
    used = {op.opcodeIndex for op in file.graph.operators}
    spare = [schema.OperatorT(n) for n in range(len(file.model.operatorCodes)) if n not in used]
    codes = [(file.kind(op), file.version(op)) for op in spare if file.kind(op) != "RANK"]
    assert (file.runtime_version(), codes) == (release, unused)


@pytest.mark.parametrize("kind", ["layer_norm", "time_distributed", "conv3d", "transposed2d"])
def test_static_shapes_are_those_of_one_sample(kind, path):
    model, x = zoo.single(kind)
    qdq.export(checks.quantized(model, x), path)
    interpreter = Interpreter(str(path), experimental_preserve_all_tensors=True)
    written = [list(tensor["shape"]) for tensor in interpreter.get_tensor_details()]
    interpreter.allocate_tensors()
    interpreter.invoke()
    assert written == [list(t["shape"]) for t in interpreter.get_tensor_details()][: len(written)]


def test_a_file_for_images_of_any_size_loads_as_it_is(path):
    qdq.export(checks.quantized(custom_models.unet(), X.repeat(3, -1)), path)
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    interpreter.invoke()
    assert list(interpreter.get_input_details()[0]["shape_signature"]) == [-1, -1, -1, 3]


def test_an_input_may_be_an_output_too(path):
    inputs, x = keras.Input((8,)), X[:, 0, :, 0]
    exact(checks.quantized(keras.Model(inputs, [L.Dense(4)(inputs), inputs]), x), path, x)
