"""Plain C: one source and one header, which need no runtime."""

from typing import Any, NoReturn

from keras_qdq._export.c.running import RUNTIME, load
from keras_qdq._export.c.writing import describe, write, write_firmware
from keras_qdq._export.result import ConversionError

__all__ = ["RUNTIME", "describe", "load", "translate", "write", "write_firmware"]


def translate(function: Any, specs: Any, layer: str) -> NoReturn:
    """Raises an error for a layer that needs a converter (an island), since none writes C."""
    raise ConversionError(
        f"Layer {layer!r} uses TensorFlow ops that plain C has no kernel for.",
        "Replace the layer, or use the target 'litert'.",
    )
