"""Float files from the stock converters, and what other quantizers make of the same model."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf


@dataclasses.dataclass
class Source:
    model: keras.Model
    samples: dict[str, np.ndarray]
    float_file: Path | None = None

    def one_by_one(self) -> Iterator[dict[str, np.ndarray]]:
        for row in zip(*self.samples.values(), strict=True):
            yield {name: x[None] for name, x in zip(self.samples, row, strict=True)}

    def specs(self) -> list[tf.TensorSpec]:
        return [tf.TensorSpec((1, *x.shape[1:]), x.dtype, n) for n, x in self.samples.items()]

    def function(self) -> Any:
        def infer(*inputs: tf.Tensor) -> tf.Tensor:
            named = dict(zip(self.samples, inputs, strict=True))
            return self.model(named if len(named) > 1 else inputs[0])

        return tf.function(infer, self.specs(), autograph=False)


def converter(source: Source, path: Path, scheme: str = "float") -> None:
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    frozen = convert_variables_to_constants_v2(source.function().get_concrete_function())
    module = tf.Module()
    module.infer = tf.function(lambda *inputs: frozen(*inputs), source.specs())
    function = module.infer.get_concrete_function()
    tool = tf.lite.TFLiteConverter.from_concrete_functions([function], module)
    if scheme != "float":
        tool.optimizations = [tf.lite.Optimize.DEFAULT]
    if scheme in ("int8", "w8a16"):
        tool.representative_dataset = source.one_by_one
    if scheme == "int8" and len(source.samples) == 1:  # Token ids stay as they are.
        tool.inference_input_type = tool.inference_output_type = tf.int8
    if scheme == "w8a16":
        wide = tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8
        tool.target_spec.supported_ops = [wide]
    path.write_bytes(tool.convert())


def tf2onnx_file(source: Source, path: Path) -> None:
    import tf2onnx

    np.product = np.prod  # tf2onnx still uses this name.
    # Otherwise it keeps so many copies of GPT-2's weights that 23 GB are too few.
    model, weights = tf2onnx.convert.from_function(
        source.function(), source.specs(), 18, large_model=True
    )
    for tensor in model.graph.initializer:
        if tensor.external_data:
            tensor.raw_data = weights.name_to_tensor_data[tensor.external_data[0].value]
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    path.write_bytes(model.SerializeToString())


def litert_quantizer(source: Source, path: Path, name: str) -> None:
    from litert_quantizer import quantizer, recipe

    tool = quantizer.Quantizer(str(source.float_file), getattr(recipe, name)())
    data = {"serving_default": list(source.one_by_one())}
    ranges = tool.calibrate(data) if tool.need_calibration else None
    path.write_bytes(tool.quantize(ranges).quantized_model)


def onnx_static(source: Source, path: Path) -> None:
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        get_next = partial(next, source.one_by_one(), None)

    types = quantization.QuantType
    options = {"activation_type": types.QUInt8, "weight_type": types.QInt8, "per_channel": True}
    quantization.quantize_static(source.float_file, path, Reader(), **options)


def onnx_dynamic(source: Source, path: Path) -> None:
    from onnxruntime import quantization

    quantization.quantize_dynamic(source.float_file, path, per_channel=True)


def onnx_blocks(source: Source, path: Path, accuracy_level: int) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    options = {"block_size": 32, "is_symmetric": True, "accuracy_level": accuracy_level}
    tool = MatMulNBitsQuantizer(str(source.float_file), **options)
    tool.process()
    tool.model.save_model_to_file(str(path))


_RECIPES = {
    "int8": "static_wi8_ai8",
    "w8a16": "static_wi8_ai16",
    "dynamic-int8": "dynamic_wi8_afp32",
    "dynamic-int4-g32": "dynamic_wi4b32_afp32",
    "weights-int8": "weight_only_wi8_afp32",
    "weights-int4": "weight_only_wi4_afp32",
}
FLOAT = {"litert": converter, "onnxruntime": tf2onnx_file}
QUANTIZERS = {
    "litert": {
        "converter": {s: partial(converter, scheme=s) for s in ("int8", "w8a16", "dynamic-int8")},
        "litert-quantizer": {s: partial(litert_quantizer, name=n) for s, n in _RECIPES.items()},
    },
    "onnxruntime": {
        "ONNX Runtime": {
            "int8": onnx_static,
            "dynamic-int8": onnx_dynamic,
            "dynamic-int4-g32": partial(onnx_blocks, accuracy_level=4),
            "weights-int4-g32": partial(onnx_blocks, accuracy_level=1),
        }
    },
}
