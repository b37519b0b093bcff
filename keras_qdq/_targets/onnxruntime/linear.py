"""The rules for linear ops and their weights in an ONNX file."""

import numpy as np

from keras_qdq._formats import IntType
from keras_qdq._graph import Builder, Kind, Node, Value, constant, ops_of, rule
from keras_qdq._targets.floats import product_ratio
from keras_qdq._targets.lowering import in_float
from keras_qdq._targets.onnxruntime.kernels import UNSIGNED_OFFSET
from keras_qdq._targets.recipes import Recorder
from keras_qdq._targets.rules import convolutions
from keras_qdq.ops._products import FLOAT32_WHOLE_NUMBERS

_LINEAR = ops_of(Kind.LINEAR)


@rule("dense")
def dense_on_matrices(b: Builder, node: Node) -> Value | None:
    """Flattens a dense layer's input to a matrix. Only Gemm takes a bias, and it needs matrices."""
    x, kernel, bias = node.inputs
    if x.rank == 2:
        return None
    y = b.redo(node, b.reshape(x, [-1, x.shape[-1]]), kernel, bias)
    return b.reshape(y, b.vector(*b.sizes(x)[:-1], *bias.shape))


# This shared rule applies at this point in the order.
fill_last_group = convolutions.fill_last_group


@rule("dense")
def round_input_in_float(b: Builder, node: Node) -> Value | None:
    """Rounds each row or group of a dynamic input to its range, if no runtime kernel does that."""
    (x, kernel, bias), fmt = node.inputs, node.attrs.get("dynamic")
    if fmt is None or _has_dynamic_kernel(node):
        return None
    element, row = fmt.element, {"axes": (1,), "keepdims": True}
    rows = b.reshape(x, [-1, fmt.group_size or x.shape[-1]])
    low, high = b.minimum(b.reduce_min(rows, **row), 0.0), b.maximum(b.reduce_max(rows, **row), 0.0)
    if element.symmetric:  # The formulas are those of `ops/_bounds.py`.
        scale = b.maximum(b.divide(low, element.quant_min), b.divide(high, element.quant_max))
    else:
        scale = b.divide(b.subtract(high, low), element.quant_max - element.quant_min)
    scale = b.maximum(scale, np.finfo(np.float32).tiny)
    zero = 0 if element.symmetric else b.round(b.subtract(element.quant_min, b.divide(low, scale)))
    codes = b.add(b.round(b.divide(rows, scale)), zero)
    steps = b.subtract(b.minimum(b.maximum(codes, element.quant_min), element.quant_max), zero)
    x = b.reshape(b.multiply(steps, scale), [-1, x.shape[-1]])
    return b.redo(node, x, kernel, bias, dynamic=None)


def _has_dynamic_kernel(node: Node) -> bool:
    kernel, fmt = node.inputs[1], node.attrs["dynamic"]
    if fmt.group_size:  # The runtime fuses no product whose weights another product reads too.
        return not node.attrs.get("is_shared")
    weights = kernel.grid.element
    is_plain = weights.symmetric and weights.num_bits <= 8 and not kernel.is_grouped
    fits_32_bits = (kernel.shape[1] or 0) * 255 * 128 < 2**31
    return fmt.element == IntType.of_width(8) and is_plain and fits_32_bits


@rule(*_LINEAR)
def round_bias(b: Builder, node: Node) -> Value | list[Value] | None:
    """Rounds the bias to integers, or computes the op in float if no integer kernel fits.

    The integer kernels take one weight zero point for all channels, and a bias of 32 bits.
    """
    x, kernel, bias = node.inputs
    if not node.grid or bias.grid:
        return None
    fits = b.target.bias_grid(x.grid, kernel.grid).holds(bias.data)
    if not fits or np.unique(kernel.grid.zero_point).size > 1:
        return in_float(b, node)
    if not b.target.has_integer_bias:
        return None
    return b.redo(node, x, kernel, convolutions.integer_bias(b, node))


@rule(*_LINEAR, "add", "subtract", "multiply")
def _clamp_behind_codes(b: Builder, node: Node) -> Value | None:
    """Moves the ReLU of an integer op into a separate node, since the runtime fuses no ReLU.

    Most often the output's range already clips as the ReLU would.
    """
    return convolutions.clamp_apart(b, node) if node.grid else None


@rule("multiply")
def _multiply_in_single_steps(b: Builder, node: Node) -> Value | None:
    """Writes a product as separate float ops, if QLinearMul's result would depend on the CPU.

    QLinearMul scales a product and adds the zero point. On ARM, GCC fuses that multiplication and
    addition, which changes some result for a few scales in a hundred.
    """
    if not node.grid or any(x.grid.is_blank for x in (*node.inputs, node.output)):
        return None
    first, second = (x.grid.scale for x in node.inputs)
    factor = float(product_ratio(first, second, node.grid.scale))
    zero = int(node.grid.zero_point) + UNSIGNED_OFFSET
    steps = (np.arange(-128, 128) - x.grid.zero_point for x in node.inputs)
    scaled = np.multiply.outer(*steps) * factor
    fused, apart = (
        np.rint(np.float32(y + zero)).clip(0, 255) for y in (scaled, np.float32(scaled))
    )
    if np.array_equal(fused, apart):
        return None
    r = Recorder(b.exactly().origin, b.finish, b.readers, b.target)
    # The rounding keeps optimizers from moving the factor into an operand.
    products = r.round(r.multiply(*map(r.steps, node.inputs)))
    codes = r.round(r.add(r.multiply(products, factor), zero))
    return r.from_steps(r.subtract(codes, zero), node.grid)


@rule("einsum")
def _sum_squares_in_float(b: Builder, node: Node) -> Value | None:
    """Computes a layer norm's sum of squares on whole numbers in float.

    QLinearMatMul would take the rows one at a time, which is ten times as slow.
    """
    x, other = node.inputs
    is_square = other.op in ("reshape", "expand_dims") and other.node.inputs[0] is x
    if not (node.grid and is_square and node.attrs["equation"] == "...i,...ji->...j"):
        return None
    if node.grid.is_wide or x.grid.is_blank or node.grid.is_blank or other.shape[-2] != 1:
        return None
    r = Recorder(b.exactly().origin, b.finish, b.readers, b.target)
    reach = max(abs(end - int(x.grid.zero_point)) for end in (-128, 127))
    fits = reach**2 * (x.shape[-1] or np.inf) <= FLOAT32_WHOLE_NUMBERS
    steps = r.steps(x) if fits else r.cast(r.steps(x), dtype="float64")
    sums = r.sum(r.multiply(steps, steps), axes=(x.rank - 1,), keepdims=True)
    factor = float(product_ratio(x.grid.scale, x.grid.scale, node.grid.scale))
    return r.from_steps(r.multiply(r.cast(sums, dtype="float32"), factor), node.grid)


def fold_weight(b: Builder, codes: Value, ids: Value | None = None) -> Value:
    """Returns `(codes - zero_point) * scale`, which the runtime works out as it loads the file.

    With a DequantizeLinear, it would convert the weights on every run. With `ids`, only those
    rows become floats, so that a table stays small in memory too.
    """
    b, grid, size = b.exactly(), codes.grid, codes.grid.format.group_size

    def spread(values: np.ndarray, role: str) -> Value:
        shape = [*values.shape, 1] if size else grid.format.broadcast_shape(codes.rank)
        whole = constant(values.reshape(shape).astype(np.float32), role=role)
        return b.gather(whole, ids, axis=0) if ids and whole.rank == codes.rank else whole

    steps = b.gather(b.cast(codes, dtype=codes.dtype), ids, axis=0) if ids else codes
    steps = b.cast(steps, dtype="float32")
    steps = b.reshape(steps, [*grid.scale.shape, size]) if size else steps
    if grid.zero_point.any():
        steps = b.subtract(steps, spread(grid.zero_point, "zero_point"))
    real = b.multiply(steps, spread(grid.scale, "scale"))
    return b.reshape(real, codes.shape) if size else real


@rule("float_rows")
def look_up_rows(b: Builder, node: Node) -> Value:
    return fold_weight(b, *node.inputs)


dequantize_kernel = convolutions.dequantize_kernel
OWN_RULES = (
    convolutions.transposed_by_phases,
    _clamp_behind_codes,
    _multiply_in_single_steps,
    _sum_squares_in_float,
)
"""The rules for ONNX Runtime alone, which TensorRT does not use."""
