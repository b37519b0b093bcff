"""ONNX Runtime's CPU provider."""

import dataclasses
from collections.abc import Sequence

from keras_qdq._formats import Format, IntType
from keras_qdq._targets.arithmetic.mlas import MlasKernels
from keras_qdq._targets.target import Target

_FUSED_GROUP_SIZES = (16, 32, 64, 128, 256)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnnxTarget(Target):
    """A runtime that reads ONNX files, and itself picks the kernels between their quantizers."""

    signed: bool
    """Whether 8-bit tensors are stored as int8, and not as uint8."""
    has_integer_bias: bool
    """Whether its DequantizeLinear takes int32."""
    fuses_relu: bool
    """Whether it fuses a ReLU before a quantizer. If not, the quantizer's range does that work."""
    folds_weights: bool
    """Whether a float layer's weights are to become floats once, as the file is loaded."""

    def dynamic_format(
        self, product: str, shape: Sequence[int], weights: Format, wanted: IntType
    ) -> Format | None:
        """Its kernel for groups of 4-bit weights rounds the input in the same groups."""
        fmt = super().dynamic_format(product, shape, weights, wanted)
        fits = weights.element.num_bits <= 4 and wanted.num_bits == 8
        if fmt and fits and weights.group_size in _FUSED_GROUP_SIZES:
            return Format(IntType(-127, 127, symmetric=True), 0, weights.group_size)
        return fmt


TARGET = OnnxTarget(
    name="onnxruntime",
    runtime="ONNX Runtime",
    format="onnx",
    kernels=MlasKernels(),
    keeps_transposed=False,
    signed=False,
    has_integer_bias=True,
    fuses_relu=False,
    folds_weights=True,
    dynamic_products=("dense",),
)
