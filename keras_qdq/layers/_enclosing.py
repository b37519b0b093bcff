"""The models in which our layers run. A layer learns of a model only when that model calls it."""

import weakref
from collections.abc import Callable

import keras
import tensorflow as tf

from keras_qdq._internals import keras_api, tf_api

on_new_model: list[Callable[[keras.Model], None]] = []
"""Functions that are called with each model, the first time that it calls one of our layers."""
_models: weakref.WeakSet[keras.Model] = weakref.WeakSet()
_CONVERTERS = (
    *(f"keras.src.export.{name}" for name in ("litert", "onnx", "openvino")),
    "tensorflow.lite.python.lite",
)


def known_models() -> list[keras.Model]:
    return list(_models)


def note_enclosing_models() -> None:
    """Registers the models that are running this layer, and refuses other converters.

    Our layers call this as they run. It does its work once in each call of a model.
    """
    if not keras_api.is_first_in_this_call():
        return
    found = [keras_api.outermost_layer()]
    for frame in () if tf.executing_eagerly() else tf_api.callers():
        if tf_api.module_of(frame) in _CONVERTERS:
            raise ValueError(
                "This converter would write a float file that only imitates the rounding. "
                "Call `qdq.export(model, path)`, which writes the trained integers."
            )
        if frame.f_code.co_name.endswith(("train_step", "test_step", "predict_step")):
            # Such a method may call the model's layers without calling the model.
            found.append(frame.f_locals.get("self"))
    for model in found:
        if isinstance(model, keras.Model) and model not in _models:
            _models.add(model)
            for function in on_new_model:
                function(model)
