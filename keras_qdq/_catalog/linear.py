"""Dense layers, and spectral normalization."""

import math
from typing import Any

import keras
import tensorflow as tf
from keras import layers, ops

from keras_qdq._catalog.parts import CannotExpand, Holder, Parts, Tensor
from keras_qdq._catalog.registry import add_classes, add_layers, expands, linear_row
from keras_qdq._catalog.rows import INERT, is_float
from keras_qdq._catalog.views import View, reshape_tail
from keras_qdq._saving import serializable


class Dense(View):
    pass


class EinsumDense(Dense):
    """An einsum that is a matrix product once its axes are reordered and merged."""

    def _labels(self) -> tuple[str, str, str]:
        """Returns the axis labels of the input, kernel and output. A dot stands for an ellipsis."""
        x, kernel, y = self.layer.equation.replace("...", ".").replace("->", ",").split(",")
        return x, kernel, y

    def _kernel_axes(self) -> tuple[dict[str, int], dict[str, int]]:
        """Returns the sizes of the kernel's summed axes, and of its axes that reach the output."""
        x, kernel, y = self._labels()
        sizes = dict(zip(kernel, self.layer.kernel.shape, strict=True))
        return {a: sizes[a] for a in x if a in sizes}, {a: sizes[a] for a in y if a in sizes}

    def _free_axes(self) -> str:
        x, kernel, _ = self._labels()
        return "".join(axis for axis in x if axis not in kernel)

    def is_matrix_product(self) -> bool:
        (_, kernel, y), (summed, kept) = self._labels(), self._kernel_axes()
        has_all_axes = sorted(y) == sorted([*self._free_axes(), *kept])
        return has_all_axes and sorted(kernel) == sorted([*summed, *kept])

    def fits(self) -> bool:
        kept = self._kernel_axes()[1]
        return self.is_matrix_product() and set(self.layer.bias_axes or "") <= set(kept)

    def arrange(self, kernel: tf.Tensor) -> tf.Tensor:
        summed, kept = self._kernel_axes()
        kernel = _reorder(kernel, self._labels()[1], "".join([*summed, *kept]))
        return tf.reshape(kernel, [math.prod(summed.values()), math.prod(kept.values())])

    def bias(self) -> tf.Tensor | None:
        if (bias := super().bias()) is None:
            return None
        _, kept = self._kernel_axes()
        shape = [size if axis in self.layer.bias_axes else 1 for axis, size in kept.items()]
        return tf.reshape(tf.broadcast_to(tf.reshape(bias, shape), list(kept.values())), [-1])

    def channel_axis(self, rank: int) -> int | None:
        _, kept = self._kernel_axes()
        return rank - 1 if list(kept) == [self._labels()[2][-1]] else None

    def prepare(self, x: tf.Tensor) -> tf.Tensor:
        summed, _ = self._kernel_axes()
        x = _reorder(x, self._labels()[0], self._free_axes() + "".join(summed))
        return reshape_tail(x, len(summed), [math.prod(summed.values())])

    def restore(self, y: tf.Tensor) -> tf.Tensor:
        _, kept = self._kernel_axes()
        y = reshape_tail(y, 1, list(kept.values()))
        return _reorder(y, self._free_axes() + "".join(kept), self._labels()[2])


def passing_axes(layer: keras.Operation) -> int:
    """Counts the leading axes that an `EinsumDense` passes from its input to its output.

    Returns 0 unless the layer's `output_shape` contains None, which hides the sizes of those axes.
    """
    if type(layer) is not layers.EinsumDense or None not in layer.partial_output_shape:
        return 0
    x, kernel, y = layer.equation.replace("->", ",").split(",")
    lead = x[: next((n for n in range(len(x)) if x[n] != y[n : n + 1]), len(x))]
    is_plain = "." not in x and not set(lead) & {*kernel, *(layer.bias_axes or "")}
    return len(lead) if is_plain and set(x[len(lead) :] + y[len(lead) :]) <= set(kernel) else 0


def keeping_sizes(layer: layers.EinsumDense) -> dict[str, object]:
    """Returns config changes that make an `EinsumDense` keep the sizes of its `passing_axes`."""
    if not (count := passing_axes(layer)):
        return {}
    x, kernel, y = layer.equation.replace("->", ",").split(",")
    equation = f"...{x[count:]},{kernel}->...{y[count:]}"
    return {"equation": equation, "output_shape": layer.partial_output_shape[count - 1 :]}


@serializable
class PowerIteration(Holder):
    """Returns its input. In training, it first divides a kernel by its largest singular value."""

    fields = ("shape", "iterations")

    def build(self, input_shape: Any) -> None:
        self.kernel = self.hold("kernel", initializer="zeros", autocast=False)
        options = {"initializer": "zeros", "trainable": False, "autocast": False}
        self.vector_u = self.hold("vector_u", (1, self.shape[-1]), **options)

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        if training:
            matrix, u = tf.reshape(self.kernel, [-1, self.shape[-1]]), self.vector_u.value
            for _ in range(self.iterations):
                v = ops.normalize(tf.matmul(u, matrix, transpose_b=True))
                u = ops.normalize(v @ matrix)
            largest, is_zero = tf.reduce_sum(v @ matrix * u), tf.reduce_all(tf.equal(matrix, 0))
            self.vector_u.assign(tf.where(is_zero, self.vector_u.value, u))
            self.kernel.assign(tf.math.divide_no_nan(self.kernel.value, largest))
        return tf.identity(inputs)


add_layers(linear_row(Dense), "Dense")
add_layers(linear_row(EinsumDense), "EinsumDense")
add_classes(INERT, PowerIteration)


@expands(layers.SpectralNormalization, in_any_scheme=True)
def _spectral_norm(parts: Parts, x: Tensor) -> Tensor:
    layer = parts.source
    if not is_float(x) or not isinstance(layer.kernel, keras.Variable):
        raise CannotExpand("it normalizes an embedding, or a kernel with LoRA factors")
    config = {"shape": tuple(layer.kernel.shape), "iterations": layer.power_iterations}
    weights = layer.kernel, layer.vector_u
    return layer.layer(parts.call("power_iteration", PowerIteration, x, weights, **config))


@expands(layers.EinsumDense, in_any_scheme=True)
def _any_einsum_dense(parts: Parts, x: Tensor) -> Tensor:
    """Expands an `EinsumDense` that does not fit the view `x @ kernel + bias`.

    Either its bias differs between positions, or its einsum is not a matrix product. In both cases,
    the bias is added by a separate operation.
    """
    layer, view = parts.source, EinsumDense(parts.source)
    if view.fits() or layer.lora_enabled:
        raise CannotExpand(
            "it is a single operation already" if view.fits() else "it has LoRA factors"
        )
    if view.is_matrix_product():
        config = {"equation": layer.equation, "output_shape": layer.partial_output_shape}
        y = parts.call("kernel", layers.EinsumDense, x, [layer.kernel], **config)
    else:
        y = ops.einsum(layer.equation, x, layer.kernel)
    y = y if layer.bias is None else ops.add(y, layer.bias)
    return parts.call("activation", layers.Activation, y, activation=layer.activation)


def _reorder(x: tf.Tensor, labels: str, wanted: str) -> tf.Tensor:
    if labels == wanted:
        return x
    ellipsis = "".join(str(n) for n in range(len(x.shape) - len(labels) + 1))
    labels, wanted = labels.replace(".", ellipsis), wanted.replace(".", ellipsis)
    return tf.transpose(x, [labels.index(axis) for axis in wanted])
