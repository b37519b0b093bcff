"""Fitting a file to the ops that TFLite Micro has."""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_qdq._export.litert.flatbuffer import File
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
        kind, problem = file.kind(op), None
        if target.method_for(kind) is None:
            problem = f"the op {kind}"
        elif len(file.shape(op.inputs[0])) > micro.LARGEST_RANKS.get(kind, np.inf):
            problem = f"{kind} of more than {micro.LARGEST_RANKS[kind]} axes"
        elif kind == "DEQUANTIZE" and len(file.tensors[op.inputs[0]].quantization.scale) > 1:
            problem = "floats from weights with a scale per channel"
        if problem:
            raise ConversionError(
                f"{subject_of(file, op, program)} needs {problem}, which {target.runtime} does not "
                "have.",
                "Replace the layer.",
            )
