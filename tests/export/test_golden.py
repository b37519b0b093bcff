"""Golden inputs and outputs beside a file. tests/arm runs them on an emulated phone."""

import base64
import hashlib
import json

import checks
import export_cases
import keras
import numpy as np
import pytest
import recurrent_cases
import target_cases
import zoo
from keras import layers as L
from target_cases import file_for, targeted

import keras_qdq as qdq


def runs_of(report):
    def array(tensor):
        data = base64.b64decode(tensor["base64"])
        return np.frombuffer(data, tensor["dtype"]).reshape(tensor["shape"])

    golden = json.loads(report.golden_path.read_text())
    assert golden["sha256"] == hashlib.sha256(report.path.read_bytes()).hexdigest()
    assert (golden["target"], golden["why_not_exact"]) == (report.target, None)
    return [[list(map(array, run[side])) for side in run] for run in golden["runs"]]


def assert_runtime_agrees(report):
    for inputs, outputs in (runs := runs_of(report)):
        reals = [port.decode(x) for port, x in zip(report.inputs, inputs, strict=True)]
        expected = [port.decode(y) for port, y in zip(report.outputs, outputs, strict=True)]
        checks.assert_same_bits(target_cases.run_file(report, reals), expected)
    assert len({inputs[0].tobytes() for inputs, _ in runs}) == 3
    return runs


@pytest.mark.parametrize("target", ["litert", "onnxruntime", "micro"])
def test_the_runtime_gives_the_golden_outputs(target, tmp_path):
    q = targeted(*export_cases.two_heads(), target)
    report = qdq.export(q, path := file_for(target, tmp_path), golden=True)
    assert sorted(tmp_path.iterdir()) == [path, path.with_name(f"{path.name}.golden.json")]
    assert_runtime_agrees(report)


@pytest.mark.parametrize("target", ["litert", "onnxruntime"])
def test_inputs_span_the_range_that_the_model_was_made_for(target, tmp_path):
    features, ids = keras.Input((50, 2)), keras.Input((None,), dtype="int32")
    normalized = L.Normalization(mean=[1000, -5], variance=[400, 0.01])(features)
    model = keras.Model([features, ids], [L.Dense(3)(normalized), L.Embedding(500, 4)(ids)])
    x = [checks.normal(16, 50, 2) * np.float32([20, 0.1]) + np.float32([1000, -5])]
    q = targeted(model, [*x, np.zeros((16, 3), "int32")], target)
    runs = assert_runtime_agrees(qdq.export(q, file_for(target, tmp_path), golden=True))
    values, tokens = (
        np.concatenate(own) for own in zip(*(inputs for inputs, _ in runs), strict=True)
    )
    assert (np.abs(values - [1000, -5]).max((0, 1)) < [100, 0.5]).all()
    assert (values.std((0, 1)) > [20, 0.1]).all()
    assert 0 <= tokens.min() < 50 and 450 < tokens.max() < 500


@pytest.mark.parametrize("name", ["m.tflite", "m.onnx", "m.cc"])
@pytest.mark.parametrize(("shift", "last"), [(0, 6), (3, 1)])
def test_ids_fit_each_table_that_reads_them(shift, last, name, tmp_path):
    ids = keras.Input((2, 20), dtype="int32")
    rows = [
        L.Embedding(100, 4)(ids[:, 0]),
        L.Embedding(7, 4)(ids[:, 1] + shift if shift else ids[:, 1]),
    ]
    q = targeted(keras.Model(ids, L.Add()(rows)), x := np.ones((4, 2, 20), "int32"), None)
    report = qdq.export(q, tmp_path / name, verify=x, golden=True, allow_float=True)
    if report.golden_path:
        assert max(inputs[0].max() for inputs, _ in assert_runtime_agrees(report)) == last
    else:
        assert "M_GOLDEN_COUNT 3" in (tmp_path / "m.h").read_text()


def test_a_free_size_is_the_first_usual_one_that_the_model_takes(tmp_path):
    x = keras.Input((None, 4))
    positions = L.Embedding(16, 4)(keras.ops.cumsum(keras.ops.ones_like(x[..., 0], "int32"), 1) - 1)
    q = targeted(keras.Model(x, x + positions), checks.normal(4, 10, 4), None)
    report = qdq.export(q, tmp_path / "m.tflite", golden=True, allow_float=True)
    assert json.loads(report.golden_path.read_text())["runs"][0]["inputs"][0]["shape"] == [1, 16, 4]


@pytest.mark.slow
def test_the_runs_of_a_stream_are_steps_in_a_row(tmp_path):
    q = targeted(*recurrent_cases.single("lstm"), "litert")
    report = qdq.export(q, tmp_path / "m.tflite", streaming=True, golden=True)
    (first, results), (second, _), _ = assert_runtime_agrees(report)
    checks.assert_same_bits(first[1:], [state.initial for state in report.states])
    checks.assert_same_bits(second[1:], results[1:])


def test_none_is_written_unless_asked_for_and_a_saved_model_has_none(tmp_path):
    model, x = zoo.single("dense")
    q = targeted(model, x, None)
    with pytest.raises(ValueError, match="`golden` is an option of LiteRT and ONNX files"):
        qdq.export(q, tmp_path / "folder", format="saved_model", golden=True)
    report = qdq.export(q, tmp_path / "m.tflite", verify=x)
    assert report.golden_path is None and list(tmp_path.iterdir()) == [report.path]
