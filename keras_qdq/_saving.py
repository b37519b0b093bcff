"""What all of our layers share: a name in Keras's registry and a versioned config."""

from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._internals import keras_api
from keras_qdq._internals.tf_api import without_autograph

FORMAT_VERSION = 3
_RECORD = "record_"

serializable = keras.saving.register_keras_serializable("keras_qdq")


def check_version(version: int, subject: str) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{subject} saved in format version {version} by a newer keras_qdq; this one reads up "
            f"to version {FORMAT_VERSION}. Upgrade keras_qdq."
        )


def refuse_legacy_h5() -> NoReturn:
    raise ValueError(
        "Keras's legacy .h5 format can't hold a quantized model. Save it as 'model.keras', or its "
        "weights as 'model.weights.h5'. To write a file for a device, call `qdq.export`."
    )


def split_store(store: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Splits a layer's saved arrays into the weights that Keras numbered and our named arrays."""
    keys = list(store.keys())
    numbered = {key: store[key] for key in keys if key.isdigit()}
    return numbered, {key: np.asarray(store[key]) for key in keys if key not in numbered}


class BaseLayer(keras.Layer):
    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # No layer here branches on a tensor, and AutoGraph would more than double the tracing.
        without_autograph(cls.call)

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # Records are saved beside the weights, and play no part in what the layer computes.
        self.records: dict[str, np.ndarray]
        keras_api.set_untracked(self, records={})

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        for name, values in self.records.items():
            store[_RECORD + name] = values

    def load_own_variables(self, store: Any) -> None:
        numbered, named = split_store(store)
        super().load_own_variables(numbered)
        records = {k.removeprefix(_RECORD): v for k, v in named.items() if k.startswith(_RECORD)}
        self.records.clear()
        self.records.update(records)

    def add_state(self, name: str, value: Any, shape: tuple[int, ...] = ()) -> keras.Variable:
        """Adds a float32 weight that is equal on all replicas.

        No optimizer or dtype policy touches it.
        """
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
        if keras_api.is_saving_legacy_h5():
            refuse_legacy_h5()
        return {**super().get_config(), "format_version": FORMAT_VERSION}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "BaseLayer":
        config = dict(config)
        version = config.pop("format_version", FORMAT_VERSION)
        check_version(version, f"Layer {config.get('name')!r} was")
        return super().from_config(cls.arguments_from_config(config, version))

    @classmethod
    def arguments_from_config(cls, config: dict[str, Any], version: int) -> dict[str, Any]:
        """Turns the serialized entries of `config` back into objects."""
        return config
