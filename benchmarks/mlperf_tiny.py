"""MLPerf Tiny's four pretrained networks in TFLite Micro and Vela, beside TensorFlow's converter.

python benchmarks/mlperf_tiny.py TINY CIFAR

TINY is a checkout of github.com/mlcommons/tiny. CIFAR has CIFAR-10 as pictures, in the folders
train/<class> and test/<class>.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import fashion
import keras
import numpy as np
import tensorflow as tf
from keras import layers

import keras_qdq as qdq
from keras_qdq._export.litert.flatbuffer import File
from keras_qdq._export.micro.arena import arenas
from keras_qdq._export.micro.running import MicroInterpreter

CALIBRATED_ON, VERIFIED_ON = 500, 1000


class OldDepthwise(layers.DepthwiseConv2D):
    """Keras 2 saved an argument that Keras 3 refuses."""

    def __init__(self, groups: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)


def pictures(folder: Path) -> fashion.Split:
    """Shuffled, with pixels from 0 to 255."""
    paths = np.random.default_rng(0).permutation(sorted(folder.glob("*/*")))
    images = [tf.io.decode_jpeg(path.read_bytes(), dct_method="INTEGER_ACCURATE") for path in paths]
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    return np.float32(np.stack(images)), labels


def keyword_spotter(saved_model: Path) -> keras.Model:
    """Keras 3 can't read a SavedModel of Keras 2, so this builds the DS-CNN anew."""
    steps = [layers.Conv2D(64, (10, 4), 2, "same")]
    for _ in range(4):
        steps += [layers.DepthwiseConv2D(3, padding="same"), layers.Conv2D(64, 1)]
    body = [new for step in steps for new in (step, layers.BatchNormalization(), layers.ReLU())]
    head = [layers.AveragePooling2D((25, 5)), layers.Flatten(), layers.Dense(12, "softmax")]
    model = keras.Sequential([keras.Input((49, 10, 1)), *body, *head])
    saved = tf.train.load_checkpoint(str(saved_model / "variables/variables"))
    for n, layer in enumerate(layer for layer in model.layers if layer.weights):
        prefix = "depthwise_" if isinstance(layer, layers.DepthwiseConv2D) else ""
        for weight in layer.weights:
            name = weight.name.replace("kernel", f"{prefix}kernel")
            weight.assign(
                saved.get_tensor(f"layer_with_weights-{n}/{name}/.ATTRIBUTES/VARIABLE_VALUE")
            )
    return model


def find(tiny: Path, name: str) -> Path:
    return next(tiny.glob(f"benchmark/training/*/trained_models/{name}"))


def networks(tiny: Path) -> dict[str, keras.Model]:
    def load(name: str) -> keras.Model:
        return keras.saving.load_model(find(tiny, name), {"DepthwiseConv2D": OldDepthwise}, False)

    return {
        "Keyword spotting": keyword_spotter(find(tiny, "kws_ref_model")),
        "ResNet-8": load("pretrainedResnet.h5"),
        "Visual wake words": load("vww_96.h5"),
        "Anomaly detection": load("ad01.h5"),
    }


def run_in_micro(content: bytes, images: np.ndarray) -> np.ndarray:
    micro = MicroInterpreter(content)
    return np.concatenate([micro.run([micro.inputs[0].encode(x[None])])[0] for x in images])


def compare(name: str, model: keras.Model, x: np.ndarray, scheme: str, folder: Path) -> None:
    """Prints a row of the table. The converter calibrates on the same data."""
    seen, unseen = x[:CALIBRATED_ON], x[CALIBRATED_ON:][:VERIFIED_ON]
    q = qdq.quantize_model(model, scheme, target="micro")
    qdq.calibrate(q, seen, verbose=False)
    report = qdq.export(q, folder / "micro.tflite", verify=unseen)
    qdq.set_target(q, "ethos-u")
    npu = qdq.export(q, folder / "npu.tflite", verify=unseen[:100]).npu
    theirs = fashion.convert(model, seen)
    print(
        f'| {name} | `"{scheme}"` | {report.mismatch_fraction:g} | {len(npu.cpu_ops)} '
        f"| {report.size_bytes:,} | {len(theirs):,} "
        f"| {report.board_arena_bytes['cmsis-nn']:,} | {arenas(File.read(theirs))['cmsis-nn']:,} |",
        flush=True,
    )


def fine_tune(q: keras.Model, train: fashion.Split, epochs: int = 3) -> None:
    """On shifted and mirrored pictures, as the network was trained."""
    steps = epochs * len(train[0]) // 64
    shift = layers.RandomTranslation(0.1, 0.1, "nearest", seed=0)
    mirror = layers.RandomFlip("horizontal", seed=0)
    batches = tf.data.Dataset.from_tensor_slices(train).repeat().batch(64).take(steps)
    rate = keras.optimizers.schedules.CosineDecay(2e-4, steps)
    q.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
    freezes = qdq.callbacks.FreezeRanges, qdq.callbacks.FreezeBatchNorm
    schedule = [freeze(after_steps=steps * 4 // 5) for freeze in freezes]
    q.fit(batches.map(lambda x, y: (mirror(shift(x)), y)), callbacks=schedule, verbose=0)


def accuracy(
    model: keras.Model, reference: Path, train: fashion.Split, test: fashion.Split, folder: Path
) -> None:
    def show(name: str, scores: np.ndarray) -> None:
        print(f"| {name} | {np.mean(scores.argmax(-1) == test[1]):.2%} |", flush=True)

    def show_in_micro(name: str) -> None:
        path = qdq.export(q, folder / "resnet.tflite", verify=test[0]).path
        show(name, run_in_micro(path.read_bytes(), test[0]))

    print("\n| ResNet-8 | Accuracy |\n|---|--:|")
    show("Float", model.predict(test[0], verbose=0))
    show("MLPerf's int8 file", run_in_micro(reference.read_bytes(), test[0]))
    q = qdq.quantize_model(model, target="micro")
    qdq.calibrate(q, train[0][:CALIBRATED_ON], verbose=False)
    show_in_micro("Calibrated")
    fine_tune(q, train)
    show_in_micro("After QAT")
    control = qdq.quantize_model(model)
    qdq.set_quantization(control, False)
    fine_tune(control, train)
    show("Float, after the same training", control.predict(test[0], verbose=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tiny", type=Path)
    parser.add_argument("cifar", type=Path)
    options = parser.parse_args()
    keras.utils.set_random_seed(0)

    def noise(mean: float, deviation: float, *shape: int) -> np.ndarray:
        size = (CALIBRATED_ON + VERIFIED_ON, *shape)
        return np.float32(np.random.default_rng(0).normal(mean, deviation, size))

    train, test = (pictures(options.cifar / split) for split in ("train", "test"))
    enlarged = np.asarray(tf.image.resize(train[0][: CALIBRATED_ON + VERIFIED_ON] / 255, (96, 96)))
    models = networks(options.tiny)
    cases = [
        ("ResNet-8", train[0], "int8"),
        ("Keyword spotting", noise(0, 8, 49, 10, 1), "int8"),
        ("Visual wake words", enlarged, "int8"),
        ("Anomaly detection", noise(-30, 8, 640), "int8"),
        ("Anomaly detection", noise(-30, 8, 640), "int8-per-tensor"),
    ]
    print(
        "| Network | Scheme | Outputs that differ | Ops off the NPU | File | Converter's "
        "| Arena | Converter's |\n|---|---|--:|--:|--:|--:|--:|--:|"
    )
    with tempfile.TemporaryDirectory() as folder:
        for name, x, scheme in cases:
            compare(name, models[name], x, scheme, Path(folder))
        reference = find(options.tiny, "pretrainedResnet_quant.tflite")
        accuracy(models["ResNet-8"], reference, train, test, Path(folder))


if __name__ == "__main__":
    main()
