"""Which quantizer's grid each symbolic tensor lies on, and which ranges must be shared.

A wrapper finds that out when it is called in a graph, by walking back from its operands. It saves
the route that it took, so a loaded model is linked as it was trained, whatever the catalog says.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._catalog import registry
from keras_qdq._catalog.rows import MOVES, Range, Row, is_float
from keras_qdq._catalog.selecting import OnOneGrid
from keras_qdq._catalog.softmax import masks_out
from keras_qdq._formats import SMALL_INTEGERS, Format
from keras_qdq._graph.graph import Shape
from keras_qdq._internals import keras_api
from keras_qdq._schemes import QuantSpec, Role, can_read, role_of, spec_format
from keras_qdq.layers._activation_quantizer import ActivationQuantizer
from keras_qdq.layers._weight_quantizer import WeightQuantizer
from keras_qdq.ops._products import Coding

# A masked score becomes the lowest point of the grid, which is put this far under every real one,
# so that a softmax gives it nothing.
_MASK_HEADROOM = 12.0

Route: TypeAlias = list[list[Any]]
"""For each layer on the way back: its class name, and the input to follow, or None to stop."""
RowLookup: TypeAlias = Callable[[keras.Operation], Row | None]


@dataclasses.dataclass(frozen=True)
class Source:
    """The quantizer that a tensor came from."""

    last: ActivationQuantizer | WeightQuantizer
    """The last quantizer before the tensor in the graph. The target may bypass it."""
    weight: Callable[[], tf.Tensor] | None = None
    """Reads the weight whose range sets the grid, if the tensor is made of a weight's values."""

    def _in_force(self) -> "Source":
        if isinstance(self.last, ActivationQuantizer) and self.last.is_bypassed:
            return self.last.arrival.source
        return self

    @property
    def quantizer(self) -> ActivationQuantizer | WeightQuantizer:
        return self._in_force().last

    @property
    def format(self) -> Format:
        return self.quantizer.format

    def scale(self) -> tf.Tensor | None:
        return None if self.format.per_channel else self.scale_and_zero_point()[0]

    def coding(self) -> Coding:
        return Coding(self.format.element, *self.scale_and_zero_point())

    def scale_and_zero_point(self) -> tuple[tf.Tensor, tf.Tensor]:
        if isinstance(self.quantizer, WeightQuantizer):
            read = self._in_force().weight
            assert read is not None
            return self.quantizer.apply(read())[2:]
        return self.quantizer.grid_in_use()

    def off_zero(self, x: tf.Tensor) -> tf.Tensor:
        """Replaces each 0 in `x` by a quarter of a quantization step.

        A value that was rounded to 0 lay somewhere within half a quantization step of it.
        """
        if (scale := self.scale()) is None:
            return x
        if isinstance(quantizer := self.quantizer, ActivationQuantizer):
            is_negative = quantizer.grid_in_use()[1] >= quantizer.format.element.quant_max
            scale = tf.where(is_negative, -scale, scale)
        least = tf.cast(scale / 4, x.dtype)
        return x + tf.where(tf.equal(x, 0), least, tf.zeros_like(least))


@dataclasses.dataclass(frozen=True)
class WholeNumbers:
    """Stands in for the source of a tensor of small integers, such as pixels."""

    format: Format

    def coding(self) -> Coding:
        return Coding(self.format.element, tf.constant(1.0), tf.constant(0.0))


class Linked:
    """A layer that can tell the source of each of its outputs."""

    def output_source(self, site: int, index: int) -> Source | None:
        raise NotImplementedError


@dataclasses.dataclass(eq=False)
class Link:
    """What one call of a wrapper has found in its graph. Keras does not track what is here."""

    routes: list[Route] = dataclasses.field(default_factory=list)
    """The route back from each operand. It is saved, and so are `shared` and `keeps_grid`."""
    shared: list[int] = dataclasses.field(default_factory=list)
    """The operands whose ranges are united with the output's."""
    keeps_grid: bool | None = None
    """Whether the output lies on the first operand's grid with no rounding. None until linked."""
    row_of: RowLookup = registry.row_of
    """Looks up a layer's traits, for the parts of the walk where no route is known."""
    source: Source | None = None
    """The source of the first operand."""
    sources: dict[int, Source | None] = dataclasses.field(default_factory=dict)
    """The sources of all operands, by their positions among the flattened arguments."""
    op: registry.DeviceOp | None = None
    shapes: list[Shape] = dataclasses.field(default_factory=list)
    """The shapes of the operands."""
    is_masked: bool = False
    divisors: dict[int, Source | None] = dataclasses.field(default_factory=dict)
    """For each position in `Placement.divisors`, the last quantizer that it depends on."""
    saved_scale: np.ndarray | None = None
    """The scale that the first operand had when the weights were saved."""

    @staticmethod
    def behind(quantizer: ActivationQuantizer, row: Row, usage: registry.Usage) -> "Link":
        """Returns a link for a layer outside any graph, whose operand comes from `quantizer`."""
        source, op = Source(quantizer), registry.device_op_of(row, usage)
        return Link(source=source, sources={0: source}, op=op, shapes=usage.shapes)

    def get_config(self) -> dict[str, Any]:
        return {"routes": self.routes, "shared": self.shared, "keeps_grid": self.keeps_grid}

    def connect(self, step: Any, args: Any, kwargs: Any) -> None:
        """Finds the sources of a `Step`'s operands, and unites the ranges that must be equal."""
        plan, outputs = step.plan, step.outputs
        operands = plan.row.operands(args, kwargs)
        if plan.row.fills and not operands:  # The layer only chooses among constants.
            self.op = registry.DeviceOp("move")
        if not operands or self.source is not None:
            return  # Calling the layer in a second graph must not change the first.
        known = self.routes if len(self.routes) == len(operands) else [[]] * len(operands)
        walks = [_walk_back(x, self.row_of, known[n]) for n, x in enumerate(operands)]
        sources, routes = zip(*walks, strict=True)
        spec = plan.scheme.activations if plan.row.range is Range.OPERANDS else None
        # In a cut of the model, a route may end early.
        is_as_known = all(route == known[n][: len(route)] for n, route in enumerate(routes))
        candidates = self.shared if is_as_known else range(len(sources))
        candidates = [n for n in candidates if n not in step.placement.apart]
        self.shared = [n for n in candidates if spec and can_share(sources[n], spec)]
        self.routes, self.source = list(routes), sources[0]
        is_one_grid = len(set(sources)) == 1 or len(self.shared) == len(sources)
        if self.keeps_grid is None:
            self.keeps_grid = is_one_grid and plan.row.only_moves(args, kwargs)
        flat = keras.tree.flatten(args)
        tensors = [x for x in flat if isinstance(x, keras.KerasTensor)]
        self.divisors = {n: _last_rounding(tensors[n]) for n in step.placement.divisors}
        by_id = dict(zip(map(id, operands), sources, strict=True))
        self.sources = {n: by_id[id(x)] for n, x in enumerate(flat) if id(x) in by_id}
        masks = keras.tree.flatten([kwargs.get("mask"), *map(keras_api.get_mask, operands)])
        self.is_masked = any(mask is not None for mask in masks)
        usage = registry.Usage(step.layer, [x.shape for x in operands], self.is_masked)
        is_positional = by_id.keys() <= set(map(id, flat))
        self.op = registry.device_op_of(plan.row, usage) if is_positional else None
        self.shapes = usage.shapes

        for source in sources if outputs or plan.row.view else ():
            if source and isinstance(source.last, ActivationQuantizer):
                source.last.feeds_loss = False
        shared = [sources[n].last for n in self.shared]
        if shared and masks_out(plan.row, args, kwargs):
            for output in outputs:
                output.sharing.observes, output.sharing.headroom = False, _MASK_HEADROOM
        for quantizer in [*shared[1:], *outputs] if shared else []:
            shared[0].share_with(quantizer)
        for output in outputs[1:] if isinstance(step.layer, OnOneGrid) else ():
            outputs[0].share_with(output)


def source_of(tensor: keras.KerasTensor) -> Source | None:
    """Follows `tensor` back, through layers that only move values, to its quantizer."""
    return _walk_back(tensor, registry.row_of, [])[0]


def whole_numbers_behind(tensor: Any) -> WholeNumbers | None:
    """Returns a source for a tensor of small integers, even if cast and moved; or else None."""
    while is_float(tensor) and (call := keras_api.producer(tensor)) is not None:
        chosen = _passed_input(call, registry.row_of(call.operation))
        tensor = None if chosen is None else call.inputs[chosen]
    element = SMALL_INTEGERS.get(getattr(tensor, "dtype", ""))
    return WholeNumbers(Format(element)) if element else None


def can_share(source: Source | None, spec: QuantSpec) -> bool:
    """Whether, on every target, the grid of `source` may be widened and used in `spec`."""
    return (
        source is not None
        and isinstance(source.last, ActivationQuantizer)
        and source.last.asked_format == spec_format(spec)
        and widens_alike(source, spec)
        and not spec.per_channel
        and source.last.sharing.follows_data
    )


def is_readable(source: Source, spec: QuantSpec) -> bool:
    """Whether, on every target, a layer with activations in `spec` takes the tensor as it is."""
    return can_read(spec_format(spec), source.last.asked_format) and widens_alike(source, spec)


def widens_alike(source: Source, spec: QuantSpec) -> bool:
    """Whether all targets give the same width to `source` and `spec`.

    Some targets give 16 bits to attention's probabilities, so both or neither must have that role.
    """

    def if_probabilities(role: Role | None) -> Role | None:
        return role if role and role.kind == "probabilities" else None

    return if_probabilities(source.last.role) == if_probabilities(role_of(spec))


def _walk_back(tensor: Any, row_of: RowLookup, known: Route) -> tuple[Source | None, Route]:
    """Walks back from `tensor` to its quantizer, and returns the source and the route taken.

    The walk follows the `known` route for as long as the layers are of the same classes.
    """
    route: Route = []
    while is_float(tensor) and (call := keras_api.producer(tensor)) is not None:
        layer, kind = call.operation, type(call.operation).__name__
        index = next(n for n, output in enumerate(call.outputs) if output is tensor)
        if isinstance(layer, ActivationQuantizer):
            return Source(layer), [*route, [kind, None]]
        if isinstance(layer, Linked):
            return layer.output_source(call.kwargs.get("site", 0), index), [*route, [kind, None]]
        if keras_api.is_functional(layer) or isinstance(layer, keras.Sequential):
            tensor = layer.outputs[index] if hasattr(layer, "outputs") else None
            continue
        is_known = len(known) > len(route) and known[len(route)][0] == kind
        chosen = known[len(route)][1] if is_known else _passed_input(call, row_of(layer))
        route.append([kind, chosen])
        tensor = None if chosen is None else call.inputs[chosen]
    return None, route


def _passed_input(call: keras_api.Call, row: Row | None) -> int | None:
    """Returns the index of the input whose grid the call's output lies on, if there is one."""
    if row is None or not call.args or not row.only_moves(call.args, call.kwargs):
        return None
    operands = row.operands(call.args, call.kwargs)
    if len(set(map(id, operands))) != 1:
        return None
    return next(n for n, x in enumerate(call.inputs) if x is operands[0])


def _last_rounding(tensor: keras.KerasTensor) -> Source | None:
    """Returns the last quantizer that `tensor` depends on.

    Unlike `source_of`, this walks back through float arithmetic too, and needs no catalog.
    """
    while not (source := _walk_back(tensor, lambda _: MOVES, [])[0]):
        if (call := keras_api.producer(tensor)) is None:
            break
        tensor = call.inputs[0]
    return source
