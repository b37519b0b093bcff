"""Measures how far a model's outputs move when some of its quantizers round.

An output is ruined, and `export` refuses the model, in three cases:

- The output is mostly noise (`MOSTLY_NOISE`), typically because of outliers or too few bits.
- Some entries are too small for the range that they share with larger entries (`SMALL_SHARE`), as
  when scores are concatenated with boxes in pixels.
- The output varies too little around its mean (`_FEW_VALUES_OFF`), as in a regression around 1013.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_qdq._catalog.rows import Range, Row, is_float
from keras_qdq._catalog.softmax import MASKED_OUT
from keras_qdq._internals import keras_api
from keras_qdq._running import restoring, running_state, switched
from keras_qdq.layers._control import effective_row, layers_of, quantizers_of, set_quantization
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._quantizer import Quantizer

MOSTLY_NOISE = 0.5
"""An output is mostly noise if its RMS error is over this share of its size.

The limit applies to all samples together, and to the median sample. An integer output is mostly
noise if over this share of its values differ. A softmax's probabilities count as lost if it keeps
less than this share of its sum, as it may with very many classes.
"""
_NOISY_BUT_RIGHT = 0.75
"""The limit that replaces `MOSTLY_NOISE` for a classifier that keeps 2/3 of its answers."""
SMALL_SHARE = 1 / 32
"""A part that varies by at most this share of a range may be too small for that range.

Entries of an output are reported if they vary by at most this share of the largest entry, and that
variation is mostly noise.
"""
_FEW_VALUES_OFF = 0.25
"""The error of an output whose variation spans about four quantization steps.

An output that varies by at most `SMALL_SHARE` of its size is reported if its error is over this
share of its variation.
"""
_LEAST_PROBABILITY = 1 / 64
"""A sigmoid's error is relative to at least this size, as a rare class rightly gives mostly 0."""
_MOST_COLUMNS = 64  # A wider output holds features, some of which may well be idle.
_FEWEST_VALUES = 8
_FEWEST_CLASSES = 5
_STATISTICS = ("moving_mean", "moving_variance", "statistics_live")


@dataclasses.dataclass
class Noise:
    """Sums of signal and error power over the finite values of a tensor and of its rounded copy."""

    signal: float = 0.0
    error: float = 0.0
    count: int = 0
    clipped: int = 0
    differing: int = 0

    def add(self, exact: Any, rounded: Any, is_clipped: Any = False) -> None:
        """Adds a batch. For classes and other integers, it counts the values that differ."""
        if np.asarray(exact).dtype.kind in "iubOSU":
            self.count += np.size(exact)
            self.differing += int(np.sum(exact != rounded))
            return
        exact, rounded = np.asarray(exact, np.float64), np.asarray(rounded, np.float64)
        finite = np.isfinite(exact)
        exact, rounded = exact[finite], rounded[finite]
        self.signal += float(np.square(exact).sum())
        self.error += float(np.square(rounded - exact).sum())
        self.count += exact.size
        self.clipped += int(np.count_nonzero(finite & (is_clipped > 0)))

    def relative_error(self, floor: float = 0.0) -> float:
        """Returns the RMS error over the RMS signal, which counts as at least `floor`.

        For classes and other integers, it returns the share of values that differ.
        """
        if not self.error:
            return self.differing / max(self.count, 1)
        signal = max(self.signal, self.count * floor**2)
        return math.sqrt(self.error / signal) if signal and math.isfinite(self.error) else math.inf

    def snr_db(self) -> float:
        error = self.relative_error()
        return -20 * math.log10(error) if error else math.inf


@dataclasses.dataclass(frozen=True)
class Part:
    """Entries along one axis of an output that are too small for the output's range."""

    output: int
    axis: int
    entries: list[int]
    is_offset: bool = False
    """Whether the entries vary little around their mean, rather than being small beside others."""


Outputs: TypeAlias = list[list[np.ndarray]]
"""The batches of each output of a model."""


class Gap:
    """The distance between a model's unrounded outputs and its rounded ones."""

    def __init__(self, model: keras.Layer, exact: Outputs, rounded: Outputs) -> None:
        self._symbols = getattr(model, "outputs", None) or [None] * len(exact)
        pairs = zip(self._symbols, exact, strict=True)
        exact = [[without_masked(symbol, y) for y in batches] for symbol, batches in pairs]
        self.exact, self.rounded = exact, rounded
        self._floors = list(map(least_size, self._symbols))
        self.has_outliers = [
            _typical_error(a, b) > MOSTLY_NOISE >= error_between(_joined(a), _joined(b))
            for a, b in zip(exact, rounded, strict=True)
        ]
        """For each output, whether a few large samples hide that the others are ruined."""
        self.drowned = list(self._drowned_parts())
        """The parts of the outputs that are too small for their range."""
        keeps_answers = all(map(_keeps_its_answers, exact, rounded))
        self.limit = _NOISY_BUT_RIGHT if keeps_answers else MOSTLY_NOISE
        """The error beyond which an output is ruined."""

    @property
    def is_ruinous(self) -> bool:
        return bool(self.drowned) or max(self.errors(self.rounded)) > self.limit

    def errors(self, outputs: Outputs, centered: bool = False) -> list[float]:
        """Returns each output's error, relative to its size or, if `centered`, its variation."""
        rows = zip(self.exact, outputs, self.has_outliers, self._floors, strict=True)
        return [
            _typical_error(a, b) if hidden else error_between(_joined(a), _joined(b), centered, low)
            for a, b, hidden, low in rows
        ]

    def worst_error(self, outputs: Outputs) -> float:
        """Returns the largest error. Each entry too small for its range counts as an output too."""
        errors = self.errors(outputs)
        for part in self.drowned:
            exact, other = (_rows(y[part.output], part.axis) for y in (self.exact, outputs))
            # An error of 1 means that all of the variation is lost.
            errors += [min(error_between(exact[n], other[n], True), 1.0) for n in part.entries]
        return max(errors)

    def _drowned_parts(self) -> Iterator[Part]:
        for number, batches in enumerate(zip(self.exact, self.rounded, strict=True)):
            first = batches[0][0]
            if first.dtype.kind != "f" or first.ndim < 1:
                continue
            symbol, shape = self._symbols[number], (*first.shape, 1)[: max(first.ndim, 2)]
            for axis in _axes_with_parts(symbol, shape):
                if first.ndim > 1 and len({y.shape[axis] for y in batches[0]}) > 1:
                    continue
                exact, rounded = (_rows(y, axis) for y in batches)
                if not _maker(symbol)[1] and _are_idle_logits(exact):
                    continue
                if lost := _lost_beside_larger(exact, rounded):
                    yield Part(number, axis, lost)
                    break
                if lost := _lost_in_offset(exact, rounded):
                    yield Part(number, axis, lost, is_offset=True)
                    break


def _keeps_its_answers(exact: list[np.ndarray], rounded: list[np.ndarray]) -> bool:
    """Returns whether a classifier's answers vary, and two thirds of them survive rounding."""
    pairs = zip(exact, rounded, strict=True)
    if any(a.ndim != 2 or a.shape != b.shape or a.shape[1] < _FEWEST_CLASSES for a, b in pairs):
        return False
    ours, theirs = (np.concatenate([y.argmax(1) for y in side]) for side in (rounded, exact))
    return bool(np.bincount(theirs).max() < len(theirs) / 2 and np.mean(ours == theirs) >= 2 / 3)


def _are_idle_logits(exact: np.ndarray) -> bool:
    """Returns whether these are the nearly constant scores of a barely trained classifier.

    Such scores scatter around 0. A score that is small or steady by chance has lost nothing that
    matters.
    """
    if len(exact) < _FEWEST_CLASSES or not exact.size or not np.isfinite(exact).all():
        return False
    sizes = np.abs(exact).max(axis=1)
    is_scattered = min(-exact.min(), exact.max(), np.median(sizes)) >= sizes.max() / 8
    return bool(is_scattered and np.median(exact.std(axis=1)) < np.median(sizes) / 4)


def _lost_beside_larger(exact: np.ndarray, rounded: np.ndarray) -> list[int]:
    """Returns the rows that are mostly noise and vary little compared with the largest row."""
    if not exact.size:
        return []
    sizes, spread = np.abs(exact).max(axis=1), np.ptp(exact, axis=1)
    is_offset = spread <= sizes * SMALL_SHARE  # `_lost_in_offset` judges these.
    is_small = np.where(is_offset, sizes, spread / 2) <= sizes.max() * SMALL_SHARE
    is_dense = np.count_nonzero(exact, axis=1) >= max(_FEWEST_VALUES, exact.shape[1] / 2)
    suspects = np.flatnonzero(is_dense & is_small)
    return [int(n) for n in suspects if error_between(exact[n], rounded[n], True) > MOSTLY_NOISE]


def _lost_in_offset(exact: np.ndarray, rounded: np.ndarray) -> list[int]:
    """Returns the rows whose small variation around a large mean, such as 1013, is lost.

    Every range includes 0, so its quantization step is large compared with that variation.
    """
    if exact.shape[1] < _FEWEST_VALUES or not np.isfinite(exact).all():
        return []
    spread, size = np.ptp(exact, axis=1), np.abs(exact).max(axis=1)
    varies = spread > size * 1e-4  # Anything less may be float32's own rounding.
    suspects = np.flatnonzero(varies & (spread <= size * SMALL_SHARE))
    return [int(n) for n in suspects if error_between(exact[n], rounded[n], True) > _FEW_VALUES_OFF]


class Comparison(Gap):
    """Runs a model on fixed batches, each time from the same state, with chosen quantizers on.

    It switches the model's rounding off, so use it in a `Sandbox`.
    """

    def __init__(
        self,
        model: keras.Layer,
        batches: list[Any],
        infer: Callable[[Any], Any],
        watch: Any = None,
        always_on: Iterable[Quantizer] = (),
    ) -> None:
        """The unrounded pass runs inside the context manager `watch`, if one is given."""
        self._batches, self._infer = batches, infer
        self._always_on = list(always_on)
        set_quantization(model, False)
        self._state: list[keras.Variable] = []
        with restoring(state := running_state(model)), watch or contextlib.nullcontext():
            before = list(map(np.array, state))
            exact = self.run([])
            # Only statistics that change are restored, as restoring all takes longer than a pass.
            pairs = zip(state, before, strict=True)
            self._state = [
                v for v, old in pairs if v.name not in _STATISTICS or not np.array_equal(v, old)
            ]
        super().__init__(model, exact, self.run(quantizers_of(model)))

    def run(self, rounding: Iterable[Quantizer]) -> Outputs:
        with switched({*rounding, *self._always_on}, True), restoring(self._state):
            by_batch = [keras.tree.flatten(self._infer(batch)) for batch in self._batches]
        return [list(map(np.asarray, output)) for output in zip(*by_batch, strict=True)]

    def harm(self, rounding: Iterable[Quantizer]) -> float:
        return self.worst_error(self.run(rounding))


def least_size(output: keras.KerasTensor | None) -> float:
    """Returns the least size that the error of a model's output is measured against."""
    return _LEAST_PROBABILITY if _maker(output)[0].function == "sigmoid" else 0.0


def without_masked(output: keras.KerasTensor | None, exact: np.ndarray) -> np.ndarray:
    """Turns the masked scores in an output into NaN, since they are meant to be clipped."""
    while (call := keras_api.producer(output)) and not effective_row(call.operation).view:
        own = layers_of(call.operation, FakeQuant) if isinstance(call.operation, Quantized) else []
        if exact.dtype.kind == "f" and any(quantizer.sharing.headroom for quantizer in own):
            return np.where(exact <= MASKED_OUT, np.nan, exact)
        output = next(filter(is_float, call.inputs), None)
    return exact


def _maker(output: keras.KerasTensor | None) -> tuple[Row, bool]:
    """Returns the traits of the layer that computes an output, and whether it is only a join."""
    while (call := keras_api.producer(output)) is not None:
        row = effective_row(call.operation)
        if not row.inherits_range or sum(map(is_float, call.inputs)) > 1:
            return row, row.inherits_range
        output = call.inputs[0]
    return Row(), False


def _axes_with_parts(output: keras.KerasTensor | None, shape: tuple[int, ...]) -> list[int]:
    """Returns the axes along which an output may hold unlike things, such as boxes and scores."""
    axes, (row, joins) = list(range(len(shape) - 1, 0, -1)), _maker(output)
    if row.range is Range.UNIT:
        return []  # Most probabilities are meant to be small.
    return axes if joins else axes[:1] if shape[-1] <= _MOST_COLUMNS else []


def _joined(batches: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([y.ravel() for y in batches])


def _rows(batches: list[np.ndarray], axis: int) -> np.ndarray:
    batches = [y[:, None] if y.ndim == 1 else y for y in batches]
    return np.hstack([np.moveaxis(y, axis, 0).reshape(y.shape[axis], -1) for y in batches])


def _typical_error(exact: list[np.ndarray], rounded: list[np.ndarray]) -> float:
    """Returns the median error of a sample, divided by the median size of a sample."""
    pairs = list(zip(exact, rounded, strict=True))
    if any(a.shape != b.shape or not a.ndim or a.dtype.kind != "f" for a, b in pairs):
        return 0.0
    values = _joined(exact)
    is_probability = np.all((values >= 0) & (values <= 1))  # Most are rightly too small to show.
    samples = [(np.float64(x), y) for a, b in pairs for x, y in zip(a, b, strict=True)]
    if is_probability or len(samples) < _FEWEST_VALUES:
        return 0.0
    norms = [(np.linalg.norm(x), np.linalg.norm(x - y)) for x, y in samples]
    size, error = np.median(norms, axis=0)
    return float(error / size) if size > 0 else 0.0


def error_between(
    exact: np.ndarray, rounded: np.ndarray, centered: bool = False, floor: float = 0.0
) -> float:
    """Returns the relative RMS error, or for classes and other integers the share that differs."""
    if exact.shape != rounded.shape:
        return 0.0  # Values can't be paired when the shapes differ, as after a threshold.
    if centered and exact.dtype.kind == "f":
        exact, rounded = exact.astype(np.float64), rounded.astype(np.float64)
        finite = exact[np.isfinite(exact)]
        middle = finite.mean() if np.ptp(finite if finite.size else 0) > 0 else 0.0
        exact, rounded = exact - middle, rounded - middle
    noise = Noise()
    noise.add(exact, rounded)
    return noise.relative_error(floor)
