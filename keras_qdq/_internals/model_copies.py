"""Copies of Keras layers that are made attribute by attribute, with no config."""

import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src.ops.node import Node
from keras.src.utils.tracking import Tracker

_LIBRARIES = ("keras.", "keras_qdq.", "tensorflow.", "numpy")
_ATOMS, _CONTAINERS = (str, int, float, type(None)), (list, dict, set, tuple)
_HISTORY = ("_inbound_nodes", "_outbound_nodes")


def copy_sharing_weights(model: keras.Layer, own_variables: list[keras.Variable]) -> Any:
    """Returns a copy of `model` whose layers' settings can change without touching the original.

    The copy shares all variables but `own_variables`, and may be called on real tensors only.
    """
    return _copy(model, own_variables, is_independent=False)


def clone_of(layer: keras.Layer) -> Any:
    """Returns a copy that shares no variable with `layer`, and can be put in another graph."""
    return _copy(layer, layer.variables, is_independent=True)


def clone_with_reach(
    layer: keras.Layer, reached: list[tuple[keras.Variable, keras.Variable]]
) -> Any:
    """Clones a layer whose code reaches other layers through closures or globals.

    `reached` pairs each variable of those layers with the variable that the clone is to use.
    """
    clone = _copy((layer, type(layer).call), layer.variables, True, reached)
    vars(clone[0]).setdefault("call", types.MethodType(clone[1], clone[0]))
    return clone[0]


def _copy(
    root: Any, own_variables: list[keras.Variable], is_independent: bool, reached: Any = ()
) -> Any:
    def new_variable(v: keras.Variable) -> keras.Variable:
        # A tape watches only a variable that was made trainable, whatever it is set to later.
        is_watched = is_independent and v.value.trainable
        return keras.Variable(v.numpy(), dtype=v.dtype, trainable=is_watched, name=v.name)

    # Each entry keeps its original alive, so that no id is used again.
    seen: dict[int, tuple[Any, Any]] = {id(v): (v, new_variable(v)) for v in own_variables}
    seen |= {id(pair[0]): pair for pair in reached}
    objects = (keras.Operation, keras.random.SeedGenerator, Node) + (Tracker,) * is_independent

    def copy(value: Any) -> Any:
        is_empty = not is_independent and isinstance(value, _CONTAINERS) and not value
        if is_empty or isinstance(value, _ATOMS):  # Most of a layer's attributes are like these.
            return value
        if id(value) in seen:
            return seen[id(value)][1]
        if isinstance(value, objects):
            seen[id(value)] = value, (duplicate := object.__new__(type(value)))
            for name, entry in vars(value).items():
                history = [] if is_independent else entry
                vars(duplicate)[name] = history if name in _HISTORY else copy(entry)
            vars(duplicate).update(_losses=[], _loss_ids=set())
            return duplicate
        seen[id(value)] = value, value
        parts, rebuild = _take_apart(value, follows_globals=bool(reached))
        may_change = is_independent and isinstance(value, list | dict | set)
        if any(map(operator.is_not, parts, copies := list(map(copy, parts)))) or may_change:
            seen[id(value)] = value, rebuild(copies)
        return seen[id(value)][1]

    return copy(root)


def _take_apart(value: Any, follows_globals: bool) -> tuple[list[Any], Callable[[Any], Any]]:
    """Returns the parts of a container or function, and a function to rebuild it from new parts."""
    if isinstance(value, dict):
        return [list(value), list(value.values())], lambda new: dict(zip(*new, strict=True))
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

    is_followed = follows_globals and not (value.__module__ or "").startswith(_LIBRARIES)
    names = [n for n in names_in(value.__code__) if n in value.__globals__] if is_followed else []

    def function(new: Any) -> Any:
        scope = value.__globals__ | dict(zip(names, new[3:], strict=True)) if names else None
        made = types.FunctionType(value.__code__, scope or value.__globals__, None, *new[:2])
        made.__kwdefaults__ = new[2]
        return functools.update_wrapper(made, value)

    parts = [value.__defaults__, value.__closure__, value.__kwdefaults__]
    return parts + [value.__globals__[name] for name in names], function


def names_in(code: types.CodeType) -> Iterator[str]:
    """Yields the names of the globals and attributes that `code` or its inner functions may use."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():  # As for `getattr`.
            yield constant
