"""What `verify` says of a file's speed. No test depends on a time."""

import keras
import numpy as np
import pytest
from export_cases import stack, transformer
from keras import layers as L
from target_cases import file_for, targeted

import keras_qdq as qdq
from keras_qdq._export.backend import Contents, Options, backend_for
from keras_qdq._export.program import Program

TARGETS = ["litert", "onnxruntime"]


def two_layers():
    layers = L.Conv2D(4, 3, name="first"), L.BatchNormalization(), L.ReLU()
    return stack((6, 6, 2), *layers, L.Conv2D(4, 3, name="second"))


@pytest.mark.times_float
@pytest.mark.parametrize(("target", "op"), [("litert", "CONV_2D"), ("onnxruntime", "Conv")])
@pytest.mark.filterwarnings("ignore:`predict` may differ", "ignore:The file is up to")
def test_it_times_both_files_and_names_the_layers_on_slow_kernels(target, op, tmp_path):
    model, x = two_layers()
    path = file_for(target, tmp_path)
    report = qdq.export(targeted(model, x, target), path, verify=x)
    assert report.speed.latency_ms > 0 < report.speed.float_latency_ms
    assert report.speed.slow_ops == [] and "times float's" in str(report)
    mixed = targeted(model, x, target, rules=[qdq.Rule("second", "w8a16")])
    report = qdq.export(mixed, path, verify=x)
    assert [entry for entry in report.speed.slow_ops if op in entry] == [f"second: {op}"]
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("make", [two_layers, transformer])
def test_the_float_file_computes_the_float_model(make, target, tmp_path):
    model, x = make()
    program = Program(q := targeted(model, x, target), None, None)
    backend, options = backend_for(program.target), Options(contents=Contents.FLOAT_MODEL)
    run = backend.load(backend.write(program, file_for(target, tmp_path), options))
    qdq.copy_weights(q, model)  # Its batch norm has seen data.
    np.testing.assert_allclose(run([x])[0], model(x), atol=1e-4)


def test_without_a_float_file_it_says_so(tmp_path):
    model, x = two_layers()
    report = qdq.export(targeted(model, x, "litert"), tmp_path / "m.tflite", verify=x)
    assert report.speed.float_latency_ms is None and "float was not timed" in str(report)


@pytest.mark.parametrize("name", ["m.tflite", "m.onnx"])
def test_a_file_that_needs_two_samples_is_kept_with_a_warning(name, tmp_path):
    minus_second = L.Lambda(lambda x: x - keras.ops.take(x, [1], axis=0), output_shape=(4,))
    model, x = stack((4,), L.Dense(4), minus_second)
    q = qdq.quantize_model(model, "weights-int8")
    with pytest.warns(UserWarning, match="not timed, since it fails on one sample alone"):
        report = qdq.export(q, tmp_path / name, verify=x[:8])
    assert report.path.exists() and report.samples == 8 and report.speed is None


def test_weights_that_are_unpacked_on_each_run_are_named(tmp_path):
    model, x = stack((32,), L.Dense(4, name="head"))
    for scheme, slow in (("weights-int8", False), ("weights-int4", True)):
        report = qdq.export(qdq.quantize_model(model, scheme), tmp_path / "m.tflite", verify=x)
        assert ("head: DEQUANTIZE" in report.speed.slow_ops) == slow


@pytest.mark.slow
@pytest.mark.times_float
@pytest.mark.parametrize("target", TARGETS)
def test_a_stream_is_timed_for_one_step(target, tmp_path):
    model = keras.Sequential([keras.Input((5, 3)), L.GRU(4, return_sequences=True)])
    x = np.random.default_rng(0).normal(size=(4, 5, 3)).astype("float32")
    path = file_for(target, tmp_path)
    found = qdq.export(targeted(model, x, target), path, verify=x, streaming=True).speed
    assert found.latency_ms > 0 < found.float_latency_ms


def test_a_microcontroller_is_not_timed_on_this_cpu(tmp_path):
    model, x = two_layers()
    assert qdq.export(targeted(model, x, "micro"), tmp_path / "m.tflite", verify=x).speed is None
