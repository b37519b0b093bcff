"""The class of quantized models."""

import functools
import inspect
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_qdq._data import Preprocessing, opening_batches
from keras_qdq._diagnosis import verdict
from keras_qdq._diagnosis.findings import warn_of
from keras_qdq._internals import keras_api, tf_api
from keras_qdq._model import generating, inference, own_steps
from keras_qdq._model.migration import loading
from keras_qdq._model.probabilities import OperationRecorder, ProbabilityTail
from keras_qdq._saving import refuse_legacy_h5, serializable
from keras_qdq.layers._activation_quantizer import steady_ranges
from keras_qdq.layers._control import layers_of, unranged_quantizers
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._hook import current_hook, using_hook
from keras_qdq.layers._precision import limit_if_targeted
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._quantizer import Quantizer
from keras_qdq.layers._range_batch import batching_ranges

_JUDGED_SAMPLES = 32


@serializable
class QuantizedModel(keras_api.DeeplyTrainable, tf_api.SeesRestore, keras_api.Functional):
    """The Functional model that `quantize_model` returns."""

    own_steps: Any = None
    """The source model's custom `train_step` and similar methods, if it has any."""
    source_addresses: Any = ()
    """Where each weight is in the source model. Weights from older formats are matched by this."""
    generate_function: Callable[..., Any] | None = None
    _has_ranges = False
    _training_samples: Callable[[], list[Any]] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # A config passes `trainable=True`, and assigning that would unfreeze every layer.
        if kwargs.get("trainable"):
            del kwargs["trainable"]
        super().__init__(*args, **kwargs)
        tied: dict[Any, Any] = {}
        for wrapper in layers_of(self, Quantized):
            wrapper.tie_weights(tied)
        limit_if_targeted(self)
        self.probability_tail = ProbabilityTail(self)

    @tf_api.without_autograph
    def _refuse_outer_mask(self, inputs: Any, mask: Any) -> None:
        """Raises an error for a mask from outside, which the flat graph would silently ignore."""
        masks = [mask, *map(keras_api.get_mask, keras.tree.flatten(inputs))]
        has_mask = any(entry is not None for entry in keras.tree.flatten(masks))
        if has_mask and not loading.has_old_graph(self):  # Old files must still load.
            raise ValueError(
                f"Model {self.name!r} got a mask from outside, which its layers can't read. "
                "Quantize the model that makes the mask, or make the mask an input."
            )

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._refuse_outer_mask(inputs, kwargs.get("mask"))
        with batching_ranges(functools.partial(layers_of, self, FakeQuant)), steady_ranges():
            return super().__call__(inputs, *args, **kwargs)

    def test_step(self, data: Any) -> Any:
        with using_hook(OperationRecorder()), inference.using_preparation(self):
            return super().test_step(data)

    def predict_step(self, data: Any) -> Any:
        with inference.using_preparation(self):
            return super().predict_step(data)

    def preprocess_samples(self, x: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Runs a keras-hub task's preprocessing, unless `x` is a dict of the model's inputs."""
        if not Preprocessing(self).applies_to(x):
            return keras.utils.pack_x_y_sample_weight(x, y, sample_weight)
        return super().preprocess_samples(x, y, sample_weight)

    @functools.wraps(keras.Model.fit)
    def fit(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        seen = x
        if inspect.isgenerator(x):  # A generator can be read only once.
            x = _noting_first(x, seen := [])

        @functools.cache
        def samples() -> list[Any]:
            data, size = seen if seen is x else iter(seen), kwargs.get("batch_size")
            try:
                return opening_batches(self, data, _JUDGED_SAMPLES, size)
            except (TypeError, ValueError):  # The source's `train_step` may read data its own way.
                return []

        self._training_samples = samples
        try:
            history = super().fit(x, *args, **kwargs)
            warn_of(self._judge())
        finally:
            self._training_samples = None
        return history

    def _judge(self) -> list[str]:
        """During `fit`, diagnoses the model on a few samples, and returns the findings.

        The diagnosis is stored for `export` to check.
        """
        if not (self._training_samples and layers_of(self, Quantizer)) or unranged_quantizers(self):
            return []
        if not (batches := self._training_samples()):
            return []
        verdict.remember(self, diagnosis := verdict.examine(self, batches))
        return diagnosis.findings

    @functools.wraps(keras.Model.predict)
    def predict(self, *args: Any, **kwargs: Any) -> Any:
        self._check_ranges()
        with inference.one_run(self, _callbacks_in(keras.Model.predict, args, kwargs)):
            return super().predict(*args, **kwargs)

    @functools.wraps(keras.Model.evaluate)
    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self._check_ranges()
        with inference.one_run(self, _callbacks_in(keras.Model.evaluate, args, kwargs)):
            return super().evaluate(*args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Generates text as the keras-hub task does, but in the quantized arithmetic.

        It takes the arguments of the task's `generate`. The sampler is the one that the task had,
        until `compile(sampler=...)` sets another.
        """
        generating.check_is_task(self)
        self._check_ranges()
        return super().generate(*args, **kwargs)

    def make_generate_function(self) -> Callable[..., Any] | None:
        if self.generate_function is None:
            keras_api.set_untracked(self, generate_function=generating.generate_function(self))
        return self.generate_function

    def predict_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        self._check_ranges(once=True)
        return super().predict_on_batch(*args, **kwargs)

    def test_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        self._check_ranges(once=True)
        return super().test_on_batch(*args, **kwargs)

    def _check_ranges(self, *, once: bool = False) -> None:
        """Raises an error if a quantizer has seen no data.

        The check may take longer than a single batch, so with `once` it is skipped after it passes.
        """
        if once and self._has_ranges:
            return
        if blank := unranged_quantizers(self):
            raise ValueError(
                f"Quantizer {blank[0].path or blank[0].name!r} has seen no data, so the result "
                "would be that of a model with float activations. Call "
                "`keras_qdq.calibrate(model, data)`, or train the model first."
            )
        self._has_ranges = all(bool(q.enabled.numpy()) for q in layers_of(self, Quantizer)[:1])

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
        if isinstance(recorder := current_hook(), OperationRecorder) and recorder.arguments:
            y_pred = self.probability_tail.unrounded(y_pred, recorder.arguments)
        inherited = super().compute_loss
        if "training" not in inspect.signature(inherited).parameters:
            return inherited(x, y, y_pred, sample_weight)
        return inherited(x, y, y_pred, sample_weight, training=training)

    @functools.wraps(keras.Model.save)
    def save(self, filepath: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        if str(filepath).endswith((".h5", ".hdf5")):  # Before Keras empties a file that is there.
            refuse_legacy_h5()
        return super().save(filepath, *args, **kwargs)

    def save_own_variables(self, store: Any) -> None:
        self._judge()  # A checkpoint from the middle of `fit` needs an up-to-date diagnosis.
        loading.record_origin(self, store)

    def load_own_variables(self, store: Any) -> None:
        self._has_ranges = False
        loading.load_h5(self, store)

    def before_restore(self, saved: tf_api.SavedGraph, node: int) -> None:
        self._has_ranges = False
        loading.load_checkpoint(self, saved, node)

    def get_config(self) -> dict[str, Any]:
        steps = {"own_steps": own_steps.steps_to_config(self)} if self.own_steps else {}
        return super().get_config() | steps

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "QuantizedModel":
        config = dict(config)
        steps = config.pop("own_steps", None)
        model = super(QuantizedModel, QuantizedModel).from_config(config, custom_objects)
        if steps:
            own_steps.give_own_steps(model, own_steps.steps_from_config(steps, custom_objects))
        return model


def _noting_first(batches: Iterator[Any], noted: list[Any]) -> Iterator[Any]:
    for batch in itertools.islice(batches, 1):
        noted.append(batch)
        yield batch
    yield from batches


def _callbacks_in(method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    positional = inspect.signature(method).bind_partial(None, *args).arguments
    return positional.get("callbacks", kwargs.get("callbacks"))
