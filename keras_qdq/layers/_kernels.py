"""The weights to round in any layer, and calling that layer with them rounded."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_qdq._internals import keras_api
from keras_qdq.layers import _linear, _primitives, _table


class Kernel(NamedTuple):
    variable: keras.Variable
    axis: int | None
    """That of its output channels."""
    lora: keras.Layer | None = None
    """The layer whose LoRA factors are added to it before it is rounded."""

    def value(self) -> tf.Tensor:
        if self.lora is None:
            return tf.convert_to_tensor(self.variable)
        return tf.cast(self.lora.embeddings, self.variable.dtype)

    def assignments(self, value: tf.Tensor) -> list[tuple[keras.Variable, tf.Tensor]]:
        """What to put in which variable, for the layer to compute with `value`."""
        factors = keras_api.lora_weights(self.lora)[2:]
        return [(self.variable, value), *((b, tf.zeros(b.shape, b.dtype)) for b in factors)]


def kernels_of(layer: keras.Operation) -> list[Kernel]:
    """The kernels in `layer` and inside it, each once."""
    if isinstance(layer, _primitives.TiedWeight):
        return [Kernel(layer.variable(), -1)]
    parts = [layer, *keras_api.sublayers(layer)] if _table.is_layer(layer) else []
    return list({id(k.variable): k for part in parts for k in _own_kernels(part)}.values())


def _own_kernels(layer: keras.Layer) -> list[Kernel]:
    if not layer.built:
        return []
    row = _table.row_of(layer)
    if row is not None and row.weights:
        return [_named_kernel(layer, name, axis) for name, axis in row.weights.items()]
    axis = -2 if row is not None and row.linear is _linear.ConvTranspose else -1
    # Rank alone does not identify a kernel: some biases are matrices.
    return [
        Kernel(weight, axis)
        for weight in keras_api.own_weights(layer)
        if len(weight.shape) > 1 and weight.name not in ("bias", "gamma", "beta")
    ]


def _named_kernel(layer: keras.Layer, name: str, axis: int | None) -> Kernel:
    if name == "embeddings" and (lora := keras_api.lora_weights(layer)):
        return Kernel(lora[0], axis, layer)
    if not isinstance(weight := getattr(layer, name, None), keras.Variable):
        raise ValueError(
            f"Layer {layer.name!r} is registered with the weight {name!r}, but that attribute is "
            "not a Keras variable. Correct the name in `register_layer`."
        )
    return Kernel(weight, axis)


def call_with_kernels(
    layer: keras.Layer, values: list[tf.Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Calls `layer` as usual, except that it reads `values` in place of its kernels."""
    pairs = zip(kernels_of(layer), values, strict=True)
    substitutes = [entry for kernel, value in pairs for entry in kernel.assignments(value)]
    with keras_api.Substituting(substitutes, collect_losses=True) as scope:
        outputs = layer(*args, **kwargs)
    for loss in scope.losses:
        layer.add_loss(loss)
    return outputs
