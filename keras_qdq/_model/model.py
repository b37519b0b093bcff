"""The class of quantized models."""

import functools
import inspect
import os
import warnings
from collections.abc import Callable
from typing import Any

import keras

from keras_qdq._internals import keras_api, tf_api
from keras_qdq._model import inference, old_files
from keras_qdq._model.probabilities import OperationRecorder, ProbabilityTail
from keras_qdq._saving import serializable
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._probe import current_probe, probing
from keras_qdq.layers._quantized import Quantized


@serializable
class QuantizedModel(keras_api.DeeplyTrainable, tf_api.RestoresByName, keras_api.Functional):
    """A Functional model whose losses see unrounded probabilities, and which reads old weights."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("trainable"):  # As a config has it. Assigning it would unfreeze everything.
            del kwargs["trainable"]
        super().__init__(*args, **kwargs)
        tied: dict[Any, Any] = {}
        for wrapper in layers_of(self, Quantized):
            wrapper.tie_weights(tied)
        self._tail = ProbabilityTail(self)

    @tf_api.without_autograph
    def _warn_of_outer_mask(self, inputs: Any, mask: Any) -> None:
        masks = [mask, *map(keras_api.get_mask, keras.tree.flatten(inputs))]
        if any(entry is not None for entry in keras.tree.flatten(masks)):
            warnings.warn(
                f"Model {self.name!r} got a mask from outside, which may not reach as far as in "
                "its source. Quantize the model that makes the mask, or make the mask an input.",
                stacklevel=2,
            )

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._warn_of_outer_mask(inputs, kwargs.get("mask"))
        return super().__call__(inputs, *args, **kwargs)

    def test_step(self, data: Any) -> Any:
        with probing(OperationRecorder()), inference.using_preparation(self):
            return super().test_step(data)

    def predict_step(self, data: Any) -> Any:
        with inference.using_preparation(self):
            return super().predict_step(data)

    @functools.wraps(keras.Model.predict)
    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with inference.one_run(self, _callbacks_in(super().predict, args, kwargs)):
            return super().predict(*args, **kwargs)

    @functools.wraps(keras.Model.evaluate)
    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with inference.one_run(self, _callbacks_in(super().evaluate, args, kwargs)):
            return super().evaluate(*args, **kwargs)

    def make_predict_function(self, force: bool = False) -> Any:
        return self._with_preparation("predict_function", super().make_predict_function, force)

    def make_test_function(self, force: bool = False) -> Any:
        return self._with_preparation("test_function", super().make_test_function, force)

    def _with_preparation(self, name: str, make: Callable[..., Any], force: bool) -> Any:
        def made() -> Any:
            make(force=True)
            return getattr(self, name)

        if force or getattr(self, name) is None:
            setattr(self, name, inference.with_preparation(self, made))
        return getattr(self, name)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Any:
        if isinstance(recorder := current_probe(), OperationRecorder) and recorder.arguments:
            y_pred = self._tail.unrounded(y_pred, recorder.arguments)
        return super().compute_loss(x, y, y_pred, sample_weight, training)

    def load_weights(self, filepath: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        with old_files.rearranged_for(self, filepath) as path:
            super().load_weights(path, *args, **kwargs)

    def match_operations(self, graphs: list[list[tf_api.SavedObject]]) -> dict[str, Any] | None:
        return old_files.match_checkpoint(self, graphs)


def _callbacks_in(method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return inspect.signature(method).bind(*args, **kwargs).arguments.get("callbacks")
