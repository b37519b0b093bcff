"""Callbacks that run a quantization schedule during `fit`, and one that watches the ranges.

Like a learning-rate schedule, these schedules keep no counter, so a resumed run goes on where it
stopped:

- `after_steps` is compared with `optimizer.iterations`, which is saved with the optimizer. A new
  optimizer starts at 0. With gradient accumulation, a training step is one update of the weights.
- `after_epochs` is compared with the epoch number of `fit`, so resume with `initial_epoch` or
  `BackupAndRestore`.
- With `steps_per_execution`, a switch happens at the next boundary between executions.
"""

import numbers
from typing import Any

import keras

from keras_qdq._fit_hooks import student_of
from keras_qdq._report.monitor import RangeMonitor
from keras_qdq._tuning.oscillations import FreezeOscillations
from keras_qdq.layers import _control

__all__ = [
    "EnableQuantization",
    "FreezeBatchNorm",
    "FreezeOscillations",
    "FreezeRanges",
    "RangeMonitor",
]


class _Scheduled(keras.callbacks.Callback):
    """Flips a switch of the model once, when a number of training steps or epochs is complete."""

    def __init__(self, *, after_steps: int | None = None, after_epochs: int | None = None) -> None:
        super().__init__()
        given = [count for count in (after_steps, after_epochs) if count is not None]
        if len(given) != 1 or not isinstance(given[0], numbers.Integral) or given[0] < 0:
            raise ValueError(
                "Give either `after_steps` or `after_epochs`, as a whole number from 0 up. "
                f"Received: after_steps={after_steps!r}, after_epochs={after_epochs!r}"
            )
        self.after_steps: int | None = after_steps
        self.after_epochs: int | None = after_epochs
        self._is_due: bool | None = None

    def _apply(self, is_due: bool) -> None:
        raise NotImplementedError

    def _check(self, epochs_done: int | None = None) -> None:
        if self._is_due:
            return
        if self.after_steps is not None:
            is_due = int(self.model.optimizer.iterations.numpy()) >= self.after_steps
        elif self.after_epochs is not None and epochs_done is not None:
            is_due = epochs_done >= self.after_epochs
        else:
            return
        if is_due != self._is_due:
            self._apply(is_due)
            self._is_due = is_due

    def on_train_begin(self, logs: Any = None) -> None:
        # Other callbacks restore checkpoints in this hook, so the step count is read later.
        _control.quantizers_of(student_of(self.model))
        self._is_due = None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._check(epoch)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._check()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._check(epoch + 1)


class FreezeRanges(_Scheduled):
    """Freezes all ranges after a warm-up, so that the weights can settle on a fixed grid.

    The callback calls `freeze_ranges`. It keeps no counter, so a resumed run goes on where it
    stopped. With `steps_per_execution`, it acts at the next boundary between executions.

    Args:
        after_steps: The number of training steps to wait. It is compared with
            `optimizer.iterations`, which is saved with the optimizer, and is 0 in a new one. With
            gradient accumulation, a training step is one update of the weights.
        after_epochs: The number of epochs to wait. It is compared with the epoch number of `fit`,
            so resume with `initial_epoch` or `BackupAndRestore`.

    Raises:
        ValueError: Unless exactly one of the two is given, as a whole number from 0 up.

    Examples:
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
        >>> q, x = qdq.quantize_model(model), np.ones((8, 4), "float32")
        >>> q.compile("adam", "mse")
        >>> history = q.fit(x, x, epochs=2, callbacks=[FreezeRanges(after_epochs=1)], verbose=0)
    """

    def _apply(self, is_due: bool) -> None:
        if is_due:
            _control.freeze_ranges(student_of(self.model))


class FreezeBatchNorm(_Scheduled):
    """Switches batch norm to its moving statistics, which are the ones that get deployed.

    The callback calls `freeze_batch_norm`. Use it for the last part of training, so that the
    weights adapt to those statistics. It keeps no counter, so a resumed run goes on where it
    stopped. With `steps_per_execution`, it acts at the next boundary between executions.

    Args:
        after_steps: The number of training steps to wait. It is compared with
            `optimizer.iterations`, which is saved with the optimizer, and is 0 in a new one. With
            gradient accumulation, a training step is one update of the weights.
        after_epochs: The number of epochs to wait. It is compared with the epoch number of `fit`,
            so resume with `initial_epoch` or `BackupAndRestore`.

    Raises:
        ValueError: Unless exactly one of the two is given, as a whole number from 0 up.

    Examples:
        >>> callbacks = [FreezeRanges(after_steps=800), FreezeBatchNorm(after_steps=800)]
    """

    def _apply(self, is_due: bool) -> None:
        if is_due:
            _control.freeze_batch_norm(student_of(self.model))


class EnableQuantization(_Scheduled):
    """Trains in float at first, while ranges are observed, and then switches rounding on.

    Validation is rounded from the start, so that its scores are those of the quantized model.

    The callback keeps no counter, so a resumed run goes on where it stopped. With
    `steps_per_execution`, it acts at the next boundary between executions.

    Args:
        after_steps: The number of training steps to wait. It is compared with
            `optimizer.iterations`, which is saved with the optimizer, and is 0 in a new one. With
            gradient accumulation, a training step is one update of the weights.
        after_epochs: The number of epochs to wait. It is compared with the epoch number of `fit`,
            so resume with `initial_epoch` or `BackupAndRestore`.

    Raises:
        ValueError: Unless exactly one of the two is given, as a whole number from 0 up.

    Examples:
        >>> callbacks = [EnableQuantization(after_epochs=1), FreezeRanges(after_epochs=8)]
    """

    def _apply(self, is_due: bool) -> None:
        _control.set_quantization(student_of(self.model), is_due)

    def on_test_begin(self, logs: Any = None) -> None:
        self._apply(True)
        # Rounding stays on until training continues, so that a checkpoint saves it as on.
        self._is_due = self._is_due or None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._is_due is not None:
            super().on_epoch_end(epoch, logs)
