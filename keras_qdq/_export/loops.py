"""Loops over time, in a graph that has none.

A trace holds each loop's body once, cut loose: what crosses into or out of a loop is a spare input
or output. So the converter and the rewriter see one plain graph, and each format ties it up last.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_qdq._export.trained import NamedGrid
from keras_qdq.layers._loop import LoopStep


class Loop(NamedTuple):
    """Its tensors: first as positions among the spare ends, and then as a format names them."""

    step: LoopStep
    sequences: list[Any]
    """The frames, and the mask if there is one."""
    initial: list[Any]
    """The states, each for the whole batch or for one sample."""
    arguments: list[Any]
    """What the body takes: one step of each sequence, and the states."""
    returns: list[Any]
    """What it gives: its output, and the next states."""
    results: list[Any]
    """The loop's output, and its final states."""


@dataclasses.dataclass
class SpareEnds:
    inputs: list[tf.Tensor] = dataclasses.field(default_factory=list)
    grids: list[NamedGrid | None] = dataclasses.field(default_factory=list)
    """Those of the inputs. In a file these hold integers."""
    outputs: list[tf.Tensor] = dataclasses.field(default_factory=list)
    loops: list[Loop] = dataclasses.field(default_factory=list)
    """A loop inside another comes first."""

    def open(self, spec: tf.TensorSpec, grid: NamedGrid | None) -> int:
        self.inputs.append(tf.compat.v1.placeholder(spec.dtype, spec.shape, "loop_input"))
        self.grids.append(grid)
        return len(self.inputs) - 1

    def close(self, y: tf.Tensor) -> int:
        self.outputs.append(y)
        return len(self.outputs) - 1

    def resolved(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Iterator[Loop]:
        """The loops, given a format's names for the spare inputs and outputs."""
        ends = outputs, outputs, inputs, outputs, inputs
        for step, *lists in self.loops:
            pairs = zip(ends, lists, strict=True)
            yield Loop(step, *([names[n] for n in positions] for names, positions in pairs))
