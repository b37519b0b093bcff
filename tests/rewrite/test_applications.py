import sys

import checks
import custom_models
import keras
import numpy as np
import pytest

import keras_qdq as qdq

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:These layers stay in float")]


def application(name, size=32):
    make = getattr(keras.applications, name)
    return lambda: make(weights=None, input_shape=(size, size, 3), classes=10), (size, size, 3), 255


MODELS = {
    "MobileNetV2": application("MobileNetV2"),
    "MobileNetV3Small": application("MobileNetV3Small"),
    "EfficientNetB0": application("EfficientNetB0"),
    "ResNet50": application("ResNet50"),
    "DenseNet121": application("DenseNet121"),
    "Xception": application("Xception", 71),
    "ConvNeXtTiny": application("ConvNeXtTiny"),
    "vision transformer": (custom_models.vision_transformer, (28, 28, 1), 1),
    "keyword spotter": (custom_models.keyword_spotter, (49, 10), 1),
    "U-Net": (custom_models.unet, (16, 16, 3), 1),
    "subclassed residual": (custom_models.ResidualNetwork, (8, 8, 3), 1),
}


def settle_batch_norm(model, x):
    """Untrained statistics let the signal die out, and then any two models would agree."""
    model(x[:1])
    norms = checks.layers_of(model, keras.layers.BatchNormalization)
    for norm in norms:
        norm.momentum = 0.0
    model(x, training=True)
    for norm in norms:
        norm.momentum = 0.9
        norm.moving_variance.assign(norm.moving_variance * 1.5 + 1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_it_matches_trains_reloads_and_exports_bit_for_bit(name, tmp_path):
    make, shape, scale = MODELS[name]
    model, x = make(), np.random.default_rng(0).uniform(0, scale, (8, *shape)).astype("float32")
    settle_batch_norm(model, x)
    q = qdq.quantize_model(model, sample_input=x, target="litert")
    checks.assert_same_function(q, model, x)

    before = q.trainable_weights[0].numpy()
    q.compile(optimizer=keras.optimizers.SGD(1e-3), loss="mse", run_eagerly=True)
    assert np.isfinite(q.train_on_batch(x, np.zeros_like(model(x))))
    assert not np.array_equal(q.trainable_weights[0], before)

    loaded = checks.reloaded(q, tmp_path)
    checks.assert_same_bits(loaded(x), q(x))
    report = qdq.export(loaded, tmp_path / "model.tflite", verify=x)
    assert (report.float_ops, report.identical_fraction) == ([], 1)


def test_a_graph_of_2000_layers_needs_no_deep_stack():
    limit = sys.getrecursionlimit()
    inputs = x = keras.Input((2,))
    for _ in range(400):
        x = keras.layers.BatchNormalization()(keras.layers.Dense(2)(x))
        x = keras.layers.Flatten()(keras.layers.Dropout(0.1)(keras.layers.ReLU()(x)))
    sys.setrecursionlimit(20_000)  # Keras needs this to build the source.
    try:
        model = keras.Model(inputs, x)
    finally:
        sys.setrecursionlimit(limit)
    assert len(qdq.quantize_model(model).layers) == 1202 > limit
    assert sys.getrecursionlimit() == limit
