"""A model as every format sees it: named inputs and outputs, and the layers' trained grids."""

import collections
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._catalog.rows import Range
from keras_qdq._data import input_specs
from keras_qdq._export.deployed import bare_operations, deployed_copy
from keras_qdq._export.loops import SpareEnds
from keras_qdq._export.result import ExportError
from keras_qdq._export.trained import Constant, Floats, NamedGrid
from keras_qdq._formats import Grid, QuantizedTensor
from keras_qdq._internals import keras_api
from keras_qdq._schemes import stored_activations
from keras_qdq._targets import target_in_force
from keras_qdq._targets.target import Target
from keras_qdq.layers import _links
from keras_qdq.layers._activation_quantizer import steady_ranges
from keras_qdq.layers._block import QuantizedBlock
from keras_qdq.layers._control import effective_row, layers_of, target_holders
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._plan import Arithmetic
from keras_qdq.layers._probe import (
    ActivationQuantizer,
    LinearStep,
    Probe,
    WeightQuantizer,
    WeightSlot,
    probing,
)
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._quantizer import Quantizer
from keras_qdq.layers._recurrence import Recurrence
from keras_qdq.ops._library import stock_graphs


class GridNamer:
    """Reads grids in the order in which a trace meets them, and names them."""

    def __init__(self, program: "Program") -> None:
        self._program = program
        self._seen: collections.Counter[str] = collections.Counter()
        self.is_in_loop = False
        """There no runtime shows a tensor, so none gets a name that `verify` looks for."""

    def activation(self, quantizer: ActivationQuantizer, role: str = "output") -> NamedGrid:
        with tf.init_scope():
            grid = Grid.of(quantizer.format, *quantizer.scale_and_zero_point())
        layer = self._program.owner(quantizer)
        return NamedGrid.label(grid, self._name(layer, role), layer)

    def source(self, source: _links.Source, layer: str, role: str) -> NamedGrid:
        with tf.init_scope():
            grid = Grid.of(source.format, *source.scale_and_zero_point())
        return NamedGrid.label(grid, self._name(layer, role), layer)

    def weight(self, quantizer: WeightQuantizer, slot: WeightSlot) -> Constant:
        with tf.init_scope():
            weight = quantizer.deployed(slot.value())
        return self.constant(weight, self._program.owner(quantizer), "weight")

    def constant(self, tensor: QuantizedTensor, layer: str, role: str) -> Constant:
        self._program.on_weights(tensor.codes.size)
        grid = NamedGrid.label(tensor.grid, self._name(layer, role), layer)
        return QuantizedTensor(tensor.codes, grid)

    def result(self, step: LinearStep) -> Floats | None:
        """That of a product with a rounded kernel, if it has no grid."""
        if step.plan.arithmetic is Arithmetic.INTEGER or not step.weights:
            return None
        return Floats(self._name(step.path, "result"), step.path)

    def _name(self, layer: str, role: str) -> str:
        name = f"{layer}:{'step_' * self.is_in_loop}{role}"
        self._seen[name] += 1
        return f"{name}_{self._seen[name] - 1}" if self._seen[name] > 1 else name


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
        self, model: keras.Model, sample: Any, batch_size: int | None, default_batch: int | None = 1
    ) -> None:
        """`default_batch` is for a microcontroller, if neither `batch_size` nor the model says."""
        self.original, self.target = model, target_of(model)
        is_microcontroller = bool(self.target and self.target.is_microcontroller)
        self.model = deployed_copy(model, for_microcontroller=is_microcontroller)
        self.wrappers = layers_of(self.model, Quantized)
        self._owners = {
            _key(quantizer): wrapper.source_path()
            for wrapper in self.wrappers
            for quantizer in (*wrapper.weight_quantizers, *wrapper.output_quantizers)
        }
        self._structure = _input_structure(model, sample)
        self.input_names = _names(self._structure, "input", [x.name for x in _symbols(model)[0]])
        free_batch = default_batch if is_microcontroller else None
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

    def trace(
        self, probe: Probe, spare: SpareEnds, finish: Callable[[tf.Tensor], tf.Tensor] = tf.identity
    ) -> tf.types.experimental.ConcreteFunction:
        """A graph of stock ops. `finish` is applied to each output.

        Its inputs and its outputs are the program's, and then those that `probe` adds to `spare`.
        """

        def infer(*inputs: tf.Tensor) -> list[tf.Tensor]:
            return [finish(y) for y in [*self(probe, list(inputs)), *spare.outputs]]

        for layer in layers_of(self.model, keras.Layer):
            if hasattr(layer, "lookup_table"):
                raise ExportError(
                    f"Layer {layer.name!r} has a lookup table, which only a SavedModel can hold. "
                    "Look the values up before the model, or export with format='saved_model'."
                )
        with stock_graphs():
            if layers_of(self.model, Recurrence):
                wrapped = tf.compat.v1.wrap_function(infer, self.input_specs)
                own = wrapped.inputs[: len(self.input_specs)]
                function = wrapped.prune([*own, *spare.inputs], wrapped.outputs)
            else:
                traced = tf.function(infer, autograph=False)
                function = wrapped = traced.get_concrete_function(*self.input_specs)
        if (update := _state_update(wrapped)) is not None:
            raise ExportError(
                f"{self.subject(update.name)} keeps state from one call to the next, which the "
                "file would not: it updates a weight, or draws random numbers in inference. Make "
                "the state an input and an output, or drop any `training=True` at or before the "
                "layer, or export with format='saved_model'."
            )
        return function

    def outputs(self) -> list[Output]:
        """A subclassed model tells nothing of them, and their number only once it has run."""
        unit = [w for w in self.wrappers if w.plan.row.range is Range.UNIT]
        probabilities = {_key(q) for wrapper in unit for q in wrapper.output_quantizers}

        def describe(y: keras.KerasTensor) -> Output:
            call, source = keras_api.producer(y), _links.source_of(y)
            layer = self.blame(keras_api.producer_name(y))[0]
            is_last = call is not None and effective_row(call.operation).range is Range.UNIT
            is_probability = _key(source.quantizer) in probabilities if source else is_last
            return Output.on(layer, source, is_probability)

        known = list(map(describe, _symbols(self.model)[1]))
        return known or [Output(self.model.name)] * len(self.output_names)

    def subject(self, text: str) -> str:
        """The start of a sentence about the first layer that a node's name or an error mentions."""
        scopes = re.findall(r"[\w.-]+(?:/[\w.-]+)+", text)
        layers = (self.blame(scope)[0] for scope in scopes)
        layer = next((name for name in layers if name != self.model.name), None)
        return f"Model {self.model.name!r}" if layer is None else f"Layer {layer!r}"

    def blame(self, scoped_name: str) -> tuple[str, bool]:
        """The layer that made a graph node, and whether a rule or scheme asked it to be float."""
        wrappers = {wrapper.name: wrapper for wrapper in reversed(self.wrappers)}
        parts = scoped_name.replace(";", "/").split("/")
        stems = [name for part in parts for name in (part, part.rpartition("_")[0])]
        # TensorFlow numbers a scope that is entered again, so `dense_1` may be the layer `dense`.
        # The last part is the node's own name, such as `add`, and no scope.
        stems = stems[:-2] if len(parts) > 1 else stems
        if wrapper := next((wrappers[name] for name in stems if name in wrappers), None):
            if isinstance(wrapper, QuantizedBlock):
                return wrapper.source_path(), not any(
                    stored_activations(i.scheme) for i in wrapper.inner
                )
            if wrapper.placement.float_reason:
                return wrapper.source_path(), wrapper.placement.float_by_rule
            return wrapper.source_path(), wrapper.plan.arithmetic is not Arithmetic.INTEGER
        operations = [*layers_of(self.model, keras.Layer), *bare_operations(self.model)]
        known = {operation.name for operation in operations} - {self.model.name}
        name = next((name for name in reversed(stems) if name in known), self.model.name)
        return name, not layers_of(self.model, FakeQuant)

    def prepares_input(self, scoped_name: str) -> bool:
        """Whether a graph node belongs to a leading `Normalization`, or to its raw input."""
        paths = {w.source_path() for w in self.wrappers if w.placement.prepares_input}
        return bool(paths) and self.blame(scoped_name)[0] in paths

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
                if not np.isfinite(np.asarray(weight)).all():
                    raise ExportError(
                        f"Layer {layer.source_path()!r} has NaN or infinite values in its "
                        f"{weight.name}. Go back to a checkpoint from before training diverged."
                    )


def target_of(model: keras.Model) -> Target | None:
    """Raises unless all of its layers have the same."""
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


def ops_behind(function: tf.types.experimental.ConcreteFunction) -> set[tf.Operation]:
    """Those on whose results the outputs depend."""
    reached, pending = set(), [y.op for y in function.outputs]
    while pending:
        if (op := pending.pop()) not in reached:
            reached.add(op)
            pending += [x.op for x in op.inputs]
    return reached


def _state_update(function: tf.types.experimental.ConcreteFunction) -> tf.Operation | None:
    """An op that writes a variable on which the outputs depend."""
    reached = ops_behind(function)
    writes = (op for op in function.graph.get_operations() if op.type.startswith("Assign"))
    return next((op for op in writes if op.inputs[0].op in reached), None)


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
