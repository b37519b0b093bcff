"""Turns traced products with a weight into dense layers, for their formats and integer kernels."""

import dataclasses
from typing import Any

import keras

from keras_qdq._catalog.parts import Parts
from keras_qdq._catalog.registry import operation_name
from keras_qdq._catalog.tables import table_head
from keras_qdq._internals.keras_api import Call
from keras_qdq._rewrite.graph import calls_behind
from keras_qdq._rewrite.tracing import Trace


def as_dense_layers(trace: Trace, parts: Parts) -> Trace:
    pairs = zip(trace.placeholders, trace.stand_for, strict=True)
    matrices = {id(x): v for x, v in pairs if isinstance(v, keras.Variable) and len(v.shape) == 2}
    producers = {id(y): call for call in trace.graph.calls for y in call.outputs}
    for call in trace.graph.calls:
        if (is_transposed := _layout(call)) is None:
            continue
        x, kernel = call.args
        while (before := producers.get(id(kernel))) and (swaps := _swaps(before)) is not None:
            kernel, is_transposed = before.args[0], is_transposed != swaps
        weight = matrices.get(id(kernel))
        if weight is not None and x.dtype == parts.source.compute_dtype:
            layer = _dense(parts, x, weight, is_transposed)
            # Change the call in place, since the trace refers to its calls by identity.
            vars(call).update(operation=layer, args=(x,), kwargs={})
    calls = calls_behind(trace.graph.outputs, lambda x: producers.get(id(x)))
    return dataclasses.replace(trace, graph=dataclasses.replace(trace.graph, calls=calls))


def _layout(call: Call) -> bool | None:
    """Returns True for `x @ kernel.T`, False for `x @ kernel`, and None for any other call."""
    name = operation_name(call.operation)
    if len(call.args) != 2 or len(call.inputs) != 2 or len(call.args[0].shape) < 2:
        return None
    if name != "Einsum":
        return False if name == "Matmul" else None
    x, kernel, *y = call.operation.subscripts.replace(" ", "").replace("->", ",").split(",")
    forms = {x[-1] + y[0][-1]: False, y[0][-1] + x[-1]: True} if y and y[0] else {}
    return forms.get(kernel) if forms and x[:-1] == y[0][:-1] and len(forms) == 2 else None


def _swaps(call: Call) -> bool | None:
    """Returns whether a cast or transpose swaps a matrix's axes, and None for any other call."""
    name = operation_name(call.operation)
    if name == "Transpose" and len(call.outputs[0].shape) == 2:
        return (call.operation.axes or (1, 0))[0] % 2 == 1
    return False if name in ("Cast", "ConvertToTensor") else None


def _dense(parts: Parts, x: Any, weight: keras.Variable, is_transposed: bool) -> keras.Layer:
    number = next(n for n, own in enumerate(parts.source.weights) if own is weight)
    key = number, is_transposed
    if is_transposed and weight.name == "embeddings":
        return table_head(parts, x, [weight], key=key)
    return parts.make(
        weight.name,
        keras.layers.EinsumDense,
        x,
        [weight],
        key=key,
        equation=f"...a,{'ba' if is_transposed else 'ab'}->...b",
        output_shape=weight.shape[not is_transposed],
    )
