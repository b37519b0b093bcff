"""Carrying stored ranges and flags over to today's quantizers."""

import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_qdq._catalog.rows import Range
from keras_qdq._internals import keras_api
from keras_qdq._model.migration.inventory import Item, LayerEntry
from keras_qdq._model.migration.matching import Matching
from keras_qdq.layers._activation_quantizer import without_room
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._quantizer import Quantizer
from keras_qdq.layers._storage import rounded_variables
from keras_qdq.layers._weight_quantizer import WeightQuantizer

State = dict[str, Item]
_LAYERS_NAMED = 5


def restore_ranges(
    model: keras.Model, stored: list[LayerEntry], present: list[LayerEntry], matching: Matching
) -> dict[Item, keras.Variable]:
    """Restores ranges and flags, and returns the variable for each stored item.

    The float weights must be in place already.
    """
    quantizers = {id(q.enabled): q for q in layers_of(model, Quantizer)}
    by_kernel = dict(_kernel_states(stored, matching))
    landed: dict[Item, keras.Variable] = {}
    for own in quantizers.values():
        _clear(own)
    for member in present:
        counterpart = matching.counterparts.get(member)
        for path, state in member.states.items():
            old = counterpart.states.get(path, {}) if counterpart else {}
            quantizer = quantizers.get(id(state["enabled"].handle)) if "enabled" in state else None
            if quantizer is None:
                landed |= _assign(old, {name: item.handle for name, item in state.items()})
            elif isinstance(quantizer, WeightQuantizer):
                landed |= _restore_weight_range(member.layer, quantizer, old, by_kernel)
            elif isinstance(quantizer, FakeQuant):
                old = old or _state_that_moved(member, stored, present, matching)
                landed |= _restore_activation_range(quantizer, old)
    _warn_of_missing(_fill_from_sources(model))
    return landed


def _clear(quantizer: Quantizer) -> None:
    quantizer.enabled.assign(1)
    quantizer.unfreeze()
    if isinstance(quantizer, FakeQuant) and quantizer.observes:
        quantizer.set_range(np.zeros(quantizer.bounds.shape))
    elif isinstance(quantizer, WeightQuantizer) and quantizer.stores_range:
        quantizer.bounds.assign(np.zeros(quantizer.bounds.shape))


def _assign(old: State, variables: dict[str, keras.Variable]) -> dict[Item, keras.Variable]:
    pairs = {old[n]: v for n, v in variables.items() if n in old and old[n].shape == tuple(v.shape)}
    for item, variable in pairs.items():
        variable.assign(item.read())
    return pairs


def _variables(quantizer: Quantizer) -> dict[str, keras.Variable]:
    return {variable.name: variable for variable in quantizer.weights}


def _restore_activation_range(quantizer: FakeQuant, old: State) -> dict[Item, keras.Variable]:
    if not quantizer.observes:
        old = {name: item for name, item in old.items() if name != "bounds"}
    landed = _assign(old, _variables(quantizer))
    # Old files gave a state no margin, so shrink the bounds to keep the grid that was trained.
    if "history" not in old and (role := quantizer.state_role()):
        quantizer.bounds.assign(without_room(quantizer.bounds.numpy(), role))
    return landed


def _state_that_moved(
    member: LayerEntry, stored: list[LayerEntry], present: list[LayerEntry], matching: Matching
) -> State:
    """Returns a neighbour's stored output range, if the old graph rounded the same tensor there."""
    layer, key = member.layer, "output_quantizer_0"
    if isinstance(layer, FakeQuant):  # It follows a layer that is float in the present graph.
        if (maker := keras_api.producer(keras_api.first_input(layer))) is None:
            return {}
        if before := next((m for m in present if m.layer is maker.operation), None):
            counterpart = None if key in before.states else matching.counterparts.get(before)
        else:  # That layer has no variables left.
            counterpart = matching.leftover(stored, maker.operation.name)
        return counterpart.states.get(key, {}) if counterpart else {}
    # The old graph had a weight and then a product, where the present graph has one layer.
    counterpart = matching.counterparts.get(member)
    later = stored[stored.index(counterpart) + 1 :] if counterpart and layer.plan.row.view else []
    unclaimed = (m for m in later if m not in matching.counterparts.values())
    product = next((m for m in unclaimed if "matmul" in m.name or "einsum" in m.name), None)
    return product.states.get(key, {}) if product else {}


def _kernel_states(stored: list[LayerEntry], matching: Matching) -> Iterator[tuple[int, State]]:
    """Yields the id of each kernel's variable, with the stored state of the kernel's quantizer."""
    for member in stored:
        for number, kernel in enumerate(matching.kernels_of(member)):
            yield id(kernel), member.states.get(f"weight_quantizer_{number}", {})


def _restore_weight_range(
    wrapper: Quantized, quantizer: WeightQuantizer, old: State, by_kernel: dict[int, State]
) -> dict[Item, keras.Variable]:
    wrapper = next(w for w in layers_of(wrapper, Quantized) if quantizer in w.weight_quantizers)
    number = list(wrapper.weight_quantizers).index(quantizer)
    old = old or by_kernel.get(id(rounded_variables(wrapper)[number]), {})
    if "bounds" in old:
        quantizer.grow("bounds")
    landed = _assign(old, _variables(quantizer))
    if not quantizer.stores_range or old.get("bounds") in landed:
        return landed
    columns: Any = getattr(wrapper.layer, "columns", None)  # Some gates of a cell's kernel.
    bounds = old["bounds"].read()[..., slice(*columns)] if columns and "bounds" in old else None
    if bounds is not None and bounds.shape == tuple(quantizer.bounds.shape):
        quantizer.bounds.assign(bounds)
    else:
        quantizer.fit_range(wrapper.step().weights_to_round()[number][1])
    return landed


def _fill_from_sources(model: keras.Model) -> list[FakeQuant]:
    """Fills the empty range of each quantizer that only rounds moved values, from its sources.

    Returns the quantizers that still have no range.
    """
    sources = {q: [q.arrival.source] for q in layers_of(model, FakeQuant)}
    for wrapper in layers_of(model, Quantized):
        for step in map(wrapper.step, range(len(wrapper.links))):
            if step.plan.row.range is Range.OPERANDS and not step.plan.row.fills:
                sources |= {q: list(step.link.sources.values()) for q in step.outputs}
    for quantizer, own in sources.items():
        givers = [getattr(source, "quantizer", None) for source in own]
        known = [q for q in givers if isinstance(q, FakeQuant) and q.has_range() and q.axis is None]
        is_empty = quantizer.observes and quantizer.axis is None and not np.any(quantizer.bounds)
        if is_empty and len(known) == len(givers):
            ends = np.array([q.range for q in known])
            quantizer.set_range([ends.min(), ends.max()])
    return [quantizer for quantizer in sources if not quantizer.has_range()]


def _warn_of_missing(quantizers: list[FakeQuant]) -> None:
    for quantizer in quantizers:
        quantizer.arrival.was_not_stored = True
    if names := list(dict.fromkeys((q.path or q.name).partition("/")[0] for q in quantizers)):
        more = f" and {len(names) - _LAYERS_NAMED} more" * (len(names) > _LAYERS_NAMED)
        warnings.warn(
            f"These weights have no ranges for {names[:_LAYERS_NAMED]}{more}, which the model did "
            "not round when they were saved. Call `keras_qdq.calibrate(model, data)`, which fills "
            "just those ranges.",
            stacklevel=2,
        )
