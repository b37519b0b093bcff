"""tfmot's part of `accuracy.py`, which runs this with the interpreter of a tfmot environment."""

import json
import sys
from pathlib import Path

import fashion
import tensorflow_model_optimization as tfmot
import tf_keras


def main(data: str, weights: str, target: str, recipe: dict[str, float], seed: int) -> None:
    model = fashion.load_network(tf_keras, Path(weights))
    model = tfmot.quantization.keras.quantize_model(model)
    fashion.train(
        tf_keras, model, fashion.load(Path(data))["train"], fashion.Recipe(**recipe), seed
    )
    Path(target).write_bytes(fashion.convert(model))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
