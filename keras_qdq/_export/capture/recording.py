"""Placeholders in a TensorFlow graph that stand for nodes of our own."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_qdq._export.origins import Origins
from keras_qdq._export.result import ExportError
from keras_qdq._graph import Builder, Origin, Type, Value, graph_input
from keras_qdq._graph.graph import nodes_behind


class Recording(NamedTuple):
    build: Callable[..., Any]
    """Takes a builder and a value for each of the `inputs`. Returns one for each of the results."""
    inputs: Sequence[tf.Tensor]
    results: list[tf.Tensor]


def type_of(x: tf.Tensor) -> Type:
    """A tensor of unknown rank counts as a vector. Only islands and quantizers can read one."""
    dtype = "object" if x.dtype == tf.string else x.dtype.name
    return Type(dtype, (None,) if x.shape.rank is None else tuple(x.shape))


@dataclasses.dataclass
class RecordedTrace:
    """A TensorFlow graph with recordings in it."""

    graph: tf.Graph
    watcher: Origins
    variables: list[tf.Variable]
    inputs: list[tf.Tensor] = dataclasses.field(default_factory=list)
    outputs: list[tf.Tensor] = dataclasses.field(default_factory=list)
    origins: dict[tf.Operation, Origin] = dataclasses.field(default_factory=dict)
    recordings: dict[tf.Operation, Recording] = dataclasses.field(default_factory=dict)

    def is_current(self) -> bool:
        """Returns whether this thread's ops go into the graph, and not into one inside it."""
        return tf.compat.v1.get_default_graph() is self.graph

    def record(self, build: Callable[..., Any], *inputs: Any, like: Any = None) -> Any:
        """Returns a placeholder for each value that `build` makes, in the same structure.

        `build` is called once now, to find their types, unless `like` has tensors of those types.
        """
        if not self.is_current():
            raise ExportError(
                f"Layer {self.watcher.current.layer!r} has a quantizer inside a `tf.cond`, a "
                "`tf.while_loop` or a `tf.function`. Call it outside, or export with "
                "format='saved_model'."
            )
        tensors = list(map(tf.convert_to_tensor, inputs))
        if like is None:
            like = build(Builder(Origin()), *(graph_input(type_of(x)) for x in tensors))
        flat = [like] if isinstance(like, Value) else tf.nest.flatten(like)
        results = [tf.compat.v1.placeholder(y.dtype, y.shape) for y in flat]
        self.recordings |= {y.op: Recording(build, tensors, results) for y in results}
        return results if isinstance(like, list) else results[0]

    def live_ops(self) -> set[tf.Operation]:
        """Returns the ops that the outputs depend on."""

        def inputs_of(op: tf.Operation) -> Sequence[tf.Tensor]:
            return self.recordings[op].inputs if op in self.recordings else op.inputs

        return set(nodes_behind(self.outputs, lambda x: x.op, inputs_of))
