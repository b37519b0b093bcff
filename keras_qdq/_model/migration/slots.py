"""Giving each stored slot of an optimizer to the variable that it belongs to.

Weights files and checkpoints both list the slots in the order of the trainable variables. That
order differs between the old graph and the present one.
"""

import collections
import math
import warnings
from typing import Any

import h5py
import keras

from keras_qdq._internals import tf_api
from keras_qdq._model.migration.inventory import Item, LayerEntry
from keras_qdq._model.migration.matching import Matching

Landed = dict[Item, keras.Variable]


def trained_in_old_order(
    model: keras.Model,
    stored: list[LayerEntry],
    present: list[LayerEntry],
    matching: Matching,
    landed: Landed,
) -> list[Any]:
    """Returns the variables that the stored optimizer has trained, in its order.

    A variable that the present model lacks is represented by its stored `Item`.
    """
    position = {id(v): n for n, v in enumerate(model.trainable_variables)}
    ordered: dict[int, Any] = {}
    for member in _in_graph_order(stored, present, matching):
        floats = [landed[item] for item in member.floats if id(landed.get(item)) in position]
        is_frozen = bool(member.floats and not floats)
        steps = [
            landed.get(state["range_step"], state["range_step"])
            for path, state in sorted(member.states.items(), key=lambda p: "weight" not in p[0])
            if "range_step" in state and not (is_frozen and "weight" in path)
        ]
        steps = [step for step in steps if isinstance(step, Item) or id(step) in position]
        if member in matching.counterparts.values():
            own = sorted(floats + steps, key=lambda v: position.get(id(v), math.inf))
        else:
            own = sorted(floats, key=lambda v: matching.source_index.get(id(v), 0)) + steps
        ordered |= {id(variable): variable for variable in own}
    return list(ordered.values())


def _in_graph_order(
    stored: list[LayerEntry], present: list[LayerEntry], matching: Matching
) -> list[LayerEntry]:
    """Sorts the stored layers into the order of their graph.

    A weights file orders only the layers within one class, so the present graph decides the rest.
    """
    keys, following = {}, math.inf
    for number, member in reversed(list(enumerate(present))):
        if (counterpart := matching.counterparts.get(member)) and counterpart.place[
            0
        ] == "quantized":
            following = counterpart.place[1]
        elif counterpart:
            keys[counterpart] = following, number
    return sorted(stored, key=lambda m: keys.get(m, (m.place[1], math.inf)))


def restore_h5_slots(
    optimizer: keras.Optimizer, saved: h5py.Group, old: list[Any], new: list[keras.Variable]
) -> None:
    """Loads an optimizer's slots. `old` and `new` list the trainable variables of each graph."""
    if not optimizer.built:
        optimizer.build(new)
    by_shape: dict[Any, collections.deque[Any]] = collections.defaultdict(collections.deque)
    for number in range(len(saved)):
        by_shape[saved[str(number)].shape].append(saved[str(number)])
    slots = dict(zip(_slot_names(optimizer, new), optimizer.variables, strict=True))
    gone = {f"of_{id(item)}_": item.shape for item in old if isinstance(item, Item)}
    pairs: list[tuple[str, Any]] = []
    for name in _slot_names(optimizer, old):
        shapes = [shape for mark, shape in gone.items() if mark in name]
        alike = by_shape[shapes[0] if shapes else tuple(slots[name].shape)]
        pairs.append((name, alike.popleft() if alike else None))
    if len(pairs) != len(saved) or any(values is None for name, values in pairs if name in slots):
        warnings.warn(
            f"The saved optimizer differs from {optimizer.name!r}, or has trained other layers, so "
            "its state is not loaded. Compile the model as it was when it was saved, with the same "
            "layers frozen.",
            stacklevel=2,
        )
        return
    for name, values in pairs:
        if name in slots:
            slots[name].assign(values[()])


def _slot_names(optimizer: keras.Optimizer, variables: list[Any]) -> list[str]:
    """Returns the names of the slots that such an optimizer would have for `variables`.

    Each name contains the id of the slot's variable.
    """
    fresh = type(optimizer).from_config(optimizer.get_config())
    tiny = [keras.Variable("zeros", (1,) * len(v.shape), name=f"of_{id(v)}_") for v in variables]
    fresh.build(tiny)
    return [v.name if "of_" in v.name else f"{v.name}_{n}" for n, v in enumerate(fresh.variables)]


def reorder_checkpoint_slots(
    saved: tf_api.SavedGraph, model: keras.Model, nodes: set[int], landed: Landed
) -> None:
    """Renumbers each optimizer's lists, for TensorFlow to restore. `nodes` are the model's."""
    position = {id(v): n for n, v in enumerate(model.trainable_variables)}
    moved = {item.handle: position.get(id(variable)) for item, variable in landed.items()}
    for optimizer in saved.optimizers():
        lists = saved.children(optimizer)
        trained = list(saved.children(lists["_trainable_variables"]).values())
        if not (ours := [n for n, node in enumerate(trained) if node in nodes]):
            continue
        names = {}  # The optimizer may train a larger model, with variables before and after ours.
        for n, node in enumerate(trained):
            if node not in nodes:
                names[str(n)] = str(n if n < ours[0] else n + len(position) - len(ours))
            elif (new := moved.get(node)) is not None:
                names[str(n)] = str(ours[0] + new)
        repeated = lists.pop("_variables")  # This list repeats the entries of the other lists.
        saved.keep_children(repeated, {}, drops_values=False)
        for node in lists.values():
            if all(map(str.isdigit, saved.children(node))):
                saved.keep_children(node, names)
