"""Joins a layer's inference trace and training trace into one graph."""

import collections
import dataclasses
from collections.abc import Hashable
from typing import Any

import keras
import numpy as np

from keras_qdq._catalog.inert import TrainingSwitch
from keras_qdq._catalog.parts import CannotExpand
from keras_qdq._internals.keras_api import Call
from keras_qdq._rewrite.graph import CallGraph, Values, calls_behind


def fingerprints(graph: CallGraph, inputs: list[Any], lasting: set[int]) -> dict[Hashable, Call]:
    """Returns the calls of a trace by keys that are the same for the same call in another trace.

    A layer whose id is in `lasting` is keyed by its identity. All other operations are made anew in
    each trace, so they are keyed by what they compute.
    """
    keys: dict[int, Hashable] = {id(x): ("input", n) for n, x in enumerate(inputs)}
    times_seen: collections.Counter[Hashable] = collections.Counter()
    calls: dict[Hashable, Call] = {}
    for call in graph.calls:
        what: Hashable = id(call.operation)
        if what not in lasting:
            arguments = keras.tree.flatten((call.args, _without_training(call.kwargs)))
            values = tuple(keys.get(id(value)) or _value_key(value) for value in arguments)
            what = hash((type(call.operation), repr(settings(call.operation)), values))
        key = (what, times_seen[what])
        times_seen[what] += 1
        calls[key] = call
        keys.update({id(output): (key, n) for n, output in enumerate(call.outputs)})
    return calls


def settings(operation: keras.Operation) -> dict[str, Any]:
    """Returns the arguments that an operation was constructed with, except for its name."""
    if isinstance(operation, keras.Layer):
        return {name: value for name, value in operation.get_config().items() if name != "name"}
    return {k: v for k, v in vars(operation).items() if k != "name" and not k.startswith("_")}


def merge(
    inference: CallGraph, training: CallGraph, inputs: list[Any], lasting: set[int]
) -> CallGraph:
    """Merges both traces into one graph, with a `TrainingSwitch` wherever arguments differ."""
    inferring, learning = (fingerprints(graph, inputs, lasting) for graph in (inference, training))
    shared = Values()
    for key in inferring.keys() & learning.keys():
        shared.bind(learning[key].outputs, inferring[key].outputs)
    calls: list[Call] = []

    def switch(plain: Any, in_training: Any) -> Any:
        if plain is in_training:
            return plain
        if not all(isinstance(x, keras.KerasTensor) for x in (plain, in_training)):
            if _value_key(plain) == _value_key(in_training):
                return plain
            raise CannotExpand("it passes different arguments in training and inference")
        if plain.shape != in_training.shape:
            raise CannotExpand("its tensors have different shapes in training and inference")
        output = keras.KerasTensor(plain.shape, plain.dtype)
        calls.append(Call(TrainingSwitch(), (plain, in_training), {}, [output]))
        return output

    def join(plain: Any, in_training: Any) -> Any:
        try:
            return keras.tree.map_structure(switch, plain, shared[in_training])
        except (TypeError, ValueError) as error:
            raise CannotExpand("its nested arguments or results differ in training") from error

    given_mode = set()
    for key, call in inferring.items():
        if (match := learning.get(key)) is not None:
            is_explicit = "training" in call.kwargs | match.kwargs
            args = join(call.args, match.args)
            kwargs = join(_without_training(call.kwargs), _without_training(match.kwargs))
            call = dataclasses.replace(call, args=args, kwargs=kwargs | _pinned(call, match))
            if is_explicit and "training" not in call.kwargs:
                given_mode.add(call)
        calls.append(call)
    training_only = []
    for call in (call for key, call in learning.items() if key not in inferring):
        mode = call.kwargs.get("training")
        kwargs = shared[_without_training(call.kwargs) if mode else call.kwargs]
        training_only.append(dataclasses.replace(call, args=shared[call.args], kwargs=kwargs))
        given_mode.update(training_only[-1:] if mode else ())
    inference_only = frozenset(call for key, call in inferring.items() if key not in learning)
    outputs = join(inference.outputs, training.outputs)
    producers = {id(output): call for call in calls + training_only for output in call.outputs}
    ordered = calls_behind(outputs, lambda x: producers.get(id(x)))
    return CallGraph(
        ordered, outputs, frozenset(training_only), inference_only, frozenset(given_mode)
    )


def _pinned(plain: Call, in_training: Call) -> dict[str, bool]:
    """Returns `training` as a keyword argument, if the layer gets the same value in both modes."""
    modes = plain.kwargs.get("training"), in_training.kwargs.get("training")
    if modes == (True, False):
        raise CannotExpand("it inverts the `training` flag")
    return {"training": True} if modes[0] else {"training": False} if modes[1] is False else {}


def _without_training(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name != "training"}


def _value_key(value: Any) -> Hashable:
    if isinstance(value, keras.Variable | keras.KerasTensor):
        return id(value)
    if hasattr(value, "shape"):
        # NumPy does not convert a scalar tensor of bfloat16, but it does convert a vector.
        return tuple(value.shape), np.asarray(value[None]).tobytes()
    return repr(value)
