"""LiteRT on a CPU: its integer kernels by op name, each with the op version that has it."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from keras_qdq._formats import Format, Grid, IntType
from keras_qdq._targets.arithmetic.xnnpack import XnnpackKernels
from keras_qdq._targets.target import Target

_FEWEST_PACKED_TAPS = 4096
"""XNNPACK takes no packed convolution. A smaller kernel is not worth the slower, built-in op."""
_FEWEST_DYNAMIC_TERMS = 64
"""In each sum of a convolution. With fewer, rounding the input takes longer than it saves."""


class Versions(NamedTuple):
    """By the type of the activations. None where there is no such kernel."""

    int8: int | None
    int16: int | None

    def of(self, values: Grid | IntType) -> int | None:
        return self.int8 if values.dtype == np.int8 else self.int16


class LinearVersions(NamedTuple):
    integer: Versions
    dynamic: int | None
    int4: int | None
    """With packed weights and 8-bit activations."""
    narrow_sums: int | None = None
    """With 16-bit activations and a bias of 32 bits."""
    per_channel: int = 1
    in_groups: int = 1
    """Old runtimes read only the first of several scales. They refuse these later versions."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class LiteRTTarget(Target):
    """A runtime that reads LiteRT files."""

    linear: Mapping[str, LinearVersions]
    moving: Mapping[str, Versions]
    """Inputs and outputs share one grid, and every output value is one of the input's."""
    interpolating: Mapping[str, Versions]
    """Inputs and outputs share one grid, to which new values are rounded."""
    computing: Mapping[str, Versions]
    """The output has a grid of its own."""
    inspecting: Mapping[str, Versions]
    """They read any type, and return integers that have no grid."""
    functions: Mapping[str, tuple[str, Versions]]
    """By `Row.function`. Any other becomes a table of all results, which is exact but slower."""
    fixed_outputs: Mapping[str, tuple[int, int]]
    """The steps per unit and the zero point that a kernel writes at 8 bits."""
    largest_rescaling: float
    """The most by which a linear kernel multiplies its sums."""
    wide_functions: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The op, or the recipe of several, that stands in where `functions` has none for 16 bits."""
    float_tables: tuple[str, ...] = ()
    """The ops that fill a table at 8 bits with the C library's float32 functions."""
    packed_products: tuple[str, ...] = ()
    """Those that take 4-bit weights at full speed, or with results that are known to the bit."""
    methods: tuple[str, ...] | None = None
    """If it has only some of LiteRT's ops: the methods of its resolver that register them."""
    npu: str | None = None
    """The accelerator for which Vela compiles the file, unless the user names another."""

    def function_op(self, function: str, x: IntType, y: IntType) -> str | None:
        if x.dtype != y.dtype:
            return None
        op, versions = self.functions.get(function, (None, None))
        if op == "LOGISTIC" and y.symmetric and y.num_bits == 8:
            return None  # It writes a grid that has a zero point.
        if versions and versions.of(y):
            return op
        return self.wide_functions.get(function) if y.num_bits > 8 else None

    def packs(self, product: str, shape: Sequence[int], weights: IntType, x: IntType) -> bool:
        if weights.num_bits > 4 or x.num_bits > 8 or product not in self.packed_products:
            return False
        if self.is_microcontroller:
            return True
        return shape[-2] % 2 == 0 if product == "dense" else math.prod(shape) >= _FEWEST_PACKED_TAPS

    def dynamic_format(
        self, product: str, shape: Sequence[int], weights: Format, wanted: IntType
    ) -> Format | None:
        is_thin = product == "conv" and math.prod(shape[:-1]) < _FEWEST_DYNAMIC_TERMS
        if is_thin and weights.element.num_bits > 4:  # Packed ones would be unpacked on each run.
            return None
        return super().dynamic_format(product, shape, weights, wanted)

    def multiplies_pointwise(self, shape: Sequence[int], weights: IntType, x: IntType) -> bool:
        return not self.is_microcontroller and self.packs("dense", shape, weights, x)

    def convolves_dense(self, weights: Format, x: IntType) -> bool:
        # Micro has no scale per channel there for packed weights, nor CMSIS-NN for 16 bits.
        is_special = x.num_bits > 8 or self.packs("dense", (0, 0), weights.element, x)
        return self.is_microcontroller and weights.per_channel and is_special

    def objection_to_groups(self, fmt: Format, is_dynamic: bool) -> str | None:
        element, size = fmt.element, fmt.group_size or 0
        if element.num_bits > 4 or not element.symmetric:
            lack = f"groups of {element.num_bits}-bit weights"
            lack += "" if element.symmetric else " with a zero point"
            cure = "symmetric ones of at most 4 bits, as the scheme 'weights-int4-g32' does"
        elif size % (unit := 32 if is_dynamic else 2):
            lack = f"groups of {size} weights{' and dynamic ranges' * is_dynamic}"
            cure = f"a `group_size` that is a multiple of {unit}"
        else:
            return None
        return f"{lack}, which {self.runtime} does not have. Use {cure}, or export to ONNX."

    def method_for(self, kind: str) -> str | None:
        """The one that registers an op."""
        wanted = "ADD" + kind.replace("_", "").replace("-", "").upper()
        return next((method for method in self.methods or () if method.upper() == wanted), None)


def versions_for(names: str, int8: int | None, int16: int | None) -> dict[str, Versions]:
    return dict.fromkeys(names.split(), Versions(int8, int16))


TARGET = LiteRTTarget(
    name="litert",
    runtime="LiteRT",
    format="litert",
    kernels=XnnpackKernels(),
    keeps_transposed=False,  # With a free batch XNNPACK declines it, and the results change.
    zero_point_bits=(8,),
    widest_kernel=IntType(-127, 127, symmetric=True),
    dynamic_activations=IntType(-128, 127, symmetric=False),
    dynamic_products=("dense", "conv"),
    narrow_sum_products=("dense", "conv", "transposed"),
    multiplies_symmetric_faster=True,
    most_keys_at_8_bits=128,  # The 16-bit product takes 25 times as long.
    linear={
        "CONV_2D": LinearVersions(Versions(3, 4), dynamic=5, int4=7, narrow_sums=8),
        "DEPTHWISE_CONV_2D": LinearVersions(Versions(3, 5), dynamic=6, int4=7),
        "FULLY_CONNECTED": LinearVersions(
            Versions(4, 7), dynamic=12, int4=10, narrow_sums=11, per_channel=10, in_groups=14
        ),
        "TRANSPOSE_CONV": LinearVersions(Versions(4, 4), dynamic=None, int4=None),
    },
    moving={
        **versions_for("RESHAPE SQUEEZE EXPAND_DIMS SELECT_V2", 1, 1),
        **versions_for("MAX_POOL_2D CONCATENATION PACK PAD PADV2 MIRROR_PAD", 2, 3),
        **versions_for("REDUCE_MAX REDUCE_MIN RELU", 2, 3),
        **versions_for("GATHER SLICE SPLIT UNPACK MAXIMUM MINIMUM RESIZE_NEAREST_NEIGHBOR", 2, 4),
        **versions_for("SPACE_TO_DEPTH DEPTH_TO_SPACE", 2, None),
        **versions_for("BROADCAST_TO REVERSE_V2 TILE", 3, 3),
        **versions_for("SELECT STRIDED_SLICE", 2, 2),
        "GATHER_ND": Versions(1, 3),
        "DYNAMIC_UPDATE_SLICE": Versions(1, 4),
        "SPLIT_V": Versions(2, 1),
        "TRANSPOSE": Versions(2, 5),
    },
    interpolating={"AVERAGE_POOL_2D": Versions(2, 3), "RESIZE_BILINEAR": Versions(2, 4)},
    computing={
        **versions_for("ADD BATCH_MATMUL MEAN RELU RELU6 SOFTMAX", 2, 3),
        "MUL": Versions(2, 4),
        "SUB": Versions(2, 5),
        "SUM": Versions(2, 2),
    },
    inspecting={"SHAPE": Versions(1, 1), **versions_for("ARG_MAX ARG_MIN", 2, None)},
    functions={
        "sigmoid": ("LOGISTIC", Versions(2, 3)),
        "tanh": ("TANH", Versions(2, 3)),
        "gelu": ("GELU", Versions(2, None)),
        "hard_silu": ("HARD_SWISH", Versions(1, None)),
        "leaky_relu": ("LEAKY_RELU", Versions(1, 2)),
    },
    fixed_outputs={"SOFTMAX": (256, -128), "LOGISTIC": (256, -128), "TANH": (128, 0)},
    largest_rescaling=255.9,  # XNNPACK refuses 256.
    float_tables=("LOGISTIC", "TANH", "GELU"),
    packed_products=("dense", "conv"),
)

_OLDEST_RELEASE = "1.14.0"
RELEASE_WITH_GROUPS = "2.20.0"
# Of the op versions that we write, those that came later.
_RELEASES = {
    "1.15.0": "DEQUANTIZE:3 HARD_SWISH:1 MUL:3 QUANTIZE:2 SUM:2 WHILE:1",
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
    "2.9.0": "DYNAMIC_UPDATE_SLICE:1 GELU:2",
    "2.11.0": "CONV_2D:7 DEPTHWISE_CONV_2D:7 FULLY_CONNECTED:10",
    "2.12.0": "MIRROR_PAD:3",
    "2.13.0": "TRANSPOSE_CONV:4",
    "2.15.0": "CONV_2D:8 FULLY_CONNECTED:11",
    "2.17.0": "FULLY_CONNECTED:12",
    "2.18.0": "DEQUANTIZE:6 EMBEDDING_LOOKUP:4",
    "2.20.0": "DYNAMIC_UPDATE_SLICE:4",
    "2.21.0": "FULLY_CONNECTED:14",
}


def oldest_runtime(ops: Iterable[tuple[str, int]], at_least: str) -> str:
    """The first release that has all of these ops, at their versions."""
    used = {f"{kind}:{version}" for kind, version in ops}
    needed = [release for release, new in _RELEASES.items() if used.intersection(new.split())]
    releases = [_OLDEST_RELEASE, at_least or _OLDEST_RELEASE, *needed]
    return max(releases, key=lambda release: tuple(map(int, release.split("."))))
