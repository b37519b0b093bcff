"""`calibrate`: sets every range of a model from one pass over data."""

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
"""A large model, such as BERT-base, has more activations per sample than the first number.

It gets a brief check, on about as many activations in all as the second number.
"""

Summaries = dict[FakeQuant, list[Extremes]]
"""For each quantizer, one summary per channel, or a single one if it has a single range."""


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
    """Sets the ranges of a quantized model from data.

    Used alone, this is post-training quantization. Before `fit`, it gives training a better start
    than the extremes of the first batch would. A few hundred typical samples are usually enough.
    `method` chooses each activation range:

    - `"minmax"` goes from the least value to the greatest. Use it at 8 bits and more, when there
      are no outliers.
    - `"percentile"` clips `100 - percentile` percent of the values at each end. Use it to drop rare
      outliers.
    - `"mse"` minimizes `sum((x - quantize(x))**2)`, the squared error from clipping and rounding
      together. Use it under 8 bits, and before quantization-aware training.
    - `"entropy"` minimizes the KL divergence `sum(p * log(p / q))` between the histogram `p` of the
      clipped values and the histogram `q` of the rounded ones, in the manner of TensorRT's
      calibrator. Use it for long tails, or when `"mse"` disappoints.

    Under 8 bits the methods differ widely, so try several. With any method:

    - Every observed or learned activation range is replaced, even if ranges are frozen or rounding
      is switched off. Ranges that the runtime fixes, such as a softmax's, stay.
    - Each learned weight range is fitted to its weights by least squared error, unless the weights
      already lie on its grid. So calibrate before training, or the learned ranges are lost.
    - If weights from an older file format have left some ranges empty, only those are filled.
    - Weights, batch-norm statistics and flags do not change. If the call fails, nothing changes.
    - No activation is rounded while the ranges are measured, so the old ranges have no effect.
    - Every range includes zero. NaN and infinity are ignored.

    The data is read once, in constant memory. Each range keeps its extremes and, except under
    `"minmax"`, a histogram of 40 kB, or one per channel for a per-channel range. The bins have
    fixed edges, 128 per octave, and cover the 20 octaves below the largest value. So the order and
    the batching of the data do not matter, and a percentile is within 0.8% of the exact one.

    Last, it runs about 32 of the samples with rounding on and off. It warns if an output is mostly
    noise, if some channels or output entries are too small for the range that they share, or if a
    softmax's probabilities round to 0. The warning names the layers and the `Rule`s to try, and
    `export` refuses a model whose output is ruined. A model with over 33 million activations per
    sample, such as BERT-base, is checked on only 2 or 3 samples; use `report` to find its worst
    layers.

    Args:
        model: A model from `quantize_model`, or any model or layer that holds quantizers.
        data: Whatever `fit` or `predict` takes: arrays, sparse matrices, a list of samples or
            batches, a `tf.data.Dataset`, a `keras.utils.PyDataset` or any iterable of batches.
            Labels and sample weights are ignored, and inputs are cast to the model's input types. A
            pair of arrays is `(x, y)` for a model with one input, and the two inputs for a model
            with two. Inputs that are a dict with unsorted keys must be given as a dict. As in
            Keras, a last axis of size 1 may be left out. A model with a fixed batch size reads
            only whole batches.
        method: `"minmax"`, `"percentile"`, `"mse"` or `"entropy"`.
        steps: The most batches to read. It is required for endless data. Without it, a generator
            that yields over 10,000 batches is refused as endless.
        percentile: The percentile for `method="percentile"`. It must be over 50 and at most 100.
        batch_size: The size of the batches, if `data` is not batched already.
        verbose: Whether to show a progress bar. In a log file, the bar is one plain line.

    Raises:
        ValueError: If the model has no quantizers, or a quantizer sees only NaN or infinity. Also
            if the data is empty, endless, ragged, not batched or wrongly shaped, or has values that
            an integer input can't hold.
        TypeError: If `data` has none of the accepted forms.

    Examples:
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
        note_untrained(model)  # A trained model would have ranges.
    sample = EvenSample(model, _CHECKED_SAMPLES)
    with restoring(stored, only_on_error=True), Sandbox(model):
        tap = Tap(model, has_one_batch=total == 1)
        if not missing:  # The weights' ranges come first, since the activations depend on them.
            with switched(quantizers, True):
                fit_weight_ranges(model)
        batches = with_progress("Calibrating", map(sample.offer, batches), total, verbose)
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
    """Runs the batches, and returns a summary of the input of each activation quantizer.

    Only the activation quantizers in `rounding` round meanwhile, and they get no summary.
    """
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
    """Caps the range of each inverse norm, so that its smallest value keeps half of the bits.

    A blank sample has a huge inverse norm. A range that covered it would round the inverse norms of
    all other samples to 0.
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
