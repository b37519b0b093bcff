"""Generating text with SmolLM2-135M-Instruct: speed, perplexity, and a model of over 2 GB.

keras-hub needs an older Keras, so `make generation ARGS=...` runs this in its environment.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import keras_hub
import litert_lm
import numpy as np
import onnxruntime
import onnxruntime_genai as genai
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from language_model import memory, perplexity

import keras_qdq as qdq

PRESET = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMES = {"int8": "dynamic-int8", "int4": "dynamic-int4-g32"}
FORMATS = {"model.litertlm": None, "genai": "onnxruntime-genai"}
PROMPT_TOKENS, NEW_TOKENS, CONTEXT, ROUNDS = 240, 32, 512, 9
"""So the new tokens have 256 tokens of context on average."""
WINDOW, WINDOWS, LORA_STEPS = 512, 28, 100

Timer = Callable[[], tuple[float, float]]
"""Returns the milliseconds for a new token, and the prompt's tokens in a second."""


def in_genai(folder: Path, threads: int) -> Timer:
    config, options = genai.Config(str(folder)), {"intra_op_num_threads": threads}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
    model = genai.Model(config)

    def run() -> tuple[float, float]:
        settings = genai.GeneratorParams(model)
        settings.set_search_options(max_length=CONTEXT, min_length=CONTEXT)
        generator, started = genai.Generator(model, settings), time.perf_counter()
        generator.append_tokens(np.arange(PROMPT_TOKENS) + 100)
        generator.generate_next_token()
        prefilled = time.perf_counter()
        for _ in range(NEW_TOKENS):
            generator.generate_next_token()
        per_token = (time.perf_counter() - prefilled) / NEW_TOKENS
        return 1e3 * per_token, PROMPT_TOKENS / (prefilled - started)

    return run


def in_litert_lm(path: Path, threads: int) -> Timer:
    backend = litert_lm.Backend.CPU(thread_count=threads)
    engine = litert_lm.Engine(str(path), backend, cache_dir=":nocache", enable_benchmark=True)

    def run() -> tuple[float, float]:
        with engine.create_session(max_output_tokens=NEW_TOKENS) as session:
            session.run_prefill([" one two three four" * (PROMPT_TOKENS // 4)])
            session.run_decode()
            timing = session.get_benchmark_info()
        return 1e3 / timing.last_decode_tokens_per_second, timing.last_prefill_tokens_per_second

    return run


def without_cache(path: Path, threads: int) -> Timer:
    """Such a file computes the whole sequence for each token."""
    ids = np.arange(PROMPT_TOKENS + NEW_TOKENS // 2, dtype=np.int32)[None] + 100
    inputs = {"token_ids": ids, "padding_mask": np.ones_like(ids)}
    if path.suffix == ".onnx":
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, settings)
    else:
        session = Interpreter(str(path), num_threads=threads).get_signature_runner()

    def run() -> tuple[float, float]:
        started = time.perf_counter()
        session.run(None, inputs) if path.suffix == ".onnx" else session(**inputs)
        seconds = time.perf_counter() - started
        return 1e3 * seconds, ids.size / seconds

    return run


def speed(folder: Path, peers: Path) -> None:
    """`peers` has the folders `int8` and `int4` from onnxruntime-genai's own builder."""
    task = keras_hub.models.CausalLM.from_preset(PRESET)
    litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
    for width, scheme in SCHEMES.items():
        q = qdq.quantize_model(task, scheme)
        files = {peers / width: in_genai}
        for name, format in FORMATS.items():
            path = qdq.export(q, folder / width / name, format=format, context_length=CONTEXT).path
            files[path] = in_genai if format else in_litert_lm
        for name in ("whole.tflite", "whole.onnx"):
            files[qdq.export(q, folder / width / name).path] = without_cache
        for threads in (1, 2):
            timers = [load(path, threads) for path, load in files.items()]
            medians = np.median([[run() for run in timers] for _ in range(ROUNDS)], axis=0)
            for path, (per_token, prefill) in zip(files, medians, strict=True):
                size = sum(own.stat().st_size for own in (path, *path.glob("*.onnx*")))
                print(
                    f"{width}, {threads} thread(s), {path.name}: {per_token:.2f} ms a token, "
                    f"{per_token / medians[0, 0]:.2f} of the builder's; prefill {prefill:,.0f} "
                    f"tokens a second; {size / 1e6:.0f} MB"
                )


def quality(folder: Path, train: Path, test: Path) -> None:
    """The float model gets the same LoRA run, since training on this text helps by itself."""
    task = keras_hub.models.CausalLM.from_preset(PRESET)
    seen, unseen = (np.int32(task.preprocessor.tokenizer(p.read_text())) for p in (train, test))
    seen, unseen = (x[: len(x) // WINDOW * WINDOW].reshape(-1, WINDOW) for x in (seen, unseen))
    task.preprocessor = None

    def inputs(ids: np.ndarray) -> dict[str, np.ndarray]:
        return {"token_ids": ids, "padding_mask": np.ones_like(ids)}

    def show(name: str, model: Any) -> None:
        predict = tf.function(lambda x: model(x), autograph=False)
        print(f"{name}: perplexity {perplexity(predict, unseen[:WINDOWS]):.2f}", flush=True)

    show("float", task)
    for scheme in SCHEMES.values():
        show(scheme, qdq.quantize_model(task, scheme, target="litert"))
    task.backbone.enable_lora(rank=8)
    q = qdq.quantize_model(task, SCHEMES["int4"], target="litert")
    qdq.optimize_weights(q, inputs(seen[:WINDOWS]), verbose=False)
    show("after optimize_weights", q)
    ids = seen[WINDOWS : WINDOWS + LORA_STEPS]
    for name, model in {"after QAT with LoRA": q, "float with LoRA": task}.items():
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(5e-4), loss, jit_compile=False)
        model.fit(inputs(ids[:, :-1]), ids[:, 1:], batch_size=1, verbose=0)
        show(name, model)


def large(folder: Path) -> None:
    """A Llama with random weights, and SmolLM2's tokenizer."""
    preprocessor = keras_hub.models.CausalLMPreprocessor.from_preset(PRESET)
    for layers in (4, 36):
        backbone = keras_hub.models.Llama3Backbone(49152, layers, 16, 2048, 8192, 4)
        task = keras_hub.models.Llama3CausalLM(backbone, preprocessor)
        q = qdq.quantize_model(task, "dynamic-int8")
        del task, backbone
        for name, format in FORMATS.items():
            Path("/proc/self/clear_refs").write_text("5")  # It resets the peak.
            before, started = memory("VmRSS"), time.perf_counter()
            report = qdq.export(q, folder / name, format=format, context_length=CONTEXT)
            print(
                f"{layers} layers, {name}: {report.size_bytes:,} bytes in "
                f"{time.perf_counter() - started:.0f} s, with "
                f"{(memory('VmHWM') - before) / 1e6:,.0f} MB more memory",
                flush=True,
            )
    for name, format in FORMATS.items():
        print(qdq.export(q, folder / name, format=format, context_length=CONTEXT, verify="Hello"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    benchmarks = {run.__name__: run for run in (speed, quality, large)}
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("paths", type=Path, nargs="*", help="see docs/measurements.md")
    options = parser.parse_args()
    keras.utils.disable_interactive_logging()
    with tempfile.TemporaryDirectory() as scratch:
        benchmarks[options.benchmark](Path(scratch), *options.paths)
