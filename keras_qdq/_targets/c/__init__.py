"""Plain C with no runtime. keras_qdq supplies the C kernels, so activations may have any width."""

from keras_qdq._formats import IntType
from keras_qdq._targets.c import rules
from keras_qdq._targets.c.kernels import CKernels
from keras_qdq._targets.c.support import CTarget
from keras_qdq._targets.litert import recipes as litert_recipes
from keras_qdq._targets.litert import rules as litert_rules
from keras_qdq._targets.litert.ports import with_integer_ports
from keras_qdq._targets.rules import convolutions, expansions

TARGET = CTarget(
    name="c",
    runtime="plain C",
    format="c",
    backend="c",
    kernels=CKernels(),
    recipes={"function": rules.function, "average_pool": litert_recipes.average_pool},
    rules=(
        rules,
        convolutions.with_channels_last,
        *convolutions.RULES,
        convolutions.transposed_by_phases,
        expansions.expand_missing_op,
        litert_rules.pool_volume_as_images,
        litert_rules.compare_codes,
        litert_rules.look_up_whole_numbers,
    ),
    finish=with_integer_ports,
    has_fixed_shapes=True,
    needs_integers=True,
    has_firmware=True,
    has_float_layers=False,
    input_types=("float32", "int32", "int16", "int8", "uint8", "bool"),
    activation_bits=(2, 3, 4, 5, 6, 7, 8, 16),
    zero_point_bits=(8,),
    widest_kernel=IntType(-128, 127, symmetric=True),
)
