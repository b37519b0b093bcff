"""What `export` needs from a file format."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from keras_qdq._export.program import Program
from keras_qdq._export.trained import Trained

Runner = Callable[[list[np.ndarray]], list[np.ndarray]]
"""Runs a batch in the real runtime. It takes and returns values as the Keras model does."""
STANDS_IN = ", standing in for "
"""Joins two runtimes in a report, if the second is not installed."""


@dataclasses.dataclass(frozen=True)
class Options:
    integer_io: bool | None = None
    int8_weights: bool = False
    accelerator: str | None = None


class FloatOp(NamedTuple):
    kind: str
    scoped_name: str
    """The node's name, with the name scopes of the Keras layers around it."""


class Backend(Protocol):
    """A module with these functions."""

    def write(self, program: Program, path: Path, options: Options) -> Trained:
        """Writes the file. Returns what its integer tensors and its biases must be."""

    def audit(self, path: Path, trained: Trained) -> list[FloatOp]:
        """Reads the file back. Raises if a number is not the trained one; returns the float ops."""

    def load(self, path: Path, program: Program) -> Runner:
        """Loads the file in its runtime, with default settings. Raises if that fails."""

    def describe(self, path: Path, program: Program, options: Options) -> dict[str, Any]:
        """The fields of an `ExportReport` that an application must know."""

    def load_activations(self, path: Path, program: Program, names: list[str]) -> Runner | None:
        """Like `load`, but the runner returns the named activations."""
