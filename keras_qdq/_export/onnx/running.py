"""Running a file in a default session of ONNX Runtime."""

import collections
import contextlib
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from keras_qdq._export.backend import Options, Runner
from keras_qdq._export.onnx.operators import nested
from keras_qdq._export.program import Program
from keras_qdq._export.result import ConversionError, Port
from keras_qdq._internals.tf2onnx_api import AXES_ATTRIBUTE


def load(path: Path, program: Program) -> Runner:
    """The check folds no weights, which would take the memory of the float model."""
    _session(path, program, disabled_optimizers=["ConstantFolding"])
    return _runner(path, program)


def describe(path: Path, program: Program, options: Options) -> dict[str, Any]:
    graph = onnx.load_from_string(path.read_bytes()).graph

    def port(value: onnx.ValueInfoProto) -> Port:
        kind = value.type.tensor_type
        shape = tuple(size.dim_value or None for size in kind.shape.dim)
        return Port(value.name, shape, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name)

    return {
        "inputs": list(map(port, graph.input)),
        "outputs": list(map(port, graph.output)),
        "ops": dict(collections.Counter(n.op_type for node in graph.node for n in nested(node))),
        "runtime": "ONNX Runtime",
    }


def load_activations(path: Path, program: Program, names: list[str]) -> Runner:
    # As outputs they stay readable without giving up the fused kernels.
    model = onnx.load_from_string(path.read_bytes())
    labels = [(json.loads(node.doc_string), node) for node in model.graph.node if node.doc_string]
    by_name = {label["name"]: node for label, node in labels}
    nodes = [by_name[name] for name in names]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in nodes)
    orders = [json.loads(node.doc_string)[AXES_ATTRIBUTE] for node in nodes]
    run = _runner(model.SerializeToString(), program)

    def run_in_keras_layout(inputs: list[np.ndarray]) -> list[np.ndarray]:
        pairs = zip(run(inputs), orders, strict=True)
        return [y.transpose(order) if order else y for y, order in pairs]

    return run_in_keras_layout


def _session(model: Path | bytes, program: Program, **options: Any) -> onnxruntime.InferenceSession:
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4  # Its errors arrive as exceptions too.
    with _as_export_errors(program):
        return onnxruntime.InferenceSession(model, settings, ["CPUExecutionProvider"], **options)


def _runner(model: Path | bytes, program: Program) -> Runner:
    start = functools.cache(lambda: _session(model, program))

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        session = start()
        with _as_export_errors(program):
            return list(session.run(None, dict(zip(program.input_names, inputs, strict=True))))

    return run


@contextlib.contextmanager
def _as_export_errors(program: Program) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors have no common class.
        cause = f"{program.subject(str(error))} does not run in ONNX Runtime: {error}"
        raise ConversionError(cause) from error
