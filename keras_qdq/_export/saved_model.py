"""Writes SavedModel folders, which compute the quantized values with standard float ops."""

import collections
import dataclasses
import math
import re
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from keras_qdq._export.backend import Draft, Options, Runner
from keras_qdq._export.program import Program, StockHook
from keras_qdq._export.quiet import without_python_logs
from keras_qdq._export.result import ExportError, Port
from keras_qdq._formats import Grid, QuantizedTensor
from keras_qdq._graph.graph import nodes_behind
from keras_qdq._targets.lowering import FloatOp
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._hook import ActivationQuantizer, LinearStep, Pending, WeightQuantizer
from keras_qdq.layers._loop import LoopStep
from keras_qdq.layers._plan import WeightSlot
from keras_qdq.ops._arithmetic import along, clip, divide, round_to_integer
from keras_qdq.ops._library import stock_ops
from keras_qdq.ops._types import compute_dtype

RUNTIME = "TensorFlow"
_SIGNATURE = "serving_default"
_GRID_SCOPE = "qdq_grid"
_COMPUTE_NOTHING = {"ExpandDims", "Identity", "Reshape", "Shape", "Squeeze", "Transpose"}
_NOT_PORTABLE = ("KerasQdq", "EagerPyFunc", "PyFunc")
_SERIAL_NUMBER = re.compile(
    r'(__inference_\w*_|_(?:cond|body|true|false)_|CustomGradient-| s: "(?:table_)?)(\d+)(?="|___)'
)


@without_python_logs()
def write(program: Program, path: Path, options: Options) -> Draft:
    float_ops: list[FloatOp] = []

    def serve(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        with program.origins.following(tf.compat.v1.get_default_graph()) as origins:
            outputs = program(_FreezingHook(program), list(inputs))
        ops = nodes_behind(outputs, lambda y: y.op, lambda op: op.inputs)
        float_ops.extend(FloatOp(op.type, origins[op]) for op in ops if _computes_in_float(op))
        return dict(zip(program.output_names, outputs, strict=True))

    pairs = zip(program.input_specs, program.input_names, strict=True)
    specs = [tf.TensorSpec.from_spec(spec, name) for spec, name in pairs]
    with stock_ops():
        function = tf.function(serve, autograph=False).get_concrete_function(*specs)
    for node in (nodes := _nodes(function.graph.as_graph_def())):
        if node.op.startswith(_NOT_PORTABLE):
            raise ExportError(
                f"{node.name!r} needs the op {node.op}, which runs only in this process. "
                "Write the layer with TensorFlow's or Keras's own ops."
            )
    # Save only the variables that the graph reads, not the float originals of rounded weights.
    # Keep the order of reading, since `function.variables` is ordered by memory address.
    root, variables = tf.Module(), {id(own.handle): own for own in function.variables}
    root.weights = [variables[id(x)] for x in function.captured_inputs if id(x) in variables]
    layers = layers_of(program.model, keras.Layer)
    root.tables = [layer.lookup_table for layer in layers if hasattr(layer, "lookup_table")]
    tf.saved_model.save(root, str(path), signatures={_SIGNATURE: function})
    _renumber(path / "saved_model.pb")
    (path / "fingerprint.pb").unlink(missing_ok=True)  # This optional file has a random id.
    inputs = [Port(spec.name, tuple(spec.shape), spec.dtype.name) for spec in specs]
    results = [(name, function.structured_outputs[name]) for name in program.output_names]
    outputs = [Port(name, tuple(y.shape or ()), y.dtype.name) for name, y in results]
    ops = collections.Counter(node.op for node in nodes)
    return Draft(path, program, options, inputs, outputs, dict(ops), float_ops)


def _renumber(file: Path) -> None:
    """Renumbers the functions in a SavedModel, so that repeated exports give the same bytes.

    TensorFlow names functions with a process-wide counter, which differs in each export.
    """
    saved = SavedModel.FromString(file.read_bytes())

    def tensors() -> list[Any]:
        nodes = _nodes(saved.meta_graphs[0].graph_def)
        return [node.attr["value"].tensor for node in nodes if node.op == "Const"]

    # The constants are set aside, since converting them to text would take minutes.
    contents = [tensor.tensor_content for tensor in tensors()]
    for tensor in tensors():
        tensor.ClearField("tensor_content")
    text = str(saved)
    numbers = sorted({int(number) for _, number in _SERIAL_NUMBER.findall(text)})
    text = _SERIAL_NUMBER.sub(lambda found: f"{found[1]}{numbers.index(int(found[2]))}", text)
    saved = text_format.Parse(text, SavedModel())
    for tensor, content in zip(tensors(), contents, strict=True):
        tensor.tensor_content = content
    saved.meta_graphs[0].graph_def.library.function.sort(key=lambda own: own.signature.name)
    file.write_bytes(saved.SerializeToString(deterministic=True))


def _nodes(graph: Any) -> list[Any]:
    return [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]


def load(draft: Draft, saves_memory: bool = False) -> Runner:
    loaded, program = tf.saved_model.load(str(draft.path)), draft.program

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        named = dict(zip(program.input_names, map(tf.constant, inputs), strict=True))
        outputs = loaded.signatures[_SIGNATURE](**named)
        return [np.asarray(outputs[name]) for name in program.output_names]

    return run


def _computes_in_float(op: tf.Operation) -> bool:
    is_float = "T" in op.node_def.attr and getattr(op.get_attr("T"), "is_floating", False)
    return is_float and op.type not in _COMPUTE_NOTHING and _GRID_SCOPE not in op.name


class _FreezingHook(StockHook):
    """Replaces ranges, batch norms and float weights with the constants that they yield."""

    def __init__(self, program: Program) -> None:
        self._program = program

    def activation(self, quantizer: ActivationQuantizer, x: Pending, training: bool) -> tf.Tensor:
        with tf.init_scope():
            grid = Grid.of(quantizer.format, *quantizer.scale_and_zero_point())
        element, dtype = grid.element, compute_dtype((y := self.value(x)).dtype)
        with tf.name_scope(_GRID_SCOPE):
            scale, zero_point = (tf.cast(v, dtype) for v in _constants(grid, y))
            steps = round_to_integer(divide(tf.cast(y, dtype), scale), element.round_mode)
            low, high = element.quant_min - zero_point, element.quant_max - zero_point
            return tf.cast(clip(steps, low, high) * scale, y.dtype)

    def weight(self, quantizer: WeightQuantizer, slot: WeightSlot, training: bool) -> tf.Tensor:
        with tf.init_scope():
            if slot.variable.dtype != "float32":  # A grid's float32 scale would give other bits.
                return super().weight(quantizer, slot, training=False)
            weight = quantizer.deployed(slot.value())
        return self._stored(weight)

    def linear(self, step: LinearStep, x: tf.Tensor, training: bool) -> Pending:
        with tf.init_scope():
            kernel, bias = step.deployed()
            if step.layer.variable_dtype != "float32":
                kernel = step.folded().rounded_kernel()
        kernel = self._stored(kernel) if isinstance(kernel, QuantizedTensor) else kernel
        y = step.multiply(x, kernel)
        return Pending(y if bias is None else y + tf.cast(bias, y.dtype), clamp=step.plan.clamp)

    def loop(self, step: LoopStep, *args: Any, **kwargs: Any) -> list[tf.Tensor]:
        return super().loop(dataclasses.replace(step, reads_variables=False), *args, **kwargs)

    def _stored(self, weight: QuantizedTensor) -> tf.Tensor:
        """Stores a weight as integers, which TensorFlow dequantizes when it loads the graph."""
        self._program.on_weights(weight.codes.size)
        with tf.name_scope(_GRID_SCOPE):
            codes = tf.constant(weight.codes, name="values")
            scale, zero_point = _constants(weight.grid, codes)
            return (tf.cast(codes, tf.float32) - zero_point) * scale


def _constants(grid: Grid, x: tf.Tensor) -> list[tf.Tensor]:
    """Returns the scale and the zero point, in a shape that broadcasts against `x`."""
    axis, named = grid.format.axis, {"scale": grid.scale, "zero_point": grid.zero_point}
    constants = [tf.constant(values, tf.float32, name=name) for name, values in named.items()]
    if size := grid.format.group_size:
        inputs = math.prod(x.shape[:-1])
        return [tf.reshape(tf.repeat(values, size, 0)[:inputs], x.shape) for values in constants]
    return [along(values, x, axis) for values in constants]
