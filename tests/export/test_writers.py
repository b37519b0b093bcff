"""What the writers promise: no converter for stock layers, the trained numbers, the same bytes."""

import hashlib
import sys

import checks
import float_cases
import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
import zoo
from ai_edge_litert.interpreter import Interpreter
from keras import layers as L
from target_cases import assert_exact, run_file, targeted

import keras_qdq as qdq

pytestmark = pytest.mark.filterwarnings("ignore:These layers", "ignore:`predict` may differ")

FILES = ["m.tflite", "m.onnx"]
NOT_IN_LITERT = ["resizing_bicubic"]


@pytest.fixture
def without_converters(monkeypatch):
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    monkeypatch.setattr(tf.lite, "TFLiteConverter", None)


def assert_computes_the_same(kind, path):
    """Only the weights are rounded, so no value of the file can fall on the other side of a tie."""
    model, x = float_cases.behind_a_dense_layer(kind)
    q = qdq.quantize_model(model, "weights-int8")
    report = qdq.export(q, path, allow_float=True)
    for ours, theirs in zip(
        keras.tree.flatten(q(x, training=False)), run_file(report, [x]), strict=True
    ):
        np.testing.assert_allclose(theirs, ours, rtol=1e-3, atol=1e-4, err_msg=kind)


@pytest.mark.slow
@pytest.mark.usefixtures("without_converters")
@pytest.mark.parametrize("name", FILES)
def test_stock_layers_in_float_need_no_converter(name, tmp_path):
    for kind in float_cases.STOCK:
        if name == "m.tflite" and kind in NOT_IN_LITERT:
            with pytest.raises(qdq.ExportError, match="which LiteRT does not have"):
                assert_computes_the_same(kind, tmp_path / name)
        else:
            assert_computes_the_same(kind, tmp_path / name)


@pytest.mark.slow
@pytest.mark.usefixtures("without_converters")
@pytest.mark.parametrize("name", FILES)
def test_stock_layers_without_wrappers_need_no_converter(name, tmp_path):
    model, x = zoo.side_by_side([*zoo.KINDS, *zoo.RECURRENT], samples=4)
    rounded = [qdq.layers.FakeQuant()(port) for port in model.inputs]
    q = keras.Model(model.inputs, model(rounded))
    q(x, training=True)
    report = qdq.export(q, tmp_path / name, allow_float=True)
    for port, ours, theirs in zip(
        report.outputs,
        keras.tree.flatten(q(x)),
        run_file(report, keras.tree.flatten(x)),
        strict=True,
    ):
        np.testing.assert_allclose(theirs, ours, rtol=1e-3, atol=1e-4, err_msg=port.name)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    "kind",
    [
        kind
        if kind in ("branch", "weight_in_a_loop")
        else pytest.param(kind, marks=pytest.mark.slow)
        for kind in float_cases.FOREIGN
    ],
)
def test_a_converter_translates_only_what_the_graph_does_not_know(kind, name, tmp_path):
    assert_computes_the_same(kind, tmp_path / name)


@pytest.mark.parametrize(
    ("name", "read"),
    [("m.tflite", lambda x: tf.cast(x == "12", "float32")), ("m.onnx", tf.strings.to_number)],
)
def test_a_string_input_passes_through_an_island(name, read, tmp_path):
    word, size = keras.Input((1,), dtype="string", name="word"), keras.Input((3,), name="size")
    number = L.Lambda(lambda x: read(x), (1,), dtype="float32")(word)
    model = keras.Model([word, size], L.Dense(2)(L.Concatenate()([number, size])))
    x = [np.array([["12"], ["3"]], object), checks.normal(2, 3)]
    q = qdq.quantize_model(model, "weights-int8")
    (y,) = run_file(qdq.export(q, tmp_path / name), x)
    np.testing.assert_allclose(y, q([tf.constant(x[0]), tf.constant(x[1])]), atol=1e-5)


@pytest.mark.usefixtures("without_converters")
def test_only_a_layer_that_needs_tf2onnx_asks_for_it(tmp_path):
    model, x = float_cases.behind_a_dense_layer("branch")
    with pytest.raises(qdq.ExportError, match=r"'lambda'.*pip install tf2onnx"):
        qdq.export(checks.quantized(model, x), tmp_path / "m.onnx", allow_float=True)


@pytest.mark.parametrize("name", FILES)
def test_the_file_holds_the_scales_and_the_codes_that_were_trained(name, tmp_path):
    model, x = zoo.single("dense")
    q = checks.quantized(model, x)
    qdq.export(q, path := tmp_path / name)
    if name == "m.onnx":
        held = [onnx.numpy_helper.to_array(c) for c in onnx.load(path).graph.initializer]
        held = [np.int8(own - 128) if own.dtype == np.uint8 else own for own in held]
    else:
        interpreter = Interpreter(str(path))
        tensors = interpreter.get_tensor_details()
        held = [tensor["quantization_parameters"]["scales"] for tensor in tensors]
        held += [interpreter.get_tensor(t["index"]) for t in tensors if ":kernel" in t["name"]]
    kernel = np.asarray(q.layers[-1].layer.kernel).T
    scales = np.abs(kernel).max(axis=1) / np.float32(127)
    trained = [scales, np.rint(kernel / scales[:, None]), *(f.scale for f in checks.fake_quants(q))]
    for values in trained:
        assert any(np.array_equal(np.ravel(values), own.ravel()) for own in held)


def test_an_elu_with_another_alpha_is_not_given_to_micro_s_own_kernel(tmp_path):
    model, x = keras.Sequential([keras.Input((64,)), L.ELU(0.25)]), checks.normal(8, 64)
    q = targeted(model, x, "micro")
    assert "ELU" not in assert_exact(q, x, "micro", tmp_path).ops
    assert np.abs(q(x) - model(x)).max() < 2 * checks.output_step(q)


def digests_of_all_formats(saved, folder):
    """Exports a stored model in each format, and returns a hash of each file."""
    folder.mkdir()
    q = keras.models.load_model(saved, safe_mode=False)
    for name, format in [("m.tflite", None), ("m.onnx", None), ("saved", "saved_model")]:
        qdq.export(q, folder / name, format=format, allow_float=True)
    qdq.export(keras.Model(q.input, q.outputs[0], name="part"), folder / "m.cc")
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    return [f"{file.name} {hashlib.sha256(file.read_bytes()).hexdigest()}" for file in files]


@pytest.mark.slow
def test_the_same_model_gives_the_same_bytes_in_every_format_and_process(tmp_path):
    inputs = keras.Input((6, 4))
    y = L.LayerNormalization()(L.Conv1D(4, 3, activation="gelu")(inputs))
    y = L.GRU(3)(L.MultiHeadAttention(2, 2)(y, y))
    in_float = keras.Sequential([L.Dense(3) for _ in range(4)], name="in_float")
    model = keras.Model(inputs, [y, keras.ops.argsort(y), in_float(y)])
    q = checks.quantized(model, checks.normal(8, 6, 4), rules=[qdq.Rule("in_float", None)])
    q.save(saved := tmp_path / "m.keras")
    first, second = (digests_of_all_formats(saved, tmp_path / name) for name in "ab")
    code = f"""
        import pathlib, sys, warnings
        sys.path[:0] = {[str(checks.TESTS), str(checks.TESTS / "export")]}
        from test_writers import digests_of_all_formats
        warnings.simplefilter("ignore")
        print(*digests_of_all_formats("m.keras", pathlib.Path("c")), sep="\\n")
    """
    assert first == second == checks.run_python(code, cwd=tmp_path).splitlines()
    assert len(first) == 7


@pytest.mark.parametrize("target", ["micro", "litert", "onnxruntime"])
def test_floats_are_compared_with_the_values_of_codes(target, tmp_path):
    inputs, x = keras.Input((6,)), checks.normal(64, 6)
    y = L.Dense(6)(inputs)
    model = keras.Model(inputs, [keras.ops.less(0.5, y), keras.ops.less(0, y), y > 0, y >= inputs])
    rules = [qdq.Rule("less*", None), qdq.Rule("greater*", None)]
    assert_exact(targeted(model, x, target, rules=rules), x, target, tmp_path)


def test_what_onnx_runtime_would_compute_wrongly_is_refused():
    pool = L.Lambda(lambda x: tf.nn.max_pool2d(x, (1, 1, 1, 2), (1, 1, 1, 2), "VALID"), name="odd")
    with pytest.raises(ValueError, match="Layer 'odd'"):
        qdq.quantize_model(checks.chain((2, 2, 4), L.Dense(4), pool), target="onnxruntime")


def test_no_two_ports_get_one_name(tmp_path):
    inputs = keras.Input((3,), name="x")
    first, second = L.Dense(2, name="a_2")(inputs), L.Dense(2, name="a")(inputs)
    for outputs in ([first, second, second], {"x": first, "x_output": second}):
        q = qdq.quantize_model(keras.Model(inputs, outputs), "weights-int8")
        report = qdq.export(q, tmp_path / "m.onnx")
        assert len({port.name for port in report.inputs + report.outputs}) == 1 + len(outputs)
