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
"""Runs a batch in the real runtime. It takes and returns values as the Keras model does."""
LARGEST_MESSAGE = 2**31 - 2**27
"""The most bytes of weights inside a FlatBuffer or a protobuf, which count in 31 bits."""
FOLDER_MARKS = {"saved_model": "saved_model.pb", "onnxruntime-genai": "genai_config.json"}
"""The formats that are folders, each with the file by which an earlier export is known."""
STANDS_IN = ", standing in for "
"""Joins two runtimes in a report, if the second is not installed."""


class Contents(enum.Enum):
    """What a graph is captured for."""

    MODEL = enum.auto()
    """The quantized model, for the user's file."""
    EVERY_LAYER = enum.auto()
    """The same model with each layer's result as an output, to find where a file goes wrong."""
    FLOAT_MODEL = enum.auto()
    """The model with no rounding, to time it."""
    STRUCTURE = enum.auto()
    """The model with no weights, and with no ranges where it has seen no data, to check it."""


@dataclasses.dataclass(frozen=True)
class Options:
    integer_io: bool | None = None
    int8_weights: bool | None = None
    accelerator: str | None = None
    contents: Contents = Contents.MODEL


class Island(NamedTuple):
    """A converter's translation of TensorFlow ops that the graph has no counterpart for."""

    model: Any
    """The converter's result, in its format's own types."""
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
    """For each input with a free size, a shape that the graph takes, if the writer found one."""
    input_ranges: Sequence[Any] = ()
    """For each input, the two ends of the real values that it is meant to take, if known."""
    packing: Packing | None = None
    content: Any = None
    """What the file holds, in its backend's own types, if that can't be read back from it."""

    @property
    def size_bytes(self) -> int:
        """What it takes on the device: the size of its files, unless those are source code."""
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
        """Returns the layer behind the name that a runtime mentions, perhaps as part of its own."""
        return self.layers.get(max((n for n in self.layers if n in text), key=len, default=""))

    def subject(self, text: str) -> str:
        """Returns the start of a sentence about that layer, or else about the model."""
        layer = self.layer_in(text)
        return f"Layer {layer!r}" if layer else f"Model {self.program.model.name!r}"


class Backend(Protocol):
    """A module with these names. It has the last two only if this CPU can be the device."""

    RUNTIME: str

    def write(self, program: Program, path: Path, options: Options) -> Draft: ...

    def load(self, draft: Draft, saves_memory: bool = False) -> Runner:
        """Loads the file in its runtime, with default settings unless it `saves_memory`.

        Then the runtime keeps as few float copies of the weights as it can, and runs slowly.
        """

    def describe(self, draft: Draft) -> dict[str, Any]:
        """Returns more fields of an `ExportReport`. Only some backends have this."""

    def one_inference(self, draft: Draft, inputs: list[np.ndarray]) -> Callable[[], object]:
        """Runs these real values on one thread, with nothing around the runtime's own call."""

    def slow_ops(self, draft: Draft, inputs: list[np.ndarray]) -> list[str]:
        """Returns one `"layer: OP"` for each op that misses the runtime's fast kernels."""


def weights_beside(path: Path) -> Path:
    """Returns where an ONNX file keeps the weights that it can't hold itself."""
    return path.with_name(f"{path.name}.data")


def backend_for(target: Target | None) -> Any:
    """Only a SavedModel is written for no target."""
    return importlib.import_module(f"{__package__}.{target.backend if target else 'saved_model'}")
