"""ONNX Runtime's CPU provider."""

import dataclasses

from keras_qdq._targets.arithmetic.mlas import MlasKernels
from keras_qdq._targets.target import Target


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnnxTarget(Target):
    """A runtime that reads ONNX files, and itself picks the kernels between their quantizers."""

    signed: bool
    """Whether 8-bit tensors are stored as int8, and not as uint8."""
    has_integer_bias: bool
    """Whether its DequantizeLinear takes int32."""
    fuses_relu: bool
    """Whether it fuses a ReLU before a quantizer. If not, the quantizer's range does that work."""


TARGET = OnnxTarget(
    name="onnxruntime",
    runtime="ONNX Runtime",
    format="onnx",
    kernels=MlasKernels(),
    keeps_transposed=False,
    signed=False,
    has_integer_bias=True,
    fuses_relu=False,
)
