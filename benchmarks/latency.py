"""The size and latency of our files and of the peers', beside the float file. One thread.

keras-hub needs an older Keras, so `make latency ARGS=...` runs this in its environment. Weights
are random, which changes no time.
"""

import argparse
import dataclasses
import functools
import re
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import onnxruntime
import peers
from ai_edge_litert.interpreter import Interpreter
from networks import settled_mobilenet
from timing import interleaved_medians

import keras_qdq as qdq
from keras_qdq._schemes import get_scheme

SUFFIXES = {"litert": ".tflite", "onnxruntime": ".onnx"}
SIGNED = ", `int8_weights=True`"
SEVEN_BITS = ", 7-bit weights"
FLOAT_ACTIVATIONS = ("dynamic-int8", "dynamic-int4-g32", "weights-int8", "weights-int4-g32")
Samples = dict[str, np.ndarray]


class Network(NamedTuple):
    model: keras.Model
    samples: Samples
    schemes: tuple[str, ...]


def mobilenet() -> Network:
    images = np.random.default_rng(0).uniform(-1, 1, (4, 224, 224, 3)).astype("float32")
    model = settled_mobilenet(keras, images)
    schemes = "int8", "w4a8", "w8a16", "dynamic-int8", "weights-int8", "weights-int4"
    return Network(model, {model.input.name: images}, schemes)


def _on_tokens(backbone: keras.Model, length: int, head: Callable[[Any], Any]) -> Any:
    inputs = {name: keras.Input((length,), dtype="int32", name=name) for name in backbone.input}
    samples = {name: np.ones((4, length), np.int32) for name in inputs}
    samples["token_ids"] = np.random.default_rng(0).integers(0, 30000, (4, length), np.int32)
    return keras.Model(inputs, head(backbone(inputs))), samples


def encoder() -> Network:
    """BERT-Small with two classes, on 128 tokens."""
    import keras_hub

    backbone = keras_hub.models.BertBackbone(30522, 4, 8, 512, 2048)
    classify = keras.layers.Dense(2)
    model, samples = _on_tokens(backbone, 128, lambda y: classify(y["pooled_output"]))
    return Network(model, samples, ("int8", *FLOAT_ACTIVATIONS))


def gpt2() -> Network:
    """The logits for each of 64 tokens."""
    import keras_hub

    backbone = keras_hub.models.GPT2Backbone(50257, 12, 12, 768, 3072)
    head = functools.partial(backbone.token_embedding, reverse=True)
    return Network(*_on_tokens(backbone, 64, head), FLOAT_ACTIVATIONS)


def vit() -> Network:
    """ViT-B/16 with 1,000 classes, on one 224 x 224 image."""
    import keras_hub

    backbone = keras_hub.models.ViTBackbone((224, 224, 3), 16, 12, 12, 768, 3072)
    model = keras.Model(backbone.input, keras.layers.Dense(1000)(backbone.output[:, 0]))
    images = np.random.default_rng(0).uniform(-1, 1, (2, 224, 224, 3)).astype("float32")
    return Network(model, {model.input.name: images}, ("int8",))


NETWORKS = {make.__name__: make for make in (mobilenet, encoder, gpt2, vit)}


def write_ours(network: Network, target: str, scheme: str, path: Path) -> None:
    data = network.samples
    formats = get_scheme(scheme.partition(",")[0])
    if scheme.endswith(SEVEN_BITS):
        weights = qdq.QuantSpec(7, symmetric=True, per_channel=True)
        formats = dataclasses.replace(formats, weights=weights)
    q = qdq.quantize_model(network.model, formats, target=target)
    if scheme.startswith(("int8", "w4a8", "w8a16")):
        qdq.calibrate(q, data if len(data) > 1 else next(iter(data.values())), verbose=False)
    # The weights are random, so the error against float says nothing.
    qdq.export(
        q, path, max_error=np.inf, batch_size=1, int8_weights=scheme.endswith(SIGNED) or None
    )


def write_files(network: Network, target: str, folder: Path) -> dict[tuple[str, str], Path]:
    """By scheme and maker. A file that is in `folder` already is not written again."""
    files = {}

    def add(scheme: str, maker: str, write: Callable[[Path], None]) -> None:
        path = folder / (re.sub(r"\W+", "_", f"{maker} {scheme}") + SUFFIXES[target])
        if not path.exists():
            write(path)
        files[scheme, maker] = path

    source = peers.Source(network.model, network.samples)
    add("float", "", functools.partial(peers.FLOAT[target], source))
    source.float_file = files["float", ""]
    for scheme in network.schemes:
        has_signed = target == "onnxruntime" and scheme in ("int8", "dynamic-int8")
        for variant in (scheme, scheme + SIGNED, scheme + SEVEN_BITS) if has_signed else [scheme]:
            add(variant, "keras_qdq", functools.partial(write_ours, network, target, variant))
        for maker, recipes in peers.QUANTIZERS[target].items():
            if scheme in recipes:
                add(scheme, maker, functools.partial(recipes[scheme], source))
    return files


def one_inference(path: Path, samples: Samples) -> Callable[[], object]:
    def first(name: str) -> np.ndarray:
        return samples[name if len(samples) > 1 else next(iter(samples))][:1]

    if path.suffix == ".onnx":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options)
        feed = {port.name: first(port.name) for port in session.get_inputs()}
        return functools.partial(session.run, None, feed)
    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    for name, details in interpreter.get_signature_runner().get_input_details().items():
        scale = details["quantization"][0] or 1
        interpreter.set_tensor(details["index"], (first(name) / scale).astype(details["dtype"]))
    return interpreter.invoke


def measure(name: str, targets: list[str], folder: Path, seconds: float) -> None:
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    network = NETWORKS[name]()
    folder.mkdir(parents=True, exist_ok=True)
    for target in targets:
        files = write_files(network, target, folder)
        times = interleaved_medians(
            {key: one_inference(path, network.samples) for key, path in files.items()},
            seconds=seconds,
            burst=2,
        )
        for key, path in files.items():
            print(
                f"| {name} | {target} | {' | '.join(key)} | {path.stat().st_size / 1e6:.1f} MB "
                f"| {times[key] * 1e3:.1f} ms | {times[key] / times['float', '']:.2f} |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--targets", nargs="+", choices=SUFFIXES, default=list(SUFFIXES))
    parser.add_argument("--seconds", type=float, default=10, help="of timing, for each target")
    parser.add_argument("--folder", type=Path, help="keeps the files, and reuses those in it")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Rounding ruins")  # They are untrained.
    print("| Network | Target | Scheme | Made by | File | Latency | Against float |")
    print("|---|---|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.networks:
            measure(name, options.targets, Path(options.folder or scratch, name), options.seconds)


if __name__ == "__main__":
    main()
