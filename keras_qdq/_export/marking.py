"""A float trace of the model, with a marker wherever an integer format belongs.

Converters quantize by their own rules, and silently. So they get a graph with nothing to quantize.
A marker carries only a number, under which `MarkingProbe.markers` says what it stands for.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._catalog.parts import Primitive
from keras_qdq._catalog.pooling import reduced_axes
from keras_qdq._catalog.rows import Range, is_float
from keras_qdq._catalog.views import dimensions, reshape_like
from keras_qdq._export import lowering, overflow
from keras_qdq._export.loops import Loop, SpareEnds
from keras_qdq._export.program import GridNamer, Program
from keras_qdq._export.trained import Constant, Floats, NamedGrid, refuse
from keras_qdq._formats import Grid
from keras_qdq._internals import keras_api, tf_api
from keras_qdq._targets.arithmetic.kernels import Kernel, LiveGrid
from keras_qdq._targets.target import Target
from keras_qdq.layers._exact_linear import has_narrow_sums
from keras_qdq.layers._exact_operations import (
    adds_by_subtracting,
    foreign_operands,
    function_table,
    sums_free_size,
)
from keras_qdq.layers._exactness import exact_kernels
from keras_qdq.layers._links import Source
from keras_qdq.layers._loop import LoopStep
from keras_qdq.layers._plan import Arithmetic
from keras_qdq.layers._probe import (
    ActivationQuantizer,
    LinearStep,
    OperationStep,
    Pending,
    Probe,
    WeightQuantizer,
    WeightSlot,
)
from keras_qdq.layers._storage import is_packed
from keras_qdq.ops._types import Affine


@dataclasses.dataclass(frozen=True)
class Rounding:
    """The marked tensor is rounded to `grid`."""

    grid: NamedGrid
    weight: Constant | None = None
    """Its integers, if it is a weight."""
    is_packed: bool = False
    """Whether the file has two of those in a byte."""
    is_integer: bool = True
    """False for a weight that its layer reads as floats."""


@dataclasses.dataclass(frozen=True)
class Product:
    """The marked tensor is a bare product with a kernel. Bias and clamp are still to come."""

    step: LinearStep
    kernel: Constant
    """Of shape `[*taps, inputs, outputs]`."""
    bias: np.ndarray | None
    result: Floats | None
    """The name by which `verify` finds the result, if that has no grid."""
    is_packed: bool
    has_narrow_sums: bool
    """Whether it sums 16-bit inputs in 32 bits."""

    def bias_or_zeros(self) -> np.ndarray:
        channels = self.kernel.codes.shape[-1]
        return np.zeros(channels, np.float32) if self.bias is None else self.bias


@dataclasses.dataclass(frozen=True)
class Function:
    """The marker itself stands for a function of each element, which only the file will hold."""

    step: OperationStep

    def table(self, x: Grid, y: NamedGrid) -> Constant:
        """Its result for each code of the type that stores `x`, from the lowest up."""
        if exact_kernels(self.step):
            live = live_grid(y)
            steps = live.saturate(function_table(self.step, live_grid(x), live)).steps
            return y.from_steps(np.asarray(steps))
        limits = np.iinfo(x.dtype)
        points = (np.arange(limits.min, limits.max + 1) - x.zero_point).astype(np.float32)
        values = self.step.run((tf.constant(points * x.scale),), {}, [], training=False)
        return y.quantize(np.nan_to_num(np.asarray(values)))


def live_grid(grid: Grid) -> LiveGrid:
    return LiveGrid.of(grid.element, grid.scale, grid.zero_point.astype(np.float64))


@dataclasses.dataclass(frozen=True)
class Fence:
    """The marked tensor is computed in float."""


@dataclasses.dataclass(frozen=True)
class Subtrahend:
    """The sum that reads the marked tensor is to subtract its negative."""


EXACT = "/exact"
"""In the name of a float tensor that only serves to make integers, the same on any machine."""
Marker = Rounding | Product | Function | Fence | Subtrahend


_LARGEST_CONSTANT = 2**16
"""The converters keep many copies of each constant, so they get to see no larger one."""


class StockProbe(Probe):
    """Writes each ReLU as the op that converters know."""

    def __init__(self, program: Program) -> None:
        self.namer = GridNamer(program)

    def value(self, x: Pending) -> tf.Tensor:
        y, affine, (low, high) = x
        y = y if affine is None else tf.nn.bias_add(y, affine.offset)
        return y if low < 0 else tf.nn.relu6(y) if high == 6 else tf.nn.relu(y)


class MarkingProbe(StockProbe):
    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program)
        self.markers: list[Marker] = []
        self.spare = SpareEnds()
        self._target = target
        self._seen: set[bytes] = set()

    def lower(
        self, step: LinearStep, x: tf.Tensor, kernel: np.ndarray, multiply: lowering.Multiply
    ) -> tf.Tensor:
        target, view = self._target, step.view
        if step.device_product() != view.product:
            return lowering.lower_to_dense(x, kernel, multiply)
        if exact_kernels(step):
            if view.product == "transposed" and not target.keeps_transposed:
                return lowering.lower_by_phases(view, x, kernel, multiply)
            if view.product == "dense" and target.convolves_dense(
                step.weights[0].format, step.outputs[0].format.element
            ):
                return lowering.lower_to_pointwise(x, kernel, multiply)
        return lowering.lower(view, x, kernel, multiply)

    def mark(self, x: Any, marker: Marker) -> tf.Tensor:
        self.markers.append(marker)
        marked = tf_api.mark(x, len(self.markers) - 1)
        keras_api.set_mask(marked, keras_api.get_mask(x))
        return marked

    def fence(self, outputs: Any) -> Any:
        return tf.nest.map_structure(lambda y: self.mark(y, Fence()) if is_float(y) else y, outputs)

    def activation(self, quantizer: ActivationQuantizer, x: Pending, training: bool) -> tf.Tensor:
        grid = self.namer.activation(quantizer)
        refuse(grid.layer, self._target.objection_to_activations(grid.format))
        return self.mark(self.value(x), Rounding(grid))

    def state(self, x: tf.Tensor, source: Source | None, layer: str) -> tf.Tensor:
        return self.mark(x, Rounding(self.namer.source(source, layer, "state"))) if source else x

    def loop(
        self, step: LoopStep, x: tf.Tensor, valid: Any, states: list[tf.Tensor], training: bool
    ) -> list[tf.Tensor]:
        spare, sources = self.spare, [step.output, *step.states]

        def opened(shape: Any, dtype: tf.DType, source: Source | None) -> tuple[int, tf.Tensor]:
            grid = self.namer.source(source, step.path, "output") if source else None
            number = spare.open(tf.TensorSpec((x.shape[0], *shape), dtype), grid)
            return number, self.mark(spare.inputs[number], Rounding(grid) if grid else Fence())

        sequences = [(x, step.frame), *([] if valid is None else [(valid, None)])]
        was_in_loop, self.namer.is_in_loop = self.namer.is_in_loop, True
        frames = [opened(own.shape[2:], own.dtype, source) for own, source in sequences]
        before = [opened(s.shape[1:], s.dtype, g) for s, g in zip(states, step.states, strict=True)]
        flag = None if valid is None else frames[1][1]
        after = step.advance(frames[0][1], flag, [state for _, state in before], training)
        returns = [self.state(y, g, step.path) for y, g in zip(after, sources, strict=True)]
        self.namer.is_in_loop = was_in_loop
        shapes = [y.shape[1:] for y in after]
        shapes[0] = x.shape[1 : 1 + step.return_sequences] + shapes[0]
        results = [opened(shape, tf.float32, g) for shape, g in zip(shapes, sources, strict=True)]
        ends = (
            [spare.close(sequence) for sequence, _ in sequences],
            list(map(spare.close, states)),
            [number for number, _ in (*frames, *before)],
            list(map(spare.close, returns)),
            [number for number, _ in results],
        )
        spare.loops.append(Loop(step, *ends))
        return [result for _, result in results]

    def weight(self, quantizer: WeightQuantizer, slot: WeightSlot, training: bool) -> tf.Tensor:
        weight = self.namer.weight(quantizer, slot)
        return self.constant(weight, is_packed=self._packs(weight))

    def constant(self, weight: Constant, *, is_packed: bool) -> tf.Tensor:
        is_integer = self._step.plan.arithmetic is Arithmetic.INTEGER
        return self.mark(
            self.stand_in(weight), Rounding(weight.grid, weight, is_packed, is_integer)
        )

    def stand_in(self, weight: Constant) -> Any:
        """Its real values; or a tensor of their shape that has none.

        That is for a large weight, and for one seen before, whose products a converter would merge.
        """
        if weight.codes.size <= _LARGEST_CONSTANT and weight.codes.tobytes() not in self._seen:
            self._seen.add(weight.codes.tobytes())
            return weight.dequantize()
        return tf.fill(weight.codes.shape, self.mark(0.0, Fence()))

    def _packs(self, weight: Constant) -> bool:
        return is_packed(self._step, weight.grid.format, weight.codes.shape, self._target)

    def run(self, step: LinearStep | OperationStep, args: Any, kwargs: Any, training: bool) -> Any:
        self._step = step
        if isinstance(step, OperationStep):
            overflow.check_operation(step)
        return super().run(step, args, kwargs, training)

    def linear(self, step: LinearStep, x: tf.Tensor, training: bool) -> Pending:
        with tf.init_scope():
            kernel, bias = step.deployed()
            is_narrow = bool(exact_kernels(step)) and has_narrow_sums(step)
            overflow.check_linear_layer(step, kernel, bias)
        if step.placement.prepares_input and bias is not None:  # Two ops, as in `exact_scaling`.
            y = self.fence(self.fence(x * kernel) + bias)
            return Pending(self.fence(self.value(Pending(y, clamp=step.plan.clamp))))

        def in_float(op: Callable[..., tf.Tensor], kernel: Any) -> tf.Tensor:
            affine = None if bias is None else Affine(bias)
            return self.fence(self.value(Pending(op(kernel), affine, step.plan.clamp)))

        def marked(op: Callable[..., tf.Tensor], steps: np.ndarray) -> tf.Tensor:
            phases = steps.shape[-1] // step.channels
            tiled = None if bias is None else np.tile(bias, phases)
            constant = grid.tiled(phases).from_steps(steps)
            result, packed = self.namer.result(step), self._packs(constant)
            product = Product(step, constant, tiled, result, packed, is_narrow)
            is_plain = step.view.product in ("dense", "conv") and len(x.shape) < 5
            return self.mark(
                op(self.stand_in(constant) if is_plain else constant.dequantize()), product
            )

        if isinstance(kernel, np.ndarray):
            return Pending(self.lower(step, x, kernel, in_float))
        grid, steps = self.namer.constant(kernel, step.path, "kernel").grid, kernel.steps()
        if not (size := grid.format.group_size):
            return Pending(self.lower(step, x, steps, marked))
        refuse(step.path, self._target.objection_to_groups(grid.format, step.dynamic is not None))
        # LiteRT has no short last group, and neither format has groups in a convolution.
        inputs = steps.size // step.channels
        padding = 0, -inputs % size
        matrix = np.pad(steps.reshape(inputs, -1), [padding, (0, 0)])
        if step.view.product == "dense":
            x = tf.pad(x, [(0, 0)] * (len(x.shape) - 1) + [padding]) if any(padding) else x
            return Pending(self.lower(step, x, matrix, marked))
        rows = grid.along(0).from_steps(matrix.T)
        floats = tf.transpose(self.constant(rows, is_packed=self._packs(rows))[:, :inputs])
        return Pending(
            in_float(lambda k: step.view.multiply(x, k), tf.reshape(floats, steps.shape))
        )

    def on_one_grid(self, step: OperationStep, args: Any) -> Any:
        """Requantizes the operands where `predict` does, before the layer and not after it."""
        if not (kernels := exact_kernels(step)):
            return args
        flat = keras.tree.flatten(args)
        if step.plan.row.range is Range.OWN and not step.plan.row.function:
            first = min(step.link.sources)  # So the converter does not merge it with a twin.
            flat[first] = self.fence(flat[first])
        if adds_by_subtracting(kernels, step):
            last = max(step.link.sources)
            flat[last] = self.mark(flat[last], Subtrahend())
        for n in foreign_operands(step):
            flat[n] = self.mark(
                flat[n], Rounding(self.namer.activation(step.outputs[0], "operand"))
            )
        return keras.tree.pack_sequence_as(args, flat)

    def reduce_in_64_bits(self, step: OperationStep, x: tf.Tensor) -> tf.Tensor:
        """As `Kernels.reduce_in_64_bits`. Its floats only carry whole numbers from op to op."""
        assert step.link.source is not None
        with tf.init_scope():
            ends = step.link.source, Source(step.outputs[0])
            before, after = (np.float32(source.grid().scale) for source in ends)
        with tf.name_scope(EXACT.lstrip("/")):
            axes = reduced_axes(step.layer, len(x.shape))
            steps = tf.cast(tf.round(x * (1 / before)), tf.int64)
            sums = tf.cast(tf.reduce_sum(steps, axes, step.layer.keepdims), tf.float32)
            factor = tf.constant(before / after)
            if step.link.kernel is Kernel.MEAN:
                factor /= tf.cast(math.prod(dimensions(x)[axis] for axis in axes), tf.float32)
            return tf.round(sums * factor) * after

    def operation(self, step: OperationStep, args: Any, kwargs: Any, training: bool) -> Any:
        row, args = step.plan.row, self.on_one_grid(step, args)
        if exact_kernels(step) and sums_free_size(step):
            return self.reduce_in_64_bits(step, args[0])
        if step.outputs and row.function and not row.clamp and step.link.source:
            return self.mark(args[0], Function(step))
        if step.outputs and isinstance(step.layer, Primitive) and step.layer.lowered:
            return step.layer.lowered(*args)
        if row.has_ties:  # The runtime's kernel breaks them by itself.
            return step.layer(*args, **kwargs)
        is_integer = step.plan.arithmetic is Arithmetic.INTEGER
        if type(step.layer) is keras.layers.Embedding and step.weights and not is_integer:
            (ids,) = args  # LiteRT can look a list of them up without dequantizing the table.
            rows = super().operation(step, (tf.reshape(ids, [-1]),), kwargs, training)
            return reshape_like(self.fence(rows), ids, [rows.shape[-1]], count=0)
        outputs = super().operation(step, args, kwargs, training)
        return outputs if is_integer or row.is_inert else self.fence(outputs)
