"""Turns a program into calls of C kernels, with their ports, states and memory plan."""

import dataclasses
from typing import Any

import numpy as np

from keras_qdq._export.backend import Contents, Options
from keras_qdq._export.c import constants
from keras_qdq._export.c.call_list import CallList, new_tensor
from keras_qdq._export.c.calls import Struct, Tensor
from keras_qdq._export.c.memory import MemoryPlan, plan_memory
from keras_qdq._export.c.translation import translate
from keras_qdq._export.pipeline import captured, lowered
from keras_qdq._export.program import Program
from keras_qdq._export.result import ExportError, Port
from keras_qdq._export.streaming.program import StreamingProgram
from keras_qdq._graph import Graph, Value
from keras_qdq._graph.shapes import product
from keras_qdq._targets.lowering import FloatOp

_MOST_VALUES = 2**27
"""The most values in one tensor, since the C kernels hold its bit offsets in 32-bit integers."""


@dataclasses.dataclass(frozen=True)
class Network:
    graph: Graph
    inputs: list[Port]
    outputs: list[Port]
    """As in every format, the last inputs and the last outputs are the states."""
    arguments: dict[str, Port]
    """The ports that the `run` function takes, by their names in C."""
    states: list[Tensor]
    plan: MemoryPlan
    float_ops: list[FloatOp]


def build(program: Program, options: Options) -> Network:
    graph, output_names = captured(program, options)
    graph, float_ops = lowered(graph, program, options)
    _check_sizes(graph)
    inputs = list(map(_port, graph.inputs, program.input_names))
    outputs = list(map(_port, graph.outputs, output_names))
    count = len(program.slots) if isinstance(program, StreamingProgram) else 0
    states = [new_tensor(x.type, is_state=True) for x in graph.inputs[len(inputs) - count :]]
    updated = [] if options.contents is Contents.EVERY_LAYER else states
    calls, arguments, tensors = CallList(), {}, []
    for n, port in enumerate(inputs[: len(inputs) - len(states)]):
        arguments[name := f"input_{n}"], calls.layer = port, port.name
        tensors.append(_read(calls, graph.inputs[n], name))
    results = translate(calls, graph, tensors + states)
    for n, port in enumerate(outputs[: len(outputs) - len(updated)]):
        arguments[name := f"output_{n}"] = port
        calls.layer = graph.outputs[n].node.origin.layer or port.name
        _write(calls, graph.outputs[n], results[n], name)
    calls.layer = "next states"
    calls.assign(updated, results[len(results) - len(updated) :])
    plan = plan_memory(calls.statements, [state.buffer for state in states])
    return Network(graph, inputs, outputs, arguments, states, plan, float_ops)


def _check_sizes(graph: Graph) -> None:
    for node in graph.all_operations():
        for shape in (x.shape for x in (*node.inputs, *node.outputs)):
            if (size := product(shape) or 0) > _MOST_VALUES:
                raise ExportError(
                    f"Layer {node.origin.layer!r} has a tensor of {size:,} values, and plain C "
                    f"takes at most {_MOST_VALUES:,}. Use a smaller batch, or the target 'litert'."
                )


def _port_tensor(x: Value, name: str) -> Tensor:
    return new_tensor(x.type, bits=8 * np.dtype(x.dtype).itemsize, port=name)


def _read(calls: CallList, x: Value, name: str) -> Tensor:
    """Returns the tensor of an input port, saturated and packed if its codes have under 8 bits.

    The port itself has a whole byte for each such code.
    """
    tensor = _port_tensor(x, name)
    if not x.grid or x.grid.element.num_bits >= 8:
        return tensor
    limits = Struct("Limits", constants.limits(x.grid))
    return calls.map("Saturate", x.type, tensor, settings=limits)


def _write(calls: CallList, y: Value, tensor: Tensor, name: str) -> None:
    """Copies a result to its output port, or lets the last layer write there directly."""
    port, buffer = _port_tensor(y, name), tensor.buffer
    if (
        buffer.is_in_arena
        and not buffer.is_state
        and tensor.is_whole
        and buffer.bits == port.buffer.bits
    ):
        buffer.port = name
    else:
        calls.walk("CopyToInt64" if y.dtype == "int64" else "Copy", [port, tensor])


def _port(x: Value, name: str) -> Port:
    if not x.grid:
        return Port(name, x.shape, x.dtype)
    grid: Any = x.grid
    bits = grid.element.num_bits
    return Port(
        name, x.shape, x.dtype, float(grid.scale), int(grid.zero_point), bits if bits < 8 else None
    )
