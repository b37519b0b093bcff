"""Pretrained models after `optimize_weights` or `search_rules`, scored on their files.

keras-hub needs an older Keras, so `make post-training ARGS=...` runs this in its environment.
"""

import argparse
import collections
import contextlib
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import keras
import keras_hub
import language_model
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from PIL import Image, ImageOps

import keras_qdq as qdq
from keras_qdq._export.backend import Contents, Options, backend_for
from keras_qdq._export.program import Program

Tokens = dict[str, np.ndarray]

LENGTH = 64
DISTILBERT = "hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@contextlib.contextmanager
def timed(title: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    print(f"{title} took {time.perf_counter() - started:.0f} s")


def predict_with_file(q: keras.Model, x: np.ndarray | Tokens) -> np.ndarray:
    """Exports for LiteRT, and runs one sample at a time."""
    with tempfile.TemporaryDirectory() as folder:
        # Calibration alone ruins some of these models, and the scores are to show that.
        report = qdq.export(q, Path(folder, "model.tflite"), max_error=np.inf, batch_size=1)
        run = Interpreter(str(report.path), num_threads=2).get_signature_runner()
    print(f"The file has {report.size_bytes:,} bytes and {len(report.float_ops)} float ops")
    x, (output,) = x if isinstance(x, dict) else {report.inputs[0].name: x}, report.outputs
    samples = zip(*(port.encode(x[port.name]) for port in report.inputs), strict=True)
    names = [port.name for port in report.inputs]
    results = [run(**{n: v[None] for n, v in zip(names, s, strict=True)}) for s in samples]
    return output.decode(np.concatenate([result[output.name] for result in results]))


def show_scores(title: str, logits: np.ndarray, expected: np.ndarray, labels: np.ndarray) -> None:
    answers = logits.argmax(-1)
    right, same = np.mean(answers == labels), np.mean(answers == expected.argmax(-1))
    print(f"{title}: {right:.2%} right, and {same:.2%} as the float model, of {len(labels)}")


def load_photos(folder: Path) -> np.ndarray:
    """As timm prepares them for its ResNet-18."""

    def square(path: Path) -> np.ndarray:
        photo = ImageOps.fit(Image.open(path).convert("RGB"), (236, 236), Image.Resampling.BICUBIC)
        return (np.float32(photo)[6:-6, 6:-6] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]

    return np.stack([np.float32(square(path)) for path in sorted(folder.glob("n*.JPEG"))])


def load_photos_for_vit(folder: Path) -> np.ndarray:
    photos = (Image.open(path).convert("RGB") for path in sorted(folder.glob("n*.JPEG")))
    squares = [photo.resize((224, 224), Image.Resampling.BILINEAR) for photo in photos]
    return np.float32(squares) / 127.5 - 1


def load_vit() -> keras.Model:
    preset = "hf://google/vit-base-patch16-224"
    classifier = keras_hub.models.ImageClassifier.from_preset(preset, preprocessor=None)
    image = keras.Input((224, 224, 3), name="image")
    return keras.Model(image, classifier(image))


def load_resnet() -> keras.Model:
    preset = "hf://timm/resnet18.a1_in1k"
    classifier = keras_hub.models.ImageClassifier.from_preset(preset, preprocessor=None)
    image = keras.Input((224, 224, 3), name="image")
    return keras.Model(image, classifier(image))


def resnet(photos: Path) -> None:
    """`photos` has one for each class, in class order. Every second one is for the test."""
    model, images = load_resnet(), load_photos(photos)
    seen, unseen, labels = images[::2], images[1::2], np.arange(len(images))[1::2]
    expected = model.predict(unseen, verbose=0)
    show_scores("float", expected, expected, labels)
    rules = [qdq.Rule("conv1_conv", "int8"), qdq.Rule("predictions", "int8")]
    for tune in (qdq.calibrate, qdq.optimize_weights):
        q = qdq.quantize_model(model, "w4a8", rules=rules, target="litert")
        with timed(tune.__name__):
            tune(q, seen)
        show_scores(tune.__name__, predict_with_file(q, unseen), expected, labels)


def optimized(model: keras.Model, seen: np.ndarray | Tokens) -> keras.Model:
    q = qdq.quantize_model(model, target="litert")
    with timed("optimize_weights"):
        qdq.optimize_weights(q, seen)
    return q


def vit(photos: Path) -> None:
    model, images = load_vit(), load_photos_for_vit(photos)
    unseen, labels = images[1::2], np.arange(len(images))[1::2]
    logits = predict_with_file(optimized(model, images[::16]), unseen)
    show_scores("float", expected := model.predict(unseen, verbose=0), expected, labels)
    show_scores("optimize_weights", logits, expected, labels)


def read_sentences(path: Path) -> tuple[list[str], np.ndarray]:
    labels, sentences = zip(
        *(line.split("\t") for line in path.read_text().splitlines()), strict=True
    )
    return list(sentences), np.int32(labels)


def tokenizer_of(preset: str) -> Callable[[list[str]], Tokens]:
    prepare = keras_hub.models.TextClassifierPreprocessor.from_preset(
        preset, sequence_length=LENGTH
    )
    return lambda sentences: {key: np.int32(x) for key, x in prepare(sentences).items()}


def load_sentiment_model(preset: str) -> keras.Model:
    """keras-hub converts only the backbone, so the head is read from the checkpoint."""
    import huggingface_hub
    import safetensors.numpy

    backbone = keras_hub.models.Backbone.from_preset(preset)
    inputs = {key: keras.Input((LENGTH,), dtype="int32", name=key) for key in backbone.input}
    head = [
        keras.layers.Dense(768, activation="relu", name="pre_classifier"),
        keras.layers.Dense(2, name="classifier"),
    ]
    model = keras.Model(inputs, head[1](head[0](backbone(inputs)[:, 0])))
    path = huggingface_hub.hf_hub_download(preset.removeprefix("hf://"), "model.safetensors")
    stored = safetensors.numpy.load_file(path)
    for layer in head:
        layer.set_weights([stored[f"{layer.name}.weight"].T, stored[f"{layer.name}.bias"]])
    return model


def searched(model: keras.Model, seen: Tokens) -> keras.Model:
    with timed("search_rules"):
        rules = qdq.search_rules(model, seen, target="litert")
    print(rules)
    q = qdq.quantize_model(model, rules=rules, target="litert")
    qdq.calibrate(q, seen, verbose=False)
    print(f"{share_at_8_bits(q):.1%} of the multiply-adds of dense layers have 8 bits")
    return q


def share_at_8_bits(q: keras.Model) -> float:
    work = collections.Counter[bool]()
    for layer in q.layers:
        if kernel := [w for w in layer.weights if w.name == "kernel"]:
            rows = layer.output.shape[1] if len(layer.output.shape) > 2 else 1
            work[layer.scheme.activations.num_bits == 8] += rows * math.prod(kernel[0].shape)
    return work[True] / work.total()


def predict_with_onnx_quantizer(
    model: keras.Model, seen: Tokens, unseen: Tokens, op_types: list[str] | None
) -> np.ndarray:
    """ONNX Runtime's static quantization of the float model, with a scale for each channel."""
    import onnxruntime
    from onnxruntime import quantization

    class Sentences(quantization.CalibrationDataReader):
        starts = iter(range(0, len(seen["token_ids"]), 8))

        def get_next(self) -> Tokens | None:
            return next(({key: x[n : n + 8] for key, x in seen.items()} for n in self.starts), None)

    # Plain tf2onnx can't convert Keras's GELU, so our own writer makes the float file.
    program = Program(qdq.quantize_model(model, "weights-int8", target="onnxruntime"), None, None)
    with tempfile.TemporaryDirectory() as folder:
        source, path = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        backend_for(program.target).write(program, source, Options(contents=Contents.FLOAT_MODEL))
        quantization.quant_pre_process(source, source, skip_symbolic_shape=True)
        options = {"per_channel": True, "op_types_to_quantize": op_types}
        # Without VNNI, its products with int8 weights would saturate.
        options |= dict.fromkeys(["activation_type", "weight_type"], quantization.QuantType.QUInt8)
        quantization.quantize_static(source, path, Sentences(), **options)
        session = onnxruntime.InferenceSession(path)
    starts = range(0, len(unseen["token_ids"]), 8)
    batches = ({key: x[n : n + 8] for key, x in unseen.items()} for n in starts)
    return np.concatenate([session.run(None, batch)[0] for batch in batches])


def distilbert(train: Path, test: Path) -> None:
    model, tokenize = load_sentiment_model(DISTILBERT), tokenizer_of(DISTILBERT)
    sentences, labels = read_sentences(test)
    seen, unseen = tokenize(read_sentences(train)[0][:512]), tokenize(sentences)
    expected = model.predict(unseen, verbose=0)
    show_scores("float", expected, expected, labels)
    logits = predict_with_file(optimized(model, seen), unseen)
    show_scores("optimize_weights", logits, expected, labels)
    show_scores("search_rules", predict_with_file(searched(model, seen), unseen), expected, labels)
    for op_types in (None, ["MatMul"]):
        logits = predict_with_onnx_quantizer(model, seen, unseen, op_types)
        show_scores(f"ONNX Runtime on {op_types or 'all ops'}", logits, expected, labels)


def minilm(train: Path, test: Path) -> None:
    """A sentence's embedding is the sum over its tokens, which has the direction of their mean."""
    preset = "hf://sentence-transformers/all-MiniLM-L6-v2"
    backbone, tokenize = keras_hub.models.Backbone.from_preset(preset), tokenizer_of(preset)
    inputs = {key: keras.Input((LENGTH,), dtype="int32", name=key) for key in backbone.input}
    mask = keras.ops.expand_dims(keras.ops.cast(inputs["padding_mask"], "float32"), -1)
    model = keras.Model(inputs, keras.ops.sum(backbone(inputs)["sequence_output"] * mask, axis=1))
    seen, unseen = (tokenize(read_sentences(path)[0][:1024]) for path in (train, test))
    expected = model.predict(unseen, verbose=0)
    for tune in (optimized, searched):
        embeddings = predict_with_file(tune(model, seen), unseen)
        cosines = -keras.losses.cosine_similarity(embeddings, expected)
        print(f"Cosine to float: mean {np.mean(cosines):.4f}, least {np.min(cosines):.4f}")


def gpt2(train: Path, test: Path) -> None:
    task, length = keras_hub.models.GPT2CausalLM.from_preset(language_model.PRESET), 512
    seen, unseen = (np.int32(task.preprocessor.tokenizer(p.read_text())) for p in (train, test))
    seen, unseen = (x[: len(x) // length * length].reshape(-1, length)[:28] for x in (seen, unseen))
    q = qdq.quantize_model(task, "weights-int4-g32", target="litert")
    with timed(f"optimize_weights on {seen.size:,} tokens"):
        qdq.optimize_weights(q, {"token_ids": seen, "padding_mask": np.ones_like(seen)})
    with tempfile.TemporaryDirectory() as folder:
        in_file = language_model.in_runtime(qdq.export(q, Path(folder, "gpt2.tflite")).path)
        for name, predict in {"float": task, "file": in_file}.items():
            score = language_model.perplexity(predict, unseen)
            print(f"{name}: perplexity {score:.3f} on {unseen.size:,} tokens")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    benchmarks = {run.__name__: run for run in (resnet, vit, distilbert, minilm, gpt2)}
    parser.add_argument("model", choices=benchmarks)
    parser.add_argument("data", type=Path, nargs="+", help="see docs/measurements.md")
    options = parser.parse_args()
    benchmarks[options.model](*options.data)
