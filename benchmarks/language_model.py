"""Pretrained GPT-2 with grouped weights: perplexity, file size, time and memory.

keras-hub needs an older Keras, so `make language-model TEXT=...` runs this in its environment.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import keras
import keras_hub
import numpy as np

import keras_qdq as qdq

PRESET = "hf://openai-community/gpt2"
FILES = {"litert": "gpt2.tflite", "onnxruntime": "gpt2.onnx"}


def perplexity(predict: Callable[[dict[str, np.ndarray]], np.ndarray], ids: np.ndarray) -> float:
    """Over windows that do not overlap."""
    losses = []
    for window in ids[:, None]:
        logits = predict({"token_ids": window, "padding_mask": np.ones_like(window)})
        loss = keras.losses.sparse_categorical_crossentropy(window[0, 1:], logits[0, :-1], True)
        losses.append(np.mean(loss))
    return float(np.exp(np.mean(losses)))


def in_runtime(path: Path) -> Callable[[dict[str, np.ndarray]], np.ndarray]:
    if path.suffix == ".onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        return lambda inputs: session.run(None, inputs)[0]
    from ai_edge_litert.interpreter import Interpreter

    run = Interpreter(str(path), num_threads=2).get_signature_runner()
    return lambda inputs: next(iter(run(**inputs).values()))


def memory(field: str) -> int:
    """In bytes. It needs Linux."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def measure(text: Path, scheme: str, target: str, length: int, windows: int | None) -> None:
    task = keras_hub.models.GPT2CausalLM.from_preset(PRESET)
    ids = np.int32(task.preprocessor.tokenizer(text.read_text()))
    ids = ids[: len(ids) // length * length].reshape(-1, length)[:windows]
    started = time.perf_counter()
    q = qdq.quantize_model(task, scheme, target=target)
    print(f"{scheme} for {target}: quantize_model took {time.perf_counter() - started:.1f} s")
    with tempfile.TemporaryDirectory() as folder:
        Path("/proc/self/clear_refs").write_text("5")  # It resets the peak.
        before, started = memory("VmRSS"), time.perf_counter()
        report = qdq.export(q, Path(folder, FILES[target]))
        added = (memory("VmHWM") - before) / (4 * task.count_params())
        print(
            f"export took {time.perf_counter() - started:.1f} s, and {added:.2f} times the float "
            f"weights of memory. The file has {report.size_bytes:,} bytes."
        )
        forms = {"float": task, "quantized": q, "file": in_runtime(report.path)}
        for name, predict in forms.items():
            print(f"{name}: perplexity {perplexity(predict, ids):.3f} on {ids.size:,} tokens")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="WikiText-2's test.txt")
    parser.add_argument("--scheme", default="weights-int4-g32")
    parser.add_argument("--target", choices=FILES, help="by default, each in a process of its own")
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--windows", type=int, help="by default, all of the text")
    keras.utils.disable_interactive_logging()
    if (options := parser.parse_args()).target:
        measure(**vars(options))
    for target in () if options.target else FILES:
        subprocess.run([sys.executable, *sys.argv, "--target", target], check=True)
