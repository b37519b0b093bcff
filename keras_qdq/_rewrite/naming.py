"""The names of a quantized model's layers, which are the same in every run."""

import collections
import re
from collections.abc import Iterable
from typing import Any

import keras

from keras_qdq._catalog import registry
from keras_qdq._catalog.parts import Primitive
from keras_qdq._internals.keras_api import Call, producer


def steady_names(calls: list[Call]) -> dict[Call, str]:
    """Returns stable names for the operations that a trace made. Keras's counters vary by run."""
    names, counts = {}, collections.Counter[str]()
    for call in calls:
        if isinstance(call.operation, Primitive) or not registry.is_layer(call.operation):
            name = re.sub(r"_\d+$", "", call.operation.name)
            names[call] = f"{name}_{counts[name]}" if counts[name] else name
            counts[name] += 1
    return names


class LayerNames:
    def __init__(self, inputs: Any) -> None:
        self._taken = {x.name for x in keras.tree.flatten(inputs)}
        self._proposed: dict[int, tuple[keras.Operation, str]] = {}

    def propose(self, layer: keras.Operation, name: str) -> keras.Operation:
        self._proposed.setdefault(id(layer), (layer, name))
        return layer

    def settle(self, outputs: Iterable[tuple[keras.KerasTensor, str]] = ()) -> None:
        """Makes all names unique. The `outputs` get theirs first, since losses refer to them."""
        first = {}
        for output, name in outputs:
            if (call := producer(output)) is not None:
                first[id(call.operation)] = call.operation, name
        rest = {key: proposed for key, proposed in self._proposed.items() if key not in first}
        repeats: collections.Counter[str] = collections.Counter()
        for layer, proposed in (*first.values(), *rest.values()):
            name = proposed
            while name in self._taken:
                repeats[proposed] += 1
                name = f"{proposed}_{repeats[proposed]}"
            self._taken.add(name)
            layer.name = name
