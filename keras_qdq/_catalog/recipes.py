"""Size recipes: a few TensorFlow ops, recorded so that they can be saved and run at any size.

A size recipe is a list of steps, each with an `op`, its `inputs` and its `attrs`. An input is
`[step, output]`, or a list of such pairs. The last step makes the result.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from keras_qdq._catalog.parts import CannotExpand
from keras_qdq._catalog.views import dimensions
from keras_qdq._graph.graph import nodes_behind

Recipe: TypeAlias = list[dict[str, Any]]

# A saved model can run only these ops, so that loading a model stays safe.
_OPS = frozenset(
    """Abs AddN AddV2 All Any ArgMax ArgMin BatchMatMulV2 BroadcastArgs BroadcastTo Cast Ceil
    ClipByValue ConcatV2 Cos Cumprod Cumsum DivNoNan Einsum Equal Exp ExpandDims Fill Floor FloorDiv
    FloorMod GatherNd GatherV2 Greater GreaterEqual Identity Less LessEqual Log Log1p LogicalAnd
    LogicalNot LogicalOr MatMul MatrixBandPart MatrixDiagV3 Max Maximum Mean Min Minimum MirrorPad
    Mul Neg NotEqual OneHot OnesLike Pack Pad PadV2 Pow Prod Range Rank RealDiv Reciprocal Relu
    Reshape ResizeBicubic ResizeBilinear ResizeNearestNeighbor ReverseV2 Round Rsqrt Select SelectV2
    Shape Sigmoid Sign Sin Size Slice Split SplitV Sqrt Square Squeeze StopGradient StridedSlice Sub
    Sum Tanh Tile Transpose Unpack ZerosLike""".split()  # noqa: SIM905
)


def operand(number: int, axis: int | None = None) -> dict[str, Any]:
    """Returns the step that reads one of the recipe's tensors, or only its size along `axis`."""
    return step("Operand", number=number, axis=axis)


def step(op: str, *inputs: Any, **attrs: Any) -> dict[str, Any]:
    return {"op": op, "inputs": list(inputs), "attrs": attrs}


def constant(value: Any) -> dict[str, Any]:
    array = np.asarray(value)
    return step("Const", value=array.ravel().tolist(), dtype=array.dtype.name, shape=array.shape)


def for_size(recipe: Recipe, size: int) -> Recipe:
    """Returns `recipe`, which must read only sizes, with the number `size` in place of each."""
    return [constant(np.int32(size)) if own["op"] == "Operand" else own for own in recipe]


def behind(result: tf.Tensor) -> list[tf.Operation]:
    """Returns the graph ops that `result` depends on, each after its inputs."""
    return nodes_behind([result], lambda x: x.op, lambda op: op.inputs)


def write_down(result: tf.Tensor, given: Mapping[tf.Operation, dict[str, Any]]) -> Recipe:
    """Returns the size recipe that computes `result`. `given` has each placeholder's step."""
    ops = behind(result)
    numbers = {op: number for number, op in enumerate(ops)}

    def reference(x: tf.Tensor) -> list[int]:
        return [numbers[x.op], x.value_index]

    def step_for(op: tf.Operation) -> dict[str, Any]:
        if op in given:
            return given[op]
        if op.type == "Const":
            return constant(tf.get_static_value(op.outputs[0]))
        if op.type not in _OPS:
            raise CannotExpand(f"it computes a tensor with the TensorFlow op {op.type}")
        inputs, implied, remaining = [], set(), iter(op.inputs)
        for argument in op.op_def.input_arg:
            implied |= {argument.type_attr, argument.number_attr}
            count = argument.number_attr and op.get_attr(argument.number_attr)
            references = [reference(next(remaining)) for _ in range(count or 1)]
            inputs.append(references if count else references[0])
        names = [attr.name for attr in op.op_def.attr if attr.name not in implied]
        attrs = {name: _plain(op.get_attr(name)) for name in names}
        return step(op.type, *inputs, **attrs)

    return [*map(step_for, ops), step("Identity", reference(result))]


def _plain(value: Any) -> Any:
    if isinstance(value, tf.DType):
        return value.name
    return value.decode() if isinstance(value, bytes) else value


def run(recipe: Recipe, operands: Sequence[tf.Tensor] = ()) -> tf.Tensor:
    results: list[list[tf.Tensor]] = []

    def read(reference: list[Any]) -> Any:
        if isinstance(reference[0], list):
            return list(map(read, reference))
        return results[reference[0]][reference[1]]

    for entry in recipe:
        op, attrs = entry["op"], entry["attrs"]
        if op == "Operand":
            y = operands[attrs["number"]]
            y = y if attrs["axis"] is None else tf.convert_to_tensor(dimensions(y)[attrs["axis"]])
        elif op == "Const":
            y = tf.constant(np.array(attrs["value"], attrs["dtype"]).reshape(attrs["shape"]))
        elif op in _OPS:
            # Raw ops take only keyword arguments, and their inputs come first.
            function = getattr(tf.raw_ops, op)
            inputs = zip(inspect.signature(function).parameters, entry["inputs"], strict=False)
            y = function(**{name: read(reference) for name, reference in inputs}, **attrs)
        else:
            raise ValueError(f"This model has the op {op!r}, which keras_qdq does not write.")
        results.append(tf.nest.flatten(y))
    return results[-1][0]
