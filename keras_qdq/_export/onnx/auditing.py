"""Reading an ONNX file back, to check its numbers and list its float ops.

On paper, every operator of such a file computes in float. What counts is the region of connected
float tensors that it is in. A region stands for an integer kernel if it runs from DequantizeLinear
to QuantizeLinear, and is one step: one product, sum or softmax at most, and elementwise functions.
"""

import collections
from pathlib import Path

import numpy as np
import onnx

from keras_qdq._export.backend import FloatOp
from keras_qdq._export.onnx import operators
from keras_qdq._export.onnx.building import FLOAT_ZERO_SUFFIX, SCALE_SUFFIX, UNSIGNED_OFFSET
from keras_qdq._export.onnx.operators import BARRIER, DEQUANTIZE, QUANTIZE
from keras_qdq._export.result import ExportError
from keras_qdq._export.trained import NamedGrid, Trained, check_grid, check_values

Node = onnx.NodeProto
_FLOAT_TYPES = {onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE}
_COMPUTE_NOTHING = operators.MOVING | {"Cast", "ConstantOfShape"}


def audit(path: Path, trained: Trained) -> list[FloatOp]:
    graph = onnx.shape_inference.infer_shapes(path.read_bytes()).graph
    _check_numbers(graph, trained)
    return _float_ops(graph, _known_at_load(graph))


def _known_at_load(graph: onnx.GraphProto) -> set[str]:
    """The constants, and what a runtime works out from them once."""
    known = {constant.name for constant in graph.initializer}
    for node in graph.node:
        if node.op_type != DEQUANTIZE and known.issuperset(operators.reads(node)):
            known.update(node.output)
    return known


def _float_ops(graph: onnx.GraphProto, constants: set[str]) -> list[FloatOp]:
    ends, bodies = (
        _floats([*graph.input, *graph.output]),
        filter(None, map(_integer_body, graph.node)),
    )
    return [op for body in bodies for op in _float_ops(body, constants)] + [
        FloatOp(node.op_type, node.name)
        for region in _regions(graph)
        if not _is_integer_kernel(region, ends, constants)
        for node in region
        if node.op_type not in _COMPUTE_NOTHING and not _is_barrier(node)
        if not constants.issuperset(node.output)
    ]


def _integer_body(node: Node) -> onnx.GraphProto | None:
    """That of a loop which keeps no floats. Any other loop counts as one float op."""
    body = operators.attributes(node)["body"] if node.op_type == "Scan" else None
    return None if body is None or _floats(body.input) else body


def _check_numbers(graph: onnx.GraphProto, trained: Trained) -> None:
    constants = {constant.name: constant for constant in graph.initializer}
    for name, expected in trained.items():
        check_values(expected, _signed(constants[name]) if name in constants else None)
    grids = {grid.name: grid for grid in trained.values() if isinstance(grid, NamedGrid)}
    unseen = dict(grids)
    for node in (inner for outer in graph.node for inner in operators.nested(outer)):
        if node.op_type not in (QUANTIZE, DEQUANTIZE) or operators.is_dynamic(node):
            continue
        name = node.input[1].removesuffix(SCALE_SUFFIX)
        if name not in grids:
            raise ExportError(
                f"The file has a quantizer, {node.name!r}, that training did not have. Export "
                "again, without quantization ops of your own in the layers."
            )
        check_grid(grids[name], *(_signed(constants[n]) for n in node.input[1:]))
        unseen.pop(name, None)
    for name, grid in unseen.items():  # Those of folded weights.
        scale, zero_point = (constants.get(name + end) for end in (SCALE_SUFFIX, FLOAT_ZERO_SUFFIX))
        scales = _signed(scale) if scale else np.empty(0)
        check_grid(grid, scales, _signed(zero_point) if zero_point else np.zeros(scales.shape))


def _signed(constant: onnx.TensorProto) -> np.ndarray:
    """Its values, and for integers the signed ones that they stand for."""
    values = onnx.numpy_helper.to_array(constant)
    if constant.data_type in _FLOAT_TYPES:
        return values
    return values.astype(np.int32) - (UNSIGNED_OFFSET if values.dtype == np.uint8 else 0)


def _floats(values: list[onnx.ValueInfoProto]) -> set[str]:
    return {value.name for value in values if value.type.tensor_type.elem_type in _FLOAT_TYPES}


def _regions(graph: onnx.GraphProto) -> list[list[Node]]:
    """The nodes that make floats, grouped by the float tensors that they pass each other."""
    floats = _floats([*graph.value_info, *graph.output])
    nodes = [
        node
        for node in graph.node
        if (node.op_type in operators.LOOPING and not _integer_body(node))
        or (node.op_type != DEQUANTIZE and floats.intersection(node.output))
    ]
    producers = {y: number for number, node in enumerate(nodes) for y in node.output}
    parents = list(range(len(nodes)))

    def root(number: int) -> int:
        while parents[number] != number:
            number = parents[number]
        return number

    for number, node in enumerate(nodes):
        for tensor in producers.keys() & operators.reads(node):
            parents[root(producers[tensor])] = number
    regions = collections.defaultdict(list)
    for number, node in enumerate(nodes):
        regions[root(number)].append(node)
    return list(regions.values())


def _is_integer_kernel(region: list[Node], ends: set[str], constants: set[str]) -> bool:
    def is_float(node: Node) -> bool:
        has_float_kernel = node.op_type in operators.PRODUCTS and node.input[1] in constants
        is_open = not ends.isdisjoint([*node.input, *node.output]) or operators.is_dynamic(node)
        return is_open or has_float_kernel or _is_barrier(node) or node.op_type in operators.LOOPING

    steps = sum(node.op_type in operators.COMBINING for node in region)
    return steps <= 1 and not any(map(is_float, region))


def _is_barrier(node: Node) -> bool:
    return node.op_type == BARRIER and len(node.input) == 1
