"""A task takes raw data after `quantize_model` as it did before."""

import keras_hub as hub
import numpy as np
from checks import reloaded

import keras_qdq as qdq


def test_a_task_keeps_its_preprocessor(tmp_path):
    converter = hub.layers.ViTImageConverter(image_size=(8, 8), scale=1 / 127.5, offset=-1.0)
    backbone = hub.models.ViTBackbone((8, 8, 3), (4, 4), 1, 2, 16, 32)
    preprocessor = hub.models.ViTImageClassifierPreprocessor(converter)
    task = hub.models.ViTImageClassifier(backbone, 4, preprocessor)
    pixels = np.random.default_rng(0).integers(0, 256, (16, 8, 8, 3), "uint8")
    expected, q = task.predict(pixels, verbose=0), qdq.quantize_model(task, "w8a16")
    qdq.calibrate(q, pixels, verbose=False)
    for own in (q, reloaded(q, tmp_path)):
        np.testing.assert_allclose(own.predict(pixels, verbose=0), expected, atol=0.05)
    assert qdq.export(q, tmp_path / "m.onnx", verify=pixels, allow_float=True).float_error < 0.05
    q.compile("sgd", "mse")
    assert q.fit(pixels, expected, verbose=0).history["loss"][0] < 0.01
