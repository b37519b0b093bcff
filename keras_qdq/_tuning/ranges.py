"""`calibrate`: every range of a model, from one pass over data."""

import itertools
import numbers
from collections.abc import Container, Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._data import EvenSample, count_batches, input_batches, whole_batches
from keras_qdq._diagnosis.findings import diagnose, warn_of
from keras_qdq._diagnosis.tap import Tap
from keras_qdq._diagnosis.verdict import remember
from keras_qdq._progress import with_progress
from keras_qdq._running import Sandbox, restoring, running_state, switched
from keras_qdq._schemes import check_choice
from keras_qdq._tuning import methods
from keras_qdq._tuning.histogram import Extremes, Histogram
from keras_qdq.layers._control import fit_weight_ranges, layers_of, quantizers_of
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._float_weights import note_untrained
from keras_qdq.layers._quantized import Quantized
from keras_qdq.ops._layer_ops import ZEROS_ONLY

METHODS = ("minmax", "percentile", "mse", "entropy")
_CHECKED_SAMPLES, _FEWEST_CHECKED_SAMPLES = 32, 2
_VALUES_OF_A_LARGE_MODEL, _CHECKED_VALUES = 2**25, 2**27
"""A model with more activations for one sample, such as BERT-base, gets a brief check."""

Summaries = dict[FakeQuant, list[Extremes]]
"""One for each channel."""


def calibrate(
    model: keras.Layer,
    data: Any,
    *,
    method: str = "minmax",
    steps: int | None = None,
    percentile: float = 99.99,
    batch_size: int = 32,
    verbose: bool = True,
) -> None:
    """Sets the ranges of a quantized model from data. Alone, it is post-training quantization.

    It reads the data once, in constant memory, and replaces every observed or learned range,
    frozen ones too. Weights and batch-norm statistics stay as they are, and if it fails, so do the
    ranges. NaN and infinity are ignored. If weights from an older format have left some ranges
    empty, it fills just those.

    Afterwards it runs a few of the samples with rounding on and off. If an output is mostly
    noise, or a part of a tensor is drowned, it warns, and names the layers and a `Rule` to try.
    For a model as large as BERT-base it leaves that search to `report`.
    `export` refuses a model whose output is ruined.

    Args:
        model: A model from `quantize_model`, or any model or layer that holds quantizers.
        data: Whatever `fit` or `predict` takes, with or without labels.
        method: `"minmax"` clips nothing. `"percentile"` clips the rarest values, `"mse"` finds the
            least squared error, and `"entropy"` the least loss of information.
        steps: The most batches to read. Endless data needs it.
        percentile: For that method: each end clips `100 - percentile` percent of the values.
        batch_size: The size of the batches, if `data` is not batched already.
        verbose: Whether to show a progress bar.

    Example:

    >>> layer = FakeQuant(num_bits=2)
    >>> calibrate(layer, np.float32([[0.5, 3.0], [1.0, 2.0]]), verbose=False)
    >>> float(layer.scale)
    1.0
    """
    check_choice("method", method, METHODS)
    if not (isinstance(percentile, numbers.Real) and 50 < percentile <= 100):
        raise ValueError(
            "`percentile` must be over 50 and at most 100, such as 99.99. "
            f"Received: percentile={percentile!r}"
        )
    batches = whole_batches(model, input_batches(model, data, steps=steps, batch_size=batch_size))
    total = count_batches(model, data, steps=steps, batch_size=batch_size)
    if isinstance(model, keras.Layer) and not model.built:
        model(first := next(batches), training=False)
        batches = itertools.chain([first], batches)
    quantizers = quantizers_of(model)
    stored = [w for q in quantizers for w in q.weights if w.name in ("bounds", "history")]
    observers = [quantizer for quantizer in layers_of(model, FakeQuant) if quantizer.observes]
    # Weights from an older format may lack a few ranges. The others were trained, and stay.
    missing = [q for q in observers if q.arrival.was_not_stored and not q.has_range()]
    if observers and not any(map(FakeQuant.has_range, observers)) and not missing:
        note_untrained(model)  # Training would have left ranges behind.
    sample = EvenSample(model, _CHECKED_SAMPLES)
    with restoring(stored, only_on_error=True), Sandbox(model):
        tap = Tap(model, has_one_batch=total == 1)
        if not missing:  # The weights' ranges come first, since the activations depend on them.
            with switched(quantizers, True):
                fit_weight_ranges(model)
        batches = with_progress(map(sample.offer, batches), total, verbose)
        summaries = observe(model, tap, batches, Extremes if method == "minmax" else Histogram)
        set_ranges(model, {q: summaries[q] for q in missing or summaries}, method, percentile)
        is_large, count = tap.values_per_sample > _VALUES_OF_A_LARGE_MODEL, _CHECKED_SAMPLES
        if is_large:
            count = max(_CHECKED_VALUES // tap.values_per_sample, _FEWEST_CHECKED_SAMPLES)
        diagnosis = diagnose(model, sample.batches(count), tap, is_brief=is_large)
    remember(model, diagnosis)
    warn_of(diagnosis.findings)


def observe(
    model: keras.Layer,
    tap: Tap,
    batches: Iterable[Any],
    summary: type[Extremes],
    rounding: Container[FakeQuant] = (),
) -> Summaries:
    """Returns what each quantizer gets, while only those in `rounding` round. They are left out."""
    quantizers = [q for q in layers_of(model, FakeQuant) if q not in rounding]
    summaries = Summaries()

    def note(quantizer: FakeQuant, x: np.ndarray) -> bool:
        if quantizer.observes and quantizer not in rounding:
            channels = x[None] if quantizer.axis is None else np.moveaxis(x, quantizer.axis, 0)
            if quantizer not in summaries:
                summaries[quantizer] = [summary() for _ in channels]
            for own, values in zip(summaries[quantizer], channels, strict=True):
                own.add(values)
        return quantizer in rounding

    visiting = tap.visiting(note, raises_masks=True)
    with switched(quantizers, False), restoring(running_state(model)), visiting:
        for batch in batches:
            tap.infer(batch)
    return {q: summaries[q] for q in quantizers if q in summaries}


def set_ranges(
    model: keras.Layer, summaries: Summaries, method: str, percentile: float = 99.99
) -> None:
    for quantizer, channels in summaries.items():
        bounds = [_choose(quantizer, summary, method, percentile) for summary in channels]
        chosen, widest = (
            np.array(ends, np.float32).T.reshape(quantizer.bounds.shape)
            for ends in (bounds, [summary.widest() for summary in channels])
        )
        is_clipped = np.abs(chosen) < np.abs(widest)
        shares = np.divide(chosen, widest, np.ones_like(chosen), where=is_clipped)
        quantizer.set_range(chosen, shares)
    _limit_inverse_norms(model, summaries)


def _limit_inverse_norms(model: keras.Layer, summaries: Summaries) -> None:
    """A blank sample has a huge inverse norm, which would round those of all others to 0.

    So the range ends where the inverse of the largest norm still has half of the bits.
    """
    wrappers = [w for w in layers_of(model, Quantized) if w.plan.row.function == "inverse_norm"]
    for step in (w.step(site) for w in wrappers for site in range(w.placement.sites)):
        if step.link.source and step.outputs and (output := step.outputs[0]) in summaries:
            largest_norm = np.max(step.link.source.quantizer.bounds.numpy(), keepdims=True)
            least = np.asarray(step.layer.call(tf.constant(largest_norm))).item() or np.inf
            limit = np.float32(least * 2 ** (output.num_bits / 2))
            if output.bounds.numpy().max() > limit:
                output.set_range(np.minimum(output.bounds.numpy(), limit))


def _choose(
    quantizer: FakeQuant, summary: Extremes, method: str, percentile: float
) -> methods.Bounds:
    if summary.least > summary.greatest:
        raise ValueError(
            f"Quantizer {quantizer.path!r} saw only NaN or infinity, so it has no range. "
            "Check the data, and the weights before this layer."
        )
    widest = summary.widest()
    if widest[1] - widest[0] <= ZEROS_ONLY:
        return 0.0, ZEROS_ONLY
    if method == "minmax" or not isinstance(summary, Histogram):
        return widest
    if method == "percentile":
        low, high = methods.by_percentile(summary, percentile)
    elif method == "mse":
        low, high = methods.by_squared_error(summary, quantizer.format.element)
    else:
        low, high = methods.by_entropy(summary, quantizer.format.element)
    # In a tensor that is nearly all zeros, a percentile would clip all the rest.
    return (low, high) if high - low > ZEROS_ONLY else widest
