"""Tying a loop's body into a WHILE op; or, for an NPU, writing it out once for each step."""

import copy
from typing import Any, TypeAlias

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_qdq._export.litert.building import LiteRTBuilder
from keras_qdq._export.litert.flatbuffer import File
from keras_qdq._export.litert.microcontroller import concatenate
from keras_qdq._export.loops import Loop, SpareEnds
from keras_qdq._rewrite.graph import nodes_behind
from keras_qdq._targets.litert import LiteRTTarget

Op: TypeAlias = schema.OperatorT


def give_grids(builder: LiteRTBuilder, spare: SpareEnds) -> None:
    """Before the rewrite: makes the spare inputs integer."""
    for tensor, grid in zip(builder.file.graph.inputs[::-1], spare.grids[::-1], strict=False):
        if grid:
            builder.replace(tensor, builder.new_activation(tensor, grid))


def tie_loops(builder: LiteRTBuilder, spare: SpareEnds, target: LiteRTTarget) -> None:
    if not spare.loops:
        return
    graph, ops = builder.file.graph, list(builder.ops)
    inputs, outputs = graph.inputs[-len(spare.inputs) :], graph.outputs[-len(spare.outputs) :]
    del graph.inputs[-len(inputs) :], graph.outputs[-len(outputs) :]
    for loop in spare.resolved(*(list(map(builder.current, ends)) for ends in (inputs, outputs))):
        writer = _LoopWriter(builder.file, ops, target, loop)
        writer.write() if target.has_loops else writer.unroll()
    builder.ops[:] = ops_behind(ops, list(map(builder.current, graph.outputs)))


def ops_behind(ops: list[Op], outputs: list[int]) -> list[Op]:
    producers = {tensor: op for op in ops for tensor in op.outputs}
    return nodes_behind(outputs, producers.get, lambda op: op.inputs)


class _LoopWriter:
    """It adds to `ops` in any order. Each graph then takes those that its outputs need."""

    def __init__(self, file: File, ops: list[Op], target: LiteRTTarget, loop: Loop) -> None:
        self.file, self.ops, self.target, self.loop = file, ops, target, loop

    def write(self) -> None:
        file, (step, sequences, initial, arguments, returns, results) = self.file, self.loop
        frames, states = arguments[: len(sequences)], arguments[len(sequences) :]
        length = self._size(sequences[0], 1)
        first = self._add(length, -1) if step.go_backwards else self._numbers(0)
        entering = [self._numbers(0), first, length, *sequences]
        entering += map(self._spread, [self._zero(results[0]), *initial], results)
        inside = [self._like(tensor) for tensor in (*entering[: -len(results)], results[0])]
        count, position, limit, *wholes, collected = inside
        for whole, frame in zip(wholes, frames, strict=True):
            self._read(whole, position, frame)
        leaving = [
            self._add(count, 1),
            self._add(position, -1 if step.go_backwards else 1),
            limit,
            *wholes,
            self._write(collected, count, returns[0]) if step.return_sequences else returns[0],
            *returns[1:],
        ]
        goes_on = file.add_tensor(count, f"{step.path}:goes_on", np.bool_)
        self._emit("LESS", [count, limit], goes_on, schema.LessOptionsT())
        graphs = [
            file.add_graph(f"{step.path}/{name}", inside + states, ends, self._own_ops(ends))
            for name, ends in (("condition", [goes_on]), ("body", leaving))
        ]
        finals = [*map(self._like, entering[: -len(results)]), *results]
        self.ops.append(file.make_op("WHILE", 1, entering, finals, schema.WhileOptionsT(*graphs)))

    def unroll(self) -> None:
        """All copies of the body share its weights."""
        file, (step, sequences, initial, arguments, returns, results) = self.file, self.loop
        body, states = ops_behind(self.ops, returns), list(map(self._spread, initial, results[1:]))
        times, outputs = range(file.shape(sequences[0])[1]), []
        for time in reversed(times) if step.go_backwards else times:
            frames = [self._like(frame) for frame in arguments[: len(sequences)]]
            for whole, frame in zip(sequences, frames, strict=True):
                self._read(whole, time, frame)
            own = dict(zip(arguments, frames + states, strict=True))
            for op in map(copy.copy, body):
                own |= {tensor: self._like(tensor) for tensor in op.outputs}
                op.inputs, op.outputs = (
                    [own.get(t, t) for t in v] for v in (op.inputs, op.outputs)
                )
                self.ops.append(op)
            y, *states = (own.get(tensor, tensor) for tensor in returns)
            outputs.append(y)
        finals = [outputs[-1], *states]
        if step.return_sequences and len(outputs) > 1:
            finals[0] = self._like(results[0])
            self.ops += concatenate(file, list(map(self._as_step, outputs)), 1, finals[0])
        for final, result in zip(finals, results, strict=True):
            self._emit("RESHAPE", [final, self._numbers(*file.shape(result))], result)

    def _own_ops(self, outputs: list[int]) -> list[Op]:
        return list(map(copy.copy, ops_behind(self.ops, outputs)))

    def _read(self, sequence: int, position: int, frame: int) -> None:
        """`position` is a tensor; when unrolling, it is the step's number."""
        batch, _, *rest = self.file.signature(sequence)
        part = self.file.add_reshaped(sequence, [batch, 1, *rest])
        if self.target.is_microcontroller:  # Its GATHER takes few types.
            inputs = [sequence, self._corner(position, part), self._numbers(batch, 1, *rest)]
            self._emit("SLICE", inputs, part)
        else:  # A SLICE at a computed place has a dynamic shape, and then XNNPACK stands back.
            self._emit("GATHER", [sequence, position], part, schema.GatherOptionsT(axis=1))
        self._emit("RESHAPE", [part, self._numbers(-1, *rest)], frame)

    def _write(self, collected: int, position: int, y: int) -> int:
        inputs = [collected, part := self._as_step(y), self._corner(position, part)]
        return self._emit("DYNAMIC_UPDATE_SLICE", inputs, self._like(collected))

    def _as_step(self, y: int) -> int:
        batch, *rest = self.file.signature(y)
        part = self.file.add_reshaped(y, [batch, 1, *rest])
        return self._emit("RESHAPE", [y, self._numbers(-1, 1, *rest)], part)

    def _corner(self, position: int, part: int) -> int:
        """Where the `part` for one step starts in its sequence."""
        zeros = [0] * (len(self.file.shape(part)) - 2)
        if not self.target.has_loops:
            return self._numbers(0, position, *zeros)
        return self._joined([self._numbers(0), position, *map(self._numbers, zeros)])

    def _spread(self, tensor: int, like: int) -> int:
        """Broadcasts it. Only the batch and the length may be free."""
        wanted = self.file.signature(like)
        if self.file.signature(tensor) == wanted:
            return tensor
        sizes = [
            self._size(self.loop.sequences[0], axis) if size < 0 else self._numbers(size)
            for axis, size in enumerate(wanted)
        ]
        shape = self._joined(sizes) if -1 in wanted else self._numbers(*wanted)
        return self._emit("BROADCAST_TO", [tensor, shape], self._like(like))

    def _zero(self, like: int) -> int:
        grid, rank = self.file.tensors[like].quantization, len(self.file.shape(like))
        code = np.full([1] * rank, grid.zeroPoint[0], self.file.dtype(like))
        zero = self.file.add_constant(f"{self.loop.step.path}:zero", code)
        self.file.tensors[zero].quantization = grid
        return zero

    def _size(self, tensor: int, axis: int) -> int:
        sizes = self.file.signature(tensor)
        if sizes[axis] >= 0:
            return self._numbers(sizes[axis])
        options = schema.ShapeOptionsT(schema.TensorType.INT32)
        shape = self._emit("SHAPE", [tensor], self._indices(len(sizes)), options)
        bounds = [self._numbers(n) for n in (axis, axis + 1, 1)]
        options = schema.StridedSliceOptionsT()
        return self._emit("STRIDED_SLICE", [shape, *bounds], self._indices(1), options)

    def _add(self, index: int, amount: int) -> int:
        inputs = [index, self._numbers(amount)]
        return self._emit("ADD", inputs, self._indices(1), schema.AddOptionsT())

    def _joined(self, indices: list[int]) -> int:
        options = schema.ConcatenationOptionsT()
        return self._emit("CONCATENATION", indices, self._indices(len(indices)), options)

    def _numbers(self, *values: int) -> int:
        return self.file.add_constant(f"{self.loop.step.path}:index", np.array(values, np.int32))

    def _indices(self, count: int) -> int:
        return self.file.add_reshaped(self._numbers(0), [count])

    def _like(self, tensor: int) -> int:
        return self.file.add_reshaped(tensor, self.file.signature(tensor))

    def _emit(self, kind: str, inputs: list[int], output: int, options: Any = None) -> int:
        versions, dtype = self.target.moving.get(kind), self.file.dtype(output)
        version = {np.int8: versions.int8, np.int16: versions.int16}.get(dtype) if versions else 1
        self.ops.append(self.file.make_op(kind, version or 1, inputs, [output], options))
        return output
