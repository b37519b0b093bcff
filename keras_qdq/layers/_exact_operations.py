"""All layers but the linear ones, as their target computes them.

A step runs as in training first. Each of its results is then moved, if need be, to where the
output's quantizer makes the device's integer of it. So the gradient stays that of the simulation.
"""

from typing import Any

import keras
import tensorflow as tf

from keras_qdq._catalog.rows import Range
from keras_qdq._internals import keras_api
from keras_qdq._targets.floats import as_float64
from keras_qdq._targets.kernels import Kernels, LiveGrid, Steps, look_up
from keras_qdq._targets.recipes import Executor, Plain
from keras_qdq.layers._links import Source
from keras_qdq.layers._steps import OperationStep
from keras_qdq.ops._arithmetic import clip, tangent


def requantized(kernels: Kernels, x: tf.Tensor, source: LiveGrid, y: LiveGrid) -> tf.Tensor:
    """Returns `x`, which lies on the grid `source`, ready to be rounded to `y`."""
    return _moved_to(x, kernels.quantize(source.read(x), y), y, [source])


def foreign_operands(step: OperationStep) -> dict[int, Source]:
    """Returns the operands that must first be requantized to the output's grid, by position."""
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


def device_call(step: OperationStep, args: Any) -> tuple[list[tf.Tensor], dict[str, Any]]:
    """Returns the operands, then any masks, and the attributes of the step's integer op."""
    op, flat = step.link.op, keras.tree.flatten(args)
    assert op is not None
    operands, attrs = [flat[n] for n in step.link.sources], dict(op.attrs)
    attrs["shapes"] = tuple(step.link.shapes)  # These never depend on the batch.
    if op.name == "function":
        attrs["function"] = step.function
    if op.name == "softmax":
        attrs["has_unit_range"] = step.outputs[0].has_unit_range
    masks = [x for x in flat if tf.is_tensor(x) and x.dtype == tf.bool]
    return [*(op.arrange(*operands) if op.arrange else operands), *masks], attrs


def exact_result(kernels: Kernels, step: OperationStep, args: Any, simulated: Any) -> Any:
    """`args` are as `with_operands_on_grid` returns them."""
    y, op = Source(step.outputs[0]).grid(), step.link.op
    if step.plan.row.range is Range.WEIGHT:
        ((quantizer, weight),) = step.weights_to_round()
        return requantized(kernels, simulated, Source(quantizer, lambda: weight).grid(), y)
    if op is None or not op.computes:
        return simulated
    is_shared = step.plan.row.range is Range.OPERANDS
    grids = [y if is_shared else source.grid() for source in step.link.sources.values() if source]
    tensors, attrs = device_call(step, args)
    operands: list[Any] = [  # One tensor may serve as two operands.
        Plain(as_float64(x), "bool") if x.dtype == tf.bool else grid.read(x)
        for grid, x in zip(grids * 2, tensors, strict=False)
    ]

    def run(*inputs: Any) -> Steps:
        return Executor(step.target).run(op.name, *inputs, grid=y, **attrs).steps

    if op.name != "function":
        return _moved_to(simulated, run(*operands), y, grids)
    steps, grid, _ = operands[0]  # It is quicker to compute each code once, and to look it up.
    steps = look_up(lambda: run(grid.points()), steps - grid.ends()[0], grid)
    return _moved_to(simulated, steps, y, grids)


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
