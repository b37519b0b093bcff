"""What `export` needs from a file format."""

import dataclasses
import enum
import importlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from keras_qdq._export.program import Program
from keras_qdq._export.result import Packing, Port
from keras_qdq._targets.lowering import FloatOp
from keras_qdq._targets.target import Target

Runner = Callable[[list[np.ndarray]], list[np.ndarray]]
"""A function that runs a batch in the real runtime. Values are as the Keras model has them."""
LARGEST_MESSAGE = 2**31 - 2**27
"""The limit for weights inside a FlatBuffer or a protobuf, whose sizes have 31 bits."""
FOLDER_MARKS = {"saved_model": "saved_model.pb", "onnxruntime-genai": "genai_config.json"}
"""The formats that are folders, each with the file that identifies an earlier export."""
STANDS_IN = ", standing in for "
"""Joins two runtime names in a report, if the first ran because the second is not installed."""


class Contents(enum.Enum):
    """What a graph is captured for."""

    MODEL = enum.auto()
    """The quantized model, for the user's file."""
    EVERY_LAYER = enum.auto()
    """The quantized model with each layer's result as an output, to find where a file differs."""
    FLOAT_MODEL = enum.auto()
    """The model with no rounding, as the baseline for timing."""
    STRUCTURE = enum.auto()
    """The model without weights, to check that the target can run it. Ranges may be unset."""


@dataclasses.dataclass(frozen=True)
class Options:
    integer_io: bool | None = None
    int8_weights: bool | None = None
    accelerator: str | None = None
    contents: Contents = Contents.MODEL


class Island(NamedTuple):
    """A converter's translation of TensorFlow ops that the graph has no counterpart for."""

    model: Any
    """The converted model, as the file format's library represents it."""
    ops: list[str]
    float_ops: list[str]


@dataclasses.dataclass(frozen=True)
class Draft:
    """A file that is written, but not yet checked and moved into place."""

    path: Path
    program: Program
    options: Options
    inputs: list[Port]
    outputs: list[Port]
    ops: dict[str, int]
    float_ops: list[FloatOp]
    layers: dict[str, str] = dataclasses.field(default_factory=dict)
    """For each name of a tensor or a node in the file, the layer that it comes from."""
    example_shapes: Sequence[Any] = ()
    """For each input with a free size, a shape that the graph accepts, if one was found."""
    input_ranges: Sequence[Any] = ()
    """For each input, the lowest and highest real value that it is meant to take, if known."""
    packing: Packing | None = None
    content: Any = None
    """The backend's description of the file, if that can't be read back from the file itself."""

    @property
    def size_bytes(self) -> int:
        """The size on the device: the flash bytes for plain C, or else the size of the files."""
        paths = self.path, weights_beside(self.path), *self.path.rglob("*")
        files = (file for file in paths if file.is_file())
        return getattr(self.content, "flash_bytes", None) or sum(
            own.stat().st_size for own in files
        )

    def facts(self) -> dict[str, Any]:
        """Returns the fields of an `ExportReport` that need no runtime."""
        floats = [f"{origin.layer}: {name}" for name, origin in self.float_ops]
        return {
            "float_ops": floats,
            "inputs": self.inputs,
            "outputs": self.outputs,
            "ops": self.ops,
        }

    def beside(self, purpose: str) -> Path:
        """Returns a path for a scratch file that goes with this one."""
        return self.path.with_name(f"{purpose}_{self.path.name}")

    def layer_in(self, text: str) -> str | None:
        """Returns the layer of the longest tensor or node name in `text`, a runtime's message."""
        return self.layers.get(max((n for n in self.layers if n in text), key=len, default=""))

    def subject(self, text: str) -> str:
        """Returns "Layer 'x'" for the layer that `text` mentions, or else "Model 'y'"."""
        layer = self.layer_in(text)
        return f"Layer {layer!r}" if layer else f"Model {self.program.model.name!r}"


class Backend(Protocol):
    """The interface of a module that writes and runs one file format.

    A backend has `one_inference` and `slow_ops` only if this CPU can be the target device.
    """

    RUNTIME: str

    def write(self, program: Program, path: Path, options: Options) -> Draft: ...

    def load(self, draft: Draft, saves_memory: bool = False) -> Runner:
        """Loads the file in its runtime, with default settings unless `saves_memory` is set.

        With `saves_memory`, the runtime keeps as few float copies of the weights as it can, and
        runs slowly.
        """

    def describe(self, draft: Draft) -> dict[str, Any]:
        """Returns more fields of an `ExportReport`. Only some backends have this."""

    def one_inference(self, draft: Draft, inputs: list[np.ndarray]) -> Callable[[], object]:
        """Returns a function to time, which only calls the runtime on `inputs`, on one thread."""

    def slow_ops(self, draft: Draft, inputs: list[np.ndarray]) -> list[str]:
        """Returns one `"layer: OP"` for each op that misses the runtime's fast kernels."""


def weights_beside(path: Path) -> Path:
    """Returns the path of an ONNX file's external weights."""
    return path.with_name(f"{path.name}.data")


def backend_for(target: Target | None) -> Any:
    """Returns the backend module for `target`. With no target, that is the SavedModel backend."""
    return importlib.import_module(f"{__package__}.{target.backend if target else 'saved_model'}")
