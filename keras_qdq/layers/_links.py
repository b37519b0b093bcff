"""Range propagation: which quantizer's grid each symbolic tensor lies on.

Links are read from the model's graph whenever it is built, so they hold after loading and cloning
and in hand-built models, and none is ever saved.
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._internals import keras_api
from keras_qdq._schemes import QuantSpec, spec_format
from keras_qdq.layers import _table
from keras_qdq.layers._fake_quant import FakeQuant, share_grid
from keras_qdq.layers._quantizer import Quantizer
from keras_qdq.layers._table import Range
from keras_qdq.layers._weight_quantizer import WeightQuantizer

if TYPE_CHECKING:
    from keras_qdq.layers._quantized import Quantized

INHERITED = (Range.OPERANDS, Range.UNTOUCHED)

# A number this negative stands for "masked out". On the grid it becomes the lowest point, which
# is put far enough under every real score that a softmax gives it nothing.
_MASKED_OUT = -1e4
_MASK_HEADROOM = 12.0


@dataclasses.dataclass(frozen=True)
class Source:
    """The quantizer that a tensor came from."""

    quantizer: Quantizer
    weight: Callable[[], tf.Tensor] | None = None
    """Reads the weight whose range sets the grid, if the tensor is made of a weight's values."""

    def scale(self) -> tf.Tensor | None:
        if self.quantizer.axis is not None:
            return None
        if isinstance(self.quantizer, WeightQuantizer):
            assert self.weight is not None
            return self.quantizer.apply(self.weight()).scale
        return self.quantizer.grid_in_use()[0]

    def off_zero(self, x: tf.Tensor) -> tf.Tensor:
        """`x`, with a quarter step for each 0: that value lay somewhere in the first half step."""
        if (scale := self.scale()) is None:
            return x
        if isinstance(self.quantizer, FakeQuant):
            is_negative = self.quantizer.grid_in_use()[1] >= self.quantizer.format.quant_max
            scale = tf.where(is_negative, -scale, scale)
        least = tf.cast(scale / 4, x.dtype)
        return x + tf.where(tf.equal(x, 0), least, tf.zeros_like(least))


class Links:
    """What a wrapper has found in its graph, for each site. Keras does not track what is here."""

    def __init__(self) -> None:
        self.inputs: dict[int, Source | None] = {}
        """The source of the first input."""
        self.divisors: dict[int, list[Source | None]] = {}
        """For each of `Placement.divisors`, the last quantizer that it depends on."""
        self.saved_scales: dict[int, np.ndarray] = {}
        """The scale that the first input had when the weights were saved."""


class Linked:
    """A layer that knows the source of its own outputs."""

    def output_source(self, site: int, index: int) -> Source | None:
        raise NotImplementedError


def source_of(tensor: keras.KerasTensor) -> Source | None:
    """Follows `tensor` back, through layers that only move values, to its quantizer."""
    while _table.is_float(tensor) and (call := keras_api.producer(tensor)) is not None:
        layer = call.operation
        index = next(n for n, output in enumerate(call.outputs) if output is tensor)
        if isinstance(layer, FakeQuant):
            return Source(layer)
        if isinstance(layer, Linked):
            return layer.output_source(call.kwargs.get("site", 0), index)
        if keras_api.is_functional(layer) or isinstance(layer, keras.Sequential):
            tensor = layer.outputs[index] if hasattr(layer, "outputs") else None
            continue
        row = _table.row_of(layer)
        if row is None or row.range not in INHERITED or row.makes_values or not call.args:
            return None
        operands = _table.operands(row, layer, call.args, call.kwargs)
        if len(set(map(id, operands))) != 1 or _table.fill_values(layer, call.args, call.kwargs):
            return None
        tensor = operands[0]
    return None


def _last_rounding(tensor: keras.KerasTensor) -> Source | None:
    """Like `source_of`, but it also goes back through float arithmetic."""
    while (source := source_of(tensor)) is None and (call := keras_api.producer(tensor)):
        tensor = call.inputs[0]
    return source


def fits(quantizer: Quantizer, spec: QuantSpec) -> bool:
    """Whether a layer with activations in `spec` can read what `quantizer` rounded."""
    return (
        (quantizer.axis is None or spec.per_channel)
        and quantizer.num_bits <= spec.num_bits
        and (quantizer.num_bits > 8) == (spec.num_bits > 8)
        and (quantizer.format.symmetric or not spec.symmetric)
    )


def can_share(source: Source | None, spec: QuantSpec) -> bool:
    """Whether the grid of `source` may be widened and used by tensors in `spec`."""
    return (
        source is not None
        and isinstance(source.quantizer, FakeQuant)
        and source.quantizer.format == spec_format(spec)
        and source.quantizer.axis is None
        and not spec.per_channel
        and any(member.sharing.observes for member in source.quantizer.sharing.group)
    )


def connect(layer: "Quantized", site: int, args: Any, kwargs: dict[str, Any]) -> None:
    """Records where a call's input comes from, and unites the ranges that must be equal."""
    row, spec = layer.row(), layer.scheme.activations
    sources = [source_of(x) for x in _table.operands(row, layer.layer, args, kwargs)]
    if not sources or layer.links.inputs.get(site) is not None:
        return  # Calling the layer in a second graph must not change the first.
    layer.links.inputs[site] = sources[0]
    tensors = [x for x in keras.tree.flatten(args) if isinstance(x, keras.KerasTensor)]
    layer.links.divisors[site] = [_last_rounding(tensors[n]) for n in layer.placement.divisors]
    for source in sources if layer.output_quantizers or row.linear else ():
        if source and isinstance(source.quantizer, FakeQuant):
            source.quantizer.feeds_loss = False
    if row.range is not Range.OPERANDS or spec is None:
        return
    shared = [source.quantizer for source in sources if source and can_share(source, spec)]
    outputs = layer.quantizers_at(site)
    if shared and any(v <= _MASKED_OUT for v in _table.fill_values(layer.layer, args, kwargs)):
        for output in outputs:
            output.sharing.observes, output.sharing.headroom = False, _MASK_HEADROOM
    for quantizer in [*shared[1:], *outputs] if shared else []:
        share_grid(shared[0], quantizer)


def output_quantizer(spec: QuantSpec, kind: Range, name: str) -> FakeQuant:
    """A quantizer that observes its range, or has the fixed one that integer kernels require."""
    if kind not in (Range.UNIT, Range.SIGNED_UNIT):
        return FakeQuant.from_spec(spec, name=name)
    spec = dataclasses.replace(spec, per_channel=False, learn_range=False)
    fmt, half = spec_format(spec), 2 ** (spec.num_bits - 1)
    if kind is Range.UNIT and not spec.symmetric:
        limits = (0.0, (fmt.quant_max - fmt.quant_min) / (2 * half))
    else:
        limits = (fmt.quant_min / half, fmt.quant_max / half)
    quantizer = FakeQuant.from_spec(spec, initial_range=limits, name=name)
    quantizer.sharing.observes = False
    quantizer.feeds_loss = kind is Range.UNIT  # Until `connect` finds a layer that reads it.
    return quantizer
