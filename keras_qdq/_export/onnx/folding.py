"""Integer weights of float layers, in a form that a runtime works out as it loads the file.

Behind a DequantizeLinear they are converted on every run, in case an integer kernel wants them.
"""

from onnx import TensorProto

from keras_qdq._export.onnx.building import OnnxBuilder
from keras_qdq._export.trained import Constant


def folded_weight(builder: OnnxBuilder, weight: Constant) -> str:
    """`(codes - zero_point) * scale`. Any groups are whole, and lie along the second axis."""
    grid, shape = weight.grid, weight.codes.shape
    codes, group_size = builder.codes(weight), grid.format.group_size
    if not group_size:
        return _real(builder, weight, codes, grid.format.broadcast_shape(len(shape)))
    groups = builder.reshape(grid.name, codes, [*grid.scale.shape, group_size])
    return builder.reshape(grid.name, _real(builder, weight, groups, [*grid.scale.shape, 1]), shape)


def looked_up_rows(builder: OnnxBuilder, table: Constant, ids: str) -> str:
    """Only these become floats, so the table stays small in memory too."""
    grid, rank = table.grid, table.codes.ndim
    rows = builder.emit("Gather", grid.name, [builder.codes(table), ids])
    shape = grid.format.broadcast_shape(rank)
    return _real(builder, table, rows, shape, ids if len(shape) == rank else None)


def _real(
    builder: OnnxBuilder, weight: Constant, codes: str, shape: list[int], ids: str | None = None
) -> str:
    """`shape` is that in which the scales broadcast. `ids` picks some of them."""
    grid = weight.grid

    def spread(values: str) -> str:
        values = builder.reshape(grid.name, values, shape)
        return builder.emit("Gather", grid.name, [values, ids]) if ids else values

    scale, *zero_point = map(spread, builder.float_parameters(grid))
    steps = builder.emit("Cast", grid.name, [codes], to=TensorProto.FLOAT)
    steps = builder.emit("Sub", grid.name, [steps, *zero_point]) if zero_point else steps
    return builder.emit("Mul", grid.name, [steps, scale])
