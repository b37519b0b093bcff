"""From a program to its calls of C kernels, with their ports, their states and their memory."""

import dataclasses
from typing import Any

import numpy as np

from keras_qdq._export.backend import Options
from keras_qdq._export.c import constants
from keras_qdq._export.c.calls import Struct, Tensor
from keras_qdq._export.c.memory import MemoryPlan, plan_memory
from keras_qdq._export.c.translation import Translator, new_tensor
from keras_qdq._export.pipeline import captured, lowered
from keras_qdq._export.program import Program
from keras_qdq._export.result import ExportError, Port
from keras_qdq._graph import Graph, Value
from keras_qdq._graph.shapes import product
from keras_qdq._targets.lowering import FloatOp

_MOST_VALUES = 2**27
"""The kernels count the bits of a tensor in 32 bits."""


@dataclasses.dataclass(frozen=True)
class Network:
    graph: Graph
    inputs: list[Port]
    outputs: list[Port]
    """As in every format, the last inputs and the last outputs are the states."""
    states: list[Tensor]
    plan: MemoryPlan
    float_ops: list[FloatOp]

    def arguments(self) -> dict[str, Port]:
        """Returns the ports that the `run` function takes, by their names in C."""
        sides = {"input": self.inputs, "output": self.outputs}
        return {
            f"{role}_{n}": port
            for role, ports in sides.items()
            for n, port in enumerate(ports[: len(ports) - len(self.states)])
        }


def build(program: Program, options: Options) -> Network:
    graph, output_names = captured(program, options)
    graph, float_ops = lowered(graph, program, options)
    _check_sizes(graph)
    state_count = len(getattr(program, "slots", ()))
    has_next_states = state_count and output_names == program.output_names
    translator, count = Translator(program.target), len(graph.inputs) - state_count
    states = [new_tensor(x.type, is_state=True) for x in graph.inputs[count:]]
    named = zip(graph.inputs[:count], program.input_names, strict=False)
    inputs = [_read(translator, x, name, f"input_{n}") for n, (x, name) in enumerate(named)]
    results = translator.run(graph, inputs + states)
    count = len(results) - state_count * bool(has_next_states)
    for n, (y, tensor) in enumerate(zip(graph.outputs[:count], results, strict=False)):
        _write(translator, y, tensor, f"output_{n}")
    if has_next_states:
        translator.layer = "states"
        translator.assign(states, results[count:])
    plan = plan_memory(translator.statements, [state.buffer for state in states])
    inputs, outputs = (
        list(map(_port, values, names))
        for values, names in ((graph.inputs, program.input_names), (graph.outputs, output_names))
    )
    return Network(graph, inputs, outputs, states, plan, float_ops)


def _check_sizes(graph: Graph) -> None:
    for node in graph.all_operations():
        for shape in (x.shape for x in (*node.inputs, *node.outputs)):
            if (size := product(shape) or 0) > _MOST_VALUES:
                raise ExportError(
                    f"Layer {node.origin.layer!r} has a tensor of {size:,} values, and plain C takes "
                    f"at most {_MOST_VALUES:,}. Use a smaller batch, or the target 'litert'."
                )


def _port_tensor(x: Value, name: str) -> Tensor:
    return new_tensor(x.type, bits=8 * np.dtype(x.dtype).itemsize, port=name)


def _read(translator: Translator, x: Value, layer: str, name: str) -> Tensor:
    """A port has a byte for each value, however few bits the codes inside have."""
    tensor, translator.layer = _port_tensor(x, name), layer
    if not x.grid or x.grid.element.num_bits >= 8:
        return tensor
    limits = Struct("Limits", constants.limits(x.grid))
    return translator.map("Saturate", x.type, tensor, settings=limits)


def _write(translator: Translator, y: Value, tensor: Tensor, name: str) -> None:
    """The last layer writes straight into the port, if it can."""
    port, buffer = _port_tensor(y, name), tensor.buffer
    translator.layer = y.node.origin.layer or translator.layer
    if (
        buffer.is_in_arena
        and not buffer.is_state
        and tensor.is_whole
        and buffer.bits == port.buffer.bits
    ):
        buffer.port = name
    else:
        translator.walk("CopyToInt64" if y.dtype == "int64" else "Copy", [port, tensor])


def _port(x: Value, name: str) -> Port:
    if not x.grid:
        return Port(name, x.shape, x.dtype)
    grid: Any = x.grid
    bits = grid.element.num_bits
    return Port(
        name, x.shape, x.dtype, float(grid.scale), int(grid.zero_point), bits if bits < 8 else None
    )
