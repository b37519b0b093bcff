"""Writing a convolution or a dense layer with its integer kernel, bias and ReLU."""

import dataclasses

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_qdq._export.litert import kernels
from keras_qdq._export.litert.tensors import Tensors
from keras_qdq._export.marking import Kernel
from keras_qdq._export.result import ExportError
from keras_qdq._export.trained import Grid, check_channels
from keras_qdq.layers._fake_quant import NO_CLAMP
from keras_qdq.ops._layer_ops import IntType


def write_linear(
    tensors: Tensors, op: schema.OperatorT, marker: Kernel, output: Grid | None
) -> None:
    """Writes `op` as an integer kernel if both of its ends have grids, and else in float."""
    file, grid = tensors.file, marker.grid
    kind = file.kind(op)
    layout = kernels.LINEAR[kind]
    if grid.num_bits > 8 or not grid.format.symmetric:
        raise ExportError(
            f"Layer {marker.layer!r} has {grid.num_bits}-bit weights"
            f"{'' if grid.format.symmetric else ' with a zero point'}, which LiteRT does not "
            "have. Use symmetric weights of at most 8 bits, or export with format='saved_model'."
        )
    data, kernel = op.inputs[layout.data_input], file.floats(op.inputs[kernels.KERNEL_INPUT])
    assert kernel is not None
    integers = grid.integers(kernel, layout.channel_axis)
    check_channels(grid, integers, layout.channel_axis)
    if integers.min() == np.iinfo(np.int8).min:
        raise ExportError(
            f"Layer {marker.layer!r} has weights of -128, and LiteRT's kernels take only -127 to "
            "127. Quantize with QuantSpec(8, symmetric=True, narrow_range=True), as the scheme "
            "'int8' does, and carry the training over with `keras_qdq.copy_weights`."
        )
    bias = marker.bias
    bias = np.zeros(kernel.shape[layout.channel_axis], np.float32) if bias is None else bias
    source, version, outputs = tensors.grid(data), file.version(op), list(op.outputs)
    is_integer = marker.mode == "integer" and source is not None and output is not None
    is_dynamic = marker.mode == "dynamic" and layout.dynamic_version is not None
    # In float the kernel is dequantized first, and that op reads any 4-bit tensor.
    reads_int4 = layout.int4_version and output and output.dtype == np.int8
    packed = grid.num_bits <= 4 and not is_dynamic and bool(reads_int4 or not is_integer)
    if (is_dynamic or packed) and not grid.scale.ndim:  # Those kernels want a scale per channel.
        scale, zeros = np.full(bias.shape, grid.scale), np.zeros(bias.shape, np.int64)
        grid = dataclasses.replace(grid, scale=scale, zero_point=zeros)
    written = _within_reach(grid, source, output) if is_integer else grid
    weights = tensors.new_constant(integers, written, layout.channel_axis, packed=packed)

    inputs = [tensors.current(tensor) for tensor in op.inputs[: layout.bias_input]]
    if is_integer:
        assert source is not None and output is not None
        if source.dtype != output.dtype:
            raise ExportError(
                f"Layer {marker.layer!r} reads {source.num_bits}-bit activations and writes "
                f"{output.num_bits}-bit ones. Put a FakeQuant of the output's width before it."
            )
        inputs.append(_integer_bias(tensors, bias, source, grid, written))
        outputs = [tensors.new_activation(op.outputs[0], output)]
        tensors.replace(op.outputs[0], outputs[0])
        needed = layout.int4_version if packed else layout.versions.of(output)
    else:
        inputs[layout.data_input] = tensors.as_float(data)
        inputs.append(tensors.new_bias(marker.layer, bias))
        weights = weights if is_dynamic else tensors.as_float(weights)
        needed = layout.dynamic_version if is_dynamic else 4 * (kind == "TRANSPOSE_CONV")
    inputs[kernels.KERNEL_INPUT] = weights
    options = op.builtinOptions
    if kind == "FULLY_CONNECTED":
        options.asymmetricQuantizeInputs = is_dynamic
    if marker.clamp != NO_CLAMP:
        options.fusedActivationFunction = kernels.FUSED_ACTIVATIONS[marker.clamp]
    tensors.emit(kind, max(version, needed or 1), inputs, outputs, options)


def _within_reach(kernel: Grid, source: Grid | None, output: Grid | None) -> Grid:
    """`kernel` with no scale that XNNPACK would refuse.

    At such a scale every sum but 0 saturates the 8-bit output, so a lower one changes nothing.
    """
    if source is None or output is None or output.num_bits > 8:
        return kernel
    largest = np.float32(kernels.LARGEST_RESCALING * output.scale / source.scale)
    return dataclasses.replace(kernel, scale=np.asarray(np.minimum(kernel.scale, largest)))


def _integer_bias(
    tensors: Tensors, bias: np.ndarray, source: Grid, kernel: Grid, written: Grid
) -> int:
    fmt = IntType(-(2**31) + 1, 2**31 - 1, symmetric=True)
    scale = np.asarray(source.scale * written.scale)
    grid = Grid(f"{kernel.name}/bias", kernel.layer, fmt, scale, kernel.zero_point)
    integers = np.rint(bias.astype(np.float64) / (source.scale * kernel.scale))
    if np.abs(integers).max() > fmt.quant_max:
        raise ExportError(
            f"The bias of layer {kernel.layer!r} does not fit 32 bits, because the layer could not "
            "see its input's quantizer in training. Put both in one Functional or Sequential model."
        )
    return tensors.new_constant(
        integers.astype(np.int32 if source.dtype == np.int8 else np.int64), grid
    )
