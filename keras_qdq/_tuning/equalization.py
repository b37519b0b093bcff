"""Moves per-channel factors from one layer into the next ones, to reduce the rounding error.

Between two kernels this is cross-layer equalization (Nagel et al., 2019). From a norm into its
projections it is SmoothQuant (Xiao et al., 2023), or with float activations AWQ (Lin et al., 2024).
Each paper has one formula for the factors. This module tries several, and keeps the one for which a
model of the rounding noise predicts the least. `channels.py` defines writers and readers.
"""

import dataclasses
import itertools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._formats import Format
from keras_qdq._running import restoring, running_state, switched, traced, watch
from keras_qdq._tuning import editing
from keras_qdq._tuning.channels import Passage, Reader, passages
from keras_qdq.layers._control import quantizers_of
from keras_qdq.layers._hook import LayerHook, Pending
from keras_qdq.layers._linear_step import LinearStep

_WORTHWHILE = 0.8
"""Factors are applied only if they cut the noise to under this share of what it was."""
_ROUNDS = 4  # A layer may be at the end of one passage and at the start of the next.
_OUTPUTS_SAMPLED = 256


@dataclasses.dataclass
class _Levels:
    """The extremes and the power of each channel of a layer's input."""

    low: Any = 0.0
    high: Any = 0.0
    squares: Any = 0.0
    batches: int = 0

    def add(self, low: np.ndarray, high: np.ndarray, squares: np.ndarray) -> None:
        if np.isfinite(squares).all():
            self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
            self.squares, self.batches = self.squares + np.float64(squares), self.batches + 1

    @property
    def power(self) -> np.ndarray:
        return self.squares / self.batches

    def divide(self, factors: np.ndarray) -> None:
        self.low, self.high = self.low / factors, self.high / factors
        self.squares = self.squares / factors**2


class _Meter(LayerHook):
    def __init__(self, layers: list[keras.Layer]) -> None:
        self.levels = {layer: _Levels() for layer in layers}

    def linear(self, step: LinearStep, x: tf.Tensor, training: bool) -> Pending:
        if levels := self.levels.get(step.layer):
            rows = tf.cast(tf.reshape(x, [-1, tf.shape(x)[-1]]), tf.float32)
            squares = tf.reduce_mean(tf.square(rows), 0)
            watch(levels.add, tf.reduce_min(rows, 0), tf.reduce_max(rows, 0), squares)
        return super().linear(step, x, training)


def equalize(model: keras.Layer, batches: list[Any]) -> int:
    """Equalizes the model, and returns how many tensors changed. All ranges are then stale."""
    with switched(quantizers_of(model), False), restoring(running_state(model)):
        if not (found := passages(model, batches[0])):
            return 0
        meter = _Meter([layer for passage in found for layer in passage.layers()])
        infer = traced(model, meter)
        for batch in batches:
            infer(batch)
    levels, changed = meter.levels, set()
    pending = [p for p in found if all(levels[r.step.layer].batches for r in p.readers)]
    for _ in range(_ROUNDS):
        moved = [passage for passage in pending if _balance(passage, levels)]
        changed |= set(moved)
        touched = {layer for passage in moved for layer in passage.layers()}
        pending = [passage for passage in pending if touched & passage.layers()]
    return len(changed)


def _balance(passage: Passage, levels: dict[Any, _Levels]) -> bool:
    """Applies the best factors if they cut the noise enough, and returns whether it did."""
    noise = _NoiseModel(passage, levels)
    factors = min(noise.candidates(), key=noise.of)
    if not noise.of(factors) < _WORTHWHILE * noise.of(np.ones_like(factors)):
        return False
    editing.scale_outputs(passage.writer, (1 / factors).astype(np.float32))
    for reader in passage.readers:
        kernel = np.asarray(reader.step.view.kernel())
        editing.set_kernel(reader.step, kernel * factors[reader.channel_of_weights(kernel.shape)])
        levels[reader.step.layer].divide(factors[reader.channels])
    return True


class _NoiseModel:
    """Predicts the power of the rounding noise in the readers' outputs, for given factors.

    Each rounding adds a twelfth of its squared quantization step.
    """

    def __init__(self, passage: Passage, levels: dict[Any, _Levels]) -> None:
        writer = self._writer = passage.writer
        self._low, self._high, self._power = np.zeros((3, passage.channels))
        self._gain, self._largest = np.zeros((2, passage.channels))
        self._kernels: list[tuple[Format, np.ndarray, np.ndarray, int]] = []
        for reader in passage.readers:
            self._take_in(reader, levels[reader.step.layer])
        self._types = [q.format.element for q in writer.outputs if not q.format.per_channel]
        self._types += [r.step.dynamic.element for r in passage.readers[:1] if r.step.dynamic]
        self._own_range, self._own_power = np.zeros(passage.channels), 0.0
        has_one_scale = any(not quantizer.format.per_channel for quantizer in writer.weights)
        if has_one_scale and isinstance(writer, LinearStep):
            kernel = np.abs(writer.folded().kernel).reshape(-1, writer.channels)
            self._own_range = kernel.max(axis=0)
            self._own_power = len(kernel) * np.mean(levels[writer.layer].power)

    def _take_in(self, reader: Reader, levels: _Levels) -> None:
        np.minimum.at(self._low, reader.channels, levels.low)
        np.maximum.at(self._high, reader.channels, levels.high)
        np.maximum.at(self._power, reader.channels, levels.power)
        kernel = np.abs(reader.step.folded().kernel)
        channels = np.broadcast_to(reader.channel_of_weights(kernel.shape), kernel.shape)
        stride = 1 if reader.is_grouped(kernel.shape) else -(-kernel.shape[-1] // _OUTPUTS_SAMPLED)
        kernel, channels = (v.reshape(-1, v.shape[-1])[:, ::stride] for v in (kernel, channels))
        self._gain += stride * np.bincount(channels.ravel(), kernel.ravel() ** 2, len(self._gain))
        np.maximum.at(self._largest, channels, kernel)
        for quantizer in reader.step.weights:
            self._kernels.append((quantizer.format, kernel, channels, stride))

    def candidates(self) -> list[np.ndarray]:
        """Returns the factors to try, of the form `channel size**alpha / reader weight**beta`."""
        found = []
        for reach in (self._high - self._low, np.sqrt(self._power), self._own_range):
            if (reach * self._largest).any():
                reach, weight = _without_idle(reach, self._largest)
                exponents = itertools.product((0.25, 0.5, 0.75, 1.0), (0.0, 0.5))
                found += [reach**alpha / weight**beta for alpha, beta in exponents]
        return [f / np.exp(np.log(f).mean()) for f in found] or [np.ones_like(self._gain)]

    def of(self, factors: np.ndarray) -> float:
        low, high = (self._low / factors).min(), (self._high / factors).max()
        before = sum(_step(low, high, element) ** 2 for element in self._types)
        if self._own_power:
            reach = (self._own_range / factors).max()
            element = self._writer.weights[0].format.element
            before += _step(-reach, reach, element) ** 2 * self._own_power
        noise = before * (self._gain @ factors**2)
        for fmt, kernel, channels, stride in self._kernels:
            scaled = kernel * factors[channels]
            starts = np.arange(0, len(scaled), fmt.group_size or len(scaled))
            reach = np.maximum.reduceat(scaled, starts) if fmt.per_channel else scaled.max()
            power = np.add.reduceat((self._power / factors**2)[channels], starts)
            noise += stride * np.sum(_step(-reach, reach, fmt.element) ** 2 * power)
        return float(noise) / 12


def _step(low: Any, high: Any, element: Any) -> Any:
    width = 2 * np.maximum(-low, high) if element.symmetric else high - low
    return width / (element.quant_max - element.quant_min)


def _without_idle(reach: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Raises `reach` and `weight` where their product is small.

    A channel that is idle on these samples may be active on other data.
    """
    product = reach * weight
    is_active = product > 0
    reach, weight = (np.where(v > 0, v, np.median(v[is_active])) for v in (reach, weight))
    least = np.median(product[is_active]) / 4
    reach = np.minimum(np.maximum(reach, least / weight), reach.max())
    return reach, np.maximum(weight, least / reach)
