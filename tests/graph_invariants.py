"""The invariants that `Type` and `Node` state. conftest.py checks them on every graph."""

import weakref

import numpy as np

from keras_qdq._graph.graph import Graph
from keras_qdq._graph.ops import OPS, Kind

_checked = weakref.WeakSet()


def check(graph):
    for node in graph.nodes:
        if node not in _checked:
            check_node(node)
            _checked.add(node)


def check_node(node):
    op, operands = OPS[node.op], node.inputs[OPS[node.op].data]
    for dtype, shape, grid in node.types:
        assert isinstance(shape, tuple) and all(n is None or n >= 0 for n in shape), node.op
        assert grid is None or dtype == np.dtype(grid.dtype).name, node.op
        has_many_scales = grid is not None and grid.scale.ndim
        assert not has_many_scales or node.op in ("constant", "cast") or op.keeps_values, node.op
    if op.shape:
        inferred = op.shape(*node.inputs, **node.attrs)
        inferred = inferred if isinstance(inferred, list) else [inferred]
        for shape, type in zip(inferred, node.types, strict=True):
            pairs = zip(shape, type.shape, strict=True)
            assert all(None in pair or pair[0] == pair[1] for pair in pairs), node.op
    if op.keeps_values:
        for x in operands:
            assert x.dtype == node.output.dtype and bool(x.grid) == bool(node.grid), node.op
            assert not x.grid or x.grid.scale.ndim or x.grid.equals(node.grid), node.op
    elif op.kind is Kind.INSPECTION and len(operands) == 2:
        first, second = operands
        assert not second.grid and (second.is_zero or not first.grid), node.op
    elif op.kind is Kind.PLAIN:
        assert not any(x.grid for x in (*node.inputs, *node.outputs)), node.op
    elif op.kind in (Kind.KERNEL, Kind.INTERPOLATION, Kind.LINEAR):
        assert all(bool(x.grid) == bool(node.grid) for x in operands), node.op
    for inner in (value for value in node.attrs.values() if isinstance(value, Graph)):
        assert {n.output for n in inner.nodes if n.op == "input"} <= set(inner.inputs), node.op
