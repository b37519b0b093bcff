"""Elementwise functions of one value. A device without a kernel for one uses a lookup table."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from keras_qdq._catalog import registry
from keras_qdq._catalog.parts import CannotExpand, Parts, Primitive, Tensor, require_floats
from keras_qdq._catalog.rows import INERT, Range, Row
from keras_qdq._saving import serializable

_WITH_OWN_RANGE = """celu elu exponential gelu hard_shrink hard_sigmoid hard_silu hard_tanh
    leaky_relu log_sigmoid mish selu silu soft_shrink softplus softsign sparse_plus sparse_sigmoid
    squareplus tanh_shrink threshold abs absolute arccos arccosh arcsin arcsinh arctan clip cos cosh
    deg2rad erf erfc exp exp2 expm1 fabs i0 negative rad2deg sin sinc sinh square tan"""
_WITH_POLE = "arctanh erfinv lgamma log log10 log1p log2 reciprocal rsqrt"
_OF_TWO_VALUES = {
    "power": Row(function="power", is_steep_at_zero=True),
    **{name: Row(function=name) for name in ("arctan2", "hypot", "logaddexp")},
    **{name: Row(function=name, is_discrete=True) for name in ("floor_divide", "heaviside", "mod")},
}

for _row in (
    Row(Range.OPERANDS, function="relu"),
    Row(Range.OPERANDS, function="relu6", makes_values=True),
    Row(Range.UNIT, function="sigmoid"),
    Row(Range.SIGNED_UNIT, function="tanh"),
    *(Row(function=name, is_steep_at_zero=True) for name in ("cbrt", "sqrt")),
    *(Row(function=name, has_pole=True) for name in _WITH_POLE.split()),
    *(Row(function=name, is_discrete=True) for name in ("ceil", "floor", "round", "sign", "trunc")),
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


@serializable
class WithNumber(Primitive):
    """Applies a binary function of `keras.ops` to the input and a constant `number`."""

    fields = ("function", "number", "number_is_first")

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        # A saved model must not be able to call arbitrary functions.
        if self.function not in _OF_TWO_VALUES:
            raise ValueError(f"This model has the function {self.function!r}, which is unknown.")
        pair = inputs, tf.constant(self.number, inputs.dtype)
        return getattr(ops, self.function)(*(pair[::-1] if self.number_is_first else pair))


def _with_number_row(layer: WithNumber) -> Row:
    row = _OF_TWO_VALUES[layer.function]
    is_root = not layer.number_is_first and 0 < layer.number < 1
    return row if is_root else dataclasses.replace(row, is_steep_at_zero=False)


registry.add_classes(_with_number_row, WithNumber)


def _with_number(name: str, parts: Parts, first: Any, second: Any) -> Tensor:
    require_floats(first, second)
    number_is_first = not isinstance(first, keras.KerasTensor)
    number, x = (first, second) if number_is_first else (second, first)
    if isinstance(number, keras.KerasTensor) or np.ndim(number):
        if name == "logaddexp":
            return x + ops.softplus(ops.subtract(number, x))
        raise CannotExpand("it is a function of two tensors")
    is_exponent = name == "power" and not number_is_first
    if (is_exponent and number < 0) or (number_is_first and name in ("floor_divide", "mod")):
        raise CannotExpand("integer devices do not divide by a tensor")
    if is_exponent and float(number) in (2, 0.5):
        return ops.square(x) if number == 2 else ops.sqrt(x)
    settings = {"function": name, "number": float(number), "number_is_first": number_is_first}
    return parts.call(name, WithNumber, x, **settings)


for _name in _OF_TWO_VALUES:
    registry.expands(_name.title().replace("_", ""))(functools.partial(_with_number, _name))


def _as_activation(function: Any, *settings: str) -> Callable[[Any], None]:
    """Returns an export change that makes an operation call the activation `function`.

    Export then sees a call of the activation instead of the TensorFlow ops that implement it.
    """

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


@registry.expands("Glu")
def _glu(parts: Parts, x: Tensor) -> Tensor:
    values, gates = ops.split(x, 2, parts.source.axis)
    return values * ops.sigmoid(gates)
