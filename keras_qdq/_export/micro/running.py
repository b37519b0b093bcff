"""Running and describing a file for a microcontroller."""

import contextlib
import functools
import importlib.util
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import OpResolverType

from keras_qdq._export import litert
from keras_qdq._export.backend import STANDS_IN, Draft, Runner
from keras_qdq._export.litert.running import culprit
from keras_qdq._export.micro.interpreter import MicroError, MicroInterpreter, arena_bytes
from keras_qdq._export.micro.vela import compile_file
from keras_qdq._export.result import ConversionError, Port

INSTALL = "Run: pip install tflite-micro (or install keras-qdq with the extra `micro`)"


def _is_missing() -> bool:
    """Then LiteRT's reference kernels must do, which round a few results differently."""
    return importlib.util.find_spec("tflite_micro") is None


def load(draft: Draft) -> Runner:
    """The process starts with the first batch. `describe` finds out whether the file loads."""
    if _is_missing():
        return litert.load(draft, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    start = functools.cache(lambda: MicroInterpreter(draft.path.read_bytes()))

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        with _as_conversion_errors(draft):
            outputs = start().run(list(map(Port.encode, draft.inputs, inputs)))
        return list(map(Port.decode, draft.outputs, outputs))

    return run


def describe(draft: Draft) -> dict[str, Any]:
    facts: dict[str, Any] = {"runtime": "TFLite Micro"}
    if _is_missing():
        warnings.warn(
            "TFLite Micro is not installed, so LiteRT's reference kernels stand in for it. They "
            f"may be a step off, and the arena is unknown. {INSTALL}",
            stacklevel=3,
        )
        facts["runtime"] = f"LiteRT's reference kernels{STANDS_IN}TFLite Micro"
    else:
        with _as_conversion_errors(draft):
            facts["arena_bytes"] = arena_bytes(draft.path.read_bytes())
    if npu := draft.program.target.npu:
        facts["npu"] = compile_file(draft, draft.options.accelerator or npu)
    return facts


@contextlib.contextmanager
def _as_conversion_errors(draft: Draft) -> Iterator[None]:
    try:
        yield
    except MicroError as error:
        raise ConversionError(
            f"{culprit(draft, str(error))} does not run in TFLite Micro: {error}.",
            "Replace the layer, or keep it in float with Rule(name, None).",
        ) from error
