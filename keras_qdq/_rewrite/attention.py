"""Finer steps for the probabilities of attention over many keys."""

import dataclasses
from typing import Any

from keras_qdq._catalog.attention import softmax_axis
from keras_qdq._catalog.registry import operation_name, row_of
from keras_qdq._catalog.rows import COMPUTES, INERT
from keras_qdq._internals.keras_api import Call
from keras_qdq._rewrite.graph import calls_behind
from keras_qdq._rewrite.origin import Origin
from keras_qdq._schemes import stored_activations, widened
from keras_qdq._targets.target import Target

MOST_KEYS_AT_8_BITS = 32
"""Steps of 1/256 leave 36 dB there, and 6 dB less for each doubling."""
_MOST_KEYS_ON_AN_NPU = 64  # A 16-bit product leaves the NPU, so it waits until 30 dB are at stake.


def refine_long_attention(outputs: Any, origins: dict[int, Origin], target: Target) -> None:
    """Gives probabilities over many keys 16 bits, up to their product; or else their own range."""
    most_keys = _MOST_KEYS_ON_AN_NPU if getattr(target, "npu", None) else MOST_KEYS_AT_8_BITS
    behind: dict[int, list[Call]] = {}
    for call in calls_behind(outputs):
        row, origin = row_of(call.operation) or COMPUTES, origins.get(id(call.outputs[0]))
        spec = origin and stored_activations(origin.scheme)
        earlier = [own for x in call.inputs for own in behind.get(id(x), ())]
        if row.is_softmax and spec and spec.num_bits == 8:
            keys = call.outputs[0].shape[softmax_axis(call.operation) or 0]
            if keys is None or keys > most_keys:
                behind[id(call.outputs[0])] = [call]
        elif earlier and (row == INERT or row.inherits_range):
            behind[id(call.outputs[0])] = [*earlier, call]
        elif earlier and spec and operation_name(call.operation) in ("Matmul", "Einsum"):
            for own in (*earlier, call):
                _refine(own, origins, 16 in target.activation_bits)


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
