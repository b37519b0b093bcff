"""From a model of any structure to one flat graph of copied layers, still in float."""

import collections
import dataclasses
import functools
import inspect
import re
from typing import Any

import keras

from keras_qdq._internals import keras_api
from keras_qdq._rewrite import tracing
from keras_qdq._rewrite.copying import Copier
from keras_qdq._rewrite.expansions import Parts, expansion_of
from keras_qdq._rewrite.graph import CannotOpen, Graph, Values, calls_behind, tensors_in
from keras_qdq._rewrite.origin import Origin, Rules
from keras_qdq._schemes import FLOAT, stored_activations
from keras_qdq.layers import _primitives, _table


@dataclasses.dataclass(frozen=True)
class FlatModel:
    inputs: Any
    graph: Graph
    output_masks: list[keras.KerasTensor | None]
    origins: dict[int, Origin]
    """By the id of a call's first output. The calls that compute masks have none."""

    def origin(self, call: keras_api.Call) -> Origin:
        return self.origins.get(id(call.outputs[0])) or Origin(name=call.operation.name)


def flatten(model: keras.Model, inputs: Any, rules: Rules) -> FlatModel:
    flattener = _Flattener(rules, anchor=tensors_in(inputs)[0])
    with keras_api.forgetting_calls([model, *keras_api.sublayers(model)]):
        outputs = flattener.inline(model, (inputs,), {}, rules.top())
        masks = [keras_api.get_mask(x) for x in keras.tree.flatten(outputs)]
        graph = Graph(calls_behind([outputs, masks]), outputs)
    for copy in flattener.copier.copies:
        keras_api.forget_calls(copy)
    return FlatModel(inputs, graph, masks, flattener.origins)


class _Flattener:
    def __init__(self, rules: Rules, anchor: keras.KerasTensor) -> None:
        self.rules = rules
        self.anchor = anchor
        self.copier = Copier()
        self.origins: dict[int, Origin] = {}
        self._kept_alive: list[Any] = []  # An id is a key only for as long as its object lives.
        self._parts: dict[int, Parts] = {}
        self._weight_tensors: dict[int, keras.KerasTensor] = {}
        self._weight_owners: dict[int, tuple[keras.KerasTensor, int]] = {}

    def inline(self, operation: keras.Operation, args: Any, kwargs: Any, origin: Origin) -> Any:
        """Does to symbolic tensors what `operation` does, by calling copies of its leaves."""
        kwargs = dict(kwargs)
        if (training := kwargs.pop("training", None)) is not None:
            origin = dataclasses.replace(origin, training=training)
        args, kwargs = keras.tree.map_structure(
            lambda x: self._read(x, origin) if isinstance(x, keras.Variable) else x, (args, kwargs)
        )
        if keras_api.is_functional(operation):
            values = Values()
            values.bind(operation.inputs, _match_inputs(operation, args, kwargs))
            graph = Graph(calls_behind(operation.output), _unpack_single(operation.output))
            return self._replay(graph, values, origin, keeps_names=True)
        args, kwargs = _explicit_arguments(operation, args, kwargs)
        is_asked_for = [o.scheme != FLOAT for o in (origin, *self.rules.inside(origin, operation))]
        if not any(is_asked_for) and not isinstance(operation, keras.Sequential):
            return self._call_copy(operation, args, kwargs, origin)
        row = _table.row_of(operation)
        try:
            if (trace := self._open(operation, args, kwargs, origin)) is not None:
                return self._inline_trace(operation, trace, args[0], kwargs, origin)
        except tracing.ActsInTrainingOnly:
            origin = dataclasses.replace(origin, is_identity=True)
        except CannotOpen as error:
            origin = origin if row else dataclasses.replace(origin, float_reason=str(error))
        if row and row.linear and _needs_own_step(getattr(operation, "activation", None)):
            x = self._call_copy(operation, args, kwargs, origin, activation="linear")
            step = operation.activation
            if not isinstance(step, keras.Layer):
                step = keras.layers.Activation(step, dtype=operation.dtype_policy)
            return self.inline(step, (x,), {}, self._enter(origin, step, "activation", False))
        return self._call_copy(operation, args, kwargs, origin)

    def _open(
        self, operation: keras.Operation, args: Any, kwargs: Any, origin: Origin
    ) -> tracing.Trace | None:
        """The graph inside `operation`, or None if the table knows it as it is."""
        is_integer = stored_activations(origin.scheme) is not None
        if expansion := expansion_of(operation, integer_activations=is_integer):
            parts = self._parts.setdefault(id(operation), Parts(operation))
            return tracing.trace_function(functools.partial(expansion, parts), args, kwargs)
        if _table.row_of(operation) is not None:
            return None
        if not isinstance(operation, keras.Layer):
            raise CannotOpen(f"keras.ops' {type(operation).__name__} has no integer form")
        if isinstance(operation, keras.layers.Lambda):
            raise CannotOpen("it is a Lambda; call keras.ops in the model directly")
        if not (is_integer or _table.weights_to_round(operation)):
            return None
        is_builtin = type(operation).__module__.startswith("keras.src.layers")
        is_foreign_function = isinstance(operation, keras.layers.Activation)
        if is_builtin and not (is_foreign_function or keras_api.sublayers(operation)):
            raise CannotOpen(f"this {type(operation).__name__} has no integer form")
        return tracing.trace_layer(operation, args, kwargs)

    def _inline_trace(
        self, layer: keras.Operation, trace: tracing.Trace, first: Any, kwargs: Any, origin: Origin
    ) -> Any:
        values = Values()
        values.bind(trace.placeholders, trace.stand_for)
        outputs = self._replay(trace.graph, values, origin, isinstance(layer, keras.Sequential))
        if getattr(layer, "supports_masking", False):
            masks = kwargs.get("mask", keras.tree.map_structure(keras_api.get_mask, first))
            masks = keras.tree.flatten(layer.compute_mask(first, masks))
            for output, mask in zip(keras.tree.flatten(outputs), masks, strict=False):
                if keras_api.get_mask(output) is None and mask is not None:
                    keras_api.set_mask(output, mask)
        if getattr(layer, "activity_regularizer", None) is None:
            return outputs
        penalty = _primitives.Penalty(activity_regularizer=layer.activity_regularizer)
        return self.inline(penalty, (outputs,), {}, self._enter(origin, penalty, "activity", False))

    def _replay(self, graph: Graph, values: Values, parent: Origin, keeps_names: bool) -> Any:
        kinds: collections.Counter[str] = collections.Counter()
        for call in graph.calls:
            operation, name = call.operation, call.operation.name
            is_own = isinstance(operation, keras.Layer) and not isinstance(
                operation, _primitives.Primitive
            )
            if not (keeps_names or is_own):
                name = re.sub(r"_\d+$", "", name)  # Keras's counter differs from run to run.
                kinds[name] += 1
                name += f"_{kinds[name] - 1}" if kinds[name] > 1 else ""
            within = parent
            if call in graph.training_only:
                within = dataclasses.replace(parent, training_only=True)
            origin = self._enter(within, operation, name, keeps_names)
            outputs = self.inline(operation, values[call.args], values[call.kwargs], origin)
            values.bind(call.outputs, outputs)
        return keras.tree.map_structure(
            lambda x: self._read(x, parent) if isinstance(x, keras.Variable) else x,
            values[graph.outputs],
        )

    def _enter(self, parent: Origin, operation: Any, name: str, keeps_name: bool) -> Origin:
        origin = self.rules.enter(parent, operation, name)
        if keeps_name or not parent.path:
            return origin
        return dataclasses.replace(origin, name=f"{parent.name}_{name}")

    def _call_copy(
        self, source: keras.Operation, args: Any, kwargs: Any, origin: Origin, **changes: Any
    ) -> Any:
        variant = origin.training, origin.training_only
        _, outputs = self.copier.call_copy(source, args, kwargs, variant, **changes)
        first = self._note(outputs, origin)
        for index, weight in enumerate(getattr(source, "weights", [])):
            if not isinstance(source, _primitives.Primitive):
                self._weight_owners.setdefault(id(weight), (first, index))
        return outputs

    def _note(self, outputs: Any, origin: Origin) -> keras.KerasTensor:
        first = keras.tree.flatten(outputs)[0]
        self.origins[id(first)] = origin
        self._kept_alive.append(first)
        return first

    def _read(self, weight: keras.Variable, reader: Origin) -> keras.KerasTensor:
        """A symbolic tensor for a weight that traced code uses as an operand."""
        if id(weight) not in self._weight_tensors:
            if id(weight) in self._weight_owners:
                anchor, index = self._weight_owners[id(weight)]
                layer = _primitives.TiedWeight(index=index, dtype=weight.dtype)
                layer.tie(anchor)
                tensor = layer(anchor)
            else:
                shape = tuple(weight.shape)
                layer = _primitives.Weight(
                    shape=shape, learns=True, dtype=weight.dtype, trainable=weight.trainable
                )
                tensor = layer(self.anchor)
                self.copier.copy_weight([layer], layer.value, weight)
            self.copier.copies.append(layer)
            home = dataclasses.replace(reader, path=reader.path.rpartition("/")[0])
            path = f"{home.path}/{weight.name}".lstrip("/")
            self._note(tensor, dataclasses.replace(home, path=path, name=path.replace("/", "_")))
            self._weight_tensors[id(weight)] = tensor
        return self._weight_tensors[id(weight)]


def _needs_own_step(activation: Any) -> bool:
    """Whether a layer's built-in activation has to be opened, or stay float, apart from it."""
    return activation is not None and _table.function_row(activation) in (
        None,
        _table.FUNCTIONS["silu"],
    )


def _unpack_single(outputs: Any) -> Any:
    return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs


def _match_inputs(model: keras.Model, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    given = args[0] if args else kwargs["inputs"]
    if isinstance(given, dict) and not isinstance(model.input, dict):
        return [given[x.name] for x in model.inputs]
    if isinstance(given, dict):
        given = {key: given[key] for key in model.input}
    return list(keras.tree.flatten(given))


def _explicit_arguments(
    operation: keras.Operation, args: Any, kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Makes the first argument positional, and passes the masks that Keras would pass unseen.

    Operations drop masks, so after flattening only an explicit one is sure to arrive.
    """
    names = list(inspect.signature(operation.call).parameters)
    kwargs = dict(kwargs)
    args = args or (kwargs.pop(names[0]),)
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    tensors = {name: value for name, value in given.items() if tensors_in(value)}
    for name, value in tensors.items() if isinstance(operation, keras.Layer) else ():
        mask_name = "mask" if len(tensors) == 1 else f"{name}_mask"
        mask = keras.tree.map_structure(keras_api.get_mask, value)
        if mask_name in names and mask_name not in given and tensors_in(mask):
            kwargs[mask_name] = mask
    return tuple(args), kwargs
