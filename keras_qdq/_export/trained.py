"""What a file must hold: the trained grids, integers and biases, and the checks of them."""

import dataclasses
from typing import TypeAlias

import numpy as np

from keras_qdq._export.result import ExportError
from keras_qdq._formats import Grid, QuantizedTensor
from keras_qdq._targets.target import Target

_CURE = (
    "Export again; if that does not help, keep the layer in float with Rule(name, None) and "
    "report the bug."
)


@dataclasses.dataclass(frozen=True, eq=False)
class NamedGrid(Grid):
    """A trained grid, with its place in the model."""

    name: str
    """Unique within a trace, and the same in every trace of one model."""
    layer: str
    values: np.ndarray | None = None
    """Of a constant: its codes, as the file lays them out."""

    @staticmethod
    def label(grid: Grid, name: str, layer: str) -> "NamedGrid":
        return NamedGrid(grid.format, grid.scale, grid.zero_point, name, layer)


Constant: TypeAlias = QuantizedTensor[NamedGrid]


@dataclasses.dataclass(frozen=True, eq=False)
class Floats:
    """A float tensor of the file: a bias, or a layer's result."""

    name: str
    layer: str
    values: np.ndarray | None = None


Trained: TypeAlias = dict[str, NamedGrid | Floats]
"""By the tensor's name in the file."""


def check_values(trained: NamedGrid | Floats, found: np.ndarray | None) -> None:
    """Raises unless a constant of the file has the trained values."""
    expected = trained.values
    if expected is not None and (found is None or not np.array_equal(expected, found)):
        what = "biases" if "bias" in trained.name.rpartition(":")[2] else "weights"
        raise ExportError(
            f"The file has other {what} for layer {trained.layer!r} than training had. {_CURE}"
        )


def in_file_layout(
    kernel: Constant, steps: np.ndarray, axis: int, converted: np.ndarray | None
) -> Constant:
    """The kernel with its `steps` rearranged. Raises if the converter has seen other values."""
    if converted is None:
        return kernel.grid.along(axis).from_steps(steps)
    arranged = kernel.grid.along(axis).from_steps(steps.reshape(converted.shape))
    check_values(dataclasses.replace(kernel.grid, values=arranged.dequantize()), converted)
    return arranged


def check_grid(trained: NamedGrid, scale: np.ndarray, zero_point: np.ndarray) -> None:
    """Raises unless what a file holds is the trained grid, bit for bit."""
    pairs = {"scale": (trained.scale, scale), "zero point": (trained.zero_point, zero_point)}
    for what, (expected, found) in pairs.items():
        if not np.array_equal(expected.ravel(), found.ravel()):
            raise ExportError(
                f"The file has another {what} for layer {trained.layer!r} than training had: "
                f"{found.ravel()[:4]} and not {expected.ravel()[:4]}. {_CURE}"
            )


def refuse_zero_point(grid: NamedGrid, target: Target) -> None:
    if grid.zero_point.any():
        refuse(grid.layer, target.objection_to_zero_point(grid.element))


def refuse(layer: str, objection: str | None) -> None:
    """Raises if a target has an objection."""
    if objection is not None:
        raise ExportError(f"Layer {layer!r} has {objection}")
