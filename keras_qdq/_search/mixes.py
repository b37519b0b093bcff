"""Each layer's cost and output error on each rung, and the order in which to narrow the layers.

A rung is one scheme of the ladder. A mix is an array with the index of each layer's rung.
"""

import collections
import itertools
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._running import restoring, running_state
from keras_qdq._schemes import stored_activations
from keras_qdq._search.simulation import Knob
from keras_qdq._search.trials import Rung, members_of
from keras_qdq.layers._hook import LayerHook, using_hook
from keras_qdq.layers._linear_step import LinearStep
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._storage import float_tensors, rounded_tensors

_WORK_PER_VALUE = 8
"""An op that is not a matrix product counts as this many multiply-adds per output value."""


class Costs:
    """Tables of the layers' costs, with a row for each of `paths` and a column for each rung."""

    def __init__(self, rungs: list[Rung], base: int, batch: Any) -> None:
        self.base = base
        """The rung of the layers that no rule matches."""
        members = [members_of(rung.model) for rung in rungs]
        shared = [key for key in members[-1] if all(key in own for own in members)]
        # A layer may have a wrapper under one scheme only.
        wrappers = [m for own in members for m in own.values() if isinstance(m.layer, Quantized)]
        listed = [*wrappers, *(members[-1][key] for key in shared)]
        self.paths = list(dict.fromkeys(member.path for member in listed))
        self.number = {path: n for n, path in enumerate(self.paths)}
        self.bytes = np.zeros((len(self.paths), len(rungs)))
        formats = [[set[Any]() for _ in rungs] for _ in self.paths]
        for column, own in enumerate(members):
            counted: set[Any] = set()
            for path, layer in (member for member in own.values() if member.path in self.number):
                row = self.number[path]
                formats[row][column].add(stored_activations(rungs[column].scheme))
                if isinstance(layer, Quantized):
                    tensors = rounded_tensors(layer) + float_tensors(layer)
                    new = {t.key: t.size_bytes for t in tensors if t.key not in counted}
                    counted |= new.keys()
                    self.bytes[row, column] += sum(new.values())
                    formats[row][column] |= {q.format for q in layer.weight_quantizers}
        changes = [[0, *(a != b for a, b in itertools.pairwise(own))] for own in formats]
        self.width = np.cumsum(changes, axis=1)
        """Numbers each layer's formats. It rises at each rung where the layer's formats change."""
        self.is_allowed = np.array([[p not in rung.refused for rung in rungs] for p in self.paths])
        specs = [stored_activations(rung.scheme) for rung in rungs]
        self.activation_bits = np.array([spec.num_bits if spec else 32 for spec in specs])
        own_work = self._work(rungs[base], batch)
        self.share_of_work = own_work / max(own_work.sum(), 1)
        work = np.outer(own_work, self.activation_bits)
        shares = [table / max(table[:, base].sum(), 1) for table in (self.bytes, work)]
        self.total = sum(shares) + self.width * 1e-9
        """The cost that the search minimizes: `bytes / base_bytes + work / base_work`.

        `work` is multiply-adds times activation bits. The base is the whole model on the base rung.
        The docstring of `search_rules` has an example.
        """

    def _work(self, rung: Rung, batch: Any) -> np.ndarray:
        counter, work = _WorkCounter(), np.zeros(len(self.paths))
        with restoring(running_state(rung.model)), using_hook(counter):
            rung.model(batch, training=False)
        for path, layer in members_of(rung.model).values():
            if isinstance(layer, Quantized):
                work[self.number[path]] += counter.work[id(layer.layer)]
        return work

    def of(self, table: np.ndarray, mix: np.ndarray) -> float:
        return float(table[np.arange(len(mix)), mix].sum())

    def widest(self) -> np.ndarray:
        return np.array([np.flatnonzero(row)[-1] for row in self.is_allowed])


class _WorkCounter(LayerHook):
    def __init__(self) -> None:
        self.work: collections.Counter[int] = collections.Counter()

    def run(self, step: Any, args: Any, kwargs: Any, training: bool) -> Any:
        outputs, each = super().run(step, args, kwargs, training), _WORK_PER_VALUE
        if isinstance(step, LinearStep) and step.weights:
            each = math.prod(step.weights[0].weight_shape[:-1])
        elif step.link.op and step.link.op.name == "einsum":
            each = next(x.shape[-1] for x in args if isinstance(x, tf.Tensor)) or each
        tensors = [y for y in keras.tree.flatten(outputs) if isinstance(y, tf.Tensor)]
        self.work[id(step.layer)] += each * sum(y.shape.num_elements() or 0 for y in tensors)
        return outputs


class Harms:
    """Estimates the squared output error of a mix, as the sum over the knobs that it turns on."""

    def __init__(self, costs: Costs, knobs: list[Knob], harms: np.ndarray) -> None:
        self._costs, self._harms = costs, harms
        self._layer = np.array([costs.number.get(knob.path, -1) for knob in knobs], int)
        self._source = np.array([costs.number.get(knob.source or "\0", -1) for knob in knobs], int)
        self._rung = np.array([knob.rung for knob in knobs], int)
        self._touching = [
            np.flatnonzero((self._layer == n) | (self._source == n))
            for n in range(len(costs.paths))
        ]

    def knobs_on(self, mix: np.ndarray, among: Any = slice(None)) -> np.ndarray:
        layer, source, rung = self._layer[among], self._source[among], self._rung[among]
        bits = self._costs.activation_bits
        is_unrounded = (source < 0) | (bits[mix[source]] > bits[rung])
        return (layer >= 0) & (mix[layer] == rung) & is_unrounded

    def descent(
        self, mix: np.ndarray, prices: np.ndarray, is_open: np.ndarray, slack: float = math.inf
    ) -> Iterator[np.ndarray]:
        """Yields `mix` and then ever narrower mixes, narrowing one layer at a time.

        Each move is the one that adds the least error for what it saves in `prices`. Only the moves
        that `is_open` allows are made, and together they add at most `slack` to the squared error.
        """
        mix, rows = mix.copy(), np.arange(len(mix))
        harms = np.array([self._added_by_moves(mix, n) for n in range(len(mix))])
        while True:
            yield mix.copy()
            saved = prices[rows, mix][:, None] - prices
            if not (is_move := is_open & (saved > 0) & (harms < slack)).any():
                return
            ratios = np.divide(harms, saved, out=np.full(harms.shape, np.inf), where=is_move)
            layer, rung = divmod(int(ratios.argmin()), ratios.shape[1])
            mix[layer], slack, near = rung, slack - harms[layer, rung], self._touching[layer]
            for n in {layer, *self._layer[near], *self._source[near]} - {-1}:
                harms[n] = self._added_by_moves(mix, n)

    def _added_by_moves(self, mix: np.ndarray, layer: int) -> np.ndarray:
        """Returns the squared error that moving `layer` to each lower rung would add."""
        near, other = self._touching[layer], mix.copy()
        added = np.full(len(self._costs.activation_bits), np.inf)
        present = self._harms[near] @ self.knobs_on(mix, near)
        for rung in range(mix[layer]):
            other[layer] = rung
            added[rung] = self._harms[near] @ self.knobs_on(other, near) - present
        return added
