"""Checks the source model, runs the three stages of the rewrite, and checks the result."""

import contextlib
import statistics
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_qdq._internals import keras_api
from keras_qdq._model import own_steps
from keras_qdq._model.migration.loading import source_addresses
from keras_qdq._model.model import QuantizedModel
from keras_qdq._rewrite.assemble import assemble, copy_inputs
from keras_qdq._rewrite.flatten import flatten
from keras_qdq._rewrite.fusion import fuse
from keras_qdq._rewrite.origin import Rules
from keras_qdq._schemes import Rule, Scheme, get_scheme
from keras_qdq.layers._control import fit_weight_ranges, layers_of
from keras_qdq.layers._float_weights import note_untrained
from keras_qdq.layers._hook import PLAIN, using_hook
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._quantizer import Quantizer

_CHECKED_SAMPLES = 8
_FLOAT_TYPES = ("float16", "bfloat16", "float32", "float64")


def rewrite(
    model: keras.Model, scheme: Scheme | str, rules: Iterable[Rule], sample_input: Any
) -> keras.Model:
    """Returns the quantized model, without a target. Its layers are the same for all targets."""
    check_source(model)
    matcher = Rules(model, get_scheme(scheme), rules)
    sample = None if sample_input is None else _small_batch(sample_input)
    inputs = _inputs_for(model, sample)
    with warnings.catch_warnings(), _under_policy_of(model):
        warnings.simplefilter("ignore")  # Keras has already given these warnings for the source.
        flat = flatten(model, inputs, matcher)
        matcher.check_all_used()
        names = [keras_api.producer_name(y) for y in getattr(model, "outputs", [])]
        inputs, outputs = assemble(flat, fuse(flat), names)
        with _stack_for(len(flat.graph.calls)):
            quantized = QuantizedModel(inputs, outputs, name=model.name)
    keras_api.set_untracked(quantized, source_addresses=source_addresses(model))
    if steps := own_steps.find_own_steps(model):
        own_steps.give_own_steps(quantized, steps)
    fit_weight_ranges(quantized)
    note_untrained(quantized)
    if sample is not None:
        _check_against_source(quantized, model, sample)
    _warn_of_float_layers(quantized)
    if flat.notes:
        lines = "".join(f"\n  {note}" for note in flat.notes)
        warnings.warn(
            f"The quantized model can't follow the float model exactly in these places:{lines}",
            stacklevel=3,
        )
    return quantized


def check_source(model: Any) -> None:
    if any(cls.__module__.startswith("tf_keras") for cls in type(model).__mro__):
        raise TypeError(
            "This is a tf_keras (Keras 2) model, and keras_qdq needs Keras 3. Unset "
            "TF_USE_LEGACY_KERAS, build the model with `import keras`, and copy the weights over "
            "with `set_weights`."
        )
    if not isinstance(model, keras.Model):
        raise TypeError(
            "`model` must be a keras.Model. For one layer, use `keras_qdq.layers.Quantized`. "
            f"Received: model={model!r}"
        )
    if not model.built:
        raise ValueError(
            f"Model {model.name!r} is not built, so it has no weights yet. Start it with "
            "`keras.Input(shape)`, or call it once on a batch."
        )
    for layer in keras_api.sublayers(model):
        if isinstance(layer, Quantizer | Quantized) or getattr(layer, "quantization_mode", None):
            raise ValueError(
                f"Model {model.name!r} is already quantized: see its layer {layer.name!r}. "
                "Pass the float model."
            )


def _small_batch(sample_input: Any) -> Any:
    def take(value: Any) -> np.ndarray:
        array = np.asarray(value[:_CHECKED_SAMPLES]) if len(getattr(value, "shape", ())) else None
        if array is None or len(array) == 0:
            raise ValueError(
                "`sample_input` must be a batch: an array, or a list or dict of arrays, with "
                f"samples along the first axis. Received: an entry {value!r}"
            )
        return array

    return keras.tree.map_structure(take, sample_input)


def _inputs_for(model: keras.Model, sample: Any) -> Any:
    if isinstance(model, keras.Sequential) and hasattr(model, "inputs"):
        return copy_inputs(model.inputs[0] if len(model.inputs) == 1 else model.inputs)
    if hasattr(model, "inputs"):
        return copy_inputs(model.input)
    if sample is None:
        raise ValueError(
            f"Model {model.name!r} is subclassed, so it does not know its inputs. "
            "Pass a batch, as in `quantize_model(model, sample_input=x[:8])`."
        )
    inputs = []
    for path, array in keras.tree.flatten_with_path(sample):
        is_float = keras.backend.is_float_dtype(array.dtype.name)
        name = path[0] if len(path) == 1 and isinstance(path[0], str) else None
        name = name or "_".join(map(str, ("input", *path)))
        dtype = model.variable_dtype if is_float else array.dtype.name
        inputs.append(keras.Input(array.shape[1:], dtype=dtype, name=name))
    return keras.tree.pack_sequence_as(sample, inputs)


@contextlib.contextmanager
def _stack_for(depth: int) -> Iterator[None]:
    """Raises the recursion limit, since Keras recurses once per layer when it builds a model."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 3 * depth)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


@contextlib.contextmanager
def _under_policy_of(model: keras.Model) -> Iterator[None]:
    """Gives new layers the source's most common dtype policy, whatever the global policy is."""
    layers = (x for x in keras_api.with_sublayers(model) if keras_api.own_weights(x))
    names = [layer.dtype_policy.name for layer in layers] or [model.dtype_policy.name]
    floats = [name for name in names if name.removeprefix("mixed_") in _FLOAT_TYPES]
    outer = keras.config.dtype_policy()
    keras.config.set_dtype_policy(statistics.mode(floats or ["float32"]))
    try:
        yield
    finally:
        keras.config.set_dtype_policy(outer)


def _check_against_source(quantized: keras.Model, model: keras.Model, sample: Any) -> None:
    def predict(network: keras.Model) -> list[np.ndarray]:
        outputs = keras.tree.flatten(network(sample, training=False))
        return [np.asarray(y, np.float64) for y in outputs]

    def agree(ours: list[np.ndarray], theirs: list[np.ndarray]) -> bool:
        is_half = any("16" in layer.compute_dtype for layer in keras_api.sublayers(model))
        tolerance = 0.1 if is_half else 1e-3
        return all(
            a.shape == b.shape and np.allclose(a, b, 0, tolerance * _largest(b), equal_nan=True)
            for a, b in zip(ours, theirs, strict=True)
        )

    with keras.StatelessScope(), using_hook(PLAIN):  # Neither model may change.
        expected = predict(model)
        for quantizer in layers_of(quantized, Quantizer):
            quantizer.enabled.assign(0)
        is_faithful = agree(predict(quantized), expected)
        is_random = not is_faithful and not agree(predict(model), expected)
    if not (is_faithful or is_random):
        raise ValueError(
            f"The traced graph of model {model.name!r} gives other outputs than the model on "
            "`sample_input`. A custom `call` probably depends on Python state or on the batch "
            "size. Keep that layer whole with `rules=[Rule(name, None)]`."
        )


def _largest(values: np.ndarray) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=1e-6))


def _warn_of_float_layers(quantized: keras.Model) -> None:
    lines = [
        f"\n  {wrapper.placement.path}: {reason}"
        for wrapper in layers_of(quantized, Quantized)
        if (reason := wrapper.float_reason()) and not wrapper.placement.float_by_rule
    ]
    if lines:
        warnings.warn(
            f"These layers stay in float, between quantizers:{''.join(lines)}\nWrite them with "
            "keras.ops, describe them with `register_layer`, or accept this with Rule(name, None), "
            "which keeps every layer inside them in float too.",
            stacklevel=4,
        )
