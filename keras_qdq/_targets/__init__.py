"""What each runtime allows, and how it computes. A target is a module here with a `TARGET`."""

import importlib
from typing import Any

from keras_qdq._targets import litert

DEFAULT = litert.TARGET
"""The one whose arithmetic training follows, where runtimes differ."""


def get_target(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}").TARGET
