"""The table of all ops. Axes are never negative, and elementwise ops broadcast as NumPy's do."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from keras_qdq._graph import shapes


class Kind(enum.Enum):
    """How an op relates to grids."""

    MOVE = enum.auto()
    """The op rearranges its data, so the result keeps the input's grid."""
    SELECTION = enum.auto()
    """The op selects some of its input values, so the result keeps the input's grid."""
    INTERPOLATION = enum.auto()
    """On codes, the op rounds its results to the grid of its input."""
    KERNEL = enum.auto()
    """On codes, the op runs as an integer kernel, and its result gets a new grid."""
    LINEAR = enum.auto()
    """The op takes an input, weights and a bias. The weights may be codes in a float op."""
    INSPECTION = enum.auto()
    """The op may read codes, and it returns indices or flags."""
    PLAIN = enum.auto()
    """The op computes on floats, indices or flags, and never on codes."""
    CONVERSION = enum.auto()
    """The op only changes the type of a tensor."""
    STRUCTURE = enum.auto()
    """The op is a leaf of the graph, or it contains a subgraph."""


class Op(NamedTuple):
    kind: Kind
    shape: Callable[..., Any] | None
    """Infers the output shape from inputs and attributes. If None, the caller gives the shapes."""
    evaluate: Callable[..., Any] | None = None
    """The op in NumPy, if it is needed to fold constants such as sizes and weights."""
    data: slice = slice(1)
    """Which inputs are the op's operands. The remaining inputs are sizes, indices or conditions."""
    dtype: str | None = None
    """The dtype of the result, or None if the result has the dtype of the operands."""

    @property
    def keeps_values(self) -> bool:
        return self.kind in (Kind.MOVE, Kind.SELECTION)


_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_ALL = slice(None)


def _binary(kind: Kind, evaluate: Any = None, dtype: str | None = None) -> Op:
    return Op(kind, shapes.broadcast, evaluate, _ALL, dtype)


def _each(names: str, op: Op) -> dict[str, Op]:
    return dict.fromkeys(names.split(), op)


OPS: dict[str, Op] = {
    **_each("input constant", Op(Kind.STRUCTURE, None)),
    # A `loop` runs its `body` on each frame of its `sequences`, and a `while` as long as its
    # `condition` holds. An `island` is a piece of a file that a converter has made.
    **_each("loop while island", Op(Kind.STRUCTURE, None, data=_ALL)),
    # `quantize` takes floats or other codes. `cast` reads codes as plain integers, `as_codes` gives
    # small integers a scale of 1, and a `barrier` is a copy that a runtime does not optimize away.
    **_each("quantize dequantize as_codes barrier", Op(Kind.CONVERSION, shapes.first)),
    "cast": Op(Kind.CONVERSION, shapes.first, lambda x: x),
    "reshape": Op(Kind.MOVE, shapes.reshape, np.reshape),
    "expand_dims": Op(Kind.MOVE, shapes.expand_dims, np.expand_dims),
    "squeeze": Op(Kind.MOVE, shapes.reduce, lambda x, axes: x.squeeze(axes)),
    "transpose": Op(Kind.MOVE, lambda x, axes: tuple(x.shape[a] for a in axes), np.transpose),
    "concatenate": Op(Kind.MOVE, shapes.concatenate, lambda *x, **a: np.concatenate(x, **a), _ALL),
    "stack": Op(Kind.MOVE, shapes.stack, lambda *x, axis: np.stack(x, axis), _ALL),
    "split": Op(Kind.MOVE, shapes.split),
    "unstack": Op(Kind.MOVE, shapes.unstack),
    "slice": Op(Kind.MOVE, shapes.sliced, lambda x, *ends, **a: x[shapes.index_of(*ends, **a)]),
    # Unlike a slice, it has the same output sizes wherever it begins.
    "crop": Op(Kind.MOVE, shapes.crop),
    "update": Op(Kind.MOVE, shapes.first, data=slice(2)),
    "pad": Op(Kind.MOVE, shapes.pad, lambda x, w, c: np.pad(x, w, constant_values=c), np.s_[::2]),
    "reflect": Op(Kind.MOVE, shapes.reflect),
    "tile": Op(Kind.MOVE, shapes.tile, np.tile),
    "broadcast": Op(Kind.MOVE, lambda _, sizes: tuple(shapes.entries(sizes)), np.broadcast_to),
    "reverse": Op(Kind.MOVE, shapes.first, np.flip),
    # If a gather `wraps`, it counts negative indices from the end.
    "gather": Op(Kind.MOVE, shapes.gather, lambda x, ids, axis=0, **_: x.take(ids, axis)),
    "resize_nearest": Op(Kind.MOVE, shapes.resize),
    "depth_to_space": Op(Kind.MOVE, lambda x, size, **a: shapes.blocks(x, size, **a)),
    "space_to_depth": Op(Kind.MOVE, lambda x, size, **a: shapes.blocks(x, 1 / size, **a)),
    "maximum": _binary(Kind.SELECTION, np.maximum),
    "minimum": _binary(Kind.SELECTION, np.minimum),
    "select": Op(Kind.SELECTION, shapes.broadcast, np.where, slice(1, 3)),
    "clamp": Op(Kind.SELECTION, shapes.first),  # A ReLU, with or without a ceiling of 6.
    "max_pool": Op(Kind.SELECTION, shapes.sliding),
    **_each("reduce_max reduce_min", Op(Kind.SELECTION, shapes.reduce)),
    "top_k": Op(Kind.SELECTION, shapes.top_k),  # It also returns the indices, as int32.
    "average_pool": Op(Kind.INTERPOLATION, shapes.sliding),
    "resize_bilinear": Op(Kind.INTERPOLATION, shapes.resize),
    # `add`, `subtract`, `multiply` and the linear ops may have a fused `clamp` attribute.
    "add": _binary(Kind.KERNEL, np.add),
    "subtract": _binary(Kind.KERNEL, np.subtract),
    "multiply": _binary(Kind.KERNEL, np.multiply),
    "einsum": Op(Kind.KERNEL, shapes.einsum, data=_ALL),
    "matmul": Op(Kind.KERNEL, shapes.matmul, data=_ALL),
    **_each("mean sum mean_of_squares sum_of_squares", Op(Kind.KERNEL, shapes.reduce)),
    # `masked_mean` divides a sum by the number of flags that are set in its second input.
    "masked_mean": Op(Kind.KERNEL, lambda x, valid, **attrs: shapes.reduce(x, **attrs)),
    # A `function` is any elementwise function. It is lowered to a runtime's op, or to a `table`.
    **_each("softmax function table", Op(Kind.KERNEL, shapes.first)),
    **_each("sigmoid tanh gelu hard_silu leaky_relu elu", Op(Kind.KERNEL, shapes.first)),
    # The weights are `[outputs, *window, inputs]`, or `[1, *window, outputs]` for `depthwise`.
    "dense": Op(Kind.LINEAR, shapes.dense),
    **_each("conv depthwise", Op(Kind.LINEAR, shapes.sliding)),
    "transposed": Op(Kind.LINEAR, shapes.transposed),
    "scaling": Op(Kind.LINEAR, shapes.first),
    "shape": Op(Kind.INSPECTION, lambda x: (x.rank,), dtype="int32"),
    **_each("arg_max arg_min", Op(Kind.INSPECTION, shapes.reduce, dtype="int32")),
    **{name: _binary(Kind.INSPECTION, getattr(np, name), "bool") for name in _COMPARISONS},
    # `float_rows` gathers from a table with one scale per row, and returns the rows as floats.
    "float_rows": Op(Kind.INSPECTION, shapes.gather, dtype="float32"),
    "floor_divide": _binary(Kind.PLAIN, np.floor_divide),
    "modulo": _binary(Kind.PLAIN, np.mod),
    "divide": _binary(Kind.PLAIN, np.divide),
    **_each("power squared_difference logical_and logical_or", _binary(Kind.PLAIN)),
    **_each(
        """abs negative sign round ceil exp log sqrt rsqrt square sin cos erf softplus
        softsign selu log_softmax cumsum logical_not""",
        Op(Kind.PLAIN, shapes.first),
    ),
    "floor": Op(Kind.PLAIN, shapes.first, np.floor),
    "prod": Op(Kind.PLAIN, shapes.reduce, lambda x, axes, **a: x.prod(axes, **a)),
    **_each("any all", Op(Kind.PLAIN, shapes.reduce)),
    "range": Op(Kind.PLAIN, shapes.arange, np.arange, _ALL),
    "resize_bicubic": Op(Kind.PLAIN, shapes.resize),
    # These three ops occur only in files that generate text. An `attention` caches its keys and
    # values.
    "attention": Op(Kind.PLAIN, lambda x, *_, form, **a: (x.shape[0], form.heads * form.head_size)),
    **_each("rotary rms_norm", Op(Kind.PLAIN, shapes.first)),
}


def ops_of(*kinds: Kind) -> list[str]:
    return [name for name, op in OPS.items() if op.kind in kinds]


ELEMENTWISE = {name for name, op in OPS.items() if op.shape in (shapes.first, shapes.broadcast)}
ELEMENTWISE -= {"update", "reverse", "softmax", "log_softmax", "cumsum", "scaling"}
ELEMENTWISE -= {"rotary", "rms_norm"}
