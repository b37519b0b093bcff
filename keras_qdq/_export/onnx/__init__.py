"""ONNX files."""

from keras_qdq._export.result import require_packages

require_packages("Export to ONNX", "onnx", "onnxruntime")

from keras_qdq._export.onnx.islands import translate  # noqa: E402
from keras_qdq._export.onnx.running import describe, load, one_inference, slow_ops  # noqa: E402
from keras_qdq._export.onnx.writing import write  # noqa: E402

__all__ = ["describe", "load", "one_inference", "slow_ops", "translate", "write"]
