"""Two pretrained models from keras-hub, quantized and compared with their float selves.

keras-hub needs an older Keras, so `make pretrained` runs this in an environment of its own.
"""

import tempfile
from pathlib import Path

import keras
import keras_hub
import numpy as np
from skimage import data

import keras_qdq as qdq

CALIBRATION_PHOTOS = ("astronaut", "coffee", "immunohistochemistry", "hubble_deep_field")
TEST_PHOTOS = ("chelsea", "rocket")
SENTENCES = [
    "The train left the station ten minutes late.",
    "A small model runs well on a cheap phone.",
    "She planted tomatoes along the southern wall.",
    "Nobody expected the river to freeze in March.",
    "Please send the signed contract by Friday.",
    "The choir rehearses twice a week in the old school.",
    "He could not remember where he had parked.",
    "Prices rose faster than wages for a third year.",
    "Bake the bread until the crust sounds hollow.",
    "The telescope found water vapor around a distant star.",
    "Our team lost the final after extra time.",
    "Turn left at the bridge and follow the canal.",
]
LENGTH = 16


def snr_db(signal: np.ndarray, approximation: np.ndarray) -> float:
    return float(10 * np.log10(np.sum(signal**2) / np.sum((signal - approximation) ** 2)))


def crops(names: tuple[str, ...], count: int = 12) -> np.ndarray:
    """Random squares of scikit-image's photographs, normalized as for ImageNet."""
    rng, squares = np.random.default_rng(0), []
    for photo in (getattr(data, name)() for name in names):
        for _ in range(count):
            size = int(min(photo.shape[:2]) * rng.uniform(0.6, 1))
            top, left = (rng.integers(extent - size + 1) for extent in photo.shape[:2])
            square = photo[top : top + size, left : left + size] / 255
            squares.append(keras.ops.image.resize(square, (224, 224), antialias=True))
    return np.float32((np.stack(squares) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])


def resnet() -> None:
    preset = "hf://timm/resnet18.a1_in1k"
    classifier = keras_hub.models.ImageClassifier.from_preset(preset, preprocessor=None)
    image = keras.Input((224, 224, 3), name="image")
    model, photos = keras.Model(image, classifier(image)), crops(TEST_PHOTOS)
    q = qdq.quantize_model(model, sample_input=photos)
    qdq.calibrate(q, crops(CALIBRATION_PHOTOS), verbose=False)
    expected, logits = (m.predict(photos, verbose=0) for m in (model, q))
    same = np.mean(expected.argmax(-1) == logits.argmax(-1))
    print(f"{preset}, int8: SNR {snr_db(expected, logits):.1f} dB, same top-1 on {same:.0%}")
    with tempfile.TemporaryDirectory() as folder:
        for target, suffix in (("litert", "tflite"), ("onnxruntime", "onnx")):
            qdq.set_target(q, target)
            print(f"{target=}:", qdq.export(q, Path(folder, f"resnet18.{suffix}"), verify=photos))


def distilbert() -> None:
    preset = "hf://distilbert/distilbert-base-uncased"
    backbone = keras_hub.models.Backbone.from_preset(preset)
    tokenize = keras_hub.models.DistilBertTextClassifierPreprocessor.from_preset(
        preset, sequence_length=LENGTH
    )
    tokens = {key: np.int32(value) for key, value in tokenize(SENTENCES).items()}
    seen, unseen = ({key: x[rows] for key, x in tokens.items()} for rows in (np.s_[:8], np.s_[8:]))
    # The position embedding reads the sequence's length, so tracing it needs a fixed one.
    inputs = {key: keras.Input((LENGTH,), dtype="int32", name=key) for key in tokens}
    model = keras.Model(inputs, backbone(inputs))
    real = unseen["padding_mask"] > 0
    expected = np.asarray(model(unseen))[real]
    for scheme in ("weights-int8", "dynamic-int8", "w8a16", "int8"):
        q = qdq.quantize_model(model, scheme, sample_input=seen)
        qdq.calibrate(q, seen, verbose=False)
        report = qdq.report(q)
        rounded = sum(row.weight_snr_db is not None for row in report.rows)
        print(
            f"{preset}, {scheme}: SNR {snr_db(expected, np.asarray(q(unseen))[real]):.1f} dB, "
            f"{rounded} layers with rounded weights, float layers: {list(report.float_layers)}"
        )
    matrices = sum(weight.name in ("kernel", "embeddings") for weight in model.weights)
    q.compile(keras.optimizers.SGD(1e-3), "mse", run_eagerly=True)
    loss = q.train_on_batch(seen, model(seen))
    print(f"The source has {matrices} embeddings and projections. A training step: loss {loss:.3f}")


if __name__ == "__main__":
    resnet()
    distilbert()
