"""TensorRT, as its documentation describes it."""

import dataclasses
import functools
import math

from keras_qdq._formats import IntType
from keras_qdq._targets import onnxruntime

TARGET = dataclasses.replace(
    onnxruntime.TARGET,
    name="tensorrt",
    runtime="TensorRT",
    kernels=None,
    cpu=None,
    recipes={},
    rules=onnxruntime.FAMILY_RULES,
    finish=functools.partial(onnxruntime.passes.with_channels_first, folds_weights=False),
    activation_bits=(8,),
    zero_point_bits=(),
    widest_kernel=IntType(-128, 127, symmetric=True),
    dynamic_products=(),
    most_keys_at_8_bits=math.inf,
    signed=True,
    has_integer_bias=False,
)
