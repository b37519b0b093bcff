"""Writes a file for TFLite Micro, and packs 4-bit weights only where that saves memory.

A reference kernel unpacks all the weights of its op into the arena, which takes twice the bytes
that packing them has saved. All ops share that buffer, so a large layer is written as several ops.
"""

import dataclasses
import math
from pathlib import Path
from typing import NamedTuple

from keras_qdq._export import litert
from keras_qdq._export.backend import Contents, Draft, Options
from keras_qdq._export.litert.flatbuffer import File
from keras_qdq._export.micro.arena import arenas
from keras_qdq._export.pipeline import captured
from keras_qdq._export.program import Program
from keras_qdq._export.result import Packing
from keras_qdq._graph import Builder, Graph, Kind, Node, Value, ops_of, rewrite, rule
from keras_qdq._targets.rules import convolutions

_FEWEST_WEIGHTS_IN_A_SHARE = 2048
_WIDER_RECORDS = 192
"""The extra bytes that each op takes in the arena on a 64-bit computer, compared with a board."""


class _Cost(NamedTuple):
    flash: int
    ram: dict[str, int]
    ops: int

    def ram_beyond(self, other: "_Cost") -> int:
        """Returns the extra RAM compared with `other`, for the kernel set where it is largest."""
        return max(size - other.ram[kernels] for kernels, size in self.ram.items())


def write(program: Program, path: Path, options: Options) -> Draft:
    """Writes the file, with the limit on packed weights per op that minimizes flash plus RAM."""
    graph, names = captured(program, options)
    costs: dict[int, _Cost] = {}

    def write_with(limit: int) -> Draft:
        limited = _with_packed_weights_up_to(graph, limit) if limit < largest else graph
        return litert.write_graph(limited, names, program, path, options)

    kernels = (x for node in graph.all_operations() for x in node.inputs if x.is_packed)
    largest = max((kernel.data.size for kernel in kernels), default=0)
    if not largest or options.contents is not Contents.MODEL:
        return write_with(largest)

    def total(limit: int) -> int:
        cost = costs[limit]
        return cost.flash + cost.ram_beyond(costs[0]) + _WIDER_RECORDS * cost.ops

    halves = (math.ceil(largest / 2**n) for n in range(1, largest.bit_length()))
    for limit in (0, largest, *(n for n in halves if n >= _FEWEST_WEIGHTS_IN_A_SHARE)):
        ops = sum(write_with(limit).ops.values())
        costs[limit] = _Cost(path.stat().st_size, arenas(File.read(path)), ops)
    best = min(costs, key=total)
    ours, plain = costs[best], costs[0]
    added = {kernels: size - plain.ram[kernels] for kernels, size in ours.ram.items()}
    return dataclasses.replace(write_with(best), packing=Packing(plain.flash - ours.flash, added))


def _with_packed_weights_up_to(graph: Graph, limit: int) -> Graph:
    """Splits each op with more than `limit` packed weights along its output channels.

    An op that can't be split gets unpacked weights.
    """

    @rule(*ops_of(Kind.LINEAR))
    def split(b: Builder, node: Node) -> Value | None:
        x, kernel, _ = node.inputs
        if not kernel.is_packed or kernel.data.size <= limit:
            return None
        channels_in_a_share = limit // kernel.data[0].size
        is_plain = (
            node.grid and kernel.shape[-1] == x.shape[-1] and "channels_first" not in node.attrs
        )
        if not (channels_in_a_share and is_plain):
            return convolutions.unpacked(b, node)
        return convolutions.by_channels(b, node, [x] * -(-len(kernel.data) // channels_in_a_share))

    return rewrite(graph, [split])
