"""Runs and times a file in the LiteRT interpreter, taking and returning real values."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from keras_qdq._export.backend import Draft, Runner
from keras_qdq._export.litert.flatbuffer import File
from keras_qdq._export.quiet import without_native_logs
from keras_qdq._export.result import ConversionError, Port
from keras_qdq._internals.litert_api import delegated_ends
from keras_qdq.layers._plan import Arithmetic

RUNTIME = "LiteRT"
_CURE = "Keep the layer in float with Rule(name, None), or export with format='saved_model'."
# These ops are several times slower outside XNNPACK. Other built-in ops are cheap or vectorized.
_SLOW = """ADD BATCH_MATMUL CONV_2D CONV_3D DEPTHWISE_CONV_2D FULLY_CONNECTED MEAN MUL QUANTIZE RELU
    RELU6 SOFTMAX SUB SUM TRANSPOSE_CONV WHILE"""
_UNPACKING = ("DEQUANTIZE", "EMBEDDING_LOOKUP")


def load(draft: Draft, saves_memory: bool = False, **options: Any) -> Runner:
    """Loads the file in the interpreter.

    If only the weights are integers, `saves_memory` turns off XNNPACK, which would make a second
    float copy of each weight.
    """
    kinds = {wrapper.plan.arithmetic for wrapper in draft.program.wrappers}
    if saves_memory and not options and not kinds & {Arithmetic.INTEGER, Arithmetic.DYNAMIC}:
        options["experimental_op_resolver_type"] = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    with as_conversion_errors(draft):
        _allocate(draft, **options)
    interpreters: dict[Any, Interpreter] = {}

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        shapes = tuple(x.shape for x in inputs)
        with as_conversion_errors(draft):
            if shapes not in interpreters:
                interpreters.clear()
                interpreters[shapes] = _allocate(draft, shapes, **options)
            interpreter = interpreters[shapes]
            for number, x in _encoded_inputs(draft, interpreter, inputs).items():
                interpreter.set_tensor(number, x)
            interpreter.invoke()
        outputs = (interpreter.get_tensor(y["index"]) for y in interpreter.get_output_details())
        return list(map(Port.decode, draft.outputs, outputs))

    return run


def _allocate(draft: Draft, shapes: Any = (), **options: Any) -> Interpreter:
    with without_native_logs():  # LiteRT logs its use of XNNPACK, with no switch to stop that.
        interpreter = Interpreter(str(draft.path), **options)
        for details, shape in zip(interpreter.get_input_details(), shapes, strict=False):
            interpreter.resize_tensor_input(details["index"], shape)
        interpreter.allocate_tensors()
    return interpreter


def _encoded_inputs(draft: Draft, interpreter: Interpreter, inputs: list[Any]) -> dict[int, Any]:
    """Returns the inputs in the file's dtypes, keyed by tensor number."""
    numbers = (details["index"] for details in interpreter.get_input_details())
    return dict(zip(numbers, map(Port.encode, draft.inputs, inputs), strict=True))


@contextlib.contextmanager
def as_conversion_errors(
    draft: Draft, runtime: str = RUNTIME, cure: str = _CURE, kind: Any = (RuntimeError, ValueError)
) -> Iterator[None]:
    """Turns a runtime's error into a `ConversionError` that names the failing op's layer."""
    try:
        yield
    except kind as error:
        file = File.read(draft.path)
        ops = file.graph.operators or []
        numbers = [n for n in map(int, re.findall(r"number (\d+)", str(error))) if n < len(ops)]
        subject = draft.subject(file.name(ops[numbers[-1]].outputs[0]) if numbers else "")
        raise ConversionError(f"{subject} does not run in {runtime}: {error}", cure) from error


def one_inference(draft: Draft, inputs: list[np.ndarray]) -> Callable[[], object]:
    interpreter = _allocate(draft, [x.shape for x in inputs], num_threads=1)
    encoded = _encoded_inputs(draft, interpreter, inputs)

    def run() -> None:
        # Set the inputs each time, since the interpreter may reuse their memory.
        for number, x in encoded.items():
            interpreter.set_tensor(number, x)
        interpreter.invoke()

    return run


def slow_ops(draft: Draft, inputs: list[np.ndarray]) -> list[str]:
    file = File.read(draft.path)
    makers = {tensor: op for op in file.graph.operators or () for tensor in op.outputs}
    taken: set[int] = set()
    for starts, ends in delegated_ends(_allocate(draft, [x.shape for x in inputs])):
        pending = list(ends)
        for tensor in pending:
            if tensor in makers and tensor not in starts and id(makers[tensor]) not in taken:
                taken.add(id(makers[tensor]))
                pending += list(makers[tensor].inputs)
    varying = {*makers, *file.graph.inputs}

    def is_slow(op: schema.OperatorT) -> bool:
        if (kind := file.kind(op)) in _UNPACKING:
            return varying.isdisjoint(op.inputs)  # It unpacks a weight on every run.
        is_on_indices = kind != "WHILE" and file.dtype(op.outputs[0]) in ("int32", "int64")
        return kind in _SLOW.split() and not is_on_indices

    left = (op for op in file.graph.operators or () if id(op) not in taken)
    slow = [(file.name(op.outputs[0]), file.kind(op)) for op in filter(is_slow, left)]
    return [f"{draft.layers[name]}: {kind}" for name, kind in slow]
