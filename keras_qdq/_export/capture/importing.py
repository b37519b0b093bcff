"""Converts a TensorFlow trace into a graph."""

import dataclasses
import itertools
from typing import Any

import numpy as np
import tensorflow as tf

from keras_qdq._export.backend import backend_for
from keras_qdq._export.capture.recording import RecordedTrace, type_of
from keras_qdq._export.capture.tensorflow_ops import IDENTITIES, IMPORTS, UnknownOp
from keras_qdq._export.result import ExportError
from keras_qdq._formats import SMALL_INTEGERS
from keras_qdq._graph import OPS, Builder, Graph, Kind, Origin, Value, constant, graph_input
from keras_qdq._internals import tf_api
from keras_qdq._targets.target import Target

_DTYPES = {"float32", "int32", "int64", "bool", *SMALL_INTEGERS}


class Importer:
    def __init__(self, trace: RecordedTrace, target: Target) -> None:
        self._trace, self._target = trace, target
        self._values = {x.ref(): graph_input(type_of(x)) for x in trace.inputs}
        self._known = {inner.ref(): outer for outer, inner in trace.graph.captures}
        """The eager value of each weight, and of each tensor that depends only on weights."""
        self._live = trace.live_ops()

    def run(self) -> Graph:
        trace = self._trace
        ops = [op for op in trace.graph.get_operations() if op in self._live]
        for op in trace.graph.get_operations():
            if op.type.startswith("Assign") and op.inputs[0].op in self._live:
                raise ExportError(
                    f"Layer {trace.origins[op].layer!r} keeps state from one call to the next, "
                    "which the file can't do. The layer updates a weight, or draws random numbers "
                    "in inference. Make the state an input and an output, or remove any "
                    "`training=True` at or before the layer, or export with format='saved_model'."
                )
        keys = {op: (trace.origins[op], op in trace.recordings) for op in ops}
        for (origin, is_recorded), run in itertools.groupby(ops, keys.__getitem__):
            (self._replay if is_recorded else self._import_layer)(list(run), origin)
        return Graph(*(list(map(self._value, ends)) for ends in (trace.inputs, trace.outputs)))

    def _value(self, x: tf.Tensor) -> Value:
        if x.ref() not in self._values:
            self._values[x.ref()] = constant(np.asarray(self._known[x.ref()]))
        return self._values[x.ref()]

    def _eager(self, x: tf.Tensor) -> tf.Tensor | None:
        if x.ref() in self._known:
            return self._known[x.ref()]
        data = self._values[x.ref()].data
        return None if data is None else tf.constant(data, x.dtype)

    def _bind(self, tensors: Any, values: Any) -> None:
        """Maps each tensor to its value, and takes TensorFlow's shape if that is more specific."""
        values = [values] if isinstance(values, Value) else values
        for x, value in zip(tensors, values, strict=True):
            node, (_, shape, _) = value.node, type_of(x)
            is_new = node.inputs and len(node.types) == 1
            if is_new and len(shape) == value.rank and shape.count(None) < value.shape.count(None):
                value = dataclasses.replace(node, types=(value.type._replace(shape=shape),)).output
            self._values[x.ref()] = value

    def _replay(self, ops: list[tf.Operation], origin: Origin) -> None:
        for op in (op for op in ops if op.outputs[0].ref() not in self._values):
            build, inputs, results = self._trace.recordings[op]
            self._bind(results, build(Builder(origin), *map(self._value, inputs)))

    def _import_layer(self, ops: list[tf.Operation], origin: Origin) -> None:
        """Imports a layer's ops. All from the first unknown op to the last become an island."""
        ops = [op for op in ops if op.type != "Placeholder"]
        b = Builder(origin, target=self._target)
        unknown = [number for number, op in enumerate(ops) if not self._import(b, op)]
        if not unknown:
            return
        first, last = unknown[0], unknown[-1] + 1
        # An Erf may be part of a GELU, which the converter must see whole.
        if any(ops[number].type.startswith("Erf") for number in unknown):
            first, last = 0, len(ops)
        inside = [op for op in ops[first:last] if op.outputs[0].ref() not in self._known]
        self._make_island(b, inside)
        for op in ops[last:]:
            self._import(b, op)

    def _import(self, b: Builder, op: tf.Operation) -> bool:
        """Imports `op`, and returns whether it is known. If not, its results get placeholders."""
        if self._fold(op):
            return True
        try:
            if op.type in IDENTITIES:
                self._bind(op.outputs, list(map(self._value, op.inputs)))
                return True
            is_plain = all(x.dtype.name in _DTYPES for x in (*op.inputs, *op.outputs))
            if is_plain and op.type == "StatelessIf":
                return self._import_branch(b, op)
            if not is_plain or op.type not in IMPORTS or None in (x.shape.rank for x in op.inputs):
                raise UnknownOp
            result = IMPORTS[op.type](b, op, *map(self._value, op.inputs))
            is_small = isinstance(result, Value) and result.dtype in SMALL_INTEGERS
            if is_small and OPS[result.op].kind in (Kind.KERNEL, Kind.PLAIN):
                raise UnknownOp  # Runtime kernels for these types expect quantized values.
            self._bind(op.outputs, result)
        except UnknownOp:
            self._bind(op.outputs, [graph_input(type_of(y)) for y in op.outputs])
            return False
        return True

    def _import_branch(self, b: Builder, op: tf.Operation) -> bool:
        """Imports the chosen branch of a `tf.cond` whose condition is constant.

        Keras branches on the sizes of an image with a `tf.cond`, even if those sizes are known.
        """
        if (condition := self._eager(op.inputs[0])) is None:
            raise UnknownOp
        branch = tf_api.branch_of(op, bool(condition))
        self._bind(branch.inputs, list(map(self._value, op.inputs[1:])))
        ops = [inner for inner in branch.get_operations() if inner.type != "Placeholder"]
        if not all(self._import(b, inner) for inner in ops):
            raise UnknownOp
        self._bind(op.outputs, list(map(self._value, branch.outputs)))
        return True

    def _fold(self, op: tf.Operation) -> bool:
        """Folds `op` into constants if all of its inputs are known. Returns whether it did."""
        is_pure = not op.op_def.is_stateful or op.type in ("ReadVariableOp", "ResourceGather")
        has_function = any(attr.type == "func" for attr in op.op_def.attr)
        if not is_pure or has_function or any(y.dtype == tf.variant for y in op.outputs):
            return False
        if any(x.ref() not in self._known and self._value(x).data is None for x in op.inputs):
            return False
        inputs = list(map(self._eager, op.inputs))
        results = inputs if op.type in IDENTITIES else tf_api.run_eagerly(op, inputs)
        self._known.update(zip((y.ref() for y in op.outputs), results, strict=True))
        return True

    def _make_island(self, b: Builder, ops: list[tf.Operation]) -> None:
        trace, inside = self._trace, set(ops)
        if any(op.type.startswith("StatelessRandom") for op in ops):
            raise ExportError(
                f"Layer {b.origin.layer!r} draws numbers from a fixed seed in a shape that varies, "
                "and no runtime can repeat those. For new noise in each call, give the draw a "
                "`keras.random.SeedGenerator`. For the same noise, export with a `batch_size`."
            )
        edge = {x.ref(): x for op in ops for x in op.inputs if x.op not in inside}.values()
        known = {x.name: eager for x in edge if (eager := self._eager(x)) is not None}
        inputs = [x for x in edge if x.name not in known]
        readers = [trace.recordings.get(op, op) for op in self._live - inside]
        wanted = {x.ref() for x in itertools.chain(trace.outputs, *(op.inputs for op in readers))}
        results = [y for op in ops for y in op.outputs if y.ref() in wanted]

        def function(*arguments: tf.Tensor) -> list[tf.Tensor]:
            given = {x.name: own for x, own in zip(inputs, arguments, strict=True)}
            for name, eager in known.items():
                given[name] = eager if eager.dtype == tf.resource else tf.constant(eager.numpy())
                for variable in (v for v in trace.variables if v.handle is eager):
                    variable.read_value()  # A converter freezes only the variables that are read.
            return tf_api.copy_ops(ops, given, results)

        specs = [tf.TensorSpec(x.shape, x.dtype, f"input_{n}") for n, x in enumerate(inputs)]
        translate = backend_for(self._target).translate
        island = translate(tf.function(function, autograph=False), specs, b.origin.layer)
        values, types = list(map(self._value, inputs)), list(map(type_of, results))
        self._bind(results, b.node("island", values, types, {"island": island}))
