"""A recurrent layer in the flat graph: a loop, whose body is a flat graph of its own."""

import dataclasses
import inspect
from typing import Any

import keras
import numpy as np

from keras_qdq import _schemes
from keras_qdq._catalog import registry
from keras_qdq._catalog.parts import Primitive
from keras_qdq._catalog.rows import COMPUTES
from keras_qdq._internals.keras_api import Call
from keras_qdq._rewrite.graph import calls_behind
from keras_qdq._rewrite.origin import CallOrigin
from keras_qdq._schemes import QuantSpec, Role, Scheme, stored_activations, widened, with_role
from keras_qdq.layers._recurrence import LoopOptions

_PLAIN_LOOPS = [getattr(keras.layers, n) for n in ("RNN", "SimpleRNN", "LSTM", "GRU", "ConvLSTM2D")]
_LONG_STREAM, _MOST_ROOM, _LARGEST_ROOMY_STATE = 2048, 16.0, 64.0
_GATES = ("sigmoid", "hard_sigmoid", "tanh")


class FlatLoop(Primitive):
    """A symbolic placeholder for a recurrent layer. `assemble` turns it into a `Recurrence`."""

    fields = ("body", "options", "parts", "state_values")

    def call(self, sequences: Any, initial_state: Any = None, valid: Any = None) -> Any:
        raise NotImplementedError

    def compute_output_spec(self, sequences: keras.KerasTensor, *_: Any, **__: Any) -> Any:
        return self.options.output_spec(sequences, self.body.graph.outputs)


registry.add_classes(COMPUTES, FlatLoop)


def is_plain_loop(layer: keras.Operation) -> bool:
    """Whether `layer` does nothing but run its cell over time, as `RNN` does."""
    steps = "call", "inner_loop", "get_initial_state"
    return isinstance(layer, keras.layers.RNN) and all(
        any(getattr(type(layer), name) is getattr(cls, name) for cls in _PLAIN_LOOPS)
        for name in steps
    )


def arguments_of(layer: keras.Layer, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """Returns the sequences, the initial state and the mask of a call."""
    given = inspect.signature(layer.call).bind(*args, **kwargs).arguments
    return args[0], given.get("initial_state"), given.get("mask")


def options_of(layer: keras.layers.RNN, mask: Any) -> LoopOptions:
    states = keras.tree.flatten(layer.states)
    return LoopOptions(
        layer.go_backwards,
        layer.return_sequences,
        layer.return_state,
        stateful_batch=states[0].shape[0] if layer.stateful else None,
        repeats_output=mask is not None and not layer.zero_output_for_mask,
    )


def starts_nonzero(states: Any) -> bool:
    flat = keras.tree.flatten(states)
    return any(isinstance(state, keras.KerasTensor) or np.any(state) for state in flat)


def values(states: list[Any]) -> list[np.ndarray]:
    return [np.array(state) for state in states if state is not None]


def scheme_in_cell(operation: keras.Operation, scheme: Scheme) -> Scheme:
    """Returns the scheme of an operation in a cell, with more bits if it feeds the state.

    Gates, sums and products feed the state. Their errors add up over time, and an 8-bit gate is
    never more than 255/256 open.
    """
    row, spec = registry.row_of(operation), stored_activations(scheme)
    feeds_state = row and (row.function in _GATES or (row.absorbs_clamp and not row.view))
    if not feeds_state or spec is None or spec.num_bits == 16:
        return scheme
    return dataclasses.replace(scheme, activations=with_role(widened(spec), Role("cell")))


def state_role(cell: keras.Layer, length: int | None) -> Role:
    """Returns the role of a cell's state, which says how much room its range needs to grow.

    A state that is observed over many time steps needs little room. A GRU's state stays within ±1.
    """
    is_bounded = type(cell) is keras.layers.GRUCell and cell.activation is keras.activations.tanh
    room = min(max(_LONG_STREAM / (length or 1), 2.0), _MOST_ROOM)
    return Role("state", room=room, reach=1.0 if is_bounded else _LARGEST_ROOMY_STATE)


def mark_accumulators(
    states: list[Any], updated: list[Any], origins: dict[int, CallOrigin], role: Role
) -> None:
    """Gives `role` to the sums and products that lead from a state to its next value."""

    def passes_on(call: Call) -> bool:
        row = registry.row_of(call.operation)
        return bool(row and (row.inherits_range or (row.absorbs_clamp and not row.view)))

    for state, result in zip(states, updated, strict=True):
        calls, reached, wanted = calls_behind(result), {id(state)}, {id(result)}
        for call in filter(passes_on, calls):
            if reached.intersection(map(id, call.inputs)):
                reached.update(map(id, call.outputs))
        for call in reversed(calls):
            if reached.intersection(map(id, call.outputs)) & wanted:
                wanted.update(map(id, call.inputs))
                origin = origins.get(key := id(call.outputs[0]))
                if origin and (spec := stored_activations(origin.scheme)) and spec.num_bits == 16:
                    origins[key] = origin.with_activations(with_role(spec, role))


def state_spec(body: Any, state: keras.KerasTensor, default: QuantSpec) -> QuantSpec:
    """Returns the widest format in which `body`, the `FlatModel` of a cell, reads `state`."""
    specs, reached = [default], {id(state)}
    for call in body.graph.calls:
        if reached.intersection(map(id, call.inputs)):
            row = registry.row_of(call.operation)
            if row and row.inherits_range:
                reached.update(map(id, call.outputs))
            elif spec := stored_activations(body.origin(call).scheme):
                specs.append(spec)
    return widest(specs)


def widest(specs: list[QuantSpec]) -> QuantSpec:
    """Returns the first spec with the most bits, preferring the most room for a state."""
    return max(
        specs, key=lambda spec: (spec.num_bits, getattr(_schemes.role_of(spec), "room", 1.0))
    )


def input_specs(body: Any, frame: QuantSpec) -> list[QuantSpec]:
    """Returns the formats of a loop's frames and of its states."""
    return [frame, *(state_spec(body, state, frame) for state in body.inputs[1:])]
