"""TensorRT, as its documentation describes it."""

from keras_qdq._targets.onnxruntime import OnnxTarget

TARGET = OnnxTarget(
    runtime="TensorRT", zero_point_bits=(), signed=True, has_integer_bias=False, fuses_relu=True
)
