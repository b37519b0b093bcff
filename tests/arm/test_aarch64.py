"""With a target for ARM, `predict` equals the runtime on emulated 64-bit ARM CPUs."""

import base64
import json
import platform

import checks
import custom_models
import keras
import numpy as np
import pytest
import target_cases
import target_table
import zoo
from keras import layers as L
from sklearn.datasets import load_digits
from target_cases import differences, file_for, targeted

import keras_qdq as qdq
from keras_qdq._export import litert

pytestmark = pytest.mark.filterwarnings("error:`predict` may differ")
LITERT, ONNX = "litert-arm64", "onnxruntime-arm64"


def assert_exact(q, x, target, phones, folder):
    report, y = qdq.export(q, file_for(target, folder)), q(x)
    found = {cpu: differences(q, report, x, lambda _: y, run) for cpu, run in phones.items()}
    assert found == {cpu: {} for cpu in phones}
    return report


@pytest.mark.parametrize(
    ("targets", "scheme"), [([LITERT, ONNX], "int8"), ([LITERT], "w4a8"), ([LITERT], "w8a16")]
)
def test_every_kind(targets, scheme, phones, tmp_path):
    model, x = zoo.side_by_side(target_table.KINDS, samples=16)
    q = targeted(model, x, None, scheme)
    for target in targets:
        qdq.set_target(q, target)
        assert assert_exact(q, x, target, phones, tmp_path).float_ops == []


@pytest.mark.parametrize(("target", "scheme"), [(LITERT, "int8-per-tensor"), (ONNX, "w4a8")])
def test_each_kernel_at_random_scales(target, scheme, phones, tmp_path):
    q = qdq.quantize_model(target_cases.kernels(), scheme, target=target)
    for seed in range(2):
        assert_exact(q, target_cases.at_random_scales(q, seed), target, phones, tmp_path)


def cnn():
    return zoo.convnet(width=32)


def transformer():
    return custom_models.vision_transformer((8, 8, 1), patch=2, width=16, depth=1)


def gru():
    return checks.chain((8, 8, 1), L.Reshape((8, 8)), L.GRU(16), L.Dense(10))


@pytest.mark.parametrize("make", [cnn, transformer, gru])
def test_a_trained_network(make, phones, tmp_path):
    digits = load_digits()
    x, y, model = np.float32(digits.images[..., None] / 16), digits.target, make()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=make is not cnn)
    q = qdq.quantize_model(model)
    q.compile(keras.optimizers.Adam(0.01), loss, metrics=["accuracy"])
    assert q.fit(x, y, epochs=4, verbose=0).history["accuracy"][-1] > 0.5
    for target in (LITERT, ONNX):
        qdq.set_target(q, target)
        assert_exact(q, x[:200], target, phones, tmp_path)


def built_in_convolution(shape=(5, 5, 32), padding="valid"):
    model = zoo.randomize(checks.chain(shape, L.Conv2D(64, 3, padding=padding)))
    return model, checks.normal(32, *(size or 1 for size in shape))


@pytest.mark.parametrize("scheme", ["w4a8", "w8a16"])
def test_the_file_is_that_for_x86_and_its_results_are_not(scheme, phones, tmp_path):
    model, x = built_in_convolution()
    q = targeted(model, x, LITERT, scheme)
    report = assert_exact(q, x, LITERT, phones, tmp_path)
    assert differences(q, report, x, q)
    qdq.set_target(q, "litert")
    assert qdq.export(q, tmp_path / "x86.tflite").path.read_bytes() == report.path.read_bytes()


@pytest.mark.parametrize(
    ("shape", "padding"), [((3, 3, 32), "valid"), ((1, 1, 32), "same"), ((None, None, 32), "same")]
)
def test_a_packed_convolution_with_one_position(shape, padding, phones, tmp_path):
    """Only a batch of one sample would reach the kernel for a single column."""
    model, x = built_in_convolution(shape, padding)
    q = targeted(model, x, LITERT, "w4a8")
    report = qdq.export(q, tmp_path / "m.tflite")
    found = [target_cases.run_file(report, [row[None]], phones["a76"])[0] for row in x]
    assert np.array_equal(np.concatenate(found), q(x))


@pytest.mark.parametrize("case", target_cases.AT_EXTREME_SCALES)
def test_kernels_that_depend_on_the_build_are_avoided(case, phones, tmp_path):
    target, q, x, _ = target_cases.AT_EXTREME_SCALES[case]()
    qdq.set_target(q, target := f"{target}-arm64")
    assert_exact(q, x, target, phones, tmp_path)


@pytest.mark.parametrize("target", ["litert", LITERT])
def test_verify_on_an_arm_machine_takes_its_arithmetic(target, phones, tmp_path, monkeypatch):
    def load(draft, saves_memory=False):
        return lambda inputs: target_cases.run_file(draft, inputs, phones["a76"])

    model, x = built_in_convolution()
    q = targeted(model, x, target, "w8a16")
    monkeypatch.setattr(litert, "load", load)
    with pytest.raises(qdq.ExportError, match="outputs differ"):
        qdq.export(q, tmp_path / "m.tflite", verify=x)
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    report = qdq.export(q, tmp_path / "m.tflite", verify=x)
    assert (report.identical_fraction, report.verified_target, report.cpu) == (1, LITERT, "ARM64")


@pytest.mark.parametrize(("target", "scheme"), [(LITERT, "w8a16"), (ONNX, "int8")])
def test_golden_values_are_those_of_the_phone(target, scheme, phones, tmp_path):
    model, x = built_in_convolution()
    q = targeted(model, x, target, scheme)
    report = qdq.export(q, file_for(target, tmp_path), verify=x, golden=True)
    for run in json.loads(report.golden_path.read_text())["runs"]:
        ((tensor,), (result,)) = run["inputs"], run["outputs"]
        given = np.frombuffer(base64.b64decode(tensor["base64"]), tensor["dtype"])
        (y,) = phones["a53"](report, [given.reshape(tensor["shape"])])
        assert y.tobytes() == base64.b64decode(result["base64"])
