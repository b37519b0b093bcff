"""`copy_weights`: between a float model and its quantized forms."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_qdq._catalog.tables import TiedWeight
from keras_qdq._internals import keras_api
from keras_qdq._model.pairing import Pair, pair_weights
from keras_qdq._schemes import check_flags
from keras_qdq.layers import _float_weights
from keras_qdq.layers._control import fit_weight_ranges, layers_of
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._quantizer import Quantizer
from keras_qdq.layers._steps import OperationStep
from keras_qdq.layers._weight_quantizer import WeightQuantizer


def copy_weights(source: keras.Layer, destination: keras.Layer, *, rounded: bool = False) -> None:
    """Copies the weights between two forms of one model, each of them float or quantized.

    This also works through layers that `quantize_model` has expanded or fused, and after loading.
    The float model is the one that was quantized, one that is built in the same way, or a model
    that holds either. Layer names do not matter, except for a file of format version 1.

    Between two quantized models, each range that has the same bit width in both is copied too. If
    the two differ in their layers or quantizers, ranges are matched by layer name. Learned weight
    ranges of another format are fitted anew. Calibrate or train to get the remaining ranges.

    Args:
        source: The model to read.
        destination: The model to write.
        rounded: Whether to copy the kernels as the quantized source rounds them, instead of the
            float kernels that it trains. LoRA factors are merged into the kernels. Biases and batch
            norms stay float.

    Raises:
        TypeError: If `source` or `destination` is not a Keras 3 model or layer.
        ValueError: If the models do not match, in which case the message says how and nothing
            changes. Also if a model is not built, or if `rounded=True` gets a float source.

    Examples:
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
        >>> q = qdq.quantize_model(model, "weights-int8")
        >>> copy_weights(q, model, rounded=True)
        >>> x = np.ones((1, 4), "float32")
        >>> bool(np.allclose(model(x), q(x)))
        True
    """
    check_flags(rounded=rounded)
    for name, model in (("source", source), ("destination", destination)):
        if not isinstance(model, keras.Layer):
            raise TypeError(f"`{name}` must be a Keras 3 model or layer. Received: {model!r}")
        if not model.built:
            raise ValueError(f"`{name}` is not built, so it has no weights. Call it on a batch.")
    if rounded and not layers_of(source, Quantized):
        raise ValueError(
            f"`rounded=True` needs a quantized source, and {source.name!r} is float. "
            "The order is copy_weights(source, destination)."
        )
    pairs = pair_weights(source, destination)
    replaced = _rounded_kernels(source) if rounded else {}
    for old, new in pairs:
        new.assign(replaced.get(id(old), old))
    for layer in layers_of(destination, keras.layers.Normalization):
        layer.finalize_state()
    _copy_history(source, destination, pairs, rounded)
    fit_weight_ranges(destination)
    _copy_ranges(source, destination)


def _copy_history(
    source: keras.Layer, destination: keras.Layer, pairs: list[Pair], rounded: bool
) -> None:
    """Copies the source's records: how far rounding moved its weights, and if they have trained."""
    known = () if rounded else _float_weights.shifts_of(source)
    shifts = {id(weight): shift for _, weight, shift in known}
    _float_weights.forget_shifts(destination)
    floats = {id(new): new.numpy() - shifts[id(old)] for old, new in pairs if id(old) in shifts}
    _float_weights.note_shifts(destination, floats)
    if not _float_weights.has_trained(source):
        _float_weights.note_untrained(destination)


def _rounded_kernels(model: keras.Layer) -> dict[int, Any]:
    """Returns the rounded value of each kernel, by the id of its variable.

    If layers round a shared weight in different ways, the first layer wins.
    """
    rounded: dict[int, Any] = {}
    wrappers = [wrapper for wrapper in layers_of(model, Quantized) if wrapper.weight_quantizers]
    switches = [(q.enabled, 1.0) for wrapper in wrappers for q in wrapper.weight_quantizers]
    with keras_api.Substituting(switches):
        for wrapper in reversed(wrappers):
            if not isinstance(wrapper.layer, TiedWeight):
                rounded |= {id(weight): value for weight, value in _rounded_in(wrapper, rounded)}
        others = [
            wrapper.source_path()
            for wrapper in wrappers
            if wrapper.placement.tied or isinstance(wrapper.layer, TiedWeight)
            if not all(
                np.allclose(value, rounded.get(id(weight), weight), 1e-5, 0)
                for weight, value in _rounded_in(wrapper, rounded)
            )
        ]
    if others:
        warnings.warn(
            f"These layers share a weight with an earlier layer, and round it in another way: "
            f"{others}. The copy has the earlier layer's values, so its outputs differ.",
            stacklevel=3,
        )
    return rounded


def _rounded_in(wrapper: Quantized, known: dict[int, Any]) -> Iterator[tuple[keras.Variable, Any]]:
    if isinstance(step := wrapper.step(), OperationStep):
        for quantizer, slot in step.slots():
            yield from slot.assignments(quantizer.apply(slot.value()).y)
        return
    variable = step.view.kernel_variable()
    yield variable, step.view.put_back(step.rounded_kernel()[0], known.get(id(variable), variable))
    yield from ((b, np.zeros(b.shape, b.dtype)) for b in keras_api.lora_weights(wrapper.layer)[2:])


def _copy_ranges(source: keras.Layer, destination: keras.Layer) -> None:
    for original, quantizer in _pair_quantizers(source, destination):
        if not (hasattr(original, "bounds") and _has_use_for_range(quantizer, original)):
            continue
        is_learned = quantizer.learn_range or original.learn_range
        if isinstance(quantizer, WeightQuantizer) and not is_learned:
            quantizer.hold(original.bounds)
        elif hasattr(quantizer, "bounds") and quantizer.bounds.shape == original.bounds.shape:
            quantizer.bounds.assign(original.bounds)
            if isinstance(quantizer, FakeQuant) and isinstance(original, FakeQuant):
                quantizer.history.assign(original.history)


def _has_use_for_range(quantizer: Quantizer, original: Quantizer) -> bool:
    if not (isinstance(quantizer, FakeQuant) and isinstance(original, FakeQuant)):
        return original.asked_format == quantizer.asked_format
    ours, theirs = quantizer.asked_format, original.asked_format
    is_alike = (ours.element.num_bits, ours.axis) == (theirs.element.num_bits, theirs.axis)
    return is_alike and quantizer.observes and bool(np.any(original.bounds))


class _Place(NamedTuple):
    names: tuple[str, ...]
    kinds: tuple[type, ...]
    quantizer: Quantizer


def _pair_quantizers(
    source: keras.Layer, destination: keras.Layer
) -> list[tuple[Quantizer, Quantizer]]:
    """Pairs the quantizers of two models by name.

    They are paired by position if the models differ in names alone, as Keras's automatic names do.
    """
    old, new = _places(source), _places(destination)
    known = {place.names: place.quantizer for place in old}
    is_renamed = known.keys() != {place.names for place in new}
    if is_renamed and [place.kinds for place in old] == [place.kinds for place in new]:
        return [(a.quantizer, b.quantizer) for a, b in zip(old, new, strict=True)]
    return [(known[place.names], place.quantizer) for place in new if place.names in known]


def _places(model: keras.Layer) -> list[_Place]:
    owners = {
        quantizer: ((wrapper.source_path(), wrapper.name), (type(wrapper.layer),))
        for wrapper in layers_of(model, Quantized)
        for quantizer in keras_api.sublayers(wrapper, recursive=False)
    }
    places = []
    for quantizer in layers_of(model, Quantizer):
        names, kinds = owners.get(quantizer, ((), ()))
        places.append(_Place((*names, quantizer.name), (*kinds, type(quantizer)), quantizer))
    return places
