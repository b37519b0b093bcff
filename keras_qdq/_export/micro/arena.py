"""Computes from a file the arena size that TFLite Micro needs on a 32-bit board.

The tail of an arena holds the data that outlasts an inference. The head first holds the temporary
records of `AllocateTensors`, and later the tensors and scratch buffers. Upstream file names are
relative to `tensorflow/lite/micro/`.
"""

import dataclasses
import itertools

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_qdq._export.litert.flatbuffer import File
from keras_qdq._export.micro.scratch import KERNEL_SETS, buffers_of

# The sizes of Micro's records, with pointers of 32 bits.
_ALLOCATORS, _GRAPH, _NODE, _TENSOR, _PORT, _SCRATCH_HANDLE = 192, 16, 32, 12, 96, 4
_SCRATCH_REQUEST, _ALLOCATION_INFO, _PLANNER_ENTRY, _TEMPORARY_TENSOR = 12, 24, 40, 96
_OP_DATA = {
    16: """ARG_MAX ARG_MIN BROADCAST_TO CAST DYNAMIC_UPDATE_SLICE EXPAND_DIMS LOGISTIC MAXIMUM
        MINIMUM PACK SELECT_V2 SLICE SPLIT SPLIT_V TANH TRANSPOSE UNPACK""",
    48: "CONCATENATION GATHER HARD_SWISH LEAKY_RELU QUANTIZE RELU RELU6 RESHAPE SQUEEZE",
    96: "AVERAGE_POOL_2D CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED MAX_POOL_2D TRANSPOSE_CONV",
    128: "BATCH_MATMUL STRIDED_SLICE",
    256: "ELU",
}
"""The most bytes that each op's options and state take. Any other op takes up to 80 bytes."""
_OP_BYTES = {op: size for size, ops in _OP_DATA.items() for op in ops.split()}
_ALLOWANCE = 256
"""A margin for other releases of Micro, and for its recording interpreter's larger records."""


@dataclasses.dataclass
class _Buffer:
    """A buffer that is live from op `first` to op `last`. Vela may have chosen its `offset`."""

    size: int = 0
    offset: int = -1
    first: int | None = None
    last: int = 0

    def use_at(self, time: int) -> None:
        self.first, self.last = time if self.first is None else self.first, time


def arenas(file: File) -> dict[str, int]:
    """Returns the arena size for each name in `KERNEL_SETS`, enough for any of its variants."""
    sets = KERNEL_SETS.items()
    return {name: max(_arena(file, variant) for variant in variants) for name, variants in sets}


def _arena(file: File, variant: str) -> int:
    """Returns the arena size for one variant, following `MicroInterpreter::AllocateTensors`."""
    graphs, ops = file.graphs(), file.ops_by_graph()
    needs = {id(op): buffers_of(graph, op, variant) for graph, op in ops}
    tensors = sum(len(graph.tensors) for graph in graphs)
    scratch_count = sum(len(need.scratch) for need in needs.values())
    requests = _SCRATCH_REQUEST * (scratch_count + 12)

    tail = _ALLOCATORS + _GRAPH * len(graphs) + _TENSOR * tensors
    tail += sum(_NODE + _OP_BYTES.get(graph.kind(op), 80) for graph, op in ops)
    while_preparing = 0
    for graph, op in ops:
        tail += sum(map(_aligned, needs[id(op)].lasting))
        while_preparing = max(while_preparing, tail + requests + _temporary_bytes(graph, op))
    tail += _SCRATCH_HANDLE * scratch_count

    buffers = _lifetimes(graphs, {key: need.scratch for key, need in needs.items()})
    while_planning = requests + _ALLOCATION_INFO * (tensors + scratch_count)
    while_planning += _PLANNER_ENTRY * len(buffers)
    ports = _PORT * (len(file.graph.inputs) + len(file.graph.outputs))
    most = max(while_preparing, tail + while_planning, tail + ports + _planned_bytes(buffers))
    return _aligned(most + _ALLOWANCE)


def _aligned(size: int) -> int:
    return size + -size % 16


def _temporary_bytes(graph: File, op: schema.OperatorT) -> int:
    """Returns the temporary bytes that an op takes in `Prepare`.

    The op unpacks each of its tensors, along with the zero points. Most ops do so twice.
    """
    grids = [graph.tensors[n].quantization for n in (*op.inputs, *op.outputs) if n >= 0]
    zero_points = sum(np.size(grid.scale) for grid in grids if grid)
    times = 1 if graph.kind(op) == "FULLY_CONNECTED" else 2
    return times * (_TEMPORARY_TENSOR * len(grids) + 4 * zero_points)


def _lifetimes(graphs: list[File], scratch: dict[int, list[int]]) -> list[_Buffer]:
    """Returns all buffers with their lifetimes.

    This follows `MarkAllocationLifetimes` in `micro_allocation_info.cc`.
    """
    offsets = itertools.chain(graphs[0].planned_offsets(), itertools.repeat(-1))
    tensors = [
        [_Buffer(g.bytes_in_arena(n), next(offsets)) for n in range(len(g.tensors))] for g in graphs
    ]
    temporary, time = {}, 0

    def run(number: int) -> None:
        nonlocal time
        graph, own = graphs[number].graph, tensors[number]
        for n in graph.inputs:
            own[n].use_at(time)
        for op in graph.operators or ():
            time = start = time + 1
            for n in op.outputs:
                own[n].use_at(time)
            for key, inner in vars(op.builtinOptions or op).items():
                if key.endswith("SubgraphIndex"):
                    time += 1
                    run(inner)
            for n in (n for n in (*op.inputs, *op.outputs) if n >= 0):
                own[n].use_at(time)
            temporary[id(op)] = [_Buffer(size, -1, start, time) for size in scratch[id(op)]]
        for n in graph.outputs:
            own[n].use_at(time)

    run(0)
    in_order = [buffer for key in scratch for buffer in temporary.get(key, ())]
    return [buffer for own in tensors for buffer in own if buffer.size] + in_order


def _planned_bytes(buffers: list[_Buffer]) -> int:
    """Places the buffers, and returns the bytes that they span.

    As in `greedy_memory_planner.cc`, the largest buffer goes first, into the first gap that fits.
    """
    placed = [buffer for buffer in buffers if buffer.offset >= 0]
    waiting = [buffer for buffer in reversed(buffers) if buffer.offset < 0]
    for new in sorted(waiting, key=lambda buffer: -_aligned(buffer.size)):
        alive = (b for b in placed if (b.first or 0) <= new.last and (new.first or 0) <= b.last)
        new.offset = 0
        for other in sorted(alive, key=lambda buffer: buffer.offset):
            if other.offset - new.offset >= _aligned(new.size):
                break
            new.offset = max(new.offset, other.offset + _aligned(other.size))
        placed.append(new)
    return max((buffer.offset + _aligned(buffer.size) for buffer in placed), default=0)
