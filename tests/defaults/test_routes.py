"""A model is the same whenever, and by whichever route, it gets its target."""

import checks
import keras
import numpy as np
import pytest
import zoo
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from checks import chain, normal, quantized
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from keras import layers as L
from keras import ops
from tflite_micro.python.tflite_micro import runtime

import keras_qdq as qdq
from keras_qdq._export.litert.flatbuffer import File

pytestmark = pytest.mark.filterwarnings("ignore:.*may differ", "ignore:Rounding ruins")

STEPS = {
    "dense": lambda x: L.Dense(4, "relu")(x),
    "conv": lambda x: L.Conv1D(4, 3, padding="same")(L.BatchNormalization()(x)),
    "sigmoid": lambda x: x * L.Dense(4, "sigmoid")(x),
    "attention": lambda x: L.MultiHeadAttention(1, 4)(x, x, use_causal_mask=True),
    "grouped_query": lambda x: L.GroupQueryAttention(2, 2, 1)(x, x),
    "products": lambda x: ops.matmul(ops.softmax(ops.einsum("btd,bsd->bts", x, x)), x),
    "lstm": lambda x: L.LSTM(4, return_sequences=True)(x),
    "gru": lambda x: L.Bidirectional(L.GRU(2, return_sequences=True))(x),
    "concatenate": lambda x: L.Concatenate()([x, L.Dense(4)(x)])[..., 2:6],
}
TARGETS = ["litert", "micro", "onnxruntime", "tensorrt"]


def routes(model, x, scheme, target, folder):
    """Each gives a calibrated model for `target`."""
    yield quantized(model, x, scheme, target=target)
    qdq.set_target(early := qdq.quantize_model(model, scheme), target)
    qdq.calibrate(early, x, verbose=False)
    yield early
    late = quantized(model, x, scheme, target=TARGETS[TARGETS.index(target) - 1])
    qdq.set_target(late, None)
    late.save_weights(folder / "m.weights.h5")
    loaded = checks.reloaded(late, folder)
    filled, copied = (qdq.quantize_model(model, scheme, target=target) for _ in range(2))
    filled.load_weights(folder / "m.weights.h5")
    qdq.copy_weights(late, copied)
    qdq.set_target(late, target), qdq.set_target(loaded, target)
    yield from (late, loaded, filled, copied)


@pytest.mark.slow
@settings(
    max_examples=4,
    deadline=None,
    derandomize=True,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    steps=st.lists(st.sampled_from(sorted(STEPS)), min_size=2, max_size=2, unique=True),
    length=st.sampled_from([6, 40, 130]),
    scheme=st.sampled_from(["int8", "w4a8", "int8-symmetric"]),
    target=st.sampled_from(TARGETS),
)
def test_all_routes_to_a_target_give_one_model(tmp_path, steps, length, scheme, target):
    keras.utils.set_random_seed(0)
    length = 6 if {"lstm", "gru"} & set(steps) else length  # It matters only to attention.
    y = inputs = keras.Input((length, 4))
    for name in steps:
        y = STEPS[name](y)
    model, x = zoo.randomize(keras.Model(inputs, y)), normal(4, length, 4)
    first, *others = (
        ([q.format for q in checks.fake_quants(m)], m.get_weights(), m(x))
        for m in routes(model, x, scheme, target, tmp_path)
    )
    for formats, *values in others:
        assert formats == first[0]
        checks.assert_same_bits(values, first[1:])


def test_a_late_target_reaches_a_model_around_this_one():
    q = quantized(chain((8,), L.Dense(8), L.Dense(8, "softmax")), x := normal(256, 8))
    outer = keras.Sequential([keras.Input((8,)), q])
    outer.predict_on_batch(x)
    qdq.set_target(q, "micro")
    checks.assert_same_bits(outer.predict_on_batch(x), q(x))


@pytest.mark.parametrize(
    ("name", "target"), [("m.tflite", "litert"), ("m.onnx", "onnxruntime"), ("m.cc", "micro")]
)
def test_without_a_target_the_suffix_names_one(name, target, tmp_path):
    q = quantized(chain((8,), L.Dense(8, "gelu"), L.Dense(4, "softmax")), x := normal(16, 8))
    before, report = q(x), qdq.export(q, tmp_path / name, verify=x)
    assert report.identical_fraction == 1 and f"set_target(model, {target!r})" in str(report)
    checks.assert_same_bits(q(x), before)
    qdq.set_target(q, target)
    targeted = qdq.export(q, tmp_path / name, verify=x)
    assert (targeted.ops, targeted.float_error) == (report.ops, report.float_error)


@pytest.mark.parametrize(
    ("scheme", "loads"),
    [("int8", True), ("weights-int8", False), ("dynamic-int8", False), ("w4a8", False)],
)
def test_a_file_for_litert_is_right_in_micro_or_does_not_load(scheme, loads, tmp_path):
    q = quantized(zoo.randomize(chain((16,), L.Dense(8))), x := normal(4, 16), scheme)
    report = qdq.export(q, tmp_path / "m.tflite", verify=x)
    assert "RANK" not in report.ops
    if not loads:
        with pytest.raises(RuntimeError):
            runtime.Interpreter.from_file(str(report.path))
        return
    micro = runtime.Interpreter.from_file(str(report.path))
    micro.set_input(report.inputs[0].encode(x[:1]), 0)
    micro.invoke()
    (port,) = report.outputs
    np.testing.assert_allclose(port.decode(micro.get_output(0)), q(x[:1]), atol=port.scale * 1.01)


@pytest.mark.parametrize(("scheme", "version"), [("int8", 10), ("dynamic-int4-g32", 14)])
def test_a_runtime_that_would_misread_the_scales_is_too_old_for_the_op(scheme, version, tmp_path):
    q = quantized(chain((32,), L.Dense(8, "relu")), x := normal(4, 32), scheme)
    file = File.read(qdq.export(q, tmp_path / "m.tflite", verify=x).path)
    (dense,) = [op for op in file.graph.operators if file.kind(op) == "FULLY_CONNECTED"]
    assert file.version(dense) == version
    assert bool(dense.builtinOptions.fusedActivationFunction) == (scheme == "int8")
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    Interpreter(str(tmp_path / "m.tflite"), experimental_op_resolver_type=plain).allocate_tensors()
