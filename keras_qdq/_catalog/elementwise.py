"""Functions of one value, and arithmetic between tensors."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_qdq._catalog import registry
from keras_qdq._catalog.parts import CannotOpen, Parts, Tensor
from keras_qdq._catalog.registry import DeviceOp, Usage
from keras_qdq._catalog.rows import INERT, Range, Row
from keras_qdq._internals import keras_api

_WITH_OWN_RANGE = """celu elu exponential gelu hard_shrink hard_sigmoid hard_silu hard_tanh
    leaky_relu log_sigmoid mish selu silu soft_shrink softplus softsign sparse_plus sparse_sigmoid
    squareplus tanh_shrink threshold abs absolute clip cos erf exp log1p negative sin square"""

for _row in (
    Row(Range.OPERANDS, function="relu"),
    Row(Range.OPERANDS, function="relu6", makes_values=True),
    Row(Range.UNIT, function="sigmoid"),
    Row(Range.SIGNED_UNIT, function="tanh"),
    Row(function="sqrt", is_steep_at_zero=True),
    *(Row(function=name, has_pole=True) for name in ("log", "reciprocal", "rsqrt")),
    *(Row(function=name) for name in _WITH_OWN_RANGE.split()),
):
    registry.add_function(_row, str(_row.function))
registry.add_function(INERT, "linear")


def _relu(layer: layers.ReLU) -> Row:
    is_plain = not (layer.negative_slope or layer.threshold) and layer.max_value in (None, 6)
    name = "relu" if layer.max_value is None else "relu6"
    return registry.FUNCTIONS[name] if is_plain else Row(function="threshold_relu")


registry.add_classes(lambda layer: registry.function_row(layer.activation), layers.Activation)
registry.add_layers(_relu, "ReLU")
registry.add_operations(_relu, "ReLU")
registry.add_layers(registry.FUNCTIONS["leaky_relu"], "LeakyReLU")
registry.add_layers(registry.FUNCTIONS["elu"], "ELU")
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
    """Keras's merging layers give their inputs one rank by adding axes behind the batch."""
    rank = max(len(x.shape) for x in inputs)
    return [
        functools.reduce(lambda x, _: ops.expand_dims(x, 1), range(rank - len(x.shape)), x)
        for x in inputs
    ]


for _name in ("add", "subtract", "multiply"):
    registry.runs_as(_name.capitalize())(functools.partial(_binary_op, _name))


def _as_activation(function: Any, *settings: str) -> Callable[[Any], None]:
    """Export then sees a call of the activation, and not the TensorFlow ops behind it."""

    def change(operation: Any) -> None:
        operation.call = functools.partial(function, **{n: getattr(operation, n) for n in settings})

    return change


registry.EXPORT_CHANGES["Gelu"] = _as_activation(keras.activations.gelu, "approximate")
registry.EXPORT_CHANGES["HardSilu"] = _as_activation(keras.activations.hard_silu)


@registry.expands(layers.PReLU)
def _prelu(parts: Parts, x: Tensor) -> Tensor:
    return ops.maximum(x, 0.0) + ops.multiply(ops.minimum(x, 0.0), parts.source.alpha)


@registry.expands("silu")
def _swish(parts: Parts, x: Tensor) -> Tensor:
    return x * ops.sigmoid(x)


@registry.expands(layers.Add, layers.Multiply, layers.Average)
def _pairwise(parts: Parts, inputs: list[Tensor]) -> Tensor:
    """Integer kernels take two operands at a time."""
    is_product = isinstance(parts.source, layers.Multiply)
    is_average = isinstance(parts.source, layers.Average)
    if len(inputs) == 2 and not is_average:
        raise CannotOpen("it is one step already")
    if is_product and any(keras_api.get_mask(x) is not None for x in inputs):
        raise CannotOpen("it leaves masked factors out")
    total = functools.reduce(ops.multiply if is_product else ops.add, _aligned(*inputs))
    return total * (1 / len(inputs)) if is_average else total


@registry.expands("Divide", "TrueDivide")
def _divide(parts: Parts, x: Any, divisor: Any) -> Tensor:
    if isinstance(divisor, keras.KerasTensor):
        raise CannotOpen("integer devices do not divide by a tensor")
    reciprocal = 1 / np.asarray(divisor, np.float64)
    return x * (float(reciprocal) if reciprocal.ndim == 0 else reciprocal.astype(np.float32))


@registry.expands("Power")
def _power(parts: Parts, x: Any, exponent: Any) -> Tensor:
    if not isinstance(exponent, int | float) or exponent not in (2, 0.5):
        raise CannotOpen("only the powers 2 and 0.5 have an integer form")
    return ops.square(x) if exponent == 2 else ops.sqrt(x)
