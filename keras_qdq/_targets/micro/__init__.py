"""TFLite Micro, which has the reference kernels for some of LiteRT's ops."""

import dataclasses

from keras_qdq._targets import litert
from keras_qdq._targets.litert.kernels.reference import ReferenceKernels
from keras_qdq._targets.micro import cmsis_nn, rules, support

TARGET = dataclasses.replace(
    support.MicroTarget(**vars(litert.TARGET)),
    name="micro",
    runtime="TFLite Micro",
    backend="micro",
    types=support.TYPES,
    largest_ranks=support.LARGEST_RANKS,
    one_scale_products=("dense",),
    reads_op_versions=False,
    kernels=ReferenceKernels(),
    cpu=None,
    recipes=rules.RECIPES,
    rules=(rules, *litert.FAMILY_RULES, cmsis_nn.LINEAR_RULE, litert.linear),
    late_rules=(cmsis_nn.LATE_RULE,),
    has_fixed_shapes=True,
    needs_integers=True,
    has_firmware=True,
    input_types=("float32", "int32", "int16", "int8", "uint8", "bool"),
    most_classes=support.MOST_CLASSES,
    missing_at_16_bits=("resize_bilinear",),
    narrow_sum_products=(),
    multiplies_symmetric_faster=False,
    most_keys_at_8_bits=32,
)
