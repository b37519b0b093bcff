"""Trains two networks on Fashion-MNIST, and says how their exported files agree with them."""

import argparse
import tempfile
from pathlib import Path

import fashion
import keras
import numpy as np
from keras import layers

import keras_qdq as qdq

FILES = [
    ("micro", ".tflite"),
    ("litert", ".tflite"),
    ("onnxruntime", ".onnx"),
]


def transformer(width: int = 32) -> keras.Model:
    image = keras.Input((28, 28, 1), name="image")
    x = layers.Reshape((16, width))(layers.Conv2D(width, 7, 7)(image))
    x = Positions()(x)
    for _ in range(2):
        y = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(2, width // 2)(y, y)
        x = x + layers.Dense(width)(layers.Dense(2 * width, "gelu")(layers.LayerNormalization()(x)))
    x = layers.GlobalAveragePooling1D()(layers.LayerNormalization()(x))
    return keras.Model(image, layers.Dense(10)(x))


class Positions(keras.Layer):
    def build(self, shape: tuple[int, ...]) -> None:
        self.table = self.add_weight(shape=shape[1:], initializer="random_normal")

    def call(self, x: keras.KerasTensor) -> keras.KerasTensor:
        return x + self.table


def agreement(folder: Path, data: Path) -> None:
    splits = fashion.load(data)
    images, labels = splits["test"]
    networks = {"MobileNet-style": (fashion.network(keras), 2), "Transformer": (transformer(), 6)}
    print(
        "| Network | Float | int8 | Runtime | Target | Same top-1 | Outputs that differ | Steps |"
    )
    print("|---|--:|--:|---|---|--:|--:|--:|")
    for name, (model, epochs) in networks.items():
        fashion.train(keras, model, splits["train"], fashion.Recipe(epochs, 5e-3), seed=0)
        q = qdq.quantize_model(model)
        schedule = [qdq.callbacks.FreezeRanges(after_steps=200)]
        fashion.train(keras, q, splits["train"], fashion.Recipe(1, 2e-4), 1, schedule)
        for target, suffix in FILES:
            qdq.set_target(q, target)
            scores = [np.mean(m.predict(images, 500, 0).argmax(-1) == labels) for m in (model, q)]
            report = qdq.export(q, folder / f"model{suffix}", verify=images)
            differing = round(report.mismatch_fraction * 10 * len(images))
            print(
                f"| {name} | {scores[0]:.2%} | {scores[1]:.2%} | {report.runtime} | {target} "
                f"| {report.top1_agreement:.2%} | {differing:,} "
                f"| {report.max_error_steps:.0f} |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    options = parser.parse_args()
    keras.utils.set_random_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        agreement(Path(folder), options.data)


if __name__ == "__main__":
    main()
