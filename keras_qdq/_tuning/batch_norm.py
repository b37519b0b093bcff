"""`reestimate_batch_norm`: measures batch norm's statistics again, on the final rounded weights."""

import collections
import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._data import count_batches, input_batches, whole_batches
from keras_qdq._progress import with_progress
from keras_qdq._running import restoring, running_state, traced, watch
from keras_qdq.layers._control import layers_of, quantizers_of
from keras_qdq.layers._hook import LayerHook, LinearStep, Pending
from keras_qdq.layers._quantized import Quantized


def reestimate_batch_norm(
    model: keras.Layer,
    data: Any,
    *,
    steps: int | None = None,
    batch_size: int = 128,
    verbose: bool = True,
) -> None:
    """Replaces batch norm's moving statistics with those of `data`. Call it after training.

    At low bit widths, weights flip between grid points until the last training step, so the moving
    averages describe earlier versions of the network. This function measures the mean and variance
    of the final network. It runs with dropout off, and pools all batches exactly. A batch that
    gives a layer only one value per channel has no variance, and is skipped.

    Weights, ranges and batch norms that are not trainable stay as they are.

    The `FreezeBatchNorm` callback solves the same problem during training. Use only one of the two,
    because weights that were trained on frozen statistics need those statistics.

    Args:
        model: A model from `quantize_model`, or one with `Quantized` batch norms.
        data: Samples in any form that `calibrate` takes. Shuffle them, because each batch is
            normalized by its own statistics, as in training.
        steps: The most batches to read. It is required for endless data.
        batch_size: The size of the batches, if `data` is not batched already.
        verbose: Whether to show a progress bar.

    Raises:
        ValueError: If no quantized layer has a trainable batch norm, if every batch is skipped, or
            if a batch norm sees NaN, infinity or only masked values. No statistics change then.

    Examples:
        >>> norm = keras.layers.BatchNormalization()
        >>> model = keras.Sequential([keras.Input((1,)), Quantized(norm)])
        >>> reestimate_batch_norm(model, np.float32([[1], [5]]), verbose=False)
        >>> float(norm.moving_mean[0]), float(norm.moving_variance[0])
        (3.0, 4.0)
    """
    quantizers_of(model)
    if not any(_is_live(w.norm(), w.placement.training) for w in layers_of(model, Quantized)):
        raise ValueError(
            f"Model {model.name!r} has no trainable batch norm inside a quantized layer, so there "
            "is nothing to re-estimate. Set `trainable = True` on those that should change."
        )
    batches = whole_batches(model, input_batches(model, data, steps=steps, batch_size=batch_size))
    total = count_batches(model, data, steps=steps, batch_size=batch_size)
    estimator = _Estimator()
    infer = traced(model, estimator)
    with restoring(running_state(model)):
        for batch in with_progress("Re-estimating batch norm", batches, total, verbose):
            infer(batch)
            estimator.finish_batch()
    if not estimator.moments:
        raise ValueError(
            "Each batch has only one sample and so no variance. No statistics were changed. "
            "Give `reestimate_batch_norm` a few hundred samples, in batches of several."
        )
    for norm, moments in estimator.moments.items():
        if not (moments.count and np.isfinite(moments.variance).all()):
            raise ValueError(
                f"Batch norm {norm.name!r} saw NaN, infinity or only masked values, so no "
                "statistics were changed. Check the data."
            )
    for norm, moments in estimator.moments.items():
        norm.moving_mean.assign(moments.mean)
        norm.moving_variance.assign(moments.variance)


def _is_live(norm: Any, pinned: bool | None) -> bool:
    """Returns whether training updates the norm. `pinned` is its call's fixed `training=`."""
    return norm is not None and norm.trainable and pinned is not False


class _Moments:
    """The mean and variance of all batches together."""

    def __init__(self) -> None:
        self.count = 0.0
        self.mean: Any = np.float64(0)
        self.variance: Any = np.float64(0)

    def add(self, count: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> None:
        if count == 0:
            return
        self.count += float(count)
        share, gap = float(count) / self.count, mean - self.mean
        with np.errstate(invalid="ignore"):  # The caller reports what is not finite.
            self.mean = self.mean + share * gap
            self.variance = (1 - share) * (self.variance + share * gap**2) + share * variance


class _Estimator(LayerHook):
    """Runs batch norm as in training and other layers as in inference, and collects moments."""

    def __init__(self) -> None:
        self.moments: dict[Any, _Moments] = collections.defaultdict(_Moments)
        self._of_batch: list[tuple[Any, ...]] = []

    def finish_batch(self) -> None:
        """Adds the batch's moments, unless a layer got one value per channel and so no variance."""
        if all(count != 1 for _, count, *_ in self._of_batch):
            for norm, *moments in self._of_batch:
                self.moments[norm].add(*moments)
        self._of_batch.clear()

    def _note(self, norm: Any, *moments: np.ndarray) -> None:
        self._of_batch.append((norm, *map(np.copy, moments)))

    def linear(self, step: LinearStep, x: tf.Tensor, training: bool) -> Pending:
        if not _is_live(norm := step.norm, step.placement.training):
            return super().linear(step, x, training)
        z, mask = tf.cast(step.unnormalized(x), norm.variable_dtype), step.mask_of(x)
        rows = tf.reshape(z if mask is None else tf.boolean_mask(z, mask), [-1, step.channels])
        mean, variance = tf.nn.moments(rows, [0])
        watch(functools.partial(self._note, norm), tf.shape(rows)[0], mean, variance)
        y = tf.nn.batch_normalization(z, mean, variance, norm.beta, norm.gamma, norm.epsilon)
        return Pending(tf.cast(y, x.dtype), clamp=step.plan.clamp)
