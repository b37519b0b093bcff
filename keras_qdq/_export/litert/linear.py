"""Writing a convolution or a dense layer with its integer kernel, bias and ReLU."""

import dataclasses

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_qdq._export.litert.building import LiteRTBuilder
from keras_qdq._export.litert.flatbuffer import FUSED_ACTIVATIONS, TYPES
from keras_qdq._export.marking import Product
from keras_qdq._export.result import ExportError
from keras_qdq._export.trained import NamedGrid, in_file_layout, refuse
from keras_qdq._formats import Format, Grid, QuantizedTensor
from keras_qdq._targets.litert import LiteRTTarget
from keras_qdq.layers._plan import Arithmetic

_KERNEL_INPUT = 1


def write_linear(
    builder: LiteRTBuilder,
    target: LiteRTTarget,
    op: schema.OperatorT,
    marker: Product,
    output: NamedGrid | None,
) -> None:
    """Writes `op` as an integer kernel if both of its ends have grids, and else in float."""
    file, kind, bias = builder.file, builder.file.kind(op), marker.bias_or_zeros()
    versions = target.linear[kind]
    channel_axis = 3 if kind == "DEPTHWISE_CONV_2D" else 0
    data_input = 2 if kind == "TRANSPOSE_CONV" else 0
    element, lowest = marker.kernel.grid.element, int(marker.kernel.codes.min())
    refuse(marker.step.path, target.objection_to_kernel(element, lowest))
    steps = np.moveaxis(marker.kernel.steps(), -1, channel_axis)
    converted = file.floats(op.inputs[_KERNEL_INPUT])
    kernel = in_file_layout(marker.kernel, steps, channel_axis, converted)

    data, grid, arithmetic = op.inputs[data_input], kernel.grid, marker.step.plan.arithmetic
    source, version, outputs = builder.grid(data), file.version(op), list(op.outputs)
    is_integer = arithmetic is Arithmetic.INTEGER and source is not None and output is not None
    is_dynamic = marker.step.dynamic is not None and versions.dynamic is not None
    packed = marker.is_packed
    keeps_one_scale = target.is_microcontroller and kind == "FULLY_CONNECTED"
    if (is_dynamic or packed) and not (grid.format.per_channel or keeps_one_scale):
        repeated = Grid.of(Format(grid.element, channel_axis), np.full(bias.shape, grid.scale))
        grid = NamedGrid.label(repeated, grid.name, grid.layer)
    written = _within_reach(target, grid, source, output) if is_integer else grid
    weights = builder.new_constant(QuantizedTensor(kernel.codes, written), packed=packed)

    inputs = [builder.current(tensor) for tensor in op.inputs[: max(data_input, _KERNEL_INPUT) + 1]]
    if is_integer:
        assert source is not None and output is not None
        if source.dtype != output.dtype:
            raise ExportError(
                f"Layer {marker.step.path!r} reads {source.element.num_bits}-bit activations and "
                f"writes {output.element.num_bits}-bit ones. Put a FakeQuant of the output's "
                "width before it."
            )
        dtype = np.int32 if source.dtype == np.int8 or marker.has_narrow_sums else np.int64
        codes, bias_grid = _integer_bias(target, bias, source, grid, written)
        inputs.append(builder.new_constant(QuantizedTensor(codes.astype(dtype), bias_grid)))
        outputs = [builder.new_activation(op.outputs[0], output)]
        builder.replace(op.outputs[0], outputs[0])
        needed = versions.int4 if packed else versions.integer.of(output)
        if marker.has_narrow_sums:
            needed, op.builtinOptions.quantizedBiasType = versions.narrow_sums, TYPES[dtype]
        if grid.format.per_channel and not target.is_microcontroller:
            version = max(version, versions.per_channel)
    else:
        inputs[data_input] = builder.as_float(data)
        inputs.append(builder.new_bias(marker.step.path, bias))
        weights = weights if is_dynamic else builder.as_float(weights)
        needed = versions.dynamic if is_dynamic else 4 * (kind == "TRANSPOSE_CONV")
    inputs[_KERNEL_INPUT] = weights
    has_groups = bool(is_dynamic and grid.format.group_size)
    needed = versions.in_groups if has_groups else needed
    options = op.builtinOptions
    if kind == "FULLY_CONNECTED":
        options.asymmetricQuantizeInputs = is_dynamic
    relu = marker.step.plan.relu
    is_apart = is_integer and target.is_microcontroller and kind == "TRANSPOSE_CONV"
    if relu and has_groups:  # Without XNNPACK, LiteRT before 2.2 would ignore a fused one.
        sums = file.add_reshaped(outputs[0], file.signature(outputs[0]))
        builder.emit(kind, max(version, needed or 1), inputs, [sums], options)
        builder.emit(relu.upper(), 1, [sums], outputs)
        return
    if relu and not is_apart:  # CMSIS-NN would ignore it there.
        options.fusedActivationFunction = FUSED_ACTIVATIONS[relu]
    builder.emit(kind, max(version, needed or 1), inputs, outputs, options)
    if relu and is_apart and output and not output.lies_within(marker.step.plan.clamp):
        builder.replace(op.outputs[0], clamped := builder.new_activation(op.outputs[0], output))
        builder.emit(
            relu.upper(), target.computing[relu.upper()].of(output) or 1, outputs, [clamped]
        )


def _within_reach(
    target: LiteRTTarget, kernel: NamedGrid, source: Grid | None, output: Grid | None
) -> NamedGrid:
    """`kernel` with no scale that the target would refuse.

    At such a scale every sum but 0 saturates the 8-bit output, so a lower one changes nothing.
    """
    if source is None or output is None or output.element.num_bits > 8:
        return kernel
    largest = np.float32(target.largest_rescaling * output.scale / source.scale)
    return dataclasses.replace(kernel, scale=np.asarray(np.minimum(kernel.scale, largest)))


def _integer_bias(
    target: LiteRTTarget, bias: np.ndarray, source: Grid, kernel: NamedGrid, written: Grid
) -> tuple[np.ndarray, NamedGrid]:
    """The codes that training had, on the scale of the kernel as it is `written`."""
    trained = target.bias_grid(source, kernel)
    if not trained.holds(bias):
        raise ExportError(
            f"The bias of layer {kernel.layer!r} does not fit 32 bits, because the layer could not "
            "see its input's quantizer in training. Put both in one Functional or Sequential model."
        )
    grid = NamedGrid.label(target.bias_grid(source, written), f"{kernel.name}/bias", kernel.layer)
    return trained.quantize(bias).codes, grid
