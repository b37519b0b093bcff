"""A language model that takes only its newest tokens."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._decoding.attention import Attention, find_attentions
from keras_qdq._decoding.sequences import (
    TRIAL_BATCH,
    TRIAL_LENGTH,
    CannotGenerate,
    LayerFailure,
    Replacement,
    SequenceGraph,
    Tensors,
    layer_name,
    values_read,
)
from keras_qdq._internals.keras_api import Call
from keras_qdq.layers._control import effective_row

Cache = list[tuple[tf.Tensor, tf.Tensor]]
"""The keys and the values of each attention, for all positions: `[batch, length, ...]`."""
_TRIAL_PARTS = (np.s_[:5], np.s_[5:6], np.s_[6:])


class PositionTable(NamedTuple):
    """A tensor that depends on positions and on no token, as rotary angles and masks do.

    It is computed once for the whole length. Each call then takes the rows of its own tokens.
    """

    tensor: keras.KerasTensor
    rank: int
    """The rank that broadcasting gives it."""
    axis: int | None
    """The axis along which it has a row for each token. A mask of the keys alone has none."""

    def rows(self, whole: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
        """`whole` is the table for a batch of one, and `positions` is `[batch, tokens]`."""
        if self.axis is None:
            return whole
        rows = tf.gather(whole[0], positions, axis=self.axis - 1)
        order = [self.axis - 1, *range(self.axis - 1), *range(self.axis, self.rank)]
        return tf.transpose(rows, order) if self.axis > 1 else rows


class Decoder:
    """Raises `CannotGenerate` unless it gives, in a trial, what the whole model gives."""

    def __init__(self, model: keras.Model) -> None:
        self.graph = graph = SequenceGraph(model)
        self.attentions = find_attentions(graph)
        heads = [call for call in graph.calls if effective_row(call.operation).view]
        self.hidden = heads[-1].inputs[0] if heads else graph.logits
        """The input of the output layer, which contrastive search compares."""
        replacements = self._replacements(lambda *_: None)
        self.tables = self._tables_of(graph.calls_for([graph.logits], self._is_table, replacements))
        """Those that are read outside of attention."""
        self.masks = list(map(self._masks_of, self.attentions))
        """The tables that each attention reads."""
        self._check()

    def _is_table(self, x: keras.KerasTensor) -> bool:
        return not self.graph.depends_on_tokens(x) and bool(self.graph.time_axes(x))

    def _masks_of(self, attention: Attention) -> list[PositionTable]:
        def is_given(x: keras.KerasTensor) -> bool:
            return self._is_table(x) or any(x is own for own in attention[:3])

        return self._tables_of(self.graph.calls_for([attention.output], is_given), inside=True)

    def _tables_of(self, calls: list[Call], inside: bool = False) -> list[PositionTable]:
        tables: dict[int, PositionTable] = {}
        replaced = set() if inside else {id(attention.output) for attention in self.attentions}
        for call in (call for call in calls if id(call.outputs[0]) not in replaced):
            y_axes = self.graph.time_axes(y := call.outputs[0])
            for x in filter(self._is_table, values_read(call)):
                rank = max(len(x.shape), len(y.shape))
                axis = self.graph.time_axes(x)[0] + rank - len(x.shape)
                is_along_keys = len(y_axes) > 1 and axis != y_axes[0]
                tables[id(x)] = PositionTable(x, rank, None if is_along_keys else axis)
        return list(tables.values())

    def compute_tables(self, tables: Sequence[PositionTable], length: int) -> Tensors:
        """Returns the tables for a sequence of this length, and a batch of one."""
        graph, values = self.graph, self.graph.inputs_for(tf.zeros((1, length), tf.int32))
        del values[id(graph.tokens)]
        try:
            results = graph.run([table.tensor for table in tables], values, (1, length))
        except LayerFailure as error:
            raise CannotGenerate(
                f"Model {graph.name!r} can't take {length:,} tokens, since layer {error.layer!r} "
                "has fewer positions than that. Ask for a shorter length."
            ) from error
        return {
            id(table.tensor): tf.reshape(y, [1] * (table.rank - len(y.shape)) + list(y.shape))
            for table, y in zip(tables, results, strict=True)
        }

    def float_tables(self, length: int) -> Tensors:
        """Returns the angles and the learned positions, or raises if the model has too few."""
        return self.compute_tables([t for t in self.tables if "float" in t.tensor.dtype], length)

    @staticmethod
    def rows_of(tables: Sequence[PositionTable], whole: Tensors, positions: tf.Tensor) -> Tensors:
        return {id(own.tensor): own.rows(whole[id(own.tensor)], positions) for own in tables}

    def all_tables(self, length: int) -> Tensors:
        return self.compute_tables([*self.tables, *(m for own in self.masks for m in own)], length)

    def run(
        self,
        tokens: tf.Tensor,
        positions: tf.Tensor,
        tables: Tensors,
        attend: Callable[[int, Tensors], tf.Tensor],
    ) -> Tensors:
        """Returns the value of each tensor outside of attention, for these tokens.

        `attend` gets the number of an attention and the values so far, and returns its output.
        """
        values = self.rows_of(self.tables, tables, positions)
        values[id(self.graph.tokens)] = tf.cast(tokens, self.graph.tokens.dtype)
        sizes = keras.ops.shape(tokens)
        self.graph.run([self.graph.logits], values, sizes, self._replacements(attend))
        return values

    def _replacements(self, attend: Callable[[int, Tensors], Any]) -> dict[int, Replacement]:
        return {
            id(attention.output): Replacement(attention[:3], functools.partial(attend, number))
            for number, attention in enumerate(self.attentions)
        }

    def attend(
        self, number: int, query: tf.Tensor, key: Any, value: Any, masks: Tensors
    ) -> Tensors:
        """Runs the model's own attention, on the keys and values of all positions.

        `masks` has the rows for the query's tokens. It returns each tensor of the attention.
        """
        attention = self.attentions[number]
        values = masks | dict(zip(map(id, attention[:3]), (query, key, value), strict=True))
        self.graph.run([attention.output], values, keras.ops.shape(query)[:2])
        return values

    def empty_cache(self, batch: Any, length: int) -> Cache:
        def zeros(x: keras.KerasTensor) -> tf.Tensor:
            return tf.zeros(self.graph.shape_at(x, batch, length), self.graph.trial[id(x)].dtype)

        return [(zeros(attention.key), zeros(attention.value)) for attention in self.attentions]

    def call_with_cache(
        self, tokens: tf.Tensor, cache: Cache, start: Any, tables: Tensors
    ) -> tuple[Tensors, Cache]:
        """Takes the tokens from position `start` on. Returns all tensors, and the new cache."""
        count, updated = tf.shape(tokens)[1], list(cache)
        positions = tf.broadcast_to(start + tf.range(count), tf.shape(tokens))
        positions.set_shape(tokens.shape)

        def written(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
            whole = tf.concat([old[:, :start], new, old[:, start + count :]], axis=1)
            return tf.ensure_shape(whole, old.shape)

        def attend(number: int, values: Tensors) -> tf.Tensor:
            attention, (keys, old_values) = self.attentions[number], cache[number]
            query, key, value = (values[id(x)] for x in attention[:3])
            updated[number] = written(keys, key), written(old_values, value)
            masks = self.rows_of(self.masks[number], tables, positions)
            return self.attend(number, query, *updated[number], masks)[id(attention.output)]

        return self.run(tokens, positions, tables, attend), updated

    def _check(self) -> None:
        """Feeds the trial's tokens in parts, into a cache that is longer than they are."""
        graph, length = self.graph, TRIAL_LENGTH + 2
        with graph.unrounded():
            tables, cache = self.all_tables(length), self.empty_cache(TRIAL_BATCH, length)
            for part in _TRIAL_PARTS:
                tokens = graph.trial[id(graph.tokens)][:, part]
                try:
                    values, cache = self.call_with_cache(tokens, cache, part.start or 0, tables)
                except LayerFailure as error:
                    raise self._refusal(error.layer) from error
                for call in graph.calls:
                    if not all(self._agrees(y, values, part) for y in call.outputs):
                        raise self._refusal(layer_name(call))
        if not self.attentions:
            raise CannotGenerate(f"Model {graph.name!r} has no attention, and so no cache to keep.")

    def _agrees(self, y: keras.KerasTensor, values: Tensors, part: slice) -> bool:
        graph, axes = self.graph, self.graph.time_axes(y)
        if id(y) not in values or len(axes) != 1 or not graph.depends_on_tokens(y):
            return True
        whole = np.asarray(graph.trial[id(y)], np.float32)
        expected = whole[(*[slice(None)] * axes[0], part)]
        tolerance = 0.1 if graph.has_half_precision else 1e-3
        found, limit = np.asarray(values[id(y)], np.float32), tolerance * np.abs(whole).max()
        return found.shape == expected.shape and np.allclose(found, expected, 0, limit, True)

    def _refusal(self, layer: str) -> CannotGenerate:
        return CannotGenerate(
            f"Model {self.graph.name!r} can't generate text with a cache, since layer {layer!r} "
            "gives another result when it gets only the newest tokens. Tokens may meet only in "
            "causal attention that is written with keras.ops, and not in a recurrence, a "
            "convolution, or a layer that `quantize_model` had to keep whole."
        )
