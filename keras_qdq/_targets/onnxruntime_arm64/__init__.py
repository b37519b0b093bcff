"""ONNX Runtime's CPU provider on a 64-bit ARM CPU. It reads the same files as `"onnxruntime"`."""

import dataclasses

from keras_qdq._targets import onnxruntime
from keras_qdq._targets.onnxruntime_arm64.kernels import MlasNeonKernels

TARGET = dataclasses.replace(
    onnxruntime.TARGET, name="onnxruntime-arm64", cpu="ARM64", kernels=MlasNeonKernels()
)
