"""The layers of a quantized model as users know them, each with all of its quantizers."""

import dataclasses

import keras

from keras_qdq._internals import keras_api
from keras_qdq.layers._block import QuantizedBlock
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._quantizer import Quantizer
from keras_qdq.layers._recurrence import Recurrence


@dataclasses.dataclass(frozen=True, eq=False)
class Unit:
    path: str
    layer: Quantized | FakeQuant

    def quantizers(self) -> list[Quantizer]:
        """Those in a block belong to units of their own."""
        return [] if isinstance(self.layer, QuantizedBlock) else layers_of(self.layer, Quantizer)

    def activations(self) -> list[FakeQuant]:
        """Several, for a shared layer or one whose activation function is a stage of its own."""
        return [q for q in self.quantizers() if isinstance(q, FakeQuant)]


def units_of(model: keras.Layer) -> list[Unit]:
    """The wrappers and free-standing quantizers of `model`, in order and with distinct paths."""
    units: dict[str, Unit] = {}
    seen: set[int] = set()

    def visit(layer: keras.Layer, prefix: str) -> None:
        if id(layer) in seen or (isinstance(layer, FakeQuant) and layer.is_bypassed):
            return
        seen.add(id(layer))
        if not isinstance(layer, Quantized | FakeQuant):
            inner = "" if layer is model else f"{prefix}{layer.name}/"
            if isinstance(layer, Recurrence):  # The paths of its steps start with its own.
                layer, inner = layer.body, prefix
            for child in keras_api.sublayers(layer, recursive=False):
                visit(child, inner)
            return
        wish = path = prefix + (layer.source_path() if isinstance(layer, Quantized) else layer.name)
        repeats = 1
        while path in units:
            repeats += 1
            path = f"{wish}#{repeats}"
        units[path] = Unit(path, layer)
        if isinstance(layer, QuantizedBlock):
            for child in keras_api.sublayers(layer, recursive=False):
                visit(child, prefix)

    visit(model, "")
    return list(units.values())
