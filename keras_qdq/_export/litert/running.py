"""Running a file in the LiteRT interpreter, with floats in and out."""

import bisect
import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from keras_qdq._export.backend import Runner
from keras_qdq._export.litert.flatbuffer import File, short_name
from keras_qdq._export.program import Program
from keras_qdq._export.quiet import without_native_logs
from keras_qdq._export.result import ConversionError

# For axes of a free size, in the order in which they are tried.
_TRIAL_SIZES = (1, 32, 64, 256, 8)
_CURE = "Keep the layer in float with Rule(name, None), or export with format='saved_model'."


def load(path: Path, program: Program) -> Runner:
    content = path.read_bytes()
    with _as_conversion_errors(content, program):
        _allocate(content)
    return _runner(content, program)


def load_activations(path: Path, program: Program, names: list[str]) -> Runner:
    # As outputs they stay readable without giving up the optimized kernels.
    file = File.read(path)
    numbers = {short_name(tensor): number for number, tensor in enumerate(file.tensors)}
    return _runner(_with_outputs(file, [numbers[name] for name in names]), program)


def with_true_shapes(content: bytes, program: Program) -> bytes:
    """The file with the static shapes that its tensors have for one sample.

    The converter writes 1 for every free size, also where that is a multiple of the batch.
    Interpreters work shapes out again, but microcontrollers and compilers take them as written.
    """
    specs = program.input_specs
    if all(spec.shape.is_fully_defined() for spec in specs):
        return content
    trials = [[[n or size for n in spec.shape[1:]] for spec in specs] for size in _TRIAL_SIZES]
    trials += [[shape[1:] for shape in program.sample_shapes]] if program.sample_shapes else []
    for sizes in dict.fromkeys(tuple(map(tuple, trial)) for trial in trials):
        shapes = [(spec.shape[0] or 1, *rest) for spec, rest in zip(specs, sizes, strict=True)]
        if (found := _shapes_for(content, shapes)) is not None:
            edited = bytearray(content)
            graph = schema.Model.GetRootAs(edited).Subgraphs(0)
            for number in found.keys() & range(graph.TensorsLength()):
                tensor = graph.Tensors(number)
                if tensor.ShapeSignatureLength() == len(found[number]) > 0:
                    tensor.ShapeAsNumpy()[:] = found[number]
            return bytes(edited)
    return content


def _shapes_for(content: bytes, input_shapes: Any) -> dict[int, np.ndarray] | None:
    """Each tensor's shape, or None if the model does not take inputs of that size."""

    def read() -> dict[int, np.ndarray] | None:
        details = interpreter.get_tensor_details()
        is_empty = any(
            ((entry["shape"] <= 0) & (entry["shape_signature"] < 0)).any()
            for entry in details
            if len(entry["shape"]) == len(entry["shape_signature"])
        )
        return None if is_empty else {entry["index"]: entry["shape"] for entry in details}

    try:
        resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        interpreter = _allocate(content, input_shapes, experimental_op_resolver_type=resolver)
        if read() is None:
            return None
        for entry in interpreter.get_input_details():  # Computed shapes are known only after a run.
            interpreter.set_tensor(entry["index"], np.ones(entry["shape"], entry["dtype"]))
        interpreter.invoke()
    except (RuntimeError, ValueError):
        return None
    return read()


def _runner(content: bytes, program: Program) -> Runner:
    interpreters: dict[Any, Interpreter] = {}

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        shapes = tuple(x.shape for x in inputs)
        with _as_conversion_errors(content, program):
            if shapes not in interpreters:
                interpreters.clear()
                interpreters[shapes] = _allocate(content, shapes)
            interpreter = interpreters[shapes]
            for details, x in zip(interpreter.get_input_details(), inputs, strict=True):
                interpreter.set_tensor(details["index"], _encode(x, details))
            interpreter.invoke()
        outputs = interpreter.get_output_details()
        return [_decode(interpreter.get_tensor(details["index"]), details) for details in outputs]

    return run


def _allocate(content: bytes, shapes: Any = (), **options: Any) -> Interpreter:
    with without_native_logs():
        interpreter = Interpreter(model_content=content, **options)
        for details, shape in zip(interpreter.get_input_details(), shapes, strict=False):
            interpreter.resize_tensor_input(details["index"], shape)
        interpreter.allocate_tensors()
    return interpreter


def _with_outputs(file: File, tensors: Any) -> bytes:
    file.graph.outputs, file.model.signatureDefs = list(tensors), None
    return file.to_bytes()


@contextlib.contextmanager
def _as_conversion_errors(content: bytes, program: Program) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise ConversionError(
            f"{_culprit(content, program, str(error))} does not run in LiteRT: {error}", _CURE
        ) from error


def _culprit(content: bytes, program: Program, message: str) -> str:
    """The layer of the op that the message names, or else of the first that does not load."""

    def fails_up_to(number: int) -> bool:
        try:
            _allocate(
                _with_outputs(File(content), [t for op in ops[: number + 1] for t in op.outputs])
            )
        except (RuntimeError, ValueError):
            return True
        return False

    file = File(content)
    ops = file.graph.operators
    numbers = [int(n) for n in re.findall(r"Node number (\d+)", message) if int(n) < len(ops)]
    number = numbers[0] if numbers else bisect.bisect(range(len(ops)), False, key=fails_up_to)
    name = file.name(ops[number].outputs[0]) if number < len(ops) else ""
    layer, is_ours, _ = name.partition(":")
    return f"Layer {layer!r}" if is_ours and ";" not in layer else program.subject(name)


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
