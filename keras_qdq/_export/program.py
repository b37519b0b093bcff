"""A model as every file format sees it: a function with named inputs and outputs.

The function runs a copy of the model that belongs to export, and that is set up as the device would
run it.
"""

import bisect
import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._catalog.registry import change_for_export, is_layer
from keras_qdq._catalog.rows import Range
from keras_qdq._data import input_specs
from keras_qdq._export.result import ExportError
from keras_qdq._graph import Origin
from keras_qdq._internals import keras_api
from keras_qdq._internals.model_copies import copy_sharing_weights
from keras_qdq._running import running_state
from keras_qdq._schemes import stored_activations
from keras_qdq._targets import target_in_force
from keras_qdq.layers import _links
from keras_qdq.layers._activation_quantizer import steady_ranges
from keras_qdq.layers._block import QuantizedBlock
from keras_qdq.layers._control import effective_row, layers_of, target_holders
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._hook import LayerHook, Pending, using_hook
from keras_qdq.layers._plan import Arithmetic
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._quantizer import Quantizer
from keras_qdq.layers._recurrence import Recurrence


def path_of(operation: keras.Operation) -> str:
    """Returns the name by which the user knows a layer or an operation."""
    if isinstance(operation, Recurrence):
        return operation.step.path
    return operation.source_path() if isinstance(operation, Quantized) else str(operation.name)


class Origins:
    """Finds the layer that made each TensorFlow op, by wrapping the layers of export's copy."""

    def __init__(self, model: keras.Model, operations: set[keras.Operation]) -> None:
        layers = layers_of(model, keras.Layer)
        # In a model that rounds no activation, a layer without a wrapper is meant to be float.
        is_all_float = not any(isinstance(layer, FakeQuant) for layer in layers)
        self.current = Origin(model.name, is_float_wanted=is_all_float)
        self._graph: tf.Graph | None = None
        self._changes: list[tuple[int, Origin]] = []
        wrappers = [layer for layer in layers if isinstance(layer, Quantized)]
        wrapped = {id(part) for w in wrappers for part in (w.layer, *keras_api.sublayers(w.layer))}
        for operation in (*layers, *operations):
            if isinstance(operation, Quantized):
                self._watch(operation, _origin_of(operation))
            elif id(operation) not in wrapped:
                self._watch(operation, self.current._replace(layer=path_of(operation)))

    def _watch(self, operation: keras.Operation, origin: Origin) -> None:
        def noting(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            outer = self._change_to(origin)
            try:
                return method(*args, **kwargs)
            finally:
                self._change_to(outer)

        for name in ("call", "compute_mask") if isinstance(operation, keras.Layer) else ("call",):
            method = getattr(operation, name)
            if hasattr(method, "python_function") and layers_of(operation, Quantized):
                method = method.python_function  # A `tf.function` would hide the layers inside.
            vars(operation)[name] = functools.wraps(method)(functools.partial(noting, method))

    def _change_to(self, origin: Origin) -> Origin:
        before, self.current = self.current, origin
        if self._graph is not None:
            self._changes.append((self._graph.version, origin))
        return before

    @contextlib.contextmanager
    def following(self, graph: tf.Graph) -> Iterator[dict[tf.Operation, Origin]]:
        """Yields a dict that holds the origin of each op of `graph` once the block has ended."""
        self._graph, self._changes = graph, [(-1, self.current)]
        found: dict[tf.Operation, Origin] = {}
        try:
            yield found
        finally:
            self._graph = None
        versions = [version for version, _ in self._changes]
        # A graph's version is its op count.
        for number, op in enumerate(graph.get_operations(), 1):
            found[op] = self._changes[bisect.bisect_left(versions, number) - 1][1]


def _origin_of(wrapper: Quantized) -> Origin:
    plan, placement = wrapper.plan, wrapper.placement
    is_integer = plan.arithmetic is Arithmetic.INTEGER
    is_wanted = placement.float_by_rule if placement.float_reason else not is_integer
    if isinstance(wrapper, QuantizedBlock):
        is_wanted = not any(stored_activations(inner.scheme) for inner in wrapper.inner)
    may_be_integer = is_integer and not plan.is_opaque
    return Origin(wrapper.source_path(), may_be_integer, is_wanted, placement.prepares_input)


def _deployed_copy(model: keras.Model, *, will_run: bool) -> tuple[keras.Model, Origins]:
    """Returns a copy that computes in float32 and shares the weights of `model`, and its origins.

    If the copy `will_run`, rather than only be traced, it gets its own running state and its own
    `enabled` switches.
    """
    switches = [quantizer.enabled for quantizer in layers_of(model, Quantizer)]
    copy = copy_sharing_weights(model, [*running_state(model), *switches] if will_run else [])
    layers = layers_of(copy, keras.Layer)
    graphs = [layer for layer in layers if isinstance(layer, keras.Function)]
    operations = {op for graph in graphs for op in graph.operations if not is_layer(op)}
    operations |= {w.layer for w in layers if isinstance(w, Quantized) and not is_layer(w.layer)}
    for layer in layers:
        if layer.dtype_policy.name.startswith("mixed_"):
            layer.dtype_policy = "float32"
    for operation in (*layers, *operations):
        change_for_export(operation)
    return copy, Origins(copy, operations)


class ResultNames:
    """Names the results of each layer, numbering them in the order in which they are computed."""

    def __init__(self) -> None:
        self._seen: collections.Counter[str] = collections.Counter()

    def next_for(self, layer: str) -> str:
        self._seen[layer] += 1
        return f"{layer}:result_{self._seen[layer]}"


class StockHook(LayerHook):
    """Applies each bias and ReLU as standard TensorFlow ops, instead of inside our quantizer op."""

    def value(self, x: Pending) -> tf.Tensor:
        y, affine, (low, high), _ = x
        y = y if affine is None else tf.nn.bias_add(y, affine.offset)
        return y if low < 0 else tf.nn.relu6(y) if high == 6 else tf.nn.relu(y)


class Output(NamedTuple):
    """One output of a model: its layer, and its quantization step and bits if it has a grid."""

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
        """`default_batch` applies if the target needs fixed shapes and no batch size is known."""
        self.original, self.target = model, target_of(model)
        self.model, self.origins = _deployed_copy(model, will_run=will_run)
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
        """A progress callback, which gets the number of weights that a layer has just rounded."""
        self.sample_shapes = [] if sample is None else [x.shape for x in keras.tree.flatten(sample)]

    def owner(self, quantizer: Quantizer) -> str:
        """Returns the name of the layer that `quantizer` belongs to, for messages."""
        return self._owners.get(_key(quantizer)) or str(quantizer.name)

    def as_inputs(self, batch: Any) -> list[np.ndarray]:
        pairs = zip(keras.tree.flatten(batch), self.input_specs, strict=True)
        return [np.asarray(x, spec.dtype.as_numpy_dtype) for x, spec in pairs]

    def packed(self, inputs: list[Any]) -> Any:
        return keras.tree.pack_sequence_as(self._structure, inputs)

    def __call__(self, hook: LayerHook, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        try:
            with using_hook(hook):
                outputs = self.model(self.packed(inputs), training=False)
        except ExportError as error:
            while isinstance(error.__context__, ExportError):  # Keras re-raises at each layer.
                error = error.__context__
            raise error from None
        self.name_outputs(outputs)
        return list(keras.tree.flatten(outputs))

    def name_outputs(self, structure: Any) -> None:
        layer_names = [keras_api.producer_name(y) for y in _symbols(self.model)[1]]
        if _ends_in_embedding_table(self.model):
            layer_names = ["logits"]
        self.output_names = _names(structure, "output", layer_names)

    def parts(self, inputs: list[np.ndarray]) -> Iterator[tuple[list[np.ndarray], int]]:
        """Splits a batch into parts of the program's batch size, and yields each with its length.

        The last part is padded by repeating its last sample. The length does not count the padding.
        """
        total = len(inputs[0])
        size = self.input_specs[0].shape[0] or total
        for start in range(0, total, size):
            rows = np.minimum(np.arange(start, start + size), total - 1)
            yield [x[rows] for x in inputs], min(size, total - start)

    def layer_behind(self, y: keras.KerasTensor) -> str:
        call = keras_api.producer(y)
        return path_of(call.operation) if call else keras_api.producer_name(y)

    def outputs(self) -> list[Output]:
        """Describes each output of the model.

        For a subclassed model only the number of outputs is known, and only after it has run.
        """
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
                    f"Batch norm {norm.name!r} gets `training=True`, directly or from an "
                    "earlier call, so it uses the statistics of each batch, which no device does. "
                    "Call `keras_qdq.freeze_batch_norm(model)` and calibrate, or remove that "
                    "argument."
                )
            for weight in layer.weights:
                values = np.asarray(tf.convert_to_tensor(weight))  # This makes no copy.
                if not np.isfinite([values.min(initial=0), values.max(initial=0)]).all():
                    raise ExportError(
                        f"Layer {layer.source_path()!r} has NaN or infinite values in its "
                        f"{weight.name}. Go back to a checkpoint from before training diverged."
                    )


def target_of(model: keras.Model) -> Any:
    """Returns the model's `Target`, or None. Raises if its layers have different targets."""
    layers = {holder.target_name: holder.name for holder in target_holders(model)}
    if len(layers) > 1:
        listed = ", ".join(f"{name!r} in layer {layer!r}" for name, layer in layers.items())
        raise ExportError(
            f"The layers of model {model.name!r} have different targets: {listed}. "
            "Call `keras_qdq.set_target(model, target)` on the whole model."
        )
    return target_in_force(next(iter(layers), None))


def _ends_in_embedding_table(model: keras.Model) -> bool:
    """Returns whether the model ends in its embedding table in reverse, as a language model may.

    The output would then be named after the embedding layer.
    """
    outputs = _symbols(model)[1]
    if len(outputs) != 1 or (call := keras_api.producer(outputs[0])) is None:
        return False
    head = f"/{keras_api.producer_name(outputs[0])}/head"
    paths = (f"/{wrapper.source_path()}" for wrapper in layers_of(model, Quantized))
    has_table = bool(layers_of(model, keras.layers.Embedding))
    is_lookup = effective_row(call.operation).reads_ids
    return has_table and not is_lookup and any(path.endswith(head) for path in paths)


def _key(quantizer: Quantizer) -> int:
    """Returns an id that is equal for a quantizer and its copy, since they share `live`."""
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
    """Returns a name for each tensor: its dict key, or else its layer's name, or else a number."""
    names: list[str] = []
    for number, (path, _) in enumerate(keras.tree.flatten_with_path(structure)):
        name = path[0] if len(path) == 1 and isinstance(path[0], str) else None
        name = name or (layer_names[number] if layer_names else None) or f"{role}_{number}"
        names.append(unused(name, f"_{number}", names))
    return names


def unused(name: str, suffix: str, taken: list[str]) -> str:
    return unused(name + suffix, suffix, taken) if name in taken else name
