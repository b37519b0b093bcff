"""All layers but the linear ones, as their target computes them."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._catalog.rows import Range
from keras_qdq._catalog.views import dimensions
from keras_qdq._internals import keras_api
from keras_qdq._targets.kernels import Kernels, LiveGrid, Operand
from keras_qdq._targets.recipes import Executor, Plain
from keras_qdq._targets.target import Target
from keras_qdq.layers._activation_quantizer import Pending
from keras_qdq.layers._exact_einsum import einsum_sums, rows_to_multiply
from keras_qdq.layers._links import Source
from keras_qdq.layers._settled import Exact, is_settled
from keras_qdq.layers._steps import OperationStep
from keras_qdq.ops._fusion import Fused
from keras_qdq.ops._products import Coding
from keras_qdq.ops._tables import look_up
from keras_qdq.ops._types import NO_CLAMP, Clamp

_WINDOW_OPS = ("average_pool", "resize_bilinear")
"""The ops that read neighbours along several axes, which a fused program can't do."""


def requantized(
    kernels: Kernels, x: tf.Tensor, source: Coding, y: Coding, clamp: Clamp = NO_CLAMP
) -> Exact:
    """Requantizes `x` from the grid `source` to the grid `y`, as the target does."""
    values = _requantize(x, dtype=x.dtype, kernels=kernels, codings=(source, y), clamp=clamp)
    return Exact(values, (source, y))


@Fused
def _requantize(x: tf.Tensor, *, kernels: Kernels, codings: Any, clamp: Clamp) -> tf.Tensor:
    source, y = (LiveGrid.of(*coding) for coding in codings)
    return y.saturated_reals(kernels.quantize(source.read(x), y), clamp)


def foreign_operands(step: OperationStep) -> dict[int, Source]:
    """Returns the operands that must first be requantized to the output's grid, by position."""
    if step.plan.row.range is not Range.OPERANDS:
        return {}
    group = step.outputs[0].sharing.group
    return {n: s for n, s in step.link.sources.items() if s and s.quantizer not in group}


def with_operands_on_grid(kernels: Kernels, step: OperationStep, args: Any) -> Any:
    flat, output = keras.tree.flatten(args), step.outputs[0]
    for n, source in foreign_operands(step).items():
        exact = requantized(kernels, flat[n], source.coding(), Source(output).coding())
        x = exact.instead_of(functools.partial(output.snap, flat[n]))
        flat[n] = keras_api.carry_attributes(flat[n], x)
    return keras.tree.pack_sequence_as(args, flat)


def device_call(step: OperationStep, args: Any) -> tuple[list[tf.Tensor], dict[str, Any]]:
    """Returns the operands followed by any masks, and the attributes, of the call's integer op."""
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


def with_exact_result(
    kernels: Kernels, step: OperationStep, args: Any, simulate: Callable[[], Any]
) -> Any:
    """Returns the target's result for a layer call, as a `Pending`.

    If the call only moves values, its simulation is exact already, and is returned as it is. `args`
    must come from `with_operands_on_grid`.
    """
    op, clamp = step.link.op, step.plan.clamp
    if step.plan.row.range is Range.WEIGHT:
        ((quantizer, weight),) = step.weights_to_round()
        codings = Source(quantizer, lambda: weight).coding(), Source(step.outputs[0]).coding()
        rows = simulate()
        return Pending(rows, None, clamp, requantized(kernels, rows, *codings, clamp))
    if op is None or not op.computes:
        return simulate()
    y, is_shared = Source(step.outputs[0]).coding(), step.plan.row.range is Range.OPERANDS
    sources = [y if is_shared else s.coding() for s in step.link.sources.values() if s]
    tensors, attrs = device_call(step, args)
    # One tensor may serve as two operands. A mask has no grid.
    pairs = zip(tensors, sources * 2, strict=False)
    operands = [None if x.dtype == tf.bool else coding for x, coding in pairs]
    simulated = simulate() if _needs_simulation(step) else None
    run = functools.partial(
        _run.unfused if op.name in _WINDOW_OPS else _run,
        dtype=(tensors[0] if simulated is None else simulated).dtype,
        target=step.target,
        name=op.name,
        codings=(*operands, y),
        clamp=clamp,
    )
    if op.name == "function":
        values = _by_table(run, tensors[0], sources[0], attrs)
    elif op.name == "einsum":
        values = _einsum(run, tensors, operands, attrs)
    elif "axes" in attrs or op.name == "softmax":
        values = _along_rows(run, tensors, attrs)
    else:
        values = run(*tensors, attrs=attrs)
    simulated = values if simulated is None else simulated
    values.set_shape(simulated.shape)
    return Pending(simulated, None, clamp, Exact(values, (*sources, y)))


def _needs_simulation(step: OperationStep) -> bool:
    """Whether the float simulation must be traced.

    Even if its values are never computed, it may supply a shape, a mask, logits or a penalty.
    """
    has_penalty = getattr(step.layer, "activity_regularizer", None) is not None
    has_more = step.plan.row.range is Range.UNIT or step.link.is_masked or has_penalty
    return has_more or not is_settled() or bool(step.link.op and step.link.op.name in _WINDOW_OPS)


@Fused
def _run(
    *tensors: tf.Tensor,
    target: Target,
    name: str,
    codings: tuple[Any, ...],
    clamp: Clamp,
    attrs: dict[str, Any],
    form: str | None = None,
) -> tf.Tensor:
    """Runs one integer op. The `form` says what the tensors are, if they are not its operands."""
    *grids, y = (coding and LiveGrid.of(*coding) for coding in codings)
    operands: list[Any]
    if form == "table":
        codes, results = tensors
        operands = [Operand(codes - grids[0].zero_point, grids[0])]
        attrs = attrs | {"function": lambda _: results}
    elif form in ("sums", "rows"):
        # A target's rounding depends only on the sums, so `sums * 1` stands in for the product.
        sums = tensors[0]
        if form == "rows":
            first, second = (grid.read(x).steps for grid, x in zip(grids, tensors, strict=True))
            sums = tf.reduce_sum(first * second, -1, keepdims=True)
        operands = [Operand(sums, grids[0]), Operand(tf.constant(1, tf.float64), grids[1])]
        attrs = attrs | {"equation": None}
    else:
        pairs = zip(tensors, grids, strict=True)
        operands = [grid.read(x) if grid else Plain(x, "bool") for x, grid in pairs]
    steps = Executor(target).run(name, *operands, grid=y, **attrs).steps
    if name == "softmax":  # The lookup tables of softmax would hide a NaN in the input.
        steps += 0 * tf.reduce_sum(tensors[0], -1, keepdims=True)
    return y.saturated_reals(steps, clamp)


def _by_table(run: Any, x: tf.Tensor, source: Coding, attrs: dict[str, Any]) -> tf.Tensor:
    """Computes the function once for each code and looks the results up, which is quicker."""
    limits, function = np.iinfo(source.element.dtype), attrs.pop("function")
    codes = tf.range(limits.min, limits.max + 1, dtype=tf.float64)

    def fill() -> tf.Tensor:
        reals = _reals_of(codes, dtype=tf.float64, coding=source)
        # A loop's body hoists `reals`. It would not hoist a function with a custom gradient.
        with reals.graph.as_default() if tf.is_symbolic_tensor(reals) else contextlib.nullcontext():
            results = function(reals)
        return run(codes, results, attrs=attrs, form="table")

    shift = source.element.signed().quant_min - source.element.quant_min
    return look_up(fill, x, source.scale, limits.min - shift - source.zero_point)


@Fused
def _reals_of(codes: tf.Tensor, *, coding: Coding) -> tf.Tensor:
    grid = LiveGrid.of(*coding)
    return Operand(codes - grid.zero_point, grid).real()


def _einsum(run: Any, tensors: Any, codings: Any, attrs: Any) -> tf.Tensor:
    equation = attrs.pop("equation")
    if rows := rows_to_multiply(equation, *tensors):
        return run(*rows, attrs=attrs, form="rows", reduces=True)
    return run(einsum_sums(equation, tensors, codings), attrs=attrs, form="sums")


def _along_rows(run: Any, tensors: list[tf.Tensor], attrs: dict[str, Any]) -> tf.Tensor:
    """Runs a softmax or a reduction, with its axes merged into the last one."""
    x, is_softmax = tensors[0], "axis" in attrs
    rank = len(x.shape)
    axes = sorted(axis % rank for axis in ([attrs["axis"]] if is_softmax else attrs["axes"]))
    sizes = [attrs["shapes"][0][axis] for axis in axes]
    own: dict[str, Any] = {"axis": -1} if is_softmax else {"axes": (-1,), "keepdims": True}
    own["shapes"] = ((None if None in sizes else math.prod(sizes),),)
    order = [axis for axis in range(rank) if axis not in axes] + axes

    def as_rows(x: tf.Tensor) -> tf.Tensor:
        x = x if order == sorted(order) else tf.transpose(x, order)
        if len(axes) == 1:
            return x
        shape = dimensions(x)
        return tf.reshape(x, [*shape[: -len(axes)], math.prod(shape[-len(axes) :])])

    y = run(*map(as_rows, tensors), attrs=attrs | own, reduces=not is_softmax)
    if is_softmax:
        return y if order == sorted(order) else tf.transpose(y, np.argsort(order))
    if axes == [rank - 1] and attrs["keepdims"]:
        return y
    y = tf.squeeze(y, -1)
    return keras.ops.expand_dims(y, axes) if attrs["keepdims"] else y
