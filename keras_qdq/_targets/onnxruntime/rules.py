"""The rules that write ops with ONNX's operators. None of them changes a code."""

import numpy as np

from keras_qdq._graph import Builder, Node, Value, rule, shapes
from keras_qdq._targets.rules.convolutions import same_widths
from keras_qdq._targets.rules.expansions import table_entries


@rule("conv", "depthwise", "max_pool", "average_pool")
def skip_by_slicing(b: Builder, node: Node) -> Value | None:
    """Computes every position, and picks those that Keras would, if a stride skips positions.

    This is for "same" padding at a free size, which the runtime would make negative there.
    """
    (x, *_), attrs, reaches = node.inputs, node.attrs, shapes.reaches(**node.attrs)
    skips = any(reach < stride for reach, stride in zip(reaches, attrs["strides"], strict=True))
    if not skips or attrs["padding"] != "same" or shapes.same_padding(node) is not None:
        return None
    widths = tuple(((reach - 1) // 2, reach - 1) for reach in reaches)
    y = b.redo(node, strides=(1,) * len(reaches), padding=widths)
    for n, (reach, stride) in enumerate(zip(reaches, attrs["strides"], strict=True)):
        size = b.sizes(x)[n + 1]
        start = b.subtract(widths[n][0], same_widths(b, size, reach, stride)[0])
        y = b.index(y, n + 1, slice(start, b.add(start, size), stride))
    return y


@rule("table")
def fill_table(b: Builder, node: Node) -> Value | None:
    if len(node.inputs) > 1:
        return None
    return b.table(*node.inputs, table_entries(node), grid=node.grid)


@rule("stack")
def stack_by_concatenating(b: Builder, node: Node) -> Value:
    parts = [b.expand_dims(x, **node.attrs) for x in node.inputs]
    return b.concatenate(*parts, **node.attrs)


@rule("unstack")
def unstack_by_splitting(b: Builder, node: Node) -> list[Value]:
    parts = b.split(*node.inputs, sizes=(1,) * len(node.types), **node.attrs)
    return [b.squeeze(part, axes=(node.attrs["axis"],)) for part in parts]


@rule("reverse")
def reverse_by_slicing(b: Builder, node: Node) -> Value:
    return b.index(node.inputs[0], node.attrs["axis"], slice(shapes.LAST, shapes.FIRST, -1))


@rule("crop")
def crop_by_slicing(b: Builder, node: Node) -> list[Value]:
    x, begin, sizes = node.inputs
    end = b.select(b.less(sizes, 0), shapes.LAST, b.add(begin, sizes))
    return b.node("slice", [x, begin, end], node.types, {"strides": (1,) * x.rank, "dropped": ()})


@rule("slice")
def drop_axes_by_gathering(b: Builder, node: Node) -> Value | None:
    (x, begin, end), dropped = node.inputs, node.attrs["dropped"]
    if not dropped:
        return None
    is_dropped = np.isin(range(x.rank), dropped)
    if not is_dropped.all():
        ends = (b.select(is_dropped, own, given) for own, given in ((0, begin), (shapes.LAST, end)))
        x = b.redo(node, x, *ends, dropped=())
    for axis in reversed(dropped):
        x = b.gather(x, b.gather(begin, axis, axis=0), axis=axis)
    return x


@rule("select")
def select_flags_by_logic(b: Builder, node: Node) -> Value | None:
    """Selects between bools with logical ops, since ONNX Runtime has no Where for bools."""
    mask, chosen, other = node.inputs
    if chosen.dtype != "bool":
        return None
    return b.logical_or(b.logical_and(mask, chosen), b.logical_and(b.logical_not(mask), other))


@rule("any", "all")
def reduce_flags_as_integers(b: Builder, node: Node) -> Value:
    reduce = b.reduce_max if node.op == "any" else b.reduce_min
    return b.cast(reduce(b.cast(*node.inputs, dtype="int32"), **node.attrs), dtype="bool")


@rule("modulo")
def modulo_of_floats(b: Builder, node: Node) -> Value | None:
    """Computes a float modulo as `x - floor(x / y) * y`, since Mod takes the dividend's sign."""
    x, y = node.inputs
    return b.subtract(x, b.multiply(b.floor_divide(x, y), y)) if x.dtype == "float32" else None


@rule("resize_nearest")
def resize_by_gathering(b: Builder, node: Node) -> Value | None:
    """Resizes with gathers if the factor is not an integer.

    With such a factor, Resize may round to another row than TensorFlow does.
    """
    (x, sizes), old = node.inputs, shapes.image_sizes(node.inputs[0], **node.attrs)
    pairs = zip(old, shapes.entries(sizes), strict=True)
    is_whole = all(before and after and after % before == 0 for before, after in pairs)
    if is_whole or not node.attrs.get("half_pixel"):
        return None
    b = b.exactly()
    for axis in (1, 2):
        before, after = (
            b.cast(n, dtype="float32") for n in (b.sizes(x)[axis], b.index(sizes, 0, axis - 1))
        )
        centres = b.multiply(b.add(b.range(0.0, after, 1.0), 0.5), b.divide(before, after))
        x = b.gather(
            x, b.cast(b.minimum(centres, b.subtract(before, 1.0)), dtype="int32"), axis=axis
        )
    return x


@rule("loop")
def last_step_by_gathering(b: Builder, node: Node) -> list[Value] | None:
    """Picks the last time step from a Scan, which always returns the outputs of all time steps."""
    if node.attrs["return_sequences"]:
        return None
    y, length = node.types[0], node.inputs[0].shape[1]
    types = [y._replace(shape=(y.shape[0], length, *y.shape[1:])), *node.types[1:]]
    steps, *states = b.node("loop", node.inputs, types, node.attrs | {"return_sequences": True})
    return [b.gather(steps, -1, axis=1), *states]
