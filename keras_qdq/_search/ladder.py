"""The ladder of schemes that a search chooses from, narrowest first. Each scheme is a rung."""

import dataclasses

from keras_qdq import _schemes
from keras_qdq._schemes import NAMED_SCHEMES, QuantSpec, Scheme, stored_activations, without_groups


def wider_schemes(scheme: Scheme) -> list[Scheme]:
    """Returns the schemes above `scheme`: widened to at least w4a4, w4a8, w8a8 and then w8a16."""
    found = [scheme]
    for weight_bits, activation_bits in ((4, 4), (4, 8), (8, 8), (8, 16)):
        weights, activations = found[-1].weights, found[-1].activations
        if weights and weights.num_bits < weight_bits:
            weights = _widened_weights(weights, weight_bits)
        if (spec := stored_activations(found[-1])) and spec.num_bits < activation_bits:
            activations = _widened_activations(spec, activation_bits)
        found.append(Scheme(weights, activations))
    return list(dict.fromkeys(found))[1:]


def narrower_schemes(scheme: Scheme) -> list[Scheme]:
    """Returns the schemes that give a smaller file. No runtime packs fewer than 4 bits."""
    if not scheme.weights or scheme.weights.num_bits <= 4:
        return []
    if not (spec := stored_activations(scheme)):
        return [Scheme(NAMED_SCHEMES["weights-int4-g32"].weights, scheme.activations)]
    weights = dataclasses.replace(scheme.weights, num_bits=4, learn_range=True)
    return [Scheme(weights, spec if spec.num_bits <= 8 else NAMED_SCHEMES["w4a8"].activations)]


def by_name(scheme: Scheme) -> Scheme | str:
    return next((name for name, named in NAMED_SCHEMES.items() if named == scheme), scheme)


def _widened_weights(spec: QuantSpec, bits: int) -> QuantSpec:
    if bits < 8:
        return dataclasses.replace(spec, num_bits=bits)
    spec = without_groups(spec)
    return dataclasses.replace(spec, num_bits=8, narrow_range=spec.symmetric, learn_range=False)


def _widened_activations(spec: QuantSpec, bits: int) -> QuantSpec:
    if bits > 8:
        return _schemes.widened(spec)
    return dataclasses.replace(spec, num_bits=bits, learn_range=spec.learn_range and bits < 8)
