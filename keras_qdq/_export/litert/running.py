"""Running a file in the LiteRT interpreter, with floats in and out."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from keras_qdq._export.backend import Draft, Runner
from keras_qdq._export.litert.flatbuffer import File
from keras_qdq._export.quiet import without_native_logs
from keras_qdq._export.result import ConversionError, Port
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._fake_quant import FakeQuant

_CURE = "Keep the layer in float with Rule(name, None), or export with format='saved_model'."


def load(draft: Draft, **options: Any) -> Runner:
    """If only weights are integers, the check spares the float copies that XNNPACK makes."""
    is_lean = "DEQUANTIZE" in draft.ops and not layers_of(draft.program.model, FakeQuant)
    lean = {"experimental_op_resolver_type": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES}
    with _as_conversion_errors(draft):
        allocate(draft, **lean if is_lean else options)
    interpreters: dict[Any, Interpreter] = {}

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        shapes = tuple(x.shape for x in inputs)
        with _as_conversion_errors(draft):
            if shapes not in interpreters:
                interpreters.clear()
                interpreters[shapes] = allocate(draft, shapes, **options)
            interpreter = interpreters[shapes]
            for number, x in encoded_inputs(draft, interpreter, inputs).items():
                interpreter.set_tensor(number, x)
            interpreter.invoke()
        outputs = (interpreter.get_tensor(y["index"]) for y in interpreter.get_output_details())
        return list(map(Port.decode, draft.outputs, outputs))

    return run


def describe(draft: Draft) -> dict[str, Any]:
    return {"runtime": "LiteRT"}


def allocate(draft: Draft, shapes: Any = (), **options: Any) -> Interpreter:
    with without_native_logs():  # LiteRT announces XNNPACK, and has no switch for that.
        interpreter = Interpreter(str(draft.path), **options)
        for details, shape in zip(interpreter.get_input_details(), shapes, strict=False):
            interpreter.resize_tensor_input(details["index"], shape)
        interpreter.allocate_tensors()
    return interpreter


def encoded_inputs(draft: Draft, interpreter: Interpreter, inputs: list[Any]) -> dict[int, Any]:
    """Returns the inputs as the file takes them, by the numbers of their tensors."""
    numbers = (details["index"] for details in interpreter.get_input_details())
    return dict(zip(numbers, map(Port.encode, draft.inputs, inputs), strict=True))


@contextlib.contextmanager
def _as_conversion_errors(draft: Draft) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        cause = f"{culprit(draft, str(error))} does not run in LiteRT: {error}"
        raise ConversionError(cause, _CURE) from error


def culprit(draft: Draft, message: str) -> str:
    """Returns the start of a sentence about the layer whose op a runtime's message numbers."""
    file = File.read(draft.path)
    ops = file.graph.operators or []
    numbers = [n for n in map(int, re.findall(r"number (\d+)", message)) if n < len(ops)]
    return draft.subject(file.name(ops[numbers[-1]].outputs[0]) if numbers else "")
