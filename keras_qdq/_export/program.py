"""A model as every format sees it: a function with named inputs and outputs."""

import collections
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._catalog.rows import Range
from keras_qdq._data import input_specs
from keras_qdq._export.deployed import deployed_copy
from keras_qdq._export.origins import path_of
from keras_qdq._export.result import ExportError
from keras_qdq._internals import keras_api
from keras_qdq._targets import target_in_force
from keras_qdq.layers import _links
from keras_qdq.layers._activation_quantizer import steady_ranges
from keras_qdq.layers._control import effective_row, layers_of, target_holders
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._probe import Pending, Probe, probing
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._quantizer import Quantizer


class ResultNames:
    """Numbers the results of each layer, in the order in which a run of the model meets them."""

    def __init__(self) -> None:
        self._seen: collections.Counter[str] = collections.Counter()

    def next_for(self, layer: str) -> str:
        self._seen[layer] += 1
        return f"{layer}:result_{self._seen[layer]}"


class StockProbe(Probe):
    """Writes each bias and ReLU as TensorFlow's own ops, and not as a part of our quantizer."""

    def value(self, x: Pending) -> tf.Tensor:
        y, affine, (low, high) = x
        y = y if affine is None else tf.nn.bias_add(y, affine.offset)
        return y if low < 0 else tf.nn.relu6(y) if high == 6 else tf.nn.relu(y)


class Output(NamedTuple):
    """What is known of one output of a model."""

    layer: str
    step: float | None = None
    num_bits: int | None = None
    is_probability: bool = False

    @staticmethod
    def on(layer: str, source: _links.Source | None, is_probability: bool = False) -> "Output":
        if source is None:
            return Output(layer, is_probability=is_probability)
        step = None if (scale := source.scale()) is None else float(scale)
        return Output(layer, step, source.quantizer.num_bits, is_probability)


class Program:
    """The inference of `model`, as a function from a list of tensors to a list of tensors."""

    def __init__(
        self,
        model: keras.Model,
        sample: Any,
        batch_size: int | None,
        default_batch: int | None = 1,
        will_run: bool = True,
    ) -> None:
        """`default_batch` is for a target with fixed shapes, if nothing else gives the batch."""
        self.original, self.target = model, target_of(model)
        self.model, self.origins = deployed_copy(model, will_run=will_run)
        self.wrappers = layers_of(self.model, Quantized)
        self._owners = {
            _key(quantizer): wrapper.source_path()
            for wrapper in self.wrappers
            for quantizer in (*wrapper.weight_quantizers, *wrapper.output_quantizers)
        }
        self._structure = _input_structure(model, sample)
        self.input_names = _names(self._structure, "input", [x.name for x in _symbols(model)[0]])
        free_batch = default_batch if self.target and self.target.has_fixed_shapes else None
        self.input_specs = [
            tf.TensorSpec((batch_size or x.shape[0] or free_batch, *x.shape[1:]), x.dtype)
            for x in keras.tree.flatten(self._structure)
        ]
        self.output_names: list[str] = []
        self.on_weights: Callable[[int], None] = lambda count: None
        """Hears how many weights each step of a trace has rounded."""
        self.sample_shapes = [] if sample is None else [x.shape for x in keras.tree.flatten(sample)]

    def owner(self, quantizer: Quantizer) -> str:
        """The layer by which users know a quantizer."""
        return self._owners.get(_key(quantizer)) or str(quantizer.name)

    def as_inputs(self, batch: Any) -> list[np.ndarray]:
        pairs = zip(keras.tree.flatten(batch), self.input_specs, strict=True)
        return [np.asarray(x, spec.dtype.as_numpy_dtype) for x, spec in pairs]

    def packed(self, inputs: list[Any]) -> Any:
        return keras.tree.pack_sequence_as(self._structure, inputs)

    def __call__(self, probe: Probe, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        try:
            with probing(probe):
                outputs = self.model(self.packed(inputs), training=False)
        except ExportError as error:
            while isinstance(error.__context__, ExportError):  # Keras wraps it at each layer.
                error = error.__context__
            raise error from None
        self.name_outputs(outputs)
        return list(keras.tree.flatten(outputs))

    def name_outputs(self, structure: Any) -> None:
        layer_names = [keras_api.producer_name(y) for y in _symbols(self.model)[1]]
        self.output_names = _names(structure, "output", layer_names)

    def parts(self, inputs: list[np.ndarray]) -> Iterator[tuple[list[np.ndarray], int]]:
        """A batch in parts of the program's size, the last filled up, each with its real length."""
        total = len(inputs[0])
        size = self.input_specs[0].shape[0] or total
        for start in range(0, total, size):
            rows = np.minimum(np.arange(start, start + size), total - 1)
            yield [x[rows] for x in inputs], min(size, total - start)

    def in_batches(self, run: Callable[..., Any], inputs: list[np.ndarray]) -> list[np.ndarray]:
        results = [[y[:count] for y in run(part)] for part, count in self.parts(inputs)]
        return list(map(np.concatenate, zip(*results, strict=True)))

    def layer_behind(self, y: keras.KerasTensor) -> str:
        call = keras_api.producer(y)
        return path_of(call.operation) if call else keras_api.producer_name(y)

    def outputs(self) -> list[Output]:
        """A subclassed model tells nothing of them, and their number only once it has run."""
        unit = [w for w in self.wrappers if w.plan.row.range is Range.UNIT]
        probabilities = {_key(q) for wrapper in unit for q in wrapper.output_quantizers}

        def describe(y: keras.KerasTensor) -> Output:
            call, source = keras_api.producer(y), _links.source_of(y)
            layer = self.layer_behind(y)
            is_last = call is not None and effective_row(call.operation).range is Range.UNIT
            is_probability = _key(source.quantizer) in probabilities if source else is_last
            return Output.on(layer, source, is_probability)

        known = list(map(describe, _symbols(self.model)[1]))
        return known or [Output(self.model.name)] * len(self.output_names)

    @steady_ranges()
    def check_trained(self) -> None:
        for quantizer in layers_of(self.model, Quantizer):
            layer = self.owner(quantizer)
            if not np.asarray(quantizer.enabled):
                raise ExportError(
                    f"Quantization is switched off in layer {layer!r}. "
                    "Call `keras_qdq.set_quantization(model, True)` first."
                )
            if isinstance(quantizer, FakeQuant) and not (
                quantizer.built and (quantizer.is_bypassed or np.all(quantizer.scale > 0))
            ):
                raise ExportError(
                    f"Layer {layer!r} has no range, because it has seen no data. "
                    "Call `keras_qdq.calibrate(model, data)`, or train the model first. A "
                    "subclassed model trains its ranges only if its `call` takes `training`."
                )
        for layer in self.wrappers:
            norm = layer.norm() if layer.placement.training else None
            if norm is not None and norm.trainable and np.asarray(layer.statistics_live):
                raise ExportError(
                    f"Batch norm {norm.name!r} gets `training=True`, its own or that of an "
                    "earlier call, so it normalizes by each batch, which no device does. Call "
                    "`keras_qdq.freeze_batch_norm(model)` and calibrate, or drop the argument."
                )
            for weight in layer.weights:
                values = np.asarray(tf.convert_to_tensor(weight))  # This makes no copy.
                if not np.isfinite([values.min(initial=0), values.max(initial=0)]).all():
                    raise ExportError(
                        f"Layer {layer.source_path()!r} has NaN or infinite values in its "
                        f"{weight.name}. Go back to a checkpoint from before training diverged."
                    )


def target_of(model: keras.Model) -> Any:
    """Returns the model's `Target`, or None. Raises unless all of its layers have the same."""
    layers = {holder.target_name: holder.name for holder in target_holders(model)}
    if len(layers) > 1:
        listed = ", ".join(f"{name!r} in layer {layer!r}" for name, layer in layers.items())
        raise ExportError(
            f"The layers of model {model.name!r} have different targets: {listed}. "
            "Call `keras_qdq.set_target(model, target)` on the whole model."
        )
    return target_in_force(next(iter(layers), None))


def _key(quantizer: Quantizer) -> int:
    """The same for a quantizer and its copy, which share this variable."""
    return id(quantizer.live)


def _symbols(model: keras.Model) -> tuple[list[keras.KerasTensor], list[keras.KerasTensor]]:
    return getattr(model, "inputs", []), getattr(model, "outputs", [])


def _input_structure(model: keras.Model, sample: Any) -> Any:
    if (specs := input_specs(model)) is not None:
        return specs
    if sample is None:
        raise ExportError(
            f"Model {model.name!r} is subclassed or not built, so it does not know its inputs. "
            "Pass some data as `verify=`."
        )

    def symbol(array: np.ndarray) -> keras.KerasTensor:
        dtype = "float32" if array.dtype.kind == "f" else array.dtype.name
        return keras.KerasTensor((None, *array.shape[1:]), dtype)

    return keras.tree.map_structure(symbol, sample)


def _names(structure: Any, role: str, layer_names: list[str]) -> list[str]:
    """A name for each tensor: its dict key, or else its layer's name, or else a number."""
    names: list[str] = []
    for number, (path, _) in enumerate(keras.tree.flatten_with_path(structure)):
        name = path[0] if len(path) == 1 and isinstance(path[0], str) else None
        name = name or (layer_names[number] if layer_names else None) or f"{role}_{number}"
        names.append(f"{name}_{number}" if name in names else name)
    return names
