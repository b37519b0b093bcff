"""Cuts a few hundred samples into batches that fit in memory, and measures errors on them."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._data import first_samples, length_of, take_rows, takes_any_batch_size
from keras_qdq._diagnosis.errors import error_between
from keras_qdq._running import restoring, running_state
from keras_qdq.layers._hook import LayerHook, using_hook

_HELD_OUT_EVERY = 8
_VALUES_IN_A_TENSOR = 2**26
_VALUES_COMPARED = 2**20  # At most this many values of each output are compared per batch.


def small_batches(model: keras.Layer, data: Any, samples: int) -> list[Any]:
    """Returns the first `samples` samples, in enough small batches to hold some out.

    Each small batch takes evenly spaced samples from the batch that it is cut from.
    """
    batches = _finite(first_samples(model, data, samples), takes_any_batch_size(model))
    if not model.built:
        model(batches[0], training=False)
    if not takes_any_batch_size(model):
        return batches
    one, sizes = take_rows(batches[0], slice(1)), _LargestOutput()
    with restoring(running_state(model)), using_hook(sizes):
        model(one, training=False)
    growth = max(sizes.largest / _size(one), 1)
    most = -(-sum(map(length_of, batches)) // _HELD_OUT_EVERY)
    pieces = []
    for batch in batches:
        count = max(length_of(batch) / most, _size(batch) * growth / _VALUES_IN_A_TENSOR)
        count = min(math.ceil(count), length_of(batch))
        pieces += [take_rows(batch, slice(n, None, count)) for n in range(count)]
    return pieces


def _finite(batches: list[Any], may_cut: bool) -> list[Any]:
    """Drops the samples with NaN or infinity, but allows -inf in an input that seems a mask."""
    kept = []
    for batch in batches:
        floats = [x.reshape(len(x), -1) for x in keras.tree.flatten(batch) if x.dtype.kind == "f"]
        is_good = np.ones(length_of(batch), bool)
        for x in floats:
            has_mask = np.isneginf(x).any(axis=1).mean() > 0.5
            is_good &= (x < np.inf if has_mask else np.isfinite(x)).all(axis=1)
        if is_good.all() or (may_cut and is_good.any()):
            kept.append(batch if is_good.all() else take_rows(batch, is_good))
    if not kept:
        raise ValueError("Every batch of the data has NaN or infinity. Replace those values.")
    return kept


def held_out(count: int) -> range:
    """Returns the indices of the batches that are held out from fitting, to judge its result."""
    return range(min(_HELD_OUT_EVERY // 2, count - 1), count, _HELD_OUT_EVERY)


class Reference:
    """Keeps a model's outputs for some batches, to measure other outputs against."""

    def __init__(self, model: keras.Layer, batches: list[Any], infer: Callable[[Any], Any]) -> None:
        self._batches = batches
        self._exact = self._outputs(model, infer)

    def error_of(self, model: keras.Layer, infer: Callable[[Any], Any]) -> float:
        """Returns the worst output's relative RMS error, or for classes the share that differs."""
        return max(map(error_between, self._exact, self._outputs(model, infer)))

    def _outputs(self, model: keras.Layer, infer: Callable[[Any], Any]) -> list[np.ndarray]:
        with restoring(running_state(model)):
            by_batch = [list(map(_thinned, keras.tree.flatten(infer(x)))) for x in self._batches]
        return [np.concatenate(output) for output in zip(*by_batch, strict=True)]


class _LargestOutput(LayerHook):
    largest = 0

    def run(self, step: Any, args: Any, kwargs: Any, training: bool) -> Any:
        outputs = super().run(step, args, kwargs, training)
        for y in keras.tree.flatten(outputs):
            if isinstance(y, tf.Tensor):
                self.largest = max(self.largest, y.shape.num_elements() or 0)
        return outputs


def _thinned(output: Any) -> np.ndarray:
    values = np.ravel(output)
    if values.size <= _VALUES_COMPARED:
        return values
    return values[np.random.default_rng(0).integers(values.size, size=_VALUES_COMPARED)]


def _size(batch: Any) -> int:
    return max(sum(x.size for x in keras.tree.flatten(batch)), 1)
