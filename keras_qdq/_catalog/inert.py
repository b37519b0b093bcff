"""Layers that return their input in inference: noise, augmentation, masks and casts."""

from typing import Any

import keras
import tensorflow as tf

from keras_qdq._catalog.parts import Primitive, Tensor
from keras_qdq._catalog.registry import add_classes, add_layers, add_operations
from keras_qdq._catalog.rows import INERT
from keras_qdq._internals import keras_api
from keras_qdq._saving import serializable


class _KeepsMask(Primitive):
    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return previous_mask


@serializable
class TrainingSwitch(_KeepsMask):
    """Stands for an `if training:` in a traced layer, by returning one of its two inputs."""

    def call(
        self, inputs: tf.Tensor, in_training: tf.Tensor, training: bool | None = None
    ) -> tf.Tensor:
        return in_training if training else inputs

    def compute_output_spec(
        self, inputs: Tensor, in_training: Tensor, training: Any = None
    ) -> Tensor:
        return keras.KerasTensor(inputs.shape, inputs.dtype)


@serializable
class HalfCast(_KeepsMask):
    """Casts to half precision by a mixed dtype policy, which can be switched to float32."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.cast(inputs, self.compute_dtype)

    def compute_output_spec(self, inputs: Tensor) -> Tensor:
        return keras.KerasTensor(inputs.shape, self.compute_dtype)


@serializable
class Penalty(_KeepsMask):
    """Carries the activity regularizer of a layer that was expanded into basic layers."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return inputs


@serializable
class AddLoss(_KeepsMask):
    """Stands for an `add_loss` call that a traced layer makes in training."""

    def call(self, inputs: tf.Tensor, loss: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if training:
            self.add_loss(loss)
        return tf.identity(inputs)

    def compute_output_spec(self, inputs: Tensor, *_: Any, **__: Any) -> Any:
        return keras.KerasTensor(inputs.shape, inputs.dtype)


@serializable
class WithMask(Primitive):
    """Attaches a mask to a tensor, or removes it, for a layer that reads the tensor's mask."""

    def call(self, inputs: tf.Tensor, attached: tf.Tensor | None = None) -> tf.Tensor:
        outputs = tf.identity(inputs)
        keras_api.carry_logits(inputs, outputs)
        keras_api.set_mask(outputs, attached)
        return outputs

    def compute_output_spec(self, inputs: Tensor, attached: Tensor | None = None) -> Tensor:
        outputs = keras.KerasTensor(inputs.shape, inputs.dtype)
        keras_api.set_mask(outputs, attached)
        return outputs


@serializable
class MaskOf(Primitive):
    """Returns the mask that a layer attached to its output as it ran."""

    fields = ("shape",)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.cast(keras_api.get_mask(inputs), "bool")

    def compute_output_spec(self, inputs: Tensor) -> Tensor:
        return keras.KerasTensor(self.shape, "bool")


add_layers(
    INERT,
    """Identity Masking ActivityRegularization Dropout SpatialDropout1D SpatialDropout2D
    SpatialDropout3D AlphaDropout GaussianDropout GaussianNoise
    AugMix CutMix MixUp Mosaic Solarization RandAugment RandomBrightness RandomColorDegeneration
    RandomColorJitter RandomContrast RandomElasticTransform RandomErasing RandomFlip
    RandomGaussianBlur RandomGrayscale RandomHue RandomInvert RandomPerspective
    RandomPosterization RandomRotation RandomSaturation RandomSharpness RandomShear
    RandomTranslation RandomZoom""",
)
add_operations(INERT, "Cast ConvertToTensor Copy StopGradient")
add_classes(INERT, TrainingSwitch, HalfCast, Penalty, AddLoss, WithMask, MaskOf)
