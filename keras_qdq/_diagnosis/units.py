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
        """Returns the layer's quantizers. A block has none, as its layers are separate units."""
        return [] if isinstance(self.layer, QuantizedBlock) else layers_of(self.layer, Quantizer)

    def activations(self) -> list[FakeQuant]:
        """Returns the layer's activation quantizers.

        There are several if the layer is shared, or if its activation function is a separate stage.
        """
        return [q for q in self.quantizers() if isinstance(q, FakeQuant)]


def units_of(model: keras.Layer) -> list[Unit]:
    """Returns the model's wrappers and free-standing quantizers, in order, with distinct paths."""
    units: dict[str, Unit] = {}
    seen: set[int] = set()

    def visit(layer: keras.Layer, prefix: str) -> None:
        if id(layer) in seen or (isinstance(layer, FakeQuant) and layer.is_bypassed):
            return
        seen.add(id(layer))
        if not isinstance(layer, Quantized | FakeQuant):
            inner = "" if layer is model else f"{prefix}{layer.name}/"
            if isinstance(layer, Recurrence):  # The paths in its body already include its path.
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
