"""TensorRT, as its documentation describes it."""

import math

from keras_qdq._formats import IntType
from keras_qdq._targets.onnxruntime import OnnxTarget

TARGET = OnnxTarget(
    name="tensorrt",
    runtime="TensorRT",
    format="onnx",
    kernels=None,
    activation_bits=(8,),
    most_keys_at_8_bits=math.inf,
    widest_kernel=IntType(-128, 127, symmetric=True),
    zero_point_bits=(),
    signed=True,
    has_integer_bias=False,
    fuses_relu=True,
    folds_weights=False,
)
