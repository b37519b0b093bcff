"""Each op and dtype that a support table lists does run in the real runtime."""

import types

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from keras_qdq._export.litert.writing import ModelWriter
from keras_qdq._export.micro.running import MicroInterpreter
from keras_qdq._formats import Format, Grid, IntType
from keras_qdq._graph import OPS, Builder, Graph, Kind, Node, Origin, Type, graph_input
from keras_qdq._targets import get_target
from keras_qdq._targets.litert.support import TYPES, built_in_op

SHAPE = (1, 2, 2, 4)
DTYPES = ["float32", "int8", "int16", "int32", "int64", "bool", "uint8"]
WINDOW = {"window": (2, 2), "strides": (1, 1), "padding": "same"}
WIDTHS = [(0, 0), (1, 1), (1, 1), (0, 0)]
# The tests of whole layers cover these, since they need weights, fixed grids or other graphs.
ELSEWHERE = """QUANTIZE DEQUANTIZE EMBEDDING_LOOKUP FULLY_CONNECTED CONV_2D CONV_3D
    DEPTHWISE_CONV_2D TRANSPOSE_CONV CONV_3D_TRANSPOSE WHILE SOFTMAX LOGISTIC TANH"""


def uses_of_each_op(b, x, mask):
    """Yields one result for each built-in op, whether or not it takes the dtype of `x`."""
    own = {"grid": x.grid}
    yield from (b.cast(x, dtype=dtype) for dtype in ("float32", "int32") if dtype != x.dtype)
    yield b.reshape(x, [4, 4])
    yield b.expand_dims(x, axis=1)
    yield b.squeeze(x, axes=(0,))
    yield b.transpose(x, axes=(0, 3, 1, 2))
    yield b.concatenate(x, x, axis=1)
    yield b.stack(x, x, axis=1)
    yield from (b.split(x, axis=3, sizes=sizes)[0] for sizes in ((2, 2), (1, 3)))
    yield b.unstack(x, axis=1)[0]
    yield b.index(x, 3, slice(0, 4, 2))
    yield b.crop(x, [0, 0, 0, 1], [1, 2, 2, 2])
    yield b.update(x, x, [0, 0, 0, 0])
    yield from (b.pad(x, WIDTHS, fill) for fill in (0, 1))
    yield b.reflect(x, WIDTHS)
    yield b.tile(x, [1, 2, 1, 1])
    yield b.broadcast(x, [2, 2, 2, 4])
    yield b.reverse(x, axis=1)
    yield b.gather(x, [1, 0], axis=1)
    yield from (b.op(op, x, size=2) for op in ("depth_to_space", "space_to_depth"))
    yield b.resize_nearest(x, [4, 4], half_pixel=True)
    yield b.resize_bilinear(x, [4, 4], half_pixel=True, **own)
    yield b.select(mask, x, x)
    yield from (b.clamp(x, clamp=(0.0, high)) for high in (6.0, np.inf))
    yield b.max_pool(x, **WINDOW)
    yield b.average_pool(x, **WINDOW, **own)
    yield b.matmul(x, x, transpose_b=True, **own)
    yield b.gelu(x, approximate=False, **own)
    yield b.leaky_relu(x, slope=0.5, **own)
    yield b.top_k(x, k=2)[0]
    yield b.cumsum(x, axis=1)
    yield b.range(0, b.reduce_max(x, axes=(0, 1, 2, 3), keepdims=False), 1)
    yield Node("shape", (x,), (Type("int32", (4,)),), {}, b.origin).output  # It is not folded.
    yield from (b.op(op, x, axes=(3,)) for op in ("arg_max", "arg_min"))
    for op in ("reduce_max", "reduce_min", "mean", "sum", "prod", "any", "all"):
        yield b.op(op, x, axes=(1, 2), keepdims=False, **own)
    for op in """maximum minimum add subtract multiply divide floor_divide modulo power
        squared_difference logical_and logical_or""".split():  # noqa: SIM905
        yield b.op(op, x, x, **own)
    for op in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"):
        yield b.op(op, x, x)
    for op in """hard_silu elu abs negative sign round floor ceil exp log sqrt rsqrt square sin cos
        log_softmax logical_not""".split():  # noqa: SIM905
        yield b.op(op, x, **own)


def listed_uses(target, dtype):
    bits = {"int8": 8, "int16": 16}.get(dtype)
    grid = bits and Grid.of(Format(IntType.of_width(bits)), 0.125)
    inputs = [graph_input(Type(dtype, SHAPE, grid)), graph_input(Type("bool", SHAPE))]
    uses = uses_of_each_op(Builder(Origin("layer")), *inputs)
    uses = [y for y in uses if not (grid and OPS[y.op].kind is Kind.PLAIN)]
    return inputs, [y for y in uses if not target.lacks(y.node)]


def run(target, graph, path):
    writer = ModelWriter(types.SimpleNamespace(target=target))
    writer.add_signature("serving_default", graph, [], [])
    writer.save(path)
    ones = [np.ones(x.shape, x.dtype) for x in graph.inputs]
    if target.has_firmware:
        return MicroInterpreter(path.read_bytes()).run(ones)
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    for details, x in zip(interpreter.get_input_details(), ones, strict=True):
        interpreter.set_tensor(details["index"], x)
    interpreter.invoke()
    return [interpreter.get_tensor(y["index"]) for y in interpreter.get_output_details()]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["litert", "micro"])
def test_the_runtime_runs_what_its_table_lists(name, dtype, tmp_path):
    inputs, outputs = listed_uses(target := get_target(name), dtype)
    listed = {op for op, dtypes in target.types.items() if dtype in dtypes}
    assert listed - {built_in_op(y.node) for y in outputs} <= set(ELSEWHERE.split())
    results = run(target, Graph(inputs, outputs), tmp_path / "m.tflite")
    for result, y in zip(results, outputs, strict=True):
        assert y.op == "range" or (result.dtype, result.size) == (y.dtype, np.prod(y.shape))


def test_tflite_micro_has_a_part_of_litert_s_ops():
    assert set(get_target("micro").types) < set(TYPES)
