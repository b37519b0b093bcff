"""Chooses the formats of layers that only move or select values, from what their readers need.

Such a layer computes nothing. So it must not round a tensor more coarsely than later layers need,
nor widen a range that other layers read.
"""

import collections
from collections.abc import Container, Iterator, Sequence
from typing import Any

import keras

from keras_qdq._catalog.registry import row_of
from keras_qdq._catalog.rows import is_float
from keras_qdq._catalog.selecting import is_comparison
from keras_qdq._internals.keras_api import Call
from keras_qdq._rewrite import loops
from keras_qdq._rewrite.flatten import FlatModel
from keras_qdq._rewrite.graph import tensors_in
from keras_qdq._schemes import QuantSpec, stored_activations

FOR_FLOAT = "it only moves values that a float layer reads or has made"


class Moves:
    def __init__(self, flat: FlatModel, unrounded: Container[Call]) -> None:
        self._flat, self._unrounded = flat, unrounded
        self._calls = [call for call in flat.graph.calls if not flat.origin(call).training_only]
        self._producers = {id(y): call for call in self._calls for y in call.outputs}
        self._readers = collections.Counter(map(id, tensors_in(flat.graph.outputs)))
        self._needs: dict[int, list[QuantSpec | None]] = collections.defaultdict(list)
        """The formats in which each tensor is finally read. None stands for float."""
        for y in self._float_outputs():
            self._needs[id(y)].append(None)
        for call in reversed(self._calls):
            self._readers.update(set(map(id, _operands(call))))
            for x, needs in self._needs_of(call):
                self._needs[id(x)] = list({*self._needs[id(x)], *needs})

    def stays_float(self, call: Call) -> bool:
        """Whether `call` moves values that are needed in float."""
        return self._moves(call) and None in self._needs_behind(call)

    def widest_need(self, call: Call, own: QuantSpec) -> QuantSpec:
        """Returns the format in which `call` moves values. A matching rule takes priority."""
        if not self._moves(call) or self._flat.origin(call).rule is not None:
            return own
        wider = [spec for spec in self._needs_behind(call) if spec and spec.num_bits > own.num_bits]
        return loops.widest([own, *sorted(wider, key=repr)])

    def has_other_readers(self, x: keras.KerasTensor) -> bool:
        """Whether more than one layer reads values on the grid that `x` lies on."""
        while self._readers[id(x)] <= 1:
            call = self._producers.get(id(x))
            row = call and row_of(call.operation)
            if call is None or not row or not row.inherits_range or len(_operands(call)) != 1:
                return False
            if sum(self._readers[id(y)] for y in call.outputs) > 1:
                break
            (x,) = _operands(call)
        return True

    def _moves(self, call: Call) -> bool:
        row = row_of(call.operation)
        has_format = stored_activations(self._flat.origin(call).scheme) is not None
        return bool(row and has_format and row.only_moves(call.args, call.kwargs))

    def _needs_behind(self, call: Call) -> list[QuantSpec | None]:
        return [need for y in call.outputs for need in self._needs[id(y)]]

    def _needs_of(self, call: Call) -> Iterator[tuple[Any, Sequence[QuantSpec | None]]]:
        origin, operands = self._flat.origin(call), _operands(call)
        spec = origin.reads or stored_activations(origin.scheme)
        if isinstance(call.operation, loops.FlatLoop) and spec:
            specs = loops.input_specs(call.operation.body, spec)
            given = keras.tree.flatten(call.args[:2])
            yield from ((x, [own]) for x, own in zip(given, specs, strict=False))
        elif self._moves(call) or origin.is_identity:
            yield from ((x, self._needs_behind(call)) for x in operands)
        # Calls without an origin only compute masks.
        elif id(call.outputs[0]) in self._flat.origins:
            yield from ((x, [None if self._is_float(call) else spec]) for x in operands)

    def _is_float(self, call: Call) -> bool:
        has_format = stored_activations(self._flat.origin(call).scheme) is not None
        is_known = row_of(call.operation) is not None or is_comparison(call.operation)
        return not (has_format and is_known) or call in self._unrounded

    def _float_outputs(self) -> list[keras.KerasTensor]:
        """Returns the model's outputs that hold only values computed by float layers."""
        floats: set[int] = set()
        for call in self._calls:
            operands = set(map(id, _operands(call)))
            if (operands and operands <= floats) if self._moves(call) else self._is_float(call):
                floats.update(map(id, call.outputs))
        return [y for y in tensors_in(self._flat.graph.outputs) if id(y) in floats]


def _operands(call: Call) -> list[keras.KerasTensor]:
    row = row_of(call.operation)
    return row.operands(call.args, call.kwargs) if row else list(filter(is_float, call.inputs))
