"""Compiles a draft with this computer's C compiler, and runs it."""

import ctypes
import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from keras_qdq._export import c_text
from keras_qdq._export.backend import Draft, Runner
from keras_qdq._export.c.building import Network
from keras_qdq._export.c.source import stored_form
from keras_qdq._export.result import ExportError, Port
from keras_qdq._formats import unpack_codes

RUNTIME = "the compiled C"
_GET_A_COMPILER = (
    "Install one, as with `sudo apt install gcc` on Debian or Ubuntu, or `xcode-select --install` "
    "on macOS; or name one in the environment variable CC. Only `verify` needs a compiler."
)
_LEFTOVER = 0xA5
"""The arena is filled with this before each run, since firmware may use it for other things."""


def compile_library(source: Path) -> ctypes.CDLL:
    named = [shlex.split(os.environ["CC"])] if os.environ.get("CC", "").strip() else []
    commands = named or [["cc"], ["gcc"], ["clang"]]
    if not (compiler := next((own for own in commands if shutil.which(own[0])), None)):
        tried = ", ".join(repr(command[0]) for command in commands)
        raise ExportError(
            f"`verify` needs a C compiler, and found none of {tried}. {_GET_A_COMPILER}"
        )
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-std=c99", "-O2", "-shared", "-fPIC", "-o", library := f"{folder}/model.so"]
        result = subprocess.run(
            [*compiler, *flags, source.resolve()], capture_output=True, text=True
        )
        try:
            result.check_returncode()
            return ctypes.CDLL(library)
        except (subprocess.CalledProcessError, OSError) as error:
            raise ExportError(
                f"`verify` needs a C compiler for this computer, and {compiler[0]!r} did not build "
                f"the source for it: {result.stderr[-600:].strip() or error}\n{_GET_A_COMPILER}"
            ) from error


def load(draft: Draft, saves_memory: bool = False) -> Runner:
    """Returns a function that runs the draft, and compiles the source on its first call.

    The states are written into the arena before each run, and read from it afterwards.
    """
    network: Network = draft.content.network
    compiled = functools.cache(lambda: compile_library(draft.path))
    count = len(network.inputs) - len(network.states)

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        arena = _aligned_bytes(network.plan.arena_bytes)
        encoded = [
            np.asarray(p.encode(x), p.dtype) for p, x in zip(draft.inputs, inputs, strict=True)
        ]
        places = [arena[network.plan.offsets[state.buffer][0] :] for state in network.states]
        for state, place, values in zip(network.states, places, encoded[count:], strict=True):
            stored = stored_form(values.ravel(), state.buffer.bits).view(np.uint8)
            place[: stored.size] = stored
        ports = list(network.arguments.values())[count:]
        outputs = [np.zeros([n or 0 for n in port.shape], port.dtype) for port in ports]
        arrays = [arena, *map(np.ascontiguousarray, encoded[:count]), *outputs]
        function = compiled()[f"{c_text.identifier(draft.path.stem)}_run"]
        function(*(ctypes.c_void_p(array.ctypes.data) for array in arrays))
        for state, place, port in zip(
            network.states, places, draft.outputs[len(ports) :], strict=False
        ):
            outputs.append(_read(place, state.buffer, port))
        return list(map(Port.decode, draft.outputs, outputs))

    return run


def _aligned_bytes(size: int) -> np.ndarray:
    memory = np.full(size + 16, _LEFTOVER, np.uint8)
    return memory[-memory.ctypes.data % 16 :][:size]


def _read(place: np.ndarray, buffer: Any, port: Port) -> np.ndarray:
    stored = place[: buffer.size_bytes]
    values = (
        unpack_codes(stored, buffer.bits, buffer.size)
        if buffer.bits < 8
        else stored.view(port.dtype)
    )
    return values.reshape(port.shape)  # type: ignore[arg-type]
