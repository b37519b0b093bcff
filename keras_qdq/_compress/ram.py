"""Finds the rules that fit a model in plain C into RAM, by narrowing its largest tensors."""

import glob
from collections.abc import Callable

import keras

from keras_qdq._compress.pricing import Price
from keras_qdq._schemes import QuantSpec, Rule, Scheme
from keras_qdq._search.ladder import by_name
from keras_qdq._search.trials import members_of
from keras_qdq.layers._quantized import Quantized

_FEWEST_BITS = 2


class RamFitter:
    """Narrows activations to fit the limit. It reuses its last choice for the next scheme."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._layers: set[str] = set()
        self._bits = 8

    def fit(
        self, model: keras.Model, price: Price, price_with: Callable[[list[Rule]], Price]
    ) -> tuple[list[Rule], Price]:
        """Returns the rules and their price. If none fit, the mildest with the least RAM win."""
        tried: list[tuple[list[Rule], Price]] = [([], price)]
        while price.ram_by_layer and (price.ram_bytes or 0) > self._limit:
            if (tried[1:] or not self._layers) and not self._narrow_further(price):
                break
            if not (rules := self._rules_for(model)):
                break
            tried.append((rules, price := price_with(rules)))
        if (price.ram_bytes or 0) > self._limit:
            self._layers, self._bits = set(), 8
        return min(tried, key=lambda pair: pair[1].ram_bytes or 0)

    def _narrow_further(self, price: Price) -> bool:
        """Adds the layers that are over the limit, or else takes one bit from all chosen layers.

        Returns False if nothing can be narrowed further.
        """
        by_layer = price.ram_by_layer or {}
        # Gaps between buffers make the arena larger than what any one layer uses.
        limit = self._limit - ((price.ram_bytes or 0) - max(by_layer.values()))
        more = {name for name, size in by_layer.items() if size > limit} - self._layers
        if not (more and self._layers):
            if self._bits == _FEWEST_BITS:
                return False
            self._bits -= 1
        self._layers |= more
        return True

    def _rules_for(self, model: keras.Model) -> list[Rule]:
        """Returns rules that narrow the chosen layers' activations, but not their weights."""
        spec = QuantSpec(self._bits, learn_range=True)
        schemes = {
            path: Scheme(layer.scheme.weights, spec)
            for path, layer in members_of(model).values()
            if isinstance(layer, Quantized) and {path, layer.source_path()} & self._layers
        }
        return [Rule(glob.escape(path), by_name(scheme)) for path, scheme in schemes.items()]
