"""What all of our layers share: a name in Keras's registry and a versioned config."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._internals.tf_api import without_autograph

FORMAT_VERSION = 2

serializable = keras.saving.register_keras_serializable("keras_qdq")


def split_store(store: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """A layer's saved arrays: the weights that Keras has numbered, and those that we have named."""
    keys = list(store.keys())
    numbered = {key: store[key] for key in keys if key.isdigit()}
    return numbered, {key: np.asarray(store[key]) for key in keys if key not in numbered}


class BaseLayer(keras.Layer):
    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # No layer here branches on a tensor, and AutoGraph would more than double the tracing.
        without_autograph(cls.call)

    def add_state(self, name: str, value: float, shape: tuple[int, ...] = ()) -> keras.Variable:
        """A float32 weight that no optimizer or dtype policy touches, equal on all replicas."""
        return self.add_weight(
            name=name,
            shape=shape,
            initializer=lambda shape, dtype: tf.constant(value, dtype, shape),
            dtype="float32",
            trainable=False,
            autocast=False,
            aggregation="only_first_replica",
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "format_version": FORMAT_VERSION}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "BaseLayer":
        config = dict(config)
        version = config.pop("format_version", FORMAT_VERSION)
        if version > FORMAT_VERSION:
            raise ValueError(
                f"Layer {config.get('name')!r} was saved in format version {version} by a newer "
                f"keras_qdq; this one reads up to version {FORMAT_VERSION}. Upgrade keras_qdq."
            )
        return super().from_config(cls.arguments_from_config(config, version))

    @classmethod
    def arguments_from_config(cls, config: dict[str, Any], version: int) -> dict[str, Any]:
        """Turns the serialized entries of `config` back into objects."""
        return config
