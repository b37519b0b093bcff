"""Arithmetic between tensors, element by element."""

import functools
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_qdq._catalog import registry
from keras_qdq._catalog.moving import Rounded
from keras_qdq._catalog.parts import CannotExpand, Parts, Tensor, along, require_floats
from keras_qdq._catalog.registry import DeviceOp, Usage
from keras_qdq._catalog.rows import Row
from keras_qdq._internals import keras_api

registry.add_layers(Row(absorbs_clamp=True), "Add Subtract Multiply")
registry.add_operations(Row(absorbs_clamp=True), "Add Subtract Multiply")
registry.MASK_READERS.append(layers.Multiply)


def _binary_op(name: str, usage: Usage) -> DeviceOp | None:
    is_layer = registry.is_layer(usage.layer)
    skips_factors = name == "multiply" and usage.is_masked and is_layer
    if len(usage.shapes) != 2 or skips_factors:
        return None
    return DeviceOp(name, arrange=_aligned if is_layer else None)


def _aligned(*inputs: Any) -> list[Any]:
    """Gives all inputs the same rank by adding axes after the batch, as Keras's merge layers do."""
    rank = max(len(x.shape) for x in inputs)
    return [
        functools.reduce(lambda x, _: ops.expand_dims(x, 1), range(rank - len(x.shape)), x)
        for x in inputs
    ]


for _name in ("add", "subtract", "multiply"):
    registry.runs_as(_name.capitalize())(functools.partial(_binary_op, _name))


@registry.expands(layers.Add, layers.Multiply, layers.Average)
def _pairwise(parts: Parts, inputs: list[Tensor]) -> Tensor:
    """Expands a merge layer into binary operations, since integer kernels take two operands."""
    is_product = isinstance(parts.source, layers.Multiply)
    is_average = isinstance(parts.source, layers.Average)
    if len(inputs) == 2 and not is_average:
        raise CannotExpand("it is a single operation already")
    if is_product and any(keras_api.get_mask(x) is not None for x in inputs):
        raise CannotExpand("it skips the masked values of its inputs")
    total = functools.reduce(ops.multiply if is_product else ops.add, _aligned(*inputs))
    return total * (1 / len(inputs)) if is_average else total


@registry.expands("Divide", "TrueDivide")
def _divide(parts: Parts, x: Any, divisor: Any) -> Tensor:
    if isinstance(divisor, keras.KerasTensor):
        raise CannotExpand(
            "integer devices do not divide by a tensor; multiply by its `rsqrt` or `reciprocal`"
        )
    reciprocal = 1 / np.asarray(divisor, np.float64)
    return x * (float(reciprocal) if reciprocal.ndim == 0 else reciprocal.astype(np.float32))


@registry.expands("Diff")
def _differences(parts: Parts, x: Tensor) -> Tensor:
    require_floats(x)
    x, axis = parts.call("rounded", Rounded, x), parts.source.axis % len(x.shape)
    for _ in range(parts.source.n):
        x = along(x, axis, np.s_[1:]) - along(x, axis, np.s_[:-1])
    return x
