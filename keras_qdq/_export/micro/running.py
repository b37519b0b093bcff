"""Running and describing a file for a microcontroller."""

import contextlib
import functools
import importlib.util
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import OpResolverType

from keras_qdq._export import litert
from keras_qdq._export.backend import STANDS_IN, Options, Runner
from keras_qdq._export.litert.running import culprit, showing
from keras_qdq._export.micro import vela
from keras_qdq._export.micro.interpreter import MicroError, MicroInterpreter, arena_bytes, works
from keras_qdq._export.program import Program
from keras_qdq._export.result import ConversionError, Port

INSTALL = "Run: pip install tflite-micro (or install keras-qdq with the extra `micro`)"
_REFERENCE_KERNELS = {"experimental_op_resolver_type": OpResolverType.BUILTIN_REF}


def _is_missing() -> bool:
    """Then LiteRT's reference kernels must do, which round a few results differently."""
    return importlib.util.find_spec("tflite_micro") is None


def load(path: Path, program: Program) -> Runner:
    if _is_missing():
        return litert.load(path, program, **_REFERENCE_KERNELS)
    return _runner(path.read_bytes(), program)


def load_activations(path: Path, program: Program, names: list[str]) -> Runner:
    if _is_missing():
        return litert.load_activations(path, program, names, **_REFERENCE_KERNELS)
    return _runner(showing(path, names), program)


def describe(path: Path, program: Program, options: Options) -> dict[str, Any]:
    facts = litert.describe(path, program, options)
    if _is_missing():
        warnings.warn(
            "TFLite Micro is not installed, so LiteRT's reference kernels stand in for it. They "
            f"may be a step off, and the arena is unknown. {INSTALL}",
            stacklevel=3,
        )
        facts["runtime"] = f"LiteRT's reference kernels{STANDS_IN}TFLite Micro"
    else:
        with _as_conversion_errors(content := path.read_bytes(), program):
            facts |= {"runtime": "TFLite Micro", "arena_bytes": arena_bytes(content)}
    if npu := getattr(program.target, "npu", None):
        facts["npu"] = vela.compile_file(path, program, options.accelerator or npu)
    return facts


def _runner(content: bytes, program: Program) -> Runner:
    """It starts its process when first called. `describe` finds out whether the file loads."""
    start = functools.cache(lambda: MicroInterpreter(content))

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        with _as_conversion_errors(content, program):
            interpreter = start()
            outputs = interpreter.run(list(map(Port.encode, interpreter.inputs, inputs)))
        return list(map(Port.decode, interpreter.outputs, outputs))

    return run


@contextlib.contextmanager
def _as_conversion_errors(content: bytes, program: Program) -> Iterator[None]:
    try:
        yield
    except MicroError as error:
        raise ConversionError(
            f"{culprit(content, program, '', works)} does not run in TFLite Micro: {error}.",
            "Replace the layer, or keep it in float with Rule(name, None).",
        ) from error
