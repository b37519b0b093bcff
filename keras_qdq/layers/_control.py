"""Finding the quantizers of a model at any depth, and switching them, in traced functions too."""

import math
import warnings
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._catalog import registry
from keras_qdq._catalog.rows import COMPUTES, INERT, Row
from keras_qdq._internals import keras_api
from keras_qdq._progress import weights_progress
from keras_qdq._schemes import check_flags
from keras_qdq.layers._activation_quantizer import warn_of_idle_ranges
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._quantizer import Quantizer
from keras_qdq.layers._recurrence import Recurrence

_Layer = TypeVar("_Layer")


def layers_of(model: Any, cls: type[_Layer]) -> list[_Layer]:
    """Returns all layers of class `cls` in `model`, itself included, in order of definition."""
    if not isinstance(model, keras.Layer):
        raise TypeError(f"`model` must be a Keras 3 model or layer. Received: model={model!r}")
    found: dict[int, Any] = {}
    pending = [model]
    while pending:
        layer = pending.pop()
        if id(layer) not in found:
            found[id(layer)] = layer
            pending += reversed(keras_api.sublayers(layer, recursive=False))
    return [layer for layer in found.values() if isinstance(layer, cls)]


def effective_row(layer: keras.Operation) -> Row:
    """Returns the traits (`Row`) of whatever makes the output of `layer`, wrapped or not."""
    if isinstance(layer, Quantized):
        return layer.last_stage().plan.row
    return INERT if isinstance(layer, FakeQuant) else registry.row_of(layer) or COMPUTES


def target_holders(model: Any) -> list[Quantized | FakeQuant]:
    """Returns the layers that save a target: all wrappers, and the quantizers outside them."""
    wrappers = layers_of(model, Quantized)
    inner = {id(q) for wrapper in wrappers for q in getattr(wrapper, "output_quantizers", ())}
    return [*wrappers, *(q for q in layers_of(model, FakeQuant) if id(q) not in inner)]


def stateful_layers(model: Any) -> list[keras.layers.RNN | Recurrence]:
    found = [*layers_of(model, keras.layers.RNN), *layers_of(model, Recurrence)]
    return [layer for layer in found if layer.stateful]


def reset_states(model: keras.Layer) -> None:
    """Clears the state of every stateful recurrent layer in `model`, quantized or not.

    Args:
        model: A Keras model or layer.

    Raises:
        TypeError: If `model` is not a Keras 3 model or layer.

    Examples:
        >>> layers = [keras.Input((5, 3), batch_size=1), keras.layers.GRU(2, stateful=True)]
        >>> model, x = keras.Sequential(layers), np.ones((1, 5, 3), "float32")
        >>> first = model(x)
        >>> reset_states(model)
        >>> bool(np.array_equal(model(x), first))
        True
    """
    for layer in stateful_layers(model):
        layer.reset_state()


def quantizers_of(model: Any) -> list[Quantizer]:
    if quantizers := layers_of(model, Quantizer):
        return quantizers
    if layers_of(model, Quantized) and model.built:
        raise ValueError(
            f"Model {model.name!r} has no quantizers, since all of its layers stay in float. See "
            "the warning of `quantize_model`, and its scheme and rules."
        )
    raise ValueError(
        f"Model {model.name!r} has no quantizers. Pass the model that `quantize_model` returned, "
        "or a built one with FakeQuant or Quantized layers."
    )


def unranged_quantizers(model: Any) -> list[FakeQuant]:
    """Returns the quantizers that ought to round, but can't because they have seen no data."""
    blank = (q for q in layers_of(model, FakeQuant) if not (q.is_bypassed or q.has_range()))
    return [quantizer for quantizer in blank if np.asarray(quantizer.enabled)]


def are_all_rounding(model: Any) -> tf.Tensor:
    """Returns whether every quantizer is switched on and has a range, as a traceable tensor."""
    quantizers = [quantizer for quantizer in layers_of(model, Quantizer) if quantizer.built]
    ranged = [q for q in quantizers if isinstance(q, FakeQuant) and not q.is_bypassed]
    groups = {id(q.sharing.group): q.sharing.group for q in ranged if q.axis is None}.values()
    observed = [group for group in groups if not any(q.has_unit_range for q in group)]
    read = tf.convert_to_tensor
    switches = tf.stack([read(1.0), *(read(quantizer.enabled) for quantizer in quantizers)])
    bounds = tf.stack([tf.ones(2), *(read(q.bounds) for group in observed for q in group)])
    numbers = np.repeat(np.arange(len(observed) + 1), [1, *map(len, observed)])
    sizes = tf.math.segment_max(tf.reduce_max(tf.abs(bounds), 1), numbers)
    return tf.reduce_all(tf.concat([switches, sizes], 0) > 0)


def fit_weight_ranges(model: keras.Layer) -> None:
    """Fits each stored weight range anew to the current weights."""
    wrappers = [wrapper for wrapper in layers_of(model, Quantized) if wrapper.built]
    wrappers = [w for w in wrappers if any(q.stores_range for q in w.weight_quantizers)]
    total = sum(math.prod(q.weight_shape) for w in wrappers for q in w.weight_quantizers)
    with weights_progress("Fitting the weights' ranges", total) as advance:
        for wrapper in wrappers:
            for quantizer, weight in wrapper.step().weights_to_round():
                quantizer.fit_range(weight)
                advance(math.prod(weight.shape))


def freeze_ranges(model: keras.Layer) -> None:
    """Stops all observed and learned ranges from moving. The weights go on training.

    This takes effect in functions that are already traced. It warns of ranges that have seen no
    data, since those would never round. A weight range that is not learned still follows its
    weights.

    Args:
        model: A quantized model or layer.

    Raises:
        TypeError: If `model` is not a Keras 3 model or layer.
        ValueError: If `model` has no quantizers.

    Examples:
        >>> layer = qdq.layers.FakeQuant(initial_range=(-1.0, 1.0))
        >>> freeze_ranges(layer)
        >>> layer.frozen
        True
    """
    for quantizer in quantizers_of(model):
        quantizer.live.assign(0)
    if idle := [q.path or q.name for q in layers_of(model, FakeQuant) if not q.has_range()]:
        warn_of_idle_ranges(idle)


def unfreeze_ranges(model: keras.Layer) -> None:
    """Lets all observed and learned ranges move again, after `freeze_ranges`.

    Args:
        model: A quantized model or layer.

    Raises:
        TypeError: If `model` is not a Keras 3 model or layer.
        ValueError: If `model` has no quantizers.

    Examples:
        >>> layer = qdq.layers.FakeQuant(initial_range=(-1.0, 1.0))
        >>> freeze_ranges(layer)
        >>> unfreeze_ranges(layer)
        >>> layer.frozen
        False
    """
    for quantizer in quantizers_of(model):
        quantizer.unfreeze()


def set_quantization(model: keras.Layer, enabled: bool) -> None:
    """Switches rounding on or off. While it is off, the model computes in float.

    Training observes the ranges either way. The switch takes effect in functions that are already
    traced.

    Args:
        model: A quantized model or layer.
        enabled: Whether to round weights and activations.

    Raises:
        TypeError: If `model` is not a Keras 3 model or layer.
        ValueError: If `model` has no quantizers, or `enabled` is not a bool.

    Examples:
        >>> layer = qdq.layers.FakeQuant(num_bits=2, initial_range=(0.0, 3.0))
        >>> set_quantization(layer, False)
        >>> layer(np.float32([1.25])).numpy().tolist()
        [1.25]
    """
    check_flags(enabled=enabled)
    for quantizer in quantizers_of(model):
        quantizer.enabled.assign(float(enabled))


def freeze_batch_norm(model: keras.Layer) -> None:
    """Makes batch norm use its moving statistics in training too, and stop updating them.

    Gamma and beta go on training. This reaches the batch norms that `quantize_model` or `Quantized`
    has wrapped, and warns of any other trainable batch norm.

    Args:
        model: A quantized model or layer.

    Raises:
        TypeError: If `model` is not a Keras 3 model or layer.
        ValueError: If `model` has no quantizers.

    Examples:
        >>> layers = [keras.Input((4,)), keras.layers.Dense(2), keras.layers.BatchNormalization()]
        >>> q = qdq.quantize_model(keras.Sequential(layers))
        >>> freeze_batch_norm(q)
    """
    quantizers_of(model)
    wrappers = [wrapper for wrapper in layers_of(model, Quantized) if wrapper.norm() is not None]
    for wrapper in wrappers:
        wrapper.statistics_live.assign(0)
    reached = {id(wrapper.norm()) for wrapper in wrappers}
    norms = layers_of(model, keras.layers.BatchNormalization)
    if missed := [norm.name for norm in norms if norm.trainable and id(norm) not in reached]:
        warnings.warn(
            f"These batch norms are not frozen, because no Quantized wraps them: {missed}. "
            "Wrap each, or set its `trainable` to False and compile again.",
            stacklevel=2,
        )
