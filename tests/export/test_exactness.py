"""With a target, `predict` equals the real runtime in every output."""

import checks
import custom_models
import export_cases
import keras
import numpy as np
import pytest
import target_cases
import target_table
import tensorflow as tf
import zoo
from keras import layers as L
from keras import ops
from target_cases import assert_exact, file_for, targeted
from target_table import kinds_that_are

import keras_qdq as qdq
from keras_qdq._export import verify
from keras_qdq.ops._library import stock_ops

pytestmark = pytest.mark.filterwarnings("error:`predict` may differ")

EXACT_TARGETS = ["micro", "litert", "onnxruntime"]
TABLES = ["gelu", "elu", "selu", "mish", "softplus", "softsign"]


@pytest.mark.parametrize("column", target_table.COLUMNS)
def test_the_table_has_every_kind_once(column):
    cells = ["exact", "NPU", "CPU", "refused"]
    listed = [kind for cell in cells for kind in kinds_that_are(cell, column)]
    assert sorted(listed) == sorted(target_table.KINDS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("targets", "scheme"),
    [
        (EXACT_TARGETS, "int8"),
        (["litert"], "int8-symmetric"),
        (["litert", "micro"], "w4a8"),
        (["litert"], "w8a16"),
        (["micro"], "w8a16"),
    ],
)
def test_the_kinds_that_are_exact(targets, scheme, tmp_path):
    """An eager call spares tracing. The test at random scales covers the traced kernels."""
    columns = ["micro at 16 bits"] if (targets, scheme) == (["micro"], "w8a16") else targets
    (kinds,) = {tuple(kinds_that_are("exact", column)) for column in columns}
    assert len(kinds) >= 80
    model, x = zoo.side_by_side(kinds, samples=32)
    q = targeted(model, x, None, scheme)
    for target in targets:
        qdq.set_target(q, target)
        assert assert_exact(q, x, target, tmp_path, predict=q).float_ops == []


@pytest.mark.slow
def test_the_kinds_on_the_npu_and_beside_it(tmp_path):
    def cpu_ops(model, x):
        q = targeted(model, x, "ethos-u")
        return assert_exact(q, x, "ethos-u", tmp_path, predict=q).npu.cpu_ops

    assert cpu_ops(*zoo.side_by_side(kinds_that_are("NPU", "ethos-u"), samples=32)) == []
    assert all(cpu_ops(*zoo.single(kind)) for kind in kinds_that_are("CPU", "ethos-u"))


def test_the_kinds_that_are_refused_name_the_cure():
    kinds = kinds_that_are("refused", "micro at 16 bits")
    assert len(kinds) >= 10
    for kind in kinds:
        with pytest.raises(ValueError, match=r"(?s)(Layer |\n  )'\w.*Rule\(name, 'int8'\)"):
            qdq.quantize_model(zoo.single(kind)[0], "w8a16", target="micro")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "scheme", "skipped"),
    [
        ("micro", "int8", []),
        ("micro", "int8-per-tensor", []),
        ("micro", "w8a16", [*TABLES, "bilinear", "bilinear_odd"]),
        ("litert", "int8", []),
        ("litert", "w4a8", []),
        ("litert", "w8a16", []),
        ("onnxruntime", "w4a8", []),
        ("onnxruntime", "int8-symmetric", []),
    ],
)
def test_each_kernel_at_random_scales(target, scheme, skipped, tmp_path, monkeypatch):
    monkeypatch.setattr(verify, "_MOST_EAGER_BATCHES", 0)  # The graph's optimizers move no bit.
    q = qdq.quantize_model(target_cases.kernels(skipped), scheme, target=target)
    for seed in range(3):
        assert_exact(q, target_cases.at_random_scales(q, seed), target, tmp_path)


@pytest.mark.parametrize("case", target_cases.AT_EXTREME_SCALES)
def test_kernels_that_depend_on_the_build_are_avoided(case, tmp_path):
    target, q, x, op = target_cases.AT_EXTREME_SCALES[case]()
    report = assert_exact(q, x, target, tmp_path, predict=q)
    assert op in report.ops and report.float_ops == []


@pytest.mark.parametrize(("target", "scheme"), [("litert", "w8a16"), ("onnxruntime", "int8")])
def test_a_target_for_arm_verifies_in_the_arithmetic_of_x86(target, scheme, tmp_path):
    model, x = export_cases.stack((5, 5, 8), L.Conv2D(16, 3))
    q = targeted(model, x, f"{target}-arm64", scheme)
    before, report = q(x), qdq.export(q, file_for(target, tmp_path), verify=x)
    assert (report.identical_fraction, report.verified_target, report.cpu) == (1, target, "x86-64")
    assert report.target == f"{target}-arm64" and f"'{target}-arm64' was not run" in str(report)
    checks.assert_same_bits(checks.reloaded(q, tmp_path)(x), before)


def unet():
    return zoo.randomize(custom_models.unet((16, 16, 3))), checks.normal(16, 16, 16, 3)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["int8", "w4a8", "w8a16"])
@pytest.mark.parametrize("make", [export_cases.mobilenet, unet])
def test_classifiers_and_unets_in_micro(make, scheme, tmp_path):
    model, x = make()
    assert_exact(targeted(model, x, "micro", scheme), x, "micro", tmp_path)


def mobilenet_v3():
    image = keras.Input((32, 32, 3), dtype="uint8")
    x = L.Conv2D(16, 3, 2, "same", activation="hard_swish")(L.Rescaling(1 / 255)(image))
    y = L.BatchNormalization()(L.DepthwiseConv2D(5, padding="same")(L.Conv2D(48, 1)(x)))
    y = L.Activation("hard_swish")(y)
    gate = L.Conv2D(12, 1, activation="relu")(L.GlobalAveragePooling2D(keepdims=True)(y))
    y = L.Multiply()([y, L.Conv2D(48, 1, activation="hard_sigmoid")(gate)])
    x = L.GlobalAveragePooling2D()(L.Add()([x, L.Conv2D(16, 1)(y)]))
    pixels = np.random.default_rng(0).integers(0, 256, (16, 32, 32, 3), "uint8")
    return zoo.randomize(keras.Model(image, L.Dense(10, "softmax")(x))), pixels


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["int8", "w4a8", "w8a16"])
@pytest.mark.parametrize("make", [mobilenet_v3, unet])
def test_mobilenet_v3_and_a_unet_are_wholly_on_the_npu(make, scheme, tmp_path):
    model, x = make()
    npu = assert_exact(targeted(model, x, "ethos-u", scheme), x, "ethos-u", tmp_path).npu
    assert npu.cpu_ops == [] and min(npu.cycles, npu.sram_bytes, npu.flash_bytes) > 0


@pytest.mark.slow
@pytest.mark.parametrize("target", EXACT_TARGETS)
def test_a_trained_model_in_every_way_of_running(target, tmp_path):
    inputs, x = keras.Input((6, 6, 2)), checks.normal(64, 6, 6, 2)
    y = L.AveragePooling2D(2)(zoo.conv_bn(inputs, L.Conv2D(2, 3, padding="same")) + inputs)
    model = keras.Model(
        inputs, L.Dense(10, "softmax")(L.GlobalAveragePooling2D()(y * keras.ops.tanh(y)))
    )
    q = qdq.quantize_model(model, target=target)
    q.compile("adam", "sparse_categorical_crossentropy", run_eagerly=True)
    q.fit(x, np.arange(64) % 10, verbose=0)
    report, portable = qdq.export(q, file_for(target, tmp_path), verify=x), stock_ops()(q)
    assert (report.mismatch_fraction, report.first_mismatch) == (0, None)
    q.compile(jit_compile=True)
    loaded = checks.reloaded(q, tmp_path)
    loaded.compile(jit_compile=False)
    for predict in (q, portable, q.predict_on_batch, loaded.predict_on_batch):
        assert target_cases.differences(q, report, x, predict) == {}


@pytest.mark.parametrize("target", EXACT_TARGETS)
def test_sums_past_the_whole_numbers_of_float32(target, tmp_path):
    model = keras.Sequential([keras.Input((8192,)), L.Dense(64)])
    rng = np.random.default_rng(0)
    kernel, x = rng.uniform(0.9, 1, (8192, 64)), np.float32(rng.uniform(0.9, 1, (64, 8192)))
    model.set_weights([kernel, -x.mean(0) @ kernel])  # The bias leaves only the sums' last bits.
    assert_exact(targeted(model, x, target), x, target, tmp_path)


@pytest.mark.parametrize("target", ["micro", "litert"])
def test_a_file_rounds_float_inputs_as_predict_does(target, tmp_path):
    inputs = keras.Input((500,))
    model = keras.Model(inputs, [L.Dense(4)(inputs[:, :200]), L.Dense(4)(inputs[:, 200:] * 2)])
    q = targeted(model, x := checks.normal(200, 500), target, "w8a16")
    report = assert_exact(q, x, target, tmp_path)
    assert report.inputs[0].dtype == "float32" and report.float_ops == []


@pytest.mark.slow
@pytest.mark.parametrize("target", EXACT_TARGETS)
def test_scales_are_powers_of_two_after_training(target, tmp_path):
    scheme = qdq.Scheme(
        qdq.QuantSpec(8, symmetric=True, narrow_range=True, per_channel=True, power_of_two=True),
        qdq.QuantSpec(8, symmetric=True, learn_range=True, power_of_two=True),
    )
    model, x = export_cases.mobilenet()
    q = qdq.quantize_model(model, scheme, target=target)
    q.compile(keras.optimizers.Adam(0.01), "mse", run_eagerly=True)
    q.fit(x, np.zeros((32, 10)), batch_size=16, verbose=0)
    report = assert_exact(q, x, target, tmp_path)
    scales = target_cases.scales_in(report.path)
    assert len(scales) > 100 and set(np.frexp(scales)[0]) == {0.5}


@pytest.mark.parametrize(("target", "scheme"), [("micro", "int8-symmetric"), ("litert", "w8a16")])
def test_a_product_of_tensors_multiplies_its_scales_in_float64(target, scheme, tmp_path):
    """The range of a square puts the multiplier at a tie, which float32 would tip."""
    inputs, x = keras.Input((8, 1)), checks.normal(64, 8, 1)
    squares = [ops.einsum("bti,bsi->bts", y, y) for y in (L.Dense(1)(inputs) for _ in range(16))]
    q = targeted(keras.Model(inputs, squares), x, target, scheme)
    assert_exact(q, x, target, tmp_path, predict=q)


def test_a_dense_layer_with_one_scale_multiplies_its_scales_in_float64(tmp_path):
    x, model = checks.normal(256, 1), checks.chain((1,), L.Dense(1, kernel_initializer="ones"))
    q = targeted(model, x, "micro", "w8a16")
    source, output = (np.float32(own.scale) for own in checks.fake_quants(q))
    weights = np.linspace(0.5, 0.9, 100_000, dtype="float32")
    scales = weights / np.float32(127)
    narrow, wide = (  # The kernel keeps 15 bits of the multiplier.
        np.floor(np.frexp(np.float64(unit) / output)[0] * 2**15 + 0.5)
        for unit in (source * scales, np.float64(source) * scales)
    )
    q.layers[-1].layer.kernel.assign(weights[narrow != wide][:1, None])
    assert_exact(q, x, "micro", tmp_path, predict=q)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_traced_model_folds_its_gains_to_the_bits_that_export_has(jit_compile):
    """Left to themselves, Grappler and XLA reorder `kernel * gain * constant`."""
    layers = L.Rescaling(1 / 255), L.Dense(64), L.BatchNormalization(), L.Rescaling(0.37)
    model = zoo.randomize(checks.chain((4,), *layers, dtype="uint8"))
    q = targeted(model, np.uint8([[0, 9, 99, 255]] * 2), "litert")
    steps = [layer.step() for layer in q.layers if isinstance(layer, qdq.layers.Quantized)]

    def folded():
        found = [step.folded() for step in steps if hasattr(step, "folded")]
        return [(own.kernel, own.bias, own.scale) for own in found]

    checks.assert_same_bits(tf.function(folded, jit_compile=jit_compile)(), folded())
