"""Runs and times a file in ONNX Runtime's CPU provider."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from keras_qdq._export.backend import Draft, Runner
from keras_qdq._export.result import ConversionError

RUNTIME = "ONNX Runtime"
_FLOAT_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def load(draft: Draft, saves_memory: bool = False) -> Runner:
    settings, names = onnxruntime.SessionOptions(), [port.name for port in draft.inputs]
    settings.enable_cpu_mem_arena = not saves_memory
    session = _session(draft, settings, disabled_optimizers=["ConstantFolding"] * saves_memory)

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        with _as_conversion_errors(draft):
            return list(session.run(None, dict(zip(names, inputs, strict=True))))

    return run


def one_inference(draft: Draft, inputs: list[np.ndarray]) -> Callable[[], object]:
    settings, names = onnxruntime.SessionOptions(), [port.name for port in draft.inputs]
    settings.intra_op_num_threads = 1
    named = dict(zip(names, inputs, strict=True))
    return functools.partial(_session(draft, settings).run, None, named)


def slow_ops(draft: Draft, inputs: list[np.ndarray]) -> list[str]:
    """Lists the convolutions and matrix products that the runtime runs on dequantized data."""
    if "DequantizeLinear" not in draft.ops:
        return []
    with tempfile.TemporaryDirectory(dir=draft.path.parent) as folder:
        settings = onnxruntime.SessionOptions()
        settings.optimized_model_filepath = optimized = str(Path(folder, "optimized.onnx"))
        key = "session.optimized_model_external_initializers_file_name"
        settings.add_session_config_entry(key, "weights")
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        _session(draft, settings)
        nodes = onnx.load(optimized, load_external_data=False).graph.node
    dequantized: set[str] = set()
    slow = []
    for node in nodes:
        is_reached = not dequantized.isdisjoint(node.input)
        if is_reached and node.op_type.removeprefix("Fused") in _FLOAT_PRODUCTS:
            slow.append(f"{draft.layer_in(node.name)}: {node.op_type}")
        elif node.op_type != "QuantizeLinear" and (is_reached or "Dequantize" in node.op_type):
            dequantized.update(node.output)
    return slow


def _session(draft: Draft, settings: Any = None, **options: Any) -> onnxruntime.InferenceSession:
    settings = settings or onnxruntime.SessionOptions()
    settings.log_severity_level = 4  # Log nothing, since errors are also raised as exceptions.
    with _as_conversion_errors(draft):
        providers = ["CPUExecutionProvider"]
        return onnxruntime.InferenceSession(draft.path, settings, providers, **options)


@contextlib.contextmanager
def _as_conversion_errors(draft: Draft) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The runtime's errors have no common class.
        cause = f"{draft.subject(str(error))} does not run in {RUNTIME}: {error}"
        raise ConversionError(cause) from error
