"""The time of `predict` with each target, as a multiple of the float model's."""

import functools
import warnings
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf
from networks import settled_mobilenet, transformer
from timing import interleaved_medians

import keras_qdq as qdq

TARGETS = (None, "micro", "litert", "onnxruntime")
BATCH_SIZE = 32


def cases() -> Iterator[tuple[str, keras.Model, np.ndarray]]:
    def samples(count: int, model: keras.Model) -> np.ndarray:
        return np.random.default_rng(0).uniform(-1, 1, (count, *model.input_shape[1:])).astype("f")

    images = np.random.default_rng(0).uniform(-1, 1, (64, 224, 224, 3)).astype("f")
    yield "MobileNetV2", settled_mobilenet(keras, images[:8]), images
    yield "Transformer", (model := transformer(keras)[0]), samples(512, model)
    wide = keras.Sequential([keras.Input((2048,)), *(keras.layers.Dense(2048) for _ in range(4))])
    yield "Four dense layers of 2,048", wide, samples(2048, wide)


def main() -> None:
    keras.utils.set_random_seed(0)
    warnings.filterwarnings("ignore", "Rounding ruins")  # They are untrained.
    print("| Network | Samples | Float |", *(f"{target or 'No target'} |" for target in TARGETS))
    print("|---|" + "--:|" * (2 + len(TARGETS)))
    for name, model, x in cases():
        models = {"float": model}
        for target in TARGETS:
            models[target] = q = qdq.quantize_model(model, target=target)
            qdq.calibrate(q, x[:8], verbose=False)
        options = tf.data.Options()
        options.autotune.enabled = False  # Its thread adds up to half a second to some runs.
        data = tf.data.Dataset.from_tensor_slices(x).batch(BATCH_SIZE).with_options(options)
        runs = {key: functools.partial(m.predict, data, verbose=0) for key, m in models.items()}
        seconds = interleaved_medians(runs, seconds=5, warmup=1)
        ratios = (f"{seconds[target] / seconds['float']:.2f} |" for target in TARGETS)
        print(f"| {name} | {len(x):,} | {seconds['float']:.2f} s |", *ratios, flush=True)


if __name__ == "__main__":
    main()
