"""Running a file in the LiteRT interpreter, with floats in and out."""

import bisect
import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from keras_qdq._export.backend import Runner
from keras_qdq._export.litert.flatbuffer import File, short_name
from keras_qdq._export.program import Program
from keras_qdq._export.quiet import without_native_logs
from keras_qdq._export.result import ConversionError, Port

# For axes of a free size, in the order in which they are tried.
_TRIAL_SIZES = (1, 32, 64, 256, 8)
_CURE = "Keep the layer in float with Rule(name, None), or export with format='saved_model'."


def load(path: Path, program: Program, **options: Any) -> Runner:
    content = path.read_bytes()
    with _as_conversion_errors(content, program):
        allocate(content, **options)
    return _runner(content, program, **options)


def load_activations(path: Path, program: Program, names: list[str], **options: Any) -> Runner:
    return _runner(showing(path, names), program, **options)


def showing(path: Path, names: list[str]) -> bytes:
    """The file with these tensors for outputs. So they stay readable, and the kernels the same."""
    file = File.read(path)
    numbers = {short_name(tensor): number for number, tensor in enumerate(file.tensors)}
    return _with_outputs(file, [numbers[name] for name in names])


def with_true_shapes(content: bytes, program: Program) -> bytes | bytearray:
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
            return edited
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
        interpreter = allocate(content, input_shapes, experimental_op_resolver_type=resolver)
        if read() is None:
            return None
        for entry in interpreter.get_input_details():  # Computed shapes are known only after a run.
            interpreter.set_tensor(entry["index"], np.ones(entry["shape"], entry["dtype"]))
        interpreter.invoke()
    except (RuntimeError, ValueError):
        return None
    return read()


def _runner(content: bytes, program: Program, **options: Any) -> Runner:
    interpreters: dict[Any, Interpreter] = {}

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        shapes = tuple(x.shape for x in inputs)
        with _as_conversion_errors(content, program):
            if shapes not in interpreters:
                interpreters.clear()
                interpreters[shapes] = allocate(content, shapes, **options)
            interpreter = interpreters[shapes]
            for number, x in encoded_inputs(interpreter, inputs).items():
                interpreter.set_tensor(number, x)
            interpreter.invoke()
        outputs = interpreter.get_output_details()
        return [_port(entry).decode(interpreter.get_tensor(entry["index"])) for entry in outputs]

    return run


def allocate(content: bytes, shapes: Any = (), **options: Any) -> Interpreter:
    with without_native_logs():
        interpreter = Interpreter(model_content=content, **options)
        for details, shape in zip(interpreter.get_input_details(), shapes, strict=False):
            interpreter.resize_tensor_input(details["index"], shape)
        interpreter.allocate_tensors()
    return interpreter


def encoded_inputs(interpreter: Interpreter, inputs: list[np.ndarray]) -> dict[int, np.ndarray]:
    """As the file takes them, by tensor."""
    pairs = zip(interpreter.get_input_details(), inputs, strict=True)
    return {details["index"]: _port(details).encode(x) for details, x in pairs}


def _with_outputs(file: File, tensors: Any) -> bytes:
    file.graph.outputs, file.model.signatureDefs = list(tensors), None
    return file.to_bytes()


@contextlib.contextmanager
def _as_conversion_errors(content: bytes, program: Program) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        subject = culprit(content, program, str(error), _loads)
        raise ConversionError(f"{subject} does not run in LiteRT: {error}", _CURE) from error


def _loads(content: bytes) -> bool:
    try:
        allocate(content)
    except (RuntimeError, ValueError):
        return False
    return True


def culprit(content: bytes, program: Program, message: str, works: Callable[[bytes], bool]) -> str:
    """The layer of the op that the message names, or else of the first that does not work."""

    def fails_up_to(number: int) -> bool:
        tensors = [tensor for op in ops[: number + 1] for tensor in op.outputs]
        return not works(_with_outputs(File(content), tensors))

    file = File(content)
    ops = file.graph.operators
    numbers = [int(n) for n in re.findall(r"Node number (\d+)", message) if int(n) < len(ops)]
    number = numbers[0] if numbers else bisect.bisect(range(len(ops)), False, key=fails_up_to)
    return subject_of(file, ops[number], program) if number < len(ops) else program.subject("")


def subject_of(file: File, op: schema.OperatorT, program: Program) -> str:
    """The start of a sentence about the layer that `op` comes from."""
    layer = layer_of(file, op, program)
    return f"{'Model' if layer == program.model.name else 'Layer'} {layer!r}"


def layer_of(file: File, op: schema.OperatorT, program: Program) -> str:
    name = file.name(op.outputs[0])
    layer, is_ours, _ = name.partition(":")
    return layer if is_ours and ";" not in layer else program.blame(name)[0]


def _port(details: dict[str, Any]) -> Port:
    return Port("", (), np.dtype(details["dtype"]).name, *details["quantization"])
