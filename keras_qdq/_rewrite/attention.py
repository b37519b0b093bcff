"""The formats inside attention: of masked scores, and on a target of probabilities and keys."""

import collections
import dataclasses
from typing import Any

import keras

from keras_qdq._catalog.attention import masks_out, softmax_axis
from keras_qdq._catalog.registry import operation_name, row_of
from keras_qdq._catalog.rows import COMPUTES, INERT, MOVES, Range, Row
from keras_qdq._internals.keras_api import Call, producer
from keras_qdq._rewrite.graph import calls_behind, tensors_in
from keras_qdq._rewrite.origin import Origin
from keras_qdq._schemes import QuantSpec, stored_activations, widened
from keras_qdq._targets.target import Target


def adapt_attention(outputs: Any, origins: dict[int, Origin], target: Target | None) -> None:
    calls = calls_behind(outputs)
    if target:
        _refine_probabilities(calls, origins, target)
    for call in calls:
        _mask_as_it_reads(call, origins)
    if target and target.multiplies_symmetric_faster:
        read = [*tensors_in(outputs), *(x for call in calls for x in call.inputs)]
        readers = collections.Counter(map(id, read))
        for call in filter(_is_product, calls):
            _center_second_operand(call, origins, readers)


def _mask_as_it_reads(reader: Call, origins: dict[int, Origin]) -> None:
    """A quantizer between a mask and its reader would take -1e9 into its range."""
    if not (row_of(reader.operation) and (spec := _spec(reader, origins))):
        return
    spec, call = origins[id(reader.outputs[0])].reads or spec, reader
    while call.args and len(operands := _row(call).operands(call.args, call.kwargs)) == 1:
        if not (before := producer(operands[0])) or not _row(call := before).inherits_range:
            return
        if masks_out(_row(call), call.args, call.kwargs) and _spec(call, origins) != spec:
            _change(call, origins, spec)


def _refine_probabilities(calls: list[Call], origins: dict[int, Origin], target: Target) -> None:
    """Over many keys they get their own range; and over more 16 bits, up to their product."""
    behind: dict[int, list[Call]] = {}
    for call in calls:
        row, is_8_bit = _row(call), _narrow_spec(call, origins) is not None
        earlier = [own for x in call.inputs for own in behind.get(id(x), ())]
        if row.is_softmax and is_8_bit:
            behind[id(call.outputs[0])] = [call]
        elif earlier and (row == INERT or row.inherits_range):
            behind[id(call.outputs[0])] = [*earlier, call]
        elif earlier and _is_product(call) and _spec(call, origins):
            softmaxes = [own for own in earlier if _row(own).is_softmax]
            keys = max(map(_keys, softmaxes))
            if keys > target.most_keys_at_8_bits:
                for own in (*earlier, call):
                    _widen(own, origins)
            elif keys > target.most_keys_at_fixed_steps:
                for own in softmaxes:
                    _change(own, origins, observes_range=True)


def _widen(call: Call, origins: dict[int, Origin]) -> None:
    if spec := _narrow_spec(call, origins):
        _change(call, origins, widened(spec), reads=spec if _row(call).is_softmax else None)


def _center_second_operand(
    product: Call, origins: dict[int, Origin], readers: collections.Counter[int]
) -> None:
    """Only if nothing else reads it, and it is about as often negative as positive."""
    spec, x = _narrow_spec(product, origins), product.inputs[-1]
    while spec and len(product.inputs) == 2 and readers[id(x)] == 1 and (call := producer(x)):
        if (row := _row(call)) in (INERT, MOVES) and len(row.operands(call.args, call.kwargs)) == 1:
            x = call.inputs[0]
            continue
        is_linear = getattr(call.operation, "activation", None) in (None, keras.activations.linear)
        is_folded = row.view is not None and not row.view.has_kernel()
        is_signed = row.range is Range.OWN and is_linear and not row.function
        if is_signed and not is_folded and _spec(call, origins) == spec:
            _change(call, origins, dataclasses.replace(spec, symmetric=True), reads=spec)
        return


def _change(
    call: Call, origins: dict[int, Origin], spec: QuantSpec | None = None, **changes: Any
) -> None:
    origin = origins[key := id(call.outputs[0])]
    scheme = dataclasses.replace(origin.scheme, activations=spec or origin.scheme.activations)
    origins[key] = dataclasses.replace(origin, scheme=scheme, **changes)


def _row(call: Call) -> Row:
    return row_of(call.operation) or COMPUTES


def _is_product(call: Call) -> bool:
    return operation_name(call.operation) in ("Matmul", "Einsum")


def _keys(softmax: Call) -> float:
    return softmax.outputs[0].shape[softmax_axis(softmax.operation) or 0] or float("inf")


def _spec(call: Call, origins: dict[int, Origin]) -> QuantSpec | None:
    origin = origins.get(id(call.outputs[0]))
    return stored_activations(origin.scheme) if origin else None


def _narrow_spec(call: Call, origins: dict[int, Origin]) -> QuantSpec | None:
    spec = _spec(call, origins)
    return spec if spec and spec.num_bits == 8 else None
