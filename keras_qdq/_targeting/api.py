"""`quantize_model` and `set_target`."""

import warnings
from collections.abc import Iterable
from typing import Any

import keras

from keras_qdq._export import checks
from keras_qdq._model.migration.old_graphs import check_takes_target
from keras_qdq._rewrite.quantize import rewrite
from keras_qdq._schemes import Rule, Scheme, check_choice
from keras_qdq._targets import NAMES, assuming_target, get_target
from keras_qdq.layers._control import layers_of, target_holders
from keras_qdq.layers._enclosing import known_models
from keras_qdq.layers._precision import limit_mixed_precision
from keras_qdq.layers._quantizer import Quantizer


def quantize_model(
    model: keras.Model,
    scheme: Scheme | str = "int8",
    *,
    rules: Iterable[Rule] = (),
    sample_input: Any = None,
    target: str | None = None,
) -> keras.Model:
    """Returns a quantized copy of a model, which trains and predicts as an integer device computes.

    The result is a new, flat Functional model with copies of the weights, and with the same
    inputs and outputs. `model` is left as it was. Compile the result before you train it.

    Args:
        model: A built Sequential, Functional or subclassed model.
        scheme: A `Scheme`, or one of `"int8"`, `"int8-symmetric"`, `"int8-per-tensor"`, `"w4a8"`,
            `"w8a16"`, `"w4a4"`, `"weights-int8"`, `"weights-int4"`, `"weights-int4-g32"`,
            `"dynamic-int8"` and `"dynamic-int4-g32"`.
        rules: `Rule`s that give some layers another scheme. The first match wins.
        sample_input: A batch of inputs, used to check that the result without rounding matches
            `model`. It is required for a subclassed model, whose input shapes come from it.
        target: Where the model will run: `"c"`, `"micro"`, `"ethos-u"`, `"litert"`,
            `"litert-arm64"`, `"onnxruntime"`, `"onnxruntime-arm64"` or `"tensorrt"`. See
            `set_target`.

    Returns:
        The quantized model, not yet compiled.

    Raises:
        TypeError: If `model` is not a Keras 3 model, or an entry of `rules` is not a `Rule`.
        ValueError: If `model` is not built or is already quantized, if a subclassed model has no
            `sample_input`, if a rule matches no layer, if the result does not match `model` on
            `sample_input`, or if the target can't run a layer.

    Examples:
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, name="head")])
        >>> q = quantize_model(model, "w4a8", rules=[Rule("head", "int8")], target="micro")
    """
    check_choice("target", target, (None, *NAMES))
    quantized = rewrite(model, scheme, rules, sample_input)
    if target:
        _apply_target(quantized, target)
    return quantized


def set_target(model: keras.Model, target: str | None) -> None:
    """Sets the runtime that a quantized model will run on, changing the model in place.

    The target is saved with the model, and `export` follows it. The model becomes the same as one
    from `quantize_model(target=...)`, since a target changes only formats and arithmetic, and no
    layer, weight or range.

    Afterwards, `predict`, `evaluate` and any call with `training=False` compute the same integers
    as that runtime, bit for bit. (`"tensorrt"` only sets the formats.) If you call the model in
    your own `tf.function`, trace that function again.

    A warning lists the layers whose results may still differ from the runtime's, such as layers
    that stay in float.

    Args:
        model: A Functional or Sequential model with quantizers.
        target: One of the targets listed in `quantize_model`, or `None` to remove the target.

    Raises:
        TypeError: If `model` is not a Keras model.
        ValueError: If `model` has no quantizers, is subclassed or is not built, or if the target
            can't run a layer. The model is then left as it was.

    Examples:
        >>> layers = [keras.Input((4,)), qdq.layers.FakeQuant()]
        >>> model = keras.Sequential([*layers, qdq.layers.Quantized(keras.layers.Dense(2))])
        >>> set_target(model, "micro")
    """
    check_choice("target", target, (None, *NAMES))
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a keras.Model. Received: model={model!r}")
    if not target_holders(model):
        raise ValueError(
            f"Model {model.name!r} has no quantizers. For a float model, call "
            "`quantize_model(model, target=...)`."
        )
    if target and not hasattr(model, "inputs"):
        raise ValueError(
            f"Model {model.name!r} is subclassed or not built, so its layers can't find the scales "
            "of their inputs. Build it from `keras.Input`, or give the target to the quantized "
            "model inside it."
        )
    if target:
        check_takes_target(model)
    _apply_target(model, target)
    _forget_traces(model)


def _apply_target(model: keras.Model, name: str | None) -> None:
    holders = [*target_holders(model), *layers_of(model, Quantizer)]
    before = [holder.target_name for holder in holders]
    try:
        for holder in holders:
            holder.target_name = name
        limit_mixed_precision(layers_of(model, keras.Layer), to_training=bool(name))
        if name:
            target = get_target(name)
            inexact = checks.check_model(model, target)
            with assuming_target(name):  # A model may have no layer that holds a target.
                notes = [inexact, checks.check_ops(model, target)]
            for note in filter(None, notes):
                warnings.warn(note, stacklevel=3)
    except BaseException:
        for holder, old in zip(holders, before, strict=True):
            holder.target_name = old
        limit_mixed_precision(layers_of(model, keras.Layer), to_training=any(before))
        raise


def _forget_traces(model: keras.Model) -> None:
    """Drops the traced functions of each model that has run one of the layers of `model`."""
    holders = set(target_holders(model))
    for other in known_models():
        if holders.intersection(target_holders(other)):
            other.train_function = other.test_function = other.predict_function = None
            vars(other).pop("generate_function", None)
