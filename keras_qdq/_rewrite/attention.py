"""Chooses the formats in attention: of masked scores, probabilities, and keys and values."""

import collections
from typing import Any

import keras

from keras_qdq._catalog.registry import operation_name, row_of
from keras_qdq._catalog.rows import COMPUTES, INERT, MOVES, Range, Row
from keras_qdq._catalog.softmax import masks_out, softmax_axis
from keras_qdq._internals.keras_api import Call, producer
from keras_qdq._rewrite.graph import calls_behind, tensors_in
from keras_qdq._rewrite.origin import CallOrigin
from keras_qdq._schemes import QuantSpec, Role, role_of, stored_activations, with_role
from keras_qdq._targets.target import FEW_KEYS


def adapt_attention(outputs: Any, origins: dict[int, CallOrigin]) -> None:
    """Gives roles to the tensors whose best format depends on the target."""
    calls = calls_behind(outputs)
    _mark_probabilities(calls, origins)
    for call in calls:
        _mask_as_it_reads(call, origins)
    read = [*tensors_in(outputs), *(x for call in calls for x in call.inputs)]
    readers = collections.Counter(map(id, read))
    for call in filter(_is_product, calls):
        _mark_second_factor(call, origins, readers)


def _mask_as_it_reads(reader: Call, origins: dict[int, CallOrigin]) -> None:
    """Gives each masking call that feeds `reader` the format that `reader` reads.

    Otherwise a quantizer would lie between the two, and would take -1e9 into its range.
    """
    if not (row_of(reader.operation) and (spec := _spec(reader, origins))):
        return
    spec, call = origins[id(reader.outputs[0])].reads or spec, reader
    while call.args and len(operands := _row(call).operands(call.args, call.kwargs)) == 1:
        if not (before := producer(operands[0])) or not _row(call := before).inherits_range:
            return
        if masks_out(_row(call), call.args, call.kwargs) and _spec(call, origins) != spec:
            _change(call, origins, spec)


def _mark_probabilities(calls: list[Call], origins: dict[int, CallOrigin]) -> None:
    """Gives a role to softmax outputs over many keys, and to the calls up to their product.

    Such probabilities need their own range, or 16 bits.
    """
    behind: dict[int, list[Call]] = {}
    for call in calls:
        row, is_8_bit = _row(call), _narrow_spec(call, origins) is not None
        earlier = [own for x in call.inputs for own in behind.get(id(x), ())]
        if row.is_softmax and is_8_bit:
            behind[id(call.outputs[0])] = [call]
        elif earlier and row.inherits_range:
            behind[id(call.outputs[0])] = [*earlier, call]
        elif earlier and _is_product(call) and _spec(call, origins):
            sizes = [_keys(own) for own in earlier if _row(own).is_softmax]
            keys = None if None in sizes else max(filter(None, sizes))
            for own in (*earlier, call) if keys is None or keys > FEW_KEYS else ():
                _give_role(own, origins, Role("probabilities", keys))


def _give_role(call: Call, origins: dict[int, CallOrigin], role: Role) -> None:
    if (spec := _narrow_spec(call, origins)) and role_of(spec) is None:
        plain = QuantSpec(8, spec.symmetric, observer=spec.observer, power_of_two=spec.power_of_two)
        reads = spec if _row(call).is_softmax else None
        _change(call, origins, with_role(plain, role), reads=reads)


def _mark_second_factor(
    product: Call, origins: dict[int, CallOrigin], readers: collections.Counter[int]
) -> None:
    """Gives a role to the second operand of a product, such as the keys or the values.

    The operand must have no other reader, and be about as often negative as positive.
    """
    spec, x = _narrow_spec(product, origins), product.inputs[-1]
    while spec and len(product.inputs) == 2 and readers[id(x)] == 1 and (call := producer(x)):
        if (row := _row(call)) in (INERT, MOVES) and len(row.operands(call.args, call.kwargs)) == 1:
            x = call.inputs[0]
            continue
        is_linear = getattr(call.operation, "activation", None) in (None, keras.activations.linear)
        is_folded = row.view is not None and not row.view.has_kernel()
        is_signed = row.range is Range.OWN and is_linear and not row.function
        own = _narrow_spec(call, origins)
        if is_signed and not is_folded and own and role_of(own) is None:
            keys = role.keys if (role := role_of(spec)) else 0
            _change(call, origins, with_role(own, Role("second_factor", keys)), reads=own)
        return


def _change(call: Call, origins: dict[int, CallOrigin], spec: QuantSpec, **changes: Any) -> None:
    key = id(call.outputs[0])
    origins[key] = origins[key].with_activations(spec, **changes)


def _row(call: Call) -> Row:
    return row_of(call.operation) or COMPUTES


def _is_product(call: Call) -> bool:
    return operation_name(call.operation) in ("Matmul", "Einsum")


def _keys(softmax: Call) -> int | None:
    return softmax.outputs[0].shape[softmax_axis(softmax.operation) or 0]


def _spec(call: Call, origins: dict[int, CallOrigin]) -> QuantSpec | None:
    origin = origins.get(id(call.outputs[0]))
    return stored_activations(origin.scheme) if origin else None


def _narrow_spec(call: Call, origins: dict[int, CallOrigin]) -> QuantSpec | None:
    spec = _spec(call, origins)
    return spec if spec and spec.num_bits == 8 else None
