"""SavedModel folders: the deployed numbers, computed in float by ops that TensorFlow has anyway."""

import dataclasses
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._export.backend import FloatOp, Options, Runner
from keras_qdq._export.marking import clamped
from keras_qdq._export.program import Grids, Program
from keras_qdq._export.result import ExportError
from keras_qdq._export.trained import (
    Floats,
    Grid,
    Trained,
    check_grid,
    check_values,
)
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._fake_quant import Clamp, FakeQuant
from keras_qdq.layers._folding import FoldedLinear
from keras_qdq.layers._kernels import call_with_kernels
from keras_qdq.layers._probe import Probe
from keras_qdq.layers._quantized import Quantized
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
        if isinstance(grid, Grid):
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


def load_activations(path: Path, program: Program, names: list[str]) -> None:
    """A signature does not show its inner tensors."""


def _computes_in_float(node: Any) -> bool:
    is_float = "T" in node.attr and node.attr["T"].type in _FLOAT_TYPES
    return is_float and node.op not in _COMPUTE_NOTHING and _GRID_SCOPE not in node.name


class _FreezingProbe(Probe):
    """Replaces ranges, batch norms and float weights by the constants that they come to."""

    def __init__(self, program: Program) -> None:
        self.trained: Trained = {}
        """By the name scope of their constants."""
        self._program = program
        self._grids = Grids(program)

    def activation(self, quantizer: FakeQuant, x: tf.Tensor) -> tf.Tensor:
        grid, wide = self._grids.of_activation(quantizer), compute_dtype(x.dtype)
        with self._scope(grid):
            scale, zero_point = (tf.cast(v, wide) for v in _constants(grid, x, quantizer.axis))
            steps = round_to_integer(divide(tf.cast(x, wide), scale), grid.format.round_mode)
            low, high = grid.format.quant_min - zero_point, grid.format.quant_max - zero_point
            return tf.cast(clip(steps, low, high) * scale, x.dtype)

    def clamp(self, x: tf.Tensor, clamp: Clamp) -> tf.Tensor:
        return clamped(x, clamp)

    def operation(self, layer: Quantized, site: int, *args: Any, **kwargs: Any) -> Any:
        if not layer.weight_quantizers:
            return super().operation(layer, site, *args, **kwargs)
        # The layer's own way reads the float weights first, which would put them in the file.
        rounded = [self._stored(*self._grids.of_weight(q), q.axis) for q in layer.weight_quantizers]
        return call_with_kernels(layer.layer, rounded, args, kwargs)

    def linear(self, linear: FoldedLinear, x: tf.Tensor, site: int) -> tf.Tensor:
        with tf.init_scope():
            kernel, bias, fmt, scale, zero_point = linear.deployed(site)
        if fmt is not None:
            grid = self._grids.make(linear.owner.source_path(), "kernel", fmt, scale, zero_point)
            kernel = self._stored(kernel, grid, -1)
        if bias is not None:
            layer = linear.owner.source_path()
            with self._scope(Floats(f"{layer}:bias", layer, np.asarray(bias))):
                bias = tf.constant(np.asarray(bias), name="values")
        y = linear.multiply(x, kernel)
        return clamped(y if bias is None else y + tf.cast(bias, y.dtype), linear.owner.clamp())

    def _stored(self, rounded: tf.Tensor, grid: Grid, axis: int | None) -> tf.Tensor:
        """A weight as integers, which TensorFlow turns back into floats when it loads the graph."""
        if rounded.dtype != tf.float32:  # A grid's float32 scale would not give the same bits.
            return rounded
        grid = dataclasses.replace(grid, values=grid.integers(np.asarray(rounded), axis or 0))
        with self._scope(grid):
            integers = tf.constant(grid.values, name="values")
            scale, zero_point = _constants(grid, integers, axis)
            return (tf.cast(integers, tf.float32) - zero_point) * scale

    def _scope(self, grid: Grid | Floats) -> Any:
        scope = f"{_GRID_SCOPE}{len(self.trained)}"
        self.trained[scope] = grid
        return tf.name_scope(scope)


def _constants(grid: Grid, x: tf.Tensor, axis: int | None) -> list[tf.Tensor]:
    """Scale and zero point, in the shape that broadcasts against `x`."""
    named = {"scale": grid.scale, "zero_point": grid.zero_point}
    return [along(tf.constant(v, tf.float32, name=name), x, axis) for name, v in named.items()]
