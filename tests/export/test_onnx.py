"""Export to ONNX, checked in ONNX Runtime."""

import dataclasses
import importlib
import platform
import random
import shutil
import subprocess
import sys

import export_cases as cases
import keras
import numpy as np
import pytest
import tensorflow as tf
import zoo
from export_cases import optimized_ops, quantized
from keras import layers as L

import keras_qdq as qdq
from keras_qdq._export import verify
from keras_qdq._export.backend import Options
from keras_qdq._export.program import Program
from keras_qdq._schemes import get_scheme
from keras_qdq.layers import FakeQuant, Quantized

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
backend = importlib.import_module("keras_qdq._export.onnx")

INTEGER_SCHEMES = ["int8", "int8-symmetric", "w4a8", "w8a16"]
FLOAT_SCHEMES = ["weights-int8", "weights-int4", "dynamic-int8"]
PRODUCTS = ("Conv", "ConvTranspose", "Gemm")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def check(q, path, x, share=0.005, steps=1, **options):
    """A rare value may be a step off, as it lies within float rounding of a tie."""
    report = qdq.export(q, path, verify=x, **options)
    onnx.checker.check_model(path, full_check=True)
    assert report.max_error_steps <= steps
    assert report.first_mismatch is None or report.why_not_exact
    assert report.mismatch_fraction <= share
    return report


def program_of(model, x, scheme="int8"):
    return Program(quantized(model, x, scheme, target="onnxruntime"), None, None)


def run(path, **inputs):
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def operand_types(path, position):
    """The types in which the products' kernels (1) or biases (2) are stored."""
    graph = onnx.load(path).graph
    types = {c.name: onnx.TensorProto.DataType.Name(c.data_type) for c in graph.initializer}
    for node in graph.node:
        if node.op_type in ("DequantizeLinear", "Cast", "Mul") and node.input[0] in types:
            types[node.output[0]] = types[node.input[0]]
    operands = [n.input[position : position + 1] for n in graph.node if n.op_type in PRODUCTS]
    return {types[name] for names in operands for name in names}


def zero_points(path):
    graph = onnx.load(path).graph
    constants = {c.name: onnx.numpy_helper.to_array(c) for c in graph.initializer}
    return [constants[n.input[2]] for n in graph.node if n.op_type.endswith("uantizeLinear")]


# Every kind of layer


def has_kernel(kind):
    words = "dense einsum_ conv depthwise separable transposed attention time_ lstm gru bidi"
    return kind == "einsum" or (kind.startswith(tuple(words.split())) and kind != "einsum_op")


def sweep():
    """Schemes that differ from another only in their weights run only on the kinds with some."""
    pairs = [
        (kind, scheme)
        for kind in {**zoo.KINDS, **zoo.RECURRENT}
        for scheme in INTEGER_SCHEMES + FLOAT_SCHEMES
        # test_exactness.py has every kind under "int8".
        if scheme != "int8" and (has_kernel(kind) or scheme in ("int8-symmetric", "w8a16"))
    ]
    pairs = random.Random(0).sample(pairs, len(pairs) // 3)  # Neighbours share their operators.
    quick = random.Random(0).sample(pairs, 8)
    return [pytest.param(*pair, marks=() if pair in quick else pytest.mark.slow) for pair in pairs]


@pytest.mark.filterwarnings("ignore:These layers")
@pytest.mark.parametrize(("kind", "scheme"), sweep())
def test_each_kind_is_within_a_step(kind, scheme, path):
    model, x = zoo.single(kind)
    # Bilinear weights of 1/4 give true ties. At 16 bits, float32's own error reaches more of them.
    share = 0.03 if kind == "upsampling_bilinear" else 0.01 if scheme == "w8a16" else 0.005
    # On some CPUs, two of attention's 16-bit steps round the other way for one value.
    steps = 2 if kind.startswith("attention") and scheme == "w8a16" else 1
    check(quantized(model, x, scheme), path, x, share, steps, allow_float=kind in zoo.RECURRENT)


@pytest.mark.parametrize(
    "scheme",
    [
        "int8",
        *(pytest.param(s, marks=pytest.mark.slow) for s in INTEGER_SCHEMES[1:] + FLOAT_SCHEMES),
    ],
)
def test_transformer_with_masks_and_a_free_length(scheme, path):
    model, tokens = cases.transformer()
    q = quantized(model, tokens, scheme)
    check(q, path, tokens)
    assert run(path, ids=tokens[:3, :4])["logits"].shape == (3, 4, 5)


def test_average_pooling_breaks_ties_as_trained(path):
    model, x = zoo.single("average_pool2d")
    assert check(quantized(model, x), path, x).mismatch_fraction == 0


def test_transposed_convolutions_take_images_of_any_size(path):
    model, x = cases.stack(
        (None, None, 2),
        L.Conv2DTranspose(3, (3, 4), 2, "same", output_padding=1),
        L.Conv2DTranspose(2, 2, 3),
        L.Conv2DTranspose(1, 3, padding="same", dilation_rate=2),
    )
    assert check(quantized(model, x), path, x).float_ops == []


@pytest.mark.parametrize("layer", [L.LSTM, L.GRU])
def test_recurrence_over_a_free_length(layer, path):
    model, x = cases.stack((None, 3), layer(4, name="rnn"))
    assert check(quantized(model, x), path, x).float_ops == []


def test_equal_layers_keep_their_own_biases(path):
    first, second = (L.Dense(3, kernel_initializer="ones") for _ in range(2))
    model, x = cases.stack((4,), lambda x: first(x) * second(x))
    check(quantized(model, x), path, x)


@pytest.mark.parametrize("scheme", ["int8", "weights-int8"])
def test_layers_on_a_constant_keep_their_rounding_and_bias(scheme, path):
    table = L.Lambda(lambda x: tf.constant(cases.normal(1, 4)), (4,))
    rounded, dense = FakeQuant(initial_range=(-99, 99)), Quantized(L.Dense(4), scheme)
    first = rounded if scheme == "int8" else L.Identity()
    model, x = cases.stack((4,), lambda x: x + dense(first(table(x))))
    model(x, training=True)
    assert check(model, path, x, allow_float=True).max_error_steps < 0.01


def test_dynamic_ranges_do_not_depend_on_the_batch(path):
    model, x = zoo.single("dense_rank3")
    x[0] *= 100
    x[1] = 0
    assert check(quantized(model, x, "dynamic-int8"), path, x).max_error_steps < 0.01
    (alone,), (together,) = (run(path, x=rows).values() for rows in (x[2:3], x))
    np.testing.assert_allclose(alone[0], together[2], atol=1e-5)


# What the file holds


@pytest.mark.parametrize(
    ("scheme", "int8_weights", "kernel", "bias"),
    [
        ("int8", False, "UINT8", "INT32"),
        ("int8", True, "INT8", "INT32"),
        ("w4a8", False, "INT4", "INT32"),
        ("w4a8", True, "INT8", "INT32"),
        ("w8a16", False, "UINT8", "INT32"),
        ("weights-int8", False, "INT8", "FLOAT"),
        ("weights-int4", False, "INT4", "FLOAT"),
    ],
)
def test_weights_are_integers_in_a_valid_file(scheme, int8_weights, kernel, bias, path):
    model, x = cases.stack((4, 4, 2), L.Conv2D(3, 3), L.Flatten(), L.Dense(2))
    qdq.export(quantized(model, x, scheme), path, int8_weights=int8_weights)
    onnx.checker.check_model(path, full_check=True)
    assert (operand_types(path, 1), operand_types(path, 2)) == ({kernel}, {bias})
    assert [opset.domain for opset in onnx.load(path).opset_import] == [""]


def test_a_file_for_the_target_lets_the_runtime_choose_its_kernels(path):
    model, x = cases.stack((4, 4, 8), L.Conv2D(16, 3), L.Flatten(), L.Dense(8))
    report = qdq.export(q := quantized(model, x, "int8", target="onnxruntime"), path, verify=x)
    assert report.ops["If"] == 2 and report.mismatch_fraction == 0
    ops = optimized_ops(path)
    assert "If" not in ops and ops["QLinearConv"] == ops["QGemm"] == 1
    assert "If" not in qdq.export(q, path, int8_weights=False).ops


@pytest.mark.parametrize("name", ["int8", "dynamic-int8"])
def test_weights_of_7_bits_get_the_fast_kernels_on_every_cpu(name, path):
    model, x = cases.stack((64,), L.Dense(16, kernel_initializer="ones"))
    weights = qdq.QuantSpec(7, symmetric=True, per_channel=True)
    scheme = dataclasses.replace(get_scheme(name), weights=weights)
    x[0] = np.abs(x).max()  # The largest codes meet the largest weights.
    report = qdq.export(quantized(model, x, scheme, target="onnxruntime"), path, verify=x)
    assert "If" not in report.ops and report.first_mismatch is None
    stored = {tuple(sorted(t.dims)): t.data_type for t in onnx.load(path).graph.initializer}
    assert stored[16, 64] == onnx.TensorProto.INT8


def test_symmetric_scheme_is_what_tensorrt_asks_for(path):
    model, x = cases.convnet()
    check(quantized(model, x, "int8-symmetric", target="tensorrt"), path, x)
    assert all(z.dtype == np.int8 and not z.any() for z in zero_points(path))
    assert (operand_types(path, 1), operand_types(path, 2)) == ({"INT8"}, {"FLOAT"})
    assert not optimized_ops(path).keys() & {"QLinearConv", "QGemm"}  # They would saturate.


class Projection(L.Layer):
    def build(self, shape):
        self.w = self.add_weight(shape=(shape[-1], 32))

    def call(self, x):
        return keras.ops.matmul(x, self.w)


@pytest.mark.parametrize("scheme", ["int8-symmetric", "weights-int8", "weights-int4"])
def test_a_custom_product_stays_out_of_inexact_kernels(scheme, path):
    model, x = cases.stack((3, 32), Projection())
    check(quantized(model, x, scheme, target="tensorrt"), path, x)
    assert [op for op in optimized_ops(path) if "MatMul" in op or "Gemm" in op] == ["Gemm"]


def test_names_and_a_free_batch(path):
    model, x = cases.two_heads()
    q = quantized(model, x)
    check(q, path, x)
    few = {name: rows[:3] for name, rows in x.items()}
    for name, y in run(path, **few).items():
        np.testing.assert_allclose(y, q(few)[name], atol=1e-6)
    assert [i.shape for i in onnxruntime.InferenceSession(path).get_inputs()] == [["batch", 4]] * 2


def test_fixed_batch(path):
    model, x = zoo.single("dense_rank3")
    check(quantized(model, x), path, x, batch_size=5)
    session = onnxruntime.InferenceSession(path)
    assert (session.get_inputs()[0].shape, session.get_outputs()[0].shape) == (
        [5, 12, 6],
        [5, 12, 5],
    )


def test_outputs_that_repeat_a_tensor_or_an_input_name(path):
    inputs, unused = keras.Input((4,), name="x"), keras.Input((1,), name="unused")
    y, x = L.Dense(2)(inputs), [cases.normal(8, 4), cases.normal(8, 1)]
    check(quantized(keras.Model([inputs, unused], {"x": y, "y": y}), x), path, x)
    assert run(path, x=x[0], unused=x[1]).keys() == {"x_output", "y"}


# What ONNX Runtime makes of it


def test_a_sum_that_broadcasts_is_not_left_to_a_kernel_that_rounds_otherwise(path):
    model, x = cases.stack((3, 4), lambda x: x + keras.ops.max(x, 1, keepdims=True))
    assert check(quantized(model, x), path, x, share=0).float_ops == []
    assert "QLinearAdd" not in optimized_ops(path)


@pytest.mark.parametrize(("make", "convolutions"), [(cases.convnet, 5), (cases.mobilenet, 7)])
def test_every_conv_add_and_dense_is_fused(make, convolutions, path):
    model, x = make()
    report = check(quantized(model, x), path, x)
    assert (report.float_ops, report.top1_agreement) == ([], 1)
    ops = optimized_ops(path)
    assert (ops["QLinearConv"], ops["QLinearAdd"], ops["QGemm"]) == (convolutions, 1, 1)
    assert not ops.keys() & {"Conv", "FusedConv", "Gemm", "MatMul"}
    assert sum(node.op_type == "Transpose" for node in onnx.load(path).graph.node) <= 2


@pytest.mark.slow
@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("valgrind"),
    reason="valgrind's x86 CPU has AVX2 and no VNNI",
)
def test_only_int8_weights_saturate_without_vnni(tmp_path):
    model, x = cases.stack((6, 6, 16), L.Conv2D(16, 3, activation="relu"), L.Flatten(), L.Dense(8))
    x, expected = np.sign(x), {}
    for name, scheme, int8_weights in [
        ("default", "int8", None),
        ("unsigned", "int8", False),
        ("symmetric", "int8-symmetric", False),
        ("four_bits", "w4a8", True),
        ("int8_weights", "int8", True),
        ("dynamic", "dynamic-int8", False),
    ]:
        q = quantized(model, x, scheme, target="onnxruntime")
        qdq.export(q, tmp_path / f"{name}.onnx", int8_weights=int8_weights)
        expected[name] = q(x), Program(q, None, None).outputs()[0].step or np.ptp(q(x)) / 255
    np.save(tmp_path / "x.npy", x)
    code = """
import sys, numpy, onnxruntime
for name in sys.argv[1:]:
    session = onnxruntime.InferenceSession(name + ".onnx")
    numpy.save(name, session.run(None, {"x": numpy.load("x.npy")})[0])
"""
    command = ["valgrind", "--tool=none", "-q", sys.executable, "-c", code, *expected]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=300)
    errors = {
        name: round(np.abs(np.load(tmp_path / f"{name}.npy") - y).max() / step)
        for name, (y, step) in expected.items()
    }
    assert errors.pop("int8_weights") > 1 >= max(errors.values())


@pytest.mark.parametrize("scheme", [None, "weights-int8", "dynamic-int8", "w8a16", "w4a8"])
def test_rules_mix_schemes(scheme, path):
    layers = L.Conv2D(4, 1), L.Conv2D(4, 3, name="a"), L.Conv2D(4, 1), L.Flatten()
    model, x = cases.stack((4, 4, 2), *layers, L.Dense(32, name="b"), L.Dense(3))
    report = check(quantized(model, x, rules=[qdq.Rule("[ab]", scheme)]), path, x)
    floats = set() if scheme in INTEGER_SCHEMES else {"a", "b"}
    floats -= {"b"} if scheme == "dynamic-int8" else set()  # Its product is on integers.
    assert {op.split(":")[0] for op in report.float_ops} == floats
    assert report.mismatch_fraction < 0.02


def test_runtime_does_not_quantize_a_float_layer(path):
    layers = FakeQuant(), L.Conv2D(4, 3, name="bare"), FakeQuant()
    model, x = cases.stack((5, 5, 8), *layers)
    model(x, training=True)
    with pytest.raises(qdq.ExportError, match="'bare': Conv"):
        qdq.export(model, path)
    assert check(model, path, x, allow_float=True).mismatch_fraction < 0.002
    assert "QLinearConv" not in optimized_ops(path)


def test_two_quantizers_in_a_row_both_round(path):
    coarse, fine = FakeQuant(initial_range=(-40, 40)), FakeQuant(initial_range=(-2, 2))
    model, x = cases.stack((8,), coarse, fine, Quantized(L.Dense(4)))
    model(x, training=True)
    assert check(model, path, x).mismatch_fraction < 0.02


def test_relu_between_grids_keeps_both(path):
    coarse, fine = FakeQuant(initial_range=(-40, 40)), FakeQuant(initial_range=(0, 2))
    model, x = cases.stack((8,), coarse, L.ReLU(), fine)
    assert check(model, path, x).mismatch_fraction == 0


def test_weights_with_a_zero_point_per_channel_run_in_float(path):
    model, x = cases.stack((4, 4, 2), L.Conv2D(3, 3, name="lopsided"))
    kernel = model.get_layer("lopsided").kernel
    kernel.assign(kernel + np.float32([-0.2, 0, 0.2]))
    q = quantized(model, x, qdq.Scheme(qdq.QuantSpec(per_channel=True), qdq.QuantSpec()))
    assert check(q, path, x, allow_float=True).float_ops == ["lopsided: Conv"]


# Errors


@pytest.mark.parametrize(("scheme", "count"), [("int8", 4), ("weights-int8", 3)])
def test_comparison_by_tensor_finds_a_damaged_kernel(scheme, count, path, monkeypatch):
    layers = [L.Conv2D(6, 3, padding="same", name=name) for name in "abc"]
    model, x = cases.stack((6, 6, 6), *layers)
    cases.damage(monkeypatch, "b", np.flip)
    draft = backend.write(program_of(model, x, scheme), path, Options())
    errors = verify.LayerComparison(draft, [x]).errors
    assert len(errors) == count
    assert [layer for layer, error in errors if error > 1] == ["b"]


@pytest.mark.filterwarnings("ignore:These layers")
def test_opaque_layer_needs_allow_float(path):
    opaque = L.Lambda(tf.sin, output_shape=(4,), name="opaque")
    model, x = cases.stack((4,), L.Dense(4), opaque, L.Dense(2))
    q = quantized(model, x)
    with pytest.raises(qdq.ExportError, match=r"(?s)'opaque': Sin.*allow_float"):
        qdq.export(q, path)
    assert not path.exists()
    assert check(q, path, x, allow_float=True).float_ops == ["opaque: Sin"]


@pytest.mark.filterwarnings("ignore:These layers")
def test_op_that_onnx_lacks_names_its_layer(path):
    model, x = cases.stack((4,), L.Dense(4), L.Lambda(tf.math.lgamma, (4,), name="special"))
    with pytest.raises(qdq.ExportError, match="'special' needs the op Lgamma"):
        qdq.export(quantized(model, x), path, allow_float=True)


def test_four_bit_activations_are_refused(path):
    model, x = zoo.single("dense")
    with pytest.raises(qdq.ExportError, match=r"4-bit activations, which ONNX.*saved_model"):
        qdq.export(quantized(model, x, "w4a4"), path)


def test_missing_extra_says_what_to_install(path, monkeypatch):
    monkeypatch.delitem(sys.modules, backend.__name__)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    model, x = zoo.single("dense")
    with pytest.raises(qdq.ExportError, match=r"pip install onnxruntime"):
        qdq.export(quantized(model, x), path)


def test_export_is_quiet_and_leaves_the_model_unchanged(path, capfd):
    model, x = zoo.single("conv2d_batch_norm")
    q = quantized(model, x)
    before = [*q.get_weights(), q(x)]
    capfd.readouterr()
    check(q, path, x)
    assert capfd.readouterr() == ("", "")
    for old, new in zip(before, [*q.get_weights(), q(x)], strict=True):
        np.testing.assert_array_equal(old, new)
