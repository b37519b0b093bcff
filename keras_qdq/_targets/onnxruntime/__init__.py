"""ONNX Runtime's CPU provider on x86-64."""

from keras_qdq._graph import Kind
from keras_qdq._targets.onnxruntime import linear, passes, recipes, rules
from keras_qdq._targets.onnxruntime.kernels import MlasKernels
from keras_qdq._targets.onnxruntime.support import OnnxTarget
from keras_qdq._targets.rules import convolutions, expansions

FAMILY_RULES = *convolutions.RULES, linear, convolutions.with_channels_last, rules, expansions
TARGET = OnnxTarget(
    name="onnxruntime",
    runtime="ONNX Runtime",
    format="onnx",
    backend="onnx",
    kernels=MlasKernels(),
    cpu="x86-64",
    recipes=recipes.RECIPES,
    early_rules=(passes.accept_single_step,),
    rules=(*convolutions.RULES, *linear.OWN_RULES, *FAMILY_RULES),
    finish=passes.with_channels_first,
    unlisted_kinds=(Kind.CONVERSION, Kind.STRUCTURE, Kind.MOVE, Kind.INSPECTION),
    has_integer_moves=False,
    dynamic_products=("dense",),
    signed=False,
    has_integer_bias=True,
)
