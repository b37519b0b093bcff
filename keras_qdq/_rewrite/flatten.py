"""Turns a model of any structure into one flat graph of copied layers, still in float."""

import collections
import copy
import dataclasses
import functools
import inspect
import re
from typing import Any

import keras

from keras_qdq._catalog import registry
from keras_qdq._catalog.cells import is_cell
from keras_qdq._catalog.in_float import IN_FLOAT
from keras_qdq._catalog.inert import Penalty, WithMask
from keras_qdq._catalog.linear import keeping_sizes
from keras_qdq._catalog.parts import CannotExpand, Parts, Primitive, first_line
from keras_qdq._catalog.rows import INERT
from keras_qdq._catalog.tables import TiedWeight, Weight
from keras_qdq._internals import keras_api
from keras_qdq._internals.keras_api import Call
from keras_qdq._model.own_steps import is_language_task
from keras_qdq._rewrite import loops, masks, tracing
from keras_qdq._rewrite.added_masks import without_added_masks
from keras_qdq._rewrite.attention import adapt_attention
from keras_qdq._rewrite.copying import Copier
from keras_qdq._rewrite.graph import (
    CallGraph,
    Values,
    calls_behind,
    in_source_order,
    substitute,
    tensors_in,
)
from keras_qdq._rewrite.in_place import inner_layers
from keras_qdq._rewrite.naming import steady_names
from keras_qdq._rewrite.origin import CallOrigin, Rules
from keras_qdq._rewrite.products import as_dense_layers
from keras_qdq._rewrite.rehearsal import rehearse
from keras_qdq._schemes import FLOAT, Scheme, stored_activations


@dataclasses.dataclass(frozen=True)
class FlatModel:
    inputs: Any
    graph: CallGraph
    output_masks: list[masks.Mask]
    origins: dict[int, CallOrigin]
    """Each call's origin, by the id of its first output. Calls that compute masks have none."""
    call_masks: dict[int, masks.CallMasks]
    """Each call's masks, by the id of its first output. Calls that compute masks have no entry."""
    producers: dict[int, Call]
    """The call behind each tensor, by the tensor's id. It covers masks that no call takes too."""
    weights: list[keras.Variable | None]
    """The copy of each weight of the source, in the source's order."""
    notes: list[str]
    """Notes for the user on where this graph behaves differently from the source model."""

    def origin(self, call: Call) -> CallOrigin:
        return self.origins.get(id(call.outputs[0])) or CallOrigin(name=call.operation.name)

    def masks_of(self, call: Call) -> masks.CallMasks:
        none = masks.CallMasks([None] * len(call.inputs), [None] * len(call.outputs))
        return self.call_masks.get(id(call.outputs[0]), none)


def flatten(model: keras.Model, inputs: Any, rules: Rules) -> FlatModel:
    flattener = _Flattener(model, rules, anchor=tensors_in(inputs)[0])
    with keras_api.forgetting_calls(keras_api.with_sublayers(model)):
        outputs = flattener.inline(model, (inputs,), {}, rules.top())
        flattener.masks.check_reader(outputs, "the loss")
        adapt_attention(outputs, flattener.origins)
        flat = flattener.finished(inputs, outputs)
    for layer in flattener.copier.copies:
        keras_api.forget_calls(layer)
    return dataclasses.replace(flat, weights=flattener.copier.copies_of(model.weights))


class _Flattener:
    def __init__(self, model: keras.Model, rules: Rules, anchor: keras.KerasTensor) -> None:
        self.rules = rules
        self._expands_float_layers = is_language_task(type(model))
        """True for language models: `generate` must find attention and positions in float too."""
        self.notes: list[str] = []
        self.copier = Copier(self.notes)
        self.masks = masks.SourceMasks(self.notes)
        self.origins: dict[int, CallOrigin] = {}
        self.call_masks: dict[int, masks.CallMasks] = {}
        self._pin: bool | None = None
        """The last explicit `training=`. Keras gives it to every layer that is called later."""
        self._learnable = set(map(id, keras_api.learnable_weights(model)))
        self._kept_alive: list[Any] = []  # An id is a key only for as long as its object lives.
        self._parts: dict[int, Parts] = {}
        self._stateful_seen: set[int] = set()
        self._traces_in_progress = 0
        self._start_graph(anchor)

    def _start_graph(self, anchor: keras.KerasTensor) -> None:
        """Resets the state that belongs to one graph, whose tensors no other graph may use."""
        self.anchor = anchor
        self._weight_tensors: dict[int, dict[Scheme, Any]] = collections.defaultdict(dict)
        self._weight_owners: dict[int, tuple[keras.KerasTensor, int]] = {}
        self._weights: dict[int, keras.Variable] = {}
        """The source's weight that each of the `_weight_tensors` stands for."""

    def finished(self, inputs: Any, outputs: Any) -> FlatModel:
        output_masks = masks.masks_in(outputs)
        graph = CallGraph(calls_behind([outputs, output_masks]), outputs)
        offered = [entry.inputs for entry in self.call_masks.values()]
        producers = {id(y): call for call in calls_behind(offered) for y in call.outputs}
        notes = list(dict.fromkeys(self.notes))
        tables = self.origins, self.call_masks, producers
        return FlatModel(inputs, graph, output_masks, *tables, weights=[], notes=notes)

    def inline(self, operation: keras.Operation, args: Any, kwargs: Any, origin: CallOrigin) -> Any:
        """Applies `operation` to symbolic tensors, by calling copies of its innermost layers."""
        kwargs = dict(kwargs)
        if (training := kwargs.pop("training", None)) is not None:
            origin, self._pin = dataclasses.replace(origin, training=training), training
        args, kwargs = keras.tree.map_structure(
            lambda x: self._read(x, origin) if isinstance(x, keras.Variable) else x, (args, kwargs)
        )
        is_sequential = registry.known_class(operation, [keras.Sequential])
        if is_sequential or keras_api.is_functional(operation):
            return self._inline_model(operation, args, kwargs, origin)
        if _depends_on_mode(operation):
            origin = dataclasses.replace(origin, training=self._pin)
        if masks.reads_masks(operation) and not registry.is_custom(operation):
            self.masks.check_reader((args, kwargs), origin.path)
        args, kwargs = masks.explicit_arguments(operation, args, kwargs)
        inside = [own for _, own in self.rules.inside(origin, operation)]
        is_asked_for = [own.scheme != FLOAT for own in (origin, *inside)]
        row = registry.row_of(operation)
        is_log_softmax = registry.operation_name(operation) in ("LogSoftmax", "Logsumexp")
        if (is_log_softmax or (row and row.is_softmax)) and stored_activations(origin.scheme):
            args = (self._without_added_masks(args[0], origin), *args[1:])
        if origin.widens:
            origin = dataclasses.replace(
                origin, scheme=loops.scheme_in_cell(operation, origin.scheme)
            )
        try:
            if (y := self._inline_loop(operation, args, kwargs, origin)) is not None:
                return y
            may_expand = any(is_asked_for) or self._expands_float_layers
            if may_expand and (trace := self._expand(operation, args, kwargs, origin)):
                return self._inline_trace(operation, trace, args, kwargs, origin)
        except tracing.ActsInTrainingOnly:
            origin = dataclasses.replace(origin, is_identity=True)
        except CannotExpand as error:
            is_whole = row and not loops.is_plain_loop(operation)
            origin = origin if is_whole else dataclasses.replace(origin, float_reason=str(error))
            if row is None and registry.is_layer(operation):
                inner = inner_layers(operation, args, kwargs, origin, self.rules)
                origin = dataclasses.replace(origin, inner=inner)
        if row and row.view and (step := self._activation_step(operation, origin)):
            x = self._call_copy(operation, args, kwargs, origin, activation="linear")
            return self.inline(step, (x,), {}, self._enter(origin, step, "activation", False))
        return self._call_copy(operation, args, kwargs, origin)

    def _without_added_masks(self, scores: keras.KerasTensor, origin: CallOrigin) -> Any:
        masked = without_added_masks(scores)
        if masked is scores:
            return scores
        for call in calls_behind(
            masked, lambda x: None if id(x) in self.origins else keras_api.producer(x)
        ):
            name = re.sub(r"_\d+$", "", call.operation.name)
            own = self._enter(origin, call.operation, name, keeps_name=False)
            self._note(call.outputs, dataclasses.replace(own, reads_mask=True))
        return masked

    def _inline_model(self, model: keras.Model, args: Any, kwargs: Any, origin: CallOrigin) -> Any:
        given = inspect.signature(model.call).bind(*args, **kwargs).arguments
        is_graph = keras_api.is_functional(model)
        inputs = _match_inputs(model, given["inputs"]) if is_graph else given["inputs"]
        attached = keras.tree.flatten(given.get("mask"))
        for x, mask in zip(keras.tree.flatten(inputs), attached, strict=False):
            if mask is not None:
                self.masks.attach(x, mask)
        if is_graph:
            values = Values()
            values.bind(model.inputs, inputs)
            graph = CallGraph(keras_api.calls_of(model), _unpack_single(model.output))
            outputs = self._replay(graph, values, origin, is_model=True)
        else:
            outputs, pin = inputs, self._pin
            for layer in model.layers:
                outputs = self.inline(
                    layer, (outputs,), {}, self.rules.enter(origin, layer, layer.name)
                )
                self._pin = self._pin if keras_api.PINS_SPREAD_IN_GRAPHS else pin
        return self._penalized(model, outputs, origin)

    def _expand(
        self, operation: keras.Operation, args: Any, kwargs: Any, origin: CallOrigin
    ) -> tracing.Trace | None:
        """Returns the graph inside `operation`, or None if the catalog handles it as a whole."""
        is_integer = stored_activations(origin.scheme) is not None
        expansion = registry.expansion_of(operation)
        if expansion and (is_integer or expansion.applies_in_float(args)):
            parts = self._parts.setdefault(id(operation), Parts(operation, self._learnable))
            if expansion.takes_weights:
                args, kwargs = substitute((args, kwargs), lambda x: self._weights.get(id(x), x))
            trace = tracing.trace_function(functools.partial(expansion.expand, parts), args, kwargs)
            self.notes += [f"{origin.path}: {note}" for note in parts.notes]
            return trace
        if registry.row_of(operation) is not None:
            return None
        if not isinstance(operation, keras.Layer):
            raise CannotExpand(f"keras.ops' {type(operation).__name__} has no integer form")
        if isinstance(operation, keras.layers.Lambda):
            raise CannotExpand("it is a Lambda; call keras.ops in the model directly")
        is_builtin = type(operation).__module__.startswith("keras.src.layers")
        is_foreign_function = isinstance(operation, keras.layers.Activation)
        if is_builtin and not (is_foreign_function or keras_api.sublayers(operation)):
            kind = type(operation).__name__
            raise CannotExpand(IN_FLOAT.get(kind, f"this {kind} has no integer form"))
        trace = tracing.trace_layer(operation, args, kwargs)
        parts = self._parts.setdefault(id(operation), Parts(operation))
        return as_dense_layers(trace, parts)

    def _inline_loop(self, layer: Any, args: Any, kwargs: Any, origin: CallOrigin) -> Any:
        """Calls a `FlatLoop` if `layer` is a recurrence with an integer cell. Else returns None."""
        if not loops.is_plain_loop(layer) or not isinstance(layer.cell, keras.Layer):
            return None
        inside = self.rules.enter(origin, layer.cell, layer.cell.name)
        spec = stored_activations(inside.scheme)
        if spec is None or spec.per_channel or layer.variable_dtype != "float32":
            return None
        sequences, given, mask = loops.arguments_of(layer, args, kwargs)
        start, options = tracing.trace_initial_state(layer), loops.options_of(layer, mask)
        known = len(self.copier.copies)
        # The cell's name would only lengthen every path.
        inside = dataclasses.replace(inside, path=origin.path, name=origin.name)
        body = copy.copy(self).as_loop_body(layer, sequences, start.graph.outputs, mask, inside)
        if given is None and not layer.stateful and loops.starts_nonzero(start.graph.outputs):
            values = Values()
            values.bind(start.placeholders, start.stand_for)
            given = self._replay(start.graph, values, origin, is_model=False)
        self._check_called_once(layer, origin)
        parts, state = self.copier.copies[known:], keras.tree.flatten(layer.states)
        loop = loops.FlatLoop(
            body=body, options=options, parts=parts, state_values=loops.values(state)
        )
        if mask is not None and mask.dtype != "bool":
            mask = keras.ops.cast(mask, "bool")
        outputs = loop(sequences, given if given is None else keras.tree.flatten(given), mask)
        self._note(outputs, dataclasses.replace(origin, scheme=inside.scheme))
        if layer.return_state:
            outputs = (outputs[0], *keras.tree.pack_sequence_as(start.graph.outputs, outputs[1:]))
        self.masks.declare(layer, sequences, mask, outputs)
        return self._penalized(layer, outputs, origin)

    def as_loop_body(
        self, layer: Any, x: Any, start: Any, mask: Any, origin: CallOrigin
    ) -> FlatModel:
        """Flattens the cell, which maps one frame of `x` and the states to an output and states."""
        frame = keras.Input(x.shape[2:], dtype=x.dtype, name="frame")
        states = keras.tree.map_structure(lambda state: keras.Input(state.shape[1:]), tuple(start))
        self._start_graph(frame)
        self._kept_alive.append(frame)
        origin = dataclasses.replace(origin, loop=id(frame), widens=True)
        if (trace := self._expand(layer.cell, (frame, states), {}, origin)) is None:
            raise CannotExpand("its cell is registered with `register_layer`, so it is not traced")
        y, updated = self._inline_trace(layer.cell, trace, (frame, states), {}, origin)
        inputs, outputs = [frame, *keras.tree.flatten(states)], [y, *keras.tree.flatten(updated)]
        if loops.options_of(layer, mask).repeats_output:
            inputs, outputs = [*inputs, keras.Input(y.shape[1:])], [*outputs, y]
        role = loops.state_role(layer.cell, x.shape[1])
        loops.mark_accumulators(inputs[1:], outputs[1:], self.origins, role)
        return self.finished(inputs, outputs)

    def _activation_step(self, layer: keras.Layer, origin: CallOrigin) -> keras.Layer | None:
        """Returns the built-in activation as a layer, if it needs expanding or has its own rule."""
        step = getattr(layer, "activation", keras.activations.linear)
        row = registry.function_row(step)
        if row == INERT:
            return None
        if not isinstance(step, keras.Layer):
            step = keras.layers.Activation(step, dtype=layer.dtype_policy, name="activation")
        is_expanded = origin.scheme != FLOAT and (row is None or registry.expansion_of(step))
        return step if is_expanded or self.rules.singles_out(origin, "activation") else None

    def _inline_trace(
        self,
        layer: keras.Operation,
        trace: tracing.Trace,
        args: Any,
        kwargs: Any,
        origin: CallOrigin,
    ) -> Any:
        mask = kwargs.get("mask", keras.tree.map_structure(keras_api.get_mask, args[0]))
        values = Values()
        values.bind(trace.placeholders, trace.stand_for)
        if trace.is_expansion and getattr(layer, "weights", None) and not is_cell(layer):
            origin = dataclasses.replace(origin, widens=False)  # A norm keeps its own precision.
        self._traces_in_progress += 1
        try:
            outputs = self._replay(trace.graph, values, origin, is_model=False)
        finally:
            self._traces_in_progress -= 1
        # The layers of an expansion are ours, so their effect on masks does not count.
        if trace.is_expansion:
            for output in tensors_in(outputs):
                if not isinstance(getattr(keras_api.producer(output), "operation", None), WithMask):
                    keras_api.set_mask(output, None)
        self.masks.declare(layer, args[0], mask, outputs)
        if trace.is_expansion:
            self.masks.follow(layer, args, kwargs, outputs, origin, is_expanded=True)
        return self._penalized(layer, outputs, origin)

    def _penalized(self, layer: keras.Operation, outputs: Any, origin: CallOrigin) -> Any:
        if getattr(layer, "activity_regularizer", None) is None:
            return outputs
        penalty = Penalty(activity_regularizer=layer.activity_regularizer)
        return self.inline(penalty, (outputs,), {}, self._enter(origin, penalty, "activity", False))

    def _replay(self, graph: CallGraph, values: Values, parent: CallOrigin, is_model: bool) -> Any:
        """Inlines each call of `graph`, in the source's order, which masks and `training` need."""
        names = {call: call.operation.name for call in graph.calls}
        names |= {} if is_model else steady_names(graph.calls)
        own_pin = self._pin
        for call in graph.calls if is_model else in_source_order(graph.calls):
            within = parent
            if call in graph.training_only:
                within = dataclasses.replace(parent, training_only=True)
            origin = self._enter(within, call.operation, names[call], is_model)
            before = self._pin = own_pin if call in graph.given_mode else self._pin
            self._pin = False if call in graph.inference_only else before
            outputs = self.inline(call.operation, values[call.args], values[call.kwargs], origin)
            values.bind(call.outputs, outputs)
            if call in graph.inference_only or (is_model and not keras_api.PINS_SPREAD_IN_GRAPHS):
                self._pin = before
        return keras.tree.map_structure(
            lambda x: self._read(x, parent) if isinstance(x, keras.Variable) else x,
            values[graph.outputs],
        )

    def _enter(self, parent: CallOrigin, operation: Any, name: str, keeps_name: bool) -> CallOrigin:
        origin = self.rules.enter(parent, operation, name)
        if keeps_name or not parent.path:
            return origin
        return dataclasses.replace(origin, name=f"{parent.name}_{name}")

    def _call_copy(
        self, source: keras.Operation, args: Any, kwargs: Any, origin: CallOrigin, **changes: Any
    ) -> Any:
        given = masks.masks_in((args, kwargs))
        changes |= keeping_sizes(source)
        try:
            _, outputs = self.copier.call_copy(source, args, kwargs, origin.variant(), **changes)
        except (TypeError, ValueError) as error:
            if not (registry.is_custom(source) and self._traces_in_progress):
                raise
            # The layer may run only on real tensors, so the layer around it must stay whole.
            reason = origin.float_reason or first_line(error)
            raise CannotExpand(f"{source.name!r} inside it can't be traced: {reason}") from error
        first = self._note(outputs, origin)
        if registry.is_custom(source):
            self.masks.check_reader((args, kwargs), origin.path)
            self._follow_inner_pins(source, args, kwargs)
        self.masks.follow(source, args, kwargs, outputs, origin)
        self.call_masks[id(first)] = masks.CallMasks(given, masks.masks_in(outputs))
        self._check_called_once(source, origin)
        for index, weight in enumerate(getattr(source, "weights", [])):
            if not isinstance(source, Primitive):
                self._weight_owners.setdefault(id(weight), (first, index))
        return outputs

    def _follow_inner_pins(self, layer: keras.Layer, args: Any, kwargs: Any) -> None:
        """Records a `training=` set inside a layer that stays whole, as later layers get it too."""
        if keras_api.sublayers(layer):
            modes = (False, True) if self._pin is None else (self._pin,)
            runs = [rehearse(layer, args, kwargs, mode) for mode in modes]
            if all(runs) and len(left := {run.next_mode for run in runs if run}) == 1:
                self._pin = left.pop()

    def _check_called_once(self, layer: keras.Operation, origin: CallOrigin) -> None:
        if getattr(layer, "stateful", False) and id(layer) in self._stateful_seen:
            raise ValueError(
                f"Layer {origin.path!r} is stateful and is called more than once, and on a device "
                "each call has a state of its own. Give each call a layer of its own."
            )
        self._stateful_seen.add(id(layer))

    def _note(self, outputs: Any, origin: CallOrigin) -> keras.KerasTensor:
        first = keras.tree.flatten(outputs)[0]
        self.origins[id(first)] = origin
        self._kept_alive.append(first)
        return first

    def _read(self, weight: keras.Variable, reader: CallOrigin) -> keras.KerasTensor:
        """Returns a symbolic tensor for a weight that traced code uses as an operand."""
        by_scheme = self._weight_tensors[id(weight)]
        if reader.training_only and by_scheme:
            return next(iter(by_scheme.values()))
        if reader.scheme not in by_scheme:
            if id(weight) in self._weight_owners:
                anchor, index = self._weight_owners[id(weight)]
                layer = TiedWeight(index=index, dtype=weight.dtype)
                layer.tie(anchor)
                tensor = layer(anchor)
            else:
                shape, learns = (
                    tuple(weight.shape),
                    weight.trainable or id(weight) in self._learnable,
                )
                layer = Weight(
                    shape=shape, learns=learns, dtype=weight.dtype, trainable=weight.trainable
                )
                tensor = layer(self.anchor)
                self.copier.copy_weight([layer], layer.value, weight)
            self.copier.copies.append(layer)
            home = dataclasses.replace(reader, path=reader.path.rpartition("/")[0])
            path = f"{home.path}/{weight.name}".lstrip("/")
            self._note(tensor, dataclasses.replace(home, path=path, name=path.replace("/", "_")))
            by_scheme[reader.scheme], self._weights[id(tensor)] = tensor, weight
        return by_scheme[reader.scheme]


def _depends_on_mode(operation: keras.Operation) -> bool:
    """Whether `training` may change what `operation` does.

    A `TrainingSwitch` does not count, since it follows the layer that it was traced from.
    """
    if isinstance(operation, Primitive | keras.layers.Dense | keras.layers.EinsumDense):
        return False
    takes_flag = "training" in inspect.signature(operation.call).parameters
    return registry.is_layer(operation) and (takes_flag or bool(keras_api.sublayers(operation)))


def _unpack_single(outputs: Any) -> Any:
    return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs


def _match_inputs(model: keras.Model, given: Any) -> list[Any]:
    if isinstance(given, dict) and not isinstance(model.input, dict):
        return [given[x.name] for x in model.inputs]
    if isinstance(given, dict):
        given = {key: given[key] for key in model.input}
    return list(keras.tree.flatten(given))
