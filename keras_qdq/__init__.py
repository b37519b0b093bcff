"""Quantization-aware training for Keras 3: what you trained is what runs on the device."""

import keras as _keras

if _keras.backend.backend() != "tensorflow":
    raise ImportError(
        f"keras_qdq needs the TensorFlow backend, and Keras runs on {_keras.backend.backend()}. "
        "Set KERAS_BACKEND=tensorflow before Keras is imported."
    )

from keras_qdq import callbacks, layers, ops, raw_ops
from keras_qdq._catalog.registry import register_layer
from keras_qdq._compress.api import compress
from keras_qdq._export.api import export
from keras_qdq._export.result import ExportError, ExportReport
from keras_qdq._model.copy_weights import copy_weights
from keras_qdq._report.api import report
from keras_qdq._schemes import QuantSpec, Rule, Scheme
from keras_qdq._search.api import search_rules
from keras_qdq._targeting.api import quantize_model, set_target
from keras_qdq._tuning.batch_norm import reestimate_batch_norm
from keras_qdq._tuning.optimize import optimize_weights
from keras_qdq._tuning.ranges import calibrate
from keras_qdq.layers._control import (
    freeze_batch_norm,
    freeze_ranges,
    reset_states,
    set_quantization,
    unfreeze_ranges,
)
from keras_qdq.ops._library import build_info

__all__ = [
    "ExportError",
    "ExportReport",
    "QuantSpec",
    "Rule",
    "Scheme",
    "build_info",
    "calibrate",
    "callbacks",
    "compress",
    "copy_weights",
    "export",
    "freeze_batch_norm",
    "freeze_ranges",
    "layers",
    "ops",
    "optimize_weights",
    "quantize_model",
    "raw_ops",
    "reestimate_batch_norm",
    "register_layer",
    "report",
    "reset_states",
    "search_rules",
    "set_quantization",
    "set_target",
    "unfreeze_ranges",
]
