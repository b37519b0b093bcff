"""A bare inference in ONNX Runtime, and the products for which it finds no integer kernel."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from keras_qdq._export.onnx import operators
from keras_qdq._export.program import Program

_IN_FLOAT = {*operators.PRODUCTS, "Einsum", "FusedConv", "FusedGemm", "FusedMatMul"}


def one_inference(path: Path, inputs: list[np.ndarray]) -> Callable[[], object]:
    session = _session(path, onnxruntime.SessionOptions())
    names = [port.name for port in session.get_inputs()]
    return functools.partial(session.run, None, dict(zip(names, inputs, strict=True)))


def slow_ops(path: Path, program: Program, inputs: list[np.ndarray]) -> list[str]:
    """Those that it feeds by dequantizing on each run, once it has optimized the graph."""
    if all(node.op_type != operators.DEQUANTIZE for node in onnx.load(path).graph.node):
        return []
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        settings = onnxruntime.SessionOptions()
        settings.optimized_model_filepath = optimized = str(Path(folder, "optimized.onnx"))
        settings.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "weights"
        )
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        _session(path, settings)
        nodes = onnx.load(optimized, load_external_data=False).graph.node
    dequantized: set[str] = set()
    slow = []
    for node in nodes:
        is_reached = not dequantized.isdisjoint(node.input)
        if is_reached and node.op_type in _IN_FLOAT:
            slow.append(f"{program.blame(node.name)[0]}: {node.op_type}")
        elif node.op_type == operators.DEQUANTIZE or (
            is_reached and node.op_type != operators.QUANTIZE
        ):
            dequantized.update(node.output)
    return slow


def _session(path: Path, settings: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
