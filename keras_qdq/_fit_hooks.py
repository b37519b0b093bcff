"""Callbacks that act inside each training step, whatever `steps_per_execution` is."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from keras_qdq._internals import keras_api


def student_of(model: keras.Model) -> keras.Model:
    """Returns the model that `fit` trains: a distiller's student, or else `model` itself.

    A teacher may be quantized too, and callbacks must leave it alone.
    """
    return model.student if isinstance(model, keras.distillation.Distiller) else model


class StepHook(keras.callbacks.Callback):
    """A callback that works inside each training step.

    Its work is traced into a separate training function, so the model keeps its plain one.
    """

    def around_step(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context in which each replica traces its training step."""
        raise NotImplementedError

    def figures(self) -> dict[str, Any]:
        """Returns values to add to the training step's logs.

        Other callbacks then see these values, whatever the order of the callbacks.
        """
        raise NotImplementedError

    def on_train_begin(self, logs: Any = None) -> None:
        # A stand-in is left behind if another callback raised an error before the batch ran.
        if isinstance(left := self.model.train_function, _StandIn):
            left.withdraw()
        self._stand_in = _StandIn(self.model)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not isinstance(self.model.train_function, _StandIn):
            self.model.train_function = self._stand_in
        if self not in (hooks := self.model.train_function.hooks):
            hooks.append(self)


class _StandIn:
    """Replaces the model's training function for one call, so an error in `fit` can't keep it."""

    def __init__(self, model: keras.Model) -> None:
        self.hooks: list[StepHook] = []
        self._model, self._plain = model, model.train_function
        self._hooked = keras_api.train_function_within(model, self._around_step)

    def withdraw(self) -> None:
        self._model.train_function = self._plain

    def __call__(self, iterator: Any) -> dict[str, Any]:
        self.withdraw()
        logs = dict(self._hooked(iterator))
        for hook in self.hooks:
            logs |= hook.figures()
        return logs

    @contextlib.contextmanager
    def _around_step(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for hook in self.hooks:
                stack.enter_context(hook.around_step())
            yield
