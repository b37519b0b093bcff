"""What `export` needs from a file format."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from keras_qdq._export.program import Grid, Program

Runner = Callable[[list[np.ndarray]], list[np.ndarray]]
"""Runs a batch in the real runtime. It takes and returns values as the Keras model does."""


@dataclasses.dataclass(frozen=True)
class Options:
    integer_io: bool | None = None
    int8_weights: bool = False


class FloatOp(NamedTuple):
    kind: str
    scoped_name: str
    """The node's name, with the name scopes of the Keras layers around it."""


class Backend(Protocol):
    """A module with these functions."""

    def write(self, program: Program, path: Path, options: Options) -> dict[str, Grid]:
        """Writes the file. Returns the trained grid for each of its integer tensors, by name."""

    def audit(self, path: Path, trained: dict[str, Grid]) -> list[FloatOp]:
        """Reads the file back. Raises if a grid is not the trained one; returns the float ops."""

    def load(self, path: Path, program: Program) -> Runner:
        """The file in its runtime, with default settings."""

    def load_activations(self, path: Path, program: Program, names: list[str]) -> Runner | None:
        """Like `load`, but the runner returns the tensors of the named activation grids."""
