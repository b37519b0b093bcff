"""`optimize_weights`: post-training quantization that also adjusts the weights."""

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
"""Outputs within this relative error count as equal, since float arithmetic may cause it."""


def optimize_weights(
    model: keras.Layer, data: Any, *, samples: int = 512, verbose: bool = True
) -> None:
    """Adjusts weights and ranges so that a quantized model's outputs are closer to float.

    It takes the place of `calibrate`, and needs a few hundred samples, no labels and no training.
    It works in these stages:

    1. **Calibrate.** It tries all four methods of `calibrate`, and keeps the best.
    2. **Rotate and saturate.** This stage runs only for a transformer in which a few tokens reach
       huge values in the residual sums (Sun et al., 2024). A range that covers those tokens would
       round all others to 0. The residual stream `x` becomes `x R`, where the rotation `R` gives
       the huge tokens the same size in every channel, as in QuaRot (Ashkboos et al., 2024). The
       gains and biases of the norms move into the kernels that read them, and the float function
       stays the same. Then the sums saturate at 1, 2 or 4 times an ordinary token's largest value,
       whichever gives the least error. The next norm keeps only a token's direction, and clipping
       all channels alike preserves that direction.
    3. **Equalize.** It divides each output channel of a layer or norm by a factor, and multiplies
       the kernels that read the channel by the same factor. The factors are `a**alpha / w**beta`,
       where `a` is the channel's size and `w` is the largest weight that reads it. The exponents
       with the least predicted rounding noise are chosen. This covers cross-layer equalization
       (Nagel et al., 2019), SmoothQuant (Xiao et al., 2023) and AWQ (Lin et al., 2024). Factors
       pass through ReLU, pooling, reshapes and gates, and stop at ReLU6, GELU and residual sums.
    4. **Round.** It rounds each dense, einsum and convolution kernel `W` in turn, and looks for the
       `Q` on the grid that minimizes `|X Q - Y|^2 + |sqrt(D) (Q - W)|^2`. Here `X` is the layer's
       input in the quantized model, `Y` is the product in the float model, and `D` is a diagonal
       damping. As in GPTQ (Frantar et al., 2023), each weight compensates for the errors of those
       before it. Since `Y` comes from the float model, a layer also undoes a part of the error that
       reaches it.
    5. **Correct biases.** It moves the mean error of each channel into the bias, or into batch
       norm's mean.

    An eighth of the samples is held out, and a stage that raises the output's error on them is
    undone. If the call fails or is interrupted, the model is left as it was. It warns if it gets
    fewer than 64 samples, and, like `calibrate`, if rounding ruins the model.

    Only weights and ranges change, so the exported file has the same ops. The kernels end up on
    their grids, and weights that were zero stay zero. You can `export` the result or `fit` it, and
    learned weight ranges survive a later `calibrate`. With rounding off, the model no longer equals
    its source. `report` and `export` still compare it with the float weights. For that, the model
    keeps a second copy of the weights, also in its saved files.

    It has these limits:

    - Embeddings, and weights that several layers read, are only rounded to their nearest values.
    - Nothing is equalized inside a recurrent layer, or inside a layer that could not be expanded
      into basic layers.
    - The rotation needs a norm before each branch, as in ViT, and a layer with a kernel after the
      last norm. It is skipped for pruned kernels and tied embedding tables. A model with its norms
      after the sums, such as BERT, gets only the saturation. If that is not enough, use
      `search_rules` or `compress`.
    - It keeps up to 1 GB of activations in memory, and the rest in temporary files. The examples
      for one layer take up to another gigabyte, and the weights are copied up to four times so that
      stages can be undone.

    The methods come from these papers:

    - Ashkboos et al., 2024, "QuaRot: Outlier-Free 4-Bit Inference in Rotated LLMs"
    - Frantar et al., 2023, "GPTQ: Accurate Post-Training Quantization for Generative Pre-trained
      Transformers"
    - Lin et al., 2024, "AWQ: Activation-aware Weight Quantization for LLM Compression and
      Acceleration"
    - Nagel et al., 2019, "Data-Free Quantization Through Weight Equalization and Bias Correction"
    - Sun et al., 2024, "Massive Activations in Large Language Models"
    - Xiao et al., 2023, "SmoothQuant: Accurate and Efficient Post-Training Quantization for Large
      Language Models"

    Args:
        model: A model from `quantize_model`, or any model or layer that holds quantizers. It is
            changed in place.
        data: Samples in any form that `calibrate` takes. The data may be endless. Samples with NaN
            or infinity are left out.
        samples: The most samples to read, from the start of `data`.
        verbose: Whether to show progress, and the output's error after each stage.

    Raises:
        ValueError: If the model has no quantizers, if the data is empty or does not match the
            model's inputs, or if no sample is free of NaN and infinity.

    Examples:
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
            f"{count} samples are too few to tell a real gain from chance, so the model may have "
            "become worse. Give `optimize_weights` a few hundred samples.",
            stacklevel=2,
        )


def _count_rows(batches: list[Any]) -> int:
    """Counts the samples, or for a language model the tokens, since each token is an example."""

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
        """Sets the ranges by the best method, and returns that method's name.

        It measures with float weights, since later stages bring the rounded model close to those.
        """
        if not self._observers:
            return None
        with switched(layers_of(self._model, WeightQuantizer), False):
            batches = with_progress("Calibrating", self._batches, len(self._batches), self._verbose)
            summaries = ranges.observe(self._model, self.tap, batches, Histogram, self._saturating)

            def error_by(method: str) -> float:
                ranges.set_ranges(self._model, summaries, method)
                return self._error()

            ranges.set_ranges(self._model, summaries, method := min(ranges.METHODS, key=error_by))
        return method

    def _better(self, before: _State, step: str) -> _State:
        """Undoes the last stage if it has raised the error, and returns the state that remains."""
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
