"""A float trace of the model, with a marker wherever an integer format belongs.

Converters quantize by their own rules, and silently. So they get a graph with nothing to quantize.
A marker carries only a number, under which `MarkingProbe.markers` says what it stands for.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_qdq._catalog.parts import Lowered
from keras_qdq._catalog.rows import is_float
from keras_qdq._export import lowering
from keras_qdq._export.program import GridNamer, Program
from keras_qdq._export.trained import Constant, Floats, NamedGrid, refuse
from keras_qdq._formats.formats import IntType
from keras_qdq._internals import keras_api, tf_api
from keras_qdq._targets.target import Target
from keras_qdq.layers._epilogue import Epilogue
from keras_qdq.layers._linear_step import LinearStep
from keras_qdq.layers._operation_step import OperationStep
from keras_qdq.layers._plan import Arithmetic, Plan
from keras_qdq.layers._probe import Probe
from keras_qdq.layers._weight_quantizer import WeightQuantizer
from keras_qdq.layers._weights import WeightSlot


@dataclasses.dataclass(frozen=True)
class Rounding:
    """The marked tensor is rounded to `grid`."""

    grid: NamedGrid
    weight: Constant | None = None
    """Its integers, if it is a weight."""


@dataclasses.dataclass(frozen=True)
class Product:
    """The marked tensor is a bare product with a kernel. Bias and clamp are still to come."""

    layer: str
    plan: Plan
    kernel: Constant
    """Of shape `[*taps, inputs, outputs]`."""
    bias: np.ndarray | None
    result: Floats | None
    """The name by which `verify` finds the result, if that has no grid."""
    dynamic: IntType | None
    """The type to which it rounds its input at run time."""

    def bias_or_zeros(self) -> np.ndarray:
        return np.zeros(self.kernel.codes.shape[-1], np.float32) if self.bias is None else self.bias


@dataclasses.dataclass(frozen=True)
class Function:
    """The marker itself stands for a function of each element, which only the file will hold."""

    step: OperationStep

    def apply(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(self.step.run((tf.constant(values),), {}, [], training=False))


@dataclasses.dataclass(frozen=True)
class Fence:
    """The marked tensor is computed in float."""


Marker = Rounding | Product | Function | Fence


class StockProbe(Probe):
    """Writes each ReLU as the op that converters know."""

    def __init__(self, program: Program) -> None:
        self.namer = GridNamer(program)

    def unrounded(self, x: tf.Tensor, epilogue: Epilogue) -> tf.Tensor:
        assert epilogue.affine is None
        low, high = epilogue.clamp
        return x if low < 0 else tf.nn.relu6(x) if high == 6 else tf.nn.relu(x)


class MarkingProbe(StockProbe):
    lower = staticmethod(lowering.lower)

    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program)
        self.markers: list[Marker] = []
        self._target = target

    def mark(self, x: Any, marker: Marker) -> tf.Tensor:
        self.markers.append(marker)
        marked = tf_api.mark(x, len(self.markers) - 1)
        keras_api.set_mask(marked, keras_api.get_mask(x))
        return marked

    def fence(self, outputs: Any) -> Any:
        return tf.nest.map_structure(lambda y: self.mark(y, Fence()) if is_float(y) else y, outputs)

    def activation(self, quantizer: Any, x: tf.Tensor, epilogue: Epilogue, training: Any) -> Any:
        grid = self.namer.activation(quantizer)
        refuse(grid.layer, self._target.objection_to_activations(grid.format))
        return self.mark(self.unrounded(x, epilogue), Rounding(grid))

    def weight(self, quantizer: WeightQuantizer, slot: WeightSlot, training: Any) -> tf.Tensor:
        weight = self.namer.weight(quantizer, slot)
        return self.mark(tf.constant(weight.dequantize()), Rounding(weight.grid, weight))

    def linear(self, step: LinearStep, x: tf.Tensor, training: Any) -> tuple[tf.Tensor, Epilogue]:
        with tf.init_scope():
            kernel, bias = step.deployed()
        if isinstance(kernel, np.ndarray):

            def in_float(op: Callable[..., tf.Tensor], kernel: np.ndarray) -> tf.Tensor:
                y = op(kernel) if bias is None else tf.nn.bias_add(op(kernel), bias)
                return self.fence(self.unrounded(y, Epilogue(clamp=step.plan.clamp)))

            return self.lower(step.view, x, kernel, in_float), Epilogue()
        grid, result = (
            self.namer.constant(kernel, step.path, "kernel").grid,
            self.namer.result(step),
        )

        def marked(op: Callable[..., tf.Tensor], steps: np.ndarray) -> tf.Tensor:
            arranged = grid.from_steps(steps)
            product = Product(step.path, step.plan, arranged, bias, result, step.dynamic)
            return self.mark(op(arranged.dequantize()), product)

        return self.lower(step.view, x, kernel.steps(), marked), Epilogue()

    def operation(self, step: OperationStep, args: Any, kwargs: Any, training: Any) -> Any:
        row = step.plan.row
        if step.outputs and row.function and not row.clamp and step.source:
            return self.mark(args[0], Function(step))
        if step.outputs and isinstance(step.layer, Lowered):
            return step.layer.lowered(*args)
        if row.has_ties:  # The runtime's kernel breaks them by itself.
            return step.layer(*args, **kwargs)
        outputs = super().operation(step, args, kwargs, training)
        is_integer = step.plan.arithmetic is Arithmetic.INTEGER
        return outputs if is_integer or row.is_inert else self.fence(outputs)
