"""Turns any linear layer into one matrix product per group, on a sample of its input patches."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_qdq._running import watch
from keras_qdq.layers._hook import LayerHook, Pending
from keras_qdq.layers._linear_step import LinearStep
from keras_qdq.layers._loop import LoopStep

_ROWS_PER_INPUT = 32
_FEWEST_ROWS = 2**16
_MOST_VALUES = 2**27


def as_groups(kernel: np.ndarray, groups: int) -> np.ndarray:
    """Reshapes a view's kernel to `[groups, inputs, outputs]`."""
    return kernel.reshape(-1, groups, kernel.shape[-1] // groups).swapaxes(0, 1)


def from_groups(matrices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return matrices.swapaxes(0, 1).reshape(shape)


class Listening(LayerHook):
    """Records the inputs of some linear layers, and keeps them until `take` is called."""

    def __init__(self, steps: Iterable[LinearStep] = ()) -> None:
        self._heard: dict[int, list[np.ndarray]] = {id(step.layer): [] for step in steps}
        self._loops: dict[int, Callable[..., Any]] = {}

    def linear(self, step: LinearStep, x: tf.Tensor, training: bool) -> Pending:
        if (heard := self._heard.get(id(step.layer))) is not None:
            watch(lambda array: heard.append(array.copy()), x)
        return super().linear(step, x, training)

    def loop(
        self, step: LoopStep, x: tf.Tensor, valid: Any, states: list[tf.Tensor], training: bool
    ) -> list[tf.Tensor]:
        """Runs the loop as a traced function, since its time steps are slow when run eagerly."""
        run = functools.partial(step.run, training=training)
        traced = tf.function(run, autograph=False, reduce_retracing=True)
        return self._loops.setdefault(id(step.body), traced)(x, valid, states)

    def take(self, step: LinearStep) -> list[np.ndarray]:
        heard = self._heard[id(step.layer)]
        inputs, heard[:] = heard[:], []
        return inputs


class Patches:
    """Samples patches of a layer's input. Inputs of equal shapes are sampled at the same places."""

    def __init__(self, step: LinearStep, batches: int) -> None:
        self.step, self._batches = step, batches
        self._taps = functools.cache(step.view.taps)
        self._width = math.prod(step.weights[0].weight_shape[:-1])

    def draw(self, inputs: list[np.ndarray], batch: int) -> np.ndarray:
        """Returns `[groups, rows, inputs]` patches from the layer's inputs for batch `batch`."""
        rng = np.random.default_rng(batch)
        return np.concatenate([self._from_one(x, len(inputs), rng) for x in inputs], axis=1)

    def _from_one(self, x: np.ndarray, calls: int, rng: np.random.Generator) -> np.ndarray:
        channels, taps = x.shape[-1], self._taps(x.shape[1:-1])
        if taps is None:
            x, taps = x.reshape(-1, 1, channels), np.ones((1, 1), int)
        positions, count = taps.shape
        wanted = max(_ROWS_PER_INPUT * self._width, _FEWEST_ROWS)
        rows = min(wanted, _MOST_VALUES // (count * channels + self.step.channels))
        rows = min(-(-max(rows, 1) // (self._batches * calls)), len(x) * positions)
        places = np.sort(rng.choice(len(x) * positions, rows, False))
        sample, position = np.divmod(places, positions)
        read = taps[position]
        patches = x.reshape(len(x), -1, channels)[sample[:, None], read - 1]
        patches[read == 0] = 0
        groups = count * channels // self._width
        by_group = patches.reshape(rows, count, groups, channels // groups).transpose(2, 0, 1, 3)
        return by_group.reshape(groups, rows, self._width)
