"""SavedModel folders: the deployed numbers, computed in float by ops that TensorFlow has anyway."""

import collections
import dataclasses
import math
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._export.backend import FloatOp, Options, Runner
from keras_qdq._export.marking import StockProbe
from keras_qdq._export.program import Program
from keras_qdq._export.result import ExportError, Port
from keras_qdq._export.trained import Constant, Floats, NamedGrid, Trained, check_grid, check_values
from keras_qdq._formats import QuantizedTensor
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._probe import (
    ActivationQuantizer,
    LinearStep,
    Pending,
    WeightQuantizer,
    WeightSlot,
)
from keras_qdq.ops._arithmetic import along, clip, divide, round_to_integer
from keras_qdq.ops._library import stock_ops
from keras_qdq.ops._types import compute_dtype

_SIGNATURE = "serving_default"
_GRID_SCOPE = "qdq_grid_"
_FLOAT_TYPES = {t.as_datatype_enum for t in (tf.bfloat16, tf.float16, tf.float32, tf.float64)}
_COMPUTE_NOTHING = {"ExpandDims", "Identity", "Reshape", "Shape", "Squeeze", "Transpose"}
_NOT_PORTABLE = ("KerasQdq", "EagerPyFunc", "PyFunc")


def write(program: Program, path: Path, options: Options) -> Trained:
    probe = _FreezingProbe(program)

    def serve(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = program(probe, list(inputs))
        return dict(zip(program.output_names, outputs, strict=True))

    pairs = zip(program.input_specs, program.input_names, strict=True)
    specs = [tf.TensorSpec.from_spec(spec, name) for spec, name in pairs]
    with stock_ops():
        function = tf.function(serve, autograph=False).get_concrete_function(*specs)
    # Only what the graph still reads is saved, and not the float weights behind the rounded ones.
    root, read = tf.Module(), set(map(id, function.captured_inputs))
    root.weights = [variable for variable in function.variables if id(variable.handle) in read]
    root.tables = [
        layer.lookup_table
        for layer in layers_of(program.model, keras.Layer)
        if hasattr(layer, "lookup_table")
    ]
    tf.saved_model.save(root, str(path), signatures={_SIGNATURE: function})
    return probe.trained


def audit(path: Path, trained: Trained) -> list[FloatOp]:
    graph = tf.saved_model.load(str(path)).signatures[_SIGNATURE].graph.as_graph_def()
    nodes = [node for function in graph.library.function for node in function.node_def]
    for node in nodes:
        if node.op.startswith(_NOT_PORTABLE):
            raise ExportError(
                f"{node.name!r} needs the op {node.op}, which runs only in this process. "
                "Write the layer with TensorFlow's or Keras's own ops."
            )
    constants = {"/".join(n.name.split("/")[-2:]): n for n in nodes if n.op == "Const"}

    def read(name: str) -> np.ndarray:
        node = constants.get(name)
        return np.empty(0) if node is None else tf.make_ndarray(node.attr["value"].tensor)

    for scope, grid in trained.items():
        if isinstance(grid, NamedGrid):
            check_grid(grid, read(f"{scope}/scale"), read(f"{scope}/zero_point"))
        check_values(grid, read(f"{scope}/values"))
    return [FloatOp(node.op, node.name) for node in nodes if _computes_in_float(node)]


def load(path: Path, program: Program) -> Runner:
    loaded = tf.saved_model.load(str(path))

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        named = dict(zip(program.input_names, map(tf.constant, inputs), strict=True))
        outputs = loaded.signatures[_SIGNATURE](**named)
        return [np.asarray(outputs[name]) for name in program.output_names]

    return run


def describe(path: Path, program: Program, options: Options) -> dict[str, Any]:
    signature = tf.saved_model.load(str(path)).signatures[_SIGNATURE]

    def ports(names: list[str], specs: dict[str, tf.TensorSpec]) -> list[Port]:
        return [Port(n, tuple(specs[n].shape or ()), specs[n].dtype.name) for n in names]

    functions = signature.graph.as_graph_def().library.function
    return {
        "inputs": ports(program.input_names, signature.structured_input_signature[1]),
        "outputs": ports(program.output_names, signature.structured_outputs),
        "ops": dict(collections.Counter(node.op for f in functions for node in f.node_def)),
        "runtime": "TensorFlow",
    }


def load_activations(path: Path, program: Program, names: list[str]) -> None:
    """A signature does not show its inner tensors."""


def _computes_in_float(node: Any) -> bool:
    is_float = "T" in node.attr and node.attr["T"].type in _FLOAT_TYPES
    return is_float and node.op not in _COMPUTE_NOTHING and _GRID_SCOPE not in node.name


class _FreezingProbe(StockProbe):
    """Replaces ranges, batch norms and float weights by the constants that they come to."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.trained: Trained = {}
        """By the name scope of their constants."""

    def activation(self, quantizer: ActivationQuantizer, x: Pending, training: bool) -> tf.Tensor:
        grid, y = self.namer.activation(quantizer), self.value(x)
        element, wide = grid.element, compute_dtype(y.dtype)
        with self._scope(grid):
            scale, zero_point = (tf.cast(v, wide) for v in _constants(grid, y))
            steps = round_to_integer(divide(tf.cast(y, wide), scale), element.round_mode)
            low, high = element.quant_min - zero_point, element.quant_max - zero_point
            return tf.cast(clip(steps, low, high) * scale, y.dtype)

    def weight(self, quantizer: WeightQuantizer, slot: WeightSlot, training: bool) -> tf.Tensor:
        if slot.variable.dtype == "float32":
            return self._stored(self.namer.weight(quantizer, slot))
        with tf.init_scope():  # A grid's float32 scale would not give the same bits.
            return super().weight(quantizer, slot, training=False)

    def linear(self, step: LinearStep, x: tf.Tensor, training: bool) -> Pending:
        with tf.init_scope():
            kernel, bias = step.deployed()
            if step.layer.variable_dtype != "float32":
                kernel = step.folded().rounded_kernel()
        if isinstance(kernel, QuantizedTensor):
            kernel = self._stored(self.namer.constant(kernel, step.path, "kernel"))
        if bias is not None:
            with self._scope(Floats(f"{step.path}:bias", step.path, bias)):
                bias = tf.constant(bias, name="values")
        y = step.multiply(x, kernel)
        return Pending(y if bias is None else y + tf.cast(bias, y.dtype), clamp=step.plan.clamp)

    def _stored(self, weight: Constant) -> tf.Tensor:
        """As integers, which TensorFlow turns back into floats when it loads the graph."""
        with self._scope(dataclasses.replace(weight.grid, values=weight.codes)):
            codes = tf.constant(weight.codes, name="values")
            scale, zero_point = _constants(weight.grid, codes)
            return (tf.cast(codes, tf.float32) - zero_point) * scale

    def _scope(self, grid: NamedGrid | Floats) -> Any:
        scope = f"{_GRID_SCOPE}{len(self.trained)}"
        self.trained[scope] = grid
        return tf.name_scope(scope)


def _constants(grid: NamedGrid, x: tf.Tensor) -> list[tf.Tensor]:
    """Scale and zero point, in the shape that broadcasts against `x`."""
    axis, named = grid.format.axis, {"scale": grid.scale, "zero_point": grid.zero_point}
    constants = [tf.constant(values, tf.float32, name=name) for name, values in named.items()]
    if size := grid.format.group_size:
        inputs = math.prod(x.shape[:-1])
        return [tf.reshape(tf.repeat(values, size, 0)[:inputs], x.shape) for values in constants]
    return [along(values, x, axis) for values in constants]
