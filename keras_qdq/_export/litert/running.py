"""Running a file in the LiteRT interpreter, with floats in and out."""

from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from keras_qdq._export.backend import Runner
from keras_qdq._export.litert.flatbuffer import File
from keras_qdq._export.program import Program
from keras_qdq._export.result import ExportError


def load(path: Path, program: Program) -> Runner:
    return _runner(path.read_bytes())


def load_activations(path: Path, program: Program, names: list[str]) -> Runner:
    # As outputs they stay readable without giving up the optimized kernels.
    file = File.read(path)
    numbers = {file.name(number): number for number in range(len(file.tensors))}
    file.graph.outputs, file.model.signatureDefs = [numbers[name] for name in names], None
    return _runner(file.to_bytes())


def _runner(content: bytes) -> Runner:
    interpreters: dict[Any, Interpreter] = {}

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        shapes = tuple(x.shape for x in inputs)
        try:
            if shapes not in interpreters:
                interpreters.clear()
                interpreters[shapes] = _allocate(content, shapes)
            interpreter = interpreters[shapes]
            for details, x in zip(interpreter.get_input_details(), inputs, strict=True):
                interpreter.set_tensor(details["index"], _encode(x, details))
            interpreter.invoke()
        except (RuntimeError, ValueError) as error:
            raise ExportError(
                f"LiteRT could not run the file: {error}\nIf that concerns a shape, export with a "
                "fixed `batch_size`."
            ) from error
        outputs = interpreter.get_output_details()
        return [_decode(interpreter.get_tensor(details["index"]), details) for details in outputs]

    return run


def _allocate(content: bytes, shapes: Any) -> Interpreter:
    interpreter = Interpreter(model_content=content)
    for details, shape in zip(interpreter.get_input_details(), shapes, strict=True):
        interpreter.resize_tensor_input(details["index"], shape)
    interpreter.allocate_tensors()
    return interpreter


def _encode(x: np.ndarray, details: dict[str, Any]) -> np.ndarray:
    scale, zero_point = details["quantization"]
    if not scale:
        return x
    limits = np.iinfo(details["dtype"])
    rounded = np.rint(x / np.float32(scale)) + zero_point
    return np.clip(rounded, limits.min, limits.max).astype(details["dtype"])


def _decode(y: np.ndarray, details: dict[str, Any]) -> np.ndarray:
    scale, zero_point = details["quantization"]
    return (y.astype(np.float32) - zero_point) * np.float32(scale) if scale else y
