"""A target is data: another one changes the file, with no change to the code that writes it."""

import dataclasses

import checks
import pytest
import zoo

import keras_qdq as qdq
from keras_qdq._export import litert, onnx
from keras_qdq._export.backend import Options
from keras_qdq._export.litert.flatbuffer import File
from keras_qdq._export.program import Program
from keras_qdq._targets import assuming_target, get_target
from keras_qdq._targets.litert.support import TYPES


@pytest.fixture
def write(tmp_path):
    """Exports one kind of layer for LiteRT with some facts changed. Returns the file's ops."""

    def write(kind, scheme, **facts):
        model, x = zoo.single(kind)
        q, path = checks.quantized(model, x, scheme), tmp_path / "m.tflite"
        program = Program(q, None, None)
        program.target = dataclasses.replace(get_target("litert"), **facts)
        with assuming_target("litert"):
            (y,) = litert.load(litert.write(program, path, Options()))([x])
        assert abs(y - q(x)).numpy().max() < 1.01 * checks.output_step(q)
        file = File.read(path)
        return [file.kind(op) for op in file.graph.operators]

    return write


def test_a_function_that_the_target_lacks_becomes_a_table(write):
    assert write("gelu", "int8") == ["GELU"]
    assert write("gelu", "int8", types=TYPES | {"GELU": {"float32"}}) == ["CAST", "ADD", "GATHER"]


def test_an_op_that_the_target_has_only_in_float_is_dequantized(write):
    assert "DEQUANTIZE" not in write("add", "int8")
    assert "DEQUANTIZE" in write("add", "int8", types=TYPES | {"ADD": {"float32"}})


def test_a_format_that_the_target_lacks_is_refused_in_its_name(write):
    with pytest.raises(qdq.ExportError, match="16-bit activations, which Tiny does not have"):
        write("dense", "w8a16", runtime="Tiny", activation_bits=(8,))


def test_tensorrt_takes_no_zero_point(tmp_path):
    program = Program(checks.quantized(*zoo.single("dense")), None, None)
    program.target = get_target("tensorrt")
    with pytest.raises(qdq.ExportError, match=r"zero point, which TensorRT .* 'int8-symmetric'"):
        onnx.write(program, tmp_path / "m.onnx", Options())
