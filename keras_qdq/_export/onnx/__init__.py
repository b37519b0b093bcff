"""Writes and runs ONNX files."""

from keras_qdq._export.result import require_packages

require_packages("Export to ONNX", "onnx", "onnxruntime")

from keras_qdq._export.onnx.building import translate  # noqa: E402
from keras_qdq._export.onnx.running import RUNTIME, load, one_inference, slow_ops  # noqa: E402
from keras_qdq._export.onnx.writing import write  # noqa: E402

__all__ = ["RUNTIME", "load", "one_inference", "slow_ops", "translate", "write"]
