"""A deep model with each kind of call in it only once, for a trial that takes less time."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import keras

from keras_qdq._catalog.registry import is_custom
from keras_qdq._catalog.tables import TableHead
from keras_qdq._internals import keras_api
from keras_qdq._internals.keras_api import Call
from keras_qdq._rewrite.branches import settings
from keras_qdq._rewrite.graph import Values
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._quantized import Quantized

_FEW_ROWS = 1024


def abridged(model: keras.Model) -> keras.Model | None:
    """None if that spares little, or if the layers depend on each other's grids.

    It calls the model's own layers, so make it while `forgetting_calls`.
    """
    if not keras_api.is_functional(model) or layers_of(model, FakeQuant):
        return None
    calls, kept = keras_api.calls_of(model), dict[Hashable, Call]()
    for call in calls:
        kept.setdefault(_kind(call), call)
    if 3 * len(kept) > len(calls) or not all(x.shape for c in calls for x in c.inputs):
        return None
    values, inputs, outputs = Values(), list[Any](), list[Any]()
    for call in kept.values():
        for x in (x for x in call.inputs if x not in values):
            inputs.append(
                keras.Input(batch_shape=x.shape, dtype=x.dtype, name=f"cut_{len(inputs)}")
            )
            values.bind(x, inputs[-1])
        operation = _with_few_rows(call.operation)
        results = operation(*values[call.args], **values[call.kwargs])
        if operation is call.operation:
            values.bind(call.outputs, results)
        outputs += keras.tree.flatten(results)
    return keras.Model(inputs, outputs, name=model.name)


def _with_few_rows(operation: keras.Operation) -> keras.Operation:
    """A vocabulary's size changes no op, and would take most of the trial's time."""
    table: Any = operation.layer if isinstance(operation, Quantized) else None
    if type(table) not in (keras.layers.Embedding, TableHead) or table.input_dim <= _FEW_ROWS:
        return operation
    return Quantized(
        type(table).from_config(table.get_config() | {"input_dim": _FEW_ROWS}),
        operation.scheme,
        plan=operation.plan,
        placement=dataclasses.replace(operation.placement, tied=()),
        target_name=operation.target_name,
        name=operation.name,
    )


def _kind(call: Call) -> Hashable:
    def describe(value: Any) -> Any:
        return (value.shape, value.dtype) if hasattr(value, "dtype") else value

    is_wrapper = isinstance(call.operation, Quantized)
    layer = call.operation.layer if is_wrapper else call.operation
    if is_custom(layer):
        return id(layer)
    arguments = list(map(describe, keras.tree.flatten((call.args, call.kwargs))))
    return repr((type(layer), settings(layer), is_wrapper and call.operation.plan, arguments))
