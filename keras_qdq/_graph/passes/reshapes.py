"""Merges chains of reshapes and of transposes, and drops the nodes that change nothing."""

import numpy as np

from keras_qdq._graph import Builder, Node, Value, constant, rule, shapes

_RESHAPES = ("reshape", "expand_dims", "squeeze")


def _only_reshapes(node: Node) -> bool:
    """Returns whether the node is a reshape, or a transpose that moves only axes of size 1."""
    if node.op != "transpose" or (node.grid and node.grid.scale.ndim):
        return node.op in _RESHAPES
    moved = [axis for axis in node.attrs["axes"] if node.inputs[0].shape[axis] != 1]
    return moved == sorted(moved)


@rule("transpose")
def merge_transposes(b: Builder, node: Node) -> Value | None:
    (x,), axes, shape = node.inputs, node.attrs["axes"], node.output.shape
    if x.op == "transpose":
        return b.transpose(x.node.inputs[0], axes=tuple(x.node.attrs["axes"][a] for a in axes))
    return x if list(axes) == list(range(len(shape))) else None


@rule(*_RESHAPES, "transpose")
def merge_reshapes(b: Builder, node: Node) -> Value | None:
    """Merges a chain of reshapes into one with constant sizes, if at most one size is free."""
    x, shape = node.inputs[0], node.output.shape
    if x.op == "squeeze" and x.node.attrs["axes"] == (node.attrs.get("axis"),):
        return x.node.inputs[0]
    if shape.count(None) > 1 or 0 in shape or not _only_reshapes(node):
        return None
    while _only_reshapes(x.node):
        x = x.node.inputs[0]
    if x.shape == shape:
        return x
    if node.op == "reshape" and x == node.inputs[0] and node.inputs[1].data is not None:
        return None
    sizes = constant(np.array([-1 if size is None else size for size in shape], np.int32))
    return b.node("reshape", [x, sizes], node.types, {})[0]


@rule("cast", "concatenate", "pad", "tile", "broadcast", "slice", "clamp", "add", "multiply")
def drop_idle_node(b: Builder, node: Node) -> Value | None:
    is_swapped = node.op in ("add", "multiply") and node.inputs[0].data is not None
    x, *others = node.inputs[::-1] if is_swapped else node.inputs
    if x.type[:2] != node.types[0][:2] or bool(x.grid) != bool(node.grid):
        return None
    match node.op:
        case "cast" | "concatenate":
            is_idle = not others
        case "clamp":
            is_idle = bool(x.grid and x.grid.lies_within(node.attrs["clamp"]))
        case "slice":
            whole = ([0] * x.rank, [shapes.LAST] * x.rank, [1] * x.rank)
            is_idle = (*map(shapes.entries, others), list(node.attrs["strides"])) == whole
        case "broadcast":
            is_idle = None not in x.shape
        case _:
            neutral = node.op in ("tile", "multiply")
            is_constant = others[0].data is not None and not others[0].grid and not node.attrs
            is_idle = is_constant and bool((others[0].data == neutral).all())
    return x if is_idle else None


@rule("concatenate")
def drop_empty_parts(b: Builder, node: Node) -> Value | None:
    parts = [x for x in node.inputs if x.shape[node.attrs["axis"]] != 0]
    return b.redo(node, *parts) if 0 < len(parts) < len(node.inputs) else None


@rule("mean", "sum")
def drop_idle_reduction(b: Builder, node: Node) -> Value | None:
    (x,), axes = node.inputs, node.attrs["axes"]
    if any(x.shape[axis] != 1 for axis in axes) or (x.grid and not x.grid.equals(node.grid)):
        return None
    return x if node.attrs["keepdims"] else b.squeeze(x, axes=axes)


@rule("maximum")
def relu_as_clamp(b: Builder, node: Node) -> Value | None:
    x, floor = node.inputs
    is_relu = floor.is_zero and x.shape == node.output.shape and (x.grid or x.dtype == "float32")
    return b.clamp(x, clamp=(0.0, float("inf"))) if is_relu else None
