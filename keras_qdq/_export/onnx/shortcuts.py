"""Replaces a chain of nodes with one ONNX operator that gives the same bits in a single pass."""

import dataclasses
from typing import Any

import numpy as np

from keras_qdq._formats import Grid
from keras_qdq._graph import Node, Value


def in_one_operator(writer: Any, node: Node) -> str | None:
    """Writes the chain that ends in `node` as one operator. Returns its output, or None.

    The chain's other nodes are then unused, unless something else reads them.
    """
    x = (*node.inputs, node.output)[0]
    if x.op != "multiply" or x.grid or x.node.attrs.get("clamp"):
        return None
    first, second = x.node.inputs
    if node.op == "sum" and first is second:
        axes, keepdims = np.int64(node.attrs["axes"]), int(node.attrs["keepdims"])
        return writer.emit("ReduceSumSquare", writer.real(first), axes, keepdims=keepdims)
    if node.op == "round" and first.op == "dequantize":  # As `Recorder.steps` writes it.
        (codes,) = first.node.inputs
        is_narrow = not codes.grid.is_wide  # OpenVINO would fail on 16-bit codes with two scales.
        if is_narrow and _is_number(second, np.float32(1) / codes.grid.scale):
            parameters = _in_steps(writer, codes.grid, writer.storage(codes))
            return writer.emit("DequantizeLinear", writer.stored(codes), *parameters)
    is_rounded = node.op == "quantize" and first.op == "round"  # As `from_steps` writes it.
    if is_rounded and _is_number(second, (grid := node.output.grid).scale):
        parameters = _in_steps(writer, grid, writer.storage_of(grid))
        return writer.emit("QuantizeLinear", writer.real(first.node.inputs[0]), *parameters)
    return None


def _is_number(x: Value, number: np.ndarray) -> bool:
    return x.data is not None and not x.rank and not np.ndim(number) and x.data == number


def _in_steps(writer: Any, grid: Grid, storage: int) -> list[str]:
    return writer.parameters(dataclasses.replace(grid, scale=np.ones_like(grid.scale)), storage)
