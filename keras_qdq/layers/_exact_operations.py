"""All layers but the linear ones, as their target computes them.

A step runs as in training first. Each of its results is then moved, if need be, to where the
output's quantizer makes the device's integer of it. So the gradient stays that of the simulation.
"""

from typing import Any

import keras
import tensorflow as tf

from keras_qdq._catalog.attention import softmax_axis
from keras_qdq._catalog.elementwise import negative_slope
from keras_qdq._catalog.moving import resized_axes
from keras_qdq._catalog.pooling import reduced_axes
from keras_qdq._catalog.rows import Range
from keras_qdq._internals import keras_api
from keras_qdq._targets.arithmetic.kernels import (
    Kernel,
    Kernels,
    LiveGrid,
    Operand,
    Steps,
    look_up,
    ratio,
    wide,
)
from keras_qdq.layers._links import Source
from keras_qdq.layers._steps import OperationStep
from keras_qdq.ops._arithmetic import clip, tangent


def requantized(kernels: Kernels, x: tf.Tensor, source: LiveGrid, y: LiveGrid) -> tf.Tensor:
    """`x`, which lies on the grid `source`, ready to be rounded to `y`."""
    return _moved_to(x, kernels.requantize(source.read(x), y), y, [source])


def foreign_operands(step: OperationStep) -> dict[int, Source]:
    """Those that a kernel with one grid for both ends needs requantized, by their positions."""
    if step.plan.row.range is not Range.OPERANDS:
        return {}
    group = step.outputs[0].sharing.group
    return {n: s for n, s in step.link.sources.items() if s and s.quantizer not in group}


def with_operands_on_grid(kernels: Kernels, step: OperationStep, args: Any) -> Any:
    flat, output = keras.tree.flatten(args), step.outputs[0]
    for n, source in foreign_operands(step).items():
        x = output.snap(requantized(kernels, flat[n], source.grid(), Source(output).grid()))
        flat[n] = keras_api.carry_attributes(flat[n], x)
    return keras.tree.pack_sequence_as(args, flat)


def exact_result(kernels: Kernels, step: OperationStep, args: Any, simulated: Any) -> Any:
    """`args` are as `with_operands_on_grid` returns them."""
    if step.link.kernel is Kernel.MOVE:
        return simulated
    y = Source(step.outputs[0]).grid()
    if step.plan.row.range is Range.WEIGHT:
        ((quantizer, weight),) = step.weights_to_round()
        return requantized(kernels, simulated, Source(quantizer, lambda: weight).grid(), y)
    flat, is_shared = keras.tree.flatten(args), step.plan.row.range is Range.OPERANDS
    operands = {
        n: (y if is_shared else source.grid()).read(flat[n])
        for n, source in step.link.sources.items()
        if source
    }

    def call(*values: Steps) -> Steps:
        """The layer itself, on other operands."""
        given = dict(zip(operands, values, strict=True))
        replaced = [given.get(n, value) for n, value in enumerate(flat)]
        return step.layer.call(*keras.tree.pack_sequence_as(args, replaced))

    steps = _run_kernel(kernels, step, list(operands.values()), y, call)
    return _moved_to(simulated, steps, y, [operand.grid for operand in operands.values()])


def adds_by_subtracting(kernels: Kernels, step: OperationStep) -> bool:
    kernel, element = step.link.kernel, step.outputs[0].format.element
    return kernel is not None and kernels.adds_by_subtracting(kernel, element, step.link.shapes)


def sums_free_size(step: OperationStep) -> bool:
    """Whether it is a mean or a sum of any number of values, which could overflow 32 bits."""
    if step.link.kernel not in (Kernel.MEAN, Kernel.SUM):
        return False
    shape, is_static = step.link.shapes[0], step.target and step.target.is_microcontroller
    return not is_static and any(
        shape[axis] is None for axis in reduced_axes(step.layer, len(shape))
    )


def _run_kernel(
    kernels: Kernels, step: OperationStep, operands: list[Operand], y: LiveGrid, call: Any
) -> Steps:
    a, b, steps = operands[0], operands[-1], [operand.steps for operand in operands]
    if adds_by_subtracting(kernels, step):
        return kernels.subtract(a, b.grid.saturate(-b.steps), y, lambda p, q: call(p, -q))
    match kernel := step.link.kernel:
        case Kernel.ADD | Kernel.BROADCAST_ADD | Kernel.SUBTRACT:
            return getattr(kernels, kernel)(a, b, y, call)
        case Kernel.MULTIPLY | Kernel.MATMUL:
            return getattr(kernels, kernel)(call(*steps), a.grid, b.grid, y)
        case Kernel.MEAN | Kernel.SUM:
            axes = reduced_axes(step.layer, len(a.steps.shape))
            sums = Operand(tf.reduce_sum(a.steps, axes, step.layer.keepdims), a.grid)
            count = wide(tf.reduce_prod(tf.gather(tf.shape(a.steps), axes)))
            reduce = kernels.reduce_in_64_bits if sums_free_size(step) else kernels.reduce
            return reduce(sums, count, y, is_mean=kernel is Kernel.MEAN)
        case Kernel.AVERAGE:
            return kernels.average(Operand(call(a.steps), y))
        case Kernel.BILINEAR:
            shaped = Operand(tf.ensure_shape(a.steps, (None, *step.link.shapes[0][1:])), y)
            return kernels.bilinear(shaped, resized_axes(step.layer, step.link.shapes[0]))
        case Kernel.SOFTMAX:
            axis = softmax_axis(step.layer)
            rows = Operand(keras.ops.swapaxes(a.steps, axis, -1), a.grid)
            shares = kernels.softmax(rows, y, is_fixed=step.outputs[0].has_unit_range)
            return keras.ops.swapaxes(shares, axis, -1)
    return look_up(lambda: function_table(step, a.grid, y), a.steps - a.grid.ends()[0], a.grid)


def true_table(step: OperationStep, x: LiveGrid, y: LiveGrid) -> Steps:
    """A function's results for all points of `x`, in steps of `y` and not rounded. NaN gives 0."""
    results = step.function(Operand(x.points(), x).real())
    low, high = y.ends()
    return clip(
        ratio(tf.where(tf.math.is_nan(results), wide(0), results), y.scale), low - 1, high + 1
    )


def function_table(step: OperationStep, x: LiveGrid, y: LiveGrid) -> Steps:
    """As the target computes them."""
    assert step.target and step.target.kernels and step.plan.row.function
    op = step.target.function_op(step.plan.row.function, x.element, y.element)
    points, true = Operand(x.points(), x), true_table(step, x, y)
    return step.target.kernels.table(op, points, y, true, negative_slope(step.layer))


def _moved_to(
    simulated: tf.Tensor, steps: Steps, y: LiveGrid, sources: list[LiveGrid]
) -> tf.Tensor:
    """The nearest values that are sure to round to `steps`, unless a quantizer passes floats."""
    is_on = tf.reduce_min([grid.scale for grid in (y, *sources)]) > 0
    unit, steps = tf.cast(y.scale, simulated.dtype), tf.cast(steps, simulated.dtype)
    moved = tf.stop_gradient(clip(simulated, (steps - 0.25) * unit, (steps + 0.25) * unit))
    moved += tangent(tf.where(tf.math.is_finite(simulated), simulated, 0.0))
    result = tf.ensure_shape(tf.where(is_on, moved, simulated), simulated.shape)
    return keras_api.carry_attributes(simulated, result)
