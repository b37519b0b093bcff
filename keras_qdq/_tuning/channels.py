"""Finds where a per-channel factor can move from one layer into the next linear layers.

The layer whose outputs are scaled is the *writer*, and the linear layers that undo the scaling are
its *readers*. The calls in between must pass each factor on unchanged. No table lists such calls.
Instead, scaled and unscaled numbers are run through them and compared. That test accepts ReLUs,
pooling and reshapes, and also gates and the values of attention.
"""

import collections
import dataclasses
import math
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._data import take_rows, takes_any_batch_size
from keras_qdq._internals import keras_api
from keras_qdq._internals.keras_api import Call
from keras_qdq._running import restoring
from keras_qdq._tuning import editing
from keras_qdq._tuning.sweep import Tensors, bound, run_calls
from keras_qdq.layers._control import effective_row
from keras_qdq.layers._linear_step import LinearStep
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._steps import Step

_LONGEST_PASSAGE = 12
_SIZES_TRIED = (1e3, 1e-2)  # Large numbers reveal an upper clamp, and small ones reveal an offset.
_TOLERANCE = 1e-4


class Reader(NamedTuple):
    step: LinearStep
    channels: np.ndarray
    """For each input channel of the reader, the writer's channel that it comes from."""

    def is_grouped(self, shape: tuple[int, ...]) -> bool:
        return self.step.view.product == "depthwise" or shape[-2] < len(self.channels)

    def channel_of_weights(self, shape: tuple[int, ...]) -> np.ndarray:
        """Returns the writer's channel that each weight multiplies, broadcastable to the kernel."""
        if not self.is_grouped(shape):
            return self.channels[:, None]
        width = 1 if self.step.view.product == "depthwise" else shape[-2]
        by_group = self.channels.reshape(-1, width).T
        own = by_group.repeat(shape[-1] // by_group.shape[1], axis=1)
        return own[0] if self.step.view.product == "depthwise" else own


@dataclasses.dataclass(frozen=True, eq=False)
class Passage:
    """A writer and all of its readers, between which per-channel factors pass unchanged."""

    writer: Step
    channels: int
    readers: list[Reader]

    def layers(self) -> set[keras.Layer]:
        return {self.writer.layer, *(reader.step.layer for reader in self.readers)}


def passages(model: keras.Layer, batch: Any) -> list[Passage]:
    """Returns the passages in the model's graph, outside loops and blocks. Rounding must be off."""
    if not (graph := keras_api.graph_of(model)):
        return []
    calls = keras_api.calls_of(graph)
    counts = collections.Counter(id(call.operation) for call in calls)
    steps = {w: step for w, step in editing.editable_steps(model).items() if counts[id(w)] == 1}
    readers_of = collections.defaultdict(list)
    for number, call in enumerate(calls):
        for x in () if effective_row(call.operation).reads_sizes_only else call.inputs:
            readers_of[id(x)].append(number)
    outputs = set(map(id, graph.outputs))

    def calls_after(writer: Call) -> tuple[list[Call], list[Call]] | None:
        """Returns the calls after `writer`, and the linear layers at which all its paths end."""
        between, ends, pending = [writer], list[Call](), list[int]()
        while len(between) <= _LONGEST_PASSAGE and outputs.isdisjoint(map(id, between[-1].outputs)):
            readers = (n for y in between[-1].outputs for n in readers_of[id(y)])
            pending = sorted({*pending, *readers})
            while pending and _has_kernel(calls[pending[0]].operation):
                ends.append(calls[pending.pop(0)])
            if not pending:
                return (between[1:], ends) if all(end.operation in steps for end in ends) else None
            between.append(calls[pending.pop(0)])
        return None

    scalable = editing.scalable_steps(model)
    writers = [c for c in calls if c.operation in scalable and counts[id(c.operation)] == 1]
    routes = [(writer, *route) for writer in writers if (route := calls_after(writer))]
    if not routes:
        return []
    sample = take_rows(batch, slice(1)) if takes_any_batch_size(model) else batch
    tensors = run_calls(calls, bound(graph.inputs, sample))
    return [passage for route in routes if (passage := _try(*route, tensors))]


def _has_kernel(operation: keras.Operation) -> bool:
    view = operation.plan.row.view if isinstance(operation, Quantized) else None
    return bool(view and view.has_kernel())


def _try(writer: Call, between: list[Call], ends: list[Call], tensors: Tensors) -> Passage | None:
    """Returns the passage if test factors reach all `ends` unchanged, and None otherwise."""
    wrapper, y = writer.operation, tensors[id(writer.outputs[0])]
    step = wrapper.step()
    if math.isfinite(step.plan.clamp[1]) or not ends or y.dtype != tf.float32:
        return None
    if is_linear := isinstance(step, LinearStep):
        shape = step.run(step.prepare(tensors[id(writer.inputs[0])], None), False).x.shape
    elif (shape := y.shape)[-1:] != wrapper.float_weights()[0].shape:
        return None
    rng, count = np.random.default_rng(0), shape[-1]
    numbers = rng.permutation(count)
    labels = (2 + numbers / count).astype(np.float32)
    if not is_linear and not _follows_its_weights(writer, labels, tensors):
        return None

    def arriving(z: np.ndarray) -> list[np.ndarray]:
        x = step.view.restore(tf.constant(z)) if is_linear else tf.constant(z)
        x = x if wrapper.activation is None else wrapper.activation(x)
        own = {id(writer.outputs[0]): keras_api.carry_attributes(y, x)}
        found = run_calls(between, tensors | own)
        inputs = (end.operation.step().view.prepare(found[id(end.inputs[0])]) for end in ends)
        return [np.float64(x).reshape(-1, x.shape[-1]) for x in inputs]

    noise, readers = rng.standard_normal(shape, np.float32), list[Reader]()
    for z in (np.abs(noise), *(noise * size for size in _SIZES_TRIED)):
        pairs = list(zip(arriving(z), arriving(z * labels), strict=True))
        if any(plain.shape != scaled.shape for plain, scaled in pairs):
            return None
        for end, (plain, scaled) in () if readers else zip(ends, pairs, strict=True):
            if not (sums := np.abs(plain).sum(axis=0)).all() or not np.isfinite(scaled).all():
                return None
            found = np.rint((np.abs(scaled).sum(axis=0) / sums - 2) * count).astype(int)
            readers.append(Reader(end.operation.step(), numbers.argsort().take(found, mode="clip")))
        for reader, (plain, scaled) in zip(readers, pairs, strict=True):
            if not _is_close(scaled, plain * labels[reader.channels]):
                return None
    return Passage(step, count, readers)


def _follows_its_weights(writer: Call, factors: np.ndarray, tensors: Tensors) -> bool:
    """Returns whether scaling the writer's weights scales its only output by the same factors."""
    key = id(writer.outputs[0])
    with restoring(writer.operation.float_weights()):
        editing.scale_outputs(writer.operation.step(), factors)
        scaled = run_calls([writer], dict(tensors))[key]
    return len(writer.outputs) == 1 and _is_close(scaled, tensors[key] * factors)


def _is_close(actual: Any, expected: Any) -> bool:
    return bool(np.abs(actual - expected).max() <= _TOLERANCE * np.abs(expected).max())
