"""The callback that pins weights which keep flipping between two integers."""

import contextlib
import math
import numbers
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_qdq._fit_hooks import StepHook, student_of
from keras_qdq.layers._control import layers_of, quantizers_of
from keras_qdq.layers._linear_step import LinearStep
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._steps import OperationStep
from keras_qdq.layers._weight_quantizer import WeightQuantizer

_MOST_BITS = 4
_MOMENTUM = 0.01
_UNSEEN, _FREE, _PINNED = 0.0, 1.0, 2.0
_FIRST_THRESHOLD, _LAST_THRESHOLD = 0.2, 0.01


class FreezeOscillations(StepHook):
    """Pins weights of up to 4 bits that keep flipping between two integers during `fit`.

    A weight whose best value lies between two integers flips between them for as long as it trains.
    That spoils batch norm's statistics, and the weight ends on either integer by chance. After each
    training step, this callback updates how often each weight oscillates:

        frequency = 0.99 * frequency + 0.01 * reversed

    Here `reversed` is 1 if the weight's integer has just changed in the direction opposite to its
    previous change, and 0 otherwise. Once `frequency` exceeds `threshold`, the weight is pinned to
    the integer where it has mostly been. The method is from Nagel et al., 2022, "Overcoming
    Oscillations in Quantization-Aware Training".

    - The log entry `pinned_share` is the share of the tracked weights that are pinned.
    - Only trainable weights of up to 4 bits are tracked, with about 20 bytes for each. If there are
      none, as under LoRA, the callback warns.
    - A learned range stops moving once it has a pinned weight.
    - Pins hold only in a `fit` that has this callback. They are saved in `.keras` and `.weights.h5`
      files, so a resumed run keeps them. A new optimizer starts with no pins.

    Args:
        threshold: The frequency above which a weight is pinned. By default it falls from 0.2 to
            0.01 over the epochs of `fit`, on a cosine schedule. Give a fixed number, such as 0.05,
            for a run that may stop early. If it is too low, weights are pinned before they have
            converged.

    Raises:
        ValueError: If `threshold` is not between 0 and 1.

    Examples:
        >>> model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8)])
        >>> q, x = qdq.quantize_model(model, "weights-int4"), np.random.normal(size=(4096, 8))
        >>> q.compile(keras.optimizers.Adam(0.01), "mse")
        >>> history = q.fit(x, model(x), epochs=2, callbacks=[FreezeOscillations()], verbose=0)
        >>> history.history["pinned_share"][-1] > 0
        True
    """

    def __init__(self, *, threshold: float | None = None) -> None:
        super().__init__()
        is_share = isinstance(threshold, numbers.Real) and 0 < threshold < 1
        if threshold is not None and not is_share:
            raise ValueError(
                "`threshold` must be a share of the training steps, between 0 and 1, such as 0.05. "
                f"Received: threshold={threshold!r}"
            )
        self.threshold = threshold

    def on_train_begin(self, logs: Any = None) -> None:
        quantizers_of(model := student_of(self.model))
        with self.model.distribute_strategy.scope():
            self._trackers = list(_trackers(model))
            self._threshold = tf.Variable(1.0, trainable=False)
        if not self._trackers:
            warnings.warn(
                f"FreezeOscillations has nothing to do: {model.name!r} has no trainable kernel of "
                f"at most {_MOST_BITS} bits (LoRA freezes the kernels). Leave the callback out.",
                stacklevel=2,
            )
        self._read = tf.function(self._pinned_share, autograph=False)
        self._steps, self._has_begun = self.params.get("steps"), False
        super().on_train_begin(logs)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self._has_begun:  # By now any other callback has restored its checkpoint.
            self._has_begun = True
            for tracker in self._trackers:
                tracker.begin(is_resumed=bool(self.model.optimizer.iterations.numpy()))
        # If the length of an epoch is unknown, every batch counts as halfway through the epoch.
        epochs_done = self._epoch + (batch / self._steps if self._steps else 0.5)
        height = (1 + math.cos(math.pi * (epochs_done / self.params["epochs"]))) / 2
        annealed = _LAST_THRESHOLD + (_FIRST_THRESHOLD - _LAST_THRESHOLD) * height
        self._threshold.assign(self.threshold or annealed)
        super().on_train_batch_begin(batch, logs)

    @contextlib.contextmanager
    def around_step(self) -> Iterator[None]:
        yield
        for tracker in self._trackers:
            tracker.update(self._threshold)

    def figures(self) -> dict[str, Any]:
        return {"pinned_share": self._read()}

    def _pinned_share(self) -> tf.Tensor:
        flags = [tracker.is_pinned for tracker in self._trackers]
        count = tf.reduce_sum([0, *map(tf.math.count_nonzero, flags)])
        return count / max(sum(math.prod(own.shape) for own in flags), 1)


class _Tracker:
    """Tracks the integer codes of one weight tensor, minus their zero point."""

    def __init__(
        self,
        quantizer: WeightQuantizer,
        variable: keras.Variable,
        arrange: Callable[[tf.Tensor], tf.Tensor] = tf.identity,
        factor: Callable[[], tf.Tensor | None] = lambda: None,
    ) -> None:
        """The tensor that `quantizer` rounds is `arrange(variable) * factor()`."""
        self._quantizer, self._variable = quantizer, variable
        self._arrange, self._factor = arrange, factor

        quantizer.grow("oscillations")
        if quantizer.learn_range:
            self._bounds = tf.Variable(quantizer.bounds, trainable=False)

    def begin(self, *, is_resumed: bool) -> None:
        if not is_resumed:
            self._quantizer.forget_oscillations()
        if self._quantizer.learn_range:
            self._bounds.assign(self._quantizer.bounds)

    @property
    def is_pinned(self) -> tf.Tensor:
        return self._quantizer.oscillations[-1] == _PINNED

    def update(self, threshold: tf.Variable) -> None:
        """Pins more weights if needed, and undoes the optimizer's update of pinned weights."""
        if self._quantizer.learn_range:
            self._hold_ranges()
        stored = tf.convert_to_tensor(self._variable)
        factor = 1.0 if (own := self._factor()) is None else own
        with tf.GradientTape() as tape:
            tape.watch(stored)
            kernel = self._arrange(stored)
        weight = kernel * factor
        rounded, bounds, scale, _ = self._quantizer.apply(weight)
        low, high, scale = (
            self._quantizer.format.spread(tf.cast(values, weight.dtype), weight.shape, keras.ops)
            for values in (bounds[0], bounds[1], scale)
        )
        code = self._followed(tf.cast(tf.round(rounded / scale), tf.float32), threshold)
        pinned = tf.cast(code, weight.dtype) * scale
        if not self._quantizer.stores_range:  # Pins must not stretch a range that follows weights.
            pinned = tf.clip_by_value(pinned, low, high)
        change = tf.where(self.is_pinned & (scale > 0), pinned - weight, 0) / factor
        # The gradient of a rearrangement puts each value back in its place.
        self._variable.assign_add(tape.gradient(kernel, stored, change))

    def _hold_ranges(self) -> None:
        """Undoes the optimizer's update of each learned range that has a pinned weight.

        A pinned weight gives its range no gradient, so the range would drift and move the weight.
        """
        quantizer, marks = self._quantizer, tf.zeros(self._bounds.shape[1:])
        with tf.GradientTape() as tape:
            tape.watch(marks)
            spread = quantizer.format.spread(marks, quantizer.weight_shape, keras.ops)
            pinned = spread * tf.cast(self.is_pinned, tf.float32)
        has_pins = tape.gradient(pinned, marks) > 0
        self._bounds.assign(tf.where(has_pins, self._bounds, quantizer.bounds))
        quantizer.bounds.assign(self._bounds)

    def _followed(self, code: tf.Tensor, threshold: tf.Variable) -> tf.Tensor:
        """Updates the oscillation statistics, and returns `code` with the pinned codes replaced.

        The codes are not finite while rounding is off.
        """
        last, mean, heading, frequency, status = tf.unstack(self._quantizer.oscillations)
        is_known = tf.math.is_finite(code + last) & (status != _UNSEEN)
        direction = tf.where(is_known, tf.sign(code - last), 0.0)
        has_turned = tf.cast(direction * heading < 0, tf.float32)
        frequency += _MOMENTUM * (has_turned - frequency)
        mean = tf.where(is_known, mean + _MOMENTUM * (code - mean), code)
        is_caught = is_known & (frequency > threshold)
        code = tf.where(status == _PINNED, last, tf.where(is_caught, tf.round(mean), code))
        heading = tf.where(direction == 0, heading, direction)
        status = tf.maximum(status, tf.where(is_caught, _PINNED, _FREE))
        self._quantizer.oscillations.assign(tf.stack([code, mean, heading, frequency, status]))
        return code


def _trackers(model: keras.Model) -> Iterator[_Tracker]:
    trained = set(map(id, model.trainable_weights))
    for wrapper in (w for w in layers_of(model, Quantized) if w.built):
        for quantizer, variable, *layout in _rounded_variables(wrapper.step()):
            if quantizer.num_bits <= _MOST_BITS and id(variable) in trained:
                yield _Tracker(quantizer, variable, *layout)


def _rounded_variables(step: LinearStep | OperationStep) -> list[tuple[Any, ...]]:
    """Returns the arguments of each tracker. A tied table is tracked only through its embedding."""
    if not isinstance(step, LinearStep):
        return [(quantizer, slot.variable) for quantizer, slot in step.slots()]
    view, quantizers = step.view, [] if step.view.is_table else step.weights
    return [(q, view.kernel_variable(), view.arrange, step.rounding_factor) for q in quantizers]
