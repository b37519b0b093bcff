"""LiteRT's integer kernels: which exist, what they demand, and their op versions."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_qdq._export.trained import Grid
from keras_qdq.layers._fake_quant import NO_CLAMP
from keras_qdq.ops._layer_ops import IntType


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
    **_all("MAX_POOL_2D CONCATENATION PACK PAD PADV2 MIRROR_PAD", 2, 3),
    **_all("REDUCE_MAX REDUCE_MIN RELU", 2, 3),
    **_all("GATHER SLICE SPLIT UNPACK MAXIMUM MINIMUM RESIZE_NEAREST_NEIGHBOR", 2, 4),
    **_all("SPACE_TO_DEPTH DEPTH_TO_SPACE", 2, None),
    "BROADCAST_TO": Versions(3, 3),
    "GATHER_ND": Versions(1, 3),
    "REVERSE_V2": Versions(3, 3),
    "SELECT": Versions(2, 2),
    "SELECT_V2": Versions(1, 1),
    "SPLIT_V": Versions(2, 1),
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

# XNNPACK refuses a kernel that multiplies its sums by 256 or more.
LARGEST_RESCALING = 255.9

# The release that brought each op version that we write, where that is later than the oldest.
_OLDEST_RELEASE = "1.14.0"
_RELEASES = {
    "1.15.0": "DEQUANTIZE:3 HARD_SWISH:1 MUL:3 QUANTIZE:2 SUM:2",
    "2.1.0": "RELU:2",
    "2.2.0": "SELECT_V2:1",
    "2.3.0": """AVERAGE_POOL_2D:3 BATCH_MATMUL:1 BATCH_MATMUL:2 CONCATENATION:3 CONV_2D:4
        DEPTHWISE_CONV_2D:5 DEPTHWISE_CONV_2D:6 FULLY_CONNECTED:7 LEAKY_RELU:2 LOGISTIC:3
        MAX_POOL_2D:3 MAXIMUM:4 MINIMUM:4 MIRROR_PAD:2 MUL:4 PACK:3 SOFTMAX:3 SPLIT:4 SPLIT_V:2
        TANH:3 UNPACK:4""",
    "2.4.0": """ADD:3 BATCH_MATMUL:3 CONV_2D:5 GATHER:4 MEAN:3 PAD:3 PADV2:3
        RESIZE_NEAREST_NEIGHBOR:4 SLICE:4 SUB:5 TRANSPOSE:5""",
    "2.5.0": """BROADCAST_TO:3 DEPTH_TO_SPACE:2 GATHER_ND:3 REDUCE_MAX:3 REDUCE_MIN:3 RELU:3 RELU6:3
        RESIZE_BILINEAR:4 REVERSE_V2:3""",
    "2.7.0": "DEQUANTIZE:5",
    "2.8.0": "CAST:3 TILE:3",
    "2.9.0": "GELU:2",
    "2.11.0": "CONV_2D:7 DEPTHWISE_CONV_2D:7 FULLY_CONNECTED:10",
    "2.12.0": "MIRROR_PAD:3",
    "2.13.0": "TRANSPOSE_CONV:4",
    "2.17.0": "FULLY_CONNECTED:12",
    "2.18.0": "DEQUANTIZE:6",
}


def oldest_runtime(ops: Iterable[tuple[str, int]], at_least: str) -> str:
    """The first release that has all of these ops, at their versions."""
    used = {f"{kind}:{version}" for kind, version in ops}
    needed = [release for release, new in _RELEASES.items() if used.intersection(new.split())]
    releases = [_OLDEST_RELEASE, at_least or _OLDEST_RELEASE, *needed]
    return max(releases, key=lambda release: tuple(map(int, release.split("."))))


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
    wide = IntType(-(2**15), 2**15 - 1, symmetric=False)
    return fixed(2**16, -(2**15), format=wide) if kind == "SOFTMAX" else grid
