"""Expands one time step of each Keras recurrent cell into linear layers and arithmetic."""

from typing import Any

import keras
import tensorflow as tf
from keras import layers, ops

from keras_qdq._catalog.convolutions import Conv, Convolution, geometry_of
from keras_qdq._catalog.linear import Dense
from keras_qdq._catalog.parts import Holder, Parts, Tensor
from keras_qdq._catalog.registry import add_classes, add_layers, expands, linear_row
from keras_qdq._catalog.rows import Row
from keras_qdq._internals import keras_api
from keras_qdq._saving import serializable

_KEEPS_SIZE = {"strides": 1, "padding": "same", "dilation_rate": 1}


@serializable
class Projection(Holder):
    """A dense layer that uses some `columns` of a cell's kernel and of one row of its bias."""

    fields = ("shape", "columns", "bias_shape", "bias_row")

    def build(self, input_shape: Any) -> None:
        self.kernel = self.hold("kernel", initializer="zeros")
        self.bias = self.bias_shape and self.hold("bias", self.bias_shape, initializer="zeros")

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        view = Columns(self)
        y, bias = view.multiply(inputs, view.kernel()), view.bias()
        return y if bias is None else y + bias

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (*input_shape[:-1], len(range(*self.columns)))


class Columns(Dense):
    def arrange(self, kernel: tf.Tensor) -> tf.Tensor:
        start, stop = self.layer.columns
        return kernel if stop - start == kernel.shape[-1] else kernel[..., start:stop]

    def bias(self) -> tf.Tensor | None:
        if (bias := super().bias()) is None:
            return None
        return self.arrange(bias[self.layer.bias_row] if len(bias.shape) > 1 else bias)


@serializable
class ConvProjection(Convolution):
    """A convolution with some `columns` of a cell's kernel and bias."""

    fields = (*Convolution.fields, "columns", "bias_shape", "bias_row")

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        self.bias = self.bias_shape and self.hold("bias", self.bias_shape, initializer="zeros")

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self.shape_with(input_shape, (*self.shape[:-1], len(range(*self.columns))))


class ConvColumns(Columns, Conv):
    pass


@serializable
class SteadyDropout(layers.Dropout):
    """Dropout that keeps its seed in a loop, and so drops the same units at every time step."""


_CELL = Row(weights={"kernel": -1, "recurrent_kernel": -1})
add_layers(_CELL, "SimpleRNNCell LSTMCell GRUCell")
add_classes(linear_row(Columns), Projection)
add_classes(linear_row(ConvColumns), ConvProjection)
add_classes(_CELL, keras_api.ConvLSTMCell)


def is_cell(operation: keras.Operation) -> bool:
    return hasattr(operation, "state_size") and not isinstance(operation, layers.RNN)


class _Gates:
    """Builds a cell's gates. Adjacent gates share one product, unless each has its own dropout."""

    def __init__(self, parts: Parts, *names: str) -> None:
        self._parts, self._cell, self._names = parts, parts.source, names
        rates = self._cell.dropout, self._cell.recurrent_dropout
        self._convolves = isinstance(self._cell, keras_api.ConvLSTMCell)
        has_own_masks = self._convolves or getattr(self._cell, "implementation", 2) == 1
        self._are_apart = has_own_masks and any(rates)

    def of_input(self, x: Tensor, count: int) -> list[Tensor]:
        """Returns the products of the input with the kernel, for the first `count` gates."""
        return self._products("kernel", x, range(count), self._cell.dropout, bias_row=0)

    def of_state(self, h: Tensor, gates: range, reset: Tensor | None = None) -> list[Tensor]:
        bias_row = 1 if getattr(self._cell, "reset_after", False) else None
        h = h if reset is None else reset * h
        return self._products("recurrent_kernel", h, gates, self._cell.recurrent_dropout, bias_row)

    def each(self, products: list[Tensor], count: int) -> list[Tensor]:
        """Returns one tensor for each of `count` gates, splitting a shared product."""
        axis = 1 if getattr(self._cell, "data_format", None) == "channels_first" else -1
        return products if len(products) == count else ops.split(products[0], count, axis=axis)

    def activate(self, gate: int, x: Tensor) -> Tensor:
        is_candidate = self._names[gate] == "candidate"
        function = self._cell.activation if is_candidate else self._cell.recurrent_activation
        return self._parts.call(self._names[gate], layers.Activation, x, activation=function)

    def _products(
        self, role: str, x: Tensor, gates: range, rate: float, bias_row: int | None
    ) -> list[Tensor]:
        cell, products = self._cell, []
        kernel, bias = getattr(cell, role), None if bias_row is None else cell.bias
        width, geometry = kernel.shape[-1] // len(self._names), {}
        if self._convolves:
            changes = {} if role == "kernel" else _KEEPS_SIZE
            geometry = geometry_of(cell, cell.rank, **changes)
        cls = ConvProjection if self._convolves else Projection
        for run in [range(gate, gate + 1) for gate in gates] if self._are_apart else [gates]:
            is_one_of_several = len(run) == 1 < len(self._names)
            name = f"{self._names[run[0]]}_{role}" if is_one_of_several else role
            dropped = x
            if 0 < rate < 1:
                offset = run[0] + len(self._names) * (role != "kernel")
                seed = None if cell.seed is None else cell.seed + offset
                dropped = self._parts.call(
                    f"{name}_dropout", SteadyDropout, x, rate=rate, seed=seed
                )
            config: dict[str, Any] = {
                "shape": tuple(kernel.shape),
                "columns": (run.start * width, run.stop * width),
                "bias_shape": None if bias is None else tuple(bias.shape),
                "bias_row": bias_row,
                **geometry,
            }
            products.append(self._parts.call(name, cls, dropped, (kernel, bias), **config))
        return products


@expands(layers.LSTMCell, keras_api.ConvLSTMCell)
def _lstm(parts: Parts, x: Tensor, states: Any) -> tuple[Tensor, Any]:
    gates, (h, c) = _Gates(parts, "input_gate", "forget_gate", "candidate", "output_gate"), states
    sums = list(map(ops.add, gates.of_input(x, 4), gates.of_state(h, range(4))))
    admit, keep, candidate, show = map(gates.activate, range(4), gates.each(sums, 4))
    c = keep * c + admit * candidate
    h = show * parts.call("activation", layers.Activation, c, activation=parts.source.activation)
    return h, [h, c]


@expands(layers.GRUCell)
def _gru(parts: Parts, x: Tensor, states: Any) -> tuple[Tensor, Any]:
    gates = _Gates(parts, "update_gate", "reset_gate", "candidate")
    (h,) = keras.tree.flatten(states)
    direct, early = gates.each(gates.of_input(x, 3), 3), 3 if parts.source.reset_after else 2
    fed_back = gates.each(gates.of_state(h, range(early)), early)
    keep, reset = (gates.activate(gate, direct[gate] + fed_back[gate]) for gate in (0, 1))
    (recalled,) = [reset * fed_back[2]] if early == 3 else gates.of_state(h, range(2, 3), reset)
    candidate = gates.activate(2, direct[2] + recalled)
    h = candidate + keep * (h - candidate)  # One op fewer than `keep * h + (1 - keep) * candidate`.
    return h, keras.tree.pack_sequence_as(states, [h])


@expands(layers.SimpleRNNCell)
def _simple(parts: Parts, x: Tensor, states: Any) -> tuple[Tensor, Any]:
    gates, (h,) = _Gates(parts, "candidate"), keras.tree.flatten(states)
    h = gates.activate(0, gates.of_input(x, 1)[0] + gates.of_state(h, range(1))[0])
    return h, keras.tree.pack_sequence_as(states, [h])


@expands(layers.StackedRNNCells)
def _stack(parts: Parts, x: Tensor, states: Any) -> tuple[Tensor, Any]:
    updated = []
    for cell, own in zip(parts.source.cells, states, strict=False):
        x, own = cell(x, list(own) if keras.tree.is_nested(own) else [own])
        updated.append(own)
    return x, updated
