"""Chooses the layers to quantize inside a layer that stays whole."""

import collections
from typing import Any

import keras
import tensorflow as tf

from keras_qdq._catalog.cells import is_cell
from keras_qdq._catalog.registry import row_of
from keras_qdq._internals import keras_api
from keras_qdq._rewrite.origin import CallOrigin, Rules
from keras_qdq._rewrite.rehearsal import rehearse
from keras_qdq._schemes import Scheme
from keras_qdq.layers._block import Inner
from keras_qdq.layers._planning import NO_KERNELS, has_kernels


def inner_layers(
    block: keras.Layer, args: Any, kwargs: Any, origin: CallOrigin, rules: Rules
) -> tuple[Inner, ...]:
    """Returns the layers with a kernel or a table that `block` calls.

    Layers whose weights `block` only reads, without calling them, are left out.
    """
    numbers = {id(part): number for number, part in enumerate(keras_api.with_sublayers(block))}
    found: dict[keras.Layer, Inner] = {}
    for layer, own in rules.inside(origin, block):
        if own.scheme.weights and (scheme := _scheme_for(layer, own.scheme)):
            found.setdefault(layer, Inner(numbers[id(layer)], own.path, scheme))
    uses = _Uses()
    with keras_api.calling_through(uses.call, list(found)):
        if not (found and rehearse(block, args, kwargs)):
            return tuple(found.values())
    called = [layer for layer in found if layer in uses.own_reads]
    return tuple(found[layer]._replace(is_also_read=uses.is_also_read(layer)) for layer in called)


class _Uses:
    """Counts, in a rehearsal's graph, the ops that read each layer's matrices."""

    def __init__(self) -> None:
        self.own_reads: collections.Counter[keras.Layer] = collections.Counter()
        self._handles: dict[keras.Layer, list[tf.Tensor]] = {}

    def call(self, layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
        capture = tf.compat.v1.get_default_graph().capture
        matrices = [w for w in layer.weights if len(w.shape) > 1 and w.name not in NO_KERNELS]
        self._handles[layer] = [capture(weight.value.handle) for weight in matrices]
        before = self._reads(layer)
        outputs = type(layer).call(layer, *args, **kwargs)
        self.own_reads[layer] += self._reads(layer) - before
        return outputs

    def is_also_read(self, layer: keras.Layer) -> bool:
        return self._reads(layer) > self.own_reads[layer]

    def _reads(self, layer: keras.Layer) -> int:
        return sum(len(handle.consumers()) for handle in self._handles[layer])


def _scheme_for(layer: keras.Layer, scheme: Scheme) -> Scheme | None:
    row = row_of(layer)
    if not layer.built or not keras_api.own_weights(layer):
        return None
    if row and row.view:
        return scheme if row.view.has_kernel() else None
    is_leaf = not (keras_api.sublayers(layer) or is_cell(layer))
    return Scheme(scheme.weights) if is_leaf and has_kernels(layer) else None
