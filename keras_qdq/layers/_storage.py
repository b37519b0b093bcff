"""The size of a model's weights in an exported file, computed from their shapes alone."""

import math
from typing import Any, NamedTuple

import keras

from keras_qdq._formats import Format
from keras_qdq._internals import keras_api
from keras_qdq._targets import DEFAULT
from keras_qdq._targets.target import Target
from keras_qdq.layers._block import QuantizedBlock
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._linear_step import LinearStep
from keras_qdq.layers._plan import Arithmetic
from keras_qdq.layers._planning import NO_KERNELS
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._steps import OperationStep, Step


class Stored(NamedTuple):
    """A tensor in an exported file."""

    key: Any
    """An identifier that is the same for all layers that share the tensor."""
    size: int
    bits: int = 32
    """The bits that each value takes in the file, which may be more than its format needs."""
    scale_bytes: int = 0

    @property
    def size_bytes(self) -> int:
        return math.ceil(self.size * self.bits / 8) + self.scale_bytes


def packed_bits(step: Step, fmt: Format, shape: Any, target: Target) -> int | None:
    """Returns the bits per weight in the file if several weights share a byte, or else None."""
    product = step.device_product() if isinstance(step, LinearStep) else None
    arithmetic, element = step.plan.arithmetic, fmt.element
    if element.num_bits >= 8:
        return None
    if arithmetic is Arithmetic.INTEGER:
        x = step.outputs[0].format.element if step.outputs else element
        is_packed = target.packs(product, shape, element, x)
    else:
        is_dynamic = arithmetic is Arithmetic.DYNAMIC
        is_packed = element.num_bits <= 4 and target.packs_for_floats(
            product, shape, fmt, is_dynamic
        )
    is_table = isinstance(step, LinearStep) and step.view.is_table  # The embedding reads it too.
    return target.packed_bits(None if is_table else product, shape, fmt) if is_packed else None


def rounded_tensors(wrapper: Quantized) -> list[Stored]:
    """Returns a wrapper's rounded weights, as its target stores them, or else as LiteRT does."""
    step, found = wrapper.step(), []
    for quantizer, variable in zip(step.weights, rounded_variables(wrapper), strict=True):
        fmt, shape = quantizer.format, quantizer.weight_shape
        target = step.target or DEFAULT
        bits = packed_bits(step, fmt, shape, target) or 8 * fmt.element.dtype().itemsize
        scales = math.prod(fmt.scale_shape(shape))
        scale_bytes = target.group_scale_bytes if fmt.group_size else 4
        key = id(variable), getattr(step.layer, "columns", None), fmt.element, scales
        found.append(Stored(repr(key), math.prod(shape), bits, scales * scale_bytes))
    return found


def float_tensors(wrapper: Quantized) -> list[Stored]:
    """Returns a wrapper's remaining weights. Batch norm and LoRA factors are folded away."""
    step = wrapper.step()
    if isinstance(step, LinearStep):
        is_scaling = not step.view.has_kernel()
        has_bias = step.norm is not None or step.view.bias() is not None
        found = [Stored((id(wrapper), "bias"), step.channels)] if has_bias else []
        if is_scaling:
            found.append(Stored(id(wrapper), step.channels, 8 if step.outputs else 32))
        elif not step.weights:
            kernel = step.view.kernel_variable()
            found.append(Stored(id(kernel), math.prod(kernel.shape)))
        return found
    inner = wrapper.inner_wrappers if isinstance(wrapper, QuantizedBlock) else []
    parts = keras_api.with_sublayers(wrapper.layer)
    elsewhere = [
        *rounded_variables(wrapper),
        *(weight for own in inner for weight in own.float_weights()),
        *(factor for part in parts for factor in keras_api.lora_weights(part)[1:]),
    ]
    weights = {id(weight): weight for weight in wrapper.float_weights()}
    keys = weights.keys() - set(map(id, elsewhere))
    return [Stored(key, math.prod(weights[key].shape)) for key in keys]


def stored_bytes(model: keras.Layer) -> int:
    wrappers = layers_of(model, Quantized)
    found = [t for wrapper in wrappers for t in rounded_tensors(wrapper) + float_tensors(wrapper)]
    return sum(tensor.size_bytes for tensor in {t.key: t for t in found}.values())


def rounded_share(model: keras.Layer) -> float:
    """Returns the share of the values in the model's matrices and kernels that is rounded."""
    wrappers = layers_of(model, Quantized)
    rounded = {id(variable) for wrapper in wrappers for variable in rounded_variables(wrapper)}
    for block in layers_of(model, QuantizedBlock):
        for inner, wrapper in zip(block.inner, block.inner_wrappers, strict=True):
            rounded -= set(map(id, rounded_variables(wrapper) if inner.is_also_read else ()))
    layers = keras_api.with_sublayers(model)
    factors = {id(factor) for layer in layers for factor in keras_api.lora_weights(layer)[1:]}
    matrices = {
        id(weight): math.prod(weight.shape)
        for layer in layers
        if not hasattr(layer, "bounds")
        for weight in keras_api.own_weights(layer)
        if len(weight.shape) > 1 and weight.name not in NO_KERNELS and id(weight) not in factors
    }
    total = sum(matrices.values())
    return sum(matrices[key] for key in matrices.keys() & rounded) / total if total else 1.0


def rounded_variables(wrapper: Quantized) -> list[keras.Variable]:
    if isinstance(step := wrapper.step(), OperationStep):
        return [slot.variable for _, slot in step.slots()]
    return [step.view.kernel_variable() for _ in step.weights]
