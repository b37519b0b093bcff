"""Runs TFLite Micro in a separate process, since its kernels abort on what they can't compute."""

import bisect
import functools
import importlib.util
import pickle
import re
import subprocess
import sys
import tempfile
import warnings
import weakref
from pathlib import Path
from typing import IO, Any

import numpy as np
from ai_edge_litert.interpreter import OpResolverType

from keras_qdq._export import litert
from keras_qdq._export.backend import STANDS_IN, Draft, Runner
from keras_qdq._export.litert.flatbuffer import File
from keras_qdq._export.litert.running import as_conversion_errors
from keras_qdq._export.micro.arena import arenas
from keras_qdq._export.micro.vela import compile_file
from keras_qdq._export.result import Port

_ALIGNMENT = 16
_OUR_OWN_LINES = re.compile(r"\[Recording|Traceback|\s|\w+Error")
INSTALL = "Run: pip install tflite-micro (or install keras-qdq with the extra `micro`)"
RUNTIME = "TFLite Micro"
_CURE = "Replace the layer, or keep it in float with Rule(name, None)."


class MicroError(RuntimeError):
    """A failure of TFLite Micro. The message is what Micro has logged."""


class MicroInterpreter:
    def __init__(self, content: bytes) -> None:
        """Starts the process, with an arena that has room for all tensors at once."""
        file = File.read(content)
        self.inputs, self.outputs = file.ports(file.graph.inputs), file.ports(file.graph.outputs)
        tensors = (tensor for graph in file.model.subgraphs for tensor in graph.tensors)
        sizes = (int(np.prod(() if tensor.shape is None else tensor.shape)) for tensor in tensors)
        arena_bytes = 2**20 + sum(16 * size + 1024 for size in sizes)
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log)
        weakref.finalize(self, _stop, self._process, self._log)
        self._ask((content, arena_bytes, len(self.outputs)))

    def run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """Runs the model. The inputs and the outputs have the file's dtypes."""
        return self._ask([np.ascontiguousarray(x) for x in inputs])

    def fits(self, arena_bytes: int) -> bool:
        """Returns whether the file would also have run its last inputs in an arena of this size."""
        return self._ask(arena_bytes)

    def used_bytes(self) -> int:
        return int(re.findall(r"Arena allocation total (\d+) bytes", self._logged())[0])

    def _ask(self, request: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            self._process.wait()
        lines = [line for line in self._logged().splitlines() if not _OUR_OWN_LINES.match(line)]
        raise MicroError((" ".join(filter(None, lines))[:400].rstrip(".") or "it aborts") + ".")

    def _logged(self) -> str:
        self._log.seek(0)
        return self._log.read()


def arena_bytes(content: bytes) -> int:
    """Returns the arena size that the file needs on this computer.

    The size exceeds the usage that Micro reports if planning the memory takes more than running.
    """
    interpreter = MicroInterpreter(content)
    # Some kernels check their types only when they run.
    interpreter.run([np.zeros([n or 1 for n in p.shape], p.dtype) for p in interpreter.inputs])
    size, extra = interpreter.used_bytes(), _ALIGNMENT
    size += -size % _ALIGNMENT
    too_little = 0
    while not interpreter.fits(size + extra):
        too_little, extra = extra, max(2 * extra, 256)
    sizes = range(size + too_little + _ALIGNMENT, size + extra, _ALIGNMENT)
    return sizes.start + sizes.step * bisect.bisect(sizes, False, key=interpreter.fits)


def _stop(process: subprocess.Popen[bytes], log: IO[str]) -> None:
    process.kill()
    process.communicate()
    log.close()


def _is_missing() -> bool:
    """Returns whether TFLite Micro is not installed.

    LiteRT's reference kernels then stand in for it, and they round a few results differently.
    """
    return importlib.util.find_spec("tflite_micro") is None


def load(draft: Draft, saves_memory: bool = False) -> Runner:
    """Returns a function that runs the draft, and starts the process on its first call.

    `describe` is what checks that the file loads.
    """
    if _is_missing():
        return litert.load(draft, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    start = functools.cache(lambda: MicroInterpreter(draft.path.read_bytes()))

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        with as_conversion_errors(draft, RUNTIME, _CURE, MicroError):
            outputs = start().run(list(map(Port.encode, draft.inputs, inputs)))
        return list(map(Port.decode, draft.outputs, outputs))

    return run


def describe(draft: Draft) -> dict[str, Any]:
    on_boards = arenas(File.read(draft.path))
    facts: dict[str, Any] = {"board_arena_bytes": on_boards, "packing": draft.packing}
    if _is_missing():
        warnings.warn(
            "TFLite Micro is not installed, so LiteRT's reference kernels stand in for it. Their "
            f"results may differ from Micro's by one quantization step. {INSTALL}",
            stacklevel=3,
        )
        facts["runtime"] = f"LiteRT's reference kernels{STANDS_IN}TFLite Micro"
    else:
        with as_conversion_errors(draft, RUNTIME, _CURE, MicroError):
            facts["arena_bytes"] = max(arena_bytes(draft.path.read_bytes()), *on_boards.values())
    if npu := draft.program.target.npu:
        facts["npu"] = compile_file(draft, draft.options.accelerator or npu)
    return facts
