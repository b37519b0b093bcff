"""How much longer each tool takes on a model with ten times the depth, concatenations or weights.

python benchmarks/growth.py [depth] [concatenations] [weights]
"""

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

import keras_qdq as qdq


def depth(factor: int) -> keras.Model:
    inputs = x = keras.Input((16,))
    for _ in range(10 * factor):
        x = x + layers.ReLU()(layers.BatchNormalization()(layers.Dense(16)(x)))
    return keras.Model(inputs, x)


def concatenations(factor: int) -> keras.Model:
    """All of them share one range, as in a block of DenseNet."""
    inputs = x = keras.Input((16,))
    for _ in range(10 * factor):
        x = layers.Concatenate()([x, layers.Dense(4, "relu")(x)])
    return keras.Model(inputs, layers.Dense(10)(x))


def weights(factor: int) -> keras.Model:
    """4 million for each unit of `factor`."""
    width = round(1000 * factor**0.5)
    return keras.Sequential([keras.Input((width,)), *(layers.Dense(width) for _ in range(4))])


MODELS = {make.__name__: make for make in (depth, concatenations, weights)}


def seconds_of_tools(model: keras.Model, folder: Path) -> dict[str, float]:
    seconds = {}

    def timed(name: str, tool: Callable[[], Any]) -> Any:
        start = time.perf_counter()
        result = tool()
        seconds[name] = time.perf_counter() - start
        return result

    x = np.random.default_rng(0).standard_normal((32, *model.input_shape[1:]), np.float32)
    q = timed("`quantize_model`", lambda: qdq.quantize_model(model))
    timed("`calibrate`", lambda: qdq.calibrate(q, x, verbose=False))
    q.save(folder / "model.keras")
    timed("Loading", lambda: keras.saving.load_model(folder / "model.keras"))
    timed("`report`", lambda: qdq.report(q, x))
    timed("`export`, LiteRT", lambda: qdq.export(q, folder / "model.tflite", max_error=np.inf))
    timed("`export`, ONNX", lambda: qdq.export(q, folder / "model.onnx", max_error=np.inf))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    keras.utils.set_random_seed(0)
    warnings.filterwarnings("ignore", "Rounding ruins")  # They are untrained.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tools = list(seconds_of_tools(depth(1), folder))  # This one pays for the imports.
        print("| Ten times the |", *(f"{tool} |" for tool in tools))
        print("|---|" + "--:|" * len(tools))
        for kind in parser.parse_args().models:
            small, large = (seconds_of_tools(MODELS[kind](n), folder) for n in (1, 10))
            cells = (f"{large[tool] / small[tool]:.1f} ({large[tool]:.1f} s) |" for tool in tools)
            print(f"| {kind} |", *cells, flush=True)


if __name__ == "__main__":
    main()
