"""What a file must hold: the trained grids, integers and biases, and the checks of them."""

import dataclasses
from typing import TypeAlias

import numpy as np

from keras_qdq._export.result import ExportError
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.ops._layer_ops import IntType

_CURE = (
    "Export again; if that does not help, keep the layer in float with Rule(name, None) and "
    "report the bug."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """A trained grid, in signed integers. `scale` has no axis, or one entry per channel."""

    name: str
    """Unique within a trace, and the same in every trace of one model."""
    layer: str
    format: IntType
    scale: np.ndarray
    zero_point: np.ndarray
    values: np.ndarray | None = None
    """Of a constant: its integers, as the file lays them out."""

    @property
    def num_bits(self) -> int:
        return (self.format.quant_max - self.format.quant_min).bit_length()

    @property
    def dtype(self) -> type[np.signedinteger]:
        return np.int8 if self.num_bits <= 8 else np.int16

    def equals(self, other: "Grid") -> bool:
        return (
            self.dtype == other.dtype
            and np.array_equal(self.scale, other.scale)
            and np.array_equal(self.zero_point, other.zero_point)
        )

    def integers(self, values: np.ndarray, axis: int = -1) -> np.ndarray:
        shape = [-1 if a == axis % max(values.ndim, 1) else 1 for a in range(values.ndim)]
        scale, zero = (v.reshape(shape) if v.ndim else v for v in (self.scale, self.zero_point))
        rounded = np.rint(values.astype(np.float32) / scale) + zero
        return np.clip(rounded, self.format.quant_min, self.format.quant_max).astype(self.dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Floats:
    """A float tensor of the file: a bias, or a layer's result."""

    name: str
    layer: str
    values: np.ndarray | None = None


Trained: TypeAlias = dict[str, Grid | Floats]
"""By the tensor's name in the file."""


def check_values(trained: Grid | Floats, found: np.ndarray | None) -> None:
    """Raises unless a constant of the file has the trained values."""
    expected = trained.values
    if expected is not None and (found is None or not np.array_equal(expected, found)):
        what = "biases" if "bias" in trained.name.rpartition(":")[2] else "weights"
        raise ExportError(
            f"The file has other {what} for layer {trained.layer!r} than training had. {_CURE}"
        )


def check_channels(kernel: Grid, converted: np.ndarray, axis: int) -> None:
    """Raises unless each channel still has its integers, in whatever order a converter chose."""

    def census(integers: np.ndarray, axis: int) -> np.ndarray:
        rows = np.moveaxis(integers, axis, 0).reshape(integers.shape[axis], -1)
        steps = rows.astype(np.int32) - kernel.zero_point.reshape(-1, 1).astype(np.int32)
        return np.stack([steps.sum(1), np.abs(steps).sum(1)])

    assert kernel.values is not None
    check_values(
        dataclasses.replace(kernel, values=census(kernel.values, -1)), census(converted, axis)
    )


def check_grid(trained: Grid, scale: np.ndarray, zero_point: np.ndarray) -> None:
    """Raises unless what a file holds is the trained grid, bit for bit."""
    pairs = {"scale": (trained.scale, scale), "zero point": (trained.zero_point, zero_point)}
    for what, (expected, found) in pairs.items():
        if not np.array_equal(expected.ravel(), found.ravel()):
            raise ExportError(
                f"The file has another {what} for layer {trained.layer!r} than training had: "
                f"{found.ravel()[:4]} and not {expected.ravel()[:4]}. {_CURE}"
            )


def check_activation_format(quantizer: FakeQuant, grid: Grid, runtime: str) -> None:
    """Refuses what an integer runtime would compute in another way than training did."""
    fmt = quantizer.format
    if quantizer.axis is not None:
        lack, cure = "per-channel activations", "Use one range per tensor"
    elif fmt.quant_max - fmt.quant_min not in (2**8 - 1, 2**16 - 1):
        narrow = " narrow-range" if quantizer.narrow_range else ""
        lack = f"{quantizer.num_bits}-bit{narrow} activations"
        cure = "Use 8 or 16 bits with the full range, as the scheme 'w4a8' does"
    elif fmt.round_mode != "HALF_TO_EVEN":
        lack, cure = f"round_mode={fmt.round_mode!r}", "Use 'HALF_TO_EVEN'"
    else:
        return
    raise ExportError(
        f"Layer {grid.layer!r} has {lack}, which {runtime} does not have. {cure}, "
        "or export with format='saved_model'."
    )
