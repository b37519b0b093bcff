"""ONNX files: tf2onnx makes the float structure, and we write in the integers."""

import importlib.util

from keras_qdq._export.result import ExportError

if _missing := [n for n in ("onnx", "onnxruntime", "tf2onnx") if not importlib.util.find_spec(n)]:
    raise ExportError(
        f"Export to ONNX needs {', '.join(_missing)}. Run: pip install {' '.join(_missing)}"
    )

from keras_qdq._export.onnx.auditing import audit
from keras_qdq._export.onnx.running import describe, load, load_activations
from keras_qdq._export.onnx.timing import one_inference, slow_ops
from keras_qdq._export.onnx.writing import write, write_plain

__all__ = [
    "audit",
    "describe",
    "load",
    "load_activations",
    "one_inference",
    "slow_ops",
    "write",
    "write_plain",
]
