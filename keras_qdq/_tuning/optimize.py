"""`optimize_weights`: post-training quantization that also moves the weights."""

import warnings
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_qdq._diagnosis.findings import diagnose, warn_of
from keras_qdq._diagnosis.tap import Tap
from keras_qdq._diagnosis.verdict import remember
from keras_qdq._progress import with_progress
from keras_qdq._running import Sandbox, restoring, switched
from keras_qdq._schemes import check_flags
from keras_qdq._tuning import ranges
from keras_qdq._tuning.equalization import equalize
from keras_qdq._tuning.histogram import Histogram
from keras_qdq._tuning.residuals import Tokens, saturate, tokens_in_sums
from keras_qdq._tuning.rotation import rotate_streams
from keras_qdq._tuning.rounding import round_kernels
from keras_qdq._tuning.samples import Reference, held_out, small_batches
from keras_qdq.layers import _float_weights
from keras_qdq.layers._control import fit_weight_ranges, layers_of, quantizers_of
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._float_weights import has_trained, note_shifts, note_untrained, shifts_of
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._weight_quantizer import WeightQuantizer

_FEWEST_SAMPLES = 64
_SAME_FUNCTION = 1e-3
"""The relative error of the outputs that float arithmetic may cause."""


def optimize_weights(
    model: keras.Layer, data: Any, *, samples: int = 512, verbose: bool = True
) -> None:
    """Brings a quantized model near its float self, with no labels and no training.

    It does what `calibrate` does, with the method that serves the model best. In a transformer, it
    rotates the residual stream and lets its few huge values saturate. Then it equalizes
    channels where that leaves the float function as it is. Last, layer by layer, it rounds each
    kernel so that the errors of its weights cancel, and corrects the bias.

    An eighth of the samples is held out, and a step that does not lower the error there is undone.
    If anything fails, the model is left as it was. Kernels end up on their grids, and zeros among
    them stay zeros. Export the result, or `fit` it.

    Args:
        model: A model from `quantize_model`, or any model or layer that holds quantizers.
        data: Whatever `fit` or `predict` takes, with or without labels. It may be endless.
        samples: The most samples to read, from the start of `data`.
        verbose: Whether to show progress, and the output's error after each step.

    Example:

    >>> model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(8)])
    >>> x = np.random.default_rng(0).normal(size=(512, 64)).cumsum(axis=1)
    >>> q = qdq.quantize_model(model, "weights-int4")
    >>> before = np.std(q(x) - model(x))
    >>> optimize_weights(q, x, verbose=False)
    >>> bool(np.std(q(x) - model(x)) < before / 2)
    True
    """
    check_flags(verbose=verbose)
    if getattr(model, "built", True):
        quantizers_of(model)
    batches = small_batches(model, data, samples)
    was_trained = has_trained(model) and any(map(FakeQuant.has_range, layers_of(model, FakeQuant)))
    with restoring(model.weights, only_on_error=True), switched(quantizers_of(model), True):
        (tuner := _Tuner(model, batches, verbose)).run()
    if not was_trained:
        note_untrained(model)
    with Sandbox(model):
        diagnosis = diagnose(model, tuner.judging[:1], Tap(model))
    remember(model, diagnosis)
    warn_of(diagnosis.findings)
    if (count := _count_rows(batches)) < _FEWEST_SAMPLES:
        warnings.warn(
            f"{count} samples are too few to tell a gain from chance, and the model may have got "
            "worse. Give `optimize_weights` a few hundred.",
            stacklevel=2,
        )


def _count_rows(batches: list[Any]) -> int:
    """Samples; or tokens, since each of those is an example for a language model."""

    def rows(x: np.ndarray) -> int:
        return x.size if x.ndim == 2 and x.dtype.kind == "i" else len(x)

    return sum(max(map(rows, keras.tree.flatten(batch))) for batch in batches)


class _State(NamedTuple):
    error: float
    values: list[np.ndarray]


class _Tuner:
    def __init__(self, model: keras.Layer, batches: list[Any], verbose: bool) -> None:
        self._model, self._batches, self._verbose = model, batches, verbose
        self._observers = [q for q in layers_of(model, FakeQuant) if q.observes]
        self.judging = [batches[n] for n in held_out(len(batches))]
        self.tap = Tap(model)
        self._saturating: set[FakeQuant] = set()
        earlier = self._values()
        for _, weight, shift in shifts_of(model):  # An earlier call has replaced the float weights.
            weight.assign_sub(shift)
        with switched(quantizers_of(model), False):
            self._reference = Reference(model, self.judging, self.tap.infer)
        self._start = None
        if all(quantizer.has_range() for quantizer in self._observers):
            with restoring(model.weights if any(shifts_of(model)) else []):
                self._restore(earlier)
                self._start = self._state()

    def run(self) -> None:
        fit_weight_ranges(self._model)
        method = self._calibrate()
        best = self._state()
        self._tell(f"Calibrated by {method!r}" if method else "Rounded to nearest", best)
        best = self._tame_residual_sums(best)
        if count := equalize(self._model, self._batches):
            fit_weight_ranges(self._model)
            self._calibrate()
            best = self._better(best, f"Equalized {count} tensor{'s' * (count > 1)}")
        floats = dict(zip(map(id, self._model.weights), best.values, strict=True))
        round_kernels(self._model, self._batches, self._verbose)
        best = self._better(best, "Rounded with compensation")
        if self._start and self._start.error < best.error:
            self._restore(self._start.values)
            self._tell("Left as it was, which is better", self._start)
        else:
            _float_weights.forget_shifts(self._model)
            note_shifts(self._model, floats)

    def _tame_residual_sums(self, before: _State) -> _State:
        tokens = tokens_in_sums(self._model, self.tap, self._batches)
        if not any(own.has_huge_ones for own in tokens.values()):
            return before
        if is_rotated := self._rotate(tokens, before):
            fit_weight_ranges(self._model)
            tokens = tokens_in_sums(self._model, self.tap, self._batches)
        self._saturating = saturate(self._model, self.tap, self._batches, tokens, self._error)
        self._calibrate()
        step = "Rotated and saturated" if is_rotated else "Saturated"
        if (after := self._better(before, f"{step} the residual sums")) is before:
            self._saturating = set()
        return after

    def _rotate(self, tokens: dict[Quantized, Tokens], before: _State) -> bool:
        if not rotate_streams(self._model, tokens):
            return False
        with switched(quantizers_of(self._model), False):
            is_same = self._error() < _SAME_FUNCTION
        if not is_same:
            self._restore(before.values)
        return is_same

    def _calibrate(self) -> str | None:
        """On the float model, which the rounded one is about to come near."""
        if not self._observers:
            return None
        with switched(layers_of(self._model, WeightQuantizer), False):
            batches = with_progress(self._batches, len(self._batches), self._verbose)
            summaries = ranges.observe(self._model, self.tap, batches, Histogram, self._saturating)

            def error_by(method: str) -> float:
                ranges.set_ranges(self._model, summaries, method)
                return self._error()

            ranges.set_ranges(self._model, summaries, method := min(ranges.METHODS, key=error_by))
        return method

    def _better(self, before: _State, step: str) -> _State:
        """Undoes the step just taken if it has raised the error."""
        self._tell(step, now := self._state(), is_undone := now.error > before.error)
        if is_undone:
            self._restore(before.values)
        return before if is_undone else now

    def _error(self) -> float:
        return self._reference.error_of(self._model, self.tap.infer)

    def _state(self) -> _State:
        return _State(self._error(), self._values())

    def _values(self) -> list[np.ndarray]:
        return [np.array(weight) for weight in self._model.weights]

    def _restore(self, values: list[np.ndarray]) -> None:
        for weight, value in zip(self._model.weights, values, strict=True):
            weight.assign(value)

    def _tell(self, step: str, state: _State, is_undone: bool = False) -> None:
        if self._verbose:
            print(f"{step}: the output is {state.error:.2%} off{', so undone' * is_undone}.")
