"""Shape inference for each op. A function raises ValueError if its inputs are incompatible."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from keras_qdq._graph.graph import Node, Shape, Value

FIRST, LAST = -(2**31), 2**31 - 1
"""The bounds of a slice that stand for open ends, since they lie outside every tensor."""


def open_ends(stride: int) -> tuple[int, int]:
    return (0, LAST) if stride > 0 else (LAST, FIRST)


def entries(vector: Value) -> list[Any]:
    """Returns the entries of a scalar or a vector of sizes, with None for each unknown one."""
    inputs = vector.node.inputs
    if vector.data is not None:
        return list(vector.data.ravel().tolist())
    if vector.op == "shape":
        return list(inputs[0].shape)
    if all(x.rank <= 1 and None not in x.shape and x.dtype in ("int32", "int64") for x in inputs):
        if vector.op in ("stack", "concatenate"):
            return [entry for x in inputs for entry in entries(x)]
        if vector.op in ("cast", "reshape", "expand_dims", "squeeze"):
            return entries(inputs[0])
        if vector.op == "gather" and None not in (places := entries(inputs[1])):
            return [entries(inputs[0])[place] for place in places]
        if vector.op == "slice" and None not in (*entries(inputs[1]), *entries(inputs[2])):
            found = entries(inputs[0])[index_of(*map(entries, inputs[1:]), **vector.node.attrs)[0]]
            return found if vector.rank else [found]
    return [None] * (product(vector.shape) or 0)


def product(sizes: Sequence[Any]) -> int | None:
    return None if None in sizes else math.prod(sizes)


def index_of(begin: Any, end: Any, strides: Any, dropped: Any) -> tuple[Any, ...]:
    """Returns what a slice node does, as an index for NumPy."""
    bounds = enumerate(zip(begin, end, strides, strict=True))
    return tuple(own[0] if axis in dropped else slice(*own) for axis, own in bounds)


def first(x: Value, *_: Value, **__: Any) -> Shape:
    return x.shape


def broadcast(*inputs: Value, **_: Any) -> Shape:
    return _broadcast(*(x.shape for x in inputs))


def _broadcast(*shapes: Shape) -> Shape:
    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(_agreed([n for n in sizes if n != 1] or [1]) for sizes in columns)[::-1]


def _agreed(sizes: Sequence[int | None]) -> int | None:
    if len(known := set(sizes) - {None}) > 1:
        raise ValueError(f"The sizes {sizes} must be equal.")
    return next(iter(known), None)


def _require(size: int | None, least: int | None) -> None:
    if size is not None and least is not None and size < least:
        raise ValueError(f"The size {size} must be at least {least}.")


def reshape(x: Value, sizes: Value) -> Shape:
    shape, total = entries(sizes), product(x.shape)
    if total is None or not (rest := product([n for n in shape if n != -1])):
        return tuple(None if n == -1 else n for n in shape)
    shape = [total // rest if n == -1 else n for n in shape]
    _agreed([total, product(shape)])
    return tuple(shape)


def expand_dims(x: Value, axis: int) -> Shape:
    return (*x.shape[:axis], 1, *x.shape[axis:])


def reduce(x: Value, axes: Sequence[int], keepdims: bool = False, **_: Any) -> Shape:
    return tuple(1 if a in axes else n for a, n in enumerate(x.shape) if keepdims or a not in axes)


def concatenate(*parts: Value, axis: int) -> Shape:
    columns = enumerate(zip(*(x.shape for x in parts), strict=True))
    return tuple(_agreed(n) if a != axis else None if None in n else sum(n) for a, n in columns)


def stack(*parts: Value, axis: int) -> Shape:
    return (*parts[0].shape[:axis], len(parts), *parts[0].shape[axis:])


def split(x: Value, axis: int, sizes: Sequence[int]) -> list[Shape]:
    return [(*x.shape[:axis], size, *x.shape[axis + 1 :]) for size in sizes]


def unstack(x: Value, axis: int) -> list[Shape]:
    return [reduce(x, [axis])] * (x.shape[axis] or 0)


def sliced(x: Value, begin: Value, end: Value, strides: Any, dropped: Any) -> Shape:
    keys = list(zip(x.shape, index_of(entries(begin), entries(end), strides, dropped), strict=True))
    for size, index in (pair for pair in keys if isinstance(pair[1], int)):
        _require(size, max(index + 1, -index))
    return tuple(
        None if None in (size, key.start, key.stop) else len(range(size or 0)[key])
        for size, key in keys
        if isinstance(key, slice)
    )


def crop(x: Value, begin: Value, sizes: Value) -> Shape:
    rows = zip(x.shape, entries(begin), entries(sizes), strict=True)
    return tuple(n if n != -1 else None if None in (old, at) else old - at for old, at, n in rows)


def pad(x: Value, widths: Value, *_: Value, **__: Any) -> Shape:
    flat = entries(widths) or [None] * 2 * x.rank
    rows: Any = zip(x.shape, flat[::2], flat[1::2], strict=True)
    return tuple(None if None in own else sum(own) for own in rows)


def reflect(x: Value, widths: Value) -> Shape:
    for number, width in enumerate(entries(widths)):
        _require(x.shape[number // 2], width and width + 1)
    return pad(x, widths)


def tile(x: Value, repeats: Value) -> Shape:
    return tuple(map(product, zip(x.shape, entries(repeats), strict=True)))


def gather(x: Value, ids: Value, axis: int = 0, **_: Any) -> Shape:
    if ids.data is not None:
        _require(x.shape[axis], int(ids.data.max(initial=-1)) + 1)
    return (*x.shape[:axis], *ids.shape, *x.shape[axis + 1 :])


def top_k(x: Value, k: int) -> list[Shape]:
    _require(x.shape[-1], k)
    return [(*x.shape[:-1], k)] * 2


def arange(*bounds: Value) -> Shape:
    start, stop, step = (entries(bound)[0] for bound in bounds)
    return (None if None in (start, stop, step) else max(math.ceil((stop - start) / step), 0),)


def dense(x: Value, kernel: Value, bias: Value, flattens: bool = False, **_: Any) -> Shape:
    return (*([product(x.shape[:-1])] if flattens else x.shape[:-1]), *bias.shape)


def matmul(a: Value, b: Value, transpose_b: bool = False) -> Shape:
    columns = b.shape[-2 if transpose_b else -1]
    return (*_broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], columns)


def einsum_labels(equation: str, ranks: Sequence[int]) -> list[str]:
    """Returns a label for each axis of the operands and the result. Digits replace an ellipsis."""
    *terms, result = equation.replace("->", ",").split(",")
    spans = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    pairs = zip([*terms, result], [*spans, max(spans)], strict=True)
    return [term.replace("...", "0123456789"[:span][::-1]) for term, span in pairs]


def einsum_sizes(*operands: Value, equation: str, **_: Any) -> tuple[dict[str, Any], str]:
    """Returns the size for each label of an einsum, and the labels of its result."""
    *terms, result = einsum_labels(equation, [x.rank for x in operands])
    sizes: dict[str, Any] = {}
    for label, size in zip("".join(terms), (n for x in operands for n in x.shape), strict=True):
        (sizes[label],) = _broadcast((sizes.get(label, 1),), (size,))
    return sizes, result


def einsum(*operands: Value, **attrs: Any) -> Shape:
    sizes, result = einsum_sizes(*operands, **attrs)
    return tuple(sizes[label] for label in result)


def image_sizes(x: Value, channels_first: bool = False, **_: Any) -> Shape:
    """Returns the sizes of the axes that are neither the batch nor the channels."""
    return x.shape[2:] if channels_first else x.shape[1:-1]


def _image(x: Value, sizes: Sequence[Any], channels: int | None, attrs: Any) -> Shape:
    if attrs.get("channels_first"):
        return (x.shape[0], channels or x.shape[1], *sizes)
    return (x.shape[0], *sizes, channels or x.shape[-1])


def reaches(window: Sequence[int], dilations: Any = None, **_: Any) -> list[int]:
    """Returns how many positions a window spans along each axis, with its dilation."""
    pairs = zip(window, dilations or [1] * len(window), strict=True)
    return [(taps - 1) * dilation + 1 for taps, dilation in pairs]


def same_padding(node: Node) -> tuple[tuple[int, int], ...] | None:
    """Returns the widths that "same" padding has, or None if they depend on a free size."""
    attrs, widths = node.attrs, []
    sizes = image_sizes(node.inputs[0], **attrs)
    for size, reach, stride in zip(sizes, reaches(**attrs), attrs["strides"], strict=True):
        # Otherwise the widths for size 1 fit all sizes.
        if size is None and reach > 2 and stride > 1:
            return None
        total = max(reach - 1 - ((size or 1) - 1) % stride, 0)
        widths.append((total // 2, total - total // 2))
    return tuple(widths)


def sliding(x: Value, *weights: Value, strides: Any, padding: Any, **attrs: Any) -> Shape:
    """Returns the output shape of a pooling or a convolution.

    `padding` is "same", or a pair of widths for each axis.
    """
    sizes = list(image_sizes(x, **attrs))
    for axis, (size, reach) in enumerate(zip(sizes, reaches(**attrs), strict=True)):
        lost = 1 if padding == "same" else reach - sum(padding[axis])
        sizes[axis] = size and (size - lost) // strides[axis] + 1
    return _image(x, sizes, weights[1].shape[0] if weights else None, attrs)


def transposed(x: Value, *weights: Value, strides: Any, crops: Any, **attrs: Any) -> Shape:
    """Returns the output shape of a transposed convolution.

    `crops` says how many positions are cut from each end of the full result. A negative crop adds
    positions.
    """
    rows = zip(image_sizes(x, **attrs), strides, reaches(**attrs), crops, strict=True)
    sizes = [n and (n - 1) * stride + reach - sum(ends) for n, stride, reach, ends in rows]
    return _image(x, sizes, weights[1].shape[0], attrs)


def resize(x: Value, sizes: Value | None = None, **attrs: Any) -> Shape:
    """Returns the shape of a resized image.

    The new size comes from the input `sizes`, or else from the attribute `factors` or `size`.
    """
    if "factors" in attrs and sizes is None:
        pairs = zip(image_sizes(x, **attrs), attrs["factors"], strict=True)
        return _image(x, list(map(product, pairs)), None, attrs)
    return _image(x, attrs["size"] if sizes is None else entries(sizes), None, attrs)


def blocks(x: Value, factor: float, **attrs: Any) -> Shape:
    """Returns the shape after `depth_to_space` or `space_to_depth`.

    The height and the width are multiplied by `factor`.
    """
    channels = x.shape[1 if attrs.get("channels_first") else -1]
    sizes = [size and round(size * factor) for size in image_sizes(x, **attrs)]
    return _image(x, sizes, channels and round(channels / factor**2), attrs)
