"""The graph of a language model, and how each of its tensors depends on the sequence."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._catalog.attention import Window
from keras_qdq._catalog.registry import operation_name
from keras_qdq._catalog.rows import Range
from keras_qdq._internals import keras_api
from keras_qdq._internals.keras_api import Call
from keras_qdq.layers._control import effective_row, layers_of
from keras_qdq.layers._hook import LayerHook, using_hook, without_quantizers
from keras_qdq.layers._quantized import Quantized

TRIAL_BATCH, TRIAL_LENGTH = 2, 13
"""The model runs once at these sizes. A free axis of that length runs along the sequence."""

Tensors: TypeAlias = dict[int, Any]
"""The value of each symbolic tensor, by its id."""


class CannotGenerate(ValueError):
    """The model has no form with a cache of keys and values."""


def layer_name(call: Call) -> str:
    operation = call.operation
    return operation.source_path() if isinstance(operation, Quantized) else str(operation.name)


def values_read(call: Call) -> list[keras.KerasTensor]:
    """Returns the inputs of a call, without those that only lend it their shape."""
    row, inner = effective_row(call.operation), getattr(call.operation, "layer", call.operation)
    is_fill = isinstance(inner, Window) or operation_name(inner) in ("OnesLike", "ZerosLike")
    if row.reads_sizes_only or is_fill or (row.range is Range.WEIGHT and not row.reads_ids):
        return []
    # An inert layer may have a second input that only training reads, such as a router's loss.
    return call.inputs[:1] if row.reads_first_only or row.is_inert else call.inputs


@dataclasses.dataclass(frozen=True)
class Replacement:
    """A function that computes one tensor from some others, in place of the model's own calls."""

    inputs: Sequence[keras.KerasTensor]
    compute: Callable[[Tensors], tf.Tensor]


class _FloatHook(LayerHook):
    def run(self, step: Any, args: Any, kwargs: Any, training: bool) -> Any:
        return super().run(without_quantizers(step), args, kwargs, training)

    def weight(self, quantizer: Any, slot: Any, training: bool) -> tf.Tensor:
        return slot.value()

    def activation(self, quantizer: Any, x: Any, training: bool) -> tf.Tensor:
        return x.value()


class SequenceGraph:
    def __init__(self, model: keras.Model) -> None:
        _check_signature(model)
        self.name, self.calls = model.name, keras_api.calls_of(model)
        self.tokens, self.padding = model.input["token_ids"], model.input.get("padding_mask")
        (self.logits,) = model.outputs
        self._from_tokens = {id(self.tokens)}
        for call in self.calls:
            if any(map(self.depends_on_tokens, values_read(call))):
                self._from_tokens.update(map(id, call.outputs))
        shape = TRIAL_BATCH, TRIAL_LENGTH
        ids = np.random.default_rng(0).integers(1, self.logits.shape[-1], shape)
        self.trial = self.inputs_for(tf.constant(ids, self.tokens.dtype))
        """The value of each tensor in the trial run, which rounds nothing."""
        with self.unrounded():
            self.run([y for call in self.calls for y in call.outputs], self.trial, shape)
        self.has_half_precision = any(
            y.dtype in (tf.float16, tf.bfloat16) for y in self.trial.values()
        )

    @staticmethod
    def unrounded() -> contextlib.AbstractContextManager[None]:
        """A trial rounds nothing, so that it is quick, and so that no tie can tip."""
        return using_hook(_FloatHook())

    def inputs_for(self, tokens: tf.Tensor) -> Tensors:
        """No token is padding, since a causal model never attends to the padding at the end."""
        inputs = {id(self.tokens): tokens}
        if self.padding is not None:
            inputs[id(self.padding)] = tf.ones_like(tokens, self.padding.dtype)
        return inputs

    def depends_on_tokens(self, x: keras.KerasTensor) -> bool:
        return id(x) in self._from_tokens

    def time_axes(self, x: keras.KerasTensor) -> list[int]:
        """Returns the axes that run along the sequence. Attention scores and masks have two."""
        sizes = enumerate(zip(x.shape, self.trial[id(x)].shape, strict=True))
        return [axis for axis, pair in sizes if pair == (None, TRIAL_LENGTH)]

    def shape_at(self, x: keras.KerasTensor, batch: Any, length: Any) -> list[Any]:
        """Returns the shape of `x` for these sizes. A free axis may also have all tokens in it."""
        sizes = list(self.trial[id(x)].shape)
        for axis in (axis for axis, size in enumerate(x.shape) if size is None):
            if sizes[axis] in (TRIAL_LENGTH, TRIAL_BATCH * TRIAL_LENGTH):
                sizes[axis] = length if sizes[axis] == TRIAL_LENGTH else batch * length
            elif (axis, sizes[axis]) == (0, TRIAL_BATCH):
                sizes[axis] = batch
        return sizes

    def calls_for(
        self,
        wanted: Iterable[keras.KerasTensor],
        is_given: Callable[[keras.KerasTensor], bool],
        replacements: Mapping[int, Replacement] | None = None,
    ) -> list[Call]:
        """Returns the calls that compute `wanted` from the given tensors, in the model's order."""
        missing, calls = {id(y) for y in wanted if not is_given(y)}, []
        for call in reversed(self.calls):
            if missing.intersection(map(id, call.outputs)):
                replacement = (replacements or {}).get(id(call.outputs[0]))
                inputs = replacement.inputs if replacement else values_read(call)
                missing.update(id(x) for x in inputs if not is_given(x))
                calls.append(call)
        return calls[::-1]

    def run(
        self,
        wanted: Sequence[keras.KerasTensor],
        values: Tensors,
        sizes: Sequence[Any],
        replacements: Mapping[int, Replacement] | None = None,
    ) -> list[tf.Tensor]:
        """Computes `wanted`, and adds each result on the way to `values`.

        A tensor that only lends its shape is not computed. Zeros of the batch size and the length
        in `sizes` stand in for it. `replacements` are keyed by the id of the tensor they compute.
        """

        def value_of(x: Any) -> Any:
            if not isinstance(x, keras.KerasTensor):
                return x
            if id(x) in values:
                return values[id(x)]
            return tf.zeros(self.shape_at(x, *sizes), x.dtype)

        for call in self.calls_for(wanted, lambda x: id(x) in values, replacements):
            if replacement := (replacements or {}).get(id(call.outputs[0])):
                results = replacement.compute(values)
            else:
                args, kwargs = keras.tree.map_structure(value_of, (call.args, call.kwargs))
                results = _result_of(call, args, kwargs)
            values.update(zip(map(id, call.outputs), keras.tree.flatten(results), strict=True))
        return [values[id(y)] for y in wanted]


class LayerFailure(ValueError):
    """A layer can't run at the sizes that it was given."""

    def __init__(self, layer: str, error: Exception) -> None:
        super().__init__(f"Layer {layer!r} fails: {error}")
        self.layer = layer


def _result_of(call: Call, args: Any, kwargs: Any) -> Any:
    try:
        with keras_api.within_a_call(training=False):
            return call.operation(*args, **kwargs)
    except (tf.errors.InvalidArgumentError, ValueError) as error:
        if type(error) not in (tf.errors.InvalidArgumentError, ValueError):
            raise
        raise LayerFailure(layer_name(call), error) from error


def _check_signature(model: keras.Model) -> None:
    inputs, outputs = getattr(model, "input", None), getattr(model, "outputs", [])
    names = set(inputs) if isinstance(inputs, Mapping) else set()
    if names - {"padding_mask"} != {"token_ids"}:
        found = sorted(names) or [x.name for x in getattr(model, "inputs", [])]
        raise CannotGenerate(
            f"Model {model.name!r} can't generate text, since its inputs are {found}. A causal "
            "language model takes a dict of 'token_ids' and 'padding_mask', as a keras-hub "
            "CausalLM for text does."
        )
    if any(x.shape != (None, None) for x in model.inputs):
        raise CannotGenerate(
            f"Model {model.name!r} can't generate text, since its batch size or its length is "
            "fixed. Quantize the keras-hub task itself, whose sizes are free."
        )
    vocabularies = {table.input_dim for table in layers_of(model, keras.layers.Embedding)}
    if len(outputs) != 1 or len(outputs[0].shape) != 3 or outputs[0].shape[2] not in vocabularies:
        raise CannotGenerate(
            f"Model {model.name!r} can't generate text, since it does not return logits over its "
            "vocabulary for each token. Quantize the CausalLM task, and not its backbone."
        )
