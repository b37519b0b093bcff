"""`quantize_model` and `set_target`."""

import dataclasses
import gc
import warnings
from collections.abc import Iterable
from typing import Any

import keras

from keras_qdq._rewrite.quantize import rewrite
from keras_qdq._schemes import NAMED_SCHEMES, Rule, Scheme, check_choice, stored_activations
from keras_qdq._targeting import checks
from keras_qdq._targeting.trial import try_export
from keras_qdq._targets import NAMES, get_target
from keras_qdq.layers._control import target_holders


def quantize_model(
    model: keras.Model,
    scheme: Scheme | str = "int8",
    *,
    rules: Iterable[Rule] = (),
    sample_input: Any = None,
    target: str | None = None,
) -> keras.Model:
    """Returns a model that trains with, and predicts by, the arithmetic of an integer device.

    The result is a new, flat Functional model with copies of the weights, and with the same
    inputs and outputs. `model` is left as it was. Compile the result before you train it.

    Args:
        model: A built Sequential, Functional or subclassed model.
        scheme: A `Scheme`, or one of `"int8"`, `"int8-symmetric"`, `"int8-per-tensor"`, `"w4a8"`,
            `"w8a16"`, `"w4a4"`, `"weights-int8"`, `"weights-int4"`, `"weights-int4-g32"`,
            `"dynamic-int8"` and `"dynamic-int4-g32"`.
        rules: `Rule`s that give some layers another scheme. The first match wins.
        sample_input: A batch of inputs, on which the result is checked against `model`. A
            subclassed model needs it, and gets its input shapes from it.
        target: Where the model will run: `"micro"`, `"ethos-u"`, `"litert"`, `"onnxruntime"` or
            `"tensorrt"`. See `set_target`.

    Raises:
        ValueError: If the target can't run a layer.

    Example:

    >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, name="head")])
    >>> q = quantize_model(model, "w4a8", rules=[Rule("head", "int8")], target="micro")
    """
    check_choice("target", target, (None, *NAMES))
    scheme, rules = as_target_has_them(scheme, rules, target)
    quantized = rewrite(model, scheme, rules, sample_input, get_target(target) if target else None)
    if target:
        _aim(quantized, target)
    return quantized


def as_target_has_them(scheme: Any, rules: Any, target: str | None) -> tuple[Any, Any]:
    """Named schemes lose their zero points where the target has none."""
    if not target or get_target(target).zero_point_bits:
        return scheme, rules
    return _symmetric(scheme), [
        Rule(rule.match, _symmetric(rule.scheme)) if isinstance(rule, Rule) else rule
        for rule in ([rules] if isinstance(rules, Rule) else rules)
    ]


def set_target(model: keras.Model, target: str | None) -> None:
    """Says where a quantized model will run. It is saved with the model, and `export` follows it.

    From now on `predict`, `evaluate` and any call with `training=False` compute the integers of
    that runtime, bit for bit. (`"tensorrt"` only constrains the formats.) Training is as before.
    A `tf.function` of your own has to be traced anew.

    It warns of layers that may still differ, such as those in float.

    Args:
        model: A Functional or Sequential model with quantizers.
        target: As in `quantize_model`, or `None` for none.

    Raises:
        ValueError: If the target can't run a layer. The model is then left as it was.

    Example:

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
            f"Model {model.name!r} is subclassed or not built, so its layers can't find the grids "
            "of their inputs. Build it from `keras.Input`, or give the target to the quantized "
            "model inside it."
        )
    _aim(model, target)
    _forget_traces(model)


def _aim(model: keras.Model, name: str | None) -> None:
    holders = target_holders(model)
    before = [holder.target_name for holder in holders]
    try:
        for holder in holders:
            holder.target_name = name
        if name:
            target = get_target(name)
            inexact = checks.check_model(model, target)
            notes = [checks.describe_inexact(inexact, target), try_export(model, target)]
            for note in filter(None, notes):
                warnings.warn(note, stacklevel=3)
    except BaseException:
        for holder, old in zip(holders, before, strict=True):
            holder.target_name = old
        raise


def _forget_traces(model: keras.Model) -> None:
    """In each model that shares its layers. A layer does not know which ones hold it."""
    holders = set(target_holders(model))
    for other in [found for found in gc.get_objects() if issubclass(type(found), keras.Model)]:
        traces = (getattr(other, name, None) for name in ("predict_function", "test_function"))
        if any(traces) and holders.intersection(target_holders(other)):
            other.predict_function = other.test_function = None


def _symmetric(scheme: Any) -> Any:
    """A named scheme without zero points. Any other says exactly what it wants."""
    named = NAMED_SCHEMES.get(scheme) if isinstance(scheme, str) else None
    if named is None or (spec := stored_activations(named)) is None:
        return scheme
    return Scheme(named.weights, dataclasses.replace(spec, symmetric=True))
