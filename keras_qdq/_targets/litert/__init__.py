"""LiteRT on an x86-64 CPU."""

from keras_qdq._formats import IntType
from keras_qdq._targets.litert import cpu_rules, linear, recipes, rules
from keras_qdq._targets.litert.kernels.xnnpack import XnnpackKernels
from keras_qdq._targets.litert.ports import with_ports
from keras_qdq._targets.litert.support import TYPES, LiteRTTarget
from keras_qdq._targets.rules import convolutions, expansions

FAMILY_RULES = convolutions.with_channels_last, *convolutions.RULES, expansions, rules
TARGET = LiteRTTarget(
    name="litert",
    runtime="LiteRT",
    format="litert",
    backend="litert",
    types=TYPES,
    largest_ranks={"MAX_POOL_2D": 4, "AVERAGE_POOL_2D": 4},
    kernels=XnnpackKernels(),
    cpu="x86-64",
    recipes=recipes.RECIPES,
    reads_int2=True,
    rules=(*FAMILY_RULES, cpu_rules, linear),
    finish=with_ports,
    zero_point_bits=(8,),
    widest_kernel=IntType(-127, 127, symmetric=True),
    dynamic_activations=IntType(-128, 127, symmetric=False),
    dynamic_products=("dense", "conv"),
    narrow_sum_products=("dense", "conv", "transposed"),
    multiplies_symmetric_faster=True,
    most_keys_at_8_bits=200,  # A ViT has 197 keys. A 16-bit product takes 25 times as long.
    group_scale_bytes=2,
)
