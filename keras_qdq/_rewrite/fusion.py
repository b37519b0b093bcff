"""Groups the calls that become one integer kernel: a layer, its batch norm and its ReLU."""

import collections
import dataclasses
import math
import numbers

import keras

from keras_qdq._catalog.registry import is_layer, operation_name, row_of
from keras_qdq._catalog.rows import MOVES, is_float
from keras_qdq._catalog.scaling import pure_gain
from keras_qdq._internals.keras_api import Call
from keras_qdq._rewrite.flatten import FlatModel
from keras_qdq._rewrite.graph import tensors_in
from keras_qdq._schemes import Scheme, stored_activations
from keras_qdq.layers._plan import Placement


@dataclasses.dataclass(frozen=True)
class Group:
    head: Call
    absorbed: tuple[Call, ...] = ()
    batch_norm: keras.Layer | None = None
    placement: Placement = dataclasses.field(default_factory=Placement)
    is_folded: bool = False
    """Whether this group is folded into a later group, which does its work."""

    @property
    def outputs(self) -> list[keras.KerasTensor]:
        return (self.head, *self.absorbed)[-1].outputs


def fuse(flat: FlatModel) -> list[Group]:
    """Returns the graph's calls as groups, in order."""
    calls = flat.graph.calls
    readers: dict[int, list[Call | None]] = collections.defaultdict(list)
    for call in calls:
        for tensor in call.inputs:
            readers[id(tensor)].append(call)
    for tensor in tensors_in(flat.graph.outputs):
        readers[id(tensor)].append(None)

    groups = {call: _grow(call, flat, readers) for call in calls}
    by_layer = collections.defaultdict(list)
    for call in calls:
        by_layer[id(call.operation)].append(groups[call])
    # One wrapper serves all calls of a shared layer, so all of them fuse alike, or none does.
    for sites in by_layer.values():
        norm = sites[0].batch_norm
        is_uniform = len({(id(site.batch_norm), site.placement) for site in sites}) == 1
        if not is_uniform or (norm is not None and len(by_layer[id(norm)]) != len(sites)):
            groups.update({site.head: Group(site.head) for site in sites})

    fused, absorbed = [], set[Call]()
    for call in calls:
        if call not in absorbed:
            fused.append(groups[call])
            absorbed.update(groups[call].absorbed)
    single = {g.head: g for g in fused if len(by_layer[id(g.head.operation)]) == 1}
    changes = _fold_input_gains(single, flat, readers)
    return [changes.get(group.head, group) for group in fused]


def _fold_input_gains(
    groups: dict[Call, Group], flat: FlatModel, readers: dict[int, list[Call | None]]
) -> dict[Call, Group]:
    """Folds each `Rescaling` without an offset into the kernel of the layer that reads it.

    An offset can't be folded, since it would change what the layer's padding stands for.
    """
    changes = {}
    for head, group in groups.items():
        gain, scheme = pure_gain(head.operation), flat.origin(head).scheme
        is_masked = any(mask is not None for mask in flat.masks_of(head).inputs)
        if gain is None or group.absorbed or is_masked or not _scales_take_gains(scheme):
            continue
        if (reader := _past_moves(head, readers)) is None or reader not in groups:
            continue
        view = (row_of(reader.operation) or MOVES).view
        if view and view.has_kernel() and flat.origin(reader).scheme == scheme:
            placement = dataclasses.replace(groups[reader].placement, input_gain=gain)
            changes[reader] = dataclasses.replace(groups[reader], placement=placement)
            changes[head] = dataclasses.replace(group, is_folded=True)
    return changes


def _scales_take_gains(scheme: Scheme) -> bool:
    spec = scheme.weights
    return bool(stored_activations(scheme) and spec and not (spec.power_of_two or spec.group_size))


def _past_moves(call: Call, readers: dict[int, list[Call | None]]) -> Call | None:
    """Returns the only reader of the output of `call`, skipping layers that only move values."""
    while True:
        (reader, *others) = readers[id(call.outputs[0])] or [None]
        if others or reader is None or len(reader.inputs) != 1 or len(reader.outputs) != 1:
            return None
        # Skip only layers, since an operation may have constants among its operands.
        if not is_layer(reader.operation) or row_of(reader.operation) != MOVES:
            return reader
        call = reader


def _grow(head: Call, flat: FlatModel, readers: dict[int, list[Call | None]]) -> Group:
    group, layer = Group(head), head.operation
    row, origin = row_of(layer), flat.origin(head)
    if row is None or not row.absorbs_clamp or not is_float(head.outputs[0]):
        return group
    if getattr(layer, "activation", keras.activations.linear) is not keras.activations.linear:
        return group

    def follower() -> Call | None:
        """Returns the only call that reads the group's output, if nothing prevents fusing it."""
        (call, *others) = readers[id(group.outputs[0])] or [None]
        if others or call is None or "mask" in call.kwargs:
            return None
        if any(getattr(c.operation, "activity_regularizer", None) for c in (head, call)):
            return None
        own = flat.origin(call)
        follows_rule = own.rule is None or own.scheme == origin.scheme
        return call if follows_rule and own.training_only == origin.training_only else None

    def absorb(call: Call, batch_norm: keras.Layer | None = None, **changes: object) -> Group:
        placement = dataclasses.replace(group.placement, **changes)  # type: ignore[arg-type]
        return Group(head, (*group.absorbed, call), batch_norm or group.batch_norm, placement)

    if row.view and row.view.has_kernel() and (call := follower()):
        if _normalizes_axis(call, row.view(layer).channel_axis(len(head.outputs[0].shape))):
            group = absorb(call, call.operation, training=flat.origin(call).training)
        elif (factor := _constant_factor(call)) is not None:
            group = absorb(call, gain=factor)
    if (call := follower()) and (after := row_of(call.operation)) and after.clamp:
        ceiling = after.clamp[1]
        group = absorb(call, relu=True, relu_max=None if math.isinf(ceiling) else ceiling)
    return group


def _normalizes_axis(call: Call, axis: int | None) -> bool:
    row = row_of(call.operation)
    is_batch_norm = row is not None and row.view is not None and row.view.is_batch_norm
    return is_batch_norm and call.operation.axis % len(call.outputs[0].shape) == axis


def _constant_factor(call: Call) -> float | None:
    factors = [float(value) for value in call.args if isinstance(value, numbers.Real)]
    return factors[0] if factors and operation_name(call.operation) == "Multiply" else None
