"""Copies of Keras layers that are made attribute by attribute, with no config."""

import functools
import operator
import types
from collections.abc import Callable
from typing import Any

import keras
from keras.src.ops.node import Node
from keras.src.utils.tracking import Tracker

_HISTORY = ("_inbound_nodes", "_outbound_nodes")


def twin_of(model: keras.Layer, own_variables: list[keras.Variable]) -> Any:
    """A copy of `model`, layer by layer, whose settings can change without touching the model's.

    It shares all variables but `own_variables`, and is for calling on real tensors only.
    """
    return _copy(model, own_variables, is_independent=False)


def clone_of(layer: keras.Layer) -> Any:
    """A copy that shares no variable with `layer`, and can be put in a graph of its own."""
    return _copy(layer, layer.variables, is_independent=True)


def _copy(root: keras.Layer, own_variables: list[keras.Variable], is_independent: bool) -> Any:
    def new_variable(v: keras.Variable) -> keras.Variable:
        # A tape watches only a variable that was made trainable, whatever it is set to later.
        is_watched = is_independent and v.value.trainable
        return keras.Variable(v.numpy(), dtype=v.dtype, trainable=is_watched, name=v.name)

    # Each entry keeps its original alive, so that no id is used again.
    seen: dict[int, tuple[Any, Any]] = {id(v): (v, new_variable(v)) for v in own_variables}
    objects = (keras.Operation, keras.random.SeedGenerator, Node) + (Tracker,) * is_independent

    def copy(value: Any) -> Any:
        if id(value) in seen:
            return seen[id(value)][1]
        if isinstance(value, objects):
            seen[id(value)] = value, (twin := object.__new__(type(value)))
            for name, entry in vars(value).items():
                history = [] if is_independent else entry
                vars(twin)[name] = history if name in _HISTORY else copy(entry)
            vars(twin).update(_losses=[], _loss_ids=set())
            return twin
        seen[id(value)] = value, value
        parts, rebuild = _take_apart(value)
        may_change = is_independent and isinstance(value, list | dict | set)
        if any(map(operator.is_not, parts, copies := list(map(copy, parts)))) or may_change:
            seen[id(value)] = value, rebuild(copies)
        return seen[id(value)][1]

    return copy(root)


def _take_apart(value: Any) -> tuple[list[Any], Callable[[Any], Any]]:
    """What a container or a function holds, and a way to make one like it that holds others."""
    if isinstance(value, dict):
        return list(value.items()), dict
    for kind in (list, set, frozenset, tuple):
        if isinstance(value, kind):
            return list(value), getattr(value, "_make", kind)
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__], lambda new: types.MethodType(*new)
    if isinstance(value, functools.partial):
        parts = [value.func, value.args, value.keywords]
        return parts, lambda new: functools.partial(new[0], *new[1], **new[2])
    if isinstance(value, types.CellType) and value != types.CellType():
        return [value.cell_contents], lambda new: types.CellType(*new)
    if not isinstance(value, types.FunctionType):
        return [], list

    def function(new: Any) -> Any:
        made = types.FunctionType(value.__code__, value.__globals__, None, *new[:2])
        made.__kwdefaults__ = new[2]
        return functools.update_wrapper(made, value)

    return [value.__defaults__, value.__closure__, value.__kwdefaults__], function
