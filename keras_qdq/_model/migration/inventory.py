"""The variables of a weights file, of a checkpoint and of a model, each listed in the same way."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any

import h5py
import keras
import numpy as np

from keras_qdq._internals import keras_api, tf_api
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._quantizer import Quantizer
from keras_qdq.layers._recurrence import Recurrence

_QUANTIZER_KEY = re.compile(r"(fake_quant|entry|(weight|output|inner_\d+)_quantizer)(_\d+)?")
_QUANTIZER_VARIABLES = ("range_step", "enabled", "live", "bounds", "history")


@dataclasses.dataclass(frozen=True, eq=False)
class Item:
    """One variable."""

    owners: tuple[str, ...]
    """The names of the layers around it, from the outermost in."""
    labels: frozenset[int | str]
    """The variable's position in its layer, or its name, or both."""
    shape: tuple[int, ...]
    handle: Any
    """The variable of a model, the data set of a weights file, or a checkpoint's node number."""
    read: Callable[[], np.ndarray]
    is_unused: bool = False
    """True for a layer's first variable, which a tie has replaced but a checkpoint still holds."""


@dataclasses.dataclass(eq=False)
class LayerEntry:
    """A layer of the model's graph, or of a loop's body."""

    place: tuple[Any, ...]
    """The position by which Keras or TensorFlow would find the layer."""
    name: str
    floats: list[Item] = dataclasses.field(default_factory=list)
    """The weights that the float model has too."""
    states: dict[str, dict[str, Item]] = dataclasses.field(default_factory=dict)
    """The variables of each quantizer or wrapper, keyed by attribute path and then by name."""
    layer: Any = None
    """The layer itself, if the entry comes from a model and not from a file."""

    def layout(self) -> tuple[Any, ...]:
        """Returns a key that is equal for two entries that load into each other by position."""
        trained = {path: "range_step" in state for path, state in self.states.items()}
        return self.place, sorted(item.shape for item in self.floats), trained


def members_of_model(model: keras.Model, *, by_class: bool) -> list[LayerEntry]:
    """Lists a model's layers in the order of its graph.

    Set `by_class` to number the layers within each class, as a weights file does. A checkpoint
    numbers all layers together.
    """
    members, classes = [], list[str]()
    for number, layer in enumerate(model.layers if by_class else model.operations):
        classes.append(key := keras_api.saved_key(layer))
        place = (key, classes.count(key) - 1) if by_class else (number,)
        if isinstance(layer, Recurrence):
            inner = members_of_model(layer.body, by_class=by_class)
            members += [dataclasses.replace(m, place=(*place, *m.place)) for m in inner]
        elif getattr(layer, "weights", None):
            _add_layer(member := LayerEntry(place, layer.name, layer=layer), layer, (), set())
            members.append(member if by_class else _as_checkpointed(member))
    return members


def _as_checkpointed(member: LayerEntry) -> LayerEntry:
    tracked = {id(variable): variable for variable in tf_api.tracked_variables([member.layer])}
    held = {id(item.handle) for item in member.floats}
    unused = {v.name: v for key, v in tracked.items() if key not in held}
    member.floats = [
        dataclasses.replace(item, handle=unused[item.handle.name], is_unused=True)
        if id(item.handle) not in tracked and item.handle.name in unused
        else item
        for item in member.floats
    ]
    return member


def _add_layer(
    member: LayerEntry, layer: keras.Layer, names: tuple[str, ...], seen: set[int]
) -> None:
    items = [
        Item(names, frozenset({n, v.name}), tuple(v.shape), v, v.numpy)
        for n, v in enumerate(keras_api.own_weights(layer))
    ]
    if not isinstance(layer, Quantizer | Quantized):
        member.floats += items
    elif items:
        member.states[_state_path(names)] = {item.handle.name: item for item in items}
    for child in keras_api.sublayers(layer, recursive=False):
        if id(child) not in seen:
            seen.add(id(child))
            _add_layer(member, child, (*names, child.name), seen)


def _state_path(names: tuple[str, ...]) -> str:
    return "/".join(re.sub(r".+_(?=inner_\d)", "", name) for name in names)


def members_of_h5(model: h5py.Group) -> list[LayerEntry]:
    """Lists a weights file's layers by class, and within each class in the order of the graph."""

    def place_of(key: str) -> tuple[str, int]:
        cls, number = re.findall(r"(.*?)(?:_(\d+))?$", key)[0]
        return cls, int(number or 0)

    members, layers = [], model.get("layers", {})
    for key in sorted(layers, key=place_of):
        group, place = layers[key], place_of(key)
        if place[0] == "recurrence":
            inner = members_of_h5(group["body"])
            members += [dataclasses.replace(m, place=(*place, *m.place)) for m in inner]
            continue
        member = LayerEntry(place, _name_of(group))
        _add_group(member, group, key, (), ())
        members += [member] * bool(member.floats or member.states)
    return members


def _name_of(group: h5py.Group) -> str:
    return str(group["vars"].attrs.get("name", "")) if "vars" in group else ""


def _add_group(
    member: LayerEntry, group: h5py.Group, key: str, keys: tuple[str, ...], names: tuple[str, ...]
) -> None:
    own = group.get("vars", {})
    arrays = [own[str(n)] for n in range(sum(map(str.isdigit, own)))]
    items = [
        Item(names, frozenset({n}), array.shape, array, lambda array=array: array[()])  # type: ignore[misc]
        for n, array in enumerate(arrays)
    ]
    if items and _QUANTIZER_KEY.fullmatch(key):
        variables = _QUANTIZER_VARIABLES[0 if items[0].shape else 1 :]
        member.states["/".join(keys)] = dict(zip(variables, items, strict=False))
    elif items and not keys and member.place[0].startswith("quantized"):
        member.states[""] = {"statistics_live": items[0]}
    else:
        member.floats += items
    for inner, child in group.items():
        if inner != "vars":
            own_name = filter(None, [_name_of(child)])
            _add_group(member, child, inner, (*keys, inner), (*names, *own_name))


def members_of_checkpoint(saved: tf_api.SavedGraph, model: int) -> list[LayerEntry]:
    """Lists a checkpoint's layers in the order of the graph. `model` is the model's node number."""
    members = []
    for key, node in saved.children(saved.children(model).get("_operations")).items():
        if "body" in (children := saved.children(node)):
            inner = members_of_checkpoint(saved, children["body"])
            members += [dataclasses.replace(m, place=(int(key), *m.place)) for m in inner]
            continue
        member = LayerEntry((int(key),), "")
        for keys, variable in _variables_in(saved, node, (), set()):
            item = checkpoint_item(saved, variable)
            siblings = saved.children(saved.at(node, keys[:-1]))
            if "enabled" in siblings or keys == ("statistics_live",):
                member.states.setdefault("/".join(keys[:-1]), {})[keys[-1]] = item
            else:
                member.floats.append(item)
        # The names of a quantizer's variables start with that of the graph's layer that holds it.
        items = [item for state in member.states.values() for item in state.values()]
        if items := items or member.floats:
            member.name = min(item.owners[:1] or ("",) for item in items)[0]
            members.append(member)
    return members


def checkpoint_item(saved: tf_api.SavedGraph, node: int) -> Item:
    *owners, name = saved.variable_name(node).split("/")
    shape = saved.shape(node)
    return Item(tuple(owners), frozenset({name}), shape, node, lambda: saved.value(node))


def _variables_in(
    saved: tf_api.SavedGraph, node: int, keys: tuple[str, ...], seen: set[int]
) -> Iterator[tuple[tuple[str, ...], int]]:
    if saved.variable_name(node):
        yield keys, node
    for key, child in saved.children(node).items():
        if child not in seen:
            seen.add(child)
            yield from _variables_in(saved, child, (*keys, key), seen)
