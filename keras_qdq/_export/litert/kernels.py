"""LiteRT's integer kernels: which exist, what they demand, and their op versions."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_qdq._export.program import Grid
from keras_qdq.layers._fake_quant import NO_CLAMP
from keras_qdq.ops._layer_ops import IntFormat


class Versions(NamedTuple):
    """By the type of the activations. None where LiteRT has no such kernel."""

    int8: int | None
    int16: int | None

    def of(self, grid: Grid) -> int | None:
        return self.int8 if grid.dtype == np.int8 else self.int16


def _all(names: str, int8: int | None, int16: int | None) -> dict[str, Versions]:
    return dict.fromkeys(names.split(), Versions(int8, int16))


# Inputs and outputs share one grid, and every output value is one of the input's.
MOVING = {
    **_all("RESHAPE SQUEEZE EXPAND_DIMS", 1, 1),
    **_all("MAX_POOL_2D CONCATENATION PACK PAD PADV2 MIRROR_PAD SPLIT_V", 2, 3),
    **_all("REDUCE_MAX REDUCE_MIN RELU", 2, 3),
    **_all("GATHER SLICE SPLIT UNPACK MAXIMUM MINIMUM RESIZE_NEAREST_NEIGHBOR", 2, 4),
    **_all("SPACE_TO_DEPTH DEPTH_TO_SPACE", 2, None),
    "BROADCAST_TO": Versions(3, 3),
    "GATHER_ND": Versions(1, 3),
    "REVERSE_V2": Versions(3, 3),
    "SELECT": Versions(2, 2),
    "SELECT_V2": Versions(1, 1),
    "STRIDED_SLICE": Versions(2, 2),
    "TILE": Versions(3, 3),
    "TRANSPOSE": Versions(2, 5),
}
# Inputs and outputs share one grid, to which new values are rounded.
INTERPOLATING = {"AVERAGE_POOL_2D": Versions(2, 3), "RESIZE_BILINEAR": Versions(2, 4)}
# The output has a grid of its own.
COMPUTING = {
    **_all("ADD BATCH_MATMUL MEAN RELU RELU6 SOFTMAX", 2, 3),
    "MUL": Versions(2, 4),
    "SUB": Versions(2, 5),
    "SUM": Versions(2, 2),
}
MUL_THAT_RESCALES_UP = 3
# They read any type, and return integers that have no grid.
INSPECTING = {"SHAPE": Versions(1, 1), **_all("ARG_MAX ARG_MIN", 2, None)}

# Other functions become a table of all results, which is exact but slower.
FUNCTIONS = {
    "sigmoid": ("LOGISTIC", Versions(2, 3)),
    "tanh": ("TANH", Versions(2, 3)),
    "gelu": ("GELU", Versions(2, None)),
    "hard_silu": ("HARD_SWISH", Versions(1, None)),
    "leaky_relu": ("LEAKY_RELU", Versions(1, 2)),
}


@dataclasses.dataclass(frozen=True)
class LinearKernel:
    channel_axis: int
    versions: Versions
    dynamic_version: int | None
    int4_version: int | None
    data_input: int = 0

    @property
    def bias_input(self) -> int:
        return max(self.data_input, KERNEL_INPUT) + 1


KERNEL_INPUT = 1
LINEAR = {
    "CONV_2D": LinearKernel(0, Versions(3, 4), 5, 7),
    "DEPTHWISE_CONV_2D": LinearKernel(3, Versions(3, 5), 6, 7),
    "FULLY_CONNECTED": LinearKernel(0, Versions(4, 7), 12, 10),
    "TRANSPOSE_CONV": LinearKernel(0, Versions(4, 4), None, None, data_input=2),
}

FUSED_ACTIVATIONS = {
    NO_CLAMP: schema.ActivationFunctionType.NONE,
    (0.0, np.inf): schema.ActivationFunctionType.RELU,
    (0.0, 6.0): schema.ActivationFunctionType.RELU6,
}
_FIXED_OUTPUTS = {"SOFTMAX": (256, -128), "LOGISTIC": (256, -128), "TANH": (128, 0)}


def required_output(kind: str, wanted: Grid) -> Grid:
    """`wanted` if the kernel can write it, and else a grid that it can, to requantize from."""
    if kind not in _FIXED_OUTPUTS:
        return wanted

    def fixed(levels: int, zero_point: int, **changes: Any) -> Grid:
        scale, zero = np.asarray(1 / levels, np.float32), np.asarray(zero_point)
        name = f"{wanted.name}/{kind}"
        return dataclasses.replace(wanted, name=name, scale=scale, zero_point=zero, **changes)

    if wanted.dtype == np.int16:
        return wanted if wanted.equals(grid := fixed(2**15, 0)) else grid
    if wanted.equals(grid := fixed(*_FIXED_OUTPUTS[kind])):
        return wanted
    # Rounding twice does no harm when the first grid is much the finer.
    wide = IntFormat(-(2**15), 2**15 - 1, symmetric=False)
    return fixed(2**16, -(2**15), format=wide) if kind == "SOFTMAX" else grid
