"""What attention needs in integers: masks that are not added, and fine steps for long rows."""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_qdq._catalog.attention import MASKED_OUT, softmax_axis
from keras_qdq._catalog.registry import operation_name, row_of
from keras_qdq._catalog.rows import COMPUTES, INERT, is_float
from keras_qdq._internals.keras_api import Call, copy_operation, producer
from keras_qdq._rewrite.graph import calls_behind
from keras_qdq._rewrite.origin import Origin
from keras_qdq._schemes import stored_activations, widened

MOST_KEYS_AT_8_BITS = 32
"""Steps of 1/256 leave 36 dB there, and 6 dB less for each doubling."""
_RESHAPES = ("ExpandDims", "GetItem", "Reshape", "BroadcastTo")


def without_added_masks(scores: keras.KerasTensor) -> keras.KerasTensor:
    """`where(flags == 0, x, -1e9)` for `x + flags * -1e9`, on whose grid nothing is left of `x`."""
    terms = _terms(scores)
    masks = [(term, found) for term in terms if (found := _penalty(term))]
    rest = [term for term in terms if not any(term is mask for mask, _ in masks)]
    if not masks or not any(isinstance(term, keras.KerasTensor) for term in rest):
        return scores
    x = functools.reduce(ops.add, rest)
    for _, (keeps, penalty) in masks:
        x = ops.where(keeps(), x, penalty)
    return x


def _terms(x: Any) -> list[Any]:
    call = _past_casts(x)
    if call is None or operation_name(call.operation) != "Add":
        return [x]
    terms = [term for operand in call.args for term in _terms(operand)]
    return terms if any(map(_penalty, terms)) else [x]


def _past_casts(x: Any) -> Call | None:
    while (call := producer(x)) and operation_name(call.operation) in ("Cast", "ConvertToTensor"):
        if not is_float(x := call.args[0]):
            return None
    return call


def _penalty(x: Any) -> tuple[Callable[[], keras.KerasTensor], float] | None:
    """If `x` is 0 or hugely negative: a way to get the mask of its zeros, and that number."""
    if (call := _past_casts(x)) is None:
        return None
    name, values = operation_name(call.operation), [_number(value) for value in call.args]
    if (penalty := min(filter(None, values), default=0)) > MASKED_OUT:
        if name not in _RESHAPES or not (found := _penalty(call.args[0])):
            return None
        return lambda: copy_operation(call.operation)(found[0](), *call.args[1:]), found[1]
    if name == "Where" and 0 in values[1:]:
        mask = call.args[0]
        return lambda: ops.cast(mask, "bool") if values[1] == 0 else ops.logical_not(mask), penalty
    if name == "Multiply" and (keeps := _zeros_of(call.args[values.index(None)])):
        return keeps, penalty
    return None


def _zeros_of(flags: Any) -> Callable[[], keras.KerasTensor] | None:
    """For `mask` or `1 - mask`, where that has been cast from whole numbers."""
    is_inverted = False
    while is_float(flags) and (call := producer(flags)):
        if operation_name(call.operation) == "Subtract" and _number(call.args[0]) == 1:
            flags, is_inverted = call.args[1], not is_inverted
        elif operation_name(call.operation) == "Cast":
            flags = call.args[0]
        else:
            return None
    if is_float(flags):
        return None
    return lambda: ops.equal(ops.cast(flags, "int32"), int(is_inverted))


def _number(value: Any) -> float | None:
    is_scalar = not isinstance(value, keras.KerasTensor) and getattr(value, "shape", None) == ()
    return float(value) if is_scalar or isinstance(value, numbers.Real) else None


def refine_long_attention(outputs: Any, origins: dict[int, Origin], *, has_16_bits: bool) -> None:
    """Gives probabilities over many keys 16 bits, up to their product; or else their own range."""
    behind: dict[int, list[Call]] = {}
    for call in calls_behind(outputs):
        row, origin = row_of(call.operation) or COMPUTES, origins.get(id(call.outputs[0]))
        spec = origin and stored_activations(origin.scheme)
        earlier = [own for x in call.inputs for own in behind.get(id(x), ())]
        if row.is_softmax and spec and spec.num_bits == 8:
            keys = call.outputs[0].shape[softmax_axis(call.operation) or 0]
            if keys is None or keys > MOST_KEYS_AT_8_BITS:
                behind[id(call.outputs[0])] = [call]
        elif earlier and (row == INERT or row.inherits_range):
            behind[id(call.outputs[0])] = [*earlier, call]
        elif earlier and spec and operation_name(call.operation) in ("Matmul", "Einsum"):
            for own in (*earlier, call):
                _refine(own, origins, has_16_bits)


def _refine(call: Call, origins: dict[int, Origin], has_16_bits: bool) -> None:
    origin = origins.get(key := id(call.outputs[0]))
    if not (origin and (spec := stored_activations(origin.scheme)) and spec.num_bits == 8):
        return
    is_softmax = (row_of(call.operation) or COMPUTES).is_softmax
    if has_16_bits:
        scheme = dataclasses.replace(origin.scheme, activations=widened(spec))
        origins[key] = dataclasses.replace(
            origin, scheme=scheme, reads=spec if is_softmax else None
        )
    else:
        origins[key] = dataclasses.replace(origin, observes_range=is_softmax)
