"""Pairing the weights of two forms of one model, each of them float or quantized.

`quantize_model` labels each weight with its index in the source model. Other models, such as those
built by hand, are compared layer by layer.
"""

import difflib
import re
from collections.abc import Iterator
from typing import TypeAlias

import keras

from keras_qdq._catalog.tables import Weight
from keras_qdq._internals import keras_api
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._quantizer import Quantizer
from keras_qdq.layers._recurrence import Recurrence

Pair: TypeAlias = tuple[keras.Variable, keras.Variable]


def pair_weights(source: keras.Layer, destination: keras.Layer) -> list[Pair]:
    """Returns (source, destination) pairs of weights. Raises a ValueError if the models differ."""
    if _is_flat(source) and _is_flat(destination):
        pairs = _flat_with_flat(source, destination)
    elif _is_flat(source):
        pairs = _flat_with_float(source, destination)
    elif _is_flat(destination):
        pairs = [(old, new) for new, old in _flat_with_float(destination, source)]
    else:
        pairs = list(_layer_by_layer(source, destination))
    for old, new in pairs:
        if old.shape != new.shape:
            reason = f"{old.path!r} has shape {old.shape}, and {new.path!r} has {new.shape}"
            raise _mismatch(source, destination, reason)
    return pairs


def _mismatch(first: keras.Layer, second: keras.Layer, reason: str) -> ValueError:
    return ValueError(
        f"{first.name!r} and {second.name!r} are not forms of one model: {reason}. Pass the model "
        "that `quantize_model` was given, or one that is built in the same way."
    )


def _wrappers(model: keras.Layer) -> list[Quantized]:
    layers = keras_api.sublayers(model, recursive=False)
    in_loops = [w for x in layers if isinstance(x, Recurrence) for w in _wrappers(x.body)]
    return [x for x in layers if isinstance(x, Quantized)] + in_loops


def _is_flat(model: keras.Layer) -> bool:
    """Whether `model` came from `quantize_model`, or is a cut of such a model."""
    return any(wrapper.placement.path for wrapper in _wrappers(model))


def _labels(flat: keras.Model) -> list[tuple[int, keras.Variable]]:
    """Returns each weight with its index in the source model. Format version 1 has no indices."""
    labels = [
        (index, weight)
        for w in _wrappers(flat)
        for index, weight in zip(w.placement.source_weights, w.float_weights(), strict=False)
        if index is not None
    ]
    labelled = {id(weight) for _, weight in labels}
    for weight in _float_weights(flat) if labels else ():
        if id(weight) not in labelled:
            raise ValueError(
                f"Model {flat.name!r} gained the weight {weight.path!r} after it was quantized. "
                "Pass the model that `quantize_model` returned."
            )
    return labels


def _source_count(flat: keras.Model) -> int:
    return max(wrapper.placement.source_count for wrapper in _wrappers(flat))


def _flat_with_flat(source: keras.Model, destination: keras.Model) -> list[Pair]:
    if not _float_weights(source) and not _float_weights(destination):
        return []
    known, wanted = dict(_labels(source)), _labels(destination)
    if not (known and wanted):
        raise ValueError(
            "One of these models has format version 1, which does not say where its weights came "
            "from. Copy the weights to the float model first, and from there to the destination."
        )
    if _source_count(source) != _source_count(destination):
        raise _mismatch(source, destination, "they differ in their number of weights")
    return [(known[index], weight) for index, weight in wanted if index in known]


def _flat_with_float(flat: keras.Model, other: keras.Layer) -> list[Pair]:
    """Pairs the weights of a quantized model with those of the float model in or as `other`."""
    candidates = [other, *(x for x in keras_api.sublayers(other) if isinstance(x, keras.Model))]
    labels = _labels(flat)
    for model in sorted(candidates, key=lambda model: model.name != flat.name):
        if not labels and (pairs := _by_path(flat, model)) is not None:
            return pairs
        if labels and len(weights := model.weights) == _source_count(flat):
            pairs = [(weight, weights[index]) for index, weight in labels]
            if all(ours.shape == theirs.shape for ours, theirs in pairs):
                return pairs
    what = "number or shape" if labels else "shape, or their layers in name"
    raise _mismatch(flat, other, f"their weights differ in {what}")


def _by_path(flat: keras.Model, model: keras.Layer) -> list[Pair] | None:
    """Pairs weights for format version 1: by layer path, and within a layer by name and shape."""
    by_path = {"/".join(names): layer for names, layer in keras_api.walk(model)}
    pairs: list[Pair] = []
    for wrapper in _wrappers(flat):
        for part in filter(_float_weights, keras_api.sublayers(wrapper, recursive=False)):
            path = wrapper.source_path()
            if part is wrapper.batch_norm:  # Take the closest path that ends in its name.
                namesakes = [p for p in by_path if p.rpartition("/")[2] == part.name]
                (path,) = difflib.get_close_matches(path, namesakes, 1, 0) or ["?"]
            # A part of an expanded layer, such as `depthwise`, has weights of the layer around it.
            parent, _, step = path.rpartition("/")
            has_parent = parent or isinstance(part, Weight)
            owner = by_path.get(path) or (by_path.get(parent) if has_parent else None)
            free = list(owner.weights) if owner else []
            for weight in part.weights:
                alike = [n for n, other in enumerate(free) if other.shape == weight.shape]
                if not alike:
                    return None
                names = (step, f"{step}_{weight.name}", weight.name)
                best = next((n for name in names for n in alike if free[n].name == name), alike[0])
                pairs.append((weight, free.pop(best)))
    return pairs


def _layer_by_layer(source: keras.Layer, destination: keras.Layer) -> Iterator[Pair]:
    source, destination = (
        x.layer if isinstance(x, Quantized) else x for x in (source, destination)
    )
    own = [keras_api.own_weights(layer) for layer in (source, destination)]
    inner = [
        [x for x in keras_api.sublayers(layer, recursive=False) if _float_weights(x)]
        for layer in (source, destination)
    ]
    if len(own[0]) != len(own[1]) or len(inner[0]) != len(inner[1]):
        raise _mismatch(source, destination, "they differ in their number of layers or weights")
    names = [sorted(map(_name, layers)) for layers in inner]
    if names[0] == names[1] and not any(re.search(r"_\d+$", name) for name in names[0]):
        inner = [sorted(layers, key=_name) for layers in inner]
    yield from zip(*own, strict=True)
    for pair in zip(*inner, strict=True):
        yield from pair_weights(*pair)


def _name(layer: keras.Layer) -> str:
    return str(layer.layer.name if isinstance(layer, Quantized) else layer.name)


def _float_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Returns a layer's weights, without ranges, flags, and constants from a layer's code."""
    if isinstance(layer, Quantizer) or _is_constant(layer):
        return []
    own = [] if isinstance(layer, Quantized) else keras_api.own_weights(layer)
    return own + [w for x in keras_api.sublayers(layer, recursive=False) for w in _float_weights(x)]


def _is_constant(layer: keras.Layer) -> bool:
    return isinstance(layer, Weight) and layer.name == "constant"
