"""What each runtime allows, and how it computes. A target is a module here with a `TARGET`."""

import functools
import importlib
from typing import Any

from keras_qdq._targets import litert

NAMES = ("micro", "ethos-u", "litert", "onnxruntime", "tensorrt")
DEFAULT = litert.TARGET
"""The one whose arithmetic training follows, where runtimes differ."""


@functools.cache
def get_target(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name.replace('-', '_')}").TARGET
