"""keras-hub's own models, which need an environment of their own: `make test-hub`."""

import keras
import numpy as np
import pytest
from checks import assert_same_bits, assert_same_function, outputs, reloaded, snr
from hub_models import FAMILIES, at_fixed_length, sample

import keras_qdq as qdq

pytestmark = pytest.mark.filterwarnings(
    "error:These layers stay in float", "error:The quantized model can't follow"
)
FILES = {"litert": "model.tflite", "onnxruntime": "model.onnx"}


def train_a_step(q, x):
    before = [weight.numpy() for weight in q.trainable_weights]
    targets = keras.tree.map_structure(np.ones_like, q(x))
    q.compile(
        keras.optimizers.SGD(1e-2),
        keras.tree.map_structure(lambda _: "mse", targets),
        run_eagerly=True,
    )
    assert np.isfinite(keras.tree.flatten(q.train_on_batch(x, targets))).all()
    for weight, old in zip(q.trainable_weights, before, strict=True):
        assert weight.name not in ("kernel", "embeddings") or not np.array_equal(weight, old)


@pytest.mark.parametrize("family", FAMILIES)
def test_free_lengths_with_groups(family, tmp_path):
    model = FAMILIES[family]()
    x, longer = sample(model, 6), sample(model, 10, count=3)
    q = qdq.quantize_model(model, "dynamic-int4-g32", target="litert")
    assert qdq.report(q).quantized_share == 1
    assert_same_function(q, model, x)
    assert_same_function(q, model, longer)
    train_a_step(q, x)
    loaded = reloaded(q, tmp_path)
    assert_same_bits(outputs(loaded, longer), outputs(q, longer))
    for target, name in FILES.items():
        qdq.set_target(loaded, target)
        report = qdq.export(loaded, tmp_path / name, verify=iter([(x,), (longer,)]))
        assert report.samples == 7
        assert report.first_mismatch is None
        assert (
            report.max_error_steps < 4
        )  # Of 255: a tie among the dynamic inputs may go either way.


@pytest.mark.filterwarnings("error:`predict` may differ from LiteRT")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_fixed_length_in_integers(family, tmp_path):
    source = FAMILIES[family]()
    x = sample(source, 8)
    model = at_fixed_length(source, x)
    q = qdq.quantize_model(model, "w8a16", target="litert")
    assert qdq.report(q).quantized_share == 1
    assert_same_function(q, model, x)
    qdq.calibrate(q, x, verbose=False)
    assert snr(q, model, x) > 30
    train_a_step(q, x)
    loaded = reloaded(q, tmp_path)
    assert_same_bits(outputs(loaded, x), outputs(q, x))
    report = qdq.export(loaded, tmp_path / "model.tflite", verify=x)
    assert (report.float_ops, report.max_error_steps) == ([], 0)
    qdq.set_target(loaded, "onnxruntime")
    report = qdq.export(loaded, tmp_path / "model.onnx", verify=x)
    assert report.max_error_steps <= 32
