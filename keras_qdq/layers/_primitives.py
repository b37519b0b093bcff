"""Small layers that `quantize_model` builds composite layers from."""

import dataclasses
import inspect
import itertools
import json
import warnings
from typing import Any

import keras
import tensorflow as tf

from keras_qdq._internals import keras_api
from keras_qdq.layers._base import BaseLayer, serializable


class Primitive(BaseLayer):
    """Has the plain arguments that `fields` names. Masks are passed explicitly between these."""

    fields: tuple[str, ...] = ()

    def __init__(self, **kwargs: Any) -> None:
        values = {name: kwargs.pop(name) for name in self.fields}
        super().__init__(**kwargs)
        for name, value in values.items():
            setattr(self, name, value)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return None

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **{name: getattr(self, name) for name in self.fields}}


class Holder(Primitive):
    """Holds weights of a layer that was opened, and saves their regularizers and constraints."""

    def __init__(self, **kwargs: Any) -> None:
        settings = kwargs.pop("weight_settings", {})
        super().__init__(**kwargs)
        # As a string, it is safe from Keras's and TensorFlow's tracking.
        self._saved_settings = json.dumps(settings)

    def hold(self, name: str, **options: Any) -> keras.Variable:
        settings = json.loads(self._saved_settings).get(name, {})
        options |= keras.saving.deserialize_keras_object(settings)
        return self.add_weight(name=name, shape=self.shape, **options)

    def get_config(self) -> dict[str, Any]:
        found: dict[str, dict[str, Any]] = {}
        for weight, kind in itertools.product(self.weights, ("regularizer", "constraint")):
            if (setting := getattr(weight, kind)) is None:
                continue
            cls = setting if inspect.isfunction(setting) else type(setting)
            if (
                cls.__module__.startswith("keras.")
                or ">" in keras.saving.get_registered_name(cls)[:-1]
            ):
                found.setdefault(weight.name, {})[kind] = keras.saving.serialize_keras_object(
                    setting
                )
            else:
                warnings.warn(
                    f"The {kind} {cls.__name__!r} of a weight of an opened layer is not saved. "
                    "Register it with `keras.saving.register_keras_serializable`.",
                    stacklevel=2,
                )
        return {**super().get_config(), **({"weight_settings": found} if found else {})}


@serializable
class Weight(Holder):
    """Returns a weight or a constant. Its input only ties it into the graph."""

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

    def variable(self) -> keras.Variable:
        return self._tie.variable

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.cast(self.variable(), self.compute_dtype)

    def compute_output_spec(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(self.variable().shape, self.compute_dtype)


@serializable
class ChannelScale(Holder):
    """`x * gain + bias` along the last axis: the trained half of a layer norm."""

    fields = ("shape", "use_gain", "use_bias")

    def build(self, input_shape: Any) -> None:
        self.gamma = self.hold("gamma") if self.use_gain else None
        self.beta = self.hold("beta") if self.use_bias else None

    @property
    def gain(self) -> tf.Tensor:
        if self.gamma is None:
            return tf.ones([], self.variable_dtype)
        return tf.reshape(self.gamma, [-1])

    @property
    def bias(self) -> tf.Tensor | None:
        return None if self.beta is None else tf.reshape(self.beta, [-1])

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        scaled = inputs * tf.cast(self.gain, inputs.dtype)
        return scaled if self.beta is None else scaled + self.bias

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape


@serializable
class SumOfSquares(Primitive):
    """Over the last axis. Devices run it as a matrix product, so no square is ever rounded."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        wide = tf.cast(inputs, self.compute_dtype)
        return tf.reduce_sum(tf.square(wide), axis=-1, keepdims=True)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (*input_shape[:-1], 1)


@serializable
class InverseNorm(Primitive):
    """One over the root mean square, from the sum of `size` squares."""

    fields = ("size", "epsilon")

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.math.rsqrt(inputs / self.size + self.epsilon)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape


@serializable
class RepeatBatch(Primitive):
    """Repeats a batch of one until it is as long as the batch `like`."""

    def call(self, inputs: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        return tf.gather(inputs, tf.zeros(tf.shape(like)[:1], tf.int32))

    def compute_output_spec(
        self, inputs: keras.KerasTensor, like: keras.KerasTensor
    ) -> keras.KerasTensor:
        return keras.KerasTensor((like.shape[0], *inputs.shape[1:]), inputs.dtype)


@serializable
class Window(Primitive):
    """Which keys each query may attend to, by position alone: a `[1, queries, keys]` mask."""

    fields = ("causal", "width")

    def call(self, inputs: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
        rows, columns = (tf.range(x.shape[1] or tf.shape(x)[1]) for x in (inputs, keys))
        lag = rows[None, :, None] - columns[None, None, :]
        if self.width is None:
            return lag >= 0
        return (lag >= 0 if self.causal else lag > -self.width) & (lag < self.width)

    def compute_output_spec(
        self, inputs: keras.KerasTensor, keys: keras.KerasTensor
    ) -> keras.KerasTensor:
        return keras.KerasTensor((1, inputs.shape[1], keys.shape[1]), "bool")


@serializable
class TrainingSwitch(Primitive):
    """An `if training:` of a traced layer."""

    def call(
        self, inputs: tf.Tensor, in_training: tf.Tensor, training: bool | None = None
    ) -> tf.Tensor:
        return in_training if training else inputs

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return previous_mask

    def compute_output_spec(
        self, inputs: keras.KerasTensor, in_training: keras.KerasTensor, training: Any = None
    ) -> keras.KerasTensor:
        return keras.KerasTensor(inputs.shape, inputs.dtype)


@serializable
class Penalty(Primitive):
    """Carries the activity regularizer of a layer that was opened."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return inputs

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return previous_mask


@serializable
class WithMask(Primitive):
    """Attaches a mask, or none, to a tensor whose reader looks for one there."""

    def call(self, inputs: tf.Tensor, attached: tf.Tensor | None = None) -> tf.Tensor:
        outputs = tf.identity(inputs)
        keras_api.carry_logits(inputs, outputs)
        keras_api.set_mask(outputs, attached)
        return outputs

    def compute_output_spec(
        self, inputs: keras.KerasTensor, attached: keras.KerasTensor | None = None
    ) -> keras.KerasTensor:
        outputs = keras.KerasTensor(inputs.shape, inputs.dtype)
        keras_api.set_mask(outputs, attached)
        return outputs


@serializable
class MaskOf(Primitive):
    """Returns the mask that a layer attached to its output as it ran."""

    fields = ("shape",)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.cast(keras_api.get_mask(inputs), "bool")

    def compute_output_spec(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(self.shape, "bool")


@serializable
class ArgExtreme(Primitive):
    """`argmax` or `argmin` as devices have it. Keras's own ranks -0 below 0."""

    fields = ("largest", "axis", "keepdims")

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return arg_extreme(inputs, self.largest, self.axis, self.keepdims)

    def compute_output_spec(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        like = keras.ops.argmax(keras.KerasTensor(inputs.shape), self.axis, self.keepdims)
        return keras.KerasTensor(like.shape, "int32")


def arg_extreme(x: tf.Tensor, largest: bool, axis: int | None, keepdims: bool) -> tf.Tensor:
    find = tf.argmax if largest else tf.argmin
    if axis is None:
        index = find(tf.reshape(x, [-1]), output_type=tf.int32)
        return tf.reshape(index, [1] * len(x.shape)) if keepdims else index
    index = find(x, axis, output_type=tf.int32)
    return tf.expand_dims(index, axis) if keepdims else index
