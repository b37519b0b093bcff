"""`report`: one row for each layer, from its quantizers and from measurements."""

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
    """Describes each layer's format, range, noise and size, and says why any stays in float.

    With data it also ranks the layers by harm: the relative error of the model's output when that
    layer alone is quantized. The model is measured with rounding on, and is left as it was. Like
    `calibrate`, it warns of a ruined model.

    Args:
        model: A model from `quantize_model`, or any model or layer that holds quantizers.
        data: Whatever `fit` or `predict` takes, with or without labels.
        samples: How many samples to take from the start of `data`.
        quick: True estimates all harms from one backward pass, and False measures each in a pass
            of its own. By default a large model gets the estimate, with its 16 worst measured.

    Example:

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
    """The union over the channels, and the call sites, of the layer's last stage."""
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
    """A tensor that layers share counts for the first of them."""
    tensors = [t for t in rounded_tensors(wrapper) + float_tensors(wrapper) if t.key not in counted]
    counted.update(tensor.key for tensor in tensors)
    return sum(tensor.size_bytes for tensor in tensors)
