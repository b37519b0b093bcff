"""Ops on tensors of many axes, written as ops on fewer. All sizes must be known."""

import itertools
import math
from typing import Any

from keras_qdq._graph import Builder, Node, Value


def transpose(b: Builder, node: Node) -> Value:
    """Writes a transpose as a series of 4-D ones, which each move one run of neighbouring axes."""
    (y,), wanted = node.inputs, node.attrs["axes"]
    sizes: Any = y.shape
    order = [axis for axis in range(y.rank) if sizes[axis] != 1]
    wanted = [axis for axis in wanted if sizes[axis] != 1]
    for place, axis in enumerate(wanted):
        if (start := order.index(axis)) == place:
            continue
        pairs = zip(order[start:], wanted[place:], strict=False)
        end = start + len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        done, passed, moved, rest = order[:place], order[place:start], order[start:end], order[end:]
        shape = [math.prod(sizes[a] for a in part) for part in (done, passed, moved, rest)]
        y = b.transpose(b.reshape(y, shape), axes=(0, 2, 1, 3))
        order = done + moved + passed + rest
    return b.reshape(y, node.output.shape)


def pad(b: Builder, node: Node) -> Value:
    """Pads the last three axes with the leading axes merged, and then the other way round."""
    x, widths, value = node.inputs
    first, last, idle = widths.data[:-3].tolist(), widths.data[-3:].tolist(), [[0, 0]]
    y = b.pad(b.reshape(x, [-1, *x.shape[-3:]]), idle + last, value)
    return b.reshape(
        b.pad(b.reshape(y, [*x.shape[:-3], -1]), first + idle, value), node.output.shape
    )


def merge_first_two(b: Builder, node: Node) -> Value:
    """Merges the first two axes of an op that broadcasts its operands over them."""
    result: Any = node.output.shape

    def merged(x: Value) -> Value:
        shape: Any = (1,) * (len(result) - x.rank) + x.shape
        if shape[:2] not in ((1, 1), result[:2]):
            rest = math.prod(shape[2:])
            x = b.broadcast(b.reshape(x, [*shape[:2], rest]), [*result[:2], rest])
        return b.reshape(x, [-1, *shape[2:]])

    return b.reshape(b.redo(node, *map(merged, node.inputs)), result)
