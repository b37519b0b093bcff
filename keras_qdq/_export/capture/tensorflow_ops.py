"""The TensorFlow ops that have counterparts in the graph."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_qdq._export.capture.recording import convolve_floats
from keras_qdq._formats import SMALL_INTEGERS
from keras_qdq._graph import Builder, Value, constant, shapes


class UnknownOp(Exception):
    """Raised if `IMPORTS` can't handle this use of an op, so that a converter must translate it."""


def _known(x: Value) -> Any:
    _require(x.data is not None)
    return x.data.tolist()


def _axis(axis: Value, rank: int) -> int:
    return np.ravel(_known(axis)).item() % rank


def _require(condition: object) -> Any:
    if not condition:
        raise UnknownOp


def _cast(b: Builder, op: tf.Operation, x: Value) -> Value:
    """Casts `x` to the dtype of the op's result."""
    dtype = op.outputs[0].dtype.name
    return x if x.dtype == dtype else b.cast(x, dtype=dtype)


def _indices(b: Builder, x: Value) -> Value:
    if x.dtype == "int64" and x.data is not None:  # A huge bound means an open-ended slice.
        x = constant(x.data.clip(shapes.FIRST, shapes.LAST))
    return x if x.dtype == "int32" else b.cast(x, dtype="int32")


def _same(name: str, b: Builder, op: tf.Operation, *inputs: Value) -> Value:
    return b.op(name, *inputs)


def _with_sizes(name: str, b: Builder, op: tf.Operation, x: Value, *sizes: Value) -> Value:
    return b.op(name, x, *(_indices(b, own) for own in sizes))


def _reduce(name: str, b: Builder, op: tf.Operation, x: Value, axes: Value) -> Value:
    own = tuple(sorted({axis % x.rank for axis in np.ravel(_known(axes)).tolist()}))
    return b.op(name, x, axes=own, keepdims=op.get_attr("keep_dims")) if own else x


def _arg_extreme(name: str, b: Builder, op: tf.Operation, x: Value, axis: Value) -> Value:
    return _cast(b, op, b.op(name, x, axes=(_axis(axis, x.rank),)))


def _compare(name: str, b: Builder, op: tf.Operation, *inputs: Value) -> Value:
    is_small = inputs[0].dtype in SMALL_INTEGERS
    return b.op(name, *(_indices(b, x) if is_small else x for x in inputs))


def _pool(name: str, b: Builder, op: tf.Operation, x: Value) -> Value:
    (*window, depth), strides = op.get_attr("ksize")[1:], op.get_attr("strides")[1:-1]
    padding = {b"SAME": "same", b"VALID": ((0, 0),) * len(window)}.get(op.get_attr("padding"))
    _require(padding and depth == 1 and op.get_attr("data_format").endswith(b"C"))
    return b.op(name, x, window=tuple(window), strides=tuple(strides), padding=padding)


def _convolve(b: Builder, op: tf.Operation, x: Value, kernel: Value) -> Value:
    padding = op.get_attr("padding").decode().lower()
    _require(padding != "explicit" and op.get_attr("data_format") == b"NHWC" and all(kernel.shape))
    strides, dilations = (op.get_attr(name)[1:-1] for name in ("strides", "dilations"))
    return convolve_floats(b, "conv", x, kernel, strides, dilations, padding, None)


def _resize(name: str, b: Builder, op: tf.Operation, x: Value, sizes: Value) -> Value:
    attrs = {"align": op.get_attr("align_corners"), "half_pixel": op.get_attr("half_pixel_centers")}
    return b.op(name, _cast(b, op, x), sizes, **attrs)


def _blocks(name: str, b: Builder, op: tf.Operation, x: Value) -> Value:
    _require(op.get_attr("data_format") == b"NHWC")
    return b.op(name, x, size=op.get_attr("block_size"))


def _einsum(b: Builder, op: tf.Operation, *inputs: Value) -> Value:
    equation = op.get_attr("equation").decode()
    terms = shapes.einsum_labels(equation, [x.rank for x in inputs])
    labels = "".join(terms)
    _require(len(inputs) == 2 and all(len(set(term)) == len(term) for term in terms))
    _require(all(labels.count(label) > 1 for label in labels) and inputs[0].dtype == "float32")
    return b.einsum(*inputs, equation=equation)


def _matmul(flags: tuple[str, str], b: Builder, op: tf.Operation, x: Value, y: Value) -> Value:
    _require(x.dtype == "float32")
    first, second = "ji" if op.get_attr(flags[0]) else "ij", "kj" if op.get_attr(flags[1]) else "jk"
    return b.einsum(x, y, equation=f"...{first},...{second}->...ik")


def _strided_slice(b: Builder, op: tf.Operation, x: Value, *bounds: Value) -> Value:
    def is_set(mask: str, n: int) -> bool:
        return bool(op.get_attr(f"{mask}_mask") >> n & 1)

    def entry(vector: Value, n: int) -> Value:
        return _indices(b, vector.node.inputs[n] if vector.op == "stack" else b.index(vector, 0, n))

    strides, whole = _known(bounds[2]), (0, shapes.LAST, 1)
    rows: list[tuple[Any, Any, int]] = []
    dropped, added = list[int](), list[int]()
    for n, stride in enumerate(strides):
        if is_set("ellipsis", n):
            named = sum(not is_set("new_axis", later) for later in range(n + 1, len(strides)))
            rows += [whole] * (x.rank - len(rows) - named)
        elif is_set("new_axis", n):
            added.append(len(rows) - len(dropped) + len(added))
        else:
            first, last = shapes.open_ends(stride)
            dropped += [len(rows)] * is_set("shrink_axis", n)
            start = first if is_set("begin", n) else entry(bounds[0], n)
            rows.append((start, last if is_set("end", n) else entry(bounds[1], n), stride))
    if any(row != whole for row in rows):
        begin, end, steps = zip(*rows, *[whole] * (x.rank - len(rows)), strict=True)
        x = b.slice(x, b.vector(*begin), b.vector(*end), strides=steps, dropped=tuple(dropped))
    return functools.reduce(lambda y, axis: b.expand_dims(y, axis=axis), added, x)


def _split(b: Builder, op: tf.Operation, x: Value, axis: Value) -> list[Value]:
    own = _axis(axis, x.rank)
    sizes = tuple(y.shape[own] for y in op.outputs)
    _require(None not in sizes)
    return b.split(x, axis=own, sizes=sizes)


def _unstack(b: Builder, op: tf.Operation, x: Value) -> list[Value]:
    _require(x.shape[axis := op.get_attr("axis") % x.rank])
    return b.unstack(x, axis=axis)


def _roll(b: Builder, op: tf.Operation, x: Value, shifts: Value, axes: Value) -> Value:
    for shift, axis in np.broadcast(_known(shifts), np.mod(_known(axes), x.rank)):
        cut = b.modulo(-shift, b.sizes(x)[axis])
        x = b.concatenate(*(b.index(x, axis, own) for own in np.s_[cut:, :cut]), axis=int(axis))
    return x


def _top_k(b: Builder, op: tf.Operation, x: Value, k: Value) -> list[Value]:
    _require(op.get_attr("sorted") and op.outputs[1].dtype == tf.int32)
    return b.top_k(x, k=_known(k))


def _squeeze(b: Builder, op: tf.Operation, x: Value) -> Value:
    named = [axis % x.rank for axis in op.get_attr("squeeze_dims")]
    axes = tuple(sorted(named or (axis for axis, size in enumerate(x.shape) if size == 1)))
    return b.squeeze(x, axes=axes) if axes else x


def _reverse(b: Builder, op: tf.Operation, x: Value, axes: Value) -> Value:
    return functools.reduce(lambda y, axis: b.reverse(y, axis=axis % x.rank), _known(axes), x)


def _gather(b: Builder, op: tf.Operation, x: Value, ids: Value, axis: Value) -> Value:
    _require(not op.get_attr("batch_dims"))
    ids = ids if ids.dtype == "int64" and ids.data is None else _indices(b, ids)
    return b.gather(x, ids, axis=_axis(axis, x.rank))


def _reflect(b: Builder, op: tf.Operation, x: Value, widths: Value) -> Value:
    if op.get_attr("mode") == b"REFLECT":
        return b.reflect(x, _indices(b, widths))
    for axis, (before, after) in enumerate(_known(widths)):  # "SYMMETRIC" repeats the edge too.
        head = [b.reverse(b.index(x, axis, np.s_[:before]), axis=axis)] if before else []
        tail = [b.reverse(b.index(x, axis, np.s_[-after:]), axis=axis)] if after else []
        x = b.concatenate(*head, x, *tail, axis=axis)
    return x


def _cumsum(b: Builder, op: tf.Operation, x: Value, axis: Value) -> Value:
    _require(not (op.get_attr("exclusive") or op.get_attr("reverse")))
    return b.cumsum(x, axis=_axis(axis, x.rank))


def _select_rows(b: Builder, op: tf.Operation, mask: Value, *operands: Value) -> Value:
    _require(mask.rank in (0, operands[0].rank))
    return b.select(mask, *operands)


def _one_hot(b: Builder, op: tf.Operation, ids: Value, depth: Value, *values: Value) -> Value:
    axis = op.get_attr("axis") % (ids.rank + 1)
    classes = np.arange(_known(depth)).reshape(-1, *[1] * (ids.rank - axis))
    return b.select(b.equal(b.expand_dims(_indices(b, ids), axis=axis), classes), *values)


def _bincount(b: Builder, op: tf.Operation, ids: Value, size: Value, weights: Value) -> Value:
    _require(weights.shape == (0,))
    is_hit = b.equal(b.expand_dims(_indices(b, ids), axis=ids.rank), b.range(0, size, 1))
    name = "reduce_max" if op.get_attr("binary_output") else "sum"
    return b.op(name, _cast(b, op, is_hit), axes=(ids.rank - 1,), keepdims=False)


def _bucketize(b: Builder, op: tf.Operation, x: Value) -> Value:
    column = b.expand_dims(b.cast(x, dtype="float32"), axis=x.rank)
    is_past = b.greater_equal(column, op.get_attr("boundaries"))
    return b.sum(b.cast(is_past, dtype="int32"), axes=(x.rank,), keepdims=False)


def _erf(b: Builder, x: Value) -> Value:
    """Imports Erf if the target has it.

    LiteRT has no Erf op, but its converter recognizes a GELU that is written with Erf.
    """
    _require(b.target.has("erf"))
    return b.erf(x)


def _filled(b: Builder, like: Value, number: int) -> Value:
    return b.broadcast(constant(np.asarray(number, like.dtype)), b.shape(like))


def _bias_add(b: Builder, op: tf.Operation, x: Value, bias: Value) -> Value:
    is_first = op.get_attr("data_format") == b"NCHW"
    return b.add(x, b.reshape(bias, [-1] + [1] * (x.rank - 2)) if is_first else bias)


_FORMULAS: dict[str, Callable[..., Any]] = {
    "Relu": lambda b, x: b.maximum(x, 0),
    "Relu6": lambda b, x: _require(x.dtype == "float32") or b.clamp(x, clamp=(0.0, 6.0)),
    "Softmax": lambda b, x: b.softmax(x, axis=x.rank - 1),
    "LogSoftmax": lambda b, x: b.log_softmax(x, axis=x.rank - 1),
    "Erf": _erf,
    "Erfc": lambda b, x: b.subtract(1.0, _erf(b, x)),
    "Expm1": lambda b, x: b.subtract(b.exp(x), 1.0),
    "Log1p": lambda b, x: b.log(b.add(x, 1.0)),
    "Reciprocal": lambda b, x: b.divide(1.0, x),
    "DivNoNan": lambda b, x, y: b.select(b.equal(y, 0.0), 0.0, b.divide(x, y)),
    "IsFinite": lambda b, x: b.less(b.abs(x), np.inf),
    "IsNan": lambda b, x: b.not_equal(x, x),
    "ClipByValue": lambda b, x, low, high: b.maximum(b.minimum(x, high), low),
    "AddN": lambda b, *terms: functools.reduce(b.add, terms),
    "ZerosLike": lambda b, x: _filled(b, x, 0),
    "OnesLike": lambda b, x: _filled(b, x, 1),
    "Fill": lambda b, sizes, x: b.broadcast(x, _indices(b, sizes)),
    "Pad": lambda b, x, widths: b.pad(x, _indices(b, widths), 0),
    "PadV2": lambda b, x, widths, fill: b.pad(x, _indices(b, widths), fill),
    "ExpandDims": lambda b, x, axis: b.expand_dims(x, axis=_axis(axis, x.rank + 1)),
    "Transpose": lambda b, x, axes: b.transpose(x, axes=tuple(a % x.rank for a in _known(axes))),
    "ConcatV2": lambda b, *parts: b.concatenate(*parts[:-1], axis=_axis(parts[-1], parts[0].rank)),
}
_FAMILIES: dict[Callable[..., Any], str] = {
    _reduce: "Mean:mean Sum:sum Prod:prod Max:reduce_max Min:reduce_min Any:any All:all",
    _arg_extreme: "ArgMax:arg_max ArgMin:arg_min",
    _compare: """Equal:equal NotEqual:not_equal Less:less LessEqual:less_equal Greater:greater
        GreaterEqual:greater_equal""",
    _pool: "MaxPool:max_pool MaxPool3D:max_pool AvgPool:average_pool AvgPool3D:average_pool",
    _resize: """ResizeBilinear:resize_bilinear ResizeNearestNeighbor:resize_nearest
        ResizeBicubic:resize_bicubic""",
    _blocks: "DepthToSpace:depth_to_space SpaceToDepth:space_to_depth",
    _with_sizes: "Reshape:reshape Tile:tile BroadcastTo:broadcast Slice:crop",
    _same: """Add:add AddV2:add Sub:subtract Mul:multiply RealDiv:divide FloorDiv:floor_divide
        Pow:power FloorMod:modulo SquaredDifference:squared_difference Maximum:maximum Abs:abs
        Minimum:minimum Neg:negative Sign:sign Round:round Rint:round Floor:floor Ceil:ceil Exp:exp
        Log:log Sqrt:sqrt Rsqrt:rsqrt Square:square Sin:sin Cos:cos Sigmoid:sigmoid Tanh:tanh
        Elu:elu Selu:selu Softplus:softplus Softsign:softsign LogicalAnd:logical_and Range:range
        LogicalOr:logical_or LogicalNot:logical_not SelectV2:select""",
}
"""The ops that each function imports, as pairs of TensorFlow's name and the graph's."""
IDENTITIES = ("Identity", "IdentityN", "StopGradient", "EnsureShape", "Snapshot", "CheckNumerics")

IMPORTS: dict[str, Callable[..., Any]] = {
    **{op: lambda b, _, *x, formula=formula: formula(b, *x) for op, formula in _FORMULAS.items()},
    **{
        op: functools.partial(own, name)
        for own, pairs in _FAMILIES.items()
        for op, name in (pair.split(":") for pair in pairs.split())
    },
    "Cast": _cast,
    "Shape": lambda b, op, x: _cast(b, op, b.shape(x)),
    "Size": lambda b, op, x: _cast(b, op, b.prod(b.shape(x), axes=(0,), keepdims=False)),
    "LeakyRelu": lambda b, op, x: b.leaky_relu(x, slope=op.get_attr("alpha")),
    "Pack": lambda b, op, *parts: b.stack(*parts, axis=op.get_attr("axis") % (parts[0].rank + 1)),
    "Roll": _roll,
    "Unpack": _unstack,
    "Split": lambda b, op, axis, x: _split(b, op, x, axis),
    "SplitV": lambda b, op, x, _, axis: _split(b, op, x, axis),
    "MatMul": functools.partial(_matmul, ("transpose_a", "transpose_b")),
    "BatchMatMulV2": functools.partial(_matmul, ("adj_x", "adj_y")),
    "BatchMatMulV3": functools.partial(_matmul, ("adj_x", "adj_y")),
    "BiasAdd": _bias_add,
    "Bucketize": _bucketize,
    "Conv2D": _convolve,
    "Cumsum": _cumsum,
    "DenseBincount": _bincount,
    "Einsum": _einsum,
    "GatherV2": _gather,
    "MirrorPad": _reflect,
    "OneHot": _one_hot,
    "ReverseV2": _reverse,
    "Select": _select_rows,
    "Squeeze": _squeeze,
    "StridedSlice": _strided_slice,
    "TopKV2": _top_k,
}
"""The import function for each op type. It takes a builder, the op, and its inputs' values."""
