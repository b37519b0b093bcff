"""The schemes that `compress` tries."""

import dataclasses

from keras_qdq._schemes import FLOAT, NAMED_SCHEMES, Scheme, stored_activations
from keras_qdq._search.ladder import by_name
from keras_qdq._targets.target import Target

_STATIC = ("w4a8", "int8", "w8a16")
_WITH_FLOAT_ACTIVATIONS = (
    ("dynamic-int4-g32", "dynamic-int8"),
    ("weights-int4", "weights-int8"),
    ("weights-int4-g32", "weights-int8"),
)
_WEIGHT_BITS_IN_C = (2, 3, 4, 6)


def ladders_for(target: Target) -> list[list[Scheme]]:
    """Returns lists of schemes that one model can mix, each from the narrowest to the widest."""
    static = [NAMED_SCHEMES[name] for name in _STATIC]
    if target.format == "c":
        return [[*(_with_weight_bits(static[0], bits) for bits in _WEIGHT_BITS_IN_C), *static[1:]]]
    ladders = [static, [NAMED_SCHEMES["int8-per-tensor"]]]
    if target.has_firmware:
        return ladders
    ladders += ([NAMED_SCHEMES[name] for name in names] for names in _WITH_FLOAT_ACTIVATIONS)
    if target.format == "onnx" and target.cpu == "x86-64":  # Without VNNI, 7 bits are faster.
        ladders += ([_with_weight_bits(NAMED_SCHEMES[s], 7)] for s in ("int8", "dynamic-int8"))
    return [*ladders, [FLOAT]]


def _with_weight_bits(scheme: Scheme, bits: int) -> Scheme:
    assert scheme.weights
    weights = dataclasses.replace(scheme.weights, num_bits=bits, narrow_range=bits > 2)
    return dataclasses.replace(scheme, weights=weights)


def title_of(scheme: Scheme) -> str:
    if isinstance(name := by_name(scheme), str):
        return name
    if scheme.weights and scheme.activations:
        widths = f"w{scheme.weights.num_bits}a{scheme.activations.num_bits}"
        return widths if stored_activations(scheme) else f"dynamic-{widths}"
    return "float"


def fineness(scheme: Scheme) -> tuple[int, bool]:
    return (scheme.weights.num_bits, scheme.weights.per_channel) if scheme.weights else (32, True)


def has_finer_weights(scheme: Scheme, other: Scheme) -> bool:
    """Returns whether `scheme` has more bits or scales for weights, and the same activations."""
    ours, theirs = scheme.weights, other.weights
    if not (ours and theirs and scheme.activations == other.activations):
        return False
    if theirs.per_channel and not ours.per_channel:
        return False
    return fineness(scheme) > fineness(other)
