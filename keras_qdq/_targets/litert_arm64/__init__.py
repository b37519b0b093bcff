"""LiteRT on a 64-bit ARM CPU. It reads the same files as `"litert"`."""

import dataclasses

from keras_qdq._targets import litert
from keras_qdq._targets.litert_arm64.kernels import XnnpackNeonKernels

TARGET = dataclasses.replace(
    litert.TARGET, name="litert-arm64", cpu="ARM64", kernels=XnnpackNeonKernels()
)
