"""What each runtime allows, and how it computes. A target is a folder here with a `TARGET`."""

import contextlib
import contextvars
import functools
import importlib
import platform
from collections.abc import Iterator
from typing import Any

from keras_qdq._graph import Graph
from keras_qdq._targets import litert

NAMES = (
    "c",
    "micro",
    "ethos-u",
    "litert",
    "litert-arm64",
    "onnxruntime",
    "onnxruntime-arm64",
    "tensorrt",
)
DEFAULT = litert.TARGET
"""The target whose formats a model without a target uses. All training follows its arithmetic."""
BY_FORMAT = {"litert": "litert", "onnx": "onnxruntime", "firmware": "micro", "c": "c"}
"""For each file format, the target that export assumes if the model has none."""
_assumed: contextvars.ContextVar[str | None] = contextvars.ContextVar("target", default=None)


@functools.cache
def get_target(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name.replace('-', '_')}").TARGET


def target_in_force(name: str | None) -> Any:
    """Returns the target that this thread assumes, or else the named target, or else None."""
    name = _assumed.get() or name
    return get_target(name) if name else None


def on_this_machine(target: Any) -> Any:
    """Returns the target that has the same files, and the arithmetic of this machine's CPU."""
    if not (target and target.cpu):
        return target
    is_arm = platform.machine().lower() in ("aarch64", "arm64")
    return get_target(target.name.removesuffix("-arm64") + "-arm64" * is_arm)


def is_misread_elsewhere(graph: Graph, target: Any) -> bool:
    """Returns whether TFLite Micro, which ignores op versions, would miscompute a LiteRT file."""
    return bool(target.reads_op_versions and get_target("micro").would_misread(graph))


@contextlib.contextmanager
def assuming_target(name: str | None) -> Iterator[None]:
    """Makes all layers act as if they had this target, on this thread. None changes nothing."""
    token = _assumed.set(name)
    try:
        yield
    finally:
        _assumed.reset(token)
