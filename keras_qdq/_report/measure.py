"""What quantization does to each tensor, and to the model's output."""

import collections
import dataclasses
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._calibration.running import restoring, traced, watch
from keras_qdq._report.units import Unit
from keras_qdq.layers._control import quantizers_of
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._probe import Probe


@dataclasses.dataclass
class Noise:
    """Sums over the finite values of a tensor and of its rounded twin."""

    signal: float = 0.0
    error: float = 0.0
    count: int = 0
    clipped: int = 0

    def add(self, exact: Any, rounded: Any, is_clipped: Any = False) -> None:
        exact, rounded = np.asarray(exact, np.float64), np.asarray(rounded, np.float64)
        finite = np.isfinite(exact)
        exact, rounded = exact[finite], rounded[finite]
        self.signal += float(np.square(exact).sum())
        self.error += float(np.square(rounded - exact).sum())
        self.count += exact.size
        self.clipped += int(np.count_nonzero(finite & (is_clipped > 0)))

    def relative_error(self) -> float:
        """The root of error power over signal power."""
        if not self.error:
            return 0.0
        is_known = self.signal and math.isfinite(self.error)
        return math.sqrt(self.error / self.signal) if is_known else math.inf

    def snr_db(self) -> float:
        error = self.relative_error()
        return -20 * math.log10(error) if error else math.inf


def activation_noise(model: keras.Layer, batches: list[Any]) -> dict[FakeQuant, Noise]:
    """What each quantizer does to its tensor, when no activation before it is rounded."""
    listener = _Listener()
    infer = traced(model, listener)
    for batch in batches:
        infer(batch)
    return {quantizer: noise for quantizer, noise in listener.noise.items() if noise.count}


class _Listener(Probe):
    rounds = False

    def __init__(self) -> None:
        self.noise: dict[FakeQuant, Noise] = collections.defaultdict(Noise)

    def activation(self, quantizer: FakeQuant, x: tf.Tensor) -> tf.Tensor:
        if not quantizer.sharing.headroom:  # There, masked-out scores are meant to be clipped.
            watch(self.noise[quantizer].add, x, quantizer.snap(x), quantizer.clips(x))
        return x


def harms(
    model: keras.Layer, units: list[Unit], batches: list[Any]
) -> tuple[dict[Unit, float], float]:
    """The error in the model's output with each unit quantized alone, and with all together.

    All passes run one traced function, in which the `enabled` variables choose what is rounded.
    """
    infer = traced(model)

    def predict() -> list[list[np.ndarray]]:
        """The batches of each output."""
        by_batch = [keras.tree.flatten(infer(batch)) for batch in batches]
        return [[y.numpy() for y in output] for output in zip(*by_batch, strict=True)]

    def error_with(switches: list[keras.Variable]) -> float:
        _set(switches, 1)
        errors = []
        for exact, rounded in zip(reference, predict(), strict=True):
            noise = Noise()
            for pair in zip(exact, rounded, strict=True):
                noise.add(*pair)
            errors.append(noise.relative_error())
        _set(switches, 0)
        return max(errors)

    all_switches = [quantizer.enabled for quantizer in quantizers_of(model)]
    with restoring(all_switches):
        _set(all_switches, 0)
        reference = predict()
        alone = {unit: error_with([q.enabled for q in unit.quantizers()]) for unit in units}
        return alone, error_with(all_switches)


def _set(switches: list[keras.Variable], value: int) -> None:
    for switch in switches:
        switch.assign(value)
