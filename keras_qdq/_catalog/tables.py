"""Layers whose output is made of a weight's values: embeddings, and weights as operands."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from keras_qdq._catalog.inert import WithMask
from keras_qdq._catalog.parts import Holder, Parts, Primitive, Tensor
from keras_qdq._catalog.registry import add_classes, add_layers, expands, linear_row
from keras_qdq._catalog.rows import Range, Row
from keras_qdq._catalog.views import View
from keras_qdq._internals import keras_api
from keras_qdq._saving import BaseLayer, serializable


@serializable
class Weight(Holder):
    """Returns a weight or a constant. The input serves only to connect the layer to the graph."""

    fields = ("shape", "learns")

    def build(self, input_shape: Any) -> None:
        self.value = self.hold("value", initializer="zeros", trainable=self.learns)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.convert_to_tensor(self.value)

    def compute_output_shape(self, input_shape: Any) -> tuple[int, ...]:
        return tuple(self.shape)

    def compute_output_spec(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(self.shape, self.compute_dtype)


@dataclasses.dataclass
class _Tie:
    """Keeps a variable where Keras does not track it, so that it is saved once."""

    variable: keras.Variable


@serializable
class TiedWeight(Primitive):
    """Returns weight number `index` of the layer whose output it is called on."""

    fields = ("index",)

    def tie(self, anchor: keras.KerasTensor) -> None:
        call = keras_api.producer(anchor)
        assert call is not None
        owner = call.operation.layer if isinstance(call.operation, BaseLayer) else call.operation
        self._tie = _Tie(owner.weights[self.index])

    @property
    def variable(self) -> keras.Variable:
        return self._tie.variable

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.cast(self.variable, self.compute_dtype)

    def compute_output_spec(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(self.variable.shape, self.compute_dtype)


@serializable
class TableHead(keras.layers.Embedding):
    """The output layer of a language model, tied to its embedding: `x @ embeddings.T`."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return ops.matmul(inputs, ops.transpose(ops.cast(self.embeddings, inputs.dtype)))

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (*input_shape[:-1], self.input_dim)

    def compute_output_spec(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(self.compute_output_shape(inputs.shape), self.compute_dtype)


class Table(View):
    kernel_axis = 0
    is_table = True

    def stored_kernel(self) -> Any:
        return self.layer.embeddings

    def arrange(self, kernel: tf.Tensor) -> tf.Tensor:
        return tf.transpose(kernel)

    def bias(self) -> None:
        return None


def table_head(parts: Parts, x: Tensor, weights: list[Any], **options: Any) -> keras.Layer:
    return _table_part(parts, "head", TableHead, x, weights, **options)


def _table_part(
    parts: Parts, name: str, cls: type, x: Tensor, weights: list[Any], **options: Any
) -> keras.Layer:
    """Makes an embedding-like layer. `weights` holds the table, followed by any LoRA factors."""
    rows, width = weights[0].shape
    options |= {"input_dim": rows, "output_dim": width}
    if weights[1:]:
        options |= {"lora_rank": parts.source.lora_rank, "lora_alpha": parts.source.lora_alpha}
    return parts.make(name, cls, x, weights, **options)


@expands(keras.layers.ReversibleEmbedding, in_any_scheme=True)
def _reversible(parts: Parts, x: Tensor, reverse: bool = False) -> Tensor:
    layer = parts.source
    weights = list(keras_api.lora_weights(layer)) or [layer.embeddings]
    if not reverse:
        y = _table_part(parts, "lookup", keras.layers.Embedding, x, weights)(x)
        return WithMask(dtype=y.dtype)(y, ops.not_equal(x, 0)) if layer.mask_zero else y
    if layer.tie_weights:
        y = table_head(parts, x, weights)(x)
    else:
        options = {"units": layer.input_dim, "use_bias": False}
        y = parts.call("head", keras.layers.Dense, x, [layer.reverse_embeddings], **options)
    y = y if layer.reverse_dtype in (None, y.dtype) else ops.cast(y, layer.reverse_dtype)
    cap = layer.logit_soft_cap
    return y if cap is None else ops.tanh(y * (1 / cap)) * cap


_LOOKUP = Row(Range.WEIGHT, weights={"embeddings": 0}, reads_ids=True)
add_layers(_LOOKUP, "Embedding ReversibleEmbedding")
add_classes(linear_row(Table), TableHead)
add_classes(Row(Range.WEIGHT, weights={"value": -1}, is_operand=True), Weight)
add_classes(Row(Range.WEIGHT, weights={"variable": -1}, is_operand=True), TiedWeight)
