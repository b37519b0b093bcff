"""The time of `predict` with each target, as a multiple of the float model's. MobileNetV2."""

import functools
import warnings

import keras
import numpy as np
from networks import settled_mobilenet
from timing import interleaved_medians

import keras_qdq as qdq

TARGETS = (None, "micro", "litert", "onnxruntime")
BATCH_SIZES = (1, 32)


def main() -> None:
    keras.utils.set_random_seed(0)
    warnings.filterwarnings("ignore", "Rounding ruins")  # Untrained, it favours no class.
    images = np.random.default_rng(0).uniform(-1, 1, (32, 224, 224, 3)).astype("float32")
    models = {"float": (model := settled_mobilenet(keras, images[:8]))}
    for target in TARGETS:
        models[f"`target={target!r}`".replace("'", '"')] = q = qdq.quantize_model(
            model, target=target
        )
        qdq.calibrate(q, images[:8], verbose=False)
    columns = []
    for size in BATCH_SIZES:
        runs = {
            name: functools.partial(m.predict_on_batch, images[:size]) for name, m in models.items()
        }
        columns.append(interleaved_medians(runs, seconds=15))
    print("| Model |", *(f"Batch of {size} |" for size in BATCH_SIZES), "\n|---|--:|--:|")
    print("| float |", *(f"{seconds['float'] * 1e3:.0f} ms |" for seconds in columns))
    for name in list(models)[1:]:
        print(f"| {name} |", *(f"{seconds[name] / seconds['float']:.2f} |" for seconds in columns))


if __name__ == "__main__":
    main()
