"""The data, network and training recipe of the accuracy benchmark.

tfmot needs Keras 2 and keras_qdq needs Keras 3, so the functions here take the module to use.
"""

import contextlib
import dataclasses
import gzip
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import tensorflow as tf

Split = tuple[np.ndarray, np.ndarray]

BATCH_SIZE = 128
VALIDATION_SIZE = 6_000
CALIBRATION_SIZE = 1_024


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Adam, with a learning rate that warms up briefly and falls to zero on a cosine."""

    epochs: int
    learning_rate: float

    def steps(self, train: Split) -> int:
        return self.epochs * (len(train[0]) // BATCH_SIZE)


def load(folder: Path) -> dict[str, Split]:
    """The splits by name. Validation is the end of the official training set."""

    def read(prefix: str) -> Split:
        images, labels = (
            np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8)
            for name in (f"{prefix}-images-idx3-ubyte.gz", f"{prefix}-labels-idx1-ubyte.gz")
        )
        return images[16:].reshape(-1, 28, 28, 1) / np.float32(255), labels[8:].astype("int32")

    x, y = read("train")
    cut = -VALIDATION_SIZE
    return {"train": (x[:cut], y[:cut]), "validation": (x[cut:], y[cut:]), "test": read("t10k")}


def network(keras: ModuleType) -> Any:
    """A small MobileNet: a stem, four depthwise-separable blocks and a pooled head."""
    layers = keras.layers

    def normalized(x: Any, layer: Any) -> Any:
        x = layers.BatchNormalization(momentum=0.9, name=f"{layer.name}_norm")(layer(x))
        return layers.ReLU(name=f"{layer.name}_relu")(x)

    image = keras.Input((28, 28, 1), name="image")
    x = normalized(image, layers.Conv2D(32, 3, 2, "same", use_bias=False, name="stem"))
    for n, (width, stride) in enumerate([(64, 2), (64, 1), (128, 2), (128, 1)], 1):
        depthwise = layers.DepthwiseConv2D(3, stride, "same", use_bias=False, name=f"depthwise{n}")
        pointwise = layers.Conv2D(width, 1, use_bias=False, name=f"pointwise{n}")
        x = normalized(normalized(x, depthwise), pointwise)
    x = layers.GlobalAveragePooling2D(name="head_pool")(x)
    return keras.Model(image, layers.Dense(10, name="head")(x))


def load_network(keras: ModuleType, weights: Path) -> Any:
    model = network(keras)
    model.set_weights(list(np.load(weights).values()))
    return model


def train(
    keras: ModuleType,
    model: Any,
    data: Split,
    recipe: Recipe,
    seed: int,
    callbacks: Sequence[Any] = (),
) -> None:
    """Trains `model`. One seed gives every model the same batches in the same order."""
    steps = recipe.steps(data)
    warmup = steps // 20
    rate = keras.optimizers.schedules.CosineDecay(
        0.0, steps - warmup, warmup_target=recipe.learning_rate, warmup_steps=warmup
    )
    loss = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)
    model.compile(keras.optimizers.Adam(rate), loss, steps_per_execution=10)

    rng = np.random.default_rng(seed)
    order = np.concatenate([rng.permutation(len(data[0])) for _ in range(recipe.epochs)])
    images, labels = tf.constant(data[0]), tf.one_hot(data[1], 10)
    batches = tf.data.Dataset.from_tensor_slices(order[: steps * BATCH_SIZE].reshape(steps, -1))
    batches = batches.map(lambda rows: (tf.gather(images, rows), tf.gather(labels, rows)))
    model.fit(batches, shuffle=False, callbacks=list(callbacks), verbose=0)


def convert(model: Any, samples: np.ndarray | None = None) -> bytes:
    """A LiteRT file from TensorFlow's converter, which calibrates on `samples` if there are any."""
    make, is_saved = tf.lite.TFLiteConverter, isinstance(model, Path)
    converter = make.from_saved_model(str(model)) if is_saved else make.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if samples is not None:
        converter.representative_dataset = lambda: ([x[None]] for x in samples)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    converter.inference_input_type = converter.inference_output_type = tf.int8
    with contextlib.redirect_stdout(None):  # It lists every variable.
        return converter.convert()
