"""Giving a model a target: what is refused, what stays as it was, and what `verify` says."""

import importlib.util

import checks
import export_cases
import keras
import numpy as np
import pytest
import tensorflow as tf
import zoo
from export_cases import stack
from keras import layers as L
from target_cases import assert_exact, differences, targeted

import keras_qdq as qdq
from keras_qdq._targets import get_target
from keras_qdq._targets.litert.kernels.xnnpack import XnnpackKernels
from keras_qdq.layers import FakeQuant, Quantized


def mlp():
    return stack((16,), L.Dense(32, "relu", name="hidden"), L.Dense(32, "tanh", name="head"))


def one(layer, shape=(4,), dtype=None):
    return keras.Sequential([keras.Input(shape, dtype=dtype, name="x"), layer])


def pool():
    return one(L.GlobalAveragePooling2D(name="pool"), (240, 320, 1))


@pytest.mark.parametrize(
    ("make", "scheme", "target", "message"),
    [
        (mlp, "int8", "cortex", "`target` must be .*'micro'"),
        (mlp, "weights-int8", "micro", "'hidden' has integer weights and float .* Use 'int8'"),
        (mlp, "dynamic-int8", "micro", "'hidden' has .* Use .*'int8'"),
        (mlp, "dynamic-int8", "tensorrt", "'hidden' has dynamic ranges"),
        (mlp, "w4a4", "litert", "'hidden' has 4-bit activations.* 'w4a8'"),
        (mlp, "w8a16", "tensorrt", "'hidden' has 16-bit activations, which TensorRT"),
        (mlp, qdq.Scheme(qdq.QuantSpec(), qdq.QuantSpec()), "micro", "'hidden' .* zero point"),
        (lambda: [one(L.Dense(2), (3, None, 4))], "int8", "micro", "'x' has the shape .* a size"),
        (lambda: [one(L.Conv1D(2, 3), (None, 4))], "int8", "micro", "'x' has the shape .* a size"),
        (lambda: [one(L.Embedding(9, 2), dtype="int64")], "int8", "micro", "'x' .* int64"),
        (lambda: [one(L.Dense(2, dtype="float16"))], "int8", "litert", "mixed_float16"),
        (lambda: [one(L.Softmax(name="s"), (5000,))], "int8", "micro", "'s' has a softmax of 5000"),
        (
            lambda: [one(L.Resizing(2, 2, "bicubic", name="r"), (None, None, 1))],
            "int8",
            "litert",
            "'r' needs",
        ),
        (lambda: [pool()], "w8a16", "litert", "'pool' adds up 76,800 values.* two steps"),
        (lambda: [one(L.ZeroPadding1D(name="p"), (2, 2), "uint8")], "int8", "micro", "reads uint8"),
    ],
)
def test_what_a_target_lacks_is_refused_before_training(make, scheme, target, message):
    with pytest.raises(ValueError, match=message):
        qdq.quantize_model(make()[0], scheme, target=target)


def test_the_cure_for_a_table_at_16_bits_works(tmp_path):
    model, x = stack((8,), L.Dense(8), L.Activation("gelu", name="gelu"), L.Dense(3))
    q = targeted(model, x, "micro", "w8a16", rules=[qdq.Rule("gelu", "int8")])
    assert assert_exact(q, x, "micro", tmp_path).float_ops == []


def test_a_layer_that_a_rule_keeps_in_float_is_named_and_runs(tmp_path):
    model, x = mlp()
    with pytest.warns(UserWarning, match=r"(?s)may differ from TFLite Micro.*'head': it computes"):
        q = targeted(model, x, "micro", rules=[qdq.Rule("head", None)])
    assert qdq.export(q, tmp_path / "m.tflite", verify=x).max_error_steps < 0.01


def test_a_float_op_is_foretold_and_a_rule_allows_it(tmp_path):
    inputs, x = keras.Input((4,)), checks.normal(64, 4)
    model = keras.Model(inputs, L.Dense(1)(inputs) / L.Dense(1, "sigmoid")(inputs))
    with pytest.warns(
        UserWarning, match=r"(?s)'true_divide': [A-Z_2, ]*DIV.*will need `allow_float=True`"
    ):
        qdq.quantize_model(model, target="litert")
    with pytest.warns(UserWarning, match="may differ"):
        q = targeted(model, x, "micro", rules=[qdq.Rule("true_divide", None)])
    assert "true_divide: DIV" in assert_exact(q, x, "micro", tmp_path).float_ops


def test_ranges_that_overflow_a_kernel_are_named(tmp_path):
    a, b, x = keras.Input((4,)), keras.Input((4,)), checks.normal(16, 4)
    for model, data, message in [
        (one(L.Softmax(name="s")), x * 1e5, "'s' has logits of up to"),
        (keras.Model([a, b], L.Subtract(name="d")([a, b])), [x + 1e4, x + 1e4 + 0.01], "'d' has a"),
    ]:
        q = targeted(model, data, "litert", "w8a16")
        with pytest.raises(qdq.ExportError, match=message):
            qdq.export(q, tmp_path / "m.tflite")
        qdq.set_target(q, None)
        with pytest.raises(qdq.ExportError, match=message):
            qdq.export(q, tmp_path / "m.tflite")


def test_training_and_its_gradients_are_those_without_a_target():
    model, x = export_cases.convnet()
    results = []
    for target in (None, "micro"):
        q = qdq.quantize_model(model, "w4a8", target=target)
        q.compile("sgd", "sparse_categorical_crossentropy", run_eagerly=True)
        q.fit(x, np.arange(64) % 10, shuffle=False, verbose=0)
        results.append(q.get_weights())
    checks.assert_same_bits(*results)


@pytest.mark.parametrize("kind", ["conv2d_batch_norm", "attention", "dense_swish", "add_three"])
def test_gradients_flow_through_inference(kind):
    def gradients():
        with tf.GradientTape() as tape:
            tape.watch(inputs := tf.constant(x))
            loss = tf.reduce_sum(tf.square(q(inputs, training=False)))
        found = tape.gradient(loss, [inputs, *q.trainable_weights])
        return np.concatenate(list(map(np.ravel, found)))

    model, x = zoo.single(kind)
    q = export_cases.quantized(model, np.concatenate([x, 1.5 * x]))  # None is at a range's end.
    simulated = gradients()
    qdq.set_target(q, "litert")
    assert np.linalg.norm(gradients() - simulated) < 0.01 * np.linalg.norm(simulated)


def test_until_it_rounds_the_model_is_its_source():
    model, x = export_cases.convnet()
    q = qdq.quantize_model(model, target="litert")
    assert not np.any(checks.ranges(q)[0]) and checks.snr(q, model, x) > 30  # Weights are rounded.
    qdq.calibrate(q, x, verbose=False)
    checks.assert_same_function(q, model, x)


def test_evaluate_sees_the_targets_integers():
    model, x = mlp()
    q = targeted(model, x, "micro")
    q.compile(loss="mae", metrics=["mae"])
    assert q.evaluate(x, q.predict(x, verbose=0), verbose=0) == [0, 0]


def test_set_target_reaches_models_that_have_predicted_and_is_saved(tmp_path):
    model, x = stack((16,), L.Dense(512, "leaky_relu"))
    q = export_cases.quantized(model, x)
    outer = keras.Model(inputs := keras.Input((16,)), q(inputs))
    before, _ = q.predict_on_batch(x), outer.predict_on_batch(x)
    qdq.set_target(q, "micro")
    report = assert_exact(q, x, "micro", tmp_path)
    assert differences(outer, report, x) == {}
    assert np.any(q.predict_on_batch(x) != before)
    assert differences(checks.reloaded(q, tmp_path), report, x) == {}
    qdq.set_target(q, None)
    checks.assert_same_bits(q.predict_on_batch(x), before)


def test_a_hand_built_model_takes_a_target(tmp_path):
    layers = [FakeQuant(), Quantized(L.Conv2D(8, 3, activation="tanh")), L.MaxPooling2D()]
    q, x = stack((8, 8, 2), *layers, L.Flatten(), FakeQuant(16, symmetric=True))
    qdq.set_target(q, "micro")
    qdq.calibrate(q, x, verbose=False)
    assert_exact(q, x, "micro", tmp_path)


def test_a_refused_target_leaves_the_model_as_it_was(tmp_path):
    q, x = stack((4,), FakeQuant(), L.Dense(2, name="bare"), FakeQuant())
    with pytest.raises(ValueError, match=r"(?s)'bare': no Quantized wraps it.*Wrap it"):
        qdq.set_target(q, "micro")
    q(x, training=True)
    assert qdq.export(q, tmp_path / "m.onnx", allow_float=True).runtime == "ONNX Runtime"
    with pytest.raises(ValueError, match="has no quantizers"):
        qdq.set_target(one(L.Dense(2)), "micro")


def test_export_writes_only_for_the_target(tmp_path):
    q = targeted(*mlp(), "litert")
    with pytest.raises(qdq.ExportError, match=r"target 'litert'.* a \.tflite file"):
        qdq.export(q, tmp_path / "m.onnx")
    with pytest.raises(qdq.ExportError, match="C source is for the targets 'micro'"):
        qdq.export(q, tmp_path / "m.cc")
    with pytest.raises(ValueError, match="`accelerator` is an option of the target 'ethos-u'"):
        qdq.export(q, tmp_path / "m.tflite", accelerator="ethos-u55-64")
    assert not list(tmp_path.iterdir())


def test_verify_names_the_first_layer_that_differs_by_one_step(tmp_path, monkeypatch):
    class SlightlyOff(XnnpackKernels):
        def linear(self, *args):
            multiplier = super().linear(*args)
            return multiplier._replace(factor=multiplier.factor * 1.0002)

    (model, _), x = mlp(), checks.normal(256, 16)
    q = targeted(model, x, "litert")
    monkeypatch.setitem(vars(get_target("litert")), "kernels", SlightlyOff())
    with pytest.raises(qdq.ExportError, match=r"outputs differ .* first layer .* is 'hidden'"):
        qdq.export(q, tmp_path / "m.tflite", verify=x)
    assert not list(tmp_path.iterdir())


def test_tensorrt_gets_no_zero_points(tmp_path):
    q = targeted(*mlp(), "tensorrt")
    assert not any(quantizer.zero_point.numpy() for quantizer in checks.fake_quants(q))
    assert qdq.export(q, tmp_path / "m.onnx", verify=mlp()[1]).first_mismatch is None


def test_pixels_go_in_as_they_are_and_a_pure_rescaling_is_folded(tmp_path):
    model, x = zoo.single("pixels")
    q = targeted(model, x, "micro")
    checks.assert_same_function(q, model, x)
    report = assert_exact(q, x, "micro", tmp_path)
    assert str(report.inputs[0]) == "'x', uint8[1, 8, 8, 4], scale 1, zero point 0"
    assert report.ops == {"QUANTIZE": 1, "CONV_2D": 1} and checks.snr(q, model, x) > 35


def test_pixels_may_be_resized_first(tmp_path):
    layers = [L.Resizing(5, 5), L.Rescaling(1 / 255), L.Conv2D(4, 3)]
    model = keras.Sequential([keras.Input((8, 8, 4), dtype="uint8"), *layers])
    q = targeted(model, x := zoo.single("pixels")[1], "micro")
    assert assert_exact(q, x, "micro", tmp_path).float_ops == [] and checks.snr(q, model, x) > 35


def test_weights_move_between_models_with_and_without_a_target():
    model, x = zoo.single("pixels")
    plain, q = (
        export_cases.quantized(model, x),
        qdq.quantize_model(zoo.single("pixels")[0], target="litert"),
    )
    qdq.copy_weights(plain, q)
    checks.assert_same_function(q, model, x)
    qdq.copy_weights(q, rounded := zoo.single("pixels")[0], rounded=True)
    assert checks.snr(rounded, model, x) > 35


def test_one_scale_per_kernel_makes_the_arena_smaller(tmp_path):
    model, x = stack((16,), L.Dense(256))
    per_channel, per_tensor = (
        assert_exact(targeted(model, x, "micro", scheme), x, "micro", tmp_path)
        for scheme in ("int8", "int8-per-tensor")
    )
    assert per_tensor.arena_bytes <= per_channel.arena_bytes - 256 * 8


@pytest.fixture
def without(monkeypatch):
    def hide(package):
        find = importlib.util.find_spec
        monkeypatch.setattr(
            importlib.util, "find_spec", lambda n, *a: None if n == package else find(n, *a)
        )

    return hide


def test_without_micro_it_says_what_stood_in(without, tmp_path):
    q = targeted(*mlp(), "micro")
    without("tflite_micro")
    with pytest.warns(UserWarning, match="pip install tflite-micro"):
        report = qdq.export(q, tmp_path / "m.tflite", verify=mlp()[1])
        with pytest.raises(qdq.ExportError, match="pip install tflite-micro"):
            qdq.export(q, tmp_path / "m.cc")
    assert "standing in for TFLite Micro" in str(report) and report.arena_bytes is None


def test_without_vela_it_says_what_to_install(without, tmp_path):
    without("ethosu")
    with pytest.warns(UserWarning, match="pip install ethos-u-vela"):
        assert qdq.export(targeted(*mlp(), "ethos-u"), tmp_path / "m.tflite").npu is None


def test_a_dense_layer_behind_a_table_runs_eagerly():
    model = one(L.Embedding(9, 4), dtype="int32")
    model.add(L.Dense(2))
    q = targeted(model, ids := np.arange(8, dtype="int32").reshape(2, 4), "litert")
    np.testing.assert_array_equal(q(ids), q.predict(ids, verbose=0))


@pytest.mark.filterwarnings("ignore:`predict` may differ", "ignore:.*would run in float")
@pytest.mark.parametrize("target", [None, "litert", "onnxruntime"])
@pytest.mark.parametrize("kind", ["average", "join", "pad"])
def test_values_that_a_float_layer_has_taken_off_their_grid_are_rounded_anew(kind, target):
    x, inputs = checks.normal(16, 8, 4), keras.Input((8, 4))
    small = L.Dense(4)(inputs)
    y = {
        "average": lambda: L.AveragePooling1D(2, name="kept")(small),
        "join": lambda: L.Concatenate(name="kept")([small, L.Rescaling(20)(inputs)]),
        "pad": lambda: keras.ops.pad(small, [(0, 0), (0, 0), (0, 1)], constant_values=20),
    }[kind]()
    model = keras.Model(inputs, L.Dense(3, name="reader")(L.Activation("gelu")(y)))
    q = targeted(model, x, target, rules=[qdq.Rule("pad*" if kind == "pad" else "kept", None)])
    assert sum(isinstance(layer, FakeQuant) for layer in q.layers) == 2
    assert checks.snr(q, model, x) > 30
