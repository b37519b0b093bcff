"""`report`: builds one row for each layer, from its quantizers and from measurements."""

import dataclasses
from typing import Any

import keras
import numpy as np

from keras_qdq._data import first_samples, length_of
from keras_qdq._diagnosis.errors import Noise
from keras_qdq._diagnosis.findings import diagnose, warn_of
from keras_qdq._diagnosis.units import Unit, units_of
from keras_qdq._report import measure
from keras_qdq._report.result import LayerReport, Report
from keras_qdq._running import Sandbox, switched
from keras_qdq._schemes import check_choice
from keras_qdq.layers._activation_quantizer import steady_ranges
from keras_qdq.layers._control import quantizers_of
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._linear_step import LinearStep
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._storage import float_tensors, rounded_share, rounded_tensors


def report(
    model: keras.Layer, data: Any = None, *, samples: int = 128, quick: bool | None = None
) -> Report:
    """Describes each layer's format, range, noise and size, and says why any layer stays in float.

    With data, it also ranks the layers by `harm`: the relative RMS error of the model's output,
    `norm(quantized - float) / norm(float)`, when that layer alone is quantized. Errors are measured
    against the float weights, even after `optimize_weights`. Like `calibrate`, it warns if rounding
    ruins the model.

    The model is measured with rounding on. It never changes, so other threads can go on predicting
    with it.

    Measuring one layer's `harm` takes one pass over the samples. A backward pass can estimate it
    for all layers at once, to first order. The table marks such estimates with `~`. A layer from
    which no finite gradient reaches the output is always measured. A layer that reaches the output
    partly through `stop_gradient` or rounding is underestimated.

    To act on a row of the report:

    - A low output SNR with nothing clipped means that outliers stretch the range. Calibrate with
      `method="mse"`, or learn the ranges.
    - Much clipping means that the range came from other data, or was frozen too early. Calibrate on
      typical data, or freeze later.
    - A low weight SNR means too few bits, or one scale for unequal channels. Use a `Rule` with more
      bits, or `per_channel=True`.
    - A high `harm` at a good SNR means that later layers amplify the noise, or that one large
      channel sets the range for the rest. Use a `Rule` with more bits.

    Args:
        model: A model from `quantize_model`, or any model or layer that holds quantizers.
        data: Samples in any form that `calibrate` takes. Without data, `snr_db`, `clipped`, `harm`
            and `output_error` are None.
        samples: The most samples to read, from the start of `data`.
        quick: True estimates each layer's `harm` from a backward pass, and False measures each in a
            separate pass. By default a small model is measured. A large model gets the estimate,
            and its 16 worst layers are then measured.

    Returns:
        A `Report`, with one `LayerReport` in `rows` for each layer. It prints as a table, also in a
        notebook, and has `plot()`.

    Raises:
        ValueError: If the model has no quantizers, or if the data is empty or does not match the
            model's inputs.

    Examples:
        >>> layer = FakeQuant(num_bits=2, initial_range=(0, 3))
        >>> row = report(layer, np.float32([[0, 1], [2, 9]])).rows[0]
        >>> row.format, row.range, row.clipped
        ('a2', (0.0, 3.0), 0.25)
    """
    check_choice("quick", quick, (None, False, True))
    quantizers = quantizers_of(model)
    reasons = {unit: _float_reason(unit) for unit in units_of(model)}
    units = [unit for unit, reason in reasons.items() if reason or unit.quantizers()]
    batches = [] if data is None else first_samples(model, data, samples)
    harms, findings = measure.Ranking({}, set(), None), []
    with Sandbox(model), steady_ranges(), switched(quantizers, True):
        noise = (
            (tap := measure.NoiseTap(model, len(batches) == 1)).noise(batches) if batches else {}
        )
        counted: set[Any] = set()
        rows = {unit: _row(unit, noise, counted) for unit in units}
        if batches:
            affordable = measure.affordable_passes(model, len(units), len(batches), noise.values())
            passes = affordable if quick is None else 0 if quick else len(units)
            harms = measure.harms(model, units, batches, passes)
            findings = diagnose(model, batches, tap).findings
    for unit, harm in harms.alone.items():
        rows[unit] = dataclasses.replace(rows[unit], harm=harm, is_estimate=unit in harms.estimated)
    warn_of(findings)
    return Report(
        model_name=model.name,
        rows=sorted(rows.values(), key=lambda row: -(row.harm or 0)),
        float_layers={unit.path: reason for unit, reason in reasons.items() if reason},
        unranged=[u.path for u in units if not all(map(FakeQuant.has_range, u.activations()))],
        samples=sum(map(length_of, batches)),
        output_error=harms.together,
        findings=findings,
        quantized_share=rounded_share(model),
    )


def _row(unit: Unit, noise: dict[FakeQuant, Noise], counted: set[Any]) -> LayerReport:
    wrapper = unit.layer if isinstance(unit.layer, Quantized) else None
    measured = [noise[q] for q in unit.activations() if q in noise and q.has_range()]
    return LayerReport(
        name=unit.path,
        kind=type(wrapper.layer if wrapper else unit.layer).__name__,
        format=_format(unit),
        range=_range(unit),
        weight_snr_db=_weight_snr(wrapper) if wrapper else None,
        snr_db=min((n.snr_db() for n in measured), default=None),
        clipped=max((n.clipped / n.count for n in measured), default=None),
        size_bytes=_size(wrapper, counted) if wrapper else 0,
        harm=None,
    )


def _float_reason(unit: Unit) -> str | None:
    return unit.layer.float_reason() if isinstance(unit.layer, Quantized) else None


def _format(unit: Unit) -> str:
    wrapper = unit.layer if isinstance(unit.layer, Quantized) else None
    weights = wrapper.weight_quantizers if wrapper else []
    parts = [f"w{q.num_bits}" for q in weights[:1]]
    parts += [f"a{q.num_bits}" for q in unit.activations()[:1]]
    if wrapper and weights:
        if isinstance(step := wrapper.step(), LinearStep) and step.dynamic:
            parts.append(f"a{step.dynamic.element.num_bits} dynamic")
        if size := weights[0].format.group_size:
            parts.append(f" g{size}")
        if weights[0].num_bits <= 4 < rounded_tensors(wrapper)[0].bits:
            parts.append(", stored as int8")
    return "".join(parts) or "float"


def _range(unit: Unit) -> tuple[float, float] | None:
    """Returns the output range of the layer's last stage, over all its channels and call sites."""
    last = unit.layer.last_stage() if isinstance(unit.layer, Quantized) else unit.layer
    quantizers = last.output_quantizers if isinstance(last, Quantized) else [last]
    ends = [np.ravel(quantizer.range) for quantizer in quantizers if quantizer.has_range()]
    return (float(min(map(np.min, ends))), float(max(map(np.max, ends)))) if ends else None


def _weight_snr(wrapper: Quantized) -> float | None:
    noise = Noise()
    with switched(wrapper.weight_quantizers, False):
        floats = [weight for _, weight in wrapper.step().weights_to_round()]
    for (quantizer, weight), exact in zip(wrapper.step().weights_to_round(), floats, strict=True):
        noise.add(exact, quantizer.apply(weight).y)
    return noise.snr_db() if noise.count else None


def _size(wrapper: Quantized, counted: set[Any]) -> int:
    """Returns the layer's stored bytes. A shared tensor counts only for its first layer."""
    tensors = [t for t in rounded_tensors(wrapper) + float_tensors(wrapper) if t.key not in counted]
    counted.update(tensor.key for tensor in tensors)
    return sum(tensor.size_bytes for tensor in tensors)
