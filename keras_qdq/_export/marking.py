"""A float trace of the model, with a marker wherever an integer format belongs.

Converters quantize by their own rules, and silently. So they get a graph with nothing to quantize.
A marker is a stock op that no converter knows and so none moves or fuses across. It carries only a
number, under which `MarkingProbe.markers` says what it stands for.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_qdq._export import lowering
from keras_qdq._export.program import Grids, Program
from keras_qdq._export.trained import (
    Floats,
    Grid,
    check_activation_format,
)
from keras_qdq._internals import keras_api
from keras_qdq._schemes import stored_activations
from keras_qdq.layers import _primitives, _table
from keras_qdq.layers._fake_quant import Clamp, FakeQuant
from keras_qdq.layers._folding import FoldedLinear
from keras_qdq.layers._probe import Probe
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._weight_quantizer import WeightQuantizer
from keras_qdq.ops._layer_ops import IntType

MARKER_OP = "DebugIdentityV2"
MARKER_ATTRIBUTE = "output_slot"


@dataclasses.dataclass(frozen=True)
class Rounding:
    """The marked tensor is rounded to `grid`. A weight's channels lie along `axis`."""

    grid: Grid
    axis: int = -1


@dataclasses.dataclass(frozen=True)
class Kernel:
    """The marked tensor is a bare product with a kernel. Bias and clamp are still to come."""

    layer: str
    grid: Grid
    bias: np.ndarray | None
    clamp: Clamp
    mode: str
    """How the product is computed: "integer", "dynamic", or "float" on dequantized weights."""
    result: Floats | None
    """The name by which `verify` finds the result, if that has no grid."""
    input_format: IntType | None
    """To which a dynamic product rounds its input."""


@dataclasses.dataclass(frozen=True)
class Function:
    """The marker itself stands for a function of each element, which only the file will hold."""

    layer: Quantized
    apply: Callable[[np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Fence:
    """The marked tensor is computed in float."""


Marker = Rounding | Kernel | Function | Fence


class MarkingProbe(Probe):
    multiply = staticmethod(lowering.multiply)

    def __init__(self, program: Program, runtime: str) -> None:
        self.markers: list[Marker] = []
        self._program = program
        self._runtime = runtime
        self._grids = Grids(program)

    def mark(self, x: tf.Tensor, marker: Marker) -> tf.Tensor:
        self.markers.append(marker)
        marked = tf.raw_ops.DebugIdentityV2(input=x, output_slot=len(self.markers) - 1)
        keras_api.set_mask(marked, keras_api.get_mask(x))
        return marked

    def fence(self, x: tf.Tensor) -> tf.Tensor:
        return self.mark(x, Fence())

    def activation(self, quantizer: FakeQuant, x: tf.Tensor) -> tf.Tensor:
        grid = self._grids.of_activation(quantizer)
        check_activation_format(quantizer, grid, self._runtime)
        return self.mark(x, Rounding(grid))

    def weight(self, quantizer: WeightQuantizer, weight: tf.Tensor) -> tf.Tensor:
        rounded, grid = self._grids.of_weight(quantizer)
        return self.mark(rounded, Rounding(grid, quantizer.axis or 0))

    def linear(self, linear: FoldedLinear, x: tf.Tensor, site: int) -> tf.Tensor:
        owner = linear.owner
        with tf.init_scope():
            kernel, bias, fmt, scale, zero_point = linear.deployed(site)
        if fmt is None:

            def finish(y: tf.Tensor) -> tf.Tensor:
                y = y if bias is None else tf.nn.bias_add(y, bias)
                return self.fence(clamped(y, owner.clamp()))

            return self.multiply(linear.view, x, kernel, finish)
        activations = owner.scheme.activations
        mode = (
            "integer" if stored_activations(owner.scheme) else "dynamic" if activations else "float"
        )
        grid = self._grids.make(owner.source_path(), "kernel", fmt, scale, zero_point)
        marker = Kernel(
            owner.source_path(),
            dataclasses.replace(grid, values=grid.integers(np.asarray(kernel))),
            None if bias is None else np.asarray(bias),
            owner.clamp(),
            mode,
            self._grids.of_result(linear),
            linear.dynamic_format(),
        )
        return self.multiply(linear.view, x, kernel, lambda y: self.mark(y, marker))

    def operation(self, layer: Quantized, site: int, *args: Any, **kwargs: Any) -> Any:
        row, is_rounded = layer.row(), bool(layer.output_quantizers)
        if is_rounded and row.function and not row.clamp and layer.links.inputs.get(site):

            def apply(values: np.ndarray) -> np.ndarray:
                return np.asarray(layer.operate(site, tf.constant(values)))

            return self.mark(args[0], Function(layer, apply))
        if is_rounded and isinstance(layer.layer, _primitives.SumOfSquares):
            return lowering.sum_of_squares(args[0])
        if row.breaks_ties:  # The runtime has its own rule.
            return layer.layer(*args, **kwargs)
        outputs = layer.operate(site, *args, **kwargs)
        if stored_activations(layer.scheme) or row.range is _table.Range.UNTOUCHED:
            return outputs
        return tf.nest.map_structure(lambda y: self.fence(y) if _table.is_float(y) else y, outputs)

    def clamp(self, x: tf.Tensor, clamp: Clamp) -> tf.Tensor:
        return clamped(x, clamp)


def clamped(x: tf.Tensor, clamp: Clamp) -> tf.Tensor:
    """The clamp as the ReLU op that converters know."""
    low, high = clamp
    return x if low < 0 else tf.nn.relu6(x) if high == 6 else tf.nn.relu(x)
