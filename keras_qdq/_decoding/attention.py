"""Finding the attention in a language model: the only calls in which tokens meet each other."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._catalog.rows import Range
from keras_qdq._decoding.sequences import (
    TRIAL_BATCH,
    TRIAL_LENGTH,
    CannotGenerate,
    SequenceGraph,
    layer_name,
    values_read,
)
from keras_qdq._internals.keras_api import Call, producer
from keras_qdq.layers._control import effective_row


class Attention(NamedTuple):
    """The first four tensors have the shape `[batch, time, ...]`.

    The key and the value are taken before their heads are repeated for grouped queries.
    """

    query: keras.KerasTensor
    key: keras.KerasTensor
    value: keras.KerasTensor
    output: keras.KerasTensor
    on_scores: list[Call]
    """The calls that return a value for each pair of tokens, from the first product on."""

    @property
    def name(self) -> str:
        return layer_name(self.on_scores[0]).rpartition("/")[0] or layer_name(self.on_scores[0])


def find_attentions(graph: SequenceGraph) -> list[Attention]:
    def is_scores(x: keras.KerasTensor) -> bool:
        return graph.depends_on_tokens(x) and len(graph.time_axes(x)) > 1

    found = []
    calls_behind: dict[int, list[Call]] = {}
    for call in graph.calls:
        earlier = (own for x in values_read(call) if is_scores(x) for own in calls_behind[id(x)])
        on_scores = list({id(own): own for own in earlier}.values())
        if is_scores(call.outputs[0]):
            calls_behind.update({id(y): [*on_scores, call] for y in call.outputs})
        elif on_scores and (attention := _ending_in(graph, on_scores, call)):
            found.append(attention)
    return found


def _ending_in(graph: SequenceGraph, on_scores: list[Call], last: Call) -> Attention | None:
    """Returns None unless `last` weighs values by scores that come from a query and a key."""

    def per_token(call: Call) -> list[keras.KerasTensor]:
        inputs = filter(graph.depends_on_tokens, values_read(call))
        return [x for x in inputs if len(graph.time_axes(x)) == 1]

    factors, values = per_token(on_scores[0]), per_token(last)
    if not values:  # As the greatest score of each row, in a softmax that is written out.
        return None
    if len(factors) != 2 or len(values) != 1 or any(map(per_token, on_scores[1:])):
        raise CannotGenerate(
            f"Model {graph.name!r} can't generate text, since the attention that ends in layer "
            f"{layer_name(last)!r} has inputs that depend on the tokens, beside its query, key and "
            "value. Attention sinks are not supported. For a mask, use the input 'padding_mask'."
        )
    query, key = factors if _is_query_first(graph, on_scores[0], *factors) else factors[::-1]
    starts = (_smallest(graph, _moves_before(x), last) for x in (query, key, values[0]))
    query, key, value = starts
    output = _smallest(graph, _moves_after(graph, last.outputs[0]), last)
    return Attention(query, key, value, output, on_scores)


def _is_query_first(
    graph: SequenceGraph, product: Call, first: keras.KerasTensor, second: keras.KerasTensor
) -> bool:
    """The query is the factor that goes along the rows of the scores."""
    values = {id(x): tf.ones_like(graph.trial[id(x)]) for x in (first, second)}
    values[id(first)] = tf.cumsum(values[id(first)], graph.time_axes(first)[0], exclusive=True)
    with graph.unrounded():
        (scores,) = graph.run(product.outputs, values, (TRIAL_BATCH, TRIAL_LENGTH))
    return not np.take(scores, 0, graph.time_axes(product.outputs[0])[0]).any()


def _only_moves(call: Call) -> bool:
    keeps_values = effective_row(call.operation).range in (Range.OPERANDS, Range.UNTOUCHED)
    return keeps_values and len(values_read(call)) == len(call.outputs) == 1


def _moves_before(x: keras.KerasTensor) -> Iterator[keras.KerasTensor]:
    yield x
    while (call := producer(x)) and _only_moves(call):
        yield (x := values_read(call)[0])


def _moves_after(graph: SequenceGraph, y: keras.KerasTensor) -> Iterator[keras.KerasTensor]:
    yield y
    for call in graph.calls:
        if _only_moves(call) and values_read(call)[0] is y:
            yield (y := call.outputs[0])


def _smallest(
    graph: SequenceGraph, tensors: Iterator[keras.KerasTensor], last: Call
) -> keras.KerasTensor:
    """Of the tensors that begin with batch and time, returns the first with the fewest values."""
    shapes = ((graph.trial[id(x)].shape, x) for x in tensors)
    fitting = [pair for pair in shapes if pair[0][:2] == (TRIAL_BATCH, TRIAL_LENGTH)]
    if not fitting:
        raise CannotGenerate(
            f"Model {graph.name!r} can't generate text, since the attention that ends in layer "
            f"{layer_name(last)!r} computes with its heads first, so that its keys and values "
            "never have the shape [batch, time, heads, size]. Transpose them last."
        )
    return min(fitting, key=lambda pair: math.prod(pair[0]))[1]
