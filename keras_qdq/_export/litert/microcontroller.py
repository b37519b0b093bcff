"""Fitting a file to the ops that TFLite Micro has."""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_qdq._export.litert.flatbuffer import NOT_FOR_MICRO, File
from keras_qdq._export.litert.running import subject_of
from keras_qdq._export.program import Program
from keras_qdq._export.result import ConversionError
from keras_qdq._targets import micro
from keras_qdq._targets.litert import LiteRTTarget

Op: TypeAlias = schema.OperatorT


def substitute_ops(file: File) -> None:
    """Replaces those of the float graph that others can stand in for."""
    file.graph.operators = [new for op in file.graph.operators for new in _substitutes(file, op)]


def _substitutes(file: File, op: Op) -> Iterator[Op]:
    kind, inputs, output = file.kind(op), list(op.inputs), op.outputs[0]
    if kind == "SELECT":
        yield file.make_op("SELECT_V2", 1, inputs, [output], schema.SelectV2OptionsT())
    elif kind == "REDUCE_ANY":
        unset, none = (file.add_reshaped(t, file.shape(t)) for t in (inputs[0], output))
        yield file.make_op("LOGICAL_NOT", 1, inputs[:1], [unset])
        yield file.make_op("REDUCE_ALL", 1, [unset, inputs[1]], [none], op.builtinOptions)
        yield file.make_op("LOGICAL_NOT", 1, [none], [output])
    elif kind == "CONCATENATION":
        yield from concatenate(file, inputs, op.builtinOptions.axis, output)
    elif kind == "TILE" and (repeats := file.values(inputs[1])) is not None and repeats.max() > 1:
        x, axes = inputs[0], np.flatnonzero(repeats > 1).tolist()
        for axis in axes:
            parts = [x] * int(repeats[axis])
            x = output if axis == axes[-1] else _joined(file, parts, axis, output)
            yield from concatenate(file, parts, axis, x)
    else:
        yield op


def concatenate(file: File, parts: list[int], axis: int, output: int) -> Iterator[Op]:
    """As a tree whose equal branches are one, so that a thousand repeats take three ops."""
    while len(parts) > (most := micro.MOST_CONCATENATED):
        groups = [tuple(parts[n : n + most]) for n in range(0, len(parts), most)]
        joined: dict[tuple[int, ...], int] = {(part,): part for part in parts}
        for group in groups:
            if group not in joined:
                joined[group] = _joined(file, list(group), axis, output)
                yield from concatenate(file, list(group), axis, joined[group])
        parts = [joined[group] for group in groups]
    yield file.make_op("CONCATENATION", 1, parts, [output], schema.ConcatenationOptionsT(axis))


def _joined(file: File, parts: list[int], axis: int, like: int) -> int:
    shape = file.shape(parts[0])
    shape[axis] = sum(file.shape(part)[axis] for part in parts)
    return file.add_reshaped(like, shape)


def check_ops(file: File, program: Program, target: LiteRTTarget) -> None:
    """Raises for an op that it lacks, or would run wrongly."""
    for op in file.all_ops():
        if problem := _lack(file, op, target):
            raise ConversionError(
                f"{subject_of(file, op, program)} needs {problem}, which {target.runtime} does not "
                "have.",
                "Replace the layer.",
            )


def _lack(file: File, op: Op, target: LiteRTTarget) -> str | None:
    kind = file.kind(op)
    if target.method_for(kind) is None:
        return f"the op {kind}"
    if len(file.shape(op.inputs[0])) > micro.LARGEST_RANKS.get(kind, np.inf):
        return f"{kind} of more than {micro.LARGEST_RANKS[kind]} axes"
    if kind == "DEQUANTIZE" and file.grid(op.inputs[0])[0].size > 1:
        return "floats from weights with a scale per channel"
    return None


def lock_out_unless_right(file: File) -> None:
    """Keeps TFLite Micro from loading a file for LiteRT that it would run wrongly.

    Micro ignores op versions, but it looks up the ops of all graphs. So the file gets a graph that
    is never called, with an op that Micro does not have.
    """
    ops = file.all_ops()
    is_locked_out = any(micro.TARGET.method_for(file.kind(op)) is None for op in ops)
    if not is_locked_out and any(
        _lack(file, op, micro.TARGET) or _misreads(file, op) for op in ops
    ):
        given = file.add_constant("any", np.zeros(1, np.int32))
        rank = file.add_reshaped(given, [])
        file.add_graph(NOT_FOR_MICRO, [], [rank], [file.make_op("RANK", 1, [given], [rank])])


def _misreads(file: File, op: Op) -> bool:
    """Whether Micro has the op, but not for these types or sizes."""
    kind, dtypes = file.kind(op), [file.dtype(tensor) for tensor in op.inputs if tensor >= 0]
    if kind in micro.TARGET.linear:
        is_hybrid = np.float32 in dtypes and dtypes[1] is not np.float32
        is_packed = file.tensors[op.inputs[1]].type == schema.TensorType.INT4
        has_scales = kind == "FULLY_CONNECTED" and file.grid(op.inputs[1])[0].size > 1
        return is_hybrid or is_packed or (has_scales and dtypes[0] is np.int16)
    if kind == "SOFTMAX":
        return dtypes[0] is np.int8 and file.shape(op.inputs[0])[-1] > micro.MOST_CLASSES
    if kind in ("SELECT_V2", "ARG_MAX", "ARG_MIN"):
        return dtypes[-1 if kind == "SELECT_V2" else 0] is np.int32
    return kind == "EMBEDDING_LOOKUP" or (kind in micro.ONLY_8_BITS and dtypes[0] is np.int16)
