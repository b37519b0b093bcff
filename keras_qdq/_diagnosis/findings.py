"""Detects that rounding has ruined a model or a part of it, and names the cause.

`errors.py` defines when an output is ruined. This module also reports two causes: channels that are
too small for their shared range, and probabilities that round to 0. `export` refuses a model for
these only if they ruin an output.
"""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_qdq._diagnosis import advice
from keras_qdq._diagnosis.errors import MOSTLY_NOISE, SMALL_SHARE, Comparison
from keras_qdq._diagnosis.tap import Tap
from keras_qdq._diagnosis.units import Unit, units_of
from keras_qdq.layers._activation_quantizer import steady_ranges
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._float_weights import has_trained
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._quantizer import Quantizer

_LAYERS_NAMED = 3
_FEW_STEPS = 8
"""A channel is too small for its range if it spans fewer quantization steps than this.

It must also span under `SMALL_SHARE` of the range. The typical cause is a small feature beside a
large one, with no leading `Normalization`.
"""
_TOLERATED_AT_AN_INPUT = 0.05
"""The limit for an input's small channels, as a share of the output's variation.

The channels are reported if rounding them alone moves the output by more than this.
"""
_TOLERATED_INSIDE = 0.25
"""The limit for a hidden layer's small channels. It is higher, since some are always idle."""


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    error: float
    """The error against float of the worst output, or of a part too small for its range."""
    is_ruined: bool = False
    findings: list[str] = dataclasses.field(default_factory=list)
    """One message for each way in which rounding harms the model, with the cause and a cure."""


@steady_ranges()
def diagnose(
    model: keras.Layer,
    batches: list[Any],
    tap: Tap,
    max_error: float | None = None,
    is_brief: bool = False,
) -> Diagnosis:
    """Measures the model's error, and finds the causes if rounding ruins it.

    Call it in the `Sandbox` that `tap` was traced in. A healthy model takes two passes. With
    `max_error`, a model counts as ruined if its error against float is larger than that. With
    `is_brief`, the hidden layers are not searched, which saves some fifty passes.
    """
    listener, adapted = _Listener(model), adapted_quantizers(model) if max_error is None else []
    comparison = Comparison(model, batches, tap.infer, tap.visiting(listener.note), adapted)
    error = comparison.worst_error(comparison.rounded)
    is_ruined = comparison.is_ruinous if max_error is None else error > max_error
    if is_ruined and max(comparison.errors(comparison.run([]))) > error / 2:
        return Diagnosis(0.0)  # The model itself is random, so nothing can be told.
    units = [unit for unit in units_of(model) if unit.quantizers()]
    causes = _lost_probabilities(units, listener)
    causes |= _drowned_channels(model, units, listener, comparison, tap, is_brief)
    symptom = []
    if is_ruined and is_brief:
        symptom = [] if causes else [_brief_symptom(model, units, listener, comparison)]
    elif is_ruined:
        symptom = _ruined_output(model, units, listener, comparison, set(causes))
    if adapted:
        error = (plain := Comparison(model, batches, tap.infer)).worst_error(plain.rounded)
    return Diagnosis(error, is_ruined, [*causes.values(), *symptom])


def adapted_quantizers(model: keras.Layer) -> list[Quantizer]:
    """Returns the quantizers of under 8 bits, if the model has trained with them.

    Such a model has learned to work with their rounding, and is worse without it.
    """
    narrow = [quantizer for quantizer in layers_of(model, Quantizer) if quantizer.num_bits < 8]
    return narrow if narrow and has_trained(model) else []


def listed(findings: list[str]) -> str:
    """Formats the findings and the general advice, as the end of a warning or an error."""
    return "".join(f"\n- {finding}" for finding in findings) + (
        "\n`optimize_weights(model, data)` may fix this without more bits, even in a transformer. "
        "`search_rules(float_model, data)` finds all layers that need more bits, even those whose "
        "errors show only in combination. `compress(float_model, data, target=...)` tries both, "
        "and other schemes too."
    )


def warn_of(findings: list[str]) -> None:
    if findings:
        message = f"Rounding ruins this model, or a part of it:{listed(findings)}"
        warnings.warn(message, stacklevel=3)


@dataclasses.dataclass
class _Seen:
    low: Any = np.inf
    high: Any = -np.inf
    """The extremes of each channel."""
    mass: float = 0.0
    mass_at_8_bits: float = 0.0
    mass_at_16_bits: float = 0.0
    """For probabilities, their sum, and how much of it does not round to 0."""


class _Listener:
    """Records the input of each quantizer while rounding is off."""

    def __init__(self, model: keras.Layer) -> None:
        softmaxes = [w for w in layers_of(model, Quantized) if w.plan.row.is_softmax]
        self.softmaxes = {quantizer: w for w in softmaxes for quantizer in w.output_quantizers}
        self.seen: dict[FakeQuant, _Seen] = {}

    def note(self, quantizer: FakeQuant, x: np.ndarray) -> bool:
        seen = self.seen.setdefault(quantizer, _Seen())
        if quantizer in self.softmaxes:
            seen.mass += x.sum()
            seen.mass_at_8_bits += x.sum(where=x > 2.0**-9)
            seen.mass_at_16_bits += x.sum(where=x > 2.0**-16)
        elif x.ndim > 1 and x.size and np.shape(seen.low) in ((), x.shape[-1:]):
            rows = x.reshape(-1, x.shape[-1])
            seen.low, seen.high = np.fmin(seen.low, rows.min(0)), np.fmax(seen.high, rows.max(0))
        return False


def _lost_probabilities(units: list[Unit], listener: _Listener) -> dict[Unit, str]:
    causes = {}
    for unit in units:
        for quantizer in (q for q in unit.activations() if q in listener.softmaxes):
            seen = listener.seen.get(quantizer, _Seen())
            kept = seen.mass_at_8_bits if quantizer.num_bits <= 8 else seen.mass_at_16_bits
            if kept < seen.mass * MOSTLY_NOISE:
                needs_float = seen.mass_at_16_bits < seen.mass * MOSTLY_NOISE
                cure = advice.for_probabilities(unit, None if needs_float else "w8a16")
                causes[unit] = (
                    f"The probabilities of {unit.path!r} round to 0, and only "
                    f"{kept / seen.mass:.0%} of their sum is left. {cure}"
                )
    return causes


def _drowned_channels(
    model: keras.Layer,
    units: list[Unit],
    listener: _Listener,
    comparison: Comparison,
    tap: Tap,
    only_inputs: bool,
) -> dict[Unit, str]:
    """Returns findings for channels that are too small for their range and affect the output."""
    if max(comparison.errors(comparison.rounded, centered=True)) <= _TOLERATED_AT_AN_INPUT:
        return {}
    small = {q: found for q, seen in listener.seen.items() if (found := _small(q, seen)).any()}

    if only_inputs:
        inputs = {unit.layer for unit in units}
        small = {q: found for q, found in small.items() if q.arrival.source is None and q in inputs}

    def small_channels(quantizer: FakeQuant, x: np.ndarray) -> np.ndarray | bool:
        return quantizer in small and small[quantizer].shape == x.shape[-1:] and small[quantizer]

    def harm(suspects: list[Unit]) -> float:
        with tap.visiting(small_channels):
            outputs = comparison.run(q for u in suspects for q in u.activations() if q in small)
        return max(comparison.errors(outputs, centered=True))

    causes = {}
    for cls, tolerated in ((FakeQuant, _TOLERATED_AT_AN_INPUT), (Quantized, _TOLERATED_INSIDE)):
        suspects = [u for u in units if isinstance(u.layer, cls) and small.keys() & u.activations()]
        for unit, error in _worst(suspects, harm, tolerated):
            quantizer = next(q for q in unit.activations() if q in small)
            low, high = (float(end) + 0 for end in quantizer.range)
            channels = _listed(np.flatnonzero(small[quantizer]).tolist())
            cure = "Subtract their mean" if small[quantizer].all() else "Scale all channels alike"
            causes[unit] = (
                f"In {unit.path!r}, channels {channels} are too small for the shared range of "
                f"{low:.3g} to {high:.3g}. Rounding them alone moves the output by {error:.0%}. "
                f"{cure} before they are rounded. {advice.for_drowning(model, unit)}"
            )
    return causes


def _small(quantizer: FakeQuant, seen: _Seen) -> np.ndarray:
    is_masked = any(member.sharing.headroom for member in quantizer.sharing.group)
    if quantizer.axis is not None or is_masked or not quantizer.sharing.observes:
        return np.zeros(0, bool)
    low, high = quantizer.range
    limit = min(float(quantizer.scale) * _FEW_STEPS, float(high - low) * SMALL_SHARE)
    spread = np.asarray(seen.high - seen.low)
    return (spread > 0) & (spread < limit)


def _ruined_output(
    model: keras.Layer,
    units: list[Unit],
    listener: _Listener,
    comparison: Comparison,
    explained: set[Unit],
) -> list[str]:
    errors = comparison.errors(comparison.rounded)

    def harm(suspects: list[Unit]) -> float:
        return comparison.harm(q for unit in suspects for q in unit.quantizers())

    worst = _worst(units, harm, 0.0)
    if not worst or worst[0][0] in explained:
        return []
    worst = [(unit, error) for unit, error in worst if error >= worst[0][1] / 3]
    names = getattr(model, "output_names", None) or [model.name] * len(errors)
    if max(errors) > MOSTLY_NOISE or not comparison.drowned:
        verdict = "mostly noise: " * (max(errors) > MOSTLY_NOISE)
        symptom = f"Output {names[np.argmax(errors)]!r} is {verdict}{max(errors):.0%} off"
        cure = advice.for_noise(model, [unit for unit, _ in worst], comparison)
        if clipping := _clipping(units, listener):
            cure = f"{clipping} Calibrate on data like this. {cure}"
        if any(comparison.has_outliers):
            symptom += " for a typical sample, while a few are far larger"
            cure += ' Or leave the large samples out, or calibrate with `method="percentile"`.'
    elif (part := comparison.drowned[0]).is_offset:
        symptom = (
            f"In output {names[part.output]!r}, entries {_listed(part.entries)} vary so little "
            "around their mean that rounding leaves only a few distinct values"
        )
        cure = advice.for_noise(model, [unit for unit, _ in worst], comparison)
        cure += " Or subtract the mean from the targets, and add it outside of the model."
    else:
        symptom = (
            f"In output {names[part.output]!r}, entries {_listed(part.entries)} of axis "
            f"{part.axis} are too small for the range that they share with the other entries"
        )
        cure = f"Make those entries a separate output. {advice.for_drowning(model, worst[0][0])}"
    layers = ", ".join(f"{unit.path!r} ({error:.0%} alone)" for unit, error in worst)
    return [f"{symptom}. The worst layers are {layers}. {cure}"]


def _brief_symptom(
    model: keras.Layer, units: list[Unit], listener: _Listener, comparison: Comparison
) -> str:
    """Describes a large model's ruined output, without any further pass over the data.

    It names the tensors in which a typical channel spans the fewest quantization steps.
    """
    steps = {
        unit.path: np.median(seen.high - seen.low) / float(quantizer.scale)
        for unit in units
        for quantizer in unit.activations()
        if (seen := listener.seen.get(quantizer)) and np.size(seen.low) > 1
        if quantizer.axis is None and quantizer.has_range()
    }
    coarsest = [path for path in sorted(steps, key=steps.__getitem__) if steps[path] < _FEW_STEPS]
    tensors = ", ".join(f"{path!r} ({steps[path]:.1f})" for path in coarsest[:_LAYERS_NAMED])
    errors = comparison.errors(comparison.rounded)
    names = getattr(model, "output_names", None) or [model.name] * len(errors)
    outliers = (
        " A few large channels set the range, so a typical channel spans only a few quantization "
        f"steps, in {tensors}."
    )
    return (
        f"Output {names[np.argmax(errors)]!r} is {comparison.worst_error(comparison.rounded):.0%} "
        f"off.{outliers * bool(tensors)} The model is large, so its layers were not tested one "
        "by one. `report(model, data)` does that, and suggests rules."
    )


def _clipping(units: list[Unit], listener: _Listener) -> str | None:
    """Returns a sentence about the first tensor whose values lie far outside its range, if any."""
    for unit in units:
        for quantizer in (q for q in unit.activations() if q in listener.seen and q.has_range()):
            seen, (low, high) = listener.seen[quantizer], np.array(quantizer.range).reshape(2, -1)
            least, most, width = np.min(seen.low), np.max(seen.high), high.max() - low.min()
            is_masked = any(member.sharing.headroom for member in quantizer.sharing.group)
            if not is_masked and max(low.min() - least, most - high.max()) > width / 2:
                return (
                    f"In {unit.path!r}, the values go from {least:.3g} to {most:.3g}, and the "
                    f"range only from {low.min():.3g} to {high.max():.3g}."
                )
    return None


def _worst(
    items: list[Unit], harm: Callable[[list[Unit]], float], above: float
) -> list[tuple[Unit, float]]:
    """Returns the few units that cause the most output error, each with its error.

    It keeps halving the worst group of units, which takes far fewer passes than one for each unit.
    """
    groups: list[tuple[float, int, int]] = []
    found: list[tuple[Unit, float]] = []

    def consider(start: int, stop: int) -> None:
        if start < stop and (error := harm(items[start:stop])) > above:
            groups.append((-error, start, stop))

    consider(0, len(items))
    passes_left = 2 * _LAYERS_NAMED * len(items).bit_length()
    while groups and len(found) < _LAYERS_NAMED:
        # If the error is spread evenly, groups always outweigh single units. So once the passes
        # are used up, the smallest group is split first.
        group = min(groups) if passes_left > 0 else min(groups, key=lambda g: (g[2] - g[1], g[0]))
        groups.remove(group)
        error, start, stop = group
        if stop - start == 1:
            found.append((items[start], -error))
        else:
            consider(start, (start + stop) // 2)
            consider((start + stop) // 2, stop)
            passes_left -= 2
    return sorted(found, key=lambda pair: -pair[1])


def _listed(numbers: list[int]) -> str:
    return f"[{', '.join(map(str, numbers[:8]))}{', ...' * (len(numbers) > 8)}]"
