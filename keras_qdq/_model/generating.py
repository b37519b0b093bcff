"""`generate`, for a quantized keras-hub task.

The task's own method reads the prompts and writes the text. Only its step on tensors is ours.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._decoding.decoder import Decoder
from keras_qdq._decoding.sampling import sample
from keras_qdq._decoding.sequences import CannotGenerate
from keras_qdq._internals import keras_api
from keras_qdq._model import inference
from keras_qdq.layers._activation_quantizer import steady_ranges


def check_is_task(model: Any) -> None:
    if not (model.own_steps and "generate" in model.own_steps.methods):
        raise CannotGenerate(
            f"Model {model.name!r} can't generate text, since it was not made from a keras-hub "
            "language task. Pass a `keras_hub.models.CausalLM` to `quantize_model`."
        )


def accept_sampler(model: keras.Model) -> None:
    """Lets `compile` take a `sampler`, as the task's does.

    The method is set on the model, since Keras loads no optimizer for a class that overrides it.
    """
    inherited = model.compile

    @functools.wraps(inherited)
    def compile(*args: Any, sampler: Any = None, **kwargs: Any) -> None:
        if sampler is not None:
            _set_sampler(model, sampler)
        if args or kwargs or sampler is None:  # A new sampler alone keeps the optimizer.
            inherited(*args, **kwargs)

    keras_api.set_untracked(model, compile=compile)


def _set_sampler(model: keras.Model, identifier: Any) -> None:
    import keras_hub

    model.sampler = keras_hub.samplers.get(identifier)


def generate_function(model: keras.Model) -> Callable[..., Any]:
    """The result is traced once for each sampler, shape and set of stop tokens."""
    decoder = Decoder(model)

    def step(sampler: Any, stop_token_ids: Any, inputs: dict[str, tf.Tensor]) -> Any:
        with steady_ranges(), inference.rounding_weights_once(model):
            return sample(decoder, sampler, inputs, stop_token_ids)

    @functools.lru_cache(maxsize=8)
    def traced(sampler: Any, stop_token_ids: Any, length: int) -> Callable[..., Any]:
        decoder.float_tables(length)  # Inside the trace, too long a length would fail obscurely.
        spec = tf.TensorSpec((None, length), tf.int32)
        function = tf.function(functools.partial(step, sampler, stop_token_ids), autograph=False)
        return function.get_concrete_function({"token_ids": spec, "padding_mask": spec})

    def generate(inputs: dict[str, Any], stop_token_ids: Any = None) -> Any:
        inputs = _checked_prompts(inputs)
        stops = None if stop_token_ids is None else tuple(map(int, np.ravel(stop_token_ids)))
        _set_sampler(model, model.sampler or "top_k")  # As a task has by default.
        if model.run_eagerly:
            return step(model.sampler, stops, inputs)
        return traced(model.sampler, stops, inputs["token_ids"].shape[1])(inputs)

    return generate


def _checked_prompts(inputs: Any) -> dict[str, tf.Tensor]:
    names = "token_ids", "padding_mask"
    if not isinstance(inputs, dict) or not inputs.keys() >= set(names):
        raise ValueError(
            "This model has no preprocessor, so `generate` takes a dict of 'token_ids' and "
            f"'padding_mask', each of the shape [batch, length]. Received: inputs={inputs!r}"
        )
    tokens, is_prompt = (np.asarray(inputs[name]).astype(np.int32) for name in names)
    if tokens.ndim != 2 or tokens.shape != is_prompt.shape:
        raise ValueError(
            "'token_ids' and 'padding_mask' must both have the shape [batch, length]. "
            f"Received: {tokens.shape} and {is_prompt.shape}"
        )
    if not is_prompt[:, :1].all() or np.any(np.diff(is_prompt) > 0):
        raise ValueError("Each prompt needs at least one token, with any padding at its end.")
    return dict(zip(names, map(tf.constant, (tokens, is_prompt)), strict=True))
