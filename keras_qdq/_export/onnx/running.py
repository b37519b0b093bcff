"""Running a file in a default session of ONNX Runtime."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from keras_qdq._export.backend import Runner
from keras_qdq._export.onnx.converting import AXES_ATTRIBUTE
from keras_qdq._export.program import Program
from keras_qdq._export.result import ExportError


def load(path: Path, program: Program) -> Runner:
    return _runner(path.read_bytes(), program)


def load_activations(path: Path, program: Program, names: list[str]) -> Runner:
    # As outputs they stay readable without giving up the fused kernels.
    model = onnx.load_from_string(path.read_bytes())
    by_name = {node.name: node for node in model.graph.node}
    nodes = [by_name[name] for name in names]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in nodes)
    orders = [json.loads(node.doc_string)[AXES_ATTRIBUTE] for node in nodes]
    run = _runner(model.SerializeToString(), program)

    def run_in_keras_layout(inputs: list[np.ndarray]) -> list[np.ndarray]:
        pairs = zip(run(inputs), orders, strict=True)
        return [y.transpose(order) if order else y for y, order in pairs]

    return run_in_keras_layout


def _runner(content: bytes, program: Program) -> Runner:
    with _as_export_errors():
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        with _as_export_errors():
            return list(session.run(None, dict(zip(program.input_names, inputs, strict=True))))

    return run


@contextlib.contextmanager
def _as_export_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors have no common class.
        raise ExportError(
            f"ONNX Runtime could not run the file: {error}\nIf that concerns a shape, export with "
            "a fixed `batch_size`."
        ) from error
