"""Files reach their runtime's fast kernels, and those compute what was trained."""

import dataclasses

import keras
import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from checks import assert_same_bits, snr
from export_cases import normal, optimized_ops, stack
from keras import layers as L
from target_cases import assert_exact, run_file, targeted

import keras_qdq as qdq
from keras_qdq._export.litert.flatbuffer import File
from keras_qdq._schemes import get_scheme

INT4, INT8, INT32, INT64 = (getattr(schema.TensorType, f"INT{bits}") for bits in (4, 8, 32, 64))
FLOAT32 = schema.TensorType.FLOAT32
PRODUCTS = "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"


def operands(path, position):
    """Each product's kind, and the type of its kernel (1) or its bias (2)."""
    file = File.read(path)
    products = [op for op in file.graph.operators if file.kind(op) in PRODUCTS]
    return [(file.kind(op), file.tensors[op.inputs[position]].type) for op in products]


def test_litert_packs_four_bits_where_that_is_fast_or_saves_much(tmp_path):
    layers = (
        L.Conv2D(8, 3),
        L.DepthwiseConv2D(3, padding="same"),
        L.Conv2D(23, 1, activation="relu"),
    )
    model, x = stack((8, 8, 3), *layers, L.Conv2D(24, 1), L.Conv2D(24, 3), L.Conv2D(4, 1, 2))
    report = assert_exact(targeted(model, x, "litert", "w4a8"), x, "litert", tmp_path)
    assert operands(report.path, 1) == [
        ("CONV_2D", INT8),
        ("DEPTHWISE_CONV_2D", INT8),
        ("FULLY_CONNECTED", INT4),
        ("CONV_2D", INT8),  # An odd number of inputs.
        ("CONV_2D", INT4),
        ("CONV_2D", INT8),  # A stride.
    ]


def test_litert_sums_16_bits_in_32_only_where_no_input_can_overflow(tmp_path):
    layers = L.Conv2D(40, 3, activation="relu"), L.Flatten(), L.Dense(16, name="long"), L.Dense(3)
    model, x = stack((8, 8, 3), *layers)
    long = model.get_layer("long").kernel
    long.assign(np.sign(long.numpy()) / 50)
    report = assert_exact(targeted(model, x, "litert", "w8a16"), x, "litert", tmp_path)
    assert [kind for _, kind in operands(report.path, 2)] == [INT32, INT64, INT32]


def test_dynamic_convolutions_are_trained_as_xnnpack_runs_them(tmp_path):
    layers = L.Conv2D(8, 1), L.Conv2D(63, 3), L.DepthwiseConv2D(3), L.Conv2D(8, 1)
    model, x = stack((6, 6, 64), *layers)
    q = qdq.quantize_model(model, "dynamic-int8", target="litert")
    assert [row.format for row in qdq.report(q).rows] == ["w8a8 dynamic"] * 2 + ["w8"] * 2
    report = qdq.export(q, tmp_path / "m.tflite", verify=x)
    assert report.max_error_steps < 0.01
    assert [kind for _, kind in operands(report.path, 1)] == [INT8] * 2 + [FLOAT32] * 2


@pytest.mark.parametrize(
    "scheme",
    ["weights-int8", "weights-int4-g32", qdq.Scheme(qdq.QuantSpec(4, per_channel=True))],
)
def test_onnx_runtime_makes_floats_of_weights_once(scheme, tmp_path):
    model, x = stack((6, 6, 8), L.Conv2D(8, 3), L.DepthwiseConv2D(2), L.Flatten(), L.Dense(5))
    report = qdq.export(qdq.quantize_model(model, scheme), tmp_path / "m.onnx", verify=x)
    assert report.max_error_steps < 0.01
    assert not optimized_ops(report.path).keys() & {"DequantizeLinear", "Mul"}


@pytest.mark.parametrize("samples", [1, 5])
def test_onnx_functions_read_their_tables_in_one_call(samples, tmp_path):
    model, x = stack((None, 8), L.Dense(6, "gelu"), L.Dense(7, "softmax"))
    q = targeted(model, x, "onnxruntime")
    ops = optimized_ops(assert_exact(q, x[:samples], "onnxruntime", tmp_path).path)
    assert ops["GatherElements"] == 2


def test_an_onnx_table_stays_integers_in_memory(tmp_path):
    model = keras.Sequential([keras.Input((5,), dtype="int32"), L.Embedding(1000, 16)])
    ids = np.arange(40, dtype="int32").reshape(8, 5) * 25
    report = qdq.export(qdq.quantize_model(model, "weights-int8"), tmp_path / "m.onnx", verify=ids)
    assert report.max_error_steps < 0.01 and "Gather" in optimized_ops(report.path)
    assert (tmp_path / "optimized.onnx").stat().st_size < 1.5 * 1000 * 16


@pytest.mark.parametrize(
    ("scheme", "kernel"), [("dynamic-int8", "MatMulInteger"), ("dynamic-int4-g32", "MatMulNBits")]
)
def test_dynamic_dense_layers_reach_integer_kernels_in_onnx_runtime(scheme, kernel, tmp_path):
    model, x = stack((None, 64), L.Dense(40, "relu"), L.Dense(32), L.Dense(3, use_bias=False))
    q = qdq.quantize_model(model, scheme, target="onnxruntime")
    report = qdq.export(q, tmp_path / "m.onnx", verify=x)
    assert report.first_mismatch is None
    ops = optimized_ops(report.path)
    assert sum(n for kind, n in ops.items() if kind.startswith(kernel)) == 3
    assert not ops.keys() & {"If", "DequantizeLinear"}
    assert [opset.domain for opset in onnx.load(report.path).opset_import] == [""]


@pytest.mark.parametrize("scheme", ["dynamic-int8", "dynamic-int4-g32"])
@pytest.mark.parametrize("calls", [1, 2])
def test_each_row_has_its_own_range_in_onnx_runtime(scheme, calls, tmp_path):
    dense, inputs = L.Dense(16), keras.Input((80,))
    model = keras.Model(inputs, dense(inputs) if calls == 1 else dense(inputs) - dense(-inputs))
    x = normal(6, 80) * np.float32([[1e-3], [1], [1e3], [0], [1], [1]])
    x[4], x[5] = np.abs(x[4]), -np.abs(x[5])
    q = qdq.quantize_model(model, scheme, target="onnxruntime")
    (y,), ours = run_file(qdq.export(q, tmp_path / "m.onnx"), [x]), q.predict_on_batch(x)
    size = np.abs(ours).max(axis=1, keepdims=True) + 1e-30
    np.testing.assert_allclose(y / size, ours / size, atol=1e-5)


@pytest.mark.parametrize("length", [16, 197])
def test_both_products_of_attention_are_in_a_form_that_xnnpack_takes(length, tmp_path):
    tokens, x = keras.Input((length, 32)), normal(4, length, 32)
    model = keras.Model(tokens, L.MultiHeadAttention(2, 16)(tokens, tokens))
    q = targeted(model, x, "litert")
    file = File.read(assert_exact(q, x, "litert", tmp_path).path)
    products = [op for op in file.graph.operators if file.kind(op) == "BATCH_MATMUL"]
    operands = [file.tensors[op.inputs[1]] for op in products]
    assert [(t.type, *t.quantization.zeroPoint) for t in operands] == [(INT8, 0)] * 2
    assert snr(q, model, x) > 31


def test_the_ranges_of_attention_are_copied_to_a_target(tmp_path):
    tokens, x = keras.Input((40, 8)), normal(4, 40, 8)
    model = keras.Model(tokens, L.MultiHeadAttention(2, 4)(tokens, tokens))
    q, plain = qdq.quantize_model(model, target="litert"), targeted(model, x, None)
    qdq.copy_weights(plain, q)
    assert_exact(q, x, "litert", tmp_path)
    assert_same_bits(q(x), targeted(model, x, "litert")(x))


@pytest.mark.parametrize("activations", ["int8", "dynamic-int8", "weights-int8"])
def test_litert_packs_four_weights_of_two_bits_into_a_byte(activations, tmp_path):
    weights = qdq.QuantSpec(2, symmetric=True, per_channel=True)
    scheme = dataclasses.replace(get_scheme(activations), weights=weights)
    model, x = stack((64,), L.Dense(30, name="whole"), L.Dense(8, name="ragged"))
    q = targeted(model, x, "litert", scheme)
    report = qdq.export(q, tmp_path / "m.tflite", verify=x, max_error=np.inf)
    file = File.read(report.path)
    types = {file.name(n): file.dtype(n) for n in range(len(file.tensors))}
    assert (types["whole:kernel"], types["ragged:kernel"]) == ("int2", "int4")
    assert report.first_mismatch is None and (activations != "int8" or not report.mismatch_fraction)
    assert activations == "weights-int8" or report.speed.slow_ops == []
    sizes = {row.name: row.size_bytes for row in qdq.report(q).rows}
    assert sizes["whole"] == 64 * 30 // 4 + 2 * 30 * 4
