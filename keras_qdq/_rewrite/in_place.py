"""Choosing what to quantize inside a layer that stays whole."""

from typing import Any

import keras

from keras_qdq._catalog.registry import expansion_of, row_of
from keras_qdq._internals import keras_api
from keras_qdq._rewrite.origin import Origin, Rules
from keras_qdq._rewrite.rehearsal import rehearse
from keras_qdq._schemes import Scheme
from keras_qdq.layers._block import Inner


def inner_layers(
    block: keras.Layer, args: Any, kwargs: Any, origin: Origin, rules: Rules
) -> tuple[Inner, ...]:
    """Those with a kernel or a table that `block` calls. It may only read the weights of others."""
    numbers = {id(part): number for number, part in enumerate(keras_api.with_sublayers(block))}
    found: dict[keras.Layer, Inner] = {}
    for layer, own in rules.inside(origin, block):
        if own.scheme.weights and (scheme := _scheme_for(layer, own.scheme)):
            found.setdefault(layer, Inner(numbers[id(layer)], own.path, scheme))
    with keras_api.noting_calls(list(found)) as called:
        has_run = found and rehearse(block, args, kwargs)
    return tuple(inner for layer, inner in found.items() if layer in called or not has_run)


def _scheme_for(layer: keras.Layer, scheme: Scheme) -> Scheme | None:
    row = row_of(layer)
    if not layer.built or not keras_api.own_weights(layer):
        return None
    if row and row.view:
        return scheme if row.view.has_kernel() else None
    has_kernels = (expansion := expansion_of(layer)) and expansion.holds_kernels
    return Scheme(scheme.weights) if has_kernels or (row and row.reads_ids) else None
