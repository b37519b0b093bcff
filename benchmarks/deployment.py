"""How the exported files agree with training, and their size and latency beside the float file.

python benchmarks/deployment.py agreement    trains two networks on Fashion-MNIST
python benchmarks/deployment.py latency      times MobileNetV2, one image on one thread
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import fashion
import keras
import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from keras import layers
from timing import interleaved_medians

import keras_qdq as qdq

RUNTIMES = {"LiteRT": ".tflite", "ONNX Runtime": ".onnx"}
FILES = [
    ("micro", ".tflite"),
    ("litert", ".tflite"),
    ("onnxruntime", ".onnx"),
    (None, ".tflite"),
    (None, ".onnx"),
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


def one_inference(path: Path, image: np.ndarray) -> Callable[[], object]:
    if path.suffix == ".onnx":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options)
        return lambda: session.run(None, {session.get_inputs()[0].name: image})
    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    (details,) = interpreter.get_input_details()
    interpreter.set_tensor(details["index"], (image * 100).astype(details["dtype"]))
    return interpreter.invoke


def settled_mobilenet(images: np.ndarray) -> keras.Model:
    """An untrained MobileNetV2. With fresh batch-norm statistics its signal would die out."""
    model = keras.applications.MobileNetV2(weights=None)
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    model(images, training=True)
    return model


def latency(folder: Path) -> None:
    images = np.random.default_rng(0).uniform(-1, 1, (8, 224, 224, 3)).astype("float32")
    model, files = settled_mobilenet(images), {}
    for scheme in ("float", "int8", "w4a8", "w8a16", "weights-int8", "dynamic-int8"):
        q = qdq.quantize_model(model, qdq.Scheme() if scheme == "float" else scheme)
        if scheme != "float":
            qdq.calibrate(q, images, verbose=False)
        for runtime, suffix in RUNTIMES.items():
            files[runtime, scheme] = qdq.export(q, folder / f"{scheme}{suffix}", batch_size=1)
        if scheme == "int8":
            files["ONNX Runtime", "int8, `int8_weights=True`"] = qdq.export(
                q, folder / "signed.onnx", batch_size=1, int8_weights=True
            )
    runs = {key: one_inference(report.path, images[:1]) for key, report in files.items()}
    seconds = interleaved_medians(runs, seconds=15, burst=3)
    print("| Runtime | Scheme | File | Latency | Against float |\n|---|---|--:|--:|--:|")
    for runtime, scheme in sorted(files, key=lambda key: key[0]):
        key = runtime, scheme
        print(
            f"| {runtime} | {scheme} | {files[key].size_bytes / 1e6:.1f} MB "
            f"| {seconds[key] * 1e3:.1f} ms | {seconds[key] / seconds[runtime, 'float']:.2f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=("agreement", "latency"))
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    options = parser.parse_args()
    keras.utils.set_random_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        if options.table == "agreement":
            agreement(Path(folder), options.data)
        else:
            latency(Path(folder))


if __name__ == "__main__":
    main()
