"""The callback that logs, during `fit`, how far the ranges move and how much they clip."""

import contextlib
from typing import Any

import numpy as np
import tensorflow as tf

from keras_qdq._diagnosis.units import units_of
from keras_qdq._fit_hooks import StepHook, student_of
from keras_qdq._internals.tf_api import without_autograph
from keras_qdq._schemes import check_flags
from keras_qdq.layers import _control
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._hook import ActivationQuantizer, LayerHook, Pending, using_hook


class RangeMonitor(StepHook):
    """Logs how far the ranges move during `fit`, and how much they clip.

    It adds two entries to the logs. Each counts from the start of the epoch, and is the value of
    the worst layer:

    - `range_drift` is how far an end of a range has moved, as a share of the range's width. Once it
      is small, the ranges can be frozen.
    - `clipped_share` is the share of training activations that lie more than half a quantization
      step outside their range.

    `History`, `CSVLogger`, `TensorBoard` and the progress bar get both entries, wherever the
    monitor stands in the list of callbacks. Counting takes extra passes over each activation. They
    run in a training function that only the monitor uses, so a `fit` without it is not slowed.

    Args:
        per_layer: Whether to also log `range_drift/<path>` and `clipped_share/<path>` for each
            layer.

    Examples:
        >>> quantizer = FakeQuant(initial_range=(0, 1))
        >>> model = keras.Sequential([keras.Input((2,)), quantizer, keras.layers.Dense(2)])
        >>> model.compile("sgd", "mse")
        >>> x = np.float32([[0.5, 3.0]])
        >>> model.fit(x, x, callbacks=[RangeMonitor()], verbose=0).history["clipped_share"]
        [0.5]
    """

    def __init__(self, *, per_layer: bool = False) -> None:
        super().__init__()
        check_flags(per_layer=per_layer)
        self.per_layer = per_layer

    def on_train_begin(self, logs: Any = None) -> None:
        model = student_of(self.model)
        _control.quantizers_of(model)
        self._units = [unit for unit in units_of(model) if unit.quantizers()]
        # A weight's range has a state only if it is learned or held.
        ranged = [q for unit in self._units for q in unit.quantizers() if hasattr(q, "bounds")]
        self._starts = {q: tf.Variable(q.bounds, trainable=False) for q in ranged}
        counted = [q for q in ranged if isinstance(q, FakeQuant) and not q.sharing.headroom]
        with self.model.distribute_strategy.scope():
            self._counts = {quantizer: _counter() for quantizer in counted}
        self._read = tf.function(self._figures)
        super().on_train_begin(logs)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        for quantizer, start in self._starts.items():
            start.assign(quantizer.bounds)
        for count in self._counts.values():
            count.assign(np.zeros(2, np.float32))

    def around_step(self) -> contextlib.AbstractContextManager[None]:
        return using_hook(_ClipCounter(self._counts))

    def figures(self) -> dict[str, Any]:
        return self._read()

    @without_autograph
    def _figures(self) -> dict[str, tf.Tensor]:
        drifts = {q: _drift(start, q.bounds) for q, start in self._starts.items()}
        shares = {q: tf.math.divide_no_nan(*tf.unstack(n)) for q, n in self._counts.items()}
        figures = {}
        for name, values in (("range_drift", drifts), ("clipped_share", shares)):
            figures[name] = tf.reduce_max([0.0, *values.values()])
            for unit in self._units if self.per_layer else []:
                if own := [values[q] for q in unit.quantizers() if q in values]:
                    figures[f"{name}/{unit.path}"] = tf.reduce_max(own)
        return figures


class _ClipCounter(LayerHook):
    def __init__(self, counts: dict[FakeQuant, tf.Variable]) -> None:
        self._counts = counts

    def activation(self, quantizer: ActivationQuantizer, x: Pending, training: bool) -> tf.Tensor:
        if training and quantizer in self._counts:
            clipped = tf.reduce_sum(tf.cast(quantizer.clips(x.value()), tf.float32))
            self._counts[quantizer].assign_add([clipped, tf.cast(tf.size(x.x), tf.float32)])
        return super().activation(quantizer, x, training)


def _counter() -> tf.Variable:
    """Returns a variable that counts clipped and seen values, summed over replicas on read."""
    on_read, total = tf.VariableSynchronization.ON_READ, tf.VariableAggregation.SUM
    return tf.Variable([0.0, 0.0], trainable=False, synchronization=on_read, aggregation=total)


def _drift(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
    width = tf.maximum(old[1] - old[0], new[1] - new[0])
    return tf.reduce_max(tf.math.divide_no_nan(tf.abs(new - old), width))
