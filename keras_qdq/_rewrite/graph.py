"""A graph of symbolic calls that is independent of any Keras model."""

import dataclasses
import graphlib
from collections.abc import Callable
from typing import Any

import keras

from keras_qdq._catalog.parts import CannotExpand
from keras_qdq._graph.graph import nodes_behind
from keras_qdq._internals.keras_api import Call, get_mask, producer, serial_number


@dataclasses.dataclass(frozen=True)
class CallGraph:
    calls: list[Call]
    """The calls, each after the calls that it reads from."""
    outputs: Any
    training_only: frozenset[Call] = frozenset()
    """The calls whose results are not used in inference."""
    inference_only: frozenset[Call] = frozenset()
    given_mode: frozenset[Call] = frozenset()
    """The calls to which a traced layer passes on its own `training`."""


def tensors_in(structure: Any) -> list[keras.KerasTensor]:
    return [x for x in keras.tree.flatten(structure) if isinstance(x, keras.KerasTensor)]


def tensors_and_masks(args: Any, kwargs: dict[str, Any]) -> list[keras.KerasTensor]:
    """Returns the symbolic arguments and their masks, each once."""
    tensors = tensors_in((args, kwargs))
    masks = tensors_in([get_mask(x) for x in tensors])
    return list({id(x): x for x in tensors + masks}.values())


def substitute(structure: Any, replace: Callable[[keras.KerasTensor], Any]) -> Any:
    """Returns `structure` with `replace` applied to each symbolic tensor."""
    return keras.tree.map_structure(
        lambda x: replace(x) if isinstance(x, keras.KerasTensor) else x, structure
    )


def calls_behind(
    outputs: Any, producer_of: Callable[[keras.KerasTensor], Call | None] = producer
) -> list[Call]:
    """Returns all calls that `outputs` depend on, in an order in which they can run."""
    try:
        return nodes_behind(
            tensors_in(outputs), producer_of, lambda c: c.inputs, lambda c: id(c.outputs[0])
        )
    except graphlib.CycleError as error:
        raise CannotExpand("it calls its layers in a different order in training") from error


def in_source_order(calls: list[Call]) -> list[Call]:
    """Sorts the calls of a trace as its code made them, but each after the calls that it reads."""
    producers = {id(y): call for call in calls for y in call.outputs}
    outputs = [call.outputs for call in sorted(calls, key=serial_number)]
    return calls_behind(outputs, lambda x: producers.get(id(x)))


class Values:
    """Maps the tensors of one graph to their counterparts in another graph."""

    def __init__(self) -> None:
        self._by_id: dict[int, Any] = {}

    def bind(self, old: Any, new: Any) -> None:
        pairs = zip(keras.tree.flatten(old), keras.tree.flatten(new), strict=True)
        self._by_id.update({id(key): value for key, value in pairs})

    def __contains__(self, tensor: keras.KerasTensor) -> bool:
        return id(tensor) in self._by_id

    def __getitem__(self, structure: Any) -> Any:
        return substitute(structure, lambda x: self._by_id.get(id(x), x))
