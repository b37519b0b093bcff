"""Callbacks that run a quantization schedule during `fit`, and one that watches the ranges.

A schedule has no counter of its own. `after_steps` is compared with `optimizer.iterations`, and
`after_epochs` with the epoch number of `fit`, so a resumed run goes on where it stopped.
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
    """Switches something once, when a number of steps or epochs is complete."""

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
        # Other callbacks restore checkpoints in this hook, so the position is read later.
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

    Example: `q.fit(x, y, epochs=3, callbacks=[FreezeRanges(after_epochs=1)])`
    """

    def _apply(self, is_due: bool) -> None:
        if is_due:
            _control.freeze_ranges(student_of(self.model))


class FreezeBatchNorm(_Scheduled):
    """Switches batch norm to its moving statistics, which are the ones that get deployed."""

    def _apply(self, is_due: bool) -> None:
        if is_due:
            _control.freeze_batch_norm(student_of(self.model))


class EnableQuantization(_Scheduled):
    """Trains in float at first, while ranges are observed, and then switches rounding on.

    Validation is rounded from the start, so that its scores are those of the quantized model.
    """

    def _apply(self, is_due: bool) -> None:
        _control.set_quantization(student_of(self.model), is_due)

    def on_test_begin(self, logs: Any = None) -> None:
        self._apply(True)
        # So it stays on for a checkpoint, until training goes on.
        self._is_due = self._is_due or None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._is_due is not None:
            super().on_epoch_end(epoch, logs)
