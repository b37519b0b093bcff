"""Translating TensorFlow ops that the graph does not know, with TensorFlow's converter."""

from typing import Any

import tensorflow as tf

from keras_qdq._export.backend import Island
from keras_qdq._export.litert.flatbuffer import File
from keras_qdq._export.quiet import without_native_logs, without_python_logs
from keras_qdq._export.result import ConversionError, ExportError


def translate(function: Any, specs: list[tf.TensorSpec], layer: str) -> Island:
    try:
        with without_python_logs(), without_native_logs():
            concrete = function.get_concrete_function(*specs)
            converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete])
            converter.allow_custom_ops = True  # Then the message below can name the op.
            file = File.read(converter.convert())
    except Exception as error:  # The converter's errors have no public class.
        raise ConversionError(
            f"Layer {layer!r} is more than TensorFlow's converter can take: {str(error)[:300]}."
        ) from error
    for code in (code for code in file.model.operatorCodes or () if code.customCode):
        cause = f"Layer {layer!r} needs the TensorFlow op {code.customCode.decode()}"
        if code.customCode.startswith(b"TensorList") and specs[0].shape[0] is None:
            raise ExportError(f"{cause} while its batch is free. Export with `batch_size=1`.")
        raise ConversionError(f"{cause}, which LiteRT does not have, not even in float.")
    return Island(file, list(file.count_ops()), file.float_ops())
