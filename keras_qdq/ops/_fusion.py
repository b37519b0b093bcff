"""Runs a function made of many small float64 ops as one native op.

Reproducing a runtime's integer kernel takes hundreds of TensorFlow ops, most of them on scalars. In
a model's graph they would be slow to trace, and each large op would be a pass over memory. XLA
would fuse them, but it compiles again for each shape. So the function is traced once, and written
as a text program, which `kernels/program.h` interprets:

    tensor
    parameter
    nearest_product 0 1

Each line defines a value from earlier lines. The function itself is the portable implementation.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_qdq._internals.tf_api import scratch_graph, without_autograph
from keras_qdq.ops import _library
from keras_qdq.ops._instructions import Calls, as_float64, recorded_calls
from keras_qdq.ops._sharing import shared_under_xla, split_tensors

_MAPS = (
    *("AddV2", "Sub", "Mul", "MulNoNan", "RealDiv", "DivNoNan", "Neg", "Abs", "Sign", "Exp", "Log"),
    *("Minimum", "Maximum", "Floor", "Rint", "IsNan", "LogicalAnd", "SelectV2"),
    *("Less", "LessEqual", "Greater", "GreaterEqual", "Equal"),
)
"""The TensorFlow ops that each have a program instruction of the same name."""


class Fused:
    """Wraps `function(*tensors, **parameters)`, which computes in float64 and has no gradient.

    The tensors broadcast against one another, and the function may reduce them along the last axis
    with `keepdims=True`. Parameters are nested scalars, vectors along the last axis, and hashable
    settings. There is one program for each set of settings.
    """

    def __init__(self, function: Callable[..., tf.Tensor]) -> None:
        self._function = function
        self._programs: dict[Any, str | None] = {}

    @without_autograph
    def __call__(
        self, *tensors: tf.Tensor, dtype: tf.DType, reduces: bool = False, **parameters: Any
    ) -> tf.Tensor:
        """Runs the function and returns a `dtype` tensor. With `reduces`, its last axis is 1."""
        if native := _library.cpu_ops(tensors[0]):
            given, settings, put_in = split_tensors(parameters)
            inputs, key = [*tensors, *given], (len(tensors), settings)
            if key not in self._programs:
                self._programs[key] = self._write(len(tensors), len(given), put_in)
            if program := self._programs[key]:
                wide = tf.float64 if dtype == tf.float64 else tf.float32
                y = native.keras_qdq_program(list(map(_widened, inputs)), wide, program)
                shape = functools.reduce(tf.broadcast_static_shape, (x.shape for x in tensors))
                y.set_shape(shape[:-1].concatenate([1]) if reduces else shape)
                return tf.cast(y, dtype)
        return self.unfused(*tensors, dtype=dtype, **parameters)

    def unfused(self, *tensors: tf.Tensor, dtype: tf.DType, **parameters: Any) -> tf.Tensor:
        """Runs the function as TensorFlow ops."""
        tensors, parameters = _map_tensors(tf.stop_gradient, (tensors, parameters))
        return _in_float64(self._function, dtype, tensors, parameters)

    def _write(self, tensor_count: int, parameter_count: int, put_in: Any) -> str | None:
        """Traces the function into a program, or returns None if an op has no instruction."""
        token = recorded_calls.set(calls := Calls())
        try:
            with scratch_graph():  # In a plain `tf.Graph`, `==` would compare identities.
                tensors, parameters = (
                    [tf.compat.v1.placeholder(tf.float64) for _ in range(count)]
                    for count in (tensor_count, parameter_count)
                )
                result = self._function(*tensors, **put_in(*parameters))
        finally:
            recorded_calls.reset(token)
        writer = _ProgramWriter(calls, tensors, parameters)
        try:
            return writer.program_for(result)
        except _NoInstruction:
            return None


@shared_under_xla
def _in_float64(function: Any, dtype: tf.DType, tensors: Any, parameters: Any) -> tf.Tensor:
    tensors, parameters = _map_tensors(as_float64, (tensors, parameters))
    return tf.cast(function(*tensors, **parameters), dtype)


def _map_tensors(function: Callable[[tf.Tensor], tf.Tensor], nested: Any) -> Any:
    return tf.nest.map_structure(lambda x: function(x) if tf.is_tensor(x) else x, nested)


def _widened(x: tf.Tensor) -> tf.Tensor:
    return x if x.dtype in (tf.float32, tf.float64) else tf.cast(x, tf.float32)


class _NoInstruction(Exception):
    pass


class _ProgramWriter:
    """Writes the ops that a result depends on. Equal lines are written once."""

    def __init__(self, calls: Calls, tensors: list[tf.Tensor], parameters: list[tf.Tensor]) -> None:
        inputs = [(x, "tensor") for x in tensors] + [(x, "parameter") for x in parameters]
        self._calls = calls
        self._lines = [line for _, line in inputs]
        self._numbers: dict[tf.Operation | str, int] = {x.op: n for n, (x, _) in enumerate(inputs)}

    def program_for(self, result: tf.Tensor) -> str:
        pending = [result.op]
        while pending:  # A chain of ops may be longer than Python's stack allows.
            if (op := pending[-1]) in self._numbers:
                pending.pop()
                continue
            name, operands = self._calls.get(op) or _instruction_for(op)
            if unwritten := [x.op for x in operands if x.op not in self._numbers]:
                pending += unwritten[::-1]
                continue
            numbers = [self._numbers[x.op] for x in operands]
            self._numbers[op] = self._add(name, numbers) if name else numbers[0]
        if self._numbers[result.op] != len(self._lines) - 1:
            raise _NoInstruction
        return "\n".join(self._lines)

    def _add(self, name: str, operands: list[int]) -> int:
        if (line := " ".join([name, *map(str, operands)])) not in self._numbers:
            self._numbers[line] = len(self._lines)
            self._lines.append(line)
        return self._numbers[line]


def _instruction_for(op: tf.Operation) -> tuple[str, list[tf.Tensor]]:
    """Returns the instruction name and operands for `op`. The name is empty for a no-op."""
    operands, (y, *_) = list(op.inputs), op.outputs
    if op.type in _MAPS and y.dtype != tf.float32:
        return op.type, operands
    if op.type in ("Identity", "StopGradient") or (op.type == "Cast" and y.dtype == tf.float64):
        return "", operands
    values = tf.get_static_value(y) if op.type in ("Const", "Range") else None
    if values is not None and np.ndim(values) < 2:
        return " ".join(["constant", *map(repr, np.float64(values).ravel().tolist())]), []
    if op.type in ("Sum", "Max") and _is_last_axis(operands[1]) and op.get_attr("keep_dims"):
        return op.type, operands[:1]
    if op.type == "StridedSlice" and operands[0].op.type == "Shape" and _is_last_axis(operands[1]):
        return "row_length", list(operands[0].op.inputs)
    raise _NoInstruction


def _is_last_axis(axes: tf.Tensor) -> bool:
    return np.ravel(tf.get_static_value(axes)).tolist() == [-1]
