"""The inputs and outputs of a LiteRT file."""

from pathlib import Path
from typing import Any

import numpy as np

from keras_qdq._export.backend import Options
from keras_qdq._export.litert.flatbuffer import File
from keras_qdq._export.program import Program
from keras_qdq._export.result import Port


def describe(path: Path, program: Program, options: Options) -> dict[str, Any]:
    file = File.read(path)
    return {
        "inputs": ports(file, file.graph.inputs, program.input_names),
        "outputs": ports(file, file.graph.outputs, program.output_names),
        "ops": file.count_ops(),
        "runtime": "LiteRT",
    }


def ports(file: File, numbers: Any, names: list[str] | None = None) -> list[Port]:
    def port(number: int, name: str) -> Port:
        tensor, dtype = file.tensors[number], np.dtype(file.dtype(number)).name
        shape, grid = (
            tuple(None if n < 0 else n for n in file.signature(number)),
            tensor.quantization,
        )
        if grid is None or grid.scale is None:
            return Port(name, shape, dtype)
        return Port(name, shape, dtype, float(grid.scale[0]), int(grid.zeroPoint[0]))

    return list(map(port, numbers, names or map(file.name, numbers)))
