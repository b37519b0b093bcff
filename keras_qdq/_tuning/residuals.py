"""Clips the residual sums of a transformer, in which a few tokens reach huge values.

Those tokens serve as sinks for attention (Sun et al., 2024, "Massive Activations in Large Language
Models"). A range that covers them rounds all other tokens to 0. But each sum is read through a
normalization, which keeps only a token's direction. So the sums may saturate, provided that
clipping preserves the direction. Where it can, `rotation.py` rotates the sums so that it does.
"""

import collections
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_qdq._catalog.statistics import SumOfSquares
from keras_qdq._diagnosis.tap import Tap
from keras_qdq._running import restoring, running_state, switched
from keras_qdq._tuning.histogram import Extremes
from keras_qdq._tuning.ranges import observe, set_ranges
from keras_qdq.layers._control import layers_of, quantizers_of
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._quantized import Quantized

_ORDINARY_SHARE = 0.75
_ROOMS = (1.0, 2.0, 4.0)
"""A sum's range ends at one of these multiples of an ordinary token's largest value."""
_HUGE = 8.0
"""A token is huge if its largest value is this many times that of an ordinary one."""
_BATCHES_READ, _TOKENS_KEPT = 8, 4


class Wiring:
    """Records which wrapper reads which, skipping the layers that only move values."""

    def __init__(self, model: keras.Layer) -> None:
        self.wrappers = [w for w in layers_of(model, Quantized) if w.built]
        makers = {q: w for w in self.wrappers for q in (*w.output_quantizers, *w.weight_quantizers)}
        self.operands: dict[Quantized, list[Quantized]] = {}
        self.readers: dict[Quantized, list[Quantized]] = collections.defaultdict(list)
        for wrapper in self.wrappers:
            sources = (s.last for link in wrapper.links for s in link.sources.values() if s)
            self.operands[wrapper] = [makers[q] for q in sources if q in makers]
            for operand in self.operands[wrapper]:
                self.readers[operand].append(wrapper)

    def normalized_sums(self) -> list[Quantized]:
        """Returns the additions whose result goes into a layer norm or an RMS norm."""
        found = [w for w in self.wrappers if isinstance(w.layer, SumOfSquares)]
        found = [x for w in found for x in self.operands[w]]
        found += [self.operands[w][0] for w in found if runs_op(w, "subtract") and self.operands[w]]
        return [
            w for w in dict.fromkeys(found) if runs_op(w, "add") and len(w.output_quantizers) == 1
        ]


def runs_op(wrapper: Quantized, op: str) -> bool:
    return any(link.op and link.op.name == op for link in wrapper.links)


def has_kernel(wrapper: Quantized) -> bool:
    view = wrapper.plan.row.view
    return bool(view and view.has_kernel() and not view.is_table)


class Tokens:
    """Statistics of the tokens in one residual sum of the float model."""

    def __init__(self) -> None:
        self._peaks: list[np.ndarray] = []
        self.largest: list[np.ndarray] = []
        """The few tokens of each batch that have the largest values."""

    def add(self, x: np.ndarray) -> None:
        rows = x.reshape(-1, x.shape[-1])
        rows = rows[np.isfinite(rows).all(axis=1) & rows.any(axis=1)]
        self._peaks.append(peaks := np.abs(rows).max(axis=1))
        self.largest.extend(rows[np.argsort(peaks)[-_TOKENS_KEPT:]])

    @property
    def ordinary_peak(self) -> float:
        return float(np.quantile(np.concatenate(self._peaks), _ORDINARY_SHARE))

    @property
    def has_huge_ones(self) -> bool:
        return bool(np.abs(self.largest).max() > _HUGE * self.ordinary_peak)


def tokens_in_sums(model: keras.Layer, tap: Tap, batches: list[Any]) -> dict[Quantized, Tokens]:
    """Measures the tokens of each normalized sum of up to 8 bits, on the first few batches."""
    sums = {w.output_quantizers[0]: w for w in Wiring(model).normalized_sums()}
    tokens: dict[Quantized, Tokens] = collections.defaultdict(Tokens)

    def note(quantizer: FakeQuant, x: np.ndarray) -> bool:
        if quantizer in sums and x.ndim > 2 and quantizer.num_bits <= 8:
            tokens[sums[quantizer]].add(x)
        return False

    with switched(quantizers_of(model), False), restoring(running_state(model)), tap.visiting(note):
        for batch in batches[:_BATCHES_READ] if sums else ():
            tap.infer(batch)
    return {total: own for total, own in tokens.items() if own.largest}


def saturate(
    model: keras.Layer,
    tap: Tap,
    batches: list[Any],
    sums: dict[Quantized, Tokens],
    measure_error: Callable[[], float],
) -> set[FakeQuant]:
    """Gives the sums and their branches the ranges that clip huge tokens with the least error.

    Returns the quantizers that clip. The ranges of all other quantizers are stale afterwards.
    """
    batches, wiring, peaks = batches[:_BATCHES_READ], Wiring(model), dict[FakeQuant, float]()
    for total, tokens in sums.items():
        peaks[total.output_quantizers[0]] = tokens.ordinary_peak
        for branch in filter(has_kernel, wiring.operands[total]):
            if wiring.readers[branch] == [total]:  # The branch must outweigh the other operand.
                peaks |= dict.fromkeys(branch.output_quantizers, 2 * tokens.ordinary_peak)
    seen = observe(model, tap, batches, Extremes)
    widest = {q: np.array(seen[q][0].widest()) for q in peaks if q in seen and q.axis is None}

    def cut(room: float) -> set[FakeQuant]:
        shares = {q: np.minimum(room * peaks[q] / (abs(x) + 1e-30), 1) for q, x in widest.items()}
        for quantizer, kept in shares.items():
            quantizer.set_range(widest[quantizer] * kept, kept)
        return {quantizer for quantizer, kept in shares.items() if kept.min() < 1}

    def error_with(room: float) -> float:
        set_ranges(model, observe(model, tap, batches, Extremes, cut(room)), "minmax")
        return measure_error()

    return cut(min(_ROOMS, key=error_with))
