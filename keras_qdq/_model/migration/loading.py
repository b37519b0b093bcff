"""Taking over from Keras and TensorFlow, where stored positions do not fit today's model."""

import json
from typing import Any

import keras
import numpy as np

from keras_qdq._internals import keras_api, tf_api
from keras_qdq._model.migration import inventory, slots
from keras_qdq._model.migration.inventory import LayerEntry
from keras_qdq._model.migration.matching import Address, Matching, fits_by_position, match
from keras_qdq._model.migration.ranges import restore_ranges
from keras_qdq._saving import FORMAT_VERSION, BaseLayer, check_version
from keras_qdq.layers._control import layers_of, target_holders
from keras_qdq.layers._quantized import Quantized

_RECORD = "made_for"


def source_addresses(source: keras.Layer) -> list[Address]:
    """Returns the address of each weight. The last name in an address is the weight's name."""
    found: dict[int, Address] = {}
    for names, layer in keras_api.walk(source):
        for position, weight in enumerate(keras_api.own_weights(layer)):
            found.setdefault(id(weight), ([*names, weight.name], position))
    return [found.get(id(weight), ([weight.name], 0)) for weight in source.weights]


def record_origin(model: Any, store: Any) -> None:
    """Records the format version, the target and the source's layout in a weights file.

    A later release then need not guess what the file was made for.
    """
    wrappers = layers_of(model, Quantized)
    record = {
        "format_version": FORMAT_VERSION,
        "target": next((holder.target_name for holder in target_holders(model)), None),
        "source_weights": model.source_addresses,
        "layers": {w.name: [w.source_path(), w.placement.source_weights] for w in wrappers},
    }
    store[_RECORD] = np.frombuffer(json.dumps(record).encode(), np.uint8)


def load_h5(model: Any, store: Any) -> None:
    """Loads a weights file whose positions do not fit, and tells Keras to skip those layers.

    Keras calls this as it reaches the model.
    """
    if _RECORD in store.keys():  # noqa: SIM118
        record = json.loads(np.asarray(store[_RECORD]).tobytes())
        check_version(record["format_version"], f"The weights of model {model.name!r} were")
        addresses = model.source_addresses or record["source_weights"]
        keras_api.set_untracked(model, source_addresses=addresses)
    if has_old_graph(model) or (loading := keras_api.weights_being_loaded()) is None:
        return
    stored = inventory.members_of_h5(loading.group)
    present = inventory.members_of_model(model, by_class=True)
    if _is_current(stored, present) or not (
        matching := match(stored, present, model.source_addresses)
    ):
        return
    landed = _restore(model, stored, present, matching)
    loading.skip(keras_api.sublayers(model))
    old = slots.trained_in_old_order(model, stored, present, matching, landed)
    ours = set(map(id, model.trainable_variables))
    for holder, group in loading.holders:  # The model itself, and any around it.
        optimizer = getattr(holder, "optimizer", None)
        new = getattr(holder, "trainable_variables", [])
        if optimizer is not None and "optimizer" in group and ours:
            first = next(n for n, variable in enumerate(new) if id(variable) in ours)
            then = [*new[:first], *old, *(v for v in new[first:] if id(v) not in ours)]
            slots.restore_h5_slots(optimizer, group["optimizer/vars"], then, new)
            loading.skip([optimizer, getattr(optimizer, "inner_optimizer", optimizer)])


def load_checkpoint(model: Any, saved: tf_api.SavedGraph, node: int) -> None:
    """Loads a checkpoint whose positions do not fit the model.

    TensorFlow calls this as it reaches the model's node, before any of that node's children.
    """
    stored = inventory.members_of_checkpoint(saved, node)
    present = inventory.members_of_model(model, by_class=False)
    if has_old_graph(model) or _is_current(stored, present):
        return
    # A layer in a list is not in a checkpoint, but the optimizer has its variables.
    nodes = {item.handle for member in stored for item in member.floats}
    nodes |= {item.handle for m in stored for state in m.states.values() for item in state.values()}
    optimizer = saved.children(saved.children(node).get("optimizer"))
    trained = saved.children(optimizer.get("_trainable_variables")).values()
    loose = [inventory.checkpoint_item(saved, n) for n in trained if n not in nodes]
    if matching := match(stored, present, model.source_addresses, loose):
        landed = _restore(model, stored, present, matching)
        slots.reorder_checkpoint_slots(saved, model, nodes | {i.handle for i in landed}, landed)
        saved.keep_children(saved.children(node)["_operations"], {})
        new_slots = getattr(getattr(model, "optimizer", None), "variables", [])
        tracked = tf_api.tracked_variables(model.operations)
        saved.count_as_restored([*model.variables, *new_slots, *tracked])


def has_old_graph(model: keras.Model) -> bool:
    """Whether `model` came from a `.keras` file of an older format, and so has an old graph."""
    return any(wrapper.placement.format_version < 3 for wrapper in layers_of(model, Quantized))


def _is_current(stored: list[LayerEntry], present: list[LayerEntry]) -> bool:
    def count_histories(members: list[LayerEntry]) -> int:
        return sum("history" in state for member in members for state in member.states.values())

    return fits_by_position(stored, present) and count_histories(stored) == count_histories(present)


def _restore(
    model: keras.Model, stored: list[LayerEntry], present: list[LayerEntry], matching: Matching
) -> slots.Landed:
    for item, variable in matching.floats.items():
        variable.assign(item.read())
    for layer in layers_of(model, keras.layers.Normalization):
        layer.finalize_state()
    for layer in layers_of(model, BaseLayer):
        layer.records.clear()
    return matching.floats | restore_ranges(model, stored, present, matching)
