"""The `Rule`s to suggest for a finding."""

import glob

import keras

from keras_qdq._catalog.rows import Range
from keras_qdq._diagnosis.errors import Comparison
from keras_qdq._diagnosis.units import Unit
from keras_qdq._internals import keras_api
from keras_qdq._targets import target_in_force
from keras_qdq.layers._control import effective_row, layers_of
from keras_qdq.layers._quantized import Quantized


def for_probabilities(unit: Unit, scheme: str | None) -> str:
    wrapper = unit.layer
    assert isinstance(wrapper, Quantized)
    suffix = "" if wrapper.activation is None else "/activation"
    return _rules(wrapper, {path + suffix: scheme for path in _paths(wrapper)})


def for_drowning(model: keras.Layer, unit: Unit) -> str:
    """Suggests float layers for a tensor that has parts too small for its shared range.

    Every layer that would put the tensor on one grid must stay in float, up to and including the
    first layer that mixes its channels.
    """
    is_shared = any(len(quantizer.sharing.group) > 1 for quantizer in unit.activations())
    joins = effective_row(unit.layer).range is Range.OPERANDS
    own = _paths(unit.layer) if joins or not is_shared else []
    return _rules(model, dict.fromkeys(own + _readers(model, unit.layer)))


def for_noise(model: keras.Layer, units: list[Unit], comparison: Comparison) -> str:
    """Suggests each layer's next wider format, for its weights or output, whichever errs more."""
    schemes: dict[str, str | None] = {}
    for unit in units:
        outputs = unit.activations()
        weights = [quantizer for quantizer in unit.quantizers() if quantizer not in outputs]
        if not outputs or (weights and comparison.harm(weights) > comparison.harm(outputs)):
            paths, narrow = _paths(unit.layer), weights[0].num_bits < 8
            wider = "int8" if outputs else "weights-int8"
            schemes |= dict.fromkeys(paths, wider if narrow else None)
        else:  # A reader with 8 bits would round the same values again.
            paths, bits = _paths(unit.layer) + _readers(model, unit.layer), outputs[0].num_bits
            schemes |= dict.fromkeys(paths, "int8" if bits < 8 else "w8a16" if bits == 8 else None)
    return _rules(model, schemes)


def _rules(model: keras.Layer, schemes: dict[str, str | None]) -> str:
    """Writes the suggestion. For a target without float layers, `"w8a16"` replaces float."""
    targets = (target_in_force(wrapper.target_name) for wrapper in layers_of(model, Quantized))
    if any(target and not target.has_float_layers for target in targets):
        schemes = {path: scheme or "w8a16" for path, scheme in schemes.items()}
    if not schemes:
        return "Try more bits there."
    rules = (f"Rule({glob.escape(path)!r}, {scheme!r})" for path, scheme in schemes.items())
    return f"Try `rules=[{', '.join(rules)}]`."


def _paths(layer: keras.Operation) -> list[str]:
    """Returns the path that a rule for `layer` must match. A layer wrapped by hand has none."""
    if not isinstance(layer, Quantized) or layer.placement.path is None:
        return []
    path = layer.placement.path  # An operand has the scheme of the layer around it.
    return [(path.rpartition("/")[0] or "*") if layer.plan.row.is_operand else path]


def _readers(model: keras.Layer, source: keras.Layer) -> list[str]:
    """Returns the layers that move the output of `source`, and the first that compute with it."""
    graphs = [graph for graph in layers_of(model, keras.Model) if keras_api.is_functional(graph)]
    reached: set[int] = set()
    paths, bare = [], []
    for call in (call for graph in graphs for call in keras_api.calls_of(graph)):
        layer, row = call.operation, effective_row(call.operation)
        is_reader = not reached.isdisjoint(map(id, call.inputs))
        if layer is source or (is_reader and row.inherits_range):
            reached.update(map(id, call.outputs))
        if is_reader and isinstance(layer, Quantized):
            paths += _paths(layer)
        elif is_reader and row.range is Range.OPERANDS:
            bare.append(layer.name)
    # A part of an expanded layer has no name in the source model, so the expanded layer is named.
    known = [path for wrapper in layers_of(model, Quantized) for path in _paths(wrapper)]
    parents = {path.rpartition("/")[0] for path in known} - {""}
    named = [
        next((p for p in sorted(parents) if name.startswith(p.split("/")[-1] + "_")), name)
        for name in bare
    ]
    return list(dict.fromkeys(named + paths)) if known else []
