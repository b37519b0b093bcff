"""What `export` promises in every format, tried on LiteRT."""

import checks
import numpy as np
import pytest
import zoo

import keras_qdq as qdq
from keras_qdq._export import litert
from keras_qdq._export.litert.flatbuffer import File

X = np.random.default_rng(0).normal(size=(40, 8, 8, 1)).astype("float32")


@pytest.fixture
def q():
    return checks.quantized(zoo.randomize(zoo.convnet()), X)


@pytest.fixture
def damage(monkeypatch):
    """Makes `export` write a file in which one tensor has been tampered with."""

    def install(name, tamper):
        def write(program, path, options):
            trained = litert.writing.write(program, path, options)
            file = File.read(path)
            tamper(file, next(t for t in file.tensors if t.name.decode().startswith(name)))
            path.write_bytes(file.to_bytes())
            return trained

        monkeypatch.setattr(litert, "write", write)

    return install


@pytest.mark.parametrize("name", ["depthwise:output", "depthwise:kernel#", "depthwise:kernel/bias"])
@pytest.mark.parametrize("field", ["scale", "zeroPoint"])
def test_the_audit_catches_one_damaged_number_and_the_old_file_stays(
    q, damage, name, field, tmp_path
):
    def tamper(file, tensor):
        values = getattr(tensor.quantization, field).copy()
        values[-1] = np.nextafter(values[-1], np.float32(9)) if field == "scale" else values[-1] + 1
        setattr(tensor.quantization, field, values)

    path = tmp_path / "model.tflite"
    path.write_bytes(b"earlier")
    damage(name, tamper)
    with pytest.raises(qdq.ExportError, match="for layer 'depthwise' than training had"):
        qdq.export(q, path)
    assert path.read_bytes() == b"earlier" and list(tmp_path.iterdir()) == [path]


def test_verify_names_the_first_layer_that_differs(q, damage, tmp_path):
    def tamper(file, tensor):
        buffer = file.model.buffers[tensor.buffer]
        buffer.data = buffer.data[::-1].copy()

    damage("pointwise:kernel#", tamper)
    with pytest.warns(UserWarning, match="first layer that differs is 'pointwise'"):
        report = qdq.export(q, tmp_path / "model.tflite", verify=X)
    assert report.first_mismatch == "pointwise" and "pointwise" in str(report)
    assert report.max_error_steps > 1 and report.mismatch_fraction > 0.1


def test_export_is_quiet_and_changes_nothing(q, tmp_path, capfd):
    before, config = q.get_weights(), q.get_config()
    capfd.readouterr()
    report = qdq.export(q, tmp_path / "new" / "model.tflite", verify=(X, np.zeros(len(X))))
    assert capfd.readouterr() == ("", "")
    assert report.samples == len(X)
    checks.assert_same_bits(q.get_weights(), before)
    assert q.get_config() == config


def test_what_was_not_trained_is_refused_by_name(q, tmp_path):
    path = tmp_path / "model.tflite"
    with pytest.raises(qdq.ExportError, match="no quantizers"):
        qdq.export(zoo.convnet(), path)
    with pytest.raises(qdq.ExportError, match=r"'image_quantizer' has no range.*calibrate"):
        qdq.export(qdq.quantize_model(zoo.convnet()), path)
    with checks.switched_off(q), pytest.raises(qdq.ExportError, match="switched off"):
        qdq.export(q, path)
    q.get_layer("head").layer.bias.assign(np.full(10, np.nan))
    with pytest.raises(qdq.ExportError, match="'head' has NaN"):
        qdq.export(q, path)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("model.bin", {}, r"\.tflite or \.onnx"),
        ("model", {"format": "savedmodel"}, "Did you mean 'saved_model'"),
        ("model.tflite", {"batch_size": 0}, "positive"),
        ("model.tflite", {"int8_weights": True}, "ONNX"),
        ("model.tflite", {"verify": X[:, :4]}, "shape"),
        ("notes", {"format": "saved_model"}, "not replaced"),
    ],
)
def test_bad_arguments_are_refused_and_nothing_is_lost(name, options, message, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "mine.txt").write_text("mine")
    q = qdq.quantize_model(zoo.convnet(), "weights-int8")
    with pytest.raises(ValueError, match=message):
        qdq.export(q, tmp_path / name, **options)
    assert [path.name for path in tmp_path.rglob("*")] == ["notes", "mine.txt"]
